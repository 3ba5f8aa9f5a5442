"""Starting a run. On several nodes, all prepare first, and only then may the script begin."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import Allocation, Run, RunPhase, left_of
from torsion.protocol.node_messages import Launch, SetWalltime, Start
from torsion.rules.checkpoint import mechanisms
from torsion.rules.jobs import lifecycle, mail_events
from torsion.rules.nodes import fast_failures
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster, LiveNode, LiveRun, RunPart
from torsion.scheduler.running_job import RunningJob


def start(
    cluster: Cluster, job: Job, allotments: tuple[Allocation, ...], position: int | None = None
) -> None:
    """`position` picks an array's element. Without it, the first that is ready starts."""
    element = None
    job.attempts += 1
    job.starts += 1
    start_count = job.starts
    if array := job.array:
        position = array.fresh().lowest if position is None else position
        element = array.index(position)
        array.take(position)
        start_count = array.earlier_starts.get(element, 0) + 1
    now = cluster.now.wall
    run = Run(
        job.number,
        job.attempts,
        element,
        allotments,
        boots=tuple([cluster.nodes[allotment.node].boot for allotment in allotments]),
        eligible_at=job.eligible_at or now,
        started_at=now,
        start_count=start_count,
        launched=len(allotments) == 1,
        walltime_s=job.shape.request.walltime_s,
    )
    first = cluster.nodes[allotments[0].node].record
    if output_location.can_spool(first):
        run.in_place = _chosen(first.spool_as_final_name, bool(cluster.server.spool_as_final_name))
        run.spool_dir = first.spool_dir or cluster.server.spool_dir or ""
    if image := cluster.image_of(job.number, element):
        run.origin, run.used_before_s, run.greeted = image, image.usage.walltime_s, True
        run.in_place = run.in_place or output_location.was_all_in_place(image)
    if image or job.shape.checkpointing:
        bound = image.mechanism if image else None
        run.checkpointing = mechanisms.for_run(cluster, job.shape, allotments, bound)
    live = _enter(cluster, run)
    cluster.scheduler.begin(live.claim, job.shape, now)
    cluster.save_run(run)
    cluster.record(HistoryKind.STARTED, run)
    cluster.counts.started += 1
    cluster.counts.waited_s += max(0, now - (job.eligible_at or now))
    if image:
        cluster.record(HistoryKind.RESTARTED, run, image.name)
    lifecycle.refresh(cluster, job)
    for part in live.parts.values():
        order_start(cluster, part)


def adopt(cluster: Cluster, run: Run) -> LiveRun:
    """Takes up a run that an earlier server began."""
    live = _enter(cluster, run)
    idle = run.phase is RunPhase.DISOWNED or run.suspension
    shape = None if idle else cluster.jobs[run.number].shape
    cluster.scheduler.resume(live.claim, shape, list(live.parts), cluster.now.wall)
    return live


def claim_of(run: Run, job: Job | None) -> RunningJob:
    allotments, walltime_s = run.allotments, left_of(run.walltime_s, run.used_before_s)
    if not run.suspension:
        return RunningJob(run.number, run.element, allotments, run.running_since, walltime_s)
    held = tuple([replace(it, slots=(), exclusive=False) for it in allotments])
    claim = RunningJob(run.number, run.element, held, run.running_since, 0)
    claim.kept = job.shape.request.counted if job else ()
    return claim


