"""The stored record that one user's jobs have failed on a node."""

from msgspec import Struct, field


class NodeFault(Struct):
    """How one user's jobs have failed on a node. `Node.faults` keeps it for a day."""

    source: str  # Which evidence it rests on: failed starts, or one series of similar runs.
    text: str
    remedy: str
    at: float  # When the last job failed.
    since: float = 0.0  # When the first of the failed runs started.
    # Whether a job failed here again after a later job had done well on another node.
    confirmed: bool = False
    # Whether the node seems to have been repaired since.
    repaired: bool = field(name="mended", default=False)
