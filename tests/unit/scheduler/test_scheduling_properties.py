"""Random clusters, policies and workloads. The checks trust only the runs that were started."""

from collections import Counter
from math import inf
from random import Random
from unittest.mock import patch

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.bench import GB, MIDNIGHT, Bench, node
from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind, PolicyDefaults, Reservation
from torsion.scheduler import scheduling_pass
from torsion.scheduler.placement.fit import fits_when_idle
from torsion.scheduler.running_job import RunningJob

USERS = ("ada", "bob", "eve")
ALLOCATIONS = ("FIRSTAVAILABLE", "LASTAVAILABLE", "MINRESOURCE")
LICENCES = 3


def scenes(test):
    test = settings(max_examples=50, derandomize=True)(given(st.integers(0, 2**32))(test))
    # Rare cases: two packings that depend on the order of nodes, a limit on nodes that only the
    # placement passes, two reservations of parts of one node, and a gap before a reservation.
    for seed in (115, 465, 131, 193, 18755):
        test = example(seed)(test)
    return test


class Scene:
    """A random cluster, policy and workload.

    `steady` keeps priorities in the order of submission, and leaves out what blocks jobs.
    """

    def __init__(self, seed, *, steady=False, depth=None):
        self.random = random = Random(seed)
        self.nodes = {
            f"n{number}": node(
                f"n{number}",
                random.choice((2, 4, 8)),
                random.choice((4, 16)),
                random.choice((0, 0, 2)),
                ("fast",) if random.random() < 0.4 else (),
            )
            for number in range(random.choice((1, 3, 7, 12)))
        }
        self.access = random.choice(("SHARED", "SHARED", "SHARED", "SINGLEUSER", "SINGLEJOB"))
        self.limits = {
            name: random.choice((0, 0, limit))
            for name, limit in (("JOB", 4), ("PROC", 16), ("NODE", 5))
        }
        self.queue_limit = random.choice((0, 0, 16))
        lines = [
            f"NODECFG[GLOBAL] GRES=matlab:{LICENCES}",
            f"NODEACCESSPOLICY {self.access}",
            f"RESERVATIONDEPTH {depth or random.choice((1, 1, 2, 5))}",
            f"BACKFILLPOLICY {random.choice(('FIRSTFIT', 'FIRSTFIT', 'BESTFIT'))}",
            f"NODEALLOCATIONPOLICY {random.choice(ALLOCATIONS)}",
            f"JOBNODEMATCHPOLICY {random.choice(('EXACTNODE', 'NONE'))}",
        ]
        if not steady:
            lines += (
                f"USERCFG[DEFAULT] MAX{name}={limit // 2},{limit}"
                for name, limit in self.limits.items()
                if limit
            )
            lines += [
                f"CLASSCFG[long] MAXPROC={self.queue_limit}",
                f"STARVATIONTIME {random.choice((0, 600))}",
            ]
            if random.random() < 0.3:
                lines.append("USERCFG[eve] MAXIJOB=2")
            if random.random() < 0.2:
                lines.append("RESERVATIONPOLICY HIGHEST")
        base = PolicyDefaults.MAUI if steady else random.choice(list(PolicyDefaults))
        self.bench: Bench = Bench(self.nodes.values(), "\n".join(lines), base)
        self.reservations = [
            self._reservation(number) for number in range(random.choice((0, 0, 1, 2)))
        ]
        for reservation in self.reservations:
            self.bench.reserve(reservation)
        drawn = [self._request_group() for _ in range(12)]
        self.request_groups = list(filter(self._can_run, drawn))
        self.ends = {}

    def play(self, after=lambda started: None):
        """Submits and runs the workload to its end. `after` is called with each pass's starts."""
        bench = self.bench
        random = self.random
        job_count = 50 if self.request_groups else 0
        arrivals = sorted(MIDNIGHT + random.randrange(1500) for _ in range(job_count))
        while arrivals or self.ends or len(bench.started) < len(bench.jobs):
            scheduler = bench.scheduler
            times = [
                *arrivals[:1],
                *self.ends.values(),
                scheduler.due_at,
                scheduler.next_reservation_change(bench.now),
            ]
            bench.now = min(times)
            assert bench.now < inf, "a job never started"
            for number in [number for number, end in self.ends.items() if end <= bench.now]:
                del self.ends[number]
                bench.end(number)
            while arrivals and arrivals[0] <= bench.now:
                arrivals.pop(0)
                bench.submit(random.choice(self.request_groups))
            started = bench.schedule()
            for number in started:
                walltime_s = bench.jobs[number].request_group.request.walltime_s or 400
                self.ends[number] = bench.now + random.choice(
                    (walltime_s, random.randint(1, walltime_s))
                )
            after(started)

    def runs(self) -> list[tuple[RequestGroup, RunningJob]]:
        return [
            (self.bench.jobs[number].request_group, run)
            for number, run in self.bench.running.items()
        ]

    def _can_run(self, request_group):
        nodes = self.bench.scheduler.resources.nodes.values()
        return (
            fits_when_idle(request_group.request, nodes)
            and request_group.request.slots <= 16
            and sum(chunk.count for chunk in request_group.request.chunks) <= 5
        )

    def _request_group(self):
        random = self.random

        def chunk():
            names = ("fast",) if random.random() < 0.2 else ()
            gpus = 1 if random.random() < 0.15 else 0
            return Chunk(
                random.choice((1, 1, 2, 3)),
                random.choice((1, 1, 2, 4)),
                names,
                gpus,
                scattered=random.random() < 0.8,
            )

        chunks = (chunk(), chunk()) if random.random() < 0.15 else (chunk(),)
        memory_bytes = ResourceRequest(chunks).slots * random.choice((0, 0, 1, 3)) * GB
        walltime_s = random.choice((0, 30, 100, 100, 300, 1000))
        exclusive = random.random() < 0.1
        licences = ("matlab", random.randint(1, LICENCES))
        request = ResourceRequest(
            chunks,
            memory_bytes,
            walltime_s,
            exclusive=exclusive,
            generic=(licences,) if random.random() < 0.25 else (),
            single_user=random.random() < 0.05,
        )
        return RequestGroup(
            random.choice(USERS), "lab", "", random.choice(("batch", "long")), request
        )

    def _reservation(self, number):
        random = self.random
        start = MIDNIGHT + random.randrange(1200)
        nodes = tuple(random.sample(sorted(self.nodes), random.randint(1, len(self.nodes))))
        access = (Credential(CredentialKind.USER, "ada"),) if random.random() < 0.5 else ()
        return Reservation(
            f"r.{number}",
            start,
            start + random.randint(50, 600),
            nodes,
            random.choice((0, 0, 1)),
            access,
        )


