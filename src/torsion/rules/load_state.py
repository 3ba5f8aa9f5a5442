"""Building the server's memory from the store, whose records may be missing or inconsistent."""

from collections.abc import Mapping

from msgspec.structs import replace

from torsion.model.changes import HistoryKind, Snapshot
from torsion.model.damage import Damage
from torsion.model.job import Job, JobState, Outcome
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.run import Ended, Run, RunPhase
from torsion.model.scheduler_records import SchedulerConfig
from torsion.model.settings import Node, Queue
from torsion.model.sister_release import SisterRelease
from torsion.pbs import exit_status
from torsion.rules.checkpoint import images
from torsion.rules.events import Now
from torsion.rules.jobs import dependencies, lifecycle, mail_events, set_aside
from torsion.rules.nodes import node_state
from torsion.rules.runs import sister_releases, start_run
from torsion.rules.state import Cluster
from torsion.scheduler.reservations.standing import Zone

# How often the rules must have raised an exception on a job for it to be set aside, and for its
# runs to be given up.
FAULTS_TO_SET_ASIDE = 2
FAULTS_TO_END = 3
_FAULT = "the server hit an internal fault on it, which its log shows"
_STATES_WITH_RUNS = (JobState.RUNNING, JobState.SUSPENDED, JobState.EXITING)


def recover(snapshot: Snapshot, now: Now, zone: Zone, faults: Mapping[int, int]) -> Cluster:
    """Builds a cluster from the store's records. Any repairs go into the cluster's first batch.

    `faults` says, by job number, how often the rules have raised an exception on that job.
    """
    cluster = Cluster(snapshot.server, snapshot.configuration, snapshot.ledgers, zone, now)
    _load_settings(cluster, snapshot)
    for progress in snapshot.progress:
        cluster.checkpoints.add(progress)
    for deletion in snapshot.pending_deletions:
        cluster.pending_deletions.add(deletion)
    for delivery in snapshot.deliveries:
        cluster.deliveries.put(delivery)
    jobs_to_check = _load_jobs(cluster, snapshot, faults)
    lost_runs = _load_runs(cluster, snapshot, faults)
    for number in list(cluster.runs.suspended):
        lifecycle.update_pending_queue(cluster, cluster.jobs[number])
    for job in jobs_to_check:
        _make_consistent(cluster, job, lost_runs.get(job.number, []), snapshot)
    cluster.scheduler.context(now.wall)  # This is slow, so it is done before any request waits.
    return cluster


def _load_settings(cluster: Cluster, snapshot: Snapshot) -> None:
    cluster.damage = {damage.key: damage for damage in snapshot.damage}
    cluster.queues.update({queue.name: queue for queue in snapshot.queues})
    for reservation in snapshot.reservations:
        cluster.scheduler.settings.add_reservation(reservation)
    cluster.tokens = {token.name: token for token in snapshot.tokens}
    cluster.api_tokens = {token.name: token for token in snapshot.api_tokens}
    for node in snapshot.nodes:
        node_state.define(cluster, node)
    for damage in snapshot.unreadable:
        _replace_unreadable(cluster, damage)


def _replace_unreadable(cluster: Cluster, damage: Damage) -> None:
    """Replaces lost settings by closed ones, which let nothing through that might be unwanted."""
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


def _load_jobs(cluster: Cluster, snapshot: Snapshot, faults: Mapping[int, int]) -> list[Job]:
    """Adds the jobs. Returns those that should have runs, or that may have to be stored again."""
    unreadable_progress = [damage for damage in snapshot.unreadable if damage.kind == "progress"]
    jobs_with_lost_images = {damage.job_number for damage in unreadable_progress}
    faulty_groups: set[RequestGroup] = set()
    jobs_to_check = []
    for job in snapshot.jobs:
        fault_count = faults.get(job.number, 0)
        if job.request_group.queue not in cluster.queues:
            set_aside.note_damage(
                cluster, [Damage("queue", job.request_group.queue, "it is missing")]
            )
            _add_closed_queue(cluster, job.request_group.queue)
        if job.array and job.number in jobs_with_lost_images:
            job.array.saved = _positions_with_images(cluster, job.number, job.array)
        if fault_count >= FAULTS_TO_END:
            _strip(cluster, job)
            set_aside.mark(cluster, job, _FAULT, lasting=True)
        elif job.set_aside:
            cluster.jobs.set_aside.add(job.number)
        elif job.number in jobs_with_lost_images:
            cause = "the record of its checkpoints is damaged, so it could only start over"
            set_aside.mark(cluster, job, cause)
        elif fault_count >= FAULTS_TO_SET_ASIDE:
            set_aside.mark(cluster, job, _FAULT)
            if job.state is JobState.QUEUED:
                faulty_groups.add(job.request_group)
        elif faulty_groups and job.state is JobState.QUEUED and job.request_group in faulty_groups:
            # This job is next in the same pending queue, so it would only fail in the same way.
            set_aside.mark(cluster, job, f"{_FAULT}, or on a job just like it")
        cluster.jobs.add(job)
        dependencies.start_awaiting(cluster, job)
        if not job.set_aside:
            lifecycle.update_pending_queue(cluster, job)
        if job.set_aside or job.state in _STATES_WITH_RUNS or not job.unfinished:
            jobs_to_check.append(job)
    return jobs_to_check


