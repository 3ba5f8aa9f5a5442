"""The record of output that waits in a node's spool."""

from msgspec import Struct


class Delivery(Struct, frozen=True, array_like=True):
    """A run whose output has yet to be delivered. It is kept until the node reports the result."""

    node: str
    number: int
    element: int | None
    attempt: int
    hosts: tuple[str, ...] = ()  # The hosts that the output goes to, once they are known.
    in_doubt: bool = False  # Some output may have been delivered by a process that was killed.

    @property
    def key(self) -> str:
        return f"{self.number} {self.attempt}"