@scenes
def test_nothing_is_over_allocated_and_every_job_runs(seed):
    scene = Scene(seed)

    def check(started):
        runs = scene.runs()
        assert (
            sum(dict(request_group.request.generic).get("matlab", 0) for request_group, _ in runs)
            <= LICENCES
        )
        for request_group, run in runs:
            assert (
                sum(len(allocation.slots) for allocation in run.allocations)
                == request_group.request.slots
            )
            assert (
                sum(len(allocation.gpus) for allocation in run.allocations)
                == request_group.request.gpus
            )
            if all(chunk.names for chunk in request_group.request.chunks):
                assert all(
                    scene.nodes[allocation.node].properties for allocation in run.allocations
                )
        for name, record in scene.nodes.items():
            here = [
                (request_group, allocation)
                for request_group, run in runs
                for allocation in run.allocations
                if allocation.node == name
            ]
            slots = [slot for _, allocation in here for slot in allocation.slots]
            gpus = [gpu for _, allocation in here for gpu in allocation.gpus]
            assert len(slots) == len(set(slots)) and set(slots) <= set(range(record.slots))
            assert len(gpus) == len(set(gpus)) and set(gpus) <= set(range(record.gpu_count))
            assert (
                sum(allocation.memory_bytes for _, allocation in here)
                <= record.hardware.memory_bytes
            )
            if scene.access == "SINGLEJOB" or any(
                request_group.request.exclusive for request_group, _ in here
            ):
                assert len(here) <= 1
            if scene.access == "SINGLEUSER" or any(
                request_group.request.single_user for request_group, _ in here
            ):
                assert len({request_group.user for request_group, _ in here}) <= 1

    scene.play(after=check)
    scheduler = scene.bench.scheduler
    assert not (
        scheduler.state.runs.all
        or scheduler.state.waiting.eligible
        or scheduler.state.runs.usage.works
        or scheduler.state.waiting.usage.works
    )
    assert not any(
        each.running
        for each in (*scheduler.resources.nodes.values(), *scheduler.state.context.pools.values())
    )


