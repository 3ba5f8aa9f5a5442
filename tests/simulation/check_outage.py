"""Checks that no temporary state outlasts its limit while some nodes stay dead (promise 5).

| State | Limit, from the later of the state's beginning and the node's death |
|---|---|
| Starting | `job_start_timeout` |
| Stopping | `kill_delay` and a minute |
| Stopping in order to run again; a kill that is unconfirmed | The node's allowance |
| Running, checkpointing or suspended on a dead node, with `-r y` | The node's allowance |
| The same without `-r y` | The node's allowance, and the walltime |
| On living nodes: a checkpoint, a suspension, a delivery, an image's removal, slots | A minute |
| Waiting for a job that is over | No time |
| Waiting, or suspended by preemption, while idle living nodes could run the job | A minute |

A node's allowance is `node_lost_timeout`. It is three times as long if other nodes fell silent at
the same time, and seven times as long if no other node is left.

A job that is in none of these states has no limit, but must say what it waits for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tests.simulation.ground_truth import START_TIMEOUT_S
from torsion.model.job import JobState
from torsion.model.run import RunPhase
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.explain import host_findings, pending_reason
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import RunPart
from torsion.scheduler.placement.fit import fits_when_idle

if TYPE_CHECKING:
    from tests.simulation.world import World

NODE_LOST_TIMEOUT_S = 100
ROUND_S = 4
_MINUTE_S = 60
_KILL_DELAY_S = 2
# The server ticks once in a round, and its orders take further rounds.
_SLACK_S = 3 * ROUND_S
# Nodes whose silences began this far apart may still be taken to have fallen silent together.
_TOGETHER_S = 35 + _SLACK_S
# A restart loses the part of a node's timer that was not saved.
_UNSAVED_S = NODE_LOST_TIMEOUT_S / 10 + ROUND_S
# A restarted server first waits for its nodes to connect.
_RESTART_GRACE_S = 40


class OutageChecks:
    """Times the temporary states during one outage."""

    def __init__(self, world: World):
        self.world = world
        self._died_at = {}  # By node.
        self._flapping = set()  # The names of the nodes that come and go.
        self._restarted_at = []
        self._began_at = {}  # By temporary state and subject.

    @property
    def has_temporary_states(self):
        """Whether the last round left anything in a temporary state."""
        return bool(self._began_at)

    def note_death(self, node_name):
        self._died_at[node_name] = self.world.time

    def note_flap(self, node_name):
        self._flapping.add(node_name)

    def note_restart(self):
        self._restarted_at.append(self.world.time)

    def after_round(self):
        now = self.world.time
        previous = self._began_at
        self._began_at = {}
        for state, subject, limit_s in self._temporary_states(self.world.cluster):
            began_at = previous.get((state, subject), now)
            self._began_at[state, subject] = began_at
            restarts = sum(at >= began_at - _RESTART_GRACE_S for at in self._restarted_at)
            if restarts:
                limit_s += 2 * _RESTART_GRACE_S + restarts * _UNSAVED_S
            lasted_s = now - began_at
            assert lasted_s <= limit_s + _SLACK_S, (
                f"5: {subject} has been {state} for {lasted_s:.0f} s; the limit is {limit_s:.0f}"
            )

    def at_end(self):
        """Checks that the jobs which need an admin's decision say so, and that doctor does too."""
        cluster = self.world.cluster
        for name in self._died_at.keys() & cluster.nodes.keys():
            node = cluster.nodes[name]
            findings = host_findings.of_host(cluster, node)
            advice = " ".join(f"{finding.cause} {finding.remedy}" for finding in findings)
            for part in node.parts.values():
                if _needs_an_admin(cluster, part):
                    reason = pending_reason.about_run(cluster, part.live)
                    assert "declares it dead" in reason, f"5: a job does not say why: {reason}"
                    assert "decision" in advice, "5: doctor does not ask the admin to decide"
                    assert f"set node {name} state = dead" in advice, "5: doctor does not say how"
            if name in cluster.deliveries:
                assert "spool" in advice, "5: doctor omits some output"

    def _temporary_states(self, cluster: Cluster):
        """Yields each temporary state, with what is in that state and the limit in seconds."""
        for name, node in cluster.nodes.items():
            is_dead = name in self._died_at
            for run, part in node.parts.items():
                if is_dead:
                    found = self._state_on_dead_node(cluster, part)
                else:
                    found = _state_on_living_node(part)
                if found:
                    state, limit_s = found
                    yield state, f"run {run.number}.{run.attempt} on {name}", limit_s
            if not is_dead:
                yield from _pending_file_work(cluster, name)
        for job in cluster.jobs.values():
            unmet = cluster.dependencies.unmet(job)
            if any(dependency.number not in cluster.jobs for dependency in unmet):
                yield "waiting for a job that is over", f"job {job.number}", 0
        yield from self._jobs_waiting_beside_idle_nodes(cluster)

    def _state_on_dead_node(self, cluster: Cluster, part: RunPart):
        """Returns the part's temporary state and its limit, or None if it is in no such state."""
        run = part.live.record
        allowance_s = self._allowance_s(part.node.record.name)
        if run.phase is RunPhase.DISOWNED or _needs_an_admin(cluster, part):
            return None
        job = cluster.jobs[run.number]
        if run.phase is RunPhase.UNCONFIRMED:
            return "unconfirmed", allowance_s
        if run.phase is RunPhase.STOPPING and run.deletion:
            return "stopping", _KILL_DELAY_S + _MINUTE_S
        if run.phase is RunPhase.STOPPING:
            return "stopping, perhaps to run again", allowance_s
        if not run.launched:
            return "starting on a dead node", START_TIMEOUT_S
        if part.rank and run.script_ended:
            return None  # The first node does not need this sister node any more.
        state = "suspended" if run.suspension else "running"
        if run.open_checkpoint_request:
            state = "checkpointing"
        if job.rerunnable:
            return state, allowance_s
        first_node = run.allocations[0].node
        if first_node in self._died_at:
            # The first node has its own allowance in which to report how the script ended.
            allowance_s = max(allowance_s, self._allowance_s(first_node))
        return state, allowance_s + run.walltime_s

    def _jobs_waiting_beside_idle_nodes(self, cluster: Cluster):
        steady = cluster.nodes.keys() - self._died_at.keys() - self._flapping
        parts = [part for name in steady for part in cluster.nodes[name].parts.values()]
        if any(not part.live.record.suspension for part in parts):
            return
        idle = [cluster.resources.nodes[name] for name in steady if not cluster.nodes[name].parts]
        for job in cluster.jobs.values():
            for live in cluster.runs.suspended.of(job.number).values():
                node_names = {part.node.record.name for part in live.parts.values()}
                if live.record.suspension.resumable and node_names <= steady:
                    yield "waiting to resume", f"job {job.number}", _MINUTE_S
            # The queue "narrow" limits its running jobs, and those on dead nodes count.
            is_unlimited = job.request_group.queue in ("batch", "urgent")
            if job.state is not JobState.QUEUED or not is_unlimited:
                continue
            if cluster.jobs.is_deferred(job) or (job.array and job.number in cluster.checkpoints):
                continue
            if fits_when_idle(
                resume_placeholders.group_for_next_start(cluster, job, None).request, idle
            ):
                yield "waiting beside idle nodes", f"job {job.number}", _MINUTE_S

    def _allowance_s(self, node_name):
        died_at = self._died_at[node_name]
        together_s = _TOGETHER_S
        if self._restarted_at:
            together_s += _RESTART_GRACE_S
        gaps_s = [abs(at - died_at) for name, at in self._died_at.items() if name != node_name]
        if not self._flapping and all(gap_s > together_s for gap_s in gaps_s):
            return NODE_LOST_TIMEOUT_S
        is_any_node_left = len(self._died_at) + len(self._flapping) < len(self.world.nodes)
        return (3 if is_any_node_left else 7) * NODE_LOST_TIMEOUT_S


