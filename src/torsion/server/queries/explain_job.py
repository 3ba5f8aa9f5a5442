"""Answering `ExplainJob`, for `torsion why`: a summary, advice and a timeline of one job.

The timeline merges the server's history with what happened on the job's nodes.
"""

from collections.abc import Iterator
from math import inf

from msgspec import json

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobState
from torsion.model.job_array import JobArray
from torsion.model.run import Ending, Run
from torsion.pbs.escaping import counted, describe_row, listed, one_line
from torsion.pbs.units import format_duration
from torsion.protocol import api_types
from torsion.protocol.api_types import Explanation, Moment
from torsion.protocol.replies import Lines
from torsion.protocol.requests import ExplainJob
from torsion.rules.events import Caller
from torsion.rules.jobs import waiting_retries
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.formats.accounting_records import log_text
from torsion.server.queries import advice, job_view
from torsion.server.queries.advice import Diagnosis
from torsion.server.queries.find_job import find_job
from torsion.server.queries.job_info import job_info
from torsion.server.queries.job_view import JobView
from torsion.server.queries.sweep_rows import row_of
from torsion.store.interface import HistoryRow
from torsion.store.schema import NO_ELEMENT

_MAX_ENTRIES_READ = 5000
# Only the beginning and the end of a long timeline are shown.
_FIRST_MOMENTS = 10
_LAST_MOMENTS = 40
_WAITING_STATES = (JobState.QUEUED, JobState.HELD, JobState.WAITING)
_RUN_ENDS = (HistoryKind.ENDED, HistoryKind.REQUEUED, HistoryKind.CHECKPOINTED)


def explain_job(engine: Engine, caller: Caller, request: ExplainJob, now: float) -> Lines:
    cluster = engine.cluster
    with engine.store.one_moment():
        found, element = find_job(engine, caller, request.job, now, include_purged=True)
        number = found.job.number
        # The timeline of a whole array leaves out the events of its elements.
        is_whole_array = found.job.array is not None and element is None
        history = engine.store.history_of(
            number, NO_ELEMENT if is_whole_array else element, 0, _MAX_ENTRIES_READ
        )
    view = job_view.view_of(found, element)
    spec = engine.spec(number)
    info = job_info(cluster, view, spec, job_view.comment(cluster, view, {}))

    diagnosis = _diagnose(cluster, view, info, is_command=spec.is_command)
    all_advice = diagnosis.advice
    if view.state not in _WAITING_STATES:
        all_advice = advice.about_node_faults(cluster, view.job, info) + all_advice
    has_failed = info.elements.unsuccessful if info.elements else info.exit_status
    aborted_others = any(entry.kind is HistoryKind.DEPENDANT_ABORTED for _, entry, _ in history)
    if has_failed and aborted_others and not advice.is_aborted(info):
        all_advice = [*all_advice, advice.about_aborted_dependants(info.id)]
    reruns = [entry.detail for _, entry, _ in history if entry.kind is HistoryKind.RESUBMITTED]
    if has_failed and reruns:
        all_advice = [advice.about_rerun(reruns[-1]), *all_advice]
    name = info.name
    if spec.sweep and (row := row_of(engine, caller, view, spec.sweep)):
        name += f", {describe_row(row)}"
    summary = f"Job {info.id} ({name}) {diagnosis.summary}{_unsaid_reason(view, info)}."

    program = "command" if spec.is_command else "script"
    timeline = sorted(_moments(cluster, history, program), key=lambda moment: moment.at)
    omitted = max(0, len(timeline) - _FIRST_MOMENTS - _LAST_MOMENTS)
    if omitted:
        timeline = timeline[:_FIRST_MOMENTS] + timeline[-_LAST_MOMENTS:]
    has_failed_elements = bool(
        info.elements and info.elements.unsuccessful and not found.job.purged
    )
    explanation = Explanation(
        info.id, summary, all_advice, timeline, omitted, _FIRST_MOMENTS, has_failed_elements
    )
    return Lines([json.encode(explanation).decode()])


def _unsaid_reason(view: JobView, info: api_types.Job) -> str:
    """Returns what the job's reason adds to its diagnosis, after a colon."""
    reason = info.reason.removeprefix("job killed: ")
    outcome = view.outcome
    if outcome and (advice.is_aborted(info) or (info.elements and outcome.comment[:1].isdigit())):
        # The comment of an array that has run counts its failures, as the summary does.
        reason = reason.removeprefix(one_line(outcome.comment)).removeprefix("; ")
    return f": {reason}" if reason else ""


def _diagnose(
    cluster: Cluster, view: JobView, info: api_types.Job, *, is_command: bool
) -> Diagnosis:
    if advice.is_aborted(info):
        return advice.when_aborted(info)
    if view.state in _WAITING_STATES:
        return Diagnosis(f"is {info.state}", advice.while_waiting(cluster, view, info))
    if view.job.array and info.elements:
        return _diagnose_array(cluster, view.job, view.job.array, info.elements)
    if view.state is JobState.COMPLETE:
        return _diagnose_complete(view.run, info, is_command=is_command)
    used = format_duration(info.walltime_s)
    limit = f" of {format_duration(info.walltime_limit_s)}" if info.walltime_limit_s else ""
    summary = f"is {info.state} on {listed(info.nodes)}, and has used {used}{limit}"
    return Diagnosis(summary, list(advice.while_running(cluster, view, info)))


