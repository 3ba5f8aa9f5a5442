"""Which jobs and elements a listing asks for."""

from fnmatch import fnmatchcase
from math import inf

from torsion.model.job import Job
from torsion.protocol.requests import ListJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.state import Cluster
from torsion.server.queries.job_view import JobView


class JobFilter:
    def __init__(self, cluster: Cluster, caller: Caller, request: ListJobs, queue: str) -> None:
        self._cluster, self._caller, self._request, self._queue = cluster, caller, request, queue
        self._users = {user.partition("@")[0] for user in request.users}
        # Most listings ask for everything, and are spared the tests.
        sees_all = cluster.server.query_other_jobs or caller.operator
        by_job = (request.users, request.groups, request.accounts, request.executing, queue)
        self.admits_all_jobs = sees_all and not any(by_job)
        by_view = (request.states, request.nodes, request.ended_after, request.ended_before)
        self.admits_all_views = not any(by_view) and not request.name

    def admits_job(self, job: Job) -> bool:
        request, shape = self._request, job.shape
        if self._users and shape.user not in self._users:
            return False
        if request.groups and shape.group not in request.groups:
            return False
        if request.accounts and shape.account not in request.accounts:
            return False
        if self._queue and shape.queue != self._queue:
            return False
        if request.executing and (queue := self._cluster.queues.get(shape.queue)) and queue.routes:
            return False
        return permissions.may_see(self._cluster.server, self._caller, job)

    def admits_view(self, view: JobView) -> bool:
        """By all but its name."""
        request = self._request
        if request.states and view.state not in request.states:
            return False
        if request.nodes and not _ran_on(view, request.nodes):
            return False
        if not (request.ended_after or request.ended_before):
            return True
        at = view.outcome.at if view.outcome else None
        return at is not None and request.ended_after <= at < (request.ended_before or inf)

    def admits_name(self, view: JobView) -> bool:
        """An element goes by its own name, which ends in its index, and by its array's."""
        pattern = self._request.name
        if not pattern or fnmatchcase(view.name, pattern):
            return True
        return view.element is not None and fnmatchcase(view.name.rpartition("-")[0], pattern)

    def admits_element_names(self, array_name: str) -> bool | None:
        """True for all of an array's elements, False for none, and None if it depends on each."""
        pattern, stem = self._request.name, f"{array_name}-"
        if not pattern or fnmatchcase(array_name, pattern):
            return True
        if pattern.endswith("*") and fnmatchcase(stem, pattern):
            return True
        literal_start = pattern.partition("*")[0].partition("?")[0].partition("[")[0]
        starts_alike = stem.startswith(literal_start) or literal_start.startswith(stem)
        # If its last character could not match a digit, the index cannot help it to match.
        may_match_index = pattern.rstrip("*")[-1] in "0123456789?]"
        return None if starts_alike and may_match_index else False


def _ran_on(view: JobView, names: list[str]) -> bool:
    """A node may be named without its domain."""
    nodes = [allotment.node for allotment in view.run.allotments] if view.run else []
    return any(node in names or node.partition(".")[0] in names for node in nodes)
