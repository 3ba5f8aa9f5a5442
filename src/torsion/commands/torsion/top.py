"""`torsion top`. Users' words are always `Text`, so that rich finds no markup in them."""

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

_MOST_PROBLEMS, _MOST_NAMED_NODES, _MAP_LINES, _BAR_CELLS = 3, 24, 6, 10
_LEVELS = "▁▂▃▄▅▆▇█"
_STYLES = {"down": "red", "offline": "yellow", "held": "yellow", "running": "green"}


def top(arguments: Namespace) -> int:
    console = Console()
    if arguments.once or not console.is_terminal:
        console = Console(width=None if console.is_terminal else 160)
        console.print(_view(Client(), arguments.user, console.width, 200))
        return 0
    client = Client(patience_s=0)
    with _keys_at_once(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                view = _view(client, arguments.user, *console.size)
            except Unreachable as error:
                view = Text(f"The server does not answer: {error.cause}", style="red")
            live.update(view, refresh=True)
            keyboard = [sys.stdin] * sys.stdin.isatty()
            if select.select(keyboard, [], [], arguments.interval)[0] and os.read(0, 64) in (
                b"",
                b"q",
                b"Q",
            ):
                return 0


@contextmanager
def _keys_at_once() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    earlier = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, earlier)


def _view(client: Client, user: str, width: int, height: int) -> RenderableType:
    problems = [it for it in client.findings() if it.serious]
    lines = [_heading(client.summary())]
    lines += (Text(f"! {it.subject}: {it.cause}", "red") for it in problems[:_MOST_PROBLEMS])
    if len(problems) > _MOST_PROBLEMS:
        lines.append(Text(f"! {len(problems) - _MOST_PROBLEMS} more; see `torsion doctor`", "red"))
    lines += (Text(), *_map(client.nodes(), width), Text())
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis"
    room = max(2, height - len(lines) - 1)
    active = client.search(user=user, states=("running", "suspended", "exiting"), limit=room)[0]
    waiting = client.search(user=user, states=("queued", "held", "waiting"), limit=room)[0]
    active = active[: max(room // 2, room - len(waiting))]
    return Group(*lines, _jobs([*active, *waiting][:room]))


def _heading(summary: Summary) -> Text:
    counts = (
        f"{sum(getattr(it, state) for it in summary.queues)} {state}"
        for state in ("running", "queued", "held")
    )
    gpus = f", {summary.used_gpus}/{summary.gpus} GPUs" * bool(summary.gpus)
    busy = f"{summary.used_slots}/{summary.slots} slots{gpus}"
    return Text(
        f"{summary.server} {time.strftime('%H:%M:%S')}  {busy}  {', '.join(counts)}", "bold"
    )


def _map(nodes: list[Node], width: int) -> Iterator[Text]:
    """Each node with its name if they are few, and else as one character, the troubled first."""
    named = len(nodes) <= _MOST_NAMED_NODES
    longest = max((len(it.name) for it in nodes), default=0)
    if named:
        cells = [_named(it, longest) for it in nodes]
    else:
        cells = [_mark(it) for it in sorted(nodes, key=lambda it: not it.reason)]
    across = max(1, width // max((len(it) for it in cells), default=1))
    for first in range(0, len(cells), across)[: None if named else _MAP_LINES]:
        yield Text().join(cells[first : first + across])


def _named(node: Node, longest: int) -> Text:
    filled = -(-_BAR_CELLS * node.used_slots // max(1, node.slots))
    state = node.state if node.reason else f"{node.used_slots}/{node.slots}"
    bar = ("█" * filled).ljust(_BAR_CELLS, "·")
    return Text(f"{node.name:{longest}} {bar} {state:9} ", _STYLES.get(node.state, "cyan"))


def _mark(node: Node) -> Text:
    level = _LEVELS[min(node.used_slots, node.slots) * (len(_LEVELS) - 1) // max(1, node.slots)]
    return Text("x" if node.reason else level, _STYLES.get(node.state, "cyan"))


def _jobs(jobs: list[Job]) -> Table:
    table = Table(box=None, pad_edge=False, expand=True, header_style="reverse")
    for heading in ("JOB", "NAME", "USER", "STATE", "SLOTS", "TIME", "CPU"):
        table.add_column(heading, no_wrap=True, max_width=20)
    table.add_column("WHERE, OR WHY NOT", no_wrap=True, ratio=1)
    for job in jobs:
        where = job.reason or ",".join(job.nodes)
        if counts := job.elements:
            where = f"{counts.running} running, {counts.waiting} waiting of {counts.total}"
        cells = (
            *(job.id.partition(".")[0], job.name, job.user, job.state, str(job.slots)),
            format_duration(
                job.walltime_s if job.started_at else max(0, time.time() - job.submitted_at)
            ),
            "" if job.cpu_efficiency is None else f"{job.cpu_efficiency:.0%}",
            where,
        )
        table.add_row(*(Text(one_line(it)) for it in cells), style=_STYLES.get(job.state))
    return table
