"""The longest that each passing state may last while some nodes stay dead.

| State | Bound, from the later of its beginning and the node's death |
|---|---|
| Starting | `job_start_timeout` |
| Stopping | `kill_delay` and a minute |
| Stopping in order to run again; a kill that is unconfirmed | The node's allowance |
| Running, checkpointing or suspended on a dead node, with `-r y` | The node's allowance |
| The same without `-r y` | The node's allowance, and the walltime |
| On living nodes: a checkpoint, a suspension, a delivery, an image's removal, slots | A minute |
| Waiting for a job that is over | No time |
| Waiting, or suspended by preemption, while the living nodes are idle and would do | A minute |

A node's allowance is `node_lost_timeout`, or three times that if others fell silent with it, or
seven times if no other node is left.

Whatever is in none of these states has no bound, and must say what it waits for.
"""

from tests.simulation.truth import START_TIMEOUT_S
from torsion.model.job import JobState
from torsion.model.run import RunPhase
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.explain import health_findings, pending_reason
from torsion.scheduler.placement.fit import fits_when_idle

TIMEOUT_S = 100
ROUND_S = 4
_PROMPTLY_S = 60
_KILL_DELAY_S = 2
# The server looks once in a round, and its orders take further rounds.
_SLACK_S = 3 * ROUND_S
# Nodes whose silences began this far apart may still be taken to have fallen silent together.
_TOGETHER_S = 35 + _SLACK_S
# A restart loses what was not saved of a timer, and the new server first waits for its nodes.
_UNSAVED_S, _GRACE_S = TIMEOUT_S / 10 + ROUND_S, 40


