"""The end of a run on one of its sister nodes, as a record of its own."""

from msgspec import Struct

from torsion.model.run import Usage


class SisterRelease(Struct, frozen=True, array_like=True):
    """A change to `Run.released` that is stored apart from the run.

    A run's record lists all its nodes. Storing the record again as each node finishes would cost
    the square of their number.
    """

    number: int
    attempt: int
    rank: int
    usage: Usage | None = None

    @property
    def key(self) -> str:
        return f"{self.number}.{self.attempt}.{self.rank}"