def _state_on_living_node(part: RunPart):
    """Returns the part's temporary state and its limit, or None if it is in no such state."""
    run = part.live.record
    if run.phase is not RunPhase.ACTIVE:
        return "holding slots", _MINUTE_S
    if not run.launched:
        return "starting", START_TIMEOUT_S + _MINUTE_S
    if run.open_checkpoint_request and part.rank == 0:
        return f"taking checkpoint {run.open_checkpoint_request.number}", _MINUTE_S
    if part.suspension_serial != run.suspension_serial:
        return "being suspended or resumed", _MINUTE_S
    return None


def _pending_file_work(cluster: Cluster, node_name):
    """Yields the temporary states of the files that a living node should deliver or delete."""
    for key, (delivery, _) in cluster.deliveries.of(node_name).items():
        element_key = (delivery.number, delivery.element)
        if not (cluster.image_of(*element_key) or cluster.live_run(*element_key)):
            yield "undelivered", key, _MINUTE_S
    for key in cluster.pending_deletions.of(node_name):
        yield "due for removal", key, _MINUTE_S


def _needs_an_admin(cluster: Cluster, part: RunPart):
    """Returns whether a part on a dead node stays until an admin declares the node dead."""
    run = part.live.record
    if run.phase is not RunPhase.ACTIVE or not run.launched:
        return False
    if cluster.jobs[run.number].rerunnable or (part.rank and run.script_ended):
        return False
    return not run.walltime_s or bool(run.suspension and not run.suspension.resumable)
