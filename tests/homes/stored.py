"""Archives of the state directories of releases, which every later release must be able to open.

As root, `python -m tests.homes.stored` adds an archive for this release. Never change an existing
archive. Each is of a throwaway cluster on a private bridge, so its keys open nothing. The archive
of 0.1.0 was made by that command in a copy of commit 124978f. Add each release's code too: see
`installations.py`.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from tests.support.checkpoints import SAVING_COUNTER, Logs, await_growth
from tests.support.hosts import started_network
from tests.support.shell import COMMANDS, is_alive, wait_until
from torsion import __version__

STATE_ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
_CENTURY = "36500d"
# The member of an archive that has the output of `_COMMANDS`.
_OUTPUTS_FILE = "said.json"
_COMMANDS = (
    "qstat -f -1 -t 0 1 2 3 4 5 6",
    "tracejob -n 36500 0 1 5",
    "torsion token --list",
    "qmgr -c 'print server'",
    "qmgr -c 'print node head'",
    "showconfig | grep -v default",
    "showres | grep -o '^upkeep[.0-9]*'",
    "cat /var/spool/torsion/server_priv/accounting/*",
)
# A line with one of these texts depends on the time or on the installation, so it is not stored.
_VOLATILE_TEXTS = ("comment = Not Running", "Walltime.Remaining", " state = ", "expires", " in ")
_DIRECTORIES_LEFT_OUT = {"bin", "mom_logs", "server_logs", "jobs", "aux"}


def command_outputs(head):
    """Runs the commands that show the cluster's state, and returns the lines of each."""
    return {
        command: head.root.ok("sh", "-c", command, env={"TZ": "UTC"}).splitlines()
        for command in _COMMANDS
    }


def unpack(path, head):
    """Unpacks an archive onto the host, and returns the commands' output that it has."""
    with tarfile.open(path) as archive:
        # This keeps owners and modes. Before Python 3.11.4, `extract` has no argument for that.
        archive.extraction_filter = lambda member, _: member
        for member in archive:
            if member.name != _OUTPUTS_FILE:
                target = head.homes.parent if member.name.startswith("home/") else head.directory
                archive.extract(member, target, numeric_owner=True)
        return json.load(archive.extractfile(_OUTPUTS_FILE))


def _populate(network):
    """Gives the cluster settings and jobs of many kinds, and returns the commands' output."""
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
    outputs = command_outputs(head)
    # The last job ends while the server is down, so only the node's journal has that end.
    head.kill("pbs_server")
    (alice.work / "end").touch()
    wait_until(lambda: not is_alive(shell) and "OBIT" in admin.ok("momctl", "-d", "0"))
    admin.ok("torsion", "down")
    return {
        command: [line for line in lines if not _is_volatile(line)]
        for command, lines in outputs.items()
    }


def _is_volatile(line):
    return any(text in line for text in _VOLATILE_TEXTS)


def _archive_filter(member):
    return member if _DIRECTORIES_LEFT_OUT.isdisjoint(Path(member.name).parts) else None


def _write_archive():
    with tempfile.TemporaryDirectory() as scratch, started_network(Path(scratch)) as network:
        outputs_path = Path(scratch, _OUTPUTS_FILE)
        outputs_path.write_text(json.dumps(_populate(network), indent=1))
        with tarfile.open(Path(__file__).with_name(f"{__version__}.tar.xz"), "x:xz") as archive:
            archive.add(outputs_path, _OUTPUTS_FILE)
            archive.add(network.head.home, "var/spool/torsion", filter=_archive_filter)
            archive.add(network.alice.work, "home/alice")


if __name__ == "__main__":
    _write_archive()
