"""A job's history, for tracejob."""

from torsion.model.changes import HistoryKind
from torsion.pbs.escaping import one_line
from torsion.protocol.replies import Lines
from torsion.protocol.requests import GetJobHistory
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.formats.accounting_records import accounting_text, log_text
from torsion.server.queries.history_batches import entries_after
from torsion.server.queries.list_jobs import look_up
from torsion.server.queries.page_budget import PageBudget

_PAGE_ENTRIES = 200


def trace(engine: Engine, caller: Caller, request: GetJobHistory, now: float) -> Lines:
    """Each line is the job's id, the time, the source and the text, joined by NUL."""
    budget, lines, resume = PageBudget(_PAGE_ENTRIES), list[str](), request.resume
    with engine.store.one_moment():
        listed, element = look_up(engine, caller, request.job, now, purged_too=True)
        job, spec = listed.job, engine.spec(listed.job.number)
        job_id = engine.cluster.job_id(job, element)
        for sequence, entry, run in entries_after(engine.store, resume, job.number, element):
            if budget.is_spent:
                return Lines(lines, resume)
            resume, earlier_lines = sequence, len(lines)
            own = entry.element in (None, element)
            start, which = f"{job_id}\0{entry.at:.3f}", "" if own else f"[{entry.element}] "
            if entry.happening is not HistoryKind.MAIL_DUE:
                lines.append(f"{start}\0S\0{which}{one_line(log_text(entry, run))}")
            if entry.happening.accounted and (text := accounting_text(entry, run, (job, spec))):
                lines.append(f"{start}\0A\0{which}{text}")
            budget.spend(sum(map(len, lines[earlier_lines:])))
    return Lines(lines, None)
