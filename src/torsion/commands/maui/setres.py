"""setres: reserve nodes."""

import re
import time

from torsion.client.session import Session
from torsion.client.submit.option_values import as_typed, whole_number
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.pbs.errors import illegal
from torsion.pbs.escaping import counted
from torsion.pbs.units import parse_duration
from torsion.scheduler.config import value_types

COMMAND = Command(
    "setres",
    "NODES...",
    "Reserves nodes. With no access list it is a maintenance window, for which they drain.\n"
    "NODES is ALL, names, regular expressions, or TASKS==COUNT for so many nodes, or of -r.\n"
    "A TIME is [HH[:MM[:SS]]][_MO[/DD[/YY]]], YYYY-MM-DD[THH:MM[:SS]], NOW, or +DURATION.\n"
    "Lists are joined by colons. It is for operators.",
    {
        "s": ("TIME", "the start (now)"),
        "e": ("TIME", "the end (never)"),
        "d": ("DURATION", "how long it lasts, as [[[DD:]HH:]MM:]SS"),
        "n": ("NAME", "its name, to which a number is added"),
        "f": ("FEATURES", "only nodes that have all of these"),
        "r": ("PROCS=COUNT", "only so many slots of each node"),
        "x": ("BYNAME", "only for jobs that name it with -l advres="),
        "u": ("USERS", "who may use it; NAME- as a last resort, and !NAME not at all"),
        "g": ("GROUPS", "likewise"),
        "a": ("ACCOUNTS", "likewise"),
        "c": ("QUEUES", "likewise"),
        "q": ("NAMES", "likewise, for QOSes or, as in Maui, queues"),
        "Q": ("QOSES", "likewise"),
        "t": ("COUNT", "as TASKS==COUNT"),
        "p": ("PARTITION", "only nodes of this partition"),
    },
    {
        "j": "a standing reservation can have JOBATTRLIST=PREEMPTEE",
        "N": "there are no node sets; use -f",
        "A": "there is no allocation manager",
        "E": "reservations may overlap",
    },
)
_KINDS = {"u": "user", "g": "group", "a": "account", "c": "class", "q": "qos"}
_TASKS = re.compile(r"TASKS *(?:==|>=|=) *([1-9][0-9]{0,8})", re.IGNORECASE)
_MAUIS = re.compile(
    r"(?:(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?)?(?:_(\d\d?)(?:/(\d\d?)(?:/(\d\d|\d{4}))?)?)?", re.ASCII
)
_ISO = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d?):(\d\d)(?::(\d\d))?)?", re.ASCII)
_LONGEST_S = 2**34
_NEVER = "INFINITY"


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    options, hosts = COMMAND.parse([as_typed(word) for word in words])
    options = [("q" if letter == "Q" else letter, text) for letter, text in options]
    flags, now = dict(options), time.time()
    if "t" in flags:
        hosts.append(f"TASKS=={whole_number('t', flags['t'])}")
    if not hosts:
        raise COMMAND.usage_error("name the nodes, or ALL")
    if flags.get("x", "BYNAME").upper() != "BYNAME":
        raise illegal("x", "the only flag is BYNAME")
    lists = {
        letter: [name for it, text in options if it == letter for name in value_types.names(text)]
        for letter in (*_KINDS, "f")
        if letter in flags
    }
    for letter, names in lists.items():
        # An unset shell variable must not turn it into a maintenance window.
        if not names:
            raise illegal(letter, "the list is empty")
    tasks = next(filter(None, map(_TASKS.fullmatch, hosts)), None)
    for letter in "sed":
        length = flags.get(letter, "")
        if (letter == "d" or length.startswith("+")) and value_types.has_two_fields(
            length.lstrip("+")
        ):
            cause = f"is minutes and seconds; for hours and minutes write {length}:00"
            COMMAND.say(f"warning: -{letter} {length} {cause}")
    patterns = [word for word in hosts if not _TASKS.fullmatch(word)] or ["ALL"]
    request: dict[str, object] = {
        "type": "reserve",
        "hosts": patterns,
        "tasks": int(tasks[1]) if tasks else 0,
        "name": flags.get("n", ""),
        "features": lists.get("f", []),
        "access": {kind: lists[it] for it, kind in _KINDS.items() if it in lists},
        "by_name": "x" in flags,
    }
    letter = ""
    try:
        start = parse_moment(flags[letter := "s"], now) if "s" in flags else None
        request["start"] = start
        if flags.get(letter := "e", _NEVER).upper() not in (_NEVER, "OFF"):
            request["end"] = parse_moment(flags["e"], now, start)
        if flags.get(letter := "d", _NEVER).upper() != _NEVER:
            request["duration_s"] = _length(flags["d"])
        request["slots"] = _slots(flags[letter := "r"]) if "r" in flags else 0
    except ValueError as error:
        raise illegal(letter, str(error)) from None
    session = Session()
    if flags.get("p", "ALL") != "ALL":
        request["hosts"] = _within_partition(session, patterns, flags["p"])
    reply = session.ask(request)
    name, *shares = reply["results"]
    nodes = [share.rpartition(":") for share in shares]
    slots = counted(sum(int(count) for _, _, count in nodes), "task")
    print("reservation created\n\n")
    print(f"reservation '{name}' created on {counted(len(nodes), 'node')} ({slots})")
    print("".join(f"{node}:1\n" for node, _, _ in nodes), end="\n\n")
    for warning in reply["warnings"]:
        COMMAND.say(f"warning: {warning}")
    return 0


