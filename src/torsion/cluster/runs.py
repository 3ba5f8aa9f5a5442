"""A run's life on the server: ordered, perhaps stopped, then ended or given up."""

from torsion.cluster import jobs
from torsion.cluster.state import Cluster, LiveRun
from torsion.model.job import Job, Outcome
from torsion.model.ranges import Ranges
from torsion.model.records import Happening
from torsion.model.run import Allotment, Ending, Run, RunEnd, RunPhase, Usage
from torsion.model.transitions import set_phase
from torsion.pbs import exit_status
from torsion.wire.link import Start, Stop


def start(cluster: Cluster, job: Job, allotments: tuple[Allotment, ...]) -> None:
    element = None
    job.attempts += 1
    job.starts += 1
    start_count = job.starts
    if array := job.array:
        position = array.ready().bounds[0]
        element = array.index(position)
        array.waiting = array.waiting.without(position)
        array.running += 1
        start_count = array.earlier_starts.get(element, 0) + 1
    now = cluster.now.wall
    boot = cluster.nodes[allotments[0].node].boot
    run = Run(
        job.number,
        job.attempts,
        element,
        allotments,
        boot,
        job.eligible_at or now,
        now,
        start_count,
    )
    live = adopt(cluster, run)
    cluster.save_run(run)
    cluster.record(Happening.STARTED, run)
    jobs.refresh(cluster, job)
    order_start(cluster, live)


def adopt(cluster: Cluster, run: Run) -> LiveRun:
    """Takes the run's slots, and enters it wherever its phase belongs."""
    live = LiveRun(run, phase_since=cluster.now.uptime)
    cluster.capacity.take(run.allotments)
    cluster.node_of(run).runs[cluster.run_id(run)] = live
    if run.phase is not RunPhase.DISOWNED:
        cluster.runs_of.setdefault(run.number, {})[run.element] = live
    if run.phase is RunPhase.STOPPING:
        cluster.stopping[cluster.run_id(run)] = live
    return live


def order_start(cluster: Cluster, live: LiveRun) -> None:
    run = live.record
    job, node, server = cluster.jobs[run.number], cluster.node_of(run), cluster.server
    live.serial = cluster.next_serial(node)
    order = Start(
        live.serial,
        cluster.run_id(run),
        run.boot,
        expires_at=cluster.now.uptime + node.clock_offset + server.job_start_timeout,
        server=server.name,
        element=run.element,
        queue=job.shape.queue,
        allotments=run.allotments,
        walltime_s=job.shape.request.walltime_s,
        kill_delay_s=cluster.kill_delay(job),
        login_shell=cluster.queues[job.shape.queue].login_shell or server.login_shell,
        start_count=run.start_count,
    )
    cluster.tell(node, order)


def note_begun(cluster: Cluster, live: LiveRun, session: int) -> None:
    run = live.record
    run.session = session
    if not live.began and run.phase is not RunPhase.DISOWNED:
        job = cluster.jobs[run.number]
        for element in dict.fromkeys((run.element, None)):
            jobs.announce(cluster, job, element, run)
    live.began = True


def note_usage(run: Run, usage: Usage | None) -> None:
    """Keeps the peaks, which a restarted node has forgotten."""
    if usage:
        run.usage = usage.with_peaks_of(run.usage)


def stop(cluster: Cluster, live: LiveRun, reason: str) -> None:
    run = live.record
    run.stop_reason = reason
    _enter(cluster, live, RunPhase.STOPPING)
    cluster.stopping[cluster.run_id(run)] = live
    order_stop(cluster, live)


def order_stop(cluster: Cluster, live: LiveRun) -> None:
    run = live.record
    node, delay = cluster.node_of(run), cluster.kill_delay(cluster.jobs.get(run.number))
    cluster.tell(node, Stop(cluster.next_serial(node), cluster.run_id(run), delay))


