"""What follows a failed run: a retry, perhaps with more memory or time, or the end of its array.

A retry is decided only when every node has confirmed that the failed run is gone. The failed run
gives its job no outcome, so dependants and waiting commands see only the last attempt.
"""

from bisect import bisect_left
from collections.abc import Callable
from math import ceil

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobSpec
from torsion.model.job_array import Cancellation
from torsion.model.job_refusal import JobRefused, Reason
from torsion.model.resource_request import RequestGroup, RetryState
from torsion.model.run import Ending, Run, RunEnd, Usage
from torsion.pbs import exit_status, units
from torsion.pbs.escaping import counted
from torsion.pbs.resource_layout import invalid_resource
from torsion.rules.checkpoint import images
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import lifecycle, waiting_retries
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import RetriedRun
from torsion.rules.tables.runs import LiveRun

_MEGABYTE = 2**20
# No retry gets more, so that repeated multiplication stays within what can be stored.
_MAX_MEGABYTES = 2**30
_MAX_WALLTIME_S = 10**9


def check_request(cluster: Cluster, job: Job, spec: JobSpec) -> None:
    """Refuses options about failures that could have no effect. A queue's defaults never offend."""
    asked = spec.resources.keys() - set(spec.defaulted)
    has_retries = spec.resources.get("retries", "0") != "0"
    if "retries" in asked and has_retries and job.rerunnable is False:
        cause = "a job with -r n never runs twice, so it cannot have retries"
        if spec.interactive:
            cause = "an interactive job cannot have retries"
        raise JobRefused(Reason.INVALID_VALUE, "rerunnable", cause)
    if "max_failures" in asked and job.array is None:
        raise invalid_resource("max_failures", "it is only for arrays")
    if cluster.queues[job.request_group.queue].routes:
        return  # The queue that the job ends in may supply what is missing.
    request = job.request_group.request
    for name, needed, limit in (
        ("retry_mem", "mem", request.total_memory_bytes),
        ("retry_time", "walltime", request.walltime_s),
    ):
        if name in asked and "retries" not in spec.resources:
            raise invalid_resource(name, "it needs retries=N too")
        if name in asked and not limit:
            raise invalid_resource(name, f"it multiplies {needed}, and the job has none")


def is_due(job: Job, run: Run) -> bool:
    """Whether a run that is gone from all its nodes is followed by a retry."""
    result = run.result
    if result is None or run.deletion or not waiting_retries.has_one_left(job, run):
        return False
    if run.incarnation and result.ending is not Ending.FINISHED:
        return False  # It ended after the restored backup was taken, and may well have succeeded.
    return exit_status.calls_for_retry(_status_of(result), result.note)


def prepare(cluster: Cluster, job: Job, live: LiveRun) -> str:
    """Makes the job or element of a failed run wait for a retry. Returns what the history says."""
    run, policy = live.record, job.request_group.failure_policy
    termination = run.termination_or_blank()
    assert policy is not None and termination.result is not None
    result = termination.result = replace(
        termination.result, exit_status=_status_of(termination.result)
    )
    usage = run.usage = live.usage() or Usage()
    run.was_retried = True
    if node := cluster.nodes.get(run.allocations[0].node):
        job_id, user = cluster.job_id(job, run.element), job.request_group.user
        node.note_retried(RetriedRun(job_id, user, cluster.now.wall, result.exit_status))
    # The cause of the failure may be in the saved state, so a retry starts from the beginning.
    images.drop(cluster, job, [run.element])

    earlier = run.retry or RetryState()
    retry = replace(
        earlier,
        count=earlier.count + 1,
        spent_walltime_s=earlier.spent_walltime_s + usage.walltime_s,
        spent_cpu_s=earlier.spent_cpu_s + usage.cpu_s,
    )
    change = ""
    if result.exit_status == exit_status.OVER_MEMORY and policy.memory_factor > 1:
        retry, change = _with_more_memory(cluster, job.request_group, retry, policy.memory_factor)
    elif result.exit_status == exit_status.OVER_WALLTIME and policy.time_factor > 1:
        retry, change = _with_more_time(cluster, job.request_group, retry, policy.time_factor)
    waiting_retries.add(job, run.element, retry)

    note = f" ({result.note.removeprefix('job killed: ')})" if result.note else ""
    failure = f"exit status {result.exit_status}{note}"
    return f"retry {retry.count} of {policy.retries}{change} after {failure}"


