"""Answering `MapArray`: an array's elements in a limited number of cells, for a picture."""

from collections.abc import Generator
from math import ceil

from msgspec import json

from torsion.model.ranges import Ranges
from torsion.pbs import errors
from torsion.protocol.api_types import Elements, MapCell
from torsion.protocol.replies import Lines
from torsion.protocol.requests import MapArray
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.queries.find_job import find_job

_MAX_CELLS = 1000
_CELLS_PER_STEP = 50


def map_array(
    engine: Engine, caller: Caller, request: MapArray, now: float
) -> Generator[None, None, Lines]:
    """Returns the cells in order. All but the last have the same number of elements."""
    cluster = engine.cluster
    listed, _ = find_job(engine, caller, request.job, now)
    # The running elements are known only in memory, so the array is taken from there too.
    job = cluster.jobs.get(listed.job.number) or listed.job
    array = job.array
    if array is None:
        raise errors.UsageError(f"{cluster.job_id(job)} is not an array")
    runs = cluster.runs.of(job.number)
    running = array.positions_of(index for index in runs if not runs[index].record.outcome)
    every, waiting = array.every, array.waiting
    failed, deleted = array.failed_by_themselves(), array.deleted()

    def count_in(positions: Ranges, first: int, last: int) -> int:
        return positions.count_below(last + 1) - positions.count_below(first)

    element_count = len(every)
    cell_size = ceil(element_count / _MAX_CELLS) or 1
    lines = []
    for rank in range(0, element_count, cell_size):
        total = min(cell_size, element_count - rank)
        first, last = every.nth(rank), every.nth(rank + total - 1)
        assert first is not None and last is not None
        sets = {"waiting": waiting, "running": running, "failed": failed, "deleted": deleted}
        counts = {name: count_in(positions, first, last) for name, positions in sets.items()}
        elements = Elements(total, succeeded=total - sum(counts.values()), **counts)
        lines.append(json.encode(MapCell(array.index(first), array.index(last), elements)).decode())
        if len(lines) % _CELLS_PER_STEP == 0:
            yield
    return Lines(lines)
