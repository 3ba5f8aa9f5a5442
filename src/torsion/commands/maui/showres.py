"""showres: the reservations of jobs and of admins."""

import time

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.maui.common import date, duration
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.protocol.maui_types import NodeHold, ReservationStatus

COMMAND = Command(
    "showres",
    "[RESERVATION...]",
    "Shows what is reserved: for running jobs, for the first waiting ones, and by admins.",
    {
        "n": ("", "node by node"),
        "g": ("", "with -n, name the node on every line, as showres always does"),
        "r": ("", "show times from now, as the Start and End columns always do"),
        "v": ("", "with who may use each admin's reservation"),
    },
    dict.fromkeys("osp", "there is one layout for reservations, and one for nodes"),
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    options, names = COMMAND.parse(words)
    flags = dict(options)
    common.check_one_of(COMMAND, flags, "nv")
    session = Session()
    holds = [
        (node.name, hold)
        for node in common.nodes_without_queues(session)
        for hold in sorted(node.holds, key=_order)
    ]
    if names:
        holds = _only_named(holds, names)
    if "n" in flags:
        _by_node(holds, time.time())
    else:
        statuses = common.survey(session, "reservations", ReservationStatus) if "v" in flags else []
        _by_reservation(holds, {it.name: it for it in statuses}, time.time())
    return 0


def _only_named(holds: list[tuple[str, NodeHold]], names: list[str]) -> list[tuple[str, NodeHold]]:
    """A job's name may come with its server's. An array or a series stands for all its parts."""
    # Each with whether it is a job's.
    wanted = {name: {(True, name.partition(".")[0]), (False, name)} for name in names}
    all_wanted = set[tuple[bool, str]]().union(*wanted.values())
    chosen = [(node, hold) for node, hold in holds if not all_wanted.isdisjoint(_names_of(hold))]
    found = {name for _, hold in chosen for name in _names_of(hold)}
    for name, meanings in wanted.items():
        if found.isdisjoint(meanings):
            raise PbsError(1, f"cannot locate reservation '{name}'")
    return chosen


def _names_of(hold: NodeHold) -> list[tuple[bool, str]]:
    if hold.state:
        return [(True, hold.name), (True, f"{hold.name.partition('[')[0]}[]")]
    return [(False, hold.name), (False, hold.name.rpartition(".")[0])]


def _order(hold: NodeHold) -> tuple[bool, int, str, float]:
    number = hold.name.partition("[")[0]
    return not hold.state, int(number) if hold.state else 0, hold.name, hold.start


def _by_reservation(
    holds: list[tuple[str, NodeHold]], statuses: dict[str, ReservationStatus], now: float
) -> None:
    parts: dict[tuple[bool, int, str, float], list[NodeHold]] = {}
    for _, hold in holds:
        parts.setdefault(_order(hold), []).append(hold)
    print("Reservations\n")
    print("ReservationID       Type S       Start         End    Duration    N/P    StartTime\n")
    for _, (hold, *others) in sorted(parts.items()):
        slots = hold.slots + sum(other.slots for other in others)
        print(
            f"{hold.name:18} {_kind(hold):>5} {hold.state[:1] or '-'}"
            f" {duration(hold.start - now):>11}"
            f" {duration(hold.end and hold.end - now):>11} {_length(hold):>11}"
            f" {1 + len(others):4}/{slots:<4} {_date(hold, now)}"
        )
        if status := statuses.get(hold.name):
            flags = "  Flags: BYNAME" * status.by_name
            print(f"    ACL: {' '.join(status.access) or common.NONE}{flags}")
            print(f"    From: {status.origin}")
    print(f"\n{counted(len(parts), 'reservation')} located\n")


def _by_node(holds: list[tuple[str, NodeHold]], now: float) -> None:
    print(f"reservations on {date(now)}\n")
    print(
        "            NodeName       Type      ReservationID   JobState Task       Start"
        "    Duration            StartTime\n"
    )
    for node, hold in holds:
        print(
            f"{node:>20} {_kind(hold):>10} {hold.name:>18} {hold.state or 'N/A':>10} {hold.slots:4}"
            f" {duration(hold.start - now):>11} {_length(hold):>11} {_date(hold, now):>20}"
        )
    print(f"{counted(len(holds), 'node')} reserved")


def _kind(hold: NodeHold) -> str:
    return "Job" if hold.state else "User"


def _length(hold: NodeHold) -> str:
    return duration(hold.end and hold.end - hold.start)


def _date(hold: NodeHold, now: float) -> str:
    """A job that is booked behind one without a walltime has no date."""
    return "-" if hold.state and hold.end is None and hold.start > now + 10**9 else date(hold.start)