class Bounds:
    def __init__(self, world):
        self.world = world
        self.died_at, self.flapped_at = {}, {}  # By node.
        self.restarted_at = []
        self.since = {}  # By state and subject.

    def note_death(self, name):
        self.died_at[name] = self.world.time

    def note_flap(self, name):
        self.flapped_at[name] = self.world.time

    def note_restart(self):
        self.restarted_at.append(self.world.time)

    def check(self):
        """Returns whether anything is still in a passing state."""
        now, earlier, self.since = self.world.time, self.since, {}
        for state, subject, bound_s in self._passing_states(self.world.engine.cluster):
            since = self.since[state, subject] = earlier.get((state, subject), now)
            if restarts := sum(at >= since - _GRACE_S for at in self.restarted_at):
                bound_s += 2 * _GRACE_S + restarts * _UNSAVED_S
            assert now - since <= bound_s + _SLACK_S, (
                f"5: {subject} has been {state} for {now - since:.0f} s, not at most {bound_s:.0f}"
            )
        return bool(self.since)

    def check_what_is_left(self):
        """Jobs that only an admin can settle say so, and doctor asks for that."""
        cluster = self.world.engine.cluster
        for name in self.died_at.keys() & cluster.nodes.keys():
            node = cluster.nodes[name]
            said = " ".join(
                f"{each.cause} {each.remedy}" for each in health_findings.of_host(cluster, node)
            )
            for part in node.parts.values():
                if self._needs_an_admin(cluster, part):
                    reason = pending_reason.about_run(cluster, part.live)
                    assert "declares it dead" in reason, f"5: a job does not say why: {reason}"
                    assert "decision" in said, "5: doctor does not ask the admin to decide"
                    assert f"set node {name} state = dead" in said, "5: doctor does not say how"
            assert name not in cluster.deliveries or "spool" in said, "5: doctor omits some output"

    def _passing_states(self, cluster):
        for node in cluster.nodes.values():
            name = node.record.name
            of_part = self._on_dead_node if name in self.died_at else self._on_living_node
            for run_id, part in node.parts.items():
                for state, bound_s in of_part(cluster, part):
                    yield state, f"run {run_id.number}.{run_id.attempt} on {name}", bound_s
            if name not in self.died_at:
                for key, (delivery, _) in cluster.deliveries.of(name).items():
                    job = (delivery.number, delivery.element)
                    if not (cluster.image_of(*job) or cluster.live_run(*job)):
                        yield "undelivered", key, _PROMPTLY_S
                for key in cluster.pending_deletions.of(name):
                    yield "due for removal", key, _PROMPTLY_S
        for job in cluster.jobs.values():
            if any(
                dependency.number not in cluster.jobs
                for dependency in cluster.dependencies.unmet(job)
            ):
                yield "waiting for a job that is over", f"job {job.number}", 0
        yield from self._waiting_beside_idle_nodes(cluster)

    def _on_dead_node(self, cluster, part):
        run, allowance_s = part.live.record, self._allowance_s(part.node.record.name)
        if run.phase is RunPhase.DISOWNED or self._needs_an_admin(cluster, part):
            return
        job = cluster.jobs[run.number]
        if run.phase is RunPhase.UNCONFIRMED:
            yield "unconfirmed", allowance_s
        elif run.phase is RunPhase.STOPPING and run.deletion:
            yield "stopping", _KILL_DELAY_S + _PROMPTLY_S
        elif run.phase is RunPhase.STOPPING:
            yield "stopping, perhaps to run again", allowance_s
        elif not run.launched:
            yield "starting on a dead node", START_TIMEOUT_S
        elif not (part.rank and run.script_ended):  # Its first node needs that sister no more.
            state = "suspended" if run.suspension else "running"
            if run.open_checkpoint_request:
                state = "checkpointing"
            first = run.allotments[0].node
            if not job.rerunnable and first in self.died_at:
                # The first node has its own allowance in which to tell how the script ended.
                allowance_s = max(allowance_s, self._allowance_s(first))
            yield state, allowance_s if job.rerunnable else allowance_s + run.walltime_s

    def _on_living_node(self, cluster, part):
        run = part.live.record
        if run.phase is not RunPhase.ACTIVE:
            yield "holding slots", _PROMPTLY_S
        elif not run.launched:
            yield "starting", START_TIMEOUT_S + _PROMPTLY_S
        elif run.open_checkpoint_request and part.rank == 0:
            yield f"taking checkpoint {run.open_checkpoint_request.number}", _PROMPTLY_S
        elif part.turn != run.turn:
            yield "being suspended or resumed", _PROMPTLY_S

    def _waiting_beside_idle_nodes(self, cluster):
        steady = cluster.nodes.keys() - self.died_at.keys() - self.flapped_at.keys()
        parts = (part for name in steady for part in cluster.nodes[name].parts.values())
        if any(not part.live.record.suspension for part in parts):
            return
        rooms = [cluster.capacity.rooms[name] for name in steady]
        rooms = [room for room in rooms if not cluster.nodes[room.name].parts]
        for job in cluster.jobs.values():
            for live in cluster.runs.suspended.of(job.number).values():
                nodes = {part.node.record.name for part in live.parts.values()}
                if live.record.suspension.resumable and nodes <= steady:
                    yield "waiting to resume", f"job {job.number}", _PROMPTLY_S
            # The queue "narrow" limits running jobs, and those on dead nodes count.
            unlimited = job.shape.queue in ("batch", "urgent")
            if job.state is not JobState.QUEUED or not unlimited or cluster.jobs.is_deferred(job):
                continue
            if job.array and job.number in cluster.checkpoints:
                continue
            if fits_when_idle(resume_placeholders.shape_of(cluster, job, None).request, rooms):
                yield "waiting beside idle nodes", f"job {job.number}", _PROMPTLY_S

    def _needs_an_admin(self, cluster, part):
        run = part.live.record
        if run.phase is not RunPhase.ACTIVE or not run.launched:
            return False
        if cluster.jobs[run.number].rerunnable or (part.rank and run.script_ended):
            return False
        return not run.walltime_s or bool(run.suspension and not run.suspension.resumable)

    def _allowance_s(self, name):
        died_at = self.died_at[name]
        within_s = _TOGETHER_S + _GRACE_S * bool(self.restarted_at)
        others = [at for other, at in self.died_at.items() if other != name]
        is_alone = not self.flapped_at and all(abs(at - died_at) > within_s for at in others)
        if is_alone:
            return TIMEOUT_S
        is_any_left = len(self.died_at) + len(self.flapped_at) < len(self.world.machines)
        return 3 * TIMEOUT_S if is_any_left else 7 * TIMEOUT_S
