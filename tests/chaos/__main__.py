"""`python -m tests.chaos`, as root. It exits with 0 if every promise held."""

import argparse
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

from tests.chaos.breakages import BREAKAGES
from tests.chaos.campaign import Campaign
from tests.chaos.site import faketime_library, started_site
from tests.support.hosts import PATH, run
from tests.support.releases import PACKAGE, copy_package

_INSIDE = "TORSION_CHAOS_NAMESPACE"
_MOST_SHOWN = 20


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=")
    parser.add_argument("--jobs", type=int, default=100_000, help="an element counts as one")
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the choices, but not the timing")
    parser.add_argument("--break", dest="broken", choices=BREAKAGES, help="so that it must fail")
    arguments = parser.parse_args()
    tools = all(shutil.which(it, path=PATH) for it in ("ip", "nft", "unshare", "gcc"))
    if os.geteuid() != 0 or not tools or not faketime_library():
        sys.exit("chaos needs root, and Debian's iproute2, nftables, gcc and faketime")
    if not os.environ.get(_INSIDE):
        os.environ[_INSIDE] = "yes"
        os.execvp("unshare", ["unshare", "--mount", "--uts", *sys.orig_argv])
    socket.sethostname("head")  # For the witness to be let into that host's home.

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    folder, only = Path(tempfile.mkdtemp(prefix="torsion-chaos-")), None
    if breakage := BREAKAGES.get(arguments.broken):
        run("mount", "--bind", copy_package(folder, breakage.edits), PACKAGE)
        only = (breakage.fault, breakage.hosts)
    with started_site(folder) as network:
        campaign = Campaign(network, arguments.seed, arguments.jobs, arguments.faults, only)
        violations = campaign.run()
    for path in (*folder.glob("*/var/spool/torsion/*_logs/*"), *folder.glob("**/*.err")):
        if "Traceback" in path.read_text(errors="replace"):
            violations.append(f"4: {path} has a traceback")
    print(*violations[:_MOST_SHOWN], f"{len(violations)} violations", sep="\n")
    if violations and not breakage:
        (folder / "faults").write_text("".join(f"{it}\n" for it in campaign.faults()))
        print(f"The hosts' files and the list of faults are in {folder}.")
    else:
        shutil.rmtree(folder)
    sys.exit(bool(violations))


main()
