"""Starting jobs by hand, as qrun does.

This overrules the scheduler, a stopped queue, the limits on running jobs and a job's execution
time. It does not overrule holds, dependencies or an array's own limit, and the job must fit.
"""

from functools import partial

from torsion.model.changes import HistoryKind
from torsion.pbs import errors
from torsion.pbs.escaping import counted
from torsion.protocol.requests import RunNow
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import element_dependencies, selection
from torsion.rules.jobs.job_action import RUNS_PER_STEP, FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.runs import start_run
from torsion.rules.state import Cluster
from torsion.scheduler.placement.fit import place
from torsion.scheduler.placement.node_resources import NodeResources


def run_now(cluster: Cluster, caller: Caller, request: RunNow, stored: StoredRecords) -> JobAction:
    """Returns the action of qrun. It starts as many of an array's selected elements as fit."""
    starter = _Starter(cluster, caller, request.hosts)
    return JobAction(starter.act, follow_up=starter.follow_up)


class _DoesNotFit(Exception):
    """A job cannot start on the chosen nodes now. The message says why."""


class _Starter:
    """Carries out one request to start jobs. If `hosts` is empty, any node may be used."""

    def __init__(self, cluster: Cluster, caller: Caller, hosts: str) -> None:
        self._cluster = cluster
        self._caller = caller
        self._hosts = hosts
        self.follow_up = FollowUp()

    def act(self, target: SelectedJob) -> None:
        if not self._caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may start a job")
        nodes = _find_nodes(self._cluster, self._hosts)
        _check_startable(self._cluster, target)
        try:
            self._start(target, _next_position(target), nodes)
        except _DoesNotFit as obstacle:
            raise errors.refusal(errors.TEMPORARILY_UNAVAILABLE, str(obstacle)) from None
        if target.job.array:
            self._start_more_elements(target, started_count=1)

    def _start(self, target: SelectedJob, position: int | None, nodes: list[NodeResources]) -> None:
        """Starts the job, or its element at `position`. Raises _DoesNotFit."""
        cluster, job = self._cluster, target.job
        element = job.array.index(position or 0) if job.array else None
        job_policy = cluster.effective_policy(
            resume_placeholders.group_for_next_start(cluster, job, element)
        )
        if cause := resource_reason.why_generic_resources_lack(cluster, job_policy):
            raise _DoesNotFit(cause)
        open_nodes = [node for node in nodes if node.is_open]
        allocations = place(job_policy.request, open_nodes, job_policy.user)
        if allocations is None:
            if self._hosts:
                raise _DoesNotFit(f"it does not fit on {self._hosts} now")
            cause = resource_reason.why_no_fit_now(cluster, job_policy)
            raise _DoesNotFit(cause or "it does not fit now")
        detail = f"Job Run at request of {self._caller.title}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)
        start_run.start(cluster, job, allocations, position)

    def _start_more_elements(self, target: SelectedJob, started_count: int) -> None:
        """Starts one step's share of an array's elements, and queues another step if need be."""
        try:
            nodes = _find_nodes(self._cluster, self._hosts)
        except errors.PbsError:
            nodes = []  # A named node has been deleted since the last step.
        for _ in range(RUNS_PER_STEP):
            if not self._try_next_element(target, nodes):
                self._warn_if_some_wait(target, started_count)
                return
            started_count += 1
        self.follow_up.steps.append(partial(self._start_more_elements, target, started_count))

    def _try_next_element(self, target: SelectedJob, nodes: list[NodeResources]) -> bool:
        """Starts one more element if that is possible, and returns whether it was."""
        position = _next_position(target)
        if target.job.dependent or position is None:
            return False
        try:
            self._start(target, position, nodes)
        except _DoesNotFit:
            return False
        return True

    def _warn_if_some_wait(self, target: SelectedJob, started_count: int) -> None:
        job = target.job
        if job.array and job.array.waiting_among(target.positions):
            elements = f"{counted(started_count, 'element')} of {self._cluster.job_id(job)}"
            self.follow_up.warnings.append(f"only {elements} could start")


def _find_nodes(cluster: Cluster, hosts: str) -> list[NodeResources]:
    """Returns the nodes in a list such as `n1+n2`, or all open nodes if the list is empty.

    What follows a name, as in `n1:ppn=2` or `n1/0`, is ignored. The job's own request decides that.
    """
    if not hosts:
        return list(cluster.resources.open)
    entries = hosts.replace(",", "+").replace("/", ":").split("+")
    names = dict.fromkeys(entry.partition(":")[0] for entry in entries)
    for name in names:
        if name not in cluster.resources.nodes:
            code = errors.UNKNOWN_NODE[0]
            raise errors.PbsError(code, f"Unknown node in hostlist '{name[:100]}...' for job")
    return [cluster.resources.nodes[name] for name in names]


def _check_startable(cluster: Cluster, target: SelectedJob) -> None:
    job, array = target.job, target.job.array
    is_waiting = array.waiting_among(target.positions) if array else job.number not in cluster.runs
    if not is_waiting:
        raise errors.refusal(errors.BAD_STATE, detail="MSG=job already running")
    if cluster.queues[job.request_group.queue].routes:
        raise errors.refusal(
            errors.BAD_STATE, f"it is in the routing queue {job.request_group.queue}"
        )
    all_elements_held = array is not None and not array.ready() & target.positions
    if job.holds or job.dependent or all_elements_held:
        is_dependent = element_dependencies.is_dependent(job, target.element)
        cause = "it waits for its dependencies" if is_dependent else "release it first"
        raise errors.refusal(errors.BAD_STATE, cause, detail="MSG=invalid state for job - HELD")
    if array and array.at_limit():
        detail = (
            f"MSG=Cannot run job. Array slot limit is {array.limit}"
            f" and there are already {array.running} jobs running"
        )
        raise errors.refusal(errors.BAD_REQUEST, detail=detail)


def _next_position(target: SelectedJob) -> int | None:
    """Returns the position of the next selected element that may start, if there is one."""
    array = target.job.array
    if array is None or array.at_limit():
        return None
    ready = array.ready() if target.is_whole else array.ready() & target.positions
    return ready.nth(0)
