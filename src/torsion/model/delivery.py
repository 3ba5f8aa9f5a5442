"""Output that waits in a node's spool."""

from msgspec import Struct


class Delivery(Struct, frozen=True, array_like=True):
    """A run whose output is still to be delivered. It is kept until its node reports on that."""

    node: str
    user: str
    number: int
    element: int | None
    attempt: int

    @property
    def key(self) -> str:
        return f"{self.number} {self.attempt}"
