"""Homes that releases have stored, which every later one must open.

As root, `python -m tests.homes.stored` adds this release's. Never change one that is here. Each is
of a throwaway cluster on a private bridge, so its keys open nothing. That of 0.1.0 was made by
that command in a copy of commit 124978f. Add each release's code too: see `installations.py`.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from tests.support.checkpoints import SAVING_COUNTER, Logs, await_growth
from tests.support.hosts import started_network
from tests.support.shell import COMMANDS, is_alive, wait_until
from torsion import __version__

HOMES = sorted(Path(__file__).parent.glob("*.tar.xz"))
_CENTURY = "36500d"
_COMMANDS = (
    *("qstat -f -1 -t 0 1 2 3 4 5 6", "tracejob -n 36500 0 1 5", "torsion token --list"),
    *("qmgr -c 'print server'", "qmgr -c 'print node head'", "showconfig | grep -v default"),
    "showres | grep -o '^upkeep[.0-9]*'",
    "cat /var/spool/torsion/server_priv/accounting/*",
)
# They name the present, or the installation.
_PASSING = ("comment = Not Running", "Walltime.Remaining", " state = ", "expires", " in ")


def what_commands_say(head):
    return {it: head.root.ok("sh", "-c", it, env={"TZ": "UTC"}).splitlines() for it in _COMMANDS}


def unpack(path, head):
    """Returns what the commands said when it was stored."""
    with tarfile.open(path) as archive:
        # Keeps owners and modes. Before Python 3.11.4, `extract` has no argument for that.
        archive.extraction_filter = lambda member, _: member
        for member in archive:
            if member.name != "said.json":
                folder = head.homes.parent if member.name.startswith("home/") else head.directory
                archive.extract(member, folder, numeric_owner=True)
        return json.load(archive.extractfile("said.json"))


def _fill(network):
    head, admin, alice = network.head, network.admin, network.alice
    network.set(f"job_history_duration = {_CENTURY}, certificate_lifetime = 3000d")
    network.join(head, "--slots", "2")
    network.token("--names", "rack-*", "--expires", "never", "--uses", "9")
    admin.qmgr(
        "create queue long queue_type=execution,enabled=true,resources_max.walltime=99:00:00"
    )
    admin.qmgr("set node head properties = fast")
    admin.ok("torsion", "policy", "set", "USERCFG[alice]", "MAXJOB=9", "FSTARGET=40")
    admin.ok("setres", "-n", "upkeep", "-s", "00:00:00_01/01/2060", "-d", "1:00:00", "ALL")

    def submit(script, *words):
        return alice.ok(
            "env", "PATH=/usr/bin:/bin", COMMANDS / "qsub", *words, stdin=script
        ).strip()

    for script in ("echo done", "exit 3"):
        alice.wait_for(submit(script, "-A", "lab", "-l", "mem=200mb,walltime=600"))
    submit('echo "$GREETING"', "-h", "-N", "held", "-v", "GREETING=grüß dich")
    submit("true", "-h", "-N", "array", "-t", "1-9:2%2")
    submit("true", "-W", "depend=afterok:2:3[]")
    counter = submit(SAVING_COUNTER, "-c", "signal=USR1", "-o", "counted", "-l", "walltime=600")
    await_growth(Logs(alice, counter))
    alice.ok("qhold", counter)
    alice.wait_for(counter, "H")
    submit("true", "-q", "long", "-l", "nodes=1:fast")
    submit("echo $$ > pid; until [ -e end ]; do sleep 0.1; done; exit 9", "-l", "walltime=600")
    shell = alice.process_in("pid")
    wait_until(lambda: "session_id" in alice.job("7"))
    said = what_commands_say(head)
    head.kill("pbs_server")
    (alice.work / "end").touch()
    wait_until(lambda: not is_alive(shell) and "OBIT" in admin.ok("momctl", "-d", "0"))
    admin.ok("torsion", "down")
    return {it: [x for x in said[it] if not any(word in x for word in _PASSING)] for it in said}


def _is_kept(member):
    parts = Path(member.name).parts
    return None if {"bin", "mom_logs", "server_logs", "jobs", "aux"} & {*parts} else member


def _store():
    with tempfile.TemporaryDirectory() as scratch, started_network(Path(scratch)) as network:
        (said := Path(scratch, "said.json")).write_text(json.dumps(_fill(network), indent=1))
        with tarfile.open(Path(__file__).with_name(f"{__version__}.tar.xz"), "x:xz") as archive:
            archive.add(said, said.name)
            archive.add(network.head.home, "var/spool/torsion", filter=_is_kept)
            archive.add(network.alice.work, "home/alice")


if __name__ == "__main__":
    _store()
