"""Listing an array's elements, one window of positions at a time.

Only the elements that have had a run differ from each other. The rest fall into a few groups,
according to whether they wait and what holds them. A listing can skip a whole group, or fold it
into one row. So the elements that get no row cost almost nothing.

An element's index is the number that the user sees. Its position counts the array's steps from its
first index, and the array's `Ranges` hold positions.
"""

from collections.abc import Iterator
from heapq import merge

from msgspec import Struct

from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.pbs.input_limits import ARRAY_INDEX
from torsion.server.queries.job_filter import JobFilter
from torsion.server.queries.job_view import JobView, view_element
from torsion.store.interface import ListedJob, Store

# Only a group that is larger than this, in an array that is larger than this, is folded.
_MAX_UNFOLDED_GROUP = 10
_MAX_UNFOLDED_ARRAY = 1000
# A window ends after this many elements that have had a run, or this many ranges of any one set.
_WINDOW_RUNS = 50
_WINDOW_RANGES = 200
_NODE_WINDOW_POSITIONS = 500
_BEYOND_ALL = ARRAY_INDEX + 1


class ListingStep(Struct, gc=False):
    """Views that must go on the same page, each with the number of elements that it stands for."""

    resume: tuple[int, int]  # The job number and index from which a listing would get this step.
    views: list[tuple[JobView, int]]