def _diagnose_array(
    cluster: Cluster, job: Job, array: JobArray, counts: api_types.Elements
) -> Diagnosis:
    counts_by_state = {
        "yet to run": counts.waiting,
        "running": counts.running,
        "succeeded": counts.succeeded,
        "failed": counts.failed,
        "deleted": counts.deleted,
    }
    breakdown = ", ".join(f"{count} {state}" for state, count in counts_by_state.items() if count)
    array_advice: list[str] = []
    aborted = [each for each in array.cancellations if each.by_dependency]
    if counts.failed:
        array_advice += advice.about_failed_elements(cluster.job_id(job))
    elif counts.deleted > sum(len(each.positions) for each in aborted):
        array_advice.append(advice.about_deleted_elements(cluster.job_id(job)))
    if aborted:
        array_advice += advice.about_broken_dependency(aborted[0].comment)
    if (element := _element_worth_asking_about(array)) is not None:
        element_id = cluster.job_id(job, element)
        array_advice.append(f"To ask about one element, run `torsion why '{element_id}'`.")
    array_advice += advice.about_slow_login(array.login_s, array.ran_s)
    summary = f"has {counted(counts.total, 'element')}" + (f" ({breakdown})" if breakdown else "")
    if array.cancellations and waiting_retries.has_too_many_failures(job):
        summary += ", and was stopped at its max_failures"
    if counts.skipped:
        summary += f", and leaves out {counts.skipped} that had succeeded before"
    return Diagnosis(summary, array_advice)


def _element_worth_asking_about(array: JobArray) -> int | None:
    """Returns an element that failed, or one with undelivered output, or one that waits."""
    if array.failure:
        return array.failure[0]
    if array.troubled:
        return array.troubled[0]
    return next(array.indices(0, array.waiting), None)


def _diagnose_complete(run: Run | None, info: api_types.Job, *, is_command: bool) -> Diagnosis:
    if run and run.result and run.result.node_out_of_memory and not run.deletion:
        ending = advice.NODE_OUT_OF_MEMORY
    else:
        ending = advice.when_complete(info, is_command=is_command)
    all_advice = [*ending.advice, *advice.about_undelivered_output(info)]
    # A script that fails at once is shorter than any login, so the advice would only mislead.
    # Negative statuses are Torsion's own, and a slow login may be why the walltime ran out.
    if run and info.exit_status is not None and info.exit_status <= 0:
        all_advice += advice.about_slow_login(run.login_s, info.walltime_s)
    return Diagnosis(ending.summary, all_advice)


def _moments(cluster: Cluster, history: list[HistoryRow], program: str) -> Iterator[Moment]:
    """`program` is the word for what the job runs."""
    # Each attempt's run, and when the server recorded its end. That is `inf` for a current run.
    runs: dict[int, tuple[Run, float]] = {}
    for _, entry, run in history:
        if entry.kind is HistoryKind.NODE_WARNING:
            node_name, text = one_line(entry.detail).split(" ", 1)
            yield Moment(entry.at, node_name, text)
        elif entry.kind is not HistoryKind.MAIL_DUE:
            yield Moment(entry.at, "server", one_line(log_text(entry, run)))
        if run and entry.kind is HistoryKind.STARTED:
            runs[run.attempt] = (job_view.with_live_usage(cluster, run), inf)
        elif run and entry.kind in _RUN_ENDS:
            runs[run.attempt] = (run, entry.at)
    for run, ended_at in runs.values():
        yield from _process_moments(cluster, run, ended_at, program)
        yield from _incident_moments(cluster, run, ended_at)


def _process_moments(cluster: Cluster, run: Run, ended_at: float, program: str) -> Iterator[Moment]:
    """Yields when a run's script began and when its processes were gone.

    A node's clock may be wrong, so both times are kept between the server's start and end times.
    """
    first_node = run.allocations[0].node
    result = run.result
    if run.session and not (result and result.never_began):
        at = min(ended_at, max(run.started_at, _script_began_at(cluster, run, ended_at)))
        verb = "resumed from its image" if run.origin else "began"
        yield Moment(at, first_node, f"The {program} {verb}, as process {run.session}")
    if result and result.ending is Ending.FINISHED and result.at:
        # The small offset sorts this before the server's own entry for the end.
        at = max(run.started_at, min(ended_at - 0.0001, result.at))
        yield Moment(at, first_node, f"The job's processes ended, with status {result.exit_status}")


def _script_began_at(cluster: Cluster, run: Run, ended_at: float) -> float:
    if run.used_before_s:
        return run.started_at
    live = cluster.live_run(run.number, run.element) if ended_at == inf else None
    if live and live.began_at is not None:
        return cluster.now.wall - (cluster.now.uptime - live.began_at)
    result = run.result
    if result and result.at and result.usage:
        return result.at - result.usage.walltime_s
    return run.started_at


def _incident_moments(cluster: Cluster, run: Run, ended_at: float) -> Iterator[Moment]:
    """Yields what happened to a run's nodes while it ran."""
    for allocation in run.allocations:
        node = cluster.nodes.get(allocation.node)
        if node is None:
            continue
        for incident in node.incidents:
            if run.started_at < incident.at <= ended_at and incident.kind != "user":
                text = incident.text
                if incident.kind == "down":
                    text = f"it dropped out: {text}"
                yield Moment(incident.at, node.record.name, text[:1].upper() + text[1:])