@scenes
def test_no_limit_is_passed(seed):
    scene = Scene(seed)

    def check(started):
        used = Counter()
        for request_group, run in scene.runs():
            amounts = {"JOB": 1, "PROC": request_group.request.slots, "NODE": len(run.allocations)}
            used.update({(request_group.user, name): amount for name, amount in amounts.items()})
            used[request_group.queue] += request_group.request.slots
        for name, limit in scene.limits.items():
            assert all(used[user, name] <= (limit or inf) for user in USERS)
        assert used["long"] <= (scene.queue_limit or inf)

    scene.play(after=check)


@scenes
def test_no_job_runs_into_a_reservation_that_it_may_not_use(seed):
    scene = Scene(seed)

    def check(started):
        now = scene.bench.now
        for reservation in scene.reservations:
            if not reservation.start <= now < reservation.end:
                continue
            for name in reservation.nodes:
                barred = [
                    allocation
                    for request_group, run in scene.runs()
                    for allocation in run.allocations
                    if allocation.node == name
                    and (CredentialKind.USER, request_group.user) not in reservation.access
                ]
                left = scene.nodes[name].slots - reservation.slots if reservation.slots else 0
                assert sum(len(allocation.slots) for allocation in barred) <= left

    scene.play(after=check)


@scenes
def test_backfill_never_delays_a_reserved_job(seed):
    scene = Scene(seed, steady=True, depth=1)
    reserved_starts = {}

    def check(started):
        bench = scene.bench
        for number in started:
            assert bench.now <= reserved_starts.pop(number, inf)
        for reservation in bench.forecast().reserved.reservations:
            assert reservation.start <= reserved_starts.get(reservation.job.number, inf) + 0.01
            reserved_starts[reservation.job.number] = reservation.start

    scene.play(after=check)
    assert not reserved_starts


@scenes
def test_backfill_leaves_every_reservation_of_a_pass_its_resources(seed):
    """This holds under any policy, and at any depth."""
    scene = Scene(seed)

    def check(started):
        if not started:
            return
        bench = scene.bench
        made = bench.scheduler.state.last_pass.reservations
        waiting = [each for each in made if each.job.number not in bench.started]
        for reservation in waiting:
            start = reservation.start
            if start <= bench.now:
                continue
            for target, occupancy in reservation.occupancies.items():
                present = [each for each in target.running if each.end > start]
                planned = [
                    each.occupancies[target] for each in waiting if target in each.occupancies
                ]
                present += (each for each in planned if each.start <= start < each.end)
                assert sum(each.slots for each in present) <= target.slots
                assert sum(each.gpus for each in present) <= target.gpus
                assert sum(each.memory_bytes for each in present) <= (target.memory_bytes or 0)
                assert len(present) == 1 or not occupancy.exclusive

    scene.play(after=check)


@scenes
def test_jobs_of_one_request_group_start_in_the_order_submitted(seed):
    scene = Scene(seed)
    scene.play()
    for request_group in scene.request_groups:
        order = [
            number
            for number in scene.bench.started
            if scene.bench.jobs[number].request_group == request_group
        ]
        assert order == sorted(order)


@scenes
def test_what_a_pass_remembers_changes_no_decision(seed):
    def outcome(few_nodes):
        with patch.object(scheduling_pass, "_FEW_NODES", few_nodes):
            scene = Scene(seed)
            scene.play()
        return {number: (run.start, run.allocations) for number, run in scene.bench.started.items()}

    assert outcome(0) == outcome(inf)