def _enter(cluster: Cluster, run: Run) -> LiveRun:
    """Enters the run wherever its phase belongs."""
    claim = claim_of(run, None if run.phase is RunPhase.DISOWNED else cluster.jobs[run.number])
    live, run_id = LiveRun(run, claim, phase_since=cluster.now.uptime), cluster.run_id(run)
    for rank, allotment in enumerate(run.allotments):
        if rank not in run.released:
            node = cluster.nodes[allotment.node]
            node.parts[run_id] = live.parts[rank] = RunPart(live, rank, node)
            cluster.changed_nodes[allotment.node] = node
    if run.phase is not RunPhase.DISOWNED:
        cluster.runs_of.setdefault(run.number, {})[run.element] = live
    if run.phase is RunPhase.ACTIVE:
        fast_failures.note_start(cluster, cluster.jobs[run.number], live)
    if run.phase is RunPhase.ACTIVE and run.checkpointing:
        cluster.checkpointable[run_id] = live
    if run.phase is RunPhase.ACTIVE and run.suspension:
        cluster.suspended.setdefault(run.number, {})[run.element] = live
    if run.phase is RunPhase.STOPPING:
        cluster.stopping[run_id] = live
    elif run.phase is RunPhase.ACTIVE and not run.launched:
        cluster.preparing[run_id] = live
        live.unprepared = len(live.parts)
    elif run.phase is RunPhase.UNCONFIRMED:
        cluster.unconfirmed[run_id] = live
    return live


def order_start(cluster: Cluster, part: RunPart) -> None:
    run, node, server = part.live.record, part.node, cluster.server
    job = cluster.jobs[run.number]
    queue, request = cluster.queues[job.shape.queue], job.shape.request
    part.serial = cluster.next_serial(node)
    order = Start(
        part.serial,
        cluster.run_id(run),
        run.boots[part.rank],
        _expiry(cluster, node),
        server=server.name,
        element=run.element,
        queue=queue.name,
        allotments=run.allotments,
        rank=part.rank,
        walltime_s=run.walltime_s,
        kill_delay_s=cluster.kill_delay(job),
        login_shell=queue.login_shell or server.login_shell,
        start_count=run.start_count,
        account=job.shape.account,
        ceilings=request.ceilings,
        enforce_memory=_chosen(queue.enforce_memory, server.enforce_memory),
        pin_cores=_chosen(queue.pin_cores, server.pin_cores),
        checkpointing=run.checkpointing,
        origin=run.origin,
        warning=job.shape.warning,
        spool_dir=run.spool_dir,
        in_place=run.in_place,
        requeue_on_oom=job.may_requeue_on_oom(run.element),
    )
    cluster.tell(node, order)


def amend(cluster: Cluster, live: LiveRun, walltime_s: int) -> None:
    live.record.walltime_s = walltime_s
    left_s = left_of(walltime_s, live.record.used_before_s)
    cluster.scheduler.amend(live.claim, left_s, cluster.now.wall)
    cluster.save_run(live.record)
    for part in live.parts.values():
        order_amendment(cluster, part)


def order_amendment(cluster: Cluster, part: RunPart) -> None:
    run, node = part.live.record, part.node
    cluster.tell(node, SetWalltime(cluster.next_serial(node), cluster.run_id(run), run.walltime_s))


def note_prepared(cluster: Cluster, part: RunPart) -> None:
    """The part's run is active, and the part has not begun."""
    live, run = part.live, part.live.record
    news, part.prepared = not part.prepared, True
    if not run.launched:
        live.unprepared -= news
        if live.unprepared:
            return
        run.launched = True
        del cluster.preparing[cluster.run_id(run)]
        cluster.save_run(run)
    elif part.rank:
        return
    first = live.parts[0].node
    cluster.tell(
        first, Launch(cluster.next_serial(first), cluster.run_id(run), _expiry(cluster, first))
    )


def note_begun(cluster: Cluster, live: LiveRun, session: int, walltime_s: float) -> None:
    run = live.record
    run.session = session
    if live.began_at is None and run.phase is not RunPhase.DISOWNED:
        job = cluster.jobs[run.number]
        if job.rerunnable is False:
            cluster.save_run(run)  # Its session shows that it began, even if its node forgets.
        mail_events.note_begun(cluster, job, run)
        for element in dict.fromkeys((run.element, None)):
            lifecycle.announce(cluster, job, element, run)
    began_by = cluster.now.uptime - walltime_s
    live.began_at = began_by if live.began_at is None else min(began_by, live.began_at)


def _expiry(cluster: Cluster, node: LiveNode) -> float:
    return cluster.now.uptime + node.clock_offset + cluster.server.job_start_timeout


def _chosen(own: bool | None, of_server: bool) -> bool:
    return of_server if own is None else own