def stop_array_if_failing(cluster: Cluster, job: Job) -> None:
    """Ends the waiting elements of an array that has reached `max_failures`. Running ones go on."""
    array, policy = job.array, job.request_group.failure_policy
    if not (array and policy and array.waiting and waiting_retries.has_too_many_failures(job)):
        return
    why = f"the array was stopped after {counted(policy.max_failures, 'failure')}"
    cluster.record(HistoryKind.NOTED, job, f"{why}, with {len(array.waiting)} yet to run")
    reason = Cancellation(why, exit_status.DELETED)
    lifecycle.end_waiting_elements(cluster, job, array, array.waiting, reason)


def _status_of(result: RunEnd) -> int:
    return result.exit_status if result.ending is Ending.FINISHED else exit_status.LOST


def _with_more_memory(
    cluster: Cluster, group: RequestGroup, retry: RetryState, factor: float
) -> tuple[RetryState, str]:
    """Returns the retry with its memory raised, and the words that say so."""
    old_mb = group.raised_to(retry).request.total_memory_bytes // _MEGABYTE
    if not old_mb:
        return retry, ""
    wanted_mb = ceil(old_mb * factor)
    ceiling_mb = _MAX_MEGABYTES
    for name, count in (("mem", 1), ("pmem", group.request.slots)):
        if bound_bytes := units.parse_size(_maximum(cluster, group, name)):
            ceiling_mb = min(ceiling_mb, count * bound_bytes // _MEGABYTE)

    def with_memory(megabytes: int) -> RetryState:
        return replace(retry, memory_bytes=megabytes * _MEGABYTE)

    new_mb = _largest_possible(cluster, group, with_memory, old_mb, min(wanted_mb, ceiling_mb))
    words = _describe_raise(f"mem={units.format_size(new_mb * _MEGABYTE)}", new_mb < wanted_mb)
    return (with_memory(new_mb) if new_mb > old_mb else retry), words


def _with_more_time(
    cluster: Cluster, group: RequestGroup, retry: RetryState, factor: float
) -> tuple[RetryState, str]:
    """Returns the retry with its walltime raised, and the words that say so."""
    old_s = group.raised_to(retry).request.walltime_s
    if not old_s:
        return retry, ""
    wanted_s = ceil(old_s * factor)
    ceiling_s = units.parse_duration(_maximum(cluster, group, "walltime")) or _MAX_WALLTIME_S

    def with_time(seconds: int) -> RetryState:
        return replace(retry, walltime_s=seconds)

    new_s = _largest_possible(cluster, group, with_time, old_s, min(wanted_s, ceiling_s))
    words = _describe_raise(f"walltime={units.format_duration(new_s)}", new_s < wanted_s)
    return (with_time(new_s) if new_s > old_s else retry), words


def _describe_raise(limit: str, is_capped: bool) -> str:
    return f" with {limit}, the most that it can have," if is_capped else f" with {limit}"


def _maximum(cluster: Cluster, group: RequestGroup, name: str) -> str:
    """Returns the queue's or the server's `resources_max` for one resource, or "0" for none."""
    maxima = cluster.server.resources_max | cluster.queues[group.queue].resources_max
    return maxima.get(name, "0")


def _largest_possible(
    cluster: Cluster, group: RequestGroup, make: Callable[[int], RetryState], old: int, wanted: int
) -> int:
    """Returns the largest amount from `old` to `wanted` that the policy and the nodes allow."""
    if wanted <= old:
        return old
    old_count = _count_obstacles(cluster, group.raised_to(make(old)))

    def is_too_much(amount: int) -> bool:
        return _count_obstacles(cluster, group.raised_to(make(amount))) > old_count

    if not is_too_much(wanted):
        return wanted
    return old + bisect_left(range(old + 1, wanted), True, key=is_too_much)


def _count_obstacles(cluster: Cluster, group: RequestGroup) -> int:
    """Counts the reasons for which a job of this group would wait for ever."""
    job_policy = cluster.effective_policy(group)
    obstacles = (
        job_policy.refusal,
        resource_reason.beyond_any_limit(job_policy),
        resource_reason.why_impossible(cluster, job_policy.request),
        resource_reason.why_too_large_when_idle(cluster, job_policy),
    )
    return sum(map(bool, obstacles))
