"""`torsion top`: watch the cluster's nodes, jobs and problems.

Whatever users wrote is always wrapped in `Text`, so that rich finds no markup in it.
"""

import math
import os
import select
import sys
import termios
import time
import tty
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.pbs.escaping import one_line
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Job, Node, Summary

_MAX_PROBLEMS = 3
# With more nodes than this, the map shows each node as one character, in a few lines at most.
_MAX_NAMED_NODES = 24
_MAX_MAP_LINES = 6
_BAR_CELLS = 10
# The size of a view that is printed once. On a terminal, the terminal's width is used.
_PRINTED_WIDTH = 160
_PRINTED_HEIGHT = 200
_LOAD_LEVELS = "▁▂▃▄▅▆▇█"
_STYLE_BY_STATE = {"down": "red", "offline": "yellow", "held": "yellow", "running": "green"}


def main(arguments: Namespace) -> int:
    console = Console()
    if arguments.once or not console.is_terminal:
        console = Console(width=None if console.is_terminal else _PRINTED_WIDTH)
        console.print(_view(Client(), arguments.user, console.width, _PRINTED_HEIGHT))
        return 0
    client = Client(patience_s=0)
    with _unbuffered_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                view = _view(client, arguments.user, *console.size)
            except Unreachable as error:
                view = Text(f"The server does not answer: {error.cause}", style="red")
            live.update(view, refresh=True)
            if _user_quits_within(arguments.interval):
                return 0


@contextmanager
def _unbuffered_keys() -> Iterator[None]:
    """Makes the terminal pass on each key at once, without waiting for Enter."""
    if not sys.stdin.isatty():
        yield
        return
    saved_settings = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, saved_settings)


def _user_quits_within(timeout_s: float) -> bool:
    """Waits for a key, and returns whether it was q or the end of the input."""
    inputs = [sys.stdin] if sys.stdin.isatty() else []
    readable, _, _ = select.select(inputs, [], [], timeout_s)
    return bool(readable) and os.read(0, 64) in (b"", b"q", b"Q")


def _view(client: Client, user: str, width: int, height: int) -> RenderableType:
    problem_lines = _problem_lines(client)
    lines = [_heading(client.summary()), *problem_lines, Text()]
    lines += _node_map(client.nodes(), width)
    lines.append(Text())
    for line in lines:
        line.no_wrap = True
        line.overflow = "ellipsis"
    max_jobs = max(2, height - len(lines) - 1)
    return Group(*lines, _job_table(_jobs_to_show(client, user, max_jobs)))


def _heading(summary: Summary) -> Text:
    busy = f"{summary.used_slots}/{summary.slots} slots"
    if summary.gpus:
        busy += f", {summary.used_gpus}/{summary.gpus} GPUs"
    running = sum(queue.running for queue in summary.queues)
    queued = sum(queue.queued for queue in summary.queues)
    held = sum(queue.held for queue in summary.queues)
    counts = f"{running} running, {queued} queued, {held} held"
    if suspended := sum(queue.suspended for queue in summary.queues):
        counts += f", {suspended} suspended"
    return Text(f"{summary.server} {time.strftime('%H:%M:%S')}  {busy}  {counts}", "bold")


def _problem_lines(client: Client) -> list[Text]:
    problems = [finding for finding in client.findings() if finding.serious]
    texts = [f"! {problem.subject}: {problem.cause}" for problem in problems[:_MAX_PROBLEMS]]
    if len(problems) > _MAX_PROBLEMS:
        texts.append(f"! {len(problems) - _MAX_PROBLEMS} more; see `torsion doctor`")
    return [Text(text, "red") for text in texts]


def _node_map(nodes: list[Node], width: int) -> list[Text]:
    """Shows a few nodes by name, or many as one character each, with the troubled ones first."""
    if len(nodes) <= _MAX_NAMED_NODES:
        name_width = max((len(node.name) for node in nodes), default=0)
        return list(_arranged_in_lines([_node_bar(node, name_width) for node in nodes], width))
    troubled_first = sorted(nodes, key=lambda node: not node.reason)
    shown = troubled_first[: _MAX_MAP_LINES * max(1, width)]
    return list(_arranged_in_lines([_node_character(node) for node in shown], width))


def _arranged_in_lines(cells: list[Text], width: int) -> Iterator[Text]:
    cell_width = max(map(len, cells), default=1)
    cells_per_line = max(1, width // cell_width)
    for first in range(0, len(cells), cells_per_line):
        yield Text().join(cells[first : first + cells_per_line])


def _node_bar(node: Node, name_width: int) -> Text:
    filled_cells = math.ceil(_BAR_CELLS * node.used_slots / max(1, node.slots))
    bar = ("█" * filled_cells).ljust(_BAR_CELLS, "·")
    state = node.state if node.reason else f"{node.used_slots}/{node.slots}"
    return Text(f"{node.name:{name_width}} {bar} {state:9} ", _node_style(node))


def _node_character(node: Node) -> Text:
    if node.reason:
        return Text("x", _node_style(node))
    level = min(node.used_slots, node.slots) * (len(_LOAD_LEVELS) - 1) // max(1, node.slots)
    return Text(_LOAD_LEVELS[level], _node_style(node))


def _node_style(node: Node) -> str:
    return _STYLE_BY_STATE.get(node.state, "cyan")


def _jobs_to_show(client: Client, user: str, max_jobs: int) -> list[Job]:
    """Active jobs come first. If both kinds are many, active and waiting jobs get half each."""
    active, _ = client.search(user=user, states=("running", "suspended", "exiting"), limit=max_jobs)
    waiting, _ = client.search(user=user, states=("queued", "held", "waiting"), limit=max_jobs)
    max_active = max(max_jobs // 2, max_jobs - len(waiting))
    return (active[:max_active] + waiting)[:max_jobs]


def _job_table(jobs: list[Job]) -> Table:
    table = Table(box=None, pad_edge=False, expand=True, header_style="reverse")
    for heading in ("JOB", "NAME", "USER", "STATE", "SLOTS", "TIME", "CPU"):
        table.add_column(heading, no_wrap=True, max_width=20)
    table.add_column("WHERE, OR WHY NOT", no_wrap=True, ratio=1)
    for job in jobs:
        cells = [Text(one_line(text)) for text in _job_cells(job)]
        table.add_row(*cells, style=_STYLE_BY_STATE.get(job.state))
    return table


def _job_cells(job: Job) -> list[str]:
    short_id = job.id.partition(".")[0]
    # TIME is how long the job has run or, if it has not started, how long it has waited.
    elapsed_s = job.walltime_s if job.started_at else max(0, time.time() - job.submitted_at)
    cpu = "" if job.cpu_efficiency is None else f"{job.cpu_efficiency:.0%}"
    if elements := job.elements:
        where = f"{elements.running} running, {elements.waiting} waiting of {elements.total}"
    else:
        where = job.reason or ",".join(job.nodes)
    slots = str(job.slots)
    return [short_id, job.name, job.user, job.state, slots, format_duration(elapsed_s), cpu, where]