def _within_partition(session: Session, patterns: list[str], partition: str) -> list[str]:
    if patterns != ["ALL"]:
        raise illegal("p", "give a partition with ALL or TASKS==COUNT, or else name the nodes")
    if not (nodes := common.in_partition(common.nodes_without_queues(session), partition)):
        raise illegal("p", f"partition {partition} has no nodes")
    return sorted(nodes)


def parse_moment(text: str, now: float, after: int | None = None) -> int:
    """Without a date it is the next such time, and without a year the next such date."""
    if text.upper() == "NOW":
        return int(now)
    if text.startswith("+"):
        return int(now) + _length(text[1:])
    since = time.localtime(after or now)
    if iso := _ISO.fullmatch(text):
        year, month, day, *clock = map(int, iso.groups("0"))
        dates = [(year, month, day)]
    elif (match := _MAUIS.fullmatch(text)) and text:
        *clock, month, day, year = (int(it or -1) for it in match.groups())
        clock, day = [max(0, it) for it in clock], 1 if day < 0 else day
        if month < 0:
            tomorrow = time.localtime(time.mktime((*since[:2], since[2] + 1, 12, 0, 0, 0, 0, -1)))
            dates = [since[:3], tomorrow[:3]]
        else:
            years = [year + 2000 * (year < 100)] if year >= 0 else [since[0], since[0] + 1]
            # Earlier today means today, not a year from now.
            dates = [
                (it, month, day) for it in years if len(years) == 1 or (it, month, day) >= since[:3]
            ][:1]
    else:
        raise ValueError(
            f"{text!r} is not a time such as 14:30_06/20, 2027-06-20T14:30 or +1:00:00"
        )
    moments = [_existing(text, date, clock) for date in dates]
    return next((it for it in moments if it >= (after or now) - 60), moments[-1])


def _existing(text: str, date: tuple[int, int, int], clock: list[int]) -> int:
    hour, minute, second = clock
    if not 1970 < date[0] < 2500 or (hour, minute, second) > (24, 0, 0) or max(minute, second) > 59:
        raise ValueError(f"there is no such time as {text}")
    if time.localtime(time.mktime((*date, 12, 0, 0, 0, 0, -1)))[:3] != date:
        raise ValueError(f"there is no such date as {text}")
    return int(time.mktime((*date, hour, minute, second, 0, 0, -1)))


def _slots(text: str) -> int:
    if (slots := value_types.slots_per_task(text)) == value_types.NO_SLOTS:
        raise ValueError("only slots can be reserved; give PROCS=COUNT")
    for name in value_types.other_resources(text):
        COMMAND.say(f"warning: -r leaves out {name}: only PROCS can be reserved")
    return slots


def _length(text: str) -> int:
    if (seconds := parse_duration(text)) > _LONGEST_S:
        raise ValueError(f"{text!r} is too long")
    return seconds
