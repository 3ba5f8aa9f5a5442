"""Random preemptors and victims. The checks recount from the runs, not from the scheduler."""

from collections import Counter
from math import inf
from operator import le
from random import Random
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bench import GB
from tests.support.rig import QUEUES, Rig
from torsion.model.run import RunPhase
from torsion.protocol import requests
from torsion.rules.runs import preempt_run
from torsion.scheduler.placement import fit
from torsion.scheduler.preemption.candidates import Victim
from torsion.scheduler.preemption.victim_selection import VictimChoice, VictimSearch

LICENCES = 2
MANNERS = ("REQUEUE", "SUSPEND", "CHECKPOINT")


class Scene:
    """A random cluster, on which random things happen."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.rig = Rig(
            [(4, 8, 1)] * 2
            + [(random.choice((2, 4)), 8, 0) for _ in range(random.choice((0, 1, 4)))],
            f"NODECFG[GLOBAL] GRES=matlab:{LICENCES}",
            "CLASSCFG[high] JOBFLAGS=PREEMPTOR",
            f"CLASSCFG[mid] JOBFLAGS=PREEMPTOR,PREEMPTEE PREEMPTPOLICY={random.choice(MANNERS)}",
            f"CLASSCFG[low] JOBFLAGS=PREEMPTEE PREEMPTPOLICY={random.choice(MANNERS)}",
            f"BACKFILLPOLICY {random.choice(('FIRSTFIT', 'FIRSTFIT', 'BESTFIT', 'NONE'))}",
            f"RESERVATIONDEPTH {random.choice((1, 3))}",
            f"USERCFG[bob] MAXJOB={random.choice((0, 0, 2))}",
        )

    def step(self):
        rig, random = self.rig, self.random
        runs = [live.record for live in self.live_runs()]
        action = random.random()
        run = random.choice(runs) if runs else None
        if action < 0.5 or run is None:
            self.submit()
        elif action < 0.65:
            rig.finish_stopping(
                *(run_id.number for run_id in rig.stopping if random.random() < 0.7)
            )
        elif action < 0.8:
            rig.wait(random.choice((1, 7, 40)))
        elif action < 0.82:
            rig.restart()
        elif run.phase is not RunPhase.ACTIVE:
            rig.settle()
        elif action < 0.85:
            rig.ask(
                requests.Delete([rig.cluster.job_id(rig.cluster.jobs[run.number], run.element)])
            )
        elif action < 0.88:
            rig.signal("suspend", run.number)
            rig.signal("resume", run.number)
        elif not run.suspension:
            rig.end(run.number, run.element)

    def submit(self):
        pick = self.random.choice
        wanted = (
            pick(("nodes=1", "nodes=1:ppn=2", "nodes=1:ppn=4", "nodes=2:ppn=2", "nodes=1:gpus=1"))
            if pick((True, True, False))
            else pick(("procs=5", "nodes=1:ppn=3+1", "nodes=n1:ppn=2", "select=1,place=excl")),
            pick(("", "", "", "mem=5gb", "software=matlab")),
            pick(("walltime=1:00:00", "walltime=9:00:00")),
        )
        self.rig.submit(
            pick(("low", "low", "low", "mid", "high")),
            ",".join(wanted),
            pick(("ada", "bob")),
            array=pick((None, None, None, "1-3", "1-3%2")),
            rerunnable=pick((True, True, True, False)),
            checkpoint=pick((None, "signal=USR1")),
        )

    def live_runs(self):
        return [live for runs in self.rig.cluster.runs.values() for live in runs.values()]

    def check(self):
        cluster = self.rig.cluster
        held = Counter()
        memory = Counter()
        licences = 0
        for live in self.live_runs():
            run = live.record
            licences += len(cluster.jobs[run.number].request_group.request.generic)
            for allocation in run.allocations:
                node = allocation.node
                slots = (
                    range(self.rig.sizes[node].slots) if allocation.exclusive else allocation.slots
                )
                if not run.suspension:
                    held.update((node, "slot", slot) for slot in slots)
                held.update((node, "GPU", gpu) for gpu in allocation.gpus)
                memory[node] += allocation.memory_bytes
            if run.suspension and run.phase is RunPhase.ACTIVE:
                assert "; " in self.rig.reason(run.number, run.element)
        assert set(held.values()) <= {1} and licences <= LICENCES
        assert max(memory.values(), default=0) <= 8 * GB
        for job in cluster.jobs.values():
            if job.number not in cluster.runs:
                assert "about to start" not in self.rig.reason(job.number)

    def drain(self):
        for _ in range(500):
            self.rig.settle()
            self.rig.wait(1)
            self.check()
            if not self.rig.cluster.jobs:
                return
            run = next(live.record for live in self.live_runs() if not live.record.suspension)
            self.rig.end(run.number, run.element)
        raise AssertionError(f"still there: {self.rig.states()}")

    def fits(self, request, victims: list[Victim]):
        """Whether a request would fit on the nodes once these victims have been preempted."""
        cluster = self.rig.cluster
        licences = LICENCES
        free = {
            name: [slots, gigabytes * GB, gpus]
            for name, (slots, gigabytes, gpus) in self.rig.sizes.items()
        }
        preempt_policies = {victim.running_job: victim.preempt_policy for victim in victims}
        for live in self.live_runs():
            preempt_policy = preempt_policies.get(live.running_job)
            if live.running_job.evicted_at < inf or preempt_policy not in (None, "SUSPEND"):
                continue
            licences -= len(cluster.jobs[live.record.number].request_group.request.generic)
            for allocation in live.record.allocations:
                node = allocation.node
                slots = (
                    self.rig.sizes[node].slots if allocation.exclusive else len(allocation.slots)
                )
                if not preempt_policy and not live.record.suspension:
                    free[node][0] -= slots
                free[node][1] -= allocation.memory_bytes
                free[node][2] -= len(allocation.gpus)

        def has(node, *wanted):
            whole = free[node.name][0] == node.slots or not request.exclusive
            return whole and all(map(le, wanted, free[node.name]))

        nodes = list(cluster.resources.nodes.values())
        return len(request.generic) <= licences and bool(fit.amounts(request, nodes, has))

    def watching(self, cheapest):
        """Wraps the search for victims, to check each choice as it is made."""

        def watched(search: VictimSearch, *arguments):
            choice: VictimChoice | None = cheapest(search, *arguments)
            if choice is None:
                return None
            policy = search._job_policy
            assert self.fits(policy.request, choice.victims)
            for victim in choice.victims:
                if not victim.preempt_policy:
                    continue
                job = self.rig.cluster.jobs[victim.running_job.number]
                assert QUEUES[job.request_group.queue] < QUEUES[policy.request_group.queue]
                assert job.rerunnable or victim.preempt_policy != "REQUEUE"
                # Others' backfill reservations can require a victim that these counts would spare.
                if not search._plan.reservations:
                    others = [other for other in choice.victims if other is not victim]
                    assert not self.fits(policy.request, others)
            return choice

        return watched


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_nothing_is_overallocated_every_victim_is_needed_and_all_jobs_finish(seed):
    scene = Scene(seed)
    with patch.object(VictimSearch, "cheapest", scene.watching(VictimSearch.cheapest)):
        for _ in range(40):
            scene.step()
            scene.check()
        scene.drain()


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_a_job_that_others_gave_way_to_starts_once_they_have_left(seed):
    scene = Scene(seed)
    rig = scene.rig
    evict = preempt_run._evict
    helped = set()

    def note(cluster, victim, job):
        helped.add((job.number, job.attempts if not job.request_group.placeholder else -1))
        evict(cluster, victim, job)

    with patch.object(preempt_run, "_evict", note):
        for _ in range(30):
            scene.submit()
            rig.settle()
            assert not rig.cluster.scheduler.state.preemption.reservations
            assert all(rig.store.job(number).attempts > before for number, before in helped)
            rig.wait(scene.random.choice((1, 20)))
