"""Building the server's memory from the store. Records may be missing, or contradict each other."""

from collections.abc import Mapping

from msgspec.structs import replace

from torsion.model.changes import HistoryKind, Snapshot
from torsion.model.damage import Damage
from torsion.model.job import Job, JobState, Outcome
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.run import Run, RunPhase
from torsion.model.scheduler_records import SchedulerConfig
from torsion.model.settings import Node, Queue
from torsion.model.sister_release import SisterRelease
from torsion.pbs import exit_status
from torsion.rules.checkpoint import images
from torsion.rules.events import Now
from torsion.rules.jobs import dependencies, lifecycle, mail_events, set_aside
from torsion.rules.nodes import node_state
from torsion.rules.runs import output_delivery, sister_releases, start_run
from torsion.rules.state import Cluster
from torsion.scheduler.reservations.standing import Zone

# How often the server's rules must have failed on a job, for each of these to be done to it.
FAULTS_TO_SET_ASIDE, FAULTS_TO_END = 2, 3
_FAULT = "the server hit an internal fault on it, which its log shows"
_WITH_RUNS = (JobState.RUNNING, JobState.SUSPENDED, JobState.EXITING)


def recover(snapshot: Snapshot, now: Now, zone: Zone, faults: Mapping[int, int]) -> Cluster:
    """`faults` has, by job, how often the rules have failed on it."""
    cluster = Cluster(snapshot.server, snapshot.configuration, snapshot.ledgers, zone, now)
    cluster.damage = {damage.key: damage for damage in snapshot.damage}
    cluster.queues.update({queue.name: queue for queue in snapshot.queues})
    for reservation in snapshot.reservations:
        cluster.scheduler.settings.add_reservation(reservation)
    cluster.tokens = {token.name: token for token in snapshot.tokens}
    cluster.api_tokens = {token.name: token for token in snapshot.api_tokens}
    for node in snapshot.nodes:
        node_state.define(cluster, node)
    for damage in snapshot.unreadable:
        _replace_object(cluster, damage)
    for progress in snapshot.progress:
        images.enter(cluster, progress)
    for litter in snapshot.litter:
        cluster.litter.setdefault(litter.node, {})[litter.key] = litter
    for delivery in snapshot.deliveries:
        output_delivery.enter(cluster, delivery)
    to_check = _enter_jobs(cluster, snapshot, faults)
    lost_runs = _adopt_runs(cluster, snapshot, faults)
    for number in list(cluster.suspended):
        lifecycle.line_up(cluster, cluster.jobs[number])
    for job in to_check:
        _make_consistent(cluster, job, lost_runs.get(job.number, []), snapshot)
    cluster.scheduler.context(now.wall)  # This is slow, so it is done before any request waits.
    return cluster


def _replace_object(cluster: Cluster, damage: Damage) -> None:
    """What takes its place lets nothing through that its lost settings might have kept out."""
    match damage.kind:
        case "queue":
            _add_closed_queue(cluster, damage.name)
        case "node":
            _add_offline_node(cluster, damage.name)
        case "configuration":
            cluster.server.scheduling = False
            cluster.changes.server = cluster.server
            cluster.changes.configuration = SchedulerConfig()
        case _:
            cluster.changes.dropped.append((damage.kind, damage.name))


def _add_closed_queue(cluster: Cluster, name: str) -> None:
    queue = Queue(name, modified_at=cluster.now.wall, enabled=False, started=False)
    cluster.queues[name] = cluster.changes.queues[name] = queue


def _add_offline_node(cluster: Cluster, name: str) -> None:
    note = "its record in the store was damaged, and its settings are lost"
    node_state.save(cluster, Node(name, offline=True, note=note))


def _enter_jobs(cluster: Cluster, snapshot: Snapshot, faults: Mapping[int, int]) -> list[Job]:
    """Returns those that should have runs, or that may have to be stored again."""
    lost_images = {each.job_number for each in snapshot.unreadable if each.kind == "progress"}
    faulty_shapes: set[RequestGroup] = set()
    to_check = []
    for job in snapshot.jobs:
        fault_count = faults.get(job.number, 0)
        if job.shape.queue not in cluster.queues:
            set_aside.note_damage(cluster, [Damage("queue", job.shape.queue, "it is missing")])
            _add_closed_queue(cluster, job.shape.queue)
        if job.array and job.number in lost_images:
            job.array.saved = _positions_with_images(cluster, job.number, job.array)
        if fault_count >= FAULTS_TO_END:
            _strip(cluster, job)
            set_aside.mark(cluster, job, _FAULT, lasting=True)
        elif job.set_aside:
            cluster.set_aside.add(job.number)
        elif job.number in lost_images:
            cause = "the record of its checkpoints is damaged, so it could only start over"
            set_aside.mark(cluster, job, cause)
        elif fault_count >= FAULTS_TO_SET_ASIDE:
            set_aside.mark(cluster, job, _FAULT)
            if job.state is JobState.QUEUED:
                faulty_shapes.add(job.shape)
        elif faulty_shapes and job.state is JobState.QUEUED and job.shape in faulty_shapes:
            # It is next in the same line, so it would only fail in the same way.
            set_aside.mark(cluster, job, f"{_FAULT}, or on a job just like it")
        lifecycle.enter(cluster, job)
        dependencies.start_awaiting(cluster, job)
        if not job.set_aside:
            lifecycle.line_up(cluster, job)
        if job.set_aside or job.state in _WITH_RUNS or not job.unfinished:
            to_check.append(job)
    return to_check


