"""showbf: show which resources a job could have at once, and for how long."""

from __future__ import annotations

import grp
import os
import pwd
import re
import time
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

from torsion.client.session import Session
from torsion.client.submit.option_values import whole_number
from torsion.commands.common.command import Command
from torsion.commands.maui import common, queries
from torsion.commands.maui.formatting import date, duration
from torsion.pbs.errors import illegal
from torsion.pbs.units import parse_duration
from torsion.protocol.maui_types import FreeWindow

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import CredentialKind

COMMAND = Command(
    "showbf",
    "",
    "Shows how many slots are free for backfill, and for how long. It does not apply limits.",
    {
        "S": ("", "show each node separately"),
        "d": ("TIME", "show only windows that are at least this long"),
        "r": ("COUNT", "show only windows with at least this many slots"),
        "n": ("COUNT", "show only windows with at least this many nodes"),
        "m": ("MB", "count only nodes with this much free memory"),
        "M": ("MB", "count only slots that can each have this much memory"),
        "p": ("PARTITION", "count only the nodes of this partition"),
        "f": ("FEATURES", "count only nodes that have all of these features, joined by colons"),
        "u": ("USER", "show the windows for this user's jobs, and not for yours"),
        "g": ("GROUP", "show the windows for this group's jobs"),
        "a": ("ACCOUNT", "show the windows for this account's jobs"),
        "c": ("QUEUE", "show the windows for this queue's jobs"),
        "q": ("QOS", "show the windows for this QOS's jobs"),
        "A": ("", "show the windows for a user who has access to no reservation"),
    },
    {"v": "use -S"},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags = common.parse_without_operands(COMMAND, words)
    common.exclusive_flag(COMMAND, flags, "Sn")
    common.exclusive_flag(COMMAND, flags, "Au")
    min_slots = _minimum(flags, "r")
    min_nodes = _minimum(flags, "n")
    min_node_mb = _minimum(flags, "m")
    mb_per_slot = _minimum(flags, "M")
    try:
        min_length_s = parse_duration(flags.get("d", "0"))
    except ValueError as error:
        raise illegal("d", str(error)) from None
    credentials = _credentials(flags)
    partition = flags.get("p", "ALL")

    session = Session()
    windows = [
        window
        for window in queries.status_rows(session, "windows", FreeWindow, asker=credentials)
        if _length_s(window) >= min_length_s and _memory_mb(window) >= min_node_mb
    ]
    if mb_per_slot:
        for window in windows:
            window.slots = min(window.slots, _memory_mb(window) // mb_per_slot)
        windows = [window for window in windows if window.slots]
    if "f" in flags or partition != "ALL":
        suitable_nodes = _suitable_nodes(session, flags.get("f", ""), partition)
        windows = [window for window in windows if window.node in suitable_nodes]

    if "S" in flags:
        _print_by_node([window for window in windows if window.slots >= min_slots])
        return 0
    subject = f"user: '{credentials['user']}' group: '{credentials['group']}'"
    print(f"backfill window ({subject} partition: {partition}) {date(time.time())}\n")
    lines = _lines_by_length(windows, min_slots, min_nodes)
    print("\n".join(lines) or "no procs available", end="\n\n\n\n")
    return 0


def _minimum(flags: dict[str, str], letter: str) -> int:
    """The number that a flag gives, or 0. Maui lets it be written as `>= NUMBER`."""
    return whole_number(letter, flags.get(letter, "0").lstrip(">= "))


def _credentials(flags: dict[str, str]) -> dict[CredentialKind, str]:
    """Whose jobs the windows are for. That decides which reservations they may use."""
    credentials: dict[CredentialKind, str] = {"user": "ALL", "group": "ALL"}
    if "A" not in flags:
        with suppress(KeyError):
            account = pwd.getpwnam(flags["u"]) if "u" in flags else pwd.getpwuid(os.geteuid())
            credentials["user"] = account.pw_name
            credentials["group"] = grp.getgrgid(account.pw_gid).gr_name
    for letter, kind in common.CREDENTIAL_BY_FLAG.items():
        if letter in flags:
            credentials[kind] = flags[letter]
    if credentials.get("class") == "ALL":
        del credentials["class"]
    return credentials


def _suitable_nodes(session: Session, feature_list: str, partition: str) -> set[str]:
    features = set(filter(None, re.split("[:,]", feature_list)))
    nodes = list(queries.nodes_without_queues(session))
    with_features = {node.name for node in nodes if features <= set(node.features)}
    return with_features & queries.names_in_partition(nodes, partition)


def _length_s(window: FreeWindow) -> float:
    return inf if window.duration_s is None else int(window.duration_s)


def _memory_mb(window: FreeWindow) -> int:
    return window.memory_bytes >> 20


def _lines_by_length(windows: list[FreeWindow], min_slots: int, min_nodes: int) -> list[str]:
    """For each length of window, says how many slots are free for at least that long."""
    lines = []
    for length_s in sorted(set(map(_length_s, windows))):
        # A node's windows come shortest first, and have fewer slots as they get longer. So its
        # first window that is long enough has the most slots, and is the one that remains here.
        slots_by_node = {
            window.node: window.slots
            for window in reversed(windows)
            if _length_s(window) >= length_s
        }
        slots = sum(slots_by_node.values())
        if slots >= min_slots and len(slots_by_node) >= min_nodes:
            noun = "proc" if slots == 1 else "procs"
            limit = "with no timelimit" if length_s == inf else f"for {duration(length_s):>13}"
            lines.append(f"{slots:3} {noun} available {limit}")
    return lines


def _print_by_node(windows: list[FreeWindow]) -> None:
    print("            HostName Procs Memory    Disk    Swap   Time Available")
    print("          ---------- ----- ------ ------- -------   --------------\n")
    for window in windows:
        memory_mb = _memory_mb(window)
        print(
            f"{window.node:>20} {window.slots:5} {memory_mb:6} {1:7} {memory_mb:7}"
            f" {duration(window.duration_s):>16}"
        )
    print()
