"""Joining the rows of the server's listings of ended jobs, for `Client.history`."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec.structs import replace

from torsion.client.array_results import last_of_each
from torsion.pbs.ids import index_in
from torsion.protocol import api_types
from torsion.protocol.api_types import Job


def latest_elements(listings: Iterable[Iterable[Job]]) -> Iterator[Job]:
    """Merges the listings of a family's arrays, of which the oldest comes first.

    Each index comes from the last array that started it, or else from the last that has it.
    """
    return last_of_each(
        listings,
        index_of=lambda job: index_in(job.id) or 0,
        counts=lambda job: job.started_at is not None,
    )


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
            yield replace(folded, elements=api_types.Elements(count, 0, 0, 0, failed=count))
