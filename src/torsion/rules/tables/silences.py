"""The table of the nodes that have stopped answering. `rules.nodes.silence` keeps it up to date."""

from collections import deque

from msgspec import Struct, field


class Silence(Struct):
    """One node's silence. Its times are uptimes of the server."""

    since: float  # This is before the server's start if an earlier server found the node silent.
    paused_s: float = 0.0  # For how long the node's timer has been paused in all.
    paused: bool = False
    must_rejoin: bool = False  # Whether the server refuses the node until it has joined again.


class Silences(Struct):
    """The silences of all silent nodes. Each dict is by the node's name."""

    by_node: dict[str, Silence] = {}
    # The silent nodes for which the passing of time can still change something.
    watched: dict[str, Silence] = {}
    # The nodes whose runs are to be checked against their deadlines, a few at each tick.
    unchecked: deque[str] = field(default_factory=deque)
    paused_count: int = 0  # The number of paused timers that the alert reports.
    longest_pause_s: int = 0  # The longest pause that any of the paused timers may have.
    saved_at: float = 0.0  # When the timers were last stored.
