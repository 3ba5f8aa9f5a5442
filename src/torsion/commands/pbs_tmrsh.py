"""pbs_tmrsh: what rsh and ssh would do, but only within the job. MPI's launchers call it."""

import os
import pwd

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
    tasks = Tasks(lambda _, stream, data: write_out(stream, data), feeds_input="n" not in flags)
    tasks.start(Task(0, node, ["/bin/sh", "-c", " ".join(command)], {}))
    ((_, status),) = tasks.exits()
    return status