def _positions_with_images(cluster: Cluster, number: int, array: JobArray) -> Ranges:
    by_element = cluster.checkpoints.of(number)
    return array.positions_of(element for element in by_element if by_element[element].images)


def _strip(cluster: Cluster, job: Job) -> None:
    """Removes a job's request, dependencies and images, on which the rules may be failing."""
    group = job.request_group
    job.request_group = RequestGroup(
        group.user, group.group, group.account, group.queue, ResourceRequest()
    )
    job.awaits = ()
    job.expects = 0
    job.not_before = None
    job.retries = None
    if job.array:
        job.array.follows = ()
        job.array.raised = Ranges()
    images.forget(cluster, job, cluster.checkpoints.of(job.number))


def _load_runs(
    cluster: Cluster, snapshot: Snapshot, faults: Mapping[int, int]
) -> dict[int, list[Run]]:
    """Adopts the runs, and returns those that are given up instead, by job number.

    A node that reports a run that was given up is told to kill it.
    """
    releases = snapshot.releases + _unreadable_releases(snapshot)
    sister_releases.recover(cluster, snapshot.runs, releases)
    lost_runs: dict[int, list[Run]] = {}
    for run in snapshot.runs:
        if run.phase < RunPhase.DISOWNED and run.number not in cluster.jobs:
            run = _given_up(cluster, run, "the record of its job is missing")
        elif faults.get(run.number, 0) >= FAULTS_TO_END:
            run = _given_up(cluster, run, _FAULT)
        # The store also puts an ended run in the place of a record that it cannot read.
        if run.phase is RunPhase.ENDED:
            cluster.save_run(run)
            lost_runs.setdefault(run.number, []).append(run)
        else:
            _add_missing_nodes(cluster, run)
            start_run.adopt(cluster, run)
    return lost_runs


def _given_up(cluster: Cluster, run: Run, cause: str) -> Run:
    """Returns an ended copy of a run. It is lost, unless its job's fate was decided already."""
    outcome = run.outcome
    if run.phase < RunPhase.UNCONFIRMED:
        outcome = Outcome(cluster.now.wall, exit_status.LOST, f"lost: {cause}")
    return replace(run, state=Ended(run.termination_or_blank(), outcome))


def _add_missing_nodes(cluster: Cluster, run: Run) -> None:
    for rank, allocation in enumerate(run.allocations):
        if allocation.node not in cluster.nodes and rank not in run.released.ranks:
            set_aside.note_damage(cluster, [Damage("node", allocation.node, "it is missing")])
            _add_offline_node(cluster, allocation.node)


def _unreadable_releases(snapshot: Snapshot) -> list[SisterRelease]:
    """Rebuilds unreadable releases from their names, as other runs may have those slots by now."""
    releases = []
    for damage in snapshot.unreadable:
        if damage.kind == "release":
            number, attempt, rank = damage.name.split(".")
            releases.append(SisterRelease(int(number), int(attempt), int(rank)))
    return releases


def _make_consistent(cluster: Cluster, job: Job, lost_runs: list[Run], snapshot: Snapshot) -> None:
    """Ends as lost whatever the job's record shows as running, but for which there is no run."""
    live_runs = [live.record for live in cluster.runs.of(job.number).values()]
    running = sum(run.outcome is None for run in live_runs)
    unconfirmed_kills = len(live_runs) - running
    expected = job.array.running if job.array else int(job.state in _STATES_WITH_RUNS)
    is_consistent = running == expected and unconfirmed_kills == job.unconfirmed_kills
    if is_consistent and job.live and not job.set_aside:
        return
    job.unconfirmed_kills = unconfirmed_kills
    candidates = [run for run in lost_runs if _is_latest_start(cluster, job, run)]
    # This reads the array's whole history, so it is done only if runs are still unaccounted for.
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
    """Ends a job, or one of its running elements. `run` is None if even that record is missing."""
    comment = run.outcome.comment if run and run.outcome else "lost: its run's record is missing"
    outcome = Outcome(cluster.now.wall, exit_status.LOST, comment)
    element = run.element if run else None
    if job.array and element is None:
        element = _some_finished_element(cluster, job.number, job.array)
        # Any of them may be the lost one, so nothing may rely on their success.
        finished = job.array.finished(cluster.runs.of(job.number))
        job.array.failed |= finished - job.array.unsuccessful(finished)
    if run:
        run.set_outcome(outcome)
        cluster.save_run(run)
        cluster.record(HistoryKind.ENDED, run, comment)
        mail_events.note_abort(cluster, job, comment)
    else:
        cluster.record(HistoryKind.ABORTED, job, comment)
    cluster.counts.lost += 1
    lifecycle.count_outcome(cluster, job, element, outcome, run)


def _some_finished_element(cluster: Cluster, number: int, array: JobArray) -> int:
    """Picks an element to stand for one that is lost and unknown, so only the counts are right.

    An element that still waits or runs must not be picked, because it would lose its images.
    """
    for element in array.indices(0, array.every - array.waiting):
        if not cluster.live_run(number, element):
            return element
    return array.first
