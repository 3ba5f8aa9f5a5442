"""What the server keeps in memory about silent nodes. The rules are in `silence`."""

from collections import deque

from msgspec import Struct, field


class Silence(Struct):
    """One node's silence. Its times are on the server's uptime."""

    since: float  # Before the server's start, if an earlier server found the node silent.
    excused_s: float = 0.0  # For how long its timer has been paused.
    paused: bool = False
    shut_out: bool = False  # The server refuses the node until it has joined again.


class Silences(Struct):
    """Each table is by the node's name."""

    by_node: dict[str, Silence] = {}
    # The silent nodes for which the passing of time can still change something.
    watched: dict[str, Silence] = {}
    # The nodes whose runs are to be checked against their deadlines, a few at each tick.
    unchecked: deque[str] = field(default_factory=deque)
    paused_count: int = 0
    longest_pause_s: int = 0  # That any of the paused nodes may have.
    saved_at: float = 0.0
