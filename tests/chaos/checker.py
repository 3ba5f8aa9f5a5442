"""Compares what users were told, and what jobs wrote, with what the server recorded.

Each violation begins with the number of the promise that it breaks.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

from tests.chaos.faults import DEADLY, OF_THE_DATABASE, SILENCING
from tests.chaos.site import OWNERS, SERVERS, SPOOLING_NODE, START_TIMEOUT_S, now
from tests.chaos.workload import COUNT_TO
from tests.support.shell import wait_until
from torsion.pbs.exit_status import DELETED, LOST, OVER_WALLTIME

# A shepherd adds this to the spooled output if a fault struck after the script had ended.
_INTERRUPTED_DELIVERY = "=>> PBS: its files may be incomplete"
_TICK_S = 0.02  # Jobs' clock counts hundredths.
# A script can still begin in the moment after its shepherd's death.
_AFTERMATH_S = 2
_LATE_S = 15  # More than a busy machine explains.
_LEAST_SILENCE_S = 4  # node_lost_timeout, less the time between a node's reports.


class Checker:
    def __init__(self, network, told, witness, faults):
        self._network, self._told, self._witness, self._faults = network, told, witness, faults
        self.jobs = {job.id: job for job in witness.client.history()}
        self._by_id = {submission.job_id: submission for submission in told.submissions.values()}
        self._victims = defaultdict(set)  # By the faults, of shepherds alone, that excuse them.
        leader = network.leader()
        # A server that has just taken over may still be catching up.
        ended = {job_id for job_id, ends in witness.ends.items() if ends}
        with suppress(AssertionError):
            wait_until(lambda: witness.violations or _end_records(leader).keys() >= ended)
        self._accounted = _end_records(leader)

    def violations(self):
        yield from self._witness.violations
        yield from (f"7: {trespass}" for trespass in self._told.trespasses)
        accepted = [
            submission for submission in self._told.submissions.values() if submission.job_id
        ]
        given = Counter(
            submission.job_id.partition(".")[0].removesuffix("[]") for submission in accepted
        )
        yield from (
            f"1: {number} was given out twice" for number, times in given.items() if times > 1
        )
        known = {job_id for submission in accepted for job_id in submission.ids()}
        for job_id in (self.jobs.keys() | self._witness.runs.keys()) - known:
            yield f"1: nobody was told of {job_id}: {self.jobs.get(job_id)}"
        for submission in accepted:
            for job_id in submission.ids():
                for complaint in self._of_job(submission, job_id):
                    runs, job = self._witness.runs[job_id], self.jobs.get(job_id)
                    yield f"{complaint}\n    {submission}\n    {job}\n    {runs}"
        for server in self._network.servers:
            for job_id, records in _end_records(server).items():
                if len(records) > 1:
                    yield f"2: {job_id} has {len(records)} E records on {server.name}"
        for faults, victims in self._victims.items():
            if len(victims) > len(faults):
                yield f"4: a shepherd has one job, but {victims} were harmed by {faults}"

    def leftovers(self):
        for host in self._network.daemon_hosts:
            names = ("checkpoint/*/*", "mom_priv/journal/*-*")
            yield from (f"6: {path} is left" for name in names for path in host.home.glob(name))
            for process in host.processes():
                if b"PBS_JOBID=" in _variables(process):
                    yield f"6: {process} is left on {host.name}"

    def _of_job(self, submission, job_id):
        job, runs = self.jobs.get(job_id), self._witness.runs[job_id]
        if job is None or (job.name.partition("-")[0], job.user) != (
            submission.name,
            submission.user,
        ):
            yield f"1: {job_id} is lost, or is another's"
            return
        yield from self._of_outcome(submission, job, runs)
        yield from self._of_runs(submission, job, runs)
        yield from self._of_output(submission, job, runs)
        if any(not run.is_owner or run.host not in run.nodes for run in runs):
            yield f"7: {job_id} ran as another user, or on another host"

    def _of_outcome(self, submission, job, runs):
        status, ends = job.exit_status, self._witness.ends[job.id]
        if len(ends) > 1 or len(self._accounted[job.id]) != len(ends):
            yield f"2: {job.id} has {len(ends)} ends, and {len(self._accounted[job.id])} E records"
        elif ends and (
            ends[0][1] != status or f"Exit_status={status} " not in f"{self._accounted[job.id][0]} "
        ):
            yield f"2: the outcome of {job.id} has changed, from {ends[0][1]}"
        elif status in (None, DELETED):
            if submission.deleted_at is None and self._is_met(submission.awaits):
                yield f"2: nobody deleted {job.id}"
            elif runs and "ended" in runs[-1].notes and submission.deleted_at:
                span = (runs[-1].ended_at, submission.deleted_at)
                if span[1] - span[0] > _LATE_S and not self._hits(None, None, *span):
                    yield f"2: {job.id} had ended long before it was deleted"
        elif status == LOST:
            began_at = runs[-1].began_at if runs else submission.asked_at
            given_up = submission.kind == "overrun"
            if not self._had_cause(job, job.nodes, began_at, ends[0][0], given_up=given_up):
                yield f"4: {job.id} was lost for no good cause"
        elif status == OVER_WALLTIME:
            if submission.kind != "overrun" or job.walltime_s > _LATE_S:
                yield f"2: {job.id} was killed at the wrong walltime"
        elif not any(
            run.notes.get("ended") == str(status) for run in self._finalists(submission, runs)
        ):
            yield f"2: {job.id} did not exit with {status}"

    def _of_runs(self, submission, job, runs):
        if len(runs) > len(self._witness.starts[job.id]):
            yield f"3: {job.id} began more often than it was started"
        if submission.rerunnable == "n" and sum(not run.is_restart for run in runs) > 1:
            yield f"3: {job.id} has -r n, and ran twice"
        for run, following in pairwise([*runs, None]):
            beside = following and (
                following.found_it_alive or (run.ended_at or 0) > following.began_at
            )
            if beside and submission.rerunnable != "y":
                yield f"3: two runs of {job.id} overlap"
            if self._is_stale(submission, job, run):
                yield f"3: {job.id} began on an order that had expired"
            if not self._went_well(submission, job, run, following):
                yield f"4: a run of {job.id} was harmed"
        if not runs:
            return
        began_at = runs[0].began_at + _TICK_S
        if submission.held and began_at < (submission.released_at or now()):
            yield f"3: {job.id} began while it was held"
        if submission.awaits and not self._is_met(submission.awaits, began_at):
            yield f"3: {job.id} began before its dependency was met"

    def _of_output(self, submission, job, runs):
        finalists = [run for run in self._finalists(submission, runs) if "ended" in run.notes]
        if job.exit_status not in range(256) or not finalists:
            return
        if admits_bad_output(job.reason) or any("unwritten" in run.notes for run in runs):
            if not self._could_spoil_output(job, runs):
                yield f"6: the output of {job.id} is not whole, and no fault explains that"
            return
        delivered_later = admits_bad_output(self._witness.comment_at_end.get(job.id, ""))
        if delivered_later:
            self._witness.look_at_output(job.id)
        owner, text = self._witness.output_at_end.get(job.id, (None, ""))
        lines = text.splitlines()
        if delivered_later and lines and lines[-1].startswith(_INTERRUPTED_DELIVERY):
            del lines[-1]
        if owner is None or lines[-1:] not in [[f"{job.id} {run.pid}"] for run in finalists]:
            yield f"6: the output of {job.id} was not in place at its end: {text[-200:]!r}"
        elif owner != OWNERS[submission.user]:
            yield f"7: the output of {job.id} is not its owner's"
        elif submission.kind in ("saving", "criu"):
            counted = [int(line) for line in lines if line.isdigit()]
            if counted != list(range(1, COUNT_TO + 1)):
                yield f"6: the output of {job.id} has a gap or a repeat: {counted}"

    def _could_spoil_output(self, job, runs):
        ends = self._witness.ends[job.id]
        # A fault can strike while a run is prepared, and a host takes time to dial in again.
        span = (runs[0].began_at - _LATE_S, ends[0][0] if ends else now())
        nodes = {node for run in runs for node in run.nodes}
        if self._hits((*DEADLY, "fill_disk"), nodes, *span):
            return True
        # Spooled output also depends on the server and on the host that receives it.
        return SPOOLING_NODE in nodes and bool(
            self._hits((*SILENCING, *OF_THE_DATABASE), None, *span)
        )

    def _finalists(self, submission, runs):
        """Returns the runs that may have given the job its outcome.

        A run that was given up may begin after the run that replaced it.
        """
        return runs if submission.rerunnable == "y" else runs[-1:]

    def _went_well(self, submission, job, run, following):
        if "stateless" in run.notes:
            return False
        resumed = following and following.is_restart and run.ended_at
        whole = run.ended_at and "taskless" not in run.notes and (resumed or not following)
        if whole or (not following and (submission.deleted_at or submission.kind == "overrun")):
            return True
        ends = self._witness.ends[job.id]
        until = following.began_at if following else ends[0][0] if ends else now()
        given_up = submission.rerunnable == "y"
        return self._had_cause(job, run.nodes, run.began_at, until, given_up=given_up)

    def _had_cause(self, job, nodes, since, until, *, given_up):
        """Returns whether a fault can have cost the job a run.

        With `given_up`, a long silence is cause enough.
        """
        # A run may begin late, on a node that has been silent since before.
        silences = self._hits(SILENCING, [*nodes, *SERVERS], since - _LATE_S, max(since, until))
        if given_up and any(
            fault.began_at < max(since, until) - _LEAST_SILENCE_S for fault in silences
        ):
            return True
        deadly = self._hits(DEADLY, nodes, since, until)
        if deadly and all(fault.kind != "lose_power" for fault in deadly):
            self._victims[tuple(deadly)].add(job.id)
        return bool(deadly)

    def _is_stale(self, submission, job, run):
        """Returns whether the run began on an order that had expired while its node slept."""
        for fault in self._faults:
            if (fault.kind, fault.host) == ("oversleep", run.host):
                during = (
                    fault.began_at < submission.asked_at < fault.ended_at <= run.began_at + _TICK_S
                )
                last_order_at = max(self._witness.starts[job.id], default=0)
                if during and last_order_at < fault.ended_at - START_TIMEOUT_S - 1:
                    # A server whose clock went back may take the run for new, and order it again.
                    return not self._hits(("step_clock",), SERVERS, fault.began_at, run.began_at)
        return False

    def _is_met(self, awaits, by=None):
        if awaits is None:
            return True
        condition, parent_id = awaits
        parent = self._by_id[parent_id]
        awaited_ids = parent.ids() if by and parent.deleted_at is None else ()
        for job_id in awaited_ids:
            job = self.jobs.get(job_id)
            ends = [run.ended_at for run in self._witness.runs[job_id] if run.ended_at]
            if job and job.exit_status in range(256) and min(ends, default=0) > by:
                return False
            if parent.rerunnable != "y" and any(
                run.began_at > by for run in self._witness.runs[job_id]
            ):
                return False
        succeeded = all(
            element_id in self.jobs and self.jobs[element_id].succeeded
            for element_id in parent.ids()
        )
        return condition == "afterany" or succeeded == (condition == "afterok")

    def _hits(self, kinds, hosts, since, until):
        """Returns the faults that match. None matches any kind, or any host."""
        return [
            fault
            for fault in self._faults
            if fault.kind in (kinds or [fault.kind])
            and fault.host in (hosts or [fault.host])
            and since - _AFTERMATH_S < fault.ended_at
            and fault.began_at < until
        ]


def admits_bad_output(comment):
    return "output" in comment or "may be incomplete" in comment


def _end_records(server):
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
