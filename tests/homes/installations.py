"""Installs an earlier release's real code on a test host, and upgrades it to this release.

`packages/` keeps each release's code, because a checkout may have no history. Release 0.1.0 is
commit 124978f, and its archive was made so:

    git archive 124978f src/torsion | xz -9e > tests/homes/packages/0.1.0.tar.xz
"""

import os
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

from tests.support.releases import PACKAGE

RELEASES = sorted(Path(__file__).with_name("packages").glob("*.tar.xz"))
_PREFIX = "/tmp/installed"
_LIBRARY = f"{_PREFIX}/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
_COMMANDS = ("torsion", "pbsnodes", "qdel", "qmgr", "qrls", "qstat", "qsub")


def unpack_release(archive, network):
    """Returns the path at which hosts see the release's package. Call it before adding any host."""
    shared = network.directory / "mnt"
    shared.mkdir()
    with tarfile.open(archive) as packed:
        packed.extraction_filter = lambda member, _: member
        packed.extractall(shared)
    return "/mnt/src/torsion"


def install(host, package):
    """Makes a virtual environment whose commands are the first on the host's PATH."""
    venv.create(host.path(_PREFIX), symlinks=True)
    (host.path(_LIBRARY) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (host.path(_LIBRARY) / "torsion").symlink_to(package)
    for name in _COMMANDS:
        program = host.path(f"{_PREFIX}/bin/{name}")
        program.write_text(
            f"#!{_PREFIX}/bin/python\nfrom torsion.commands.{name} import run\nrun()\n"
        )
        program.chmod(0o755)
    for directory, _, _ in os.walk(host.path(_PREFIX)):
        os.chmod(directory, 0o755)
    for login in (host.root, host.alice):
        login.variables["PATH"] = f"{_PREFIX}/bin:{login.variables['PATH']}"


def upgrade(host):
    """Upgrades the host as the manual says. As with pip, the new files replace the old ones."""
    host.root.ok("torsion", "down")
    package = host.path(_LIBRARY) / "torsion"
    package.unlink()
    package.symlink_to(PACKAGE.resolve())
    host.root.up()
