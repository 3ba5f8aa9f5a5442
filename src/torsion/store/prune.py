"""The statements that unlist and delete old jobs, and delete old answers.

One array may have millions of rows, so each commit handles only a limited number. A job is first
marked as being deleted. Its runs and history then go, over as many commits as that takes, and its
spec and its own row go last. A sweep's table goes after the last job that uses it.
"""

from collections.abc import Iterator

from torsion.model.changes import Pruning
from torsion.model.sweep import FOR_EVER
from torsion.store.rows import Statement
from torsion.store.schema import BEING_DELETED, LISTED, UNLISTED

_MAX_ROWS_PER_STATEMENT = 2000
_MAX_MARKED_JOBS = 500
_MAX_BLOCKS_PER_STATEMENT = 200

# The jobs that are old enough to delete, have no run that a node still holds, and have no event
# that the accounting file still lacks. The parameters are a time and a sequence number.
EXPIRED_JOBS = (
    f"SELECT number FROM jobs INDEXED BY past_jobs WHERE presence = {UNLISTED} AND finished_at < ?"
    " AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.number = jobs.number AND live)"
    " AND NOT EXISTS (SELECT 1 FROM history WHERE history.number = jobs.number AND sequence > ?)"
)
_MARKED_JOBS = f"SELECT number FROM jobs INDEXED BY forgotten_jobs WHERE presence = {BEING_DELETED}"
# The marked jobs whose runs and history are all gone.
_EMPTIED_JOBS = (
    f"{_MARKED_JOBS} AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.number = jobs.number)"
    " AND NOT EXISTS (SELECT 1 FROM history WHERE history.number = jobs.number)"
)

_UNLIST_JOBS = (
    f"UPDATE jobs SET presence = {UNLISTED} WHERE number IN"
    f" (SELECT number FROM jobs WHERE presence = {LISTED} AND finished_at < ? LIMIT ?)"
)
# No more jobs are marked until all the marked jobs are gone.
_MARK_JOBS = (
    f"UPDATE jobs SET presence = {BEING_DELETED} WHERE number IN ({EXPIRED_JOBS} LIMIT ?)"
    f" AND NOT EXISTS ({_MARKED_JOBS})"
)
_DELETE_RUNS = (
    "DELETE FROM runs WHERE (number, element, attempt) IN"
    f" (SELECT number, element, attempt FROM runs WHERE number IN ({_MARKED_JOBS}) LIMIT ?)"
)
_DELETE_HISTORY = (
    "DELETE FROM history WHERE (sequence) IN"
    f" (SELECT sequence FROM history WHERE number IN ({_MARKED_JOBS}) LIMIT ?)"
)
# This deletes the emptied jobs' scripts and variables, unless another job shares them.
_DELETE_CONTENTS = (
    "DELETE FROM contents WHERE digest IN"
    f" (SELECT script FROM specs WHERE number IN ({_EMPTIED_JOBS})"
    f" UNION SELECT variables FROM specs WHERE number IN ({_EMPTIED_JOBS}))"
    " AND NOT EXISTS"
    f" (SELECT 1 FROM specs WHERE script = digest AND number NOT IN ({_EMPTIED_JOBS}))"
    " AND NOT EXISTS"
    f" (SELECT 1 FROM specs WHERE variables = digest AND number NOT IN ({_EMPTIED_JOBS}))"
)
_END_CLAIMS = f"UPDATE sweep_claims SET needed_until = 0 WHERE number IN ({_EMPTIED_JOBS})"
# In each of these three, the parameter is the time before which a claim has expired.
EXPIRED_CLAIMS = "SELECT table_key FROM sweep_claims AS expired WHERE needed_until < ?"
_IS_USED_BY_A_JOB = (
    "EXISTS (SELECT 1 FROM sweep_claims AS other"
    f" WHERE other.table_key = expired.table_key AND other.needed_until >= {FOR_EVER})"
)
_DELETE_BLOCKS = (
    "DELETE FROM sweep_rows WHERE (table_key, first_row) IN"
    " (SELECT table_key, first_row FROM sweep_rows"
    f" WHERE table_key IN ({EXPIRED_CLAIMS} AND NOT {_IS_USED_BY_A_JOB}) LIMIT ?)"
)
_DELETE_CLAIMS = (
    f"DELETE FROM sweep_claims AS expired WHERE needed_until < ? AND ({_IS_USED_BY_A_JOB}"
    " OR NOT EXISTS (SELECT 1 FROM sweep_rows WHERE table_key = expired.table_key))"
)
_DELETE_TOTALS = f"DELETE FROM totals WHERE number IN ({_EMPTIED_JOBS})"
_DELETE_SPECS = f"DELETE FROM specs WHERE number IN ({_EMPTIED_JOBS})"
_DELETE_JOBS = f"DELETE FROM jobs WHERE number IN ({_EMPTIED_JOBS})"


def pruning_statements(pruning: Pruning, delete_old_answers: str) -> Iterator[Statement]:
    """Yields the statements for one round of pruning, in the order in which they must run.

    Each database supplies its own statement `delete_old_answers`, whose parameters are a limit on
    the number of rows and a time.
    """
    yield _UNLIST_JOBS, (pruning.unlist_before, _MAX_ROWS_PER_STATEMENT)
    yield delete_old_answers, (_MAX_ROWS_PER_STATEMENT, pruning.forget_answers_before)
    yield _MARK_JOBS, (pruning.forget_jobs_before, pruning.accounted_through, _MAX_MARKED_JOBS)
    yield _DELETE_RUNS, (_MAX_ROWS_PER_STATEMENT,)
    yield _DELETE_HISTORY, (_MAX_ROWS_PER_STATEMENT,)
    yield _DELETE_CONTENTS, ()
    yield _END_CLAIMS, ()
    # An upload that no job has taken is kept for as long as the answers to requests are.
    yield _DELETE_BLOCKS, (pruning.forget_answers_before, _MAX_BLOCKS_PER_STATEMENT)
    yield _DELETE_CLAIMS, (pruning.forget_answers_before,)
    yield _DELETE_TOTALS, ()
    yield _DELETE_SPECS, ()
    yield _DELETE_JOBS, ()
