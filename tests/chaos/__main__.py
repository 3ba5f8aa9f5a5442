"""Starts a chaos run: `python -m tests.chaos`, as root. It exits with 0 if every promise held."""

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
from tests.support.checkpoints import working_criu
from tests.support.hosts import PATH, run
from tests.support.postgres import postgres_programs
from tests.support.releases import PACKAGE, copy_package

_IN_NAMESPACES = "TORSION_CHAOS_NAMESPACE"
_MAX_VIOLATIONS_SHOWN = 20
_STORES = ("sqlite", "postgresql")


def main():
    arguments = _arguments()
    breakage = BREAKAGES.get(arguments.broken)
    stores = [arguments.store] if arguments.store else _STORES
    if breakage:
        stores = stores[:1]
    _check_requirements(stores)
    _enter_namespaces()
    if not working_criu():
        print("No job is saved by CRIU, because none works here; see `make criu`.")

    # SIGTERM then raises KeyboardInterrupt, so that the hosts are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="torsion-chaos-"))
    if breakage:
        run("mount", "--bind", copy_package(directory, breakage.edits), PACKAGE)
    violations = []
    for index, store in enumerate(stores):
        # Adding the index gives the remainder of an odd number to the last store.
        jobs = (arguments.jobs + index) // len(stores)
        faults = (arguments.faults + index) // len(stores)
        with started_site(directory / store, on_postgres=store == "postgresql") as site:
            campaign = Campaign(site, arguments.seed, jobs, faults, breakage)
            violations += campaign.run()
        (directory / store / "faults").write_text(
            "".join(f"{fault}\n" for fault in campaign.faults())
        )
    for path in (*directory.glob("*/*/var/spool/torsion/*_logs/*"), *directory.glob("**/*.err")):
        if "Traceback" in path.read_text(errors="replace"):
            violations.append(f"4: {path} has a traceback")
    print(*violations[:_MAX_VIOLATIONS_SHOWN], f"{len(violations)} violations", sep="\n")
    if violations and not breakage:
        print(f"The hosts' files and the list of faults are in {directory}.")
    else:
        shutil.rmtree(directory)
    sys.exit(1 if violations else 0)


def _check_requirements(stores):
    has_tools = all(shutil.which(tool, path=PATH) for tool in ("ip", "nft", "unshare", "gcc"))
    if os.geteuid() != 0 or not has_tools or not faketime_library():
        sys.exit("chaos needs root, and Debian's iproute2, nftables, gcc and faketime")
    if "postgresql" in stores and not postgres_programs():
        sys.exit("chaos needs Debian's postgresql, or --store sqlite")


def _enter_namespaces():
    """Restarts this program in namespaces of its own, unless it is in them already."""
    if not os.environ.get(_IN_NAMESPACES):
        os.environ[_IN_NAMESPACES] = "yes"
        os.execvp("unshare", ["unshare", "--mount", "--uts", "--net", *sys.orig_argv])
    # The observer uses the state directory of the host `head`, so it needs that host's name.
    socket.sethostname("head")
    # `criu check` needs the loopback interface.
    run("ip", "link", "set", "lo", "up")


def _arguments():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=")
    parser.add_argument(
        "--jobs", type=int, default=100_000, help="each array element counts as a job"
    )
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="fixes the choices, not the timing")
    parser.add_argument("--store", choices=_STORES, help="by default, each gets half the run")
    parser.add_argument(
        "--break", dest="broken", choices=BREAKAGES, help="add a bug, so that the run must fail"
    )
    return parser.parse_args()


main()
