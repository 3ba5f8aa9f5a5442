"""Whether the nodes have done what qhold, qchkpt or qsig is waiting for."""

from torsion.model.run import Ending, Run, RunPhase
from torsion.pbs import errors
from torsion.protocol.replies import WaitResult
from torsion.protocol.requests import WaitForRunChange
from torsion.rules.events import Caller
from torsion.rules.runs import run_result
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.queries.list_jobs import Awaited, look_up


def check(
    engine: Engine, caller: Caller, request: WaitForRunChange, now: float
) -> tuple[Awaited, WaitResult]:
    """Raises PbsError if they have failed."""
    listed, element = look_up(engine, caller, request.job, now, purged_too=True)
    run = engine.store.run(listed.job.number, element, request.attempt)
    if run is None:
        raise errors.refusal(errors.UNKNOWN_JOB)
    done = (
        _checkpointed(run, request.checkpoint)
        if request.checkpoint
        else _turned(engine.cluster, run, request.turn)
    )
    if not done:
        _check_answering(engine.cluster, run)
    return (run.number, False), WaitResult(done)


def _checkpointed(run: Run, number: int) -> bool:
    over, result = run.phase > RunPhase.STOPPING, run.result
    request = run.checkpoints.last_request if run.checkpoints else None
    stops = request is not None and request.stop
    if over and result and result.failed_to_restore:
        raise errors.refusal(errors.SYSTEM, f"its restart had failed: {result.note}")
    # A run that never began has lost nothing.
    saved = result and (result.ending is Ending.CHECKPOINTED or (stops and result.never_began))
    if over and saved and not run.outcome:
        return True
    answer = request.last_answer if request else None
    if answer and answer.number >= number:
        if answer.failure and run.phase is RunPhase.ACTIVE:
            cause = f"the checkpoint failed, and the job runs on: {answer.failure}"
            raise errors.refusal(errors.SYSTEM, cause)
        if not answer.failure and run.last_image and not run.last_image.final:
            return True
    if over:
        what = "ended" if run.outcome else "was requeued"
        cause = f"the job {what} before a checkpoint was complete: {run_result.why_stopping(run)}"
        raise errors.refusal(errors.BAD_STATE, cause)
    return False


def _turned(cluster: Cluster, run: Run, turn: int) -> bool:
    live = cluster.live_run(run.number, run.element)
    if run.phase is not RunPhase.ACTIVE or live is None or live.record.attempt != run.attempt:
        return True
    return live.record.turn > turn or all(part.turn == turn for part in live.parts.values())


def _check_answering(cluster: Cluster, run: Run) -> None:
    for node in filter(None, (cluster.nodes.get(it.node) for it in run.allotments)):
        if (silent_s := cluster.now.uptime - node.heard_at) > cluster.server.node_check_rate:
            cause = f"{node.record.name} has been silent for {silent_s:.0f} s"
            raise errors.refusal(errors.SYSTEM, f"{cause}; it gets the order when it returns")
