"""Collects what really happened in the simulation, so that the checks can judge the server by it.

Users, nodes and faults record facts here as they act. The check_*.py modules compare those facts
with what the server does and records. This module asserts nothing itself.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from tests.simulation.server import INCARNATION
from torsion.model.run import Ending, Image, Run, RunEnd, RunId
from torsion.protocol.requests import Submit
from torsion.rules.state import Cluster

if TYPE_CHECKING:
    from tests.simulation.world import World

START_TIMEOUT_S = 30  # The server's job_start_timeout.


def run_id_of(record: Run) -> RunId:
    return RunId(INCARNATION, record.number, record.attempt)


class GroundTruth:
    """The facts of one world. An element's key is a job's number, and an index or None."""

    def __init__(self, world: World):
        self.world = world
        self.node_lost_timeout_s = 40  # An outage raises it.

        # What users asked for and were told.
        self.submissions: dict[str, Submit] = {}  # By job name.
        # By job name: a list of dependencies. Each is a list of alternatives, and each of those is
        # a condition and a parent's number.
        self.dependencies = {}
        self.printed_ids = {}  # By job name: the number that the server's reply gave.
        self.deletions_asked = set()  # Job numbers.
        self.deletions_answered = set()  # The numbers of the jobs that were deleted whole.
        self.reruns_asked = set()  # Job numbers.

        # What happened on the nodes.
        self.begun_runs = defaultdict(list)  # By element's key, oldest first.
        self.live_parts = set()  # Pairs of a run and a rank.
        self.prepared_ranks = defaultdict(set)  # By run.
        self.script_ended = set()  # The parallel runs that have reported their script's end.
        self.exit_statuses = {}  # By run.
        self.final_images = {}  # By run: the name of the image at which the run stopped.

        # What the faults did.
        self.damaged_jobs = set()  # The numbers of the jobs that have a damaged record.
        self.damaged_journals = set()  # Runs.
        self.shepherd_killed = set()  # Runs.
        self.declared_dead = set()  # The runs on a silent node that an admin declared dead.
        self.given_up = set()  # The runs that the server had reason to give up.

        # What the server sent, heard and committed.
        self.ordered_at = {}  # By run: when the server last ordered it to begin.
        self.heard_at = defaultdict(float)  # By node: when the server last heard from it.
        self.job_names = {}  # By job number, as first committed.
        self.start_records: dict[RunId, Run] = {}
        self.recorded_statuses = {}  # By element's key.
        self.retry_counts = Counter()  # By element's key.
        self.preempted = set()  # Runs.
        self.has_image = set()  # The keys of the elements for which an image was committed.
        # The interrupted runs that may still be alive. Their jobs were held, for the owner to
        # decide.
        self.held_in_doubt = set()

    def submission_of(self, number) -> Submit:
        return self.submissions[self.job_names[number]]

    def dependencies_of(self, number):
        return self.dependencies[self.job_names[number]]

    def note_part_prepared(self, run, rank):
        self.prepared_ranks[run].add(rank)
        if rank:
            self.live_parts.add((run, rank))

    def note_image_written(self, run, image: Image):
        if image.final:
            self.final_images[run] = image.name

    def note_part_ended(self, run, rank, end: RunEnd):
        self.live_parts.discard((run, rank))
        if end.ending is Ending.FINISHED and rank == 0:
            self.exit_statuses[run] = end.exit_status

    def note_part_died(self, run, rank):
        self.live_parts.discard((run, rank))

    def note_shepherd_killed(self, run, rank):
        self.note_part_died(run, rank)
        self.shepherd_killed.add(run)

    def note_journal_damaged(self, run, rank):
        self.note_shepherd_killed(run, rank)
        self.damaged_journals.add(run)

    def note_silent_nodes(self, cluster: Cluster):
        """Notes the runs that the server may give up at its next tick."""
        for name, node in cluster.nodes.items():
            if self.world.time - self.heard_at[name] > self.node_lost_timeout_s:
                self.given_up.update(node.parts)

    def may_be_abandoned(self, run: RunId):
        """Returns whether the run was deleted or given up, or its job has a damaged record."""
        return (
            run.number in self.deletions_asked
            or run in self.given_up
            or run.number in self.damaged_jobs
        )

    def was_cut_off(self, record: Run):
        """Returns whether a reboot, a long silence or a damaged record explains a run's loss."""
        if record.number in self.damaged_jobs:
            return True
        boots = tuple(self.world.nodes[allocation.node].boot for allocation in record.allocations)
        return run_id_of(record) in self.given_up or boots != record.boots

    def is_parallel_and_over(self, run: RunId):
        """Returns whether a parallel run has lost a part, or its script is not running."""
        record = self.start_records[run]
        has_begun = run in self.begun_runs[record.number, record.element]
        has_ended = (
            run in self.exit_statuses or run in self.script_ended or run in self.final_images
        )
        has_lost_part = self.was_cut_off(record) or run in self.shepherd_killed
        return len(record.allocations) > 1 and (not has_begun or has_ended or has_lost_part)
