"""Scripts that take time or fail on a rig's nodes, and a tally of how their runs ended."""

from collections import Counter

from tests.support.rig import Rig
from torsion.model.run import Ending, RunEnd
from torsion.rules.events import Caller
from torsion.rules.explain import health_findings

NOT_FOUND = RunEnd(Ending.FINISHED, "", 127)
PROLOGUE_ABORTS = RunEnd(Ending.FINISHED, "the prologue exited with 1", -2)
PROLOGUE_FAILS = RunEnd(Ending.NEVER_BEGAN, "the prologue exited with 2")
NO_HOME = RunEnd(Ending.USER_NOT_VALID, "cannot enter the home")
SUCCESS = RunEnd(Ending.FINISHED)
_OPERATOR = Caller("root", 0, "root", "head", manager=True, operator=True)


class Workload(Rig):
    """Each run succeeds after `seconds`, unless `fault(node, job, element)` returns its end."""

    def __init__(self, nodes, seconds, fault=lambda node, job, element: None):
        super().__init__(nodes)
        self.seconds = seconds
        self.fault = fault
        # Each of these counts runs by node.
        self.failed = Counter()
        self.succeeded = Counter()
        self.refused = Counter()
        self.immediate_end = self._end_at_once

    def run(self, step_s=1, max_s=10**6):
        """Advances until no job is left, and returns how long that took."""
        began_at = self.now.uptime
        while self.cluster.jobs:
            assert self.now.uptime - began_at < max_s, "the jobs did not end in time"
            self.advance(step_s)
        return self.now.uptime - began_at

    def advance(self, seconds):
        self.wait(seconds)
        runs = [live.record for runs in self.cluster.runs.values() for live in runs.values()]
        for run in runs:
            if self.now.wall - run.started_at >= self.seconds:
                self.succeeded[run.allocations[0].node] += 1
                self.end(run.number, run.element)

    def findings(self):
        """Returns doctor's findings, without its note that the rig's nodes have no cgroups."""
        found = [
            *health_findings.general_findings(self.cluster, _OPERATOR),
            *health_findings.of_pending_queues(
                self.cluster, _OPERATOR, self.cluster.scheduler.pending_queues()
            ),
        ]
        return [finding for finding in found if "best effort" not in finding.cause]

    def faulty_nodes(self):
        """Returns the nodes that the server names as faulty."""
        return sorted(name for name, node in self.cluster.nodes.items() if node.faults)

    def in_service(self):
        return sorted(name for name, node in self.cluster.nodes.items() if node.in_service)

    def _end_at_once(self, name, order):
        end = self.fault(name, self.cluster.jobs[order.run.number], order.element)
        if end is None and not self.seconds:
            end = SUCCESS
        if end is not None:
            if end.never_began:
                self.refused[name] += 1
            elif end.exit_status:
                self.failed[name] += 1
            else:
                self.succeeded[name] += 1
        return end


def failing_on(broken_node, end, users=None):
    """Returns a `fault` function that ends runs on one node, for everyone or for some users."""

    def fault(node, job, element):
        if node == broken_node and (users is None or job.request_group.user in users):
            return end
        return None

    return fault
