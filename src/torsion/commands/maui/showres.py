"""showres: show the reservations that jobs hold, and those that admins have made."""

import time
from typing import NamedTuple

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common, queries
from torsion.commands.maui.formatting import NONE, date, duration, hold_length, time_until
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.protocol.maui_types import NodeHold, ReservationStatus

COMMAND = Command(
    "showres",
    "[RESERVATION...]",
    "Shows what is reserved: for running jobs, for the first waiting jobs, and by admins.",
    {
        "n": ("", "show each node separately"),
        "g": ("", "has no effect, because -n always names the node on every line"),
        "r": ("", "has no effect, because the Start and End columns always count from now"),
        "v": ("", "also show who may use each reservation that an admin made"),
    },
    dict.fromkeys("osp", "there is one layout for reservations, and one for nodes"),
)
# The scheduler puts a start further off than this if it waits for a job that has no walltime.
_FAR_FUTURE_S = 10**9

# Each hold, with the name of the node that it is on.
_Holds = list[tuple[str, NodeHold]]
_SortKey = tuple[bool, int, str, float]


class _Name(NamedTuple):
    """A name by which a user can ask for a hold. A job and a reservation may be spelled alike."""

    text: str
    is_job: bool


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, names = COMMAND.parse_flags(words)
    common.exclusive_flag(COMMAND, flags, "nv")
    session = Session()
    holds = [
        (node.name, hold)
        for node in queries.nodes_without_queues(session)
        for hold in sorted(node.holds, key=_sort_key)
    ]
    if names:
        holds = _only_named(holds, names)
    if "n" in flags:
        _print_by_node(holds, time.time())
        return 0
    details = {}
    if "v" in flags:
        statuses = queries.status_rows(session, "reservations", ReservationStatus)
        details = {status.name: status for status in statuses}
    _print_by_reservation(holds, details, time.time())
    return 0


def _only_named(holds: _Holds, words: list[str]) -> _Holds:
    """Keeps the holds that the words name. A word that names none is an error."""
    wanted = {name for word in words for name in _meanings_of(word)}
    chosen = [(node, hold) for node, hold in holds if not wanted.isdisjoint(_names_of(hold))]
    found = {name for _, hold in chosen for name in _names_of(hold)}
    for word in words:
        if found.isdisjoint(_meanings_of(word)):
            raise PbsError(1, f"cannot locate reservation '{word}'")
    return chosen


def _meanings_of(word: str) -> list[_Name]:
    """A word is a job's id, perhaps with the server's name, or else a reservation's name."""
    return [_Name(word.partition(".")[0], is_job=True), _Name(word, is_job=False)]


def _names_of(hold: NodeHold) -> list[_Name]:
    """An element also goes by its array's id, and a reservation by its name without the number."""
    if _is_job(hold):
        array_id = f"{hold.name.partition('[')[0]}[]"
        return [_Name(hold.name, is_job=True), _Name(array_id, is_job=True)]
    return [_Name(hold.name, is_job=False), _Name(hold.name.rpartition(".")[0], is_job=False)]


def _is_job(hold: NodeHold) -> bool:
    return bool(hold.state)


def _sort_key(hold: NodeHold) -> _SortKey:
    """Jobs come first, by number, and then reservations, by name."""
    if _is_job(hold):
        return False, int(hold.name.partition("[")[0]), hold.name, hold.start
    return True, 0, hold.name, hold.start


def _print_by_reservation(holds: _Holds, details: dict[str, ReservationStatus], now: float) -> None:
    # A reservation has one hold on each of its nodes, and those holds all have the same key.
    reservations: dict[_SortKey, list[NodeHold]] = {}
    for _, hold in holds:
        reservations.setdefault(_sort_key(hold), []).append(hold)
    print("Reservations\n")
    print("ReservationID       Type S       Start         End    Duration    N/P    StartTime\n")
    for _, node_holds in sorted(reservations.items()):
        first = node_holds[0]
        slots = sum(hold.slots for hold in node_holds)
        print(
            f"{first.name:18} {_kind(first):>5} {first.state[:1] or '-'}"
            f" {duration(first.start - now):>11}"
            f" {time_until(first.end, now):>11} {hold_length(first):>11}"
            f" {len(node_holds):4}/{slots:<4} {_start_date(first, now)}"
        )
        if status := details.get(first.name):
            by_name = "  Flags: BYNAME" if status.by_name else ""
            print(f"    ACL: {' '.join(status.access) or NONE}{by_name}")
            print(f"    From: {status.origin}")
    print(f"\n{counted(len(reservations), 'reservation')} located\n")


def _print_by_node(holds: _Holds, now: float) -> None:
    print(f"reservations on {date(now)}\n")
    print(
        "            NodeName       Type      ReservationID   JobState Task       Start"
        "    Duration            StartTime\n"
    )
    for node, hold in holds:
        print(
            f"{node:>20} {_kind(hold):>10} {hold.name:>18} {hold.state or 'N/A':>10} {hold.slots:4}"
            f" {duration(hold.start - now):>11} {hold_length(hold):>11}"
            f" {_start_date(hold, now):>20}"
        )
    print(f"{counted(len(holds), 'node')} reserved")


def _kind(hold: NodeHold) -> str:
    return "Job" if _is_job(hold) else "User"


def _start_date(hold: NodeHold, now: float) -> str:
    """A job whose backfill reservation waits for a job without a walltime has no start date."""
    if _is_job(hold) and hold.end is None and hold.start > now + _FAR_FUTURE_S:
        return "-"
    return date(hold.start)
