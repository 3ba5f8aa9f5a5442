"""setres: reserve nodes."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torsion.client.session import Session
from torsion.client.submit.option_values import as_typed, whole_number
from torsion.commands.common.command import Command
from torsion.commands.maui import common, queries
from torsion.commands.maui.reservation_times import parse_length, parse_moment
from torsion.pbs.errors import illegal
from torsion.pbs.escaping import counted
from torsion.scheduler.config import value_types

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import DoneDict
    from torsion.protocol.request_dicts import ReserveDict

COMMAND = Command(
    "setres",
    "NODES...",
    "Reserves nodes. A reservation that nobody may use is a maintenance window, and its nodes\n"
    "drain in time for it. NODES is ALL, names or regular expressions. TASKS==COUNT takes that\n"
    "many nodes or, with -r, that many sets of slots.\n"
    "A TIME is [HH[:MM[:SS]]][_MO[/DD[/YY]]], YYYY-MM-DD[THH:MM[:SS]], NOW, or +DURATION.\n"
    "The items of a list are joined by colons. The command is for operators.",
    {
        "s": ("TIME", "when the reservation starts (default: now)"),
        "e": ("TIME", "when the reservation ends (default: never)"),
        "d": ("DURATION", "how long the reservation lasts, as [[[DD:]HH:]MM:]SS"),
        "n": ("NAME", "the reservation's name, to which a number is added"),
        "f": ("FEATURES", "take only nodes that have all of these features"),
        "r": ("PROCS=COUNT", "take only this many slots of each node"),
        "x": ("BYNAME", "admit only jobs that name the reservation with -l advres="),
        "u": ("USERS", "admit these users; NAME- only as a last resort, and !NAME never"),
        "g": ("GROUPS", "admit these groups, written as for -u"),
        "a": ("ACCOUNTS", "admit these accounts, written as for -u"),
        "c": ("QUEUES", "admit the jobs of these queues, written as for -u"),
        "q": ("NAMES", "admit these QOSes or, as in Maui, queues, written as for -u"),
        "Q": ("QOSES", "the same as -q"),
        "t": ("COUNT", "the same as TASKS==COUNT"),
        "p": ("PARTITION", "take only nodes of this partition"),
    },
    {
        "j": "a standing reservation can have JOBATTRLIST=PREEMPTEE",
        "N": "there are no node sets; use -f",
        "A": "there is no allocation manager",
        "E": "reservations may overlap",
    },
)
_TASK_COUNT = re.compile(r"TASKS *(?:==|>=|=) *([1-9][0-9]{0,8})", re.IGNORECASE)
_NEVER = "INFINITY"


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse([as_typed(word) for word in words])
    options = [("q" if letter == "Q" else letter, value) for letter, value in options]
    flags = dict(options)
    if "t" in flags:
        operands.append(f"TASKS=={whole_number('t', flags['t'])}")
    if not operands:
        raise COMMAND.usage_error("name the nodes, or ALL")
    if flags.get("x", "BYNAME").upper() != "BYNAME":
        raise illegal("x", "the only flag is BYNAME")
    patterns, task_count = _split_operands(operands)
    access = {
        kind: _listed_names(options, letter)
        for letter, kind in common.CREDENTIAL_BY_FLAG.items()
        if letter in flags
    }
    request: ReserveDict = {
        "type": "reserve",
        "hosts": patterns,
        "tasks": task_count,
        "name": flags.get("n", ""),
        "features": _listed_names(options, "f") if "f" in flags else [],
        "access": access,
        "by_name": "x" in flags,
    }
    _warn_of_ambiguous_durations(flags)
    _add_times(request, flags)
    with _value_of("r"):
        request["slots"] = _slots_per_task(flags["r"]) if "r" in flags else 0
    session = Session()
    if flags.get("p", "ALL") != "ALL":
        request["hosts"] = _nodes_of_partition(session, patterns, flags["p"])
    _print_result(session.ask(request))
    return 0


def _split_operands(operands: list[str]) -> tuple[list[str], int]:
    """Returns the patterns for nodes, and the count of the first TASKS==COUNT, or 0."""
    patterns = []
    task_counts = []
    for word in operands:
        if match := _TASK_COUNT.fullmatch(word):
            task_counts.append(int(match[1]))
        else:
            patterns.append(word)
    return patterns or ["ALL"], task_counts[0] if task_counts else 0


def _listed_names(options: list[tuple[str, str]], wanted_letter: str) -> list[str]:
    """Returns the names from every use of one flag."""
    names: list[str] = []
    for letter, value in options:
        if letter == wanted_letter:
            names += value_types.names(value)
    # An unset shell variable must not turn the reservation into a maintenance window.
    if not names:
        raise illegal(wanted_letter, "the list is empty")
    return names


def _warn_of_ambiguous_durations(flags: dict[str, str]) -> None:
    """Warns of a duration such as 1:30, which is easily meant as hours and minutes."""
    for letter in "sed":
        value = flags.get(letter, "")
        is_duration = letter == "d" or value.startswith("+")
        if is_duration and value_types.has_two_fields(value.lstrip("+")):
            COMMAND.warn(
                f"-{letter} {value} is minutes and seconds; for hours and minutes write {value}:00"
            )


def _add_times(request: ReserveDict, flags: dict[str, str]) -> None:
    now = time.time()
    with _value_of("s"):
        start = parse_moment(flags["s"], now) if "s" in flags else None
    request["start"] = start
    if flags.get("e", _NEVER).upper() not in (_NEVER, "OFF"):
        with _value_of("e"):
            request["end"] = parse_moment(flags["e"], now, after=start)
    if flags.get("d", _NEVER).upper() != _NEVER:
        with _value_of("d"):
            request["duration_s"] = parse_length(flags["d"])


@contextmanager
def _value_of(letter: str) -> Iterator[None]:
    """Reports a ValueError as an illegal value of this flag."""
    try:
        yield
    except ValueError as error:
        raise illegal(letter, str(error)) from None


def _slots_per_task(text: str) -> int:
    slots = value_types.slots_per_task(text)
    if slots == value_types.NO_SLOTS:
        raise ValueError("only slots can be reserved; give PROCS=COUNT")
    for name in value_types.other_resources(text):
        COMMAND.warn(f"-r leaves out {name}: only PROCS can be reserved")
    return slots


def _nodes_of_partition(session: Session, patterns: list[str], partition: str) -> list[str]:
    if patterns != ["ALL"]:
        raise illegal("p", "give a partition with ALL or TASKS==COUNT, or else name the nodes")
    names = queries.names_in_partition(queries.nodes_without_queues(session), partition)
    if not names:
        raise illegal("p", f"partition {partition} has no nodes")
    return sorted(names)


def _print_result(reply: DoneDict) -> None:
    # The results are the reservation's name, and then NODE:SLOTS for each of its nodes.
    name, *entries = reply["results"]
    nodes = []
    total_slots = 0
    for entry in entries:
        node, _, slots = entry.rpartition(":")
        nodes.append(node)
        total_slots += int(slots)
    print("reservation created\n\n")
    extent = f"{counted(len(nodes), 'node')} ({counted(total_slots, 'task')})"
    print(f"reservation '{name}' created on {extent}")
    print("".join(f"{node}:1\n" for node in nodes), end="\n\n")
    for warning in reply["warnings"]:
        COMMAND.warn(warning)
