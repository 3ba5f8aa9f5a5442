"""Fetches from the server the jobs, nodes and scheduler state that Maui's commands show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar, Unpack

from msgspec import json

from torsion.client.session import Session
from torsion.pbs import errors
from torsion.protocol.maui_types import JobStatus, NodeStatus, Totals

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import (
        GetSchedulerStatusDict,
        ListJobsDict,
        ListJobsFields,
        SchedulerStatusFields,
        SchedulerTopic,
    )

Row = TypeVar("Row")
UNKNOWN_JOB_CODES = (errors.UNKNOWN_JOB[0], errors.BAD_JOB_ID[0])


def status_lines(
    session: Session, topic: SchedulerTopic, **fields: Unpack[SchedulerStatusFields]
) -> Iterator[str]:
    """Yields the scheduler's status on a topic, as lines of JSON.

    The session cannot be asked anything else until the last line has been taken.
    """
    request: GetSchedulerStatusDict = {"type": "survey", "topic": topic, **fields}
    for page in session.pages(request):
        yield from page["lines"]


def status_rows(
    session: Session,
    topic: SchedulerTopic,
    row_type: type[Row],
    **fields: Unpack[SchedulerStatusFields],
) -> Iterator[Row]:
    """Like `status_lines`, but decodes each line."""
    return map(json.Decoder(row_type).decode, status_lines(session, topic, **fields))


def nodes_without_queues(session: Session) -> Iterator[NodeStatus]:
    """Yields all the nodes, and spares the server from working out each node's queues."""
    return status_rows(session, "nodes", NodeStatus, with_queues=False)


def totals(session: Session) -> Totals:
    (row,) = status_rows(session, "totals", Totals)
    return row


def names_in_partition(nodes: Iterable[NodeStatus], partition: str) -> set[str]:
    """Returns the names of the partition's nodes. The partition ALL has every node."""
    names = {node.name for node in nodes if partition in ("ALL", node.partition)}
    if not names and partition not in ("ALL", "DEFAULT"):
        raise errors.PbsError(1, f"cannot locate partition '{partition}'")
    return names


def jobs(session: Session, **fields: Unpack[ListJobsFields]) -> Iterator[JobStatus]:
    """Yields the jobs and elements that are not complete, unless the fields ask for others."""
    request: ListJobsDict = {
        "type": "listjobs",
        "layout": "schedule",
        "elements": True,
        "states": "QHWRSE",
        **fields,
    }
    decode = json.Decoder(JobStatus).decode
    rows = (decode(row) for page in session.pages(request) for row in page["rows"])
    return _merge_folded_rows(rows) if fields.get("fold") else rows


def jobs_with_diagnosis(session: Session, job_id: str) -> Iterator[JobStatus]:
    """Yields one job, or each element of a range, with its `diagnosis` filled in."""
    unknown = errors.PbsError(1, f"cannot locate job '{job_id}'")
    if not job_id[:1].isdigit():  # The server would take it for a queue's name.
        raise unknown
    try:
        yield from jobs(session, layout="diagnosis", target=job_id, elements=False, states="")
    except errors.PbsError as error:
        if error.code in UNKNOWN_JOB_CODES:
            raise unknown from None
        raise


def _merge_folded_rows(rows: Iterable[JobStatus]) -> Iterator[JobStatus]:
    """Merges the rows that each stand for many similar elements of one array.

    The server folds a huge array piece by piece, so it may send several such rows for one state.
    The merged row has the details of the first of them.
    """
    for _, array_rows in groupby(rows, key=lambda job: job.name.partition("[")[0]):
        merged: dict[tuple[str, ...], JobStatus] = {}
        for job in array_rows:
            key = (job.state, job.blocked, *job.holds)
            if job.count == 1:
                yield job
            elif key in merged:
                merged[key].count += job.count
            else:
                merged[key] = job
        yield from merged.values()
