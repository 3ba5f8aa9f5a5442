"""Deleting and purging jobs, as qdel does."""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.job_array import DELETED_WHILE_WAITING, Cancellation
from torsion.model.run import Deletion, RunPhase
from torsion.pbs import errors, exit_status
from torsion.pbs.escaping import one_line
from torsion.protocol.node_messages import Stop
from torsion.protocol.requests import Delete
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import lifecycle, mail_events, selection
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.runs import end_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun


def delete(cluster: Cluster, caller: Caller, request: Delete, stored: StoredRecords) -> JobAction:
    """Returns the action that deletes a job. It ends what is waiting, and stops what is running."""
    deleter = _Deleter(cluster, caller, request)
    if request.everything:
        deleter.check_rights()
        if request.all_users and caller.operator:
            _stop_stray_runs(cluster)
    return JobAction(deleter.act, follow_up=deleter.follow_up)


class _Deleter:
    """Carries out one request to delete jobs."""

    def __init__(self, cluster: Cluster, caller: Caller, request: Delete) -> None:
        self._cluster = cluster
        self._caller = caller
        self._request = request
        self._reason = f"Job deleted at request of {caller.title}"
        if request.message:
            self._reason += f": {one_line(request.message)}"
        self.follow_up = FollowUp()

    def check_rights(self) -> None:
        if self._caller.operator:
            return
        if self._request.purge and not self._cluster.server.owner_purge:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may purge a job")
        if self._request.message:
            detail = "MSG=must have operator or manager privilege to use -m parameter"
            raise errors.refusal(errors.UNAUTHORIZED, detail=detail)

    def act(self, target: SelectedJob) -> str | None:
        self.check_rights()
        cluster, job, purge = self._cluster, target.job, self._request.purge
        if not job.outcome:
            self._record_deletion(target)
            self._delete_waiting(target)
        last_phase = RunPhase.UNCONFIRMED if purge else RunPhase.STOPPING
        runs = selection.runs_in(cluster, target, last_phase)
        self.follow_up.for_runs(runs, self._delete_run, if_changed=self._delete_successor)
        if purge and target.is_whole:
            self.follow_up.afterwards(lambda: _mark_purged(cluster, job))
        elif purge and not job.live:
            return f"only a whole array can be dropped from listings: {cluster.job_id(job)}"
        return None

    def _record_deletion(self, target: SelectedJob) -> None:
        """Adds the deletion to the job's history, unless the target is being deleted already."""
        cluster, caller = self._cluster, self._caller
        runs = selection.runs_in(cluster, target, RunPhase.STOPPING)
        ends_runs = any(not live.record.deletion for live in runs)
        if ends_runs or self._ends_waiting(target):
            selection.record(cluster, target, HistoryKind.DELETED, f"requestor={caller.title}")
            if caller.user != target.job.request_group.user:
                mail_events.note_abort(cluster, target.job, self._reason)

    def _ends_waiting(self, target: SelectedJob) -> bool:
        """Whether the request ends a job, or some element, that is waiting to run."""
        job = target.job
        if self._request.running_only or job.outcome:
            return False
        if job.array:
            return bool(job.array.waiting_among(target.positions))
        return job.number not in self._cluster.runs

    def _delete_waiting(self, target: SelectedJob) -> None:
        if not self._ends_waiting(target):
            return
        cluster, job = self._cluster, target.job
        if job.array:
            lifecycle.end_waiting_elements(
                cluster, job, job.array, target.positions, DELETED_WHILE_WAITING
            )
            lifecycle.refresh(cluster, job)
        else:
            # Only a job that has already run gets an exit status.
            has_run = job.retries or cluster.image_of(job.number, None)
            status = exit_status.DELETED if has_run else None
            lifecycle.end_waiting_job(cluster, job, Cancellation(self._reason, status))

    def _delete_run(self, live: LiveRun) -> None:
        cluster, run = self._cluster, live.record
        if run.phase <= RunPhase.STOPPING and not run.deletion:
            end_run.delete(cluster, live, Deletion(self._reason, self._request.kill_delay))
            lifecycle.refresh(cluster, cluster.jobs[run.number])
        if self._request.purge:
            # The job stops waiting for the run's nodes, but they are still told to kill the run.
            if run.phase is RunPhase.STOPPING:
                end_run.complete_unconfirmed(cluster, live)
            end_run.disown(cluster, live, "it was purged")

    def _delete_successor(self, live: LiveRun) -> None:
        """Deletes an element whose run changed before the request got to it.

        The element may have been requeued since, and may even have started again.
        """
        run = live.record
        if current := self._cluster.live_run(run.number, run.element):
            self._delete_run(current)
        elif job := self._cluster.jobs.get(run.number):
            self._delete_waiting(SelectedJob.of_run(job, run))


def _stop_stray_runs(cluster: Cluster) -> None:
    """Stops the runs that a restored store does not know of, which `qdel everyone` includes."""
    for node in cluster.nodes.values():
        for run_id in node.strays:
            cluster.send_order(
                node, Stop(cluster.next_serial(node), run_id, cluster.server.kill_delay)
            )


def _mark_purged(cluster: Cluster, job: Job) -> None:
    job.purged = True
    cluster.save_job(job)
