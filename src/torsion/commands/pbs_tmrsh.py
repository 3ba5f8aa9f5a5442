"""pbs_tmrsh: what rsh and ssh would do, but only within the job. MPI's launchers call it."""

import os
import pwd
import shlex

from torsion.client.remote import write_out
from torsion.commands.command import Command
from torsion.commands.tasks import LOST, Task, Tasks
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "pbs_tmrsh",
    "NODE COMMAND...",
    "Within a job, runs a shell command on one of its nodes, and exits with its status.",
    {
        "n": ("", "give it no input"),
        "l": ("USER", "the job's owner; nobody else is possible"),
        "x": ("", "as in ssh: do not forward X, which is never done"),
        "q": ("", "as in ssh: say nothing needless, which is always so"),
        "T": ("", "as in ssh: give it no terminal, which it never has"),
    },
    options_first=True,
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    # rsh also takes options after the host, and Hydra puts -n there.
    more_options, command = COMMAND.parse(operands[1:])
    flags = dict(options + more_options)
    if not command:
        raise COMMAND.usage_error("name a node and a command")
    user, _, node = operands[0].rpartition("@")
    if (user := user or flags.get("l", "")) and user != pwd.getpwuid(os.geteuid()).pw_name:
        raise PbsError(LOST, f"tasks run as the job's owner, not as {user}")
    tasks = Tasks(
        COMMAND.name, lambda _, stream, data: write_out(stream, data), feeds_input="n" not in flags
    )
    tasks.start(Task(0, node, ["/bin/sh", "-c", " ".join(_with_way_back(command))], {}))
    ((_, status),) = tasks.exits()
    return status


def _with_way_back(command: list[str]) -> list[str]:
    """MPICH's proxy calls this node back by name, which on a cluster without DNS means nothing."""
    address = os.environ.get("TORSION_NODE_ADDRESS")
    if not address or "hydra_pmi_proxy" not in command[0] or "--control-port" not in command[:-1]:
        return command
    position = command.index("--control-port") + 1
    name, _, port = command[position].rpartition(":")
    name, address = shlex.quote(name), shlex.quote(address)
    reachable = f"$(getent hosts {name} > /dev/null && echo {name} || echo {address}):{port}"
    return [*command[:position], reachable, *command[position + 1 :]]
