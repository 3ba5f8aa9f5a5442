"""The table of resume placeholders. `rules.checkpoint.resume_placeholders` says what they are."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from torsion.model.job import Job
from torsion.model.ranges import Ranges
from torsion.rules.tables.base import GroupedTable


class Placeholder(NamedTuple):
    """A copy of a job that waits in the pending queue, in place of the job or of one element."""

    job: Job
    inputs: object  # All that the copy was made from. If that changes, it is replaced.


class PlaceholderInputs(Struct):
    """What an array's placeholders were last made from, and what has changed since."""

    common_inputs: tuple[object, ...]
    restarting: Ranges  # The positions of the elements that were waiting to restart.
    changed_elements: set[int | None] = set()


class PlaceholderTable(GroupedTable[int, int | None, Placeholder]):
    """The placeholders that are in the pending queue, by job number and then by element."""

    def __init__(self) -> None:
        super().__init__()
        self._array_inputs: dict[int, PlaceholderInputs] = {}
        self.array_inputs: Mapping[int, PlaceholderInputs] = self._array_inputs

    def add(self, element: int | None, placeholder: Placeholder) -> None:
        self._put(placeholder.job.number, element, placeholder)

    def remove(self, number: int, element: int | None) -> None:
        self._discard(number, element)

    def set_array_inputs(self, number: int, inputs: PlaceholderInputs) -> None:
        self._array_inputs[number] = inputs

    def pop_array_inputs(self, number: int) -> PlaceholderInputs | None:
        return self._array_inputs.pop(number, None)

    def note_changed(self, number: int, element: int | None) -> None:
        """Notes that an element's images or suspension have changed, for the job's next refresh."""
        if inputs := self._array_inputs.get(number):
            inputs.changed_elements.add(element)
