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
    "Within a job, runs a program once for each line of PBS_NODEFILE, and waits for all.\n"
    "It exits with the status of the first task that failed.",
    {
        "c": ("COPIES", "only on the first so many lines"),
        "n": ("LINE", "only on this line, counting from 0"),
        "h": ("NODE", "once, on this node"),
        "u": ("", "once on each node"),
        "s": ("", "one task after another"),
        "o": ("", "show each task's output in one piece, when it ends"),
        "v": ("", "say when each task starts and ends"),
        "e": ("LIST", "give tasks these variables: NAME=VALUE or NAME, with commas between"),
        "E": ("", "give tasks all of this command's variables, which they get by default"),
    },
    options_first=True,
    speaker="pbsdsh()",
)
# With -o, a task that writes more is shown in pieces after all.
_MOST_HELD_BYTES = 1 << 20


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, arguments = COMMAND.parse(words)
    flags = dict(options)
    if not arguments:
        raise COMMAND.usage_error("name a program")
    given = _listed_variables([value for letter, value in options if letter == "e"])
    nodes = job_nodes()
    output = _Output(whole="o" in flags)
    tasks = TaskLauncher(COMMAND.name, output.write, feeds_input=False)
    lines = _chosen_lines(nodes, flags)
    statuses = {}
    for group in [[line] for line in lines] if "s" in flags else [lines]:
        for line in group:
            variables = {b"PBS_VNODENUM": b"%d" % line, b"PBS_TASKNUM": b"%d" % (line + 2)}
            tasks.start(Task(line, nodes[line], arguments, given | variables))
            if "v" in flags:
                _say(f"spawned task {line}")
        for line, status in tasks.exits():
            output.flush(line)
            statuses[line] = status
            if status or "v" in flags:
                _say(f"task {line} exit status {status}")
        if tasks.interrupted:
            break
    return next((statuses[line] for line in lines if statuses.get(line)), 0)


class _Output:
    """Tasks' lines are never mixed."""

    def __init__(self, *, whole: bool) -> None:
        self._whole = whole
        self._held: dict[tuple[int, int], bytes] = {}

    def write(self, task: int, stream: int, data: bytes) -> None:
        data = self._held.pop((task, stream), b"") + data
        cut = 0 if self._whole else data.rfind(b"\n") + 1
        cut = len(data) if len(data) - cut > _MOST_HELD_BYTES else cut
        write_out(stream, data[:cut])
        self._held[task, stream] = data[cut:]

    def flush(self, task: int) -> None:
        for stream in (1, 2):
            write_out(stream, self._held.pop((task, stream), b""))


def _listed_variables(lists: list[str]) -> dict[bytes, bytes]:
    """They replace even those that each node sets, such as TMPDIR."""
    variables = {}
    for item in [item for text in lists for item in split_list(text)]:
        name, equals, value = item.lstrip().partition("=")
        if not name:
            raise COMMAND.usage_error(f"-e needs NAME or NAME=VALUE, not {item!r}")
        if equals or name in os.environ:
            variables[os.fsencode(name)] = os.fsencode(value if equals else os.environ[name])
        else:
            COMMAND.say(f"warning: -e: {name} is not set")
    return variables


def _chosen_lines(nodes: list[str], flags: dict[str, str]) -> list[int]:
    if len(flags.keys() & set("nh")) + bool(flags.keys() & set("cu")) > 1:
        raise COMMAND.usage_error("-n and -h each go with none of -c, -n, -h and -u")
    if "h" in flags:
        for line, node in enumerate(nodes):
            if flags["h"] in (node, node.partition(".")[0]):
                return [line]
        raise PbsError(1, f"{flags['h']} is not one of the job's nodes")
    lines = list(range(len(nodes)))
    if "u" in flags:
        lines = sorted({node: line for line, node in reversed(list(enumerate(nodes)))}.values())
    for letter in flags.keys() & set("cn"):
        if not is_number(flags[letter]):
            raise COMMAND.usage_error(f"-{letter} needs a whole number, not {flags[letter]!r}")
        wanted = int(flags[letter]) + (letter == "n")
        if wanted > len(lines):
            raise PbsError(1, f"only {len(lines)} nodes available")
        lines = lines[wanted - 1 : wanted] if letter == "n" else lines[:wanted]
    return lines


def _say(text: str) -> None:
    print(f"{COMMAND.speaker}: {text}", file=sys.stderr, flush=True)
