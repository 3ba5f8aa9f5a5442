"""Random clusters, policies and workloads. The checks count for themselves, from runs alone."""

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

USERS = ("ada", "bob", "eve")
ALLOCATIONS = ("FIRSTAVAILABLE", "LASTAVAILABLE", "MINRESOURCE")
LICENCES = 3


def scenes(test):
    test = settings(max_examples=50, derandomize=True)(given(st.integers(0, 2**32))(test))
    # Rare ones: two packings that depend on the order of nodes, a limit on nodes that only the
    # placement passes, two reservations of parts of one node, and a gap before a reservation.
    for seed in (115, 465, 131, 193, 18755):
        test = example(seed)(test)
    return test


class Scene:
    """`steady` keeps priorities in the order of submission, and leaves out what blocks jobs."""

    def __init__(self, seed, *, steady=False, depth=None):
        self.random = random = Random(seed)
        self.nodes = {
            f"n{number}": node(
                f"n{number}",
                random.choice((2, 4, 8)),
                random.choice((4, 16)),
                random.choice((0, 0, 2)),
                ("fast",) * (random.random() < 0.4),
            )
            for number in range(random.choice((1, 3, 7, 12)))
        }
        self.access = random.choice(("SHARED", "SHARED", "SHARED", "SINGLEUSER", "SINGLEJOB"))
        self.limits = {
            name: random.choice((0, 0, most))
            for name, most in (("JOB", 4), ("PROC", 16), ("NODE", 5))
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
                f"USERCFG[DEFAULT] MAX{it}={most // 2},{most}"
                for it, most in self.limits.items()
                if most
            )
            lines += [
                f"CLASSCFG[long] MAXPROC={self.queue_limit}",
                f"STARVATIONTIME {random.choice((0, 600))}",
            ]
            lines += ["USERCFG[eve] MAXIJOB=2"] * (random.random() < 0.3)
            lines += ["RESERVATIONPOLICY HIGHEST"] * (random.random() < 0.2)
        base = PolicyDefaults.MAUI if steady else random.choice(list(PolicyDefaults))
        self.bench = Bench(self.nodes.values(), "\n".join(lines), base)
        self.reservations = [
            self._reservation(number) for number in range(random.choice((0, 0, 1, 2)))
        ]
        for reservation in self.reservations:
            self.bench.reserve(reservation)
        self.shapes = [it for it in (self._shape() for _ in range(12)) if self._can_run(it)]
        self.ends = {}

    def play(self, after=lambda started: None):
        """Until all that was submitted is over."""
        bench, random = self.bench, self.random
        arrivals = sorted(MIDNIGHT + random.randrange(1500) for _ in range(50 * bool(self.shapes)))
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
                bench.submit(random.choice(self.shapes))
            for number in (started := bench.schedule()):
                walltime_s = bench.jobs[number].shape.request.walltime_s or 400
                self.ends[number] = bench.now + random.choice(
                    (walltime_s, random.randint(1, walltime_s))
                )
            after(started)

    def runs(self):
        return [
            (self.bench.jobs[number].shape, claim) for number, claim in self.bench.running.items()
        ]

    def _can_run(self, shape):
        rooms = self.bench.scheduler.capacity.rooms.values()
        return (
            fits_when_idle(shape.request, rooms)
            and shape.request.slots <= 16
            and sum(it.count for it in shape.request.chunks) <= 5
        )

    def _shape(self):
        random = self.random

        def chunk():
            names, gpus = ("fast",) * (random.random() < 0.2), int(random.random() < 0.15)
            return Chunk(
                random.choice((1, 1, 2, 3)),
                random.choice((1, 1, 2, 4)),
                names,
                gpus,
                scattered=random.random() < 0.8,
            )

        chunks = (chunk(), chunk()) if random.random() < 0.15 else (chunk(),)
        request = ResourceRequest(
            chunks,
            ResourceRequest(chunks).slots * random.choice((0, 0, 1, 3)) * GB,
            random.choice((0, 30, 100, 100, 300, 1000)),
            exclusive=random.random() < 0.1,
            counted=(("matlab", random.randint(1, LICENCES)),) * (random.random() < 0.25),
            single_user=random.random() < 0.05,
        )
        return RequestGroup(
            random.choice(USERS), "lab", "", random.choice(("batch", "long")), request
        )

    def _reservation(self, number):
        random, start = self.random, MIDNIGHT + self.random.randrange(1200)
        nodes = tuple(random.sample(sorted(self.nodes), random.randint(1, len(self.nodes))))
        access = (Credential(CredentialKind.USER, "ada"),) * (random.random() < 0.5)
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
        assert sum(dict(shape.request.counted).get("matlab", 0) for shape, _ in runs) <= LICENCES
        for shape, claim in runs:
            assert sum(len(it.slots) for it in claim.allotments) == shape.request.slots
            assert sum(len(it.gpus) for it in claim.allotments) == shape.request.gpus
            if all(chunk.names for chunk in shape.request.chunks):
                assert all(scene.nodes[it.node].properties for it in claim.allotments)
        for name, record in scene.nodes.items():
            here = [
                (shape, it) for shape, claim in runs for it in claim.allotments if it.node == name
            ]
            slots, gpus = (
                [one for _, it in here for one in getattr(it, kind)] for kind in ("slots", "gpus")
            )
            assert len(slots) == len(set(slots)) and set(slots) <= set(range(record.slots))
            assert len(gpus) == len(set(gpus)) and set(gpus) <= set(range(record.gpu_count))
            assert sum(it.memory_bytes for _, it in here) <= record.hardware.memory_bytes
            if scene.access == "SINGLEJOB" or any(shape.request.exclusive for shape, _ in here):
                assert len(here) <= 1
            if scene.access == "SINGLEUSER" or any(shape.request.single_user for shape, _ in here):
                assert len({shape.user for shape, _ in here}) <= 1

    scene.play(after=check)
    scheduler = scene.bench.scheduler
    assert not (
        scheduler.state.claims
        or scheduler.state.contenders
        or scheduler.state.running.works
        or scheduler.state.idle.works
    )
    assert not any(
        room.running
        for room in (*scheduler.capacity.rooms.values(), *scheduler.state.pools.values())
    )


