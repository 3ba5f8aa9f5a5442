"""Answering `SearchJobs`: finding jobs among all that are remembered, newest first.

The text may be part of a job's name, its user or account, its id, the name of one of its elements,
or a node. In a search of elements, an array gives one of three things:

- One row, if no filter tells its elements apart.
- One row that counts the matching elements, if they are many and can be counted without their runs.
- A row for each matching element.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, get_args

from msgspec import json
from msgspec.structs import replace

from torsion.model.clock import PERIOD_S, period_of
from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.outcome_kind import OutcomeKind
from torsion.model.ranges import Ranges
from torsion.protocol.replies import Lines
from torsion.protocol.requests import ListJobs, SearchJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.queries import job_view
from torsion.server.queries.find_job import remembered_since
from torsion.server.queries.job_counts import states_of_elements
from torsion.server.queries.job_filter import JobFilter
from torsion.server.queries.job_info import element_counts, job_info
from torsion.server.queries.job_view import JobView
from torsion.server.queries.list_elements import ElementListing
from torsion.server.queries.page_budget import (
    FIRST_READ_JOBS,
    MAX_READ_JOBS,
    NUMBERS_PER_SCAN,
    PageBudget,
)
from torsion.server.queries.sweep_rows import row_of
from torsion.store.interface import ListedJob, SearchFilter

_PAGE_STEPS = 250  # Each job that is found is a step, and so is each read from the store.
# An array that has more matching elements than this gets one row for them all.
_MAX_SEPARATE_ELEMENTS = 10
# For recent ends, the totals tell at which job number the search can stop.
_MAX_PERIODS_READ = 200
# The job whose id is searched for comes first. As the numbers go down, its place is above them all.
_FIRST_PLACE = 2**53
_JOB_ID = re.compile(r"(?P<number>[0-9]{1,18})(\[(?P<index>[0-9]{1,10})?\])?(\..*)?")
_ELEMENT_NAME = re.compile(r"(?P<array>.+)-(?P<index>[0-9]{0,10})")


class _Step(NamedTuple):
    """A place in the search, and what was found there."""

    number: int
    from_index: int
    view: JobView | None = None
    matches: int = 1  # How many jobs or elements the view stands for.


def search_jobs(engine: Engine, caller: Caller, request: SearchJobs, now: float) -> Lines:
    """Returns one page of matches, and the job number and index that are to be searched next."""
    budget = PageBudget(_PAGE_STEPS)
    lines: list[str] = []
    with engine.store.one_moment():
        search = _Search(engine, caller, request, now)
        for step in search.steps():
            # A page must get beyond the place where it began, or the search would never end.
            has_moved = (step.number, step.from_index) != (request.resume, request.resume_index)
            if len(lines) == request.limit or (budget.is_spent and has_moved):
                return Lines(lines, step.number, step.from_index)
            line = search.row(step.view, step.matches) if step.view else ""
            if line:
                lines.append(line)
            budget.spend(len(line))
    return Lines(lines, None)


class _Search:
    def __init__(self, engine: Engine, caller: Caller, request: SearchJobs, now: float) -> None:
        self._engine = engine
        self._caller = caller
        self._request = request
        self._oldest_at = remembered_since(engine.cluster, now)
        self._reasons: job_view.ReasonCache = {}
        # The ways in which the text can be read.
        self._as_id = _JOB_ID.fullmatch(request.text)
        self._as_element_name = _ELEMENT_NAME.fullmatch(request.text) if request.elements else None
        self._as_node = request.text if request.text in engine.cluster.nodes else ""
        self._job_filter = self._filter_with(request.node)
        self._filter_on_text_node = self._filter_with(self._as_node)

    def steps(self) -> Iterator[_Step]:
        request, store = self._request, self._engine.store
        criteria = self._store_criteria()
        only_unfinished = bool(request.states) and "C" not in request.states
        newest = self._engine.cluster.server.next_job_number - 1

        # If the text is a job's id, that job comes first, whatever its name is.
        id_number = int(self._as_id["number"]) if self._as_id else None
        if id_number is not None and (request.resume is None or request.resume > newest):
            any_name = criteria._replace(name_part="")
            for listed in store.search(any_name, id_number, id_number, 1):
                for step in self._steps_of(listed, request.resume_index, is_found_by_id=True):
                    yield step._replace(number=_FIRST_PLACE)

        highest: int | None = newest if request.resume is None else min(newest, request.resume)
        floor = self._lowest_possible_number(newest)
        limit = FIRST_READ_JOBS
        while highest is not None and highest >= floor:
            lowest = max(floor, highest - NUMBERS_PER_SCAN + 1)
            candidates = store.search(criteria, lowest, highest, limit)
            if len(candidates) == limit:
                lowest = candidates[-1].job.number
            for listed in candidates:
                number = listed.job.number
                if number != id_number:
                    from_index = request.resume_index if number == request.resume else 0
                    yield from self._steps_of(listed, from_index, is_found_by_id=False)
            highest = store.number_up_to(lowest - 1, listed=only_unfinished)
            if highest is not None:
                yield _Step(highest, 0)
            limit = min(2 * limit, MAX_READ_JOBS)

    def row(self, view: JobView, matches: int) -> str:
        engine = self._engine
        spec = engine.spec(view.job.number)
        comment = job_view.comment(engine.cluster, view, self._reasons)
        info = replace(job_info(engine.cluster, view, spec, comment), matches=matches)
        if spec.sweep:
            info = replace(info, row=row_of(engine, self._caller, view, spec.sweep))
        return json.encode(info).decode()

    def _store_criteria(self) -> SearchFilter:
        request, caller = self._request, self._caller
        may_see_all = permissions.may_see_all(self._engine.cluster.server, caller)
        return SearchFilter(
            name_part=self._as_element_name["array"] if self._as_element_name else request.text,
            user_or_account=request.text,
            possible_node=self._as_node,
            states=request.states,
            user=request.user or ("" if may_see_all else caller.user),
            queue=request.queue,
            node=request.node,
            outcomes=request.outcomes,
            ended_after=request.ended_after,
        )

    def _lowest_possible_number(self, newest: int) -> int:
        if not self._request.ended_after:
            return 0
        lowest, since = newest + 1, period_of(self._request.ended_after)
        for _ in range(_MAX_PERIODS_READ):
            key = self._engine.store.first_totals_key(since)
            if key is None:
                return lowest
            period, number = key
            lowest, since = min(lowest, number), period + PERIOD_S
        return 0

    def _steps_of(
        self, listed: ListedJob, from_index: int, *, is_found_by_id: bool
    ) -> Iterator[_Step]:
        """Tests a candidate exactly, because the store's search may return too many."""
        request, job = self._request, listed.job
        if not (job.live or (job.modified_at > self._oldest_at and not job.purged)):
            return
        has_text = is_found_by_id or self._has_text(listed)
        index = self._index_in_text(listed, is_found_by_id=is_found_by_id, has_text=has_text)
        job_filter = self._job_filter
        if not has_text and index is None:
            if not self._as_node or request.node not in ("", self._as_node):
                return
            job_filter = self._filter_on_text_node
        if job_filter.matches_job(job):
            yield from self._matching_steps(listed, job_filter, index, from_index)

    def _matching_steps(
        self, listed: ListedJob, job_filter: JobFilter, index: int | None, from_index: int
    ) -> Iterator[_Step]:
        """Yields the job, or else its elements. `index` is the only element that may match."""
        job = listed.job
        array = job.array if self._request.elements else None
        if array is None or (index is None and job_filter.matches_all_views):
            view = job_view.view_job(*listed)
            if job_filter.matches_view(view):
                matches = len(array.every) if array else 1
                yield _Step(job.number, 0, view, matches)
            return
        is_countable = index is None and not job_filter.request.nodes
        count = self._count_matches(job, array) if is_countable else None
        if count == 0:
            return
        if count and count > _MAX_SEPARATE_ELEMENTS and not from_index:
            yield _Step(job.number, 0, job_view.view_job(*listed), count)
            return
        chosen = array.every if index is None else Ranges.single(array.position(index))
        listing = ElementListing(self._engine.store, listed, job_filter)
        for step in listing.steps(chosen, from_index, fold=False):
            matching = (view for view, _ in step.views if job_filter.matches_view(view))
            yield _Step(*step.resume, next(matching, None))

    def _has_text(self, listed: ListedJob) -> bool:
        text, group = self._request.text, listed.job.request_group
        # The names of all of an array's elements begin like this.
        name = f"{listed.name}-" if listed.job.array and self._request.elements else listed.name
        return text.lower() in name.lower() or text in (group.user, group.account)

    def _index_in_text(
        self, listed: ListedJob, *, is_found_by_id: bool, has_text: bool
    ) -> int | None:
        """Returns the index of the element whose id or name the text is."""
        array, by_name = listed.job.array, self._as_element_name
        digits = None
        if is_found_by_id and self._as_id:
            digits = self._as_id["index"]
        elif by_name and not has_text and listed.name.lower().endswith(by_name["array"].lower()):
            digits = by_name["index"]
        if self._request.elements and array and digits and array.has(int(digits)):
            return int(digits)
        return None

    def _filter_with(self, node: str) -> JobFilter:
        request = self._request
        as_listing = ListJobs(
            users=[request.user] if request.user else [],
            states=request.states,
            nodes=[node] if node else [],
            outcomes=request.outcomes,
            ended_after=request.ended_after,
        )
        return JobFilter(self._engine.cluster, self._caller, as_listing, request.queue)

    def _count_matches(self, job: Job, array: JobArray) -> int | None:
        """Returns how many elements match, or None if only their runs can tell."""
        request = self._request
        if not (request.outcomes or request.ended_after):
            counts = states_of_elements(self._engine.cluster, job)
            return sum(counts.get(letter, 0) for letter in set(request.states))
        if request.states and "C" not in request.states:
            return 0
        kinds = set(request.outcomes or get_args(OutcomeKind))
        if not request.ended_after:
            elements = element_counts(array)
            return sum(getattr(elements, kind) for kind in kinds)
        if request.ended_after % PERIOD_S:
            return None
        by_period = self._engine.store.totals_by_period(job.number)
        recent = [totals for period, totals in by_period.items() if period >= request.ended_after]
        return sum(getattr(totals, kind) for totals in recent for kind in kinds)
