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
from tests.support.checkpoints import working_criu
from tests.support.hosts import PATH, run
from tests.support.postgres import postgres_programs
from tests.support.releases import PACKAGE, copy_package

_INSIDE = "TORSION_CHAOS_NAMESPACE"
_MOST_SHOWN = 20
_STORES = ("sqlite", "postgresql")


def main():
    arguments = _arguments()
    breakage = BREAKAGES.get(arguments.broken)
    stores = [arguments.store] if arguments.store else _STORES
    if breakage:
        stores = stores[:1]
    tools = all(shutil.which(tool, path=PATH) for tool in ("ip", "nft", "unshare", "gcc"))
    if os.geteuid() != 0 or not tools or not faketime_library():
        sys.exit("chaos needs root, and Debian's iproute2, nftables, gcc and faketime")
    if "postgresql" in stores and not postgres_programs():
        sys.exit("chaos needs Debian's postgresql, or --store sqlite")
    if not os.environ.get(_INSIDE):
        os.environ[_INSIDE] = "yes"
        os.execvp("unshare", ["unshare", "--mount", "--uts", "--net", *sys.orig_argv])
    socket.sethostname("head")  # For the witness to be let into that host's home.
    run("ip", "link", "set", "lo", "up")  # For `criu check`.
    if not working_criu():
        print("No job is saved by CRIU, because none works here; see `make criu`.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    directory, only = Path(tempfile.mkdtemp(prefix="torsion-chaos-")), None
    if breakage:
        run("mount", "--bind", copy_package(directory, breakage.edits), PACKAGE)
        only = (breakage.fault, breakage.hosts)
    violations = []
    for place, store in enumerate(stores):
        jobs = (arguments.jobs + place) // len(stores)
        faults = (arguments.faults + place) // len(stores)
        with started_site(directory / store, on_postgres=store == "postgresql") as site:
            campaign = Campaign(site, arguments.seed, jobs, faults, only)
            violations += campaign.run()
        (directory / store / "faults").write_text(
            "".join(f"{fault}\n" for fault in campaign.faults())
        )
    for path in (*directory.glob("*/*/var/spool/torsion/*_logs/*"), *directory.glob("**/*.err")):
        if "Traceback" in path.read_text(errors="replace"):
            violations.append(f"4: {path} has a traceback")
    print(*violations[:_MOST_SHOWN], f"{len(violations)} violations", sep="\n")
    if violations and not breakage:
        print(f"The hosts' files and the list of faults are in {directory}.")
    else:
        shutil.rmtree(directory)
    sys.exit(bool(violations))


def _arguments():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=")
    parser.add_argument("--jobs", type=int, default=100_000, help="an element counts as one")
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the choices, but not the timing")
    parser.add_argument("--store", choices=_STORES, help="otherwise each gets half, in turn")
    parser.add_argument("--break", dest="broken", choices=BREAKAGES, help="so that it must fail")
    return parser.parse_args()


main()