def _positions_with_images(cluster: Cluster, number: int, array: JobArray) -> Ranges:
    saved = (each.element for each in cluster.progress.get(number, {}).values() if each.images)
    positions = [array.position(element) for element in saved if element is not None]
    return Ranges.of((position, position + 1) for position in positions)


def _strip(cluster: Cluster, job: Job) -> None:
    """Leaves as little as possible for the rules to fail on."""
    shape = job.shape
    job.shape = RequestGroup(shape.user, shape.group, shape.account, shape.queue, ResourceRequest())
    job.awaits, job.expects, job.not_before = (), 0, None
    images.forget(cluster, job, cluster.progress.get(job.number, ()))


def _adopt_runs(
    cluster: Cluster, snapshot: Snapshot, faults: Mapping[int, int]
) -> dict[int, list[Run]]:
    """Returns, by job, the runs that are given up. A node that reports one is told to kill it."""
    sister_releases.recover(
        cluster, snapshot.runs, snapshot.releases + _unreadable_releases(snapshot)
    )
    lost_runs: dict[int, list[Run]] = {}
    for run in snapshot.runs:
        is_orphan = run.phase < RunPhase.DISOWNED and run.number not in cluster.jobs
        if is_orphan or faults.get(run.number, 0) >= FAULTS_TO_END:
            cause = "the record of its job is missing" if is_orphan else _FAULT
            lost = Outcome(cluster.now.wall, exit_status.LOST, f"lost: {cause}")
            outcome = run.outcome if run.phase >= RunPhase.UNCONFIRMED else lost
            run = replace(run, phase=RunPhase.ENDED, outcome=outcome)
        if run.phase is RunPhase.ENDED:
            cluster.save_run(run)
            lost_runs.setdefault(run.number, []).append(run)
            continue
        for rank, allotment in enumerate(run.allotments):
            if allotment.node not in cluster.nodes and rank not in run.released:
                set_aside.note_damage(cluster, [Damage("node", allotment.node, "it is missing")])
                _add_offline_node(cluster, allotment.node)
        start_run.adopt(cluster, run)
    return lost_runs


def _unreadable_releases(snapshot: Snapshot) -> list[SisterRelease]:
    """Their names say which parts they are, whose slots other runs may have by now."""
    names = (each.name.split(".") for each in snapshot.unreadable if each.kind == "release")
    return [SisterRelease(int(number), int(attempt), int(rank)) for number, attempt, rank in names]


def _make_consistent(cluster: Cluster, job: Job, lost_runs: list[Run], snapshot: Snapshot) -> None:
    """Ends as lost whatever the job takes to be running, but for which there is no run."""
    live_runs = [live.record for live in cluster.runs_of.get(job.number, {}).values()]
    running = sum(run.outcome is None for run in live_runs)
    expected = job.array.running if job.array else job.state in _WITH_RUNS
    unconfirmed_kills = len(live_runs) - running
    agrees = (running, unconfirmed_kills) == (expected, job.unconfirmed_kills)
    if agrees and job.live and not job.set_aside:
        return
    job.unconfirmed_kills = unconfirmed_kills
    candidates = [run for run in lost_runs if _is_latest_start(cluster, job, run)]
    # Only for runs that are still unaccounted for, because it reads the array's whole history.
    if job.array and expected - running > len(candidates):
        missing = snapshot.missing_runs(job.number)
        candidates = [run for run in missing if _is_latest_start(cluster, job, run)] + candidates
    for _ in range(expected - running):
        _end_as_lost(cluster, job, candidates.pop() if candidates else None)
    lifecycle.refresh(cluster, job)


def _is_latest_start(cluster: Cluster, job: Job, run: Run) -> bool:
    if job.array is None or run.element is None:
        return run.attempt == job.attempts
    return not job.array.is_waiting(run.element) and not cluster.live_run(job.number, run.element)


def _end_as_lost(cluster: Cluster, job: Job, run: Run | None) -> None:
    comment = run.outcome.comment if run and run.outcome else "lost: its run's record is missing"
    outcome = Outcome(cluster.now.wall, exit_status.LOST, comment)
    element = run.element if run else None
    if job.array and element is None:
        # Which one it was is not known, so only the counts are right. One that still waits or
        # runs must not be taken for it, because that would cost it its checkpoint images.
        begun = job.array.indices(0, job.array.every - job.array.waiting)
        over = (index for index in begun if not cluster.live_run(job.number, index))
        element = next(over, job.array.first)
    if run:
        run.outcome = outcome
        cluster.save_run(run)
        cluster.record(HistoryKind.ENDED, run, comment)
        mail_events.note_abort(cluster, job, comment)
    else:
        cluster.record(HistoryKind.ABORTED, job, comment)
    cluster.counts.lost += 1
    lifecycle.count_outcome(cluster, job, element, outcome)
