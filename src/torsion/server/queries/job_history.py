"""Reading the history, and answering `GetJobHistory` for tracejob."""

from collections.abc import Iterator

from torsion.model.changes import HistoryKind
from torsion.pbs.escaping import one_line
from torsion.protocol.replies import Lines
from torsion.protocol.requests import GetJobHistory
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.formats.accounting_records import accounting_text, log_text
from torsion.server.queries.find_job import find_job
from torsion.server.queries.page_budget import PageBudget
from torsion.store.interface import HistoryRow, Store

_PAGE_EVENTS = 200
# Few are read at a time, because each comes with its run, which may list thousands of nodes.
_ENTRIES_PER_READ = 32


def get_job_history(engine: Engine, caller: Caller, request: GetJobHistory, now: float) -> Lines:
    """Returns one page of a job's history.

    Each line has the job's id, the time, the source and the text, joined by NUL. The source is S
    for the server's log and A for an accounting record.
    """
    budget = PageBudget(_PAGE_EVENTS)
    lines: list[str] = []
    resume = request.resume
    with engine.store.one_moment():
        listed, element = find_job(engine, caller, request.job, now, include_purged=True)
        job = listed.job
        spec = engine.spec(job.number)
        job_id = engine.cluster.job_id(job, element)
        for sequence, entry, run in entries_after(engine.store, resume, job.number, element):
            if budget.is_spent:
                return Lines(lines, resume)
            resume = sequence
            id_and_time = f"{job_id}\0{entry.at:.3f}"
            # In the history of a whole array, an element's entries are labelled with its index.
            label = "" if entry.element in (None, element) else f"[{entry.element}] "
            new_lines = []
            if entry.kind is not HistoryKind.MAIL_DUE:
                new_lines.append(f"{id_and_time}\0S\0{label}{one_line(log_text(entry, run))}")
            if entry.kind.accounted and (text := accounting_text(entry, run, (job, spec))):
                new_lines.append(f"{id_and_time}\0A\0{label}{text}")
            lines += new_lines
            budget.spend(sum(map(len, new_lines)))
    return Lines(lines, None)


def entries_after(
    store: Store, after: int, number: int | None = None, element: int | None = None
) -> Iterator[HistoryRow]:
    """Yields the history after a sequence number, of one job or element, or else of all jobs."""
    while True:
        if number is None:
            entries = store.history(after, _ENTRIES_PER_READ)
        else:
            entries = store.history_of(number, element, after, _ENTRIES_PER_READ)
        yield from entries
        if len(entries) < _ENTRIES_PER_READ:
            return
        after, _, _ = entries[-1]