@scenes
def test_no_limit_is_passed(seed):
    scene = Scene(seed)

    def check(started):
        used = Counter()
        for shape, claim in scene.runs():
            amounts = {"JOB": 1, "PROC": shape.request.slots, "NODE": len(claim.allotments)}
            used.update({(shape.user, name): amount for name, amount in amounts.items()})
            used[shape.queue] += shape.request.slots
        for name, most in scene.limits.items():
            assert all(used[user, name] <= (most or inf) for user in USERS)
        assert used["long"] <= (scene.queue_limit or inf)

    scene.play(after=check)


@scenes
def test_no_job_runs_into_a_reservation_that_it_may_not_use(seed):
    scene = Scene(seed)

    def check(started):
        now = scene.bench.now
        for reservation in scene.reservations:
            for name in reservation.nodes if reservation.start <= now < reservation.end else ():
                barred = [
                    it
                    for shape, claim in scene.runs()
                    for it in claim.allotments
                    if it.node == name
                    and (CredentialKind.USER, shape.user) not in reservation.access
                ]
                left = scene.nodes[name].slots - reservation.slots if reservation.slots else 0
                assert sum(len(it.slots) for it in barred) <= left

    scene.play(after=check)


@scenes
def test_backfill_never_delays_a_reserved_job(seed):
    scene, promised = Scene(seed, steady=True, depth=1), {}

    def check(started):
        bench = scene.bench
        for number in started:
            assert bench.now <= promised.pop(number, inf)
        for booking in bench.forecast().reserved.bookings:
            assert booking.start <= promised.get(booking.job.number, inf) + 0.01
            promised[booking.job.number] = booking.start

    scene.play(after=check)
    assert not promised


@scenes
def test_backfill_leaves_every_booking_of_a_pass_its_room(seed):
    """Under any policy, and at any depth."""
    scene = Scene(seed)

    def check(started):
        bench = scene.bench
        bookings = [
            it
            for it in bench.scheduler.state.bookings
            if started and it.job.number not in bench.started
        ]
        for booking in (it for it in bookings if it.start > bench.now):
            for room, span in booking.spans.items():
                spans = [it for it in room.running if it.end > booking.start]
                spans += (
                    it.spans[room]
                    for it in bookings
                    if room in it.spans and it.start <= booking.start < it.spans[room].end
                )
                assert sum(it.slots for it in spans) <= room.slots
                assert sum(it.gpus for it in spans) <= room.gpus
                assert sum(it.memory_bytes for it in spans) <= (room.memory_bytes or 0)
                assert len(spans) == 1 or not span.exclusive

    scene.play(after=check)


@scenes
def test_jobs_of_one_shape_start_in_the_order_submitted(seed):
    scene = Scene(seed)
    scene.play()
    for shape in scene.shapes:
        order = [
            number for number in scene.bench.started if scene.bench.jobs[number].shape == shape
        ]
        assert order == sorted(order)


@scenes
def test_what_a_pass_remembers_changes_no_decision(seed):
    def outcome(few_rooms):
        with patch.object(scheduling_pass, "FEW_ROOMS", few_rooms):
            (scene := Scene(seed)).play()
        return {number: (it.start, it.allotments) for number, it in scene.bench.started.items()}

    assert outcome(0) == outcome(inf)
