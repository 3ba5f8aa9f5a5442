"""Deciding which jobs and elements a listing includes."""

from fnmatch import fnmatchcase
from math import inf

from torsion.model.job import Job
from torsion.protocol.requests import ListJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.state import Cluster
from torsion.server.queries.job_view import JobView, outcome_kind


class JobFilter:
    """The criteria of one listing. Some apply to a whole job, and others to each of its views."""

    def __init__(self, cluster: Cluster, caller: Caller, request: ListJobs, queue: str) -> None:
        self._cluster = cluster
        self._caller = caller
        self.request = request
        self._queue = queue
        self._users = {user.partition("@")[0] for user in request.users}
        # Most listings ask for everything, and these two flags let them skip the tests.
        may_see_all = permissions.may_see_all(cluster.server, caller)
        job_criteria = (request.users, request.groups, request.accounts, request.executing, queue)
        self.matches_all_jobs = may_see_all and not any(job_criteria)
        view_criteria = (
            request.states,
            request.nodes,
            request.outcomes,
            request.ended_after,
            request.ended_before,
        )
        self.matches_all_views = not any(view_criteria) and not request.name

    def matches_job(self, job: Job) -> bool:
        """Tests what all of a job's elements share, and whether the caller may see the job."""
        request = self.request
        group = job.request_group
        if self._users and group.user not in self._users:
            return False
        if request.groups and group.group not in request.groups:
            return False
        if request.accounts and group.account not in request.accounts:
            return False
        if self._queue and group.queue != self._queue:
            return False
        if request.executing:
            queue = self._cluster.queues.get(group.queue)
            if queue and queue.routes:
                return False
        return permissions.may_see(self._cluster.server, self._caller, job)

    def matches_view(self, view: JobView) -> bool:
        """Tests the state, the outcome, the nodes and the end. `matches_name` tests the name."""
        request = self.request
        if request.states and view.state not in request.states:
            return False
        if request.outcomes and outcome_kind(view) not in request.outcomes:
            return False
        if request.nodes and not _ran_on_any(view, request.nodes):
            return False
        if not (request.ended_after or request.ended_before):
            return True
        if view.outcome is None:
            return False
        return request.ended_after <= view.outcome.at < (request.ended_before or inf)

    def matches_name(self, view: JobView) -> bool:
        """An element matches by its own name, which ends in its index, or by its array's name."""
        pattern = self.request.name
        if not pattern or fnmatchcase(view.name, pattern):
            return True
        return view.element is not None and fnmatchcase(view.name.rpartition("-")[0], pattern)

    def matches_element_names(self, array_name: str) -> bool | None:
        """Returns True if every element's name matches, False if none does, and None if unsure."""
        pattern = self.request.name
        if not pattern or fnmatchcase(array_name, pattern):
            return True
        prefix = f"{array_name}-"
        if pattern.endswith("*") and fnmatchcase(prefix, pattern):
            return True
        literal_start = pattern.partition("*")[0].partition("?")[0].partition("[")[0]
        starts_alike = prefix.startswith(literal_start) or literal_start.startswith(prefix)
        # Unless the pattern's last character can match a digit, the index makes no difference.
        may_match_index = pattern.rstrip("*")[-1] in "0123456789?]"
        return None if starts_alike and may_match_index else False


def _ran_on_any(view: JobView, names: list[str]) -> bool:
    """Whether the run has any of these nodes, which may be named without their domain."""
    if view.run is None:
        return False
    return any(
        allocation.node in names or allocation.node.partition(".")[0] in names
        for allocation in view.run.allocations
    )
