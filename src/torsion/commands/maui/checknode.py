"""checknode: show a node as the scheduler sees it."""

import time
from collections.abc import Iterator

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common, queries
from torsion.commands.maui.formatting import (
    NONE,
    bracketed,
    date,
    duration,
    hold_length,
    size,
    time_until,
)
from torsion.protocol.maui_types import NodeHold, NodeStatus

COMMAND = Command(
    "checknode",
    "NODE...",
    "Shows a node's resources, its jobs, and what is reserved on it. ALL means every node.",
    {"v": ("", "also show the date and time at which each reservation starts")},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, names = COMMAND.parse_flags(words)
    if not names:
        raise COMMAND.usage_error("name a node")
    if names == ["ALL"]:
        names = []
    for node in queries.status_rows(Session(), "nodes", NodeStatus, names=names):
        print("\n".join(_report_lines(node, time.time(), verbose="v" in flags)))
    return 0


def _report_lines(node: NodeStatus, now: float, *, verbose: bool) -> Iterator[str]:
    used_bytes = 0 if node.state == "Down" else max(0, node.memory_bytes - node.available_bytes)
    running = [hold for hold in node.holds if hold.state == "Running"]
    dedicated_slots = sum(hold.slots for hold in running)
    classes = [f"{queue} {node.free_slots}:{node.slots}" for queue in node.queues]
    yield f"\n\nchecking node {node.name}\n"
    yield f"State: {node.state:>9}  (in current state for {duration(node.in_state_s)})"
    yield f"Configured Resources: {_resources(node.slots, node.memory_bytes, node.gpus)}"
    yield f"Utilized   Resources: {_resources(min(node.slots, round(node.load)), used_bytes, 0)}"
    yield f"Dedicated  Resources: {_resources(dedicated_slots, node.taken_bytes, node.taken_gpus)}"
    yield f"Opsys:         linux  Arch:      {NONE}"
    yield f"Speed: {node.speed:9.2f}  Load: {node.load:11.3f}"
    yield "Network:    [DEFAULT]"
    yield f"Features:   {bracketed(node.features)}"
    yield "Attributes: [Batch]"
    yield f"Classes:    {bracketed(classes)}\n"
    up = _time_with_percentage(node.up_s, node.known_s)
    active = _time_with_percentage(node.active_s, node.known_s)
    yield f"Total Time: {duration(node.known_s)}  Up: {up}  Active: {active}\n"
    yield "Reservations:"
    for hold in sorted(node.holds, key=lambda hold: hold.start):
        yield _hold_line(hold, now, verbose=verbose)
    if not node.holds:
        yield "NOTE:  no reservations on node"
    if running:
        yield f"JobList:  {','.join(hold.name for hold in running)}"
    if node.why:
        yield f"ALERT:  node is {node.why}"
    if node.faults:
        yield f"ALERT:  {node.faults}"
    yield ""


def _hold_line(hold: NodeHold, now: float, *, verbose: bool) -> str:
    kind = "Job" if hold.state else "User"
    times = f"{duration(hold.start - now)} -> {time_until(hold.end, now)} ({hold_length(hold)})"
    line = f"  {kind} '{hold.name}'(x{hold.slots})  {times}"
    return f"{line}  {date(hold.start)}" if verbose else line


def _time_with_percentage(part_s: float, whole_s: float) -> str:
    return f"{duration(part_s)} ({100 * part_s / (whole_s or 1):.2f}%)"


def _resources(slots: int, memory_bytes: int, gpus: int) -> str:
    amounts = []
    if slots:
        amounts.append(f"PROCS: {slots}")
    if memory_bytes:
        amounts.append(f"MEM: {size(memory_bytes)}")
    if gpus:
        amounts.append(f"GPUS: {gpus}")
    return "  ".join(amounts) or NONE
