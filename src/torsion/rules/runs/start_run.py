"""Starting a run. The script of a parallel run begins only when all its nodes are prepared."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import (
    Allocation,
    Image,
    Preparing,
    Run,
    RunCheckpoints,
    Running,
    RunOutput,
    RunPhase,
    left_of,
)
from torsion.protocol.node_messages import Launch, SetWalltime, Start
from torsion.rules.checkpoint import mechanisms
from torsion.rules.jobs import lifecycle, mail_events, waiting_retries
from torsion.rules.nodes import fast_failures
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.runs import LiveRun, RunPart
from torsion.scheduler.running_job import RunningJob


def start(
    cluster: Cluster, job: Job, allocations: tuple[Allocation, ...], position: int | None = None
) -> None:
    """Starts a job, or one element of an array, on the given nodes.

    `position` picks the element. Without it, the first element that is ready starts.
    """
    run = _new_run(cluster, job, allocations, position)
    live = _add(cluster, run)
    cluster.scheduler.begin(
        live.running_job, job.request_group.raised_to(run.retry), run.started_at
    )
    cluster.save_run(run)
    cluster.record(HistoryKind.STARTED, run)
    cluster.counts.started += 1
    cluster.counts.waited_s += max(0, run.started_at - run.eligible_at)
    if run.checkpoints and run.checkpoints.origin:
        cluster.record(HistoryKind.RESTARTED, run, run.checkpoints.origin.name)
    lifecycle.refresh(cluster, job)
    for part in live.parts.values():
        order_start(cluster, part)


def adopt(cluster: Cluster, run: Run) -> None:
    """Takes over a stored run that an earlier server started."""
    live = _add(cluster, run)
    request_group = None
    if run.phase is not RunPhase.DISOWNED and not run.suspension:
        request_group = cluster.jobs[run.number].request_group.raised_to(run.retry)
    cluster.scheduler.adopt(live.running_job, request_group, list(live.parts), cluster.now.wall)


def as_running_job(run: Run, job: Job | None) -> RunningJob:
    """Describes what a run holds, for the scheduler. A suspended run keeps all but its slots."""
    if not run.suspension:
        left_s = left_of(run.walltime_s, run.used_before_s)
        return RunningJob(run.number, run.element, run.allocations, run.running_since, left_s)
    held = tuple(replace(allocation, slots=(), exclusive=False) for allocation in run.allocations)
    running_job = RunningJob(run.number, run.element, held, run.running_since, 0)
    running_job.kept = job.request_group.request.generic if job else ()
    return running_job


def order_start(cluster: Cluster, part: RunPart) -> None:
    run, node, server = part.live.record, part.node, cluster.server
    job = cluster.jobs[run.number]
    queue = cluster.queues[job.request_group.queue]
    checkpoints = run.checkpoints
    part.serial = cluster.next_serial(node)
    order = Start(
        part.serial,
        part.live.id,
        run.boots[part.rank],
        _order_expiry(cluster, node),
        server=server.name,
        element=run.element,
        queue=queue.name,
        allocations=run.allocations,
        rank=part.rank,
        walltime_s=run.walltime_s,
        kill_delay_s=cluster.kill_delay(job),
        login_shell=queue.login_shell or server.login_shell,
        start_count=run.start_count,
        account=job.request_group.account,
        process_limits=job.request_group.request.process_limits,
        enforce_memory=_own_or_default(queue.enforce_memory, server.enforce_memory),
        pin_cores=_own_or_default(queue.pin_cores, server.pin_cores),
        checkpointing=checkpoints.settings if checkpoints else None,
        origin=checkpoints.origin if checkpoints else None,
        warning=job.request_group.warning,
        spool_dir=run.output.spool_dir,
        in_place=run.output.in_place,
        requeue_on_oom=job.may_requeue_on_oom(run.element),
        retry_count=run.retry.count if run.retry else 0,
        has_retry_left=waiting_retries.has_one_left(job, run),
    )
    cluster.send_order(node, order)


def note_prepared(cluster: Cluster, part: RunPart) -> None:
    """Notes that a part of an active run is ready, and launches the script once all parts are.

    If the script was launched before, the first node has missed that order, and gets it again.
    """
    live = part.live
    is_news = not part.prepared
    part.prepared = True
    if not live.record.launched:
        if is_news:
            live.unprepared -= 1
        if live.unprepared:
            return
        cluster.runs.set_state(live, Running(), cluster.now.uptime)
        cluster.save_run(live.record)
    elif part.rank:
        return
    first_node = live.parts[0].node
    serial = cluster.next_serial(first_node)
    cluster.send_order(first_node, Launch(serial, live.id, _order_expiry(cluster, first_node)))


def note_begun(cluster: Cluster, live: LiveRun, session: int, walltime_s: float) -> None:
    """Takes a report that the script is running, and has been for `walltime_s`."""
    run = live.record
    run.session = session
    if live.began_at is None and run.phase is not RunPhase.DISOWNED:
        job = cluster.jobs[run.number]
        if job.rerunnable is False:
            # The stored session proves that the run began, even if its node forgets the run.
            cluster.save_run(run)
        mail_events.note_begun(cluster, job, run)
        cluster.dependencies.announce_run(job, run)
    began_by = cluster.now.uptime - walltime_s
    live.began_at = began_by if live.began_at is None else min(began_by, live.began_at)


def change_walltime(cluster: Cluster, live: LiveRun, walltime_s: int) -> None:
    """Changes the walltime limit of a run that has started."""
    run = live.record
    run.walltime_s = walltime_s
    cluster.scheduler.change_walltime(
        live.running_job, left_of(walltime_s, run.used_before_s), cluster.now.wall
    )
    cluster.save_run(run)
    for part in live.parts.values():
        order_walltime(cluster, part)


def order_walltime(cluster: Cluster, part: RunPart) -> None:
    live, node = part.live, part.node
    cluster.send_order(
        node, SetWalltime(cluster.next_serial(node), live.id, live.record.walltime_s)
    )


def _new_run(
    cluster: Cluster, job: Job, allocations: tuple[Allocation, ...], position: int | None
) -> Run:
    """Counts a start of the job, and returns the record of the new run."""
    job.attempts += 1
    job.starts += 1
    element = None
    start_count = job.starts
    if array := job.array:
        if position is None:
            position = array.fresh().lowest
        element = array.index(position)
        array.take(position)
        start_count = array.earlier_starts.get(element, 0) + 1
    now = cluster.now.wall
    image = cluster.image_of(job.number, element)
    retry = waiting_retries.take(job, element) if job.retries else None
    run = Run(
        job.number,
        job.attempts,
        element,
        allocations,
        boots=tuple([cluster.nodes[allocation.node].boot for allocation in allocations]),
        eligible_at=job.eligible_at or now,
        started_at=now,
        start_count=start_count,
        state=Running() if len(allocations) == 1 else Preparing(),
        walltime_s=job.request_group.raised_to(retry).request.walltime_s,
        retry=retry,
        output=_planned_output(cluster, allocations[0].node, image),
    )
    if image:
        run.used_before_s = image.usage.walltime_s
        run.begin_mail_sent = True
        run.checkpoints = RunCheckpoints(
            mechanisms.for_restart(job.request_group, image.mechanism), image
        )
    elif job.request_group.checkpointing:
        settings = mechanisms.for_first_run(cluster, job.request_group, allocations)
        run.checkpoints = RunCheckpoints(settings) if settings else None
    return run


def _planned_output(cluster: Cluster, first_node: str, image: Image | None) -> RunOutput:
    """Decides whether a new run spools its output, and where."""
    node, server = cluster.nodes[first_node].record, cluster.server
    if not output_location.can_spool(node):
        return RunOutput(in_place=True)
    in_place = _own_or_default(node.spool_as_final_name, bool(server.spool_as_final_name))
    # A restart goes on writing where the image's run did, whatever the settings are by then.
    if image and output_location.was_all_in_place(image):
        in_place = True
    return RunOutput(in_place, spool_dir=node.spool_dir or server.spool_dir or "")


def _add(cluster: Cluster, run: Run) -> LiveRun:
    phase = run.phase
    job = None if phase is RunPhase.DISOWNED else cluster.jobs[run.number]
    live = cluster.runs.add(cluster.run_id(run), run, as_running_job(run, job), cluster.now.uptime)
    if job and phase is RunPhase.ACTIVE:
        fast_failures.note_start(cluster, job, live)
    return live


def _order_expiry(cluster: Cluster, node: LiveNode) -> float:
    """Returns the time on the node's boot clock after which it must not obey a new order."""
    return cluster.now.uptime + node.clock_offset + cluster.server.job_start_timeout


def _own_or_default(own: bool | None, server_default: bool) -> bool:
    return server_default if own is None else own
