"""pbs_tmrsh: a replacement for rsh and ssh that stays within the job. MPI launchers call it."""

import os
import pwd
from contextlib import suppress
from itertools import pairwise

from torsion.client.task_client import EXIT_LOST, write_out
from torsion.commands.common.command import Command
from torsion.commands.pbs.task_launch import Task, TaskLauncher, job_nodes
from torsion.pbs import hydra, open_mpi
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import is_number

COMMAND = Command(
    "pbs_tmrsh",
    "NODE COMMAND...",
    "Runs a shell command on one of the current job's nodes, and exits with the command's status.",
    {
        "n": ("", "give the command no input"),
        "l": ("USER", "the user to run as, who must be the job's owner"),
        "x": ("", "accepted as in ssh; X11 is never forwarded"),
        "q": ("", "accepted as in ssh; pbs_tmrsh is always quiet"),
        "T": ("", "accepted as in ssh; the command never gets a terminal"),
    },
    options_first=True,
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, operands = COMMAND.parse_flags(_translate_pbsdsh_flags(words))
    # rsh also takes options after the host, and Hydra puts -n there.
    later_flags, remote_command = COMMAND.parse_flags(operands[1:])
    flags |= later_flags
    if not remote_command:
        raise COMMAND.usage_error("name a node and a command")
    user, _, node = operands[0].rpartition("@")
    user = user or flags.get("l", "")
    if user and user != pwd.getpwuid(os.geteuid()).pw_name:
        raise PbsError(EXIT_LOST, f"tasks run as the job's owner, not as {user}")

    launcher = TaskLauncher(COMMAND.name, _write_output, forward_input="n" not in flags)
    mpiexec_words = _parent_command_line()
    if hydra.MPICH_PROXY in remote_command[0] and os.environ.get("CUDA_VISIBLE_DEVICES"):
        _warn_of_copied_gpus(node, mpiexec_words)
    shell_line = hydra.shell_line(remote_command, os.environ)
    shell_line = open_mpi.keeping_own_gpus(shell_line, mpiexec_words, os.environ)
    launcher.start(Task(0, node, [*_shell(), "-c", shell_line], {}))
    [(_, status)] = launcher.wait_for_exits()
    return status


def _write_output(_task_number: int, stream: int, data: bytes) -> None:
    write_out(stream, data)


def _parent_command_line() -> list[str]:
    with suppress(OSError), open(f"/proc/{os.getppid()}/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")]
    return []


def _warn_of_copied_gpus(node: str, mpiexec_words: list[str]) -> None:
    """Warns if MPICH's mpiexec was told to copy CUDA_VISIBLE_DEVICES to the other nodes.

    These flags overrule HYDRA_ENV, and nothing here can undo them.
    """
    for flag, value in pairwise(mpiexec_words):
        name = flag.lstrip("-") if flag.startswith("-") else ""
        if name in ("genvall", "envall"):
            cause = flag
        elif name in ("genvlist", "envlist") and "CUDA_VISIBLE_DEVICES" in value.split(","):
            cause = f"CUDA_VISIBLE_DEVICES in {flag}"
        else:
            continue
        COMMAND.warn(
            f"{cause} gives the ranks on {node} the numbers of the first node's GPUs;"
            " without it, they still get your variables"
        )
        return


def _shell() -> list[str]:
    """Chooses bash if it has exported functions such as `module`, which Debian's sh would drop."""
    if any(name.startswith("BASH_FUNC_") for name in os.environ) and os.path.exists(hydra.BASH):
        return [hydra.BASH, *hydra.WITHOUT_STARTUP_FILES]
    return ["/bin/sh"]


def _translate_pbsdsh_flags(words: list[str]) -> list[str]:
    """Turns `-n LINE -- PROGRAM...` into `NODE PROGRAM...`.

    Intel MPI passes pbsdsh's flags if a script or a module has chosen its `pbs` launcher.
    """
    match words:
        case ["-n", line, "--", program, *arguments] if program.endswith(hydra.INTEL_PROXY):
            nodes = job_nodes()
            if not is_number(line) or int(line) >= len(nodes):
                raise PbsError(EXIT_LOST, f"the node file has no line {line}")
            return [nodes[int(line)], program, *arguments]
    return words
