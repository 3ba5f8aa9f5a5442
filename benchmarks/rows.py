"""A line of the report."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    figures: str
    value: float
    target: float
    higher_is_better: bool

    @property
    def met(self) -> bool:
        return self.value >= self.target if self.higher_is_better else self.value <= self.target
