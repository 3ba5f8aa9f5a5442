"""Compares the answers that users got, and what jobs wrote, with what the server recorded.

Each violation begins with the number of the promise that it breaks.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

from tests.chaos.faults import DATABASE_FAULTS, RUN_KILLING, SILENCING
from tests.chaos.site import OWNERS, SERVERS, SPOOLING_NODE, START_TIMEOUT_S, now
from tests.chaos.workload import COUNT_TO
from tests.support.shell import wait_until
from torsion.pbs.exit_status import DELETED, LOST, OVER_WALLTIME

# A shepherd adds this to the spooled output if a fault struck after the script had ended.
_INTERRUPTED_DELIVERY = "=>> PBS: its files may be incomplete"
_TICK_S = 0.02  # The jobs' clock counts hundredths of a second.
# A script can still begin in the moment after its shepherd's death.
_AFTERMATH_S = 2
_LATE_S = 15  # A busy machine cannot explain a longer delay.
_MIN_SILENCE_S = 4  # This is node_lost_timeout, less the time between a node's reports.


class Checker:
    def __init__(self, site, log, observer, faults):
        self._site = site
        self._log = log
        self._observer = observer
        self._faults = faults
        self.jobs = {job.id: job for job in observer.client.history()}
        self._by_id = {submission.job_id: submission for submission in log.submissions.values()}
        # The ids of the jobs that lost a run, by the faults of shepherds that explain the loss.
        self._harmed_jobs = defaultdict(set)
        leader = site.leader()
        # A server that has just taken over may still be catching up.
        ended = {job_id for job_id, ends in observer.ends.items() if ends}
        with suppress(AssertionError):
            wait_until(lambda: observer.violations or _end_records(leader).keys() >= ended)
        self._accounted = _end_records(leader)

    def violations(self):
        yield from self._observer.violations
        for breach in self._log.permission_breaches:
            yield f"7: {breach}"
        accepted = [
            submission for submission in self._log.submissions.values() if submission.job_id
        ]
        number_counts = Counter(
            submission.job_id.partition(".")[0].removesuffix("[]") for submission in accepted
        )
        for number, times in number_counts.items():
            if times > 1:
                yield f"1: {number} was given out twice"
        known = {job_id for submission in accepted for job_id in submission.ids()}
        for job_id in (self.jobs.keys() | self._observer.runs.keys()) - known:
            yield f"1: no user was given the id {job_id}: {self.jobs.get(job_id)}"
        for submission in accepted:
            for job_id in submission.ids():
                for violation in self._check_job(submission, job_id):
                    runs, job = self._observer.runs[job_id], self.jobs.get(job_id)
                    yield f"{violation}\n    {submission}\n    {job}\n    {runs}"
        for server in self._site.servers:
            for job_id, records in _end_records(server).items():
                if len(records) > 1:
                    yield f"2: {job_id} has {len(records)} E records on {server.name}"
        for faults, job_ids in self._harmed_jobs.items():
            if len(job_ids) > len(faults):
                yield f"4: a shepherd has one job, but {job_ids} were harmed by {faults}"

    def leftovers(self):
        for host in self._site.daemon_hosts:
            for pattern in ("checkpoint/*/*", "mom_priv/journal/*-*"):
                for path in host.home.glob(pattern):
                    yield f"6: {path} is left"
            for process in host.processes():
                if b"PBS_JOBID=" in _variables(process):
                    yield f"6: {process} is left on {host.name}"

    def _check_job(self, submission, job_id):
        job, runs = self.jobs.get(job_id), self._observer.runs[job_id]
        if job is None or not _is_job_of(submission, job):
            yield f"1: {job_id} is lost, or is another's"
            return
        yield from self._check_outcome(submission, job, runs)
        yield from self._check_runs(submission, job, runs)
        yield from self._check_output(submission, job, runs)
        if any(not run.is_owner or run.host not in run.nodes for run in runs):
            yield f"7: {job_id} ran as another user, or on another host"

    def _check_outcome(self, submission, job, runs):
        status, ends = job.exit_status, self._observer.ends[job.id]
        records = self._accounted[job.id]
        if len(ends) > 1 or len(records) != len(ends):
            yield f"2: {job.id} has {len(ends)} ends, and {len(records)} E records"
        elif ends and (
            ends[0].exit_status != status or f"Exit_status={status} " not in f"{records[0]} "
        ):
            yield f"2: the outcome of {job.id} has changed, from {ends[0].exit_status}"
        elif status in (None, DELETED):
            if submission.deleted_at is None and self._is_met(submission.dependency):
                yield f"2: nobody deleted {job.id}"
            elif runs and "ended" in runs[-1].notes and submission.deleted_at:
                ended_at, deleted_at = runs[-1].ended_at, submission.deleted_at
                if deleted_at - ended_at > _LATE_S and not self._faults_in(ended_at, deleted_at):
                    yield f"2: {job.id} had ended long before it was deleted"
        elif status == LOST:
            began_at = runs[-1].began_at if runs else submission.asked_at
            silence_suffices = submission.kind == "overrun"
            if not self._fault_explains_loss(
                job, job.nodes, began_at, ends[0].seen_at, silence_suffices=silence_suffices
            ):
                yield f"4: {job.id} was lost for no good cause"
        elif status == OVER_WALLTIME:
            if submission.kind != "overrun" or job.walltime_s > _LATE_S:
                yield f"2: {job.id} was killed at the wrong walltime"
        elif not any(
            run.notes.get("ended") == str(status) for run in self._deciding_runs(submission, runs)
        ):
            yield f"2: {job.id} did not exit with {status}"

    def _check_runs(self, submission, job, runs):
        if len(runs) > len(self._observer.starts[job.id]):
            yield f"3: {job.id} began more often than it was started"
        if submission.rerunnable == "n" and sum(not run.is_restart for run in runs) > 1:
            yield f"3: {job.id} has -r n, and ran twice"
        for run, following in pairwise([*runs, None]):
            overlaps = following and (
                following.overlaps_earlier or (run.ended_at or 0) > following.began_at
            )
            if overlaps and submission.rerunnable != "y":
                yield f"3: two runs of {job.id} overlap"
            if self._began_on_expired_order(submission, job, run):
                yield f"3: {job.id} began on an order that had expired"
            if not self._ended_acceptably(submission, job, run, following):
                yield f"4: a run of {job.id} was harmed"
        if not runs:
            return
        began_at = runs[0].began_at + _TICK_S
        if submission.held and began_at < (submission.released_at or now()):
            yield f"3: {job.id} began while it was held"
        if submission.dependency and not self._is_met(submission.dependency, began_at):
            yield f"3: {job.id} began before its dependency was met"

    def _check_output(self, submission, job, runs):
        deciding_runs = [
            run for run in self._deciding_runs(submission, runs) if "ended" in run.notes
        ]
        if job.exit_status not in range(256) or not deciding_runs:
            return
        if admits_bad_output(job.reason) or any("unwritten" in run.notes for run in runs):
            if not self._fault_explains_bad_output(job, runs):
                yield f"6: the output of {job.id} is not whole, and no fault explains that"
            return
        delivered_later = admits_bad_output(self._observer.comment_at_end.get(job.id, ""))
        if delivered_later:
            self._observer.read_output(job.id)
        owner, text = self._observer.output_at_end.get(job.id, (None, ""))
        lines = text.splitlines()
        if delivered_later and lines and lines[-1].startswith(_INTERRUPTED_DELIVERY):
            del lines[-1]
        expected_last_lines = [f"{job.id} {run.pid}" for run in deciding_runs]
        if owner is None or not lines or lines[-1] not in expected_last_lines:
            yield f"6: the output of {job.id} was not in place at its end: {text[-200:]!r}"
        elif owner != OWNERS[submission.user]:
            yield f"7: the output of {job.id} is not its owner's"
        elif submission.kind in ("saving", "criu"):
            counted = [int(line) for line in lines if line.isdigit()]
            if counted != list(range(1, COUNT_TO + 1)):
                yield f"6: the output of {job.id} has a gap or a repeat: {counted}"

    def _fault_explains_bad_output(self, job, runs):
        # A fault can strike while a run is prepared, and a host takes time to reconnect.
        since, until = runs[0].began_at - _LATE_S, self._end_time(job)
        nodes = {node for run in runs for node in run.nodes}
        if self._faults_in(since, until, (*RUN_KILLING, "fill_disk"), nodes):
            return True
        # Spooled output also depends on the server and on the host that receives it.
        return SPOOLING_NODE in nodes and bool(
            self._faults_in(since, until, SILENCING + DATABASE_FAULTS)
        )

    def _end_time(self, job):
        """Returns when the job's end was seen, or the present time if it was not."""
        ends = self._observer.ends[job.id]
        return ends[0].seen_at if ends else now()

    def _deciding_runs(self, submission, runs):
        """Returns the runs that may have given the job its outcome.

        A run that was given up may begin after the run that replaced it.
        """
        return runs if submission.rerunnable == "y" else runs[-1:]

    def _ended_acceptably(self, submission, job, run, following):
        """Returns whether the run ended as it should, or a fault explains why it did not."""
        if "stateless" in run.notes:
            return False
        is_last = following is None
        if run.ended_at and "taskless" not in run.notes and (is_last or following.is_restart):
            return True
        if is_last and (submission.deleted_at or submission.kind == "overrun"):
            return True
        until = self._end_time(job) if is_last else following.began_at
        silence_suffices = submission.rerunnable == "y"
        return self._fault_explains_loss(
            job, run.nodes, run.began_at, until, silence_suffices=silence_suffices
        )

    def _fault_explains_loss(self, job, nodes, since, until, *, silence_suffices):
        """Returns whether a fault can have cost the job a run.

        With `silence_suffices`, a long silence of a node or a server is cause enough.
        """
        # A run may begin late, on a node that has been silent since before.
        latest = max(since, until)
        silences = self._faults_in(since - _LATE_S, latest, SILENCING, [*nodes, *SERVERS])
        if silence_suffices and any(fault.began_at < latest - _MIN_SILENCE_S for fault in silences):
            return True
        causes = self._faults_in(since, until, RUN_KILLING, nodes)
        if causes and all(fault.kind != "lose_power" for fault in causes):
            self._harmed_jobs[tuple(causes)].add(job.id)
        return bool(causes)

    def _began_on_expired_order(self, submission, job, run):
        """Returns whether the run began on an order that had expired while its node slept."""
        for fault in self._faults:
            if (fault.kind, fault.host) == ("oversleep", run.host):
                during = (
                    fault.began_at < submission.asked_at < fault.ended_at <= run.began_at + _TICK_S
                )
                last_order_at = max(self._observer.starts[job.id], default=0)
                if during and last_order_at < fault.ended_at - START_TIMEOUT_S - 1:
                    # A server whose clock went back may take the run for new, and order it again.
                    return not self._faults_in(
                        fault.began_at, run.began_at, ["step_clock"], SERVERS
                    )
        return False

    def _is_met(self, dependency, at=None):
        """Returns whether the dependency is met in the end, and already was at the time `at`."""
        if dependency is None:
            return True
        parent = self._by_id[dependency.parent_id]
        if at and parent.deleted_at is None and self._was_unfinished(parent, at):
            return False
        succeeded = all(
            element_id in self.jobs and self.jobs[element_id].succeeded
            for element_id in parent.ids()
        )
        if dependency.condition == "afterany":
            return True
        return succeeded if dependency.condition == "afterok" else not succeeded

    def _was_unfinished(self, submission, at):
        """Returns whether the ledger shows that the job or an element had yet to end at a time."""
        for job_id in submission.ids():
            job, runs = self.jobs.get(job_id), self._observer.runs[job_id]
            first_end = min((run.ended_at for run in runs if run.ended_at), default=0)
            if job and job.exit_status in range(256) and first_end > at:
                return True
            if submission.rerunnable != "y" and any(run.began_at > at for run in runs):
                return True
        return False

    def _faults_in(self, since, until, kinds=None, hosts=None):
        """Returns the faults that overlap a period. By default, any kind and any host match."""
        return [
            fault
            for fault in self._faults
            if (not kinds or fault.kind in kinds)
            and (not hosts or fault.host in hosts)
            and since - _AFTERMATH_S < fault.ended_at
            and fault.began_at < until
        ]


def _is_job_of(submission, job):
    # An element's name is the array's name, a hyphen and the index.
    return job.name.partition("-")[0] == submission.name and job.user == submission.user


def admits_bad_output(comment):
    return "output" in comment or "may be incomplete" in comment


def _end_records(server):
    """Returns the fields of the E records in the server's accounting files, by job id."""
    records = defaultdict(list)
    for path in server.home.glob("server_priv/accounting/[0-9]*"):
        # The last line may be half written.
        for line in path.read_text().split("\n")[:-1]:
            _, letter, job_id, fields = line.split(";", 3)
            if letter == "E":
                records[job_id].append(fields)
    return records


def _variables(process):
    try:
        with open(f"/proc/{process.pid}/environ", "rb") as file:
            return file.read()
    except OSError:
        return b""
