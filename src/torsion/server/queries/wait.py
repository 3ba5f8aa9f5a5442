"""Answering the queries that wait: for a job to complete, or for nodes to carry out a request.

Each function checks once, and also returns a key. If the wait is not over, the query is run again
when a commit brings news for that key.
"""

from torsion.model.run import Ending, Run, RunPhase
from torsion.pbs import errors
from torsion.protocol.replies import WaitResult
from torsion.protocol.requests import WaitForJob, WaitForRunChange
from torsion.rules.events import Caller
from torsion.rules.runs import run_result
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.queries.find_job import find_job
from torsion.server.queries.job_view import view_of

# A job's number, and whether the wait is for the whole job and not for an element or a run.
WaitKey = tuple[int, bool]
# The key of the clients that follow the events of the history.
HISTORY: WaitKey = (-1, False)


def check_job(
    engine: Engine, caller: Caller, request: WaitForJob, now: float
) -> tuple[WaitKey, WaitResult]:
    """Checks whether a job or an element is complete."""
    with engine.store.one_moment():
        listed, element = find_job(engine, caller, request.job, now, include_purged=True)
    key = (listed.job.number, element is None)
    if outcome := view_of(listed, element).outcome:
        return key, WaitResult(True, outcome.exit_status, outcome.comment)
    return key, WaitResult(False)


def check_run_change(
    engine: Engine, caller: Caller, request: WaitForRunChange, now: float
) -> tuple[WaitKey, WaitResult]:
    """Checks whether the nodes have done what qhold, qchkpt or qsig asked of a run.

    Raises PbsError if they have failed, or if one of them is silent.
    """
    listed, element = find_job(engine, caller, request.job, now, include_purged=True)
    run = engine.store.run(listed.job.number, element, request.attempt)
    if run is None:
        raise errors.refusal(errors.UNKNOWN_JOB)
    if request.checkpoint:
        is_done = _is_checkpoint_done(run, request.checkpoint)
    else:
        is_done = _is_suspend_or_resume_done(engine.cluster, run, request.suspension_serial)
    if not is_done:
        _require_nodes_answering(engine.cluster, run)
    return (run.number, False), WaitResult(is_done)


def _is_checkpoint_done(run: Run, request_number: int) -> bool:
    has_ended = run.phase > RunPhase.STOPPING
    result = run.result
    request = run.checkpoints.last_request if run.checkpoints else None
    if has_ended and result:
        if result.failed_to_restore:
            raise errors.refusal(errors.SYSTEM, f"its restart had failed: {result.note}")
        # A run that was to be stopped and never began has lost no work.
        had_nothing_to_save = request is not None and request.stop and result.never_began
        if (result.ending is Ending.CHECKPOINTED or had_nothing_to_save) and not run.outcome:
            return True
    answer = request.last_answer if request else None
    if answer and answer.number >= request_number:
        if answer.failure and run.phase is RunPhase.ACTIVE:
            cause = f"the checkpoint failed, and the job runs on: {answer.failure}"
            raise errors.refusal(errors.SYSTEM, cause)
        if not answer.failure and run.last_image and not run.last_image.final:
            return True
    if has_ended:
        what = "ended" if run.outcome else "was requeued"
        cause = f"the job {what} before a checkpoint was complete: {run_result.why_stopping(run)}"
        raise errors.refusal(errors.BAD_STATE, cause)
    return False


def _is_suspend_or_resume_done(cluster: Cluster, run: Run, suspension_serial: int) -> bool:
    """Whether every node has confirmed this suspension or resumption, or it no longer matters."""
    live = cluster.live_run(run.number, run.element)
    if run.phase is not RunPhase.ACTIVE or live is None or live.record.attempt != run.attempt:
        return True
    return live.record.suspension_serial > suspension_serial or all(
        part.suspension_serial == suspension_serial for part in live.parts.values()
    )


def _require_nodes_answering(cluster: Cluster, run: Run) -> None:
    for allocation in run.allocations:
        node = cluster.nodes.get(allocation.node)
        if node is None:
            continue
        silent_s = cluster.now.uptime - node.heard_at
        if silent_s > cluster.server.node_check_rate:
            cause = f"{node.record.name} has been silent for {silent_s:.0f} s"
            raise errors.refusal(errors.SYSTEM, f"{cause}; it gets the order when it returns")