def end(cluster: Cluster, live: LiveRun, report: RunEnd) -> None:
    """The run's node has said that nothing of it is left."""
    run, phase = live.record, live.record.phase
    node = cluster.node_of(run)
    run.session = report.session or run.session
    note_usage(run, report.usage)
    _enter(cluster, live, RunPhase.ENDED)
    del node.runs[cluster.run_id(run)]
    cluster.capacity.release(run.allotments)
    cluster.needs_scheduling = True
    if report.ending is Ending.FINISHED:
        node.rest_s = 0

    if phase is RunPhase.DISOWNED:
        _confirm(cluster, run)
        return
    job = cluster.jobs[run.number]
    if phase is RunPhase.UNCONFIRMED:
        job.unconfirmed_kills -= 1
        _confirm(cluster, run)
    elif report.ending is Ending.FINISHED:
        comment = "; ".join(filter(None, (run.stop_reason, report.note)))
        _conclude(cluster, job, run, report.exit_status, comment, report.at)
    elif phase is RunPhase.STOPPING:
        if report.ending is Ending.NEVER_BEGAN:
            _uncount_start(job, run)
        _conclude(cluster, job, run, exit_status.DELETED, run.stop_reason)
    elif report.ending is Ending.NEVER_BEGAN:
        _uncount_start(job, run)
        _requeue(cluster, job, run, f"did not start on {node.record.name}: {report.note}")
    elif report.ending is Ending.REBOOTED and job.rerunnable is not False:
        _requeue(cluster, job, run, f"{node.record.name} was rebooted")
    else:
        _conclude(cluster, job, run, exit_status.LOST, f"lost on {node.record.name}: {report.note}")
    _let_go(cluster, job, run)


def complete_unconfirmed(cluster: Cluster, live: LiveRun) -> None:
    """Completes a deleted job whose node does not answer. Its slots stay taken."""
    run = live.record
    job = cluster.jobs[run.number]
    _enter(cluster, live, RunPhase.UNCONFIRMED)
    job.unconfirmed_kills += 1
    comment = f"{run.stop_reason}; kill unconfirmed: {run.allotments[0].node} has not answered"
    _conclude(cluster, job, run, exit_status.DELETED, comment)
    jobs.refresh(cluster, job)


def disown(cluster: Cluster, live: LiveRun, why: str, *, requeue: bool = False) -> None:
    """Stops waiting for a silent node's word. The run is killed if the node returns."""
    run, phase = live.record, live.record.phase
    job = cluster.jobs[run.number]
    _enter(cluster, live, RunPhase.DISOWNED)
    if phase is RunPhase.UNCONFIRMED:
        job.unconfirmed_kills -= 1
    elif requeue:
        _requeue(cluster, job, run, why)
    else:
        _conclude(cluster, job, run, exit_status.LOST, f"lost: {why}")
    _let_go(cluster, job, run)


def _enter(cluster: Cluster, live: LiveRun, phase: RunPhase) -> None:
    if live.record.phase is RunPhase.STOPPING:
        del cluster.stopping[cluster.run_id(live.record)]
    set_phase(live.record, phase)
    live.phase_since = cluster.now.uptime
    cluster.save_run(live.record)


def _conclude(
    cluster: Cluster, job: Job, run: Run, status: int, comment: str, ended_at: float = 0.0
) -> None:
    now = cluster.now.wall
    # A node's clock is believed only as far as it is possible.
    run.outcome = Outcome(min(now, max(ended_at or now, run.started_at)), status, comment)
    jobs.count_outcome(cluster, job, run.element, run.outcome)
    cluster.record(Happening.ENDED, run, comment)


def _requeue(cluster: Cluster, job: Job, run: Run, why: str) -> None:
    if job.array and run.element is not None:
        job.array.running -= 1
        job.array.waiting |= Ranges.single(job.array.position(run.element))
        if run.start_count:
            job.array.earlier_starts[run.element] = run.start_count
    cluster.record(Happening.REQUEUED, run, why)


def _uncount_start(job: Job, run: Run) -> None:
    job.starts -= 1
    run.start_count -= 1


def _confirm(cluster: Cluster, run: Run) -> None:
    """The exit status stands. Only the doubt about the clean-up is withdrawn."""
    cluster.record(Happening.NOTED, run, f"{run.allotments[0].node} confirmed that the run is gone")
    if run.outcome and run.stop_reason:
        run.outcome = Outcome(run.outcome.at, run.outcome.exit_status, run.stop_reason)


def _let_go(cluster: Cluster, job: Job, run: Run) -> None:
    """The job no longer waits for word of this run."""
    runs = cluster.runs_of[job.number]
    del runs[run.element]
    if not runs:
        del cluster.runs_of[job.number]
    for element in dict.fromkeys((run.element, None)):
        jobs.announce(cluster, job, element, run)
    jobs.refresh(cluster, job)
