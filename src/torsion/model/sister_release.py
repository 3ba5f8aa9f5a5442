"""The end of a run on one of its sister nodes, as a record of its own."""

from msgspec import Struct

from torsion.model.run import Usage


class SisterRelease(Struct, frozen=True, array_like=True):
    """Stands in for a change to `Run.released` and `Run.sisters_usage`.

    A run's record lists all its nodes, so storing it again for each of them would cost the square
    of their number.
    """

    number: int
    attempt: int
    rank: int
    usage: Usage | None = None

    @property
    def key(self) -> str:
        return f"{self.number}.{self.attempt}.{self.rank}"
