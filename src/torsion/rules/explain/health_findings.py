"""What `torsion doctor` says about the cluster, as far as the server can see, and what to do.

This module has the findings about the server, queues and jobs. `host_findings`,
`offline_findings` and `damage_findings` have the others.
"""

from collections.abc import Iterator
from shlex import quote

from torsion.model.job import Job, JobState
from torsion.pbs.escaping import counted
from torsion.pbs.units import describe_duration
from torsion.protocol.api_types import Finding
from torsion.rules import permissions
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.events import Caller
from torsion.rules.explain import damage_findings, host_findings, offline_findings, resource_reason
from torsion.rules.nodes import silence
from torsion.rules.state import Cluster
from torsion.scheduler.pending_queue import PendingQueue

MEMORY_REMEDY = "ask for less with `qalter -l mem=SIZE`, or stop what else uses the memory"
_MAX_STANDBY_SILENCE_S = 5

# Each finding comes with its job, because only those who may see that job are shown the finding.
_JobFindings = Iterator[tuple[Job, Finding]]


def general_findings(cluster: Cluster, caller: Caller) -> Iterator[Finding]:
    """Yields all findings except those about pending queues, which may take several steps."""
    yield from _server_findings(cluster)
    yield from damage_findings.findings(cluster, caller)
    yield from offline_findings.findings(cluster, caller)
    yield from host_findings.findings(cluster)
    yield from _queue_findings(cluster)
    for job, finding in _job_findings(cluster):
        if permissions.may_see(cluster.server, caller, job):
            yield finding


def of_pending_queues(
    cluster: Cluster, caller: Caller, pending_queues: list[PendingQueue]
) -> Iterator[Finding]:
    """Yields a finding for each of these pending queues whose jobs cannot start as things are."""
    if not cluster.nodes:
        return
    for pending in pending_queues:
        # A pending queue may have emptied since it was listed.
        if not pending.size or not permissions.may_see(cluster.server, caller, pending.head):
            continue
        subject = f"job {cluster.job_id(pending.head)}"
        if cause := why_never(cluster, pending.head):
            if pending.size > 1:
                subject += f" and {counted(pending.size - 1, 'other')} like it"
            remedy = "change it with qalter or qmove, or delete it"
            yield Finding(True, subject, f"it can never start: {cause}", remedy)
        elif cause := resource_reason.why_too_large_when_idle(
            cluster, cluster.effective_policy(pending.request_group)
        ):
            yield Finding(True, subject, f"it waits for memory, and {cause}", MEMORY_REMEDY)


def why_never(cluster: Cluster, job: Job) -> str:
    """Says why a job can never start, unless the nodes or the policy are changed."""
    job_policy = cluster.effective_policy(job.request_group)
    return (
        job_policy.refusal
        or resource_reason.why_impossible(cluster, job_policy.request)
        or resource_reason.beyond_any_limit(job_policy)
    )


def _server_findings(cluster: Cluster) -> Iterator[Finding]:
    server = cluster.server
    if not server.scheduling:
        remedy = "`qmgr -c 'set server scheduling = true'`"
        yield Finding(True, "server", "scheduling is turned off, so no job starts", remedy)
    for standby in cluster.servers:
        if standby.silent_s > _MAX_STANDBY_SILENCE_S and not standby.leads:
            silent_for = describe_duration(standby.silent_s)
            cause = f"this standby server has been silent for {silent_for}"
            remedy = (
                f"run `torsion doctor` on {standby.host};"
                f" if it is gone, `torsion retire-standby {standby.id}`"
            )
            yield Finding(True, standby.host, cause, remedy)
    if not cluster.nodes:
        remedy = "make a token with `torsion token`, and `torsion join` with it on a node"
        yield Finding(True, "server", "it has no node", remedy)
    if cause := silence.alert(cluster):
        yield Finding(True, "network", cause, "check the network between them and the server")
    if server.default_queue not in cluster.queues:
        remedy = "`qmgr -c 'set server default_queue = NAME'`"
        yield Finding(False, "server", "it has no default queue, so each job needs -q", remedy)


def _queue_findings(cluster: Cluster) -> Iterator[Finding]:
    for name, queue in sorted(cluster.queues.items()):
        subject = f"queue {name}"
        job_count = cluster.jobs.unfinished.of(name)
        if not queue.started and (queue.enabled or job_count):
            cause = f"it is stopped, with {counted(job_count, 'unfinished job')}"
            yield Finding(job_count > 0, subject, cause, f"`qstart {name}`")
        if not queue.enabled:
            is_default = name == cluster.server.default_queue
            cause = "it is disabled, and is the default queue" if is_default else "it is disabled"
            yield Finding(is_default, subject, cause, f"`qenable {name}`")


def _job_findings(cluster: Cluster) -> _JobFindings:
    yield from _deferred_jobs(cluster)
    yield from _jobs_with_images_on_silent_nodes(cluster)
    yield from _jobs_held_after_failed_restarts(cluster)
    yield from _jobs_of_closed_accounts(cluster)


def _deferred_jobs(cluster: Cluster) -> _JobFindings:
    for number, failures in cluster.jobs.start_failures.items():
        if failures.until is not None and failures.cause:
            job = cluster.jobs[number]
            yield job, _see_why(cluster, job, f"it is deferred: {failures.cause}")


def _jobs_with_images_on_silent_nodes(cluster: Cluster) -> _JobFindings:
    for number, by_element in cluster.checkpoints.items():
        for element, checkpoints in by_element.items():
            if not checkpoints.images or cluster.live_run(number, element):
                continue
            node = checkpoints.images[-1].node
            if resume_placeholders.is_tied(checkpoints) and node in cluster.silences.by_node:
                job = cluster.jobs[number]
                job_id = cluster.job_id(job, element)
                cause = f"it can restart only on {node}, which has its image and is silent"
                remedy = f"bring {node} back, or start afresh with `qalter -c none {quote(job_id)}`"
                yield job, Finding(True, f"job {job_id}", cause, remedy)
                break  # One element is enough for an array.


def _jobs_held_after_failed_restarts(cluster: Cluster) -> _JobFindings:
    for number, by_element in cluster.checkpoints.items():
        for checkpoints in by_element.values():
            if checkpoints.failure and not checkpoints.tied:
                job = cluster.jobs[number]
                yield job, _see_why(cluster, job, f"it is held because {checkpoints.failure}")
                break  # One element is enough for an array.


def _jobs_of_closed_accounts(cluster: Cluster) -> _JobFindings:
    """Yields one finding for each user whose account is closed, and who has a queued job."""
    if not cluster.closed_accounts:
        return
    job_by_user = {
        job.request_group.user: job for job in cluster.jobs.values() if job.state is JobState.QUEUED
    }
    for user in sorted(job_by_user.keys() & cluster.closed_accounts.keys()):
        _, why_closed = cluster.closed_accounts[user]
        cause = f"their jobs cannot start: {why_closed}"
        remedy = f"renew the account, or `qselect -u {user} | xargs qdel`"
        yield job_by_user[user], Finding(True, f"user {user}", cause, remedy)


def _see_why(cluster: Cluster, job: Job, cause: str) -> Finding:
    job_id = cluster.job_id(job)
    return Finding(True, f"job {job_id}", cause, f"see `torsion why {job_id}`")
