"""Random preemptors and victims under the server's own rules. The checks count from runs alone."""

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
from torsion.scheduler.preemption.victim_selection import VictimSearch

LICENCES = 2
MANNERS = ("REQUEUE", "SUSPEND", "CHECKPOINT")


class Scene:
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
        runs, action = [it.record for it in self.live_runs()], random.random()
        run = random.choice(runs) if runs else None
        if action < 0.5 or run is None:
            self.submit()
        elif action < 0.65:
            rig.leave(*(it.number for it in rig.leaving if random.random() < 0.7))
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
        return [it for runs in self.rig.cluster.runs.values() for it in runs.values()]

    def check(self):
        cluster, held, memory, licences = self.rig.cluster, Counter(), Counter(), 0
        for run in (it.record for it in self.live_runs()):
            licences += len(cluster.jobs[run.number].shape.request.counted)
            for it in run.allotments:
                slots = range(self.rig.sizes[it.node][0]) if it.exclusive else it.slots
                held.update((it.node, "slot", slot) for slot in slots if not run.suspension)
                held.update((it.node, "GPU", gpu) for gpu in it.gpus)
                memory[it.node] += it.memory_bytes
            assert (
                not run.suspension or run.phase or "; " in self.rig.reason(run.number, run.element)
            )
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
            run = next(it.record for it in self.live_runs() if not it.record.suspension)
            self.rig.end(run.number, run.element)
        raise AssertionError(f"still there: {self.rig.states()}")

    def fits(self, request, gone):
        """On the nodes as they are, but for those victims."""
        cluster, licences = self.rig.cluster, LICENCES
        free = {name: [it[0], it[1] * GB, it[2]] for name, it in self.rig.sizes.items()}
        manners = {it.claim: it.manner for it in gone}
        for live in self.live_runs():
            manner = manners.get(live.claim)
            if live.claim.evicted_at < inf or manner not in (None, "SUSPEND"):
                continue
            licences -= len(cluster.jobs[live.record.number].shape.request.counted)
            for it in live.record.allotments:
                slots = self.rig.sizes[it.node][0] if it.exclusive else len(it.slots)
                free[it.node][0] -= 0 if manner or live.record.suspension else slots
                free[it.node][1] -= it.memory_bytes
                free[it.node][2] -= len(it.gpus)

        def has(room, *wanted):
            whole = free[room.name][0] == room.slots or not request.exclusive
            return whole and all(map(le, wanted, free[room.name]))

        rooms = list(cluster.capacity.rooms.values())
        return len(request.counted) <= licences and bool(fit.amounts(request, rooms, has))

    def watching(self, cheapest):
        """Checks each choice of victims as it is made."""

        def watched(search, *arguments):
            choice, terms = cheapest(search, *arguments), search._terms
            assert choice is None or self.fits(terms.request, choice.victims)
            for victim in (it for it in choice.victims if it.manner) if choice else ():
                job = self.rig.cluster.jobs[victim.claim.number]
                assert QUEUES[job.shape.queue] < QUEUES[terms.shape.queue]
                assert job.rerunnable or victim.manner != "REQUEUE"
                # What is booked for others can make a victim needed that these counts would spare.
                if not search._plan.bookings:
                    others = [it for it in choice.victims if it is not victim]
                    assert not self.fits(terms.request, others)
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
    scene, helped = Scene(seed), set()
    rig, evict = scene.rig, preempt_run._evict

    def note(cluster, victim, job):
        helped.add((job.number, job.attempts if not job.shape.stand_in else -1))
        evict(cluster, victim, job)

    with patch.object(preempt_run, "_evict", note):
        for _ in range(30):
            scene.submit()
            rig.settle()
            assert not rig.cluster.scheduler.state.promises
            assert all(rig.store.job(number).attempts > before for number, before in helped)
            rig.wait(scene.random.choice((1, 20)))
