"""pbs_tmrsh: what rsh and ssh would do, but only within the job. MPI's launchers call it."""

import os
import pwd
from contextlib import suppress
from itertools import pairwise

from torsion.client.task_client import write_out
from torsion.commands.common.command import Command
from torsion.commands.pbs.task_launch import LOST, Task, TaskLauncher, job_nodes
from torsion.pbs import hydra, open_mpi
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import is_number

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
    options, operands = COMMAND.parse(_as_for_rsh(words))
    # rsh also takes options after the host, and Hydra puts -n there.
    more_options, command = COMMAND.parse(operands[1:])
    flags = dict(options + more_options)
    if not command:
        raise COMMAND.usage_error("name a node and a command")
    user, _, node = operands[0].rpartition("@")
    if (user := user or flags.get("l", "")) and user != pwd.getpwuid(os.geteuid()).pw_name:
        raise PbsError(LOST, f"tasks run as the job's owner, not as {user}")
    tasks = TaskLauncher(
        COMMAND.name, lambda _, stream, data: write_out(stream, data), feeds_input="n" not in flags
    )
    launcher = _callers_words()
    if hydra.MPICH_PROXY in command[0] and os.environ.get("CUDA_VISIBLE_DEVICES"):
        _warn_of_copied_gpus(node, launcher)
    line = open_mpi.keeping_own_gpus(hydra.shell_line(command, os.environ), launcher, os.environ)
    tasks.start(Task(0, node, [*_shell(), "-c", line], {}))
    ((_, status),) = tasks.exits()
    return status


def _callers_words() -> list[str]:
    with suppress(OSError), open(f"/proc/{os.getppid()}/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")]
    return []


def _warn_of_copied_gpus(node: str, launcher: list[str]) -> None:
    """These flags of MPICH's mpiexec overrule HYDRA_ENV, and nothing here can undo them."""
    for flag, value in pairwise(launcher):
        name = flag.lstrip("-") if flag.startswith("-") else ""
        if name in ("genvall", "envall"):
            cause = flag
        elif name in ("genvlist", "envlist") and "CUDA_VISIBLE_DEVICES" in value.split(","):
            cause = f"CUDA_VISIBLE_DEVICES in {flag}"
        else:
            continue
        effect = f"gives the ranks on {node} the numbers of the first node's GPUs"
        COMMAND.say(f"warning: {cause} {effect}; without it, they still get your variables")
        return


def _shell() -> list[str]:
    """Debian's sh drops the functions that bash has exported, such as `module`."""
    if any(name.startswith("BASH_FUNC_") for name in os.environ) and os.path.exists(hydra.BASH):
        return [hydra.BASH, *hydra.WITHOUT_STARTUP_FILES]
    return ["/bin/sh"]


def _as_for_rsh(words: list[str]) -> list[str]:
    """Intel MPI uses pbsdsh's flags if a script or module has chosen its `pbs` launcher."""
    match words:
        case ["-n", line, "--", program, *rest] if program.endswith(hydra.INTEL_PROXY):
            nodes = job_nodes()
            if not is_number(line) or int(line) >= len(nodes):
                raise PbsError(LOST, f"the node file has no line {line}")
            return [nodes[int(line)], program, *rest]
    return words
