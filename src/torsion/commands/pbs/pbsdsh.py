"""pbsdsh: run a program on the job's nodes."""

import os
import sys

from torsion.client.task_client import write_out
from torsion.commands.common.command import Command
from torsion.commands.pbs.task_launch import Task, TaskLauncher, job_nodes
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import is_number
from torsion.pbs.getopt import split_list

COMMAND = Command(
    "pbsdsh",
    "PROGRAM [ARGUMENT...]",
    "Runs a program once for each line of the current job's PBS_NODEFILE.\n"
    "It waits for all these tasks, and exits with the status of the first one that failed.",
    {
        "c": ("COPIES", "run only on this many lines, from the first"),
        "n": ("LINE", "run only on this line, counting from 0"),
        "h": ("NODE", "run once, on this node"),
        "u": ("", "run once on each node"),
        "s": ("", "run the tasks one after another"),
        "o": ("", "show each task's output in one piece, when the task ends"),
        "v": ("", "say when each task starts and ends"),
        "e": ("LIST", "give the tasks these variables: NAME=VALUE or NAME, separated by commas"),
        "E": ("", "give the tasks all of this command's variables, which they get by default"),
    },
    options_first=True,
    message_prefix="pbsdsh()",
)
# When a task has written more than this, its output is shown even if that splits a line or, with
# -o, the whole.
_MAX_BUFFERED_BYTES = 1 << 20


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, arguments = COMMAND.parse(words)
    flags = dict(options)
    if not arguments:
        raise COMMAND.usage_error("name a program")
    given_variables = _parse_variables([value for letter, value in options if letter == "e"])
    nodes = job_nodes()
    output = _OutputBuffers(until_task_ends="o" in flags)
    launcher = TaskLauncher(COMMAND.name, output.write, forward_input=False)
    # Each task is numbered after its line of the node file.
    lines = _chosen_lines(nodes, flags)
    batches = [[line] for line in lines] if "s" in flags else [lines]
    status_by_line = {}
    for batch in batches:
        for line in batch:
            variables = {b"PBS_VNODENUM": b"%d" % line, b"PBS_TASKNUM": b"%d" % (line + 2)}
            launcher.start(Task(line, nodes[line], arguments, given_variables | variables))
            if "v" in flags:
                _report(f"spawned task {line}")
        for line, status in launcher.wait_for_exits():
            output.flush(line)
            status_by_line[line] = status
            if status or "v" in flags:
                _report(f"task {line} exit status {status}")
        if launcher.interrupted:
            break
    failures = (status_by_line[line] for line in lines if status_by_line.get(line))
    return next(failures, 0)


class _OutputBuffers:
    """Holds back each task's output, so that the lines of different tasks are never mixed."""

    def __init__(self, *, until_task_ends: bool) -> None:
        self._until_task_ends = until_task_ends
        self._buffers: dict[tuple[int, int], bytes] = {}

    def write(self, task_number: int, stream: int, data: bytes) -> None:
        data = self._buffers.pop((task_number, stream), b"") + data
        ready_bytes = 0 if self._until_task_ends else data.rfind(b"\n") + 1
        if len(data) - ready_bytes > _MAX_BUFFERED_BYTES:
            ready_bytes = len(data)
        write_out(stream, data[:ready_bytes])
        self._buffers[task_number, stream] = data[ready_bytes:]

    def flush(self, task_number: int) -> None:
        for stream in (1, 2):
            write_out(stream, self._buffers.pop((task_number, stream), b""))


def _parse_variables(lists: list[str]) -> dict[bytes, bytes]:
    """Reads the values of -e. They replace even the variables that a node sets, such as TMPDIR."""
    variables = {}
    for text in lists:
        for item in split_list(text):
            name, equals, value = item.lstrip().partition("=")
            if not name:
                raise COMMAND.usage_error(f"-e needs NAME or NAME=VALUE, not {item!r}")
            if equals or name in os.environ:
                variables[os.fsencode(name)] = os.fsencode(value if equals else os.environ[name])
            else:
                COMMAND.warn(f"-e: {name} is not set")
    return variables


def _chosen_lines(nodes: list[str], flags: dict[str, str]) -> list[int]:
    """The numbers of the node file's lines on which the flags ask for a task."""
    choosers = flags.keys() & set("chnu")
    if len(choosers) > 1 and choosers != {"c", "u"}:
        raise COMMAND.usage_error("-n and -h each go with none of -c, -n, -h and -u")
    if "h" in flags:
        return [_first_line_of(flags["h"], nodes)]
    lines = _first_line_of_each(nodes) if "u" in flags else list(range(len(nodes)))
    if "n" in flags:
        line = _number_value(flags, "n")
        _require_lines(lines, line + 1)
        return [line]
    if "c" in flags:
        copies = _number_value(flags, "c")
        _require_lines(lines, copies)
        return lines[:copies]
    return lines


def _first_line_of(name: str, nodes: list[str]) -> int:
    for line, node in enumerate(nodes):
        if name in (node, node.partition(".")[0]):
            return line
    raise PbsError(1, f"{name} is not one of the job's nodes")


def _first_line_of_each(nodes: list[str]) -> list[int]:
    first_lines: dict[str, int] = {}
    for line, node in enumerate(nodes):
        first_lines.setdefault(node, line)
    return list(first_lines.values())


def _number_value(flags: dict[str, str], letter: str) -> int:
    if not is_number(flags[letter]):
        raise COMMAND.usage_error(f"-{letter} needs a whole number, not {flags[letter]!r}")
    return int(flags[letter])


def _require_lines(lines: list[int], count: int) -> None:
    if count > len(lines):
        raise PbsError(1, f"only {len(lines)} nodes available")


def _report(text: str) -> None:
    print(f"{COMMAND.message_prefix}: {text}", file=sys.stderr, flush=True)
