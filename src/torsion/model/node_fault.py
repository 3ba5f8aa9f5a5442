"""The record that one user's jobs have failed on a node."""

from msgspec import Struct


class NodeFault(Struct):
    source: str  # Which evidence it rests on.
    text: str
    remedy: str
    at: float  # When the last job failed.
    since: float = 0.0  # When the first of the failed runs started.
    confirmed: bool = False  # A job failed again after a later one had done well elsewhere.
    mended: bool = False
