"""showbf: what a job could have at once, and for how long."""

import grp
import os
import pwd
import re
import time
from contextlib import suppress
from math import inf

from torsion.client.session import Session
from torsion.client.submit.option_values import whole_number
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.maui.common import duration
from torsion.pbs.errors import illegal
from torsion.pbs.escaping import counted
from torsion.pbs.units import parse_duration
from torsion.protocol.maui_types import FreeWindow

COMMAND = Command(
    "showbf",
    "",
    "Shows how many slots are free for backfill, and for how long. Limits are not counted.",
    {
        "S": ("", "node by node"),
        "d": ("TIME", "only windows at least this long"),
        "r": ("COUNT", "only windows with at least so many slots"),
        "n": ("COUNT", "only windows with at least so many nodes"),
        "m": ("MB", "only nodes with so much memory free"),
        "M": ("MB", "only slots that can each have so much memory"),
        "p": ("PARTITION", "only the nodes of this partition"),
        "f": ("FEATURES", "only nodes that have all of these, joined by colons"),
        "u": ("USER", "for this user's jobs, not yours"),
        "g": ("GROUP", "for this group's"),
        "a": ("ACCOUNT", "for this account's"),
        "c": ("QUEUE", "for this queue's"),
        "q": ("QOS", "for this QOS's"),
        "A": ("", "for a user who has access to no reservation"),
    },
    {"v": "use -S"},
)
_KINDS = {"u": "user", "g": "group", "a": "account", "c": "class", "q": "qos"}


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags = common.parse_flags(COMMAND, words)
    common.check_one_of(COMMAND, flags, "Sn")
    common.check_one_of(COMMAND, flags, "Au")
    least = {it: whole_number(it, flags.get(it, "0").lstrip(">= ")) for it in "rnmM"}
    try:
        shortest_s = parse_duration(flags.get("d", "0"))
    except ValueError as error:
        raise illegal("d", str(error)) from None
    asker = _asker(flags)
    session = Session()
    windows = [
        window
        for window in common.survey_rows(session, "windows", FreeWindow, asker=asker)
        if _length_s(window) >= shortest_s and window.memory_bytes >> 20 >= least["m"]
    ]
    if least["M"]:
        for window in windows:
            window.slots = min(window.slots, (window.memory_bytes >> 20) // least["M"])
        windows = [window for window in windows if window.slots]
    partition = flags.get("p", "ALL")
    if "f" in flags or partition != "ALL":
        features = set(filter(None, re.split("[:,]", flags.get("f", ""))))
        everything = list(common.nodes_without_queues(session))
        suitable = {node.name for node in everything if features <= set(node.features)}
        suitable &= common.in_partition(everything, partition)
        windows = [window for window in windows if window.node in suitable]
    if "S" in flags:
        _by_node([window for window in windows if window.slots >= least["r"]])
        return 0
    whose = f"user: '{asker['user']}' group: '{asker['group']}' partition: {partition}"
    print(f"backfill window ({whose}) {common.date(time.time())}\n")
    lines = []
    for length_s in sorted(set(map(_length_s, windows))):
        # A node's windows narrow as they lengthen, so its first that is long enough is its widest.
        nodes = {it.node: it.slots for it in reversed(windows) if _length_s(it) >= length_s}
        if (slots := sum(nodes.values())) >= least["r"] and len(nodes) >= least["n"]:
            limit = "with no timelimit" if length_s == inf else f"for {duration(length_s):>13}"
            lines.append(f"{slots:3} {counted(slots, 'proc').split()[1]} available {limit}")
    print("\n".join(lines) or "no procs available", end="\n\n\n\n")
    return 0


def _asker(flags: dict[str, str]) -> dict[str, str]:
    own = {"user": "ALL", "group": "ALL"}
    with suppress(KeyError):
        if "A" not in flags:
            entry = pwd.getpwnam(flags["u"]) if "u" in flags else pwd.getpwuid(os.geteuid())
            own["user"] = entry.pw_name
            own["group"] = grp.getgrgid(entry.pw_gid).gr_name
    named = {kind: flags[letter] for letter, kind in _KINDS.items() if letter in flags}
    if named.get("class") == "ALL":
        del named["class"]
    return own | named


def _length_s(window: FreeWindow) -> float:
    return inf if window.duration_s is None else int(window.duration_s)


def _by_node(windows: list[FreeWindow]) -> None:
    print("            HostName Procs Memory    Disk    Swap   Time Available")
    print("          ---------- ----- ------ ------- -------   --------------\n")
    for it in windows:
        megabytes = it.memory_bytes >> 20
        print(
            f"{it.node:>20} {it.slots:5} {megabytes:6} {1:7} {megabytes:7}"
            f" {duration(it.duration_s):>16}"
        )
    print()
