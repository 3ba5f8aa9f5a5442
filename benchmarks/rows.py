"""The rows of the report that the benchmarks print."""

from typing import NamedTuple


class Row(NamedTuple):
    """One result, with the target that it should meet."""

    label: str  # Says what the value is, and in which unit.
    details: str  # The measurements behind the value.
    value: float
    target: float
    higher_is_better: bool = False

    @property
    def meets_target(self) -> bool:
        return self.value >= self.target if self.higher_is_better else self.value <= self.target

    def __str__(self) -> str:
        target = f"{'>=' if self.higher_is_better else '<='} {self.target}"
        result = "met" if self.meets_target else "MISSED"
        return f"{self.label:42}{self.value:6.2f}  {target:8}{result:8}{self.details}"
