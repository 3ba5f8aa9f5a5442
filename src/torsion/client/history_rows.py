"""Joining the rows of the server's listings of ended jobs, for `Client.history`."""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import groupby

from msgspec.structs import replace

from torsion.client.array_results import last_of_each
from torsion.pbs.ids import index_in
from torsion.protocol import api_types
from torsion.protocol.api_types import Job


def latest_matches(listings: list[Iterator[Job]], matches: list[Iterator[Job]]) -> Iterator[Job]:
    """Merges the listings of a family's arrays, of which the oldest comes first.

    Each index comes from the last array that started it, or else from the last that has it. It is
    then left out unless it is also among `matches`, which are the same listings with filters.
    """
    latest = last_of_each(
        listings, index_of=_index_of, counts=lambda job: job.started_at is not None
    )
    matching = merge(*matches, key=_index_of)
    # At each index the matches come first, and the latest element comes last.
    marked = merge(
        ((job, False) for job in matching),
        ((job, True) for job in latest),
        key=lambda pair: _index_of(pair[0]),
    )
    for _, of_one_index in groupby(marked, key=lambda pair: _index_of(pair[0])):
        *earlier, (job, is_latest) = of_one_index
        if is_latest and any(match.id == job.id for match, _ in earlier):
            yield job


def _index_of(job: Job) -> int:
    return index_in(job.id) or 0


def join_folded_rows(jobs: Iterable[Job]) -> Iterator[Job]:
    """Joins the rows for an array's deleted elements, which the server sends in several parts."""
    for _, of_one_job in groupby(jobs, key=lambda job: job.id.partition("[")[0]):
        folded, count = None, 0
        for job in of_one_job:
            if job.elements:
                folded, count = job, count + job.elements.total
            else:
                yield job
        if folded:
            yield replace(folded, elements=api_types.Elements(count, 0, 0, 0, 0, deleted=count))
