"""Checks the server's replies and stored records against what really happened.

A printed id is durable and unique (promise 1). Every job has one true outcome (2). No run is lost
or requeued needlessly (4). In the end every job has finished (5), and has left nothing behind (6).
A large request does everything that it does not report as refused (9).
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import pytest

from tests.simulation.ground_truth import run_id_of
from torsion.model.changes import HistoryEvent, HistoryKind
from torsion.model.job import Condition, Job, JobState
from torsion.model.run import Run, RunPhase
from torsion.pbs import exit_status
from torsion.protocol.replies import Done, SubmitResults, Submitted
from torsion.protocol.requests import Delete, Submit
from torsion.store.schema import NO_ELEMENT
from torsion.store.sqlite import SqliteStore
from torsion.store.totals import totals_from_records

if TYPE_CHECKING:
    from tests.simulation.world import World

# These limits on queries are higher than any simulation reaches.
_MAX_ROWS = 10_000
_MAX_INDEX = 99


class StoreChecks:
    """The checks that run after every reply, after every commit, and at the end."""

    def __init__(self, world: World):
        self.world = world
        self.truth = world.truth
        self._first_outcomes = {}  # By job number.
        self._last_history_sequence = 0

    @property
    def store(self) -> SqliteStore:
        return self.world.server.store

    # After every reply.

    def after_reply(self, request, reply):
        if isinstance(reply, Submitted):
            self._check_printed_id(request, reply.job_id)
        elif isinstance(reply, SubmitResults):
            for submission, result in zip(request.jobs, reply.jobs, strict=True):
                self.after_reply(submission, result)
        elif isinstance(request, Delete) and isinstance(reply, Done):
            self._check_deleted(request, reply)

    def _check_printed_id(self, request: Submit, job_id):
        printed_ids = self.truth.printed_ids
        number = int(job_id.split(".")[0].removesuffix("[]"))
        assert printed_ids.setdefault(request.name, number) == number, "1: a retry made two jobs"
        assert list(printed_ids.values()).count(number) == 1, "1: an id was given out twice"
        assert self.store.job(number), "1: an id was printed before it was committed"

    def _check_deleted(self, request: Delete, reply: Done):
        """Checks that qdel left nothing out silently, however many slices and crashes it took."""
        refused = {problem.given for problem in reply.problems}
        numbers = [int(job_id) for job_id in request.jobs if job_id.isdigit()]
        for number in numbers:
            if number in self.truth.damaged_jobs or str(number) in refused:
                continue
            job = self.store.job(number)
            runs = [self.store.last_run(number, None)]
            if job.array:
                assert not job.array.waiting, "9: qdel left out elements, and did not say so"
                runs = self.store.element_runs(number, 0, _MAX_INDEX).values()
            is_active = any(run and run.phase is RunPhase.ACTIVE for run in runs)
            is_deleted = job.outcome or (job.state in "RE" and not is_active)
            assert is_deleted, f"9: qdel left out job {number}, and did not say so"
            self.truth.deletions_answered.add(number)

    # After every commit.

    def after_commit(self):
        for sequence, event, record in self.store.history(self._last_history_sequence, _MAX_ROWS):
            self._last_history_sequence = sequence
            if record is None and event.attempt is not None:  # A note comes without its run.
                record = self.store.run(event.number, event.element, event.attempt)
            self._check_history_event(event, record)
        self._check_jobs()

    def _check_history_event(self, event: HistoryEvent, record: Run):
        truth = self.truth
        if event.kind is HistoryKind.STARTED:
            truth.start_records[run_id_of(record)] = record
        elif event.kind is HistoryKind.ENDED:
            self._check_run_outcome(record)
        elif event.kind is HistoryKind.REQUEUED and record.was_retried:
            self._check_retry(record)
        elif event.kind is HistoryKind.REQUEUED:
            self._check_requeue(record)
        elif event.kind is HistoryKind.CHECKPOINTED:
            has_stopped = run_id_of(record) in truth.final_images
            assert has_stopped, "2: a run was recorded as checkpointed, but was not"
        elif event.detail.startswith("Job preempted"):
            assert self.store.job(record.number).request_group.queue != "urgent"
            truth.preempted.add(run_id_of(record))
        elif event.detail.startswith("Image") and record.phase is not RunPhase.DISOWNED:
            truth.has_image.add((record.number, record.element))

    def _check_run_outcome(self, record: Run):
        truth = self.truth
        run = run_id_of(record)
        status = record.outcome.exit_status
        element_key = (record.number, record.element)
        is_first = element_key not in truth.recorded_statuses
        assert is_first, f"2: job {record.number} has two outcomes"
        truth.recorded_statuses[element_key] = status
        if status == exit_status.LOST:
            if record.number in truth.damaged_jobs:
                return
            if run in truth.final_images:
                assert run in truth.given_up or run in truth.damaged_journals, (
                    "2: a job that had stopped at its image was lost"
                )
            has_reason = run in truth.shepherd_killed or truth.was_cut_off(record)
            assert has_reason, "4: a run was lost needlessly"
        elif status == exit_status.DELETED:
            was_deleted = record.number in truth.deletions_asked
            assert was_deleted, "2: a job was recorded as deleted, but was not"
        else:
            assert truth.exit_statuses.get(run) == status, "2: the exit status is not the true one"
            if status and record.phase is RunPhase.ENDED:
                self._check_no_retry_was_due(record)
        if record.phase is RunPhase.ENDED and run not in truth.declared_dead:
            is_gone = all(other != run for other, _ in truth.live_parts)
            assert is_gone, "2: an end was recorded as confirmed while the run is alive"

    def _check_no_retry_was_due(self, record: Run):
        truth = self.truth
        resources = truth.submission_of(record.number).resources
        is_excused = truth.may_be_abandoned(run_id_of(record)) or "max_failures" in resources
        used = truth.retry_counts[record.number, record.element]
        assert is_excused or used == int(resources.get("retries", 0)), "2: a retry was left out"

    def _check_retry(self, record: Run):
        truth = self.truth
        run = run_id_of(record)
        element_key = (record.number, record.element)
        truth.retry_counts[element_key] += 1
        truth.has_image.discard(element_key)  # A retry starts from the beginning.
        allowed = int(truth.submission_of(record.number).resources.get("retries", 0))
        assert truth.retry_counts[element_key] <= allowed, "3: a job was retried too often"
        assert record.number not in truth.deletions_answered, "3: a job was retried after qdel"
        is_gone = all(other != run for other, _ in truth.live_parts)
        assert is_gone or run in truth.declared_dead, "3: a job was retried while its run is alive"
        status = record.result.exit_status
        if status == exit_status.LOST:
            has_reason = run in truth.shepherd_killed or truth.was_cut_off(record)
            assert has_reason, "4: a run was lost needlessly"
        else:
            assert truth.exit_statuses.get(run) == status != 0, "3: a success was retried"

    def _check_requeue(self, record: Run):
        truth = self.truth
        run = run_id_of(record)
        element_key = (record.number, record.element)
        was_interrupted = record.preempted or record.rerun_reason or record.suspension
        if was_interrupted and record.phase is RunPhase.DISOWNED:
            truth.held_in_doubt.add(run)
        if run in truth.begun_runs[element_key]:
            has_reason = (
                record.number in truth.reruns_asked
                or run in truth.preempted
                or (run in truth.shepherd_killed and element_key in truth.has_image)
                or truth.was_cut_off(record)
            )
            assert has_reason, "4: a run that had begun was requeued needlessly"

    def _check_jobs(self):
        """Checks that every stored job keeps its id and its outcome."""
        truth = self.truth
        names = []
        for job, name, _ in self.store.listed_jobs(0, 0, _MAX_ROWS):
            first_name = truth.job_names.setdefault(job.number, name)
            if job.number not in truth.damaged_jobs:
                assert name == first_name, "1: an id was given out twice"
            names.append(first_name)
            printed = truth.printed_ids.get(first_name, job.number)
            assert printed == job.number, "1: a job does not have the id that was printed"
            # A substitute calls a run lost whose record is damaged, until the server rewrites it.
            is_guess = job.set_aside and job.outcome and job.outcome.exit_status == exit_status.LOST
            if (job.outcome and not is_guess) or job.number in self._first_outcomes:
                first_outcome = self._first_outcomes.setdefault(job.number, job.outcome)
                if job.number in truth.damaged_jobs:
                    _check_rebuilt_outcome(job, first_outcome.exit_status)
                else:
                    assert job.outcome == first_outcome, "2: a job's outcome changed"
                assert job.state is JobState.COMPLETE
        assert len(names) == len(set(names)), "1: one submission made two jobs"
        assert truth.printed_ids.keys() <= set(names), "1: a printed id was lost"

    # At the end.

    def at_end(self):
        self._check_no_files_are_left()
        for job, _, _ in self.store.listed_jobs(0, 0, _MAX_ROWS):
            self._check_finished_job(job)

    def _check_no_files_are_left(self):
        truth = self.truth
        # The server ignores what a node that was declared dead says about its old runs.
        excused_jobs = {run.number for run in truth.declared_dead} | truth.damaged_jobs
        for file in self.world.disks.files:
            number = int(re.match(r"\d+", file.job_id)[0])
            assert number in excused_jobs, "6: an image was left over"
        for node in self.world.nodes.values():
            for run in node.spool:
                is_excused = run.number in truth.damaged_jobs or run in truth.declared_dead
                assert is_excused, "6: output was left in a spool"

    def _check_finished_job(self, job: Job):
        truth = self.truth
        assert not job.live, f"5: job {job.number} never finished"
        elements = list(job.array.indices()) if job.array else [None]
        if job.number in truth.damaged_jobs:
            if job.outcome.exit_status == 0:
                for element in elements:
                    self._check_really_succeeded(job.number, element)
            return
        if job.array:
            runs = self.store.element_runs(job.number, 0, _MAX_INDEX).values()
            undelivered = sum(bool(run.outcome and run.output.trouble) for run in runs)
            assert job.array.output_troubles == undelivered, "6: an array miscounts its output"
        self._check_totals(job, len(elements))
        statuses = [truth.recorded_statuses.get((job.number, element)) for element in elements]
        for element, status in zip(elements, statuses, strict=True):
            if status is None:
                assert self._had_reason_not_to_run(job, element), "2: a job vanished"
        assert (job.outcome.exit_status == 0) == all(status == 0 for status in statuses)

    def _check_totals(self, job: Job, element_count):
        stored = self.store.totals_by_period(job.number)
        runs = self.store.element_runs(job.number, NO_ELEMENT, _MAX_INDEX).values()
        wanted = totals_from_records(job, runs)
        assert stored == {period: pytest.approx(totals) for period, totals in wanted.items()}, (
            "2: the totals differ from the records"
        )
        counts = (totals.succeeded + totals.failed + totals.deleted for totals in stored.values())
        assert sum(counts) == element_count, "2: the totals miscount a job"

    def _had_reason_not_to_run(self, job: Job, element):
        truth = self.truth

        def has_failed_namesake(condition, parent):
            has_succeeded = truth.recorded_statuses.get((parent, element)) == 0
            is_failed = not has_succeeded or parent in truth.damaged_jobs
            return condition is Condition.NAMESAKE_SUCCEEDED and is_failed

        has_limit = "max_failures" in truth.submission_of(job.number).resources
        return (
            job.number in truth.deletions_asked
            or job.awaits
            or "rejected by all possible destinations" in job.outcome.comment
            or (has_limit and job.array.failed)
            or any(
                all(has_failed_namesake(*each) for each in alternatives)
                for alternatives in truth.dependencies_of(job.number)
            )
        )

    def _check_really_succeeded(self, number, element):
        runs = self.truth.begun_runs[number, element]
        succeeded = runs and self.truth.exit_statuses.get(runs[-1]) == 0
        assert succeeded, f"2: job {number} is recorded as a success, but was not one"


def _check_rebuilt_outcome(job: Job, first_status):
    """Checks the substitute for a damaged record, which may say less, but nothing false."""
    assert job.outcome, f"2: job {job.number} had ended, and is back"
    status = job.outcome.exit_status
    # An array's record is all that says which elements were deleted before they ran. So one
    # failing status may turn into another.
    is_failed_array = job.array and status and first_status
    is_honest = status in (first_status, exit_status.LOST) or is_failed_array
    assert is_honest, f"2: job {job.number} had {first_status}, and now has {status}"
