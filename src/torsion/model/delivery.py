"""Output that waits in a node's spool."""

from msgspec import Struct


class Delivery(Struct, frozen=True, array_like=True):
    """A run whose output is still to be delivered. It is kept until its node reports on that."""

    node: str
    number: int
    element: int | None
    attempt: int
    hosts: tuple[str, ...] = ()  # Those that it goes to, once they are known.

    @property
    def key(self) -> str:
        return f"{self.number} {self.attempt}"
