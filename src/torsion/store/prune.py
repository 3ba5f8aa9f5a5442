"""Deleting what is old, a bounded number of rows in each commit."""

from collections.abc import Iterator

from torsion.model.changes import Pruning
from torsion.store.rows import Statement

_TIDY_ROWS = 2000
_FORGOTTEN = "SELECT number FROM jobs INDEXED BY forgotten_jobs WHERE presence = -1"
_BARE = (
    f"{_FORGOTTEN} AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.number = jobs.number)"
    " AND NOT EXISTS (SELECT 1 FROM history WHERE history.number = jobs.number)"
)
# The jobs that are old enough, and of which no node and no accounting record is still to be heard.
EXPIRED = (
    "SELECT number FROM jobs INDEXED BY past_jobs WHERE presence = 0 AND finished_at < ?"
    " AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.number = jobs.number AND live)"
    " AND NOT EXISTS (SELECT 1 FROM history WHERE history.number = jobs.number AND sequence > ?)"
)


def tidying_statements(tidying: Pruning, old_answers: str) -> Iterator[Statement]:
    """`old_answers` deletes at most so many that are from before a time."""
    yield (
        "UPDATE jobs SET presence = 0 WHERE number IN"
        " (SELECT number FROM jobs WHERE presence = 1 AND finished_at < ? LIMIT ?)",
        (tidying.unlist_before, _TIDY_ROWS),
    )
    yield old_answers, (_TIDY_ROWS, tidying.forget_answers_before)
    yield from _pruning(tidying)


def _pruning(tidying: Pruning) -> Iterator[Statement]:
    """A little at a time, for one array may have millions of rows."""
    yield (
        f"UPDATE jobs SET presence = -1 WHERE number IN ({EXPIRED} LIMIT ?)"
        f" AND NOT EXISTS ({_FORGOTTEN})",
        (tidying.forget_jobs_before, tidying.accounted_through, _TIDY_ROWS // 4),
    )
    for table, key in (("runs", "number, element, attempt"), ("history", "sequence")):
        rows = f"SELECT {key} FROM {table} WHERE number IN ({_FORGOTTEN}) LIMIT ?"
        yield f"DELETE FROM {table} WHERE ({key}) IN ({rows})", (_TIDY_ROWS,)
    used = " UNION ".join(
        f"SELECT {column} FROM specs WHERE number IN ({_BARE})"
        for column in ("script", "variables")
    )
    unused = " AND ".join(
        f"NOT EXISTS (SELECT 1 FROM specs WHERE {column} = digest AND number NOT IN ({_BARE}))"
        for column in ("script", "variables")
    )
    yield f"DELETE FROM contents WHERE digest IN ({used}) AND {unused}", ()
    for table in ("specs", "jobs"):
        yield f"DELETE FROM {table} WHERE number IN ({_BARE})", ()
