"""An array's elements for a listing, a window of indices at a time.

Only elements that have had a run differ from each other. The rest fall into a few groups, by
whether they wait and what holds them. A listing can skip a whole group, or fold it into one row.
"""

from collections.abc import Callable, Iterator
from heapq import merge

from msgspec import Struct

from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.pbs.input_limits import ARRAY_INDEX
from torsion.server.queries.job_view import JobView, view_element
from torsion.store.interface import ListedJob, Store

# Arrays up to this size are never folded. In larger ones, groups up to the second size are not.
_LARGEST_UNFOLDED_ARRAY = 1000
_LARGEST_UNFOLDED_GROUP = 10
# A window ends after so many elements that have had a run, or so many ranges of any one set.
_WINDOW_RUNS = 50
_WINDOW_RANGES = 200
_BEYOND_ALL = ARRAY_INDEX + 1


class ListingStep(Struct, gc=False):
    """Views that go on one page together, each with how many elements it stands for."""

    resume: tuple[int, int]  # From where a listing would get these.
    views: list[tuple[JobView, int]]


class ElementListing:
    def __init__(
        self,
        store: Store,
        listed: ListedJob,
        admits: Callable[[JobView], bool],
        *,
        complete_too: bool,
    ) -> None:
        """`admits` is asked about one element of each group, and must not go by its index."""
        assert listed.job.array is not None
        self._store, self._listed, self._admits = store, listed, admits
        self._array: JobArray = listed.job.array
        self._complete_too = complete_too
        self._first_throttled = self._array.first_throttled()

    def steps(self, chosen: Ranges, lowest: int, *, fold: bool) -> Iterator[ListingStep]:
        """Of the chosen positions, from the index `lowest` on."""
        array, number = self._array, self._listed.job.number
        size = len(array.every)
        if size <= _WINDOW_RUNS:  # Grouping would cost more than it saves.
            for view in self._views(chosen & array.every, [], lowest):
                yield ListingStep((number, view.element or 0), [(view, 1)])
            return
        fold = fold and size > _LARGEST_UNFOLDED_ARRAY
        while (first := self._first_from(lowest, chosen)) is not None:
            started, window, stop = self._window(first, chosen)
            groups = [
                group
                for group in self._groups(window - started)
                if self._admits(self._view(group.lowest))
            ]
            if fold:
                # One step, or a page that ended inside the window would count elements twice.
                yield ListingStep((number, first), self._folded(started, groups))
            elif started or groups:
                for view in self._views(started, groups):
                    yield ListingStep((number, view.element or 0), [(view, 1)])
            else:
                yield ListingStep((number, first), [])
            lowest = array.index(stop)

    def _first_from(self, lowest: int, chosen: Ranges) -> int | None:
        first = next(self._array.indices(lowest), None)
        if first is None or chosen is self._array.every:
            return first
        return next(self._array.indices(first, chosen), None)

    def _window(self, first: int, chosen: Ranges) -> tuple[Ranges, Ranges, int]:
        """Returns its positions that have had a run, all its positions, and the one after it."""
        array, start = self._array, self._array.position(first)
        indices = self._store.started_elements(
            self._listed.job.number, first, _WINDOW_RUNS, live=not self._complete_too
        )
        positions = [array.position(index) for index in indices]
        stop = positions[-1] + 1 if len(positions) == _WINDOW_RUNS else _BEYOND_ALL
        for ranges in (chosen, array.every, array.waiting, *array.holds.values()):
            stop = _end_of_few_ranges(ranges, start, stop)
        window = Ranges.of([(start, stop)]) & chosen & array.every
        return Ranges.of((position, position + 1) for position in positions) & window, window, stop

    def _groups(self, positions: Ranges) -> list[Ranges]:
        array = self._array
        dividers = list(array.holds.values())
        if self._first_throttled is not None:
            dividers.append(Ranges.of([(array.position(self._first_throttled), _BEYOND_ALL)]))
        waiting = positions & array.waiting
        groups = [waiting]
        for divider in dividers:
            groups = [part for group in groups for part in (group & divider, group - divider)]
        return [group for group in (*groups, positions - waiting) if group]

    def _folded(self, started: Ranges, groups: list[Ranges]) -> list[tuple[JobView, int]]:
        small = [group for group in groups if len(group) <= _LARGEST_UNFOLDED_GROUP]
        large = [group for group in groups if len(group) > _LARGEST_UNFOLDED_GROUP]
        views = [(view, 1) for view in self._views(started, small)]
        return views + [(self._view(group.lowest), len(group)) for group in large]

    def _views(self, started: Ranges, groups: list[Ranges], lowest: int = 0) -> Iterator[JobView]:
        """By index. Runs are looked up only for the positions in `started`."""
        job, name, array = self._listed.job, self._listed.name, self._array
        indices = list(array.indices(lowest, started))
        runs = self._store.last_runs(job.number, indices)
        for index in merge(indices, *(array.indices(lowest, group) for group in groups)):
            yield view_element(job, name, index, runs.get(index), self._first_throttled)

    def _view(self, position: int) -> JobView:
        job, name, index = self._listed.job, self._listed.name, self._array.index(position)
        return view_element(job, name, index, None, self._first_throttled)


def _end_of_few_ranges(ranges: Ranges, start: int, stop: int) -> int:
    """Lowers `stop` until only a window's number of ranges lie between it and `start`."""
    for count, (range_start, _) in enumerate(ranges.spans(start)):
        if range_start >= stop:
            break
        if count == _WINDOW_RANGES:
            return range_start
    return stop
