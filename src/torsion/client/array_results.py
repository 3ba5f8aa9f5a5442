"""Going through the results of all of an array's elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import groupby, islice
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec import convert

from torsion.client.api_session import Ask
from torsion.pbs.ids import number_in

if TYPE_CHECKING:
    from torsion.protocol.replies import ElementResult, ResultPage

Item = TypeVar("Item")
Letter = Literal["o", "e"]  # Standard output or standard error.

_FAMILY_PAGE_RESULTS = 500


class ArrayResults:
    """The elements of one array that have had a run. The id may name only some of them."""

    def __init__(self, ask: Ask, array_id: str) -> None:
        self._ask = ask
        self._array_id = array_id

    def element_id(self, index: int) -> str:
        return f"{number_in(self._array_id)}[{index}]"

    def page(self, lowest: int, *, failed_only: bool, letter: Letter | None) -> ResultPage:
        """With a `letter`, each result also says where that stream is."""
        # This import is late because it would slow the start of every program that uses the API.
        from torsion.protocol.replies import ResultPage

        reply = self._ask(
            {
                "type": "listresults",
                "job": self._array_id,
                "failed_only": failed_only,
                "stream": letter,
                "resume": lowest,
            }
        )
        return convert(reply, ResultPage)

    def pages(
        self, lowest: int = 0, *, failed_only: bool = False, letter: Letter | None = None
    ) -> Iterator[list[ElementResult]]:
        resume: int | None = lowest
        while resume is not None:
            page = self.page(resume, failed_only=failed_only, letter=letter)
            yield page.results
            resume = page.resume


class FamilyResults(ArrayResults):
    """The elements of an array and its reruns. Each index comes from the last job that ran it."""

    def __init__(self, ask: Ask, array_ids: list[str]) -> None:
        """The oldest job comes first."""
        super().__init__(ask, array_ids[-1])
        self._members = [ArrayResults(ask, array_id) for array_id in array_ids]
        self._member_by_index: dict[int, ArrayResults] = {}  # For the present page.

    def element_id(self, index: int) -> str:
        return self._member_by_index[index].element_id(index)

    def pages(
        self, lowest: int = 0, *, failed_only: bool = False, letter: Letter | None = None
    ) -> Iterator[list[ElementResult]]:
        def results_of(member: ArrayResults) -> Iterator[tuple[ElementResult, ArrayResults]]:
            for page in member.pages(lowest, letter=letter):
                yield from ((result, member) for result in page)

        latest = last_of_each(map(results_of, self._members), lambda each: each[0].index)
        wanted = (each for each in latest if not failed_only or each[0].exit_status)
        while page := list(islice(wanted, _FAMILY_PAGE_RESULTS)):
            self._member_by_index = {result.index: member for result, member in page}
            yield [result for result, _ in page]


def last_of_each(
    sources: Iterable[Iterable[Item]],
    index_of: Callable[[Item], int],
    counts: Callable[[Item], bool] = lambda item: True,
) -> Iterator[Item]:
    """Merges sources that are in order of index, and keeps the last item that counts for each.

    If no item of an index counts, the last one is kept all the same.
    """
    for _, group in groupby(merge(*sources, key=index_of), key=index_of):
        yield max(reversed(list(group)), key=counts)
