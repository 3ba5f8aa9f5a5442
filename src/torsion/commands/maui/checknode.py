"""checknode: a node as the scheduler sees it."""

import time
from collections.abc import Iterator

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.maui.common import NONE, duration, size
from torsion.protocol.maui_types import NodeStatus

COMMAND = Command(
    "checknode",
    "NODE...",
    "Shows a node's resources, its jobs, and what is reserved on it. ALL is every node.",
    {"v": ("", "also show when each reservation starts by the clock")},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    options, names = COMMAND.parse(words)
    if not names:
        raise COMMAND.usage_error("name a node")
    for node in common.survey_rows(
        Session(), "nodes", NodeStatus, names=[] if names == ["ALL"] else names
    ):
        print("\n".join(_lines(node, time.time(), verbose=bool(options))))
    return 0


def _lines(node: NodeStatus, now: float, *, verbose: bool) -> Iterator[str]:
    used_bytes = max(0, node.memory_bytes - node.available_bytes) * (node.state != "Down")
    running = [hold for hold in node.holds if hold.state == "Running"]
    taken = sum(hold.slots for hold in running)
    classes = [f"{queue} {node.free_slots}:{node.slots}" for queue in node.queues]
    yield f"\n\nchecking node {node.name}\n"
    yield f"State: {node.state:>9}  (in current state for {duration(node.in_state_s)})"
    yield f"Configured Resources: {_resources(node.slots, node.memory_bytes, node.gpus)}"
    yield f"Utilized   Resources: {_resources(min(node.slots, round(node.load)), used_bytes, 0)}"
    yield f"Dedicated  Resources: {_resources(taken, node.taken_bytes, node.taken_gpus)}"
    yield f"Opsys:         linux  Arch:      {NONE}"
    yield f"Speed: {node.speed:9.2f}  Load: {node.load:11.3f}"
    yield "Network:    [DEFAULT]"
    yield f"Features:   {common.bracketed(node.features)}"
    yield "Attributes: [Batch]"
    yield f"Classes:    {common.bracketed(classes)}\n"
    up, active = (
        f"{duration(seconds)} ({100 * seconds / (node.known_s or 1):.2f}%)"
        for seconds in (node.up_s, node.active_s)
    )
    yield f"Total Time: {duration(node.known_s)}  Up: {up}  Active: {active}\n"
    yield "Reservations:"
    for hold in sorted(node.holds, key=lambda hold: hold.start):
        times = f"{duration(hold.start - now)} -> {duration(hold.end and hold.end - now)}"
        length = duration(hold.end and hold.end - hold.start)
        clock = f"  {common.date(hold.start)}" * verbose
        kind = "Job" if hold.state else "User"
        yield f"  {kind} '{hold.name}'(x{hold.slots})  {times} ({length}){clock}"
    if not node.holds:
        yield "NOTE:  no reservations on node"
    if running:
        yield f"JobList:  {','.join(hold.name for hold in running)}"
    if node.why:
        yield f"ALERT:  node is {node.why}"
    if node.faults:
        yield f"ALERT:  {node.faults}"
    yield ""


def _resources(slots: int, memory_bytes: int, gpus: int) -> str:
    amounts = {"PROCS": slots, "MEM": memory_bytes and size(memory_bytes), "GPUS": gpus}
    return "  ".join(f"{name}: {amount}" for name, amount in amounts.items() if amount) or NONE
