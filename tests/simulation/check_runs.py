"""Checks the promises that apply at the moment when a node begins, restores, stops or kills a run.

A run starts at most once, and only after its commit (promise 3). A job's progress and outcome are
not thrown away (2). No healthy run is killed unless somebody asked for that (4).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tests.simulation.ground_truth import START_TIMEOUT_S
from torsion.model.job import Condition, Job
from torsion.model.run import Ending, RunEnd, RunId
from torsion.pbs import exit_status
from torsion.protocol.node_messages import Start

if TYPE_CHECKING:
    from tests.simulation.world import World


class RunChecks:
    """The checks that the simulated shepherds call."""

    def __init__(self, world: World):
        self.world = world
        self.truth = world.truth

    def on_begin(self, order: Start, node_boot):
        """Checks that a script may begin, and records that it has."""
        truth = self.truth
        store = self.world.server.store
        run = order.run
        element_key = (run.number, order.element)
        job = store.job(run.number)
        is_committed = job and (job.attempts >= run.attempt or run.number in truth.damaged_jobs)
        assert is_committed, "3: a run began before it was committed"
        assert run not in truth.begun_runs[element_key], "3: a run began twice"
        self._check_order_is_current(order, node_boot)
        self._check_against_earlier_runs(order, job)
        if len(order.allocations) > 1:
            all_prepared = len(truth.prepared_ranks[run]) == len(order.allocations)
            assert all_prepared, "3: a run began before all its nodes were prepared"
            assert truth.may_be_abandoned(run) or store.last_run(*element_key).launched
        assert element_key not in truth.recorded_statuses or truth.may_be_abandoned(run), (
            "2: a job began after its outcome"
        )
        for alternatives in truth.dependencies_of(run.number):
            is_met = any(self._is_met(*each, order.element) for each in alternatives)
            assert is_met, f"2: job {run.number} began before {alternatives} was met"
        truth.begun_runs[element_key].append(run)
        truth.live_parts.add((run, 0))

    def on_restore(self, order: Start, failure: RunEnd | None):
        truth = self.truth
        was_removed = failure and failure.ending is Ending.UNRESTORED
        is_excused = truth.may_be_abandoned(order.run) or order.run.number in truth.reruns_asked
        assert not was_removed or is_excused, "2: an image was removed that its job still needed"

    def on_stop(self, run: RunId):
        truth = self.truth
        has_reason = (
            truth.may_be_abandoned(run)
            or run.number in truth.reruns_asked
            or run in truth.preempted
            or run in truth.damaged_journals  # The run is dead, whatever its node believes.
            or truth.is_parallel_and_over(run)
        )
        assert has_reason, f"4: run {run.number}.{run.attempt} was killed, and nobody asked for it"

    def on_kill(self, run: RunId, rank, end: RunEnd):
        """Checks that pbs_mom has a reason to kill a living shepherd, and records the end."""
        truth = self.truth
        has_reason = (
            end.exit_status == exit_status.OVER_WALLTIME
            or end.ending is Ending.NEVER_BEGAN
            or run in truth.final_images
            or run.number in truth.reruns_asked
            or run in truth.preempted
            or truth.may_be_abandoned(run)
            or truth.is_parallel_and_over(run)
        )
        assert has_reason, "4: the node killed a healthy run"
        truth.note_part_ended(run, rank, end)

    def _check_order_is_current(self, order: Start, node_boot):
        # What follows the slash is the journal directory's identity, which may have changed.
        is_same_boot = node_boot.partition("/")[0] == order.boot.partition("/")[0]
        assert is_same_boot, "3: a run began in the wrong boot"
        waited_s = self.world.time - self.truth.ordered_at[order.run]
        assert waited_s < START_TIMEOUT_S + 1, "3: a run began on an order that had expired"

    def _check_against_earlier_runs(self, order: Start, job: Job):
        truth = self.truth
        run = order.run
        element_key = (run.number, order.element)
        earlier = truth.begun_runs[element_key]
        if earlier and truth.submission_of(run.number).rerunnable is False:
            continues = order.origin and truth.final_images.get(earlier[-1]) == order.origin.name
            assert continues, "3: a job with -r n ran twice"
        if not order.origin and element_key in truth.has_image:
            assert run.number in truth.reruns_asked or truth.may_be_abandoned(run), (
                "2: a job that has an image began afresh"
            )
        overlapping = {other for other, _ in truth.live_parts if other in earlier}
        overlapping -= truth.declared_dead | truth.held_in_doubt
        # What is left of a run that stopped at its image is only waiting to be cleaned up.
        overlapping -= truth.final_images.keys()
        may_overlap = job.rerunnable or run in truth.declared_dead
        assert may_overlap or not overlapping, f"3: two runs of job {run.number} overlap"

    def _is_met(self, condition, parent_number, element):
        if condition is Condition.NAMESAKE_SUCCEEDED:
            return self.truth.recorded_statuses.get((parent_number, element)) == 0
        parent = self.world.server.store.job(parent_number)
        if condition is Condition.STARTED:
            return parent.starts > 0
        if not parent.outcome or condition is Condition.ENDED:
            return bool(parent.outcome)
        return (parent.outcome.exit_status == 0) == (condition is Condition.SUCCEEDED)