class ElementListing:
    """Produces the listing steps for one array's elements."""

    def __init__(self, store: Store, listed: ListedJob, job_filter: JobFilter) -> None:
        """The steps leave out much of what the filter does not match, but not all of it."""
        assert listed.job.array is not None
        self._store = store
        self._listed = listed
        self._request = request = job_filter.request
        self._matches = job_filter.matches_view
        self._array: JobArray = listed.job.array
        self._include_complete = not request.states or "C" in request.states
        self._first_throttled = self._array.first_throttled()

    def steps(self, chosen: Ranges, from_index: int, *, fold: bool) -> Iterator[ListingStep]:
        """Yields the steps for the `chosen` positions, beginning at `from_index`."""
        array = self._array
        number = self._listed.job.number
        size = len(array.every)
        chosen = self._with_possible_outcomes(chosen)
        if size <= _WINDOW_RUNS:
            # Grouping so few elements would cost more than it saves.
            for view in self._views(chosen & array.every, [], from_index):
                yield ListingStep((number, view.element or 0), [(view, 1)])
            return
        if self._request.nodes:
            yield from self._steps_on_nodes(chosen, from_index)
            return
        should_fold = fold and size > _MAX_UNFOLDED_ARRAY
        while (first_index := self._first_chosen_index(from_index, chosen)) is not None:
            started, window, stop = self._window(first_index, chosen)
            groups = [
                group
                for group in self._groups(window - started)
                if self._matches(self._view_without_run(group.lowest))
            ]
            if should_fold:
                # This is one step, because a page that ended inside the window would make the next
                # page count some elements again.
                yield ListingStep((number, first_index), self._folded_views(started, groups))
            elif started or groups:
                for view in self._views(started, groups):
                    yield ListingStep((number, view.element or 0), [(view, 1)])
            else:
                # An empty step lets the page end here.
                yield ListingStep((number, first_index), [])
            from_index = array.index(stop)

    def _with_possible_outcomes(self, chosen: Ranges) -> Ranges:
        array, outcomes = self._array, self._request.outcomes
        if not outcomes:
            return chosen
        possible = Ranges()
        if "succeeded" in outcomes:
            possible = array.every - array.waiting - array.unsuccessful(array.every)
        if "failed" in outcomes:
            possible |= array.failed_by_themselves()
        if "deleted" in outcomes:
            possible |= array.deleted()
        return possible & chosen

    def _steps_on_nodes(self, chosen: Ranges, from_index: int) -> Iterator[ListingStep]:
        """Lets the database pick the runs that mention the nodes, which few of them may do."""
        array, number = self._array, self._listed.job.number
        chosen = (chosen & array.every) - array.waiting
        while (first_index := self._first_chosen_index(from_index, chosen)) is not None:
            # An empty step lets the page end here.
            yield ListingStep((number, first_index), [])
            started = self._store.started_elements(number, first_index, 1, live=False)
            if not started:
                return
            last_index = started[0] + _NODE_WINDOW_POSITIONS * array.step
            found = [
                self._store.elements_maybe_on(number, first_index, last_index, node)
                for node in self._request.nodes
            ]
            indices = [index for index in merge(*found) if array.position(index) in chosen]
            if len(indices) > _WINDOW_RUNS:
                indices = indices[:_WINDOW_RUNS]
                last_index = indices[-1]
            for view in self._views(array.positions_of(indices), []):
                yield ListingStep((number, view.element or 0), [(view, 1)])
            from_index = last_index + 1

    def _first_chosen_index(self, from_index: int, chosen: Ranges) -> int | None:
        first_index = next(self._array.indices(from_index), None)
        if first_index is None or chosen is self._array.every:
            return first_index
        return next(self._array.indices(first_index, chosen), None)

    def _window(self, first_index: int, chosen: Ranges) -> tuple[Ranges, Ranges, int]:
        """Returns the window's positions that have had a run, all its positions, and its end."""
        array = self._array
        start = array.position(first_index)
        started_indices = self._store.started_elements(
            self._listed.job.number, first_index, _WINDOW_RUNS, live=not self._include_complete
        )
        positions = [array.position(index) for index in started_indices]
        stop = positions[-1] + 1 if len(positions) == _WINDOW_RUNS else _BEYOND_ALL
        cancelled = (cancellation.positions for cancellation in array.cancellations)
        for ranges in (chosen, array.every, array.waiting, *array.holds.values(), *cancelled):
            stop = _limit_range_count(ranges, start, stop)
        window = Ranges.of([(start, stop)]) & chosen & array.every
        started = Ranges.of((position, position + 1) for position in positions) & window
        return started, window, stop

    def _groups(self, positions: Ranges) -> list[Ranges]:
        """Splits positions that have had no run into groups whose elements look alike."""
        array = self._array
        dividers = list(array.holds.values())
        if self._first_throttled is not None:
            dividers.append(Ranges.of([(array.position(self._first_throttled), _BEYOND_ALL)]))
        waiting = positions & array.waiting
        groups = [waiting]
        for divider in dividers:
            divided: list[Ranges] = []
            for group in groups:
                divided += (group & divider, group - divider)
            groups = divided
        ended = positions - waiting
        for cancellation in array.cancellations:
            groups.append(ended & cancellation.positions)
            ended -= cancellation.positions
        groups.append(ended)
        return [group for group in groups if group]

    def _folded_views(self, started: Ranges, groups: list[Ranges]) -> list[tuple[JobView, int]]:
        small = [group for group in groups if len(group) <= _MAX_UNFOLDED_GROUP]
        large = [group for group in groups if len(group) > _MAX_UNFOLDED_GROUP]
        views = [(view, 1) for view in self._views(started, small)]
        return views + [(self._view_without_run(group.lowest), len(group)) for group in large]

    def _views(
        self, started: Ranges, groups: list[Ranges], from_index: int = 0
    ) -> Iterator[JobView]:
        """Yields the views in order of index. Runs are read only for the positions in `started`."""
        job, name, _ = self._listed
        started_indices = list(self._array.indices(from_index, started))
        runs = self._store.last_runs(job.number, started_indices)
        other_indices = [self._array.indices(from_index, group) for group in groups]
        for index in merge(started_indices, *other_indices):
            yield view_element(job, name, index, runs.get(index), self._first_throttled)

    def _view_without_run(self, position: int) -> JobView:
        job, name, _ = self._listed
        return view_element(job, name, self._array.index(position), None, self._first_throttled)


def _limit_range_count(ranges: Ranges, start: int, stop: int) -> int:
    """Lowers `stop` so that at most `_WINDOW_RANGES` ranges lie between `start` and `stop`."""
    for count, (range_start, _) in enumerate(ranges.spans(start)):
        if range_start >= stop:
            break
        if count == _WINDOW_RANGES:
            return range_start
    return stop
