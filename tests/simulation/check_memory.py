"""Checks the state in the server's memory after every step and every tick.

Indexes and counts agree with the records, and no slot is given out twice. Every waiting job says
why it waits, and no run is starting or stopping for too long (promise 5).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tests.simulation.faults import MAX_STALL_S
from torsion.model.job import Job, JobState
from torsion.model.run import Preparing, RunPhase, Stopping, Suspended, Unconfirmed
from torsion.rules.explain import pending_reason
from torsion.rules.state import Cluster

if TYPE_CHECKING:
    from tests.simulation.world import World


class MemoryChecks:
    """The checks that `World.step` and `World.tick` call."""

    def __init__(self, world: World):
        self.world = world
        self.truth = world.truth
        self._step_count = 0

    def after_step(self, cluster: Cluster):
        _check_run_indexes(cluster)
        self._check_slots(cluster)
        self._check_queues(cluster)
        # A reason needs a forecast, which is slow, so reasons are checked only at some steps.
        self._step_count += 1
        period = 64 if self.world.random_faults_are_over else 16
        checks_reasons = self._step_count % period == 0
        for job in cluster.jobs.values():
            if job.state in (JobState.RUNNING, JobState.SUSPENDED, JobState.EXITING):
                assert job.number in cluster.runs, "5: a job shows R with no run"
            elif checks_reasons and job.state is not JobState.COMPLETE and not job.array:
                _check_reason_for_waiting(cluster, job)
            if job.array and job.array.limit:
                assert job.array.running <= job.array.limit, "an array's limit was exceeded"

    def after_tick(self, cluster: Cluster):
        now = cluster.now.uptime
        for live in cluster.runs.stopping.values():
            limit_s = 70
            if not live.record.deletion:
                # A job that is to run again waits for its nodes, whose timers may be paused.
                # A silence that begins during a stall is noticed only after the stall.
                limit_s += 7 * self.truth.node_lost_timeout_s + MAX_STALL_S
            assert now - live.phase_since < limit_s, "5: a job is stuck in E"
        for live in cluster.runs.preparing.values():
            assert now - live.phase_since < 1000, "5: a job is stuck in starting"

    def _check_slots(self, cluster: Cluster):
        for name, node in cluster.nodes.items():
            allocations = [
                part.live.record.allocations[part.rank]
                for part in node.parts.values()
                if not part.live.record.suspension
            ]
            slots = [slot for allocation in allocations for slot in allocation.slots]
            has_exclusive_job = any(allocation.exclusive for allocation in allocations)
            assert not has_exclusive_job or len(allocations) == 1, f"an exclusive job shares {name}"
            assert len(slots) == len(set(slots)), f"a slot of {name} is taken twice"
            assert len(slots) <= self.world.nodes[name].cores, f"{name} has too many jobs"
            assert set(slots) == cluster.resources.nodes[name].taken

    def _check_queues(self, cluster: Cluster):
        for name, queue in cluster.queues.items():
            jobs = [job for job in cluster.jobs.values() if job.request_group.queue == name]
            unfinished = sum(job.unfinished for job in jobs)
            assert unfinished == cluster.jobs.unfinished.of(name), f"queue {name} miscounts jobs"
            if queue.max_queuable:
                # In an array whose record was rebuilt, the deleted elements seem to be waiting.
                undamaged = [job for job in jobs if job.number not in self.truth.damaged_jobs]
                queued = sum(job.unfinished for job in undamaged)
                assert queued <= queue.max_queuable, f"queue {name} is too full"
            # An operator who resumes a job overrules this limit, as qrun does.
            if queue.max_running and not self.world.interrupts_jobs:
                runs = [live for job in jobs for live in cluster.runs.of(job.number).values()]
                running = sum(not live.record.suspension for live in runs)
                assert running <= queue.max_running, f"queue {name} runs too many jobs"


def has_leftovers(cluster: Cluster):
    """Returns whether any table still has an entry. All are empty once every job has finished."""
    return bool(
        cluster.jobs
        or cluster.runs
        or cluster.runs.stopping
        or cluster.runs.preparing
        or cluster.dependencies
        or cluster.scheduler.pending_queues()
        or cluster.scheduler.state.runs.all
        or cluster.jobs.start_failures
        or cluster.checkpoints
        or cluster.pending_deletions
        or cluster.deliveries
        or cluster.placeholders
        or cluster.runs.suspended
        or cluster.runs.checkpointable
        or cluster.scheduler.state.runs.preemptible
        or cluster.routing.group_count
        or cluster.jobs.unfinished.of()
        or any(node.parts for node in cluster.nodes.values())
    )


def _check_reason_for_waiting(cluster: Cluster, job: Job):
    reason = pending_reason.why_waiting(cluster, job, job.holds, throttled=False)
    assert reason.removeprefix("Not Running: "), "5: a job waits with no reason"
    wakes_at_next_tick = job.state is JobState.WAITING
    if "about to start" in reason and not wakes_at_next_tick and not cluster.needs_scheduling:
        # Backfill can move another job's reservation. The next tick's pass makes use of that.
        has_several_groups = len(cluster.scheduler.state.waiting.eligible) > 1
        next_start = next(cluster.scheduler.starts(cluster.now.wall), None)
        assert has_several_groups and next_start, "5: a job that could start was passed over"


def _check_run_indexes(cluster: Cluster):
    """Checks that each index of the run table holds just the runs that are in its state."""
    table = cluster.runs
    runs = [live for by_element in table.values() for live in by_element.values()]

    def in_state(state):
        return {live for live in runs if isinstance(live.record.state, state)}

    assert set(table.preparing.values()) == in_state(Preparing)
    assert set(table.stopping.values()) == in_state(Stopping)
    assert set(table.unconfirmed.values()) == in_state(Unconfirmed)
    suspended = {live for by_element in table.suspended.values() for live in by_element.values()}
    assert suspended == in_state(Suspended)
    active = [live for live in runs if live.record.phase is RunPhase.ACTIVE]
    checkpointable = {live for live in active if live.record.checkpoints}
    assert set(table.checkpointable.values()) == checkpointable
