"""Why a job is as it is, with one timeline of what befell it on the server and on its nodes."""

from collections.abc import Iterator
from itertools import islice
from math import inf

from msgspec import json

from torsion.model.changes import HistoryKind
from torsion.model.job import JobState
from torsion.model.run import Ending, Run
from torsion.pbs.escaping import counted, listed, one_line
from torsion.pbs.units import format_duration
from torsion.protocol import api_types
from torsion.protocol.api_types import Explanation, Moment
from torsion.protocol.replies import Lines
from torsion.protocol.requests import ExplainJob
from torsion.rules.events import Caller
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.formats.accounting_records import log_text
from torsion.server.queries import advice, job_view, node_advice
from torsion.server.queries.job_info import facts_of
from torsion.server.queries.job_view import JobView
from torsion.server.queries.list_jobs import look_up, view_of
from torsion.store.interface import Told
from torsion.store.schema import NO_ELEMENT

_MOST_READ, _FIRST_SHOWN, _LAST_SHOWN = 5000, 10, 40
_WAITING = (JobState.QUEUED, JobState.HELD, JobState.WAITING)
_RUN_ENDS = (HistoryKind.ENDED, HistoryKind.REQUEUED, HistoryKind.CHECKPOINTED)


def explain(engine: Engine, caller: Caller, request: ExplainJob, now: float) -> Lines:
    cluster = engine.cluster
    with engine.store.one_moment():
        found, element = look_up(engine, caller, request.job, now, purged_too=True)
        # Of an array, only what befell it as a whole.
        own = NO_ELEMENT if found.job.array and element is None else element
        history = engine.store.history_of(found.job.number, own, 0, _MOST_READ)
    view = view_of(found, element)
    job = facts_of(
        cluster, view, engine.spec(found.job.number), job_view.comment(cluster, view, {})
    )
    what, steps = _verdict(cluster, view, job)
    if view.state not in _WAITING:
        steps = node_advice.about_faults(cluster, view.job, job) + steps
    summary = f"Job {job.id} ({job.name}) {what}" + (f": {job.reason}." if job.reason else ".")
    moments = sorted(_moments(cluster, history), key=lambda it: it.at)
    if omitted := max(0, len(moments) - _FIRST_SHOWN - _LAST_SHOWN):
        moments = moments[:_FIRST_SHOWN] + moments[-_LAST_SHOWN:]
    return Lines(
        [json.encode(Explanation(job.id, summary, steps, moments, omitted, _FIRST_SHOWN)).decode()]
    )


def _verdict(cluster: Cluster, view: JobView, job: api_types.Job) -> tuple[str, list[str]]:
    array = view.job.array
    if view.state in _WAITING:
        return f"is {job.state}", list(advice.while_waiting(cluster, view, job))
    if array and (counts := job.elements):
        parts = (
            (counts.waiting, "waiting"),
            (counts.running, "running"),
            (counts.succeeded, "succeeded"),
            (counts.failed, "failed or deleted"),
        )
        shares = ", ".join(f"{count} {state}" for count, state in parts if count)
        what = f"has {counted(counts.total, 'element')} ({shares})"
        asked = [array.failure[0]] if array.failure else islice(array.indices(0, array.waiting), 1)
        if array.troubled and not array.failure:
            asked = [array.troubled[0]]
        steps = [
            f"Ask about an element: `torsion why '{cluster.job_id(view.job, it)}'`." for it in asked
        ]
        return what, [*steps, *advice.on_login(array.login_s, array.ran_s)]
    if view.state is JobState.COMPLETE:
        run = view.run
        ran_out = run and run.result and run.result.node_out_of_memory and not run.deletion
        what, steps = advice.after_node_ran_out() if ran_out else advice.ending(job)
        login_s = run.login_s if run else 0.0
        return what, [*steps, *advice.on_output(job), *advice.on_login(login_s, job.walltime_s)]
    used = format_duration(job.walltime_s)
    limit = f" of {format_duration(job.walltime_limit_s)}" if job.walltime_limit_s else ""
    what = f"is {job.state} on {listed(job.nodes)}, and has used {used}{limit}"
    return what, list(advice.while_running(cluster, view, job))


def _moments(cluster: Cluster, history: list[Told]) -> Iterator[Moment]:
    runs: dict[int, tuple[Run, float]] = {}  # With when the server let go of each.
    for _, entry, run in history:
        if entry.happening is HistoryKind.NODE_SAID:
            yield Moment(entry.at, *one_line(entry.detail).split(" ", 1))
        elif entry.happening is not HistoryKind.MAIL_DUE:
            yield Moment(entry.at, "server", one_line(log_text(entry, run)))
        if run and entry.happening is HistoryKind.STARTED:
            runs[run.attempt] = (job_view.latest(cluster, run), inf)
        elif run and entry.happening in _RUN_ENDS:
            runs[run.attempt] = (run, entry.at)
    for run, until in runs.values():
        yield from _on_its_nodes(cluster, run, until)


def _on_its_nodes(cluster: Cluster, run: Run, until: float) -> Iterator[Moment]:
    """Nodes' clocks may be wrong, so their times are kept within the server's."""
    first, result = run.allotments[0].node, run.result
    if run.session and not (result and result.never_began):
        live = cluster.live_run(run.number, run.element) if until == inf else None
        began_at = run.started_at
        if live and live.began_at is not None and not run.used_before_s:
            began_at = cluster.now.wall - (cluster.now.uptime - live.began_at)
        elif result and result.at and result.usage and not run.used_before_s:
            began_at = result.at - result.usage.walltime_s
        verb = "went on from its image" if run.origin else "began"
        yield Moment(
            min(until, max(run.started_at, began_at)),
            first,
            f"The script {verb}, as process {run.session}",
        )
    if result and result.ending is Ending.FINISHED and result.at:
        at = max(run.started_at, min(until - 0.0001, result.at))
        yield Moment(at, first, f"Its processes were gone, with status {result.exit_status}")
    for node in filter(None, (cluster.nodes.get(it.node) for it in run.allotments)):
        for it in node.incidents:
            if run.started_at < it.at <= until and it.kind != "user":
                text = f"it dropped out: {it.text}" if it.kind == "down" else it.text
                yield Moment(it.at, node.record.name, text[:1].upper() + text[1:])
