"""Costs grow at most linearly with queues, request groups, nodes and reservations, in slices."""

import random
import re
from functools import partial

import pytest

from tests.support.bench import MIDNIGHT, Bench, node, request_group
from tests.support.operations import count_operations
from tests.support.rig import Rig, submission
from torsion.model.resource_request import ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind, Reservation
from torsion.protocol.requests import (
    Configure,
    Delete,
    GetAttributes,
    GetSchedulerStatus,
    Manage,
    SubmitMany,
)
from torsion.rules.events import Caller
from torsion.rules.explain import scheduler_reason
from torsion.scheduler import scheduling_pass
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.config import validate
from torsion.scheduler.config.unknown_names import Inventory
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import ClusterResources
from torsion.scheduler.reservations.access import ReservationIndex, admits
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler
from torsion.server.queries import (
    cluster_summary,
    job_counts,
    scheduler_status,
    server_queue_node_attributes,
)

ADA = Caller("ada", 1000, "lab", "head", manager=True, operator=True)
# More request groups than a change of settings reaches at once.
MANY_GROUPS = 700


def growth(work_at, size):
    """Returns by how much the operations grow when the size is ten times as large."""
    counts = []
    for each in (size, 10 * size):
        work = work_at(each)
        re.purge()  # Or one size would find its patterns compiled by the other.
        counts.append(count_operations(work))
    return counts[1] / counts[0]


def finish(steps):
    """Returns a query's reply, and how many steps it took."""
    for taken in range(1, 10_000):
        try:
            next(steps)
        except StopIteration as finished:
            return finished.value, taken
    raise AssertionError("it never ends")


def with_request_groups(count, *policy):
    """Returns a rig where job 0 has the only slot, and each other job has its own walltime."""
    rig = Rig([1], *policy)
    rig.submit("high")
    for first in range(0, count, 1000):
        seconds = range(first, min(count, first + 1000))
        rig.ask(SubmitMany([submission("low", f"walltime={60 + more}") for more in seconds]))
    return rig


def set_queue(name, attribute, value):
    return Manage("set", "queue", [name], [(attribute, "=", value)])


def one_batch(rig):
    """Commits one batch. Its orders stay undelivered until a node's next report."""
    if write := rig.engine.close_batch(rig.now):
        write()
    rig.engine.finish_commit()


# Request groups.


@pytest.mark.parametrize(
    "change",
    [
        Manage("set", "server", [], [("kill_delay", "=", "9")]),
        set_queue("low", "enabled", "false"),
        set_queue("mid", "max_running", "1"),
        Manage("create", "queue", ["new"]),
    ],
)
def test_a_setting_that_no_waiting_job_depends_on_costs_nothing_per_request_group(change):
    def work_at(size):
        return partial(with_request_groups(size).ask, change)

    assert growth(work_at, 20) < 1.1


def test_a_change_to_one_queue_leaves_the_other_queues_policies_alone():
    rig = Rig([2], "USERCFG[ada] MAXIJOB=2")
    numbers = [rig.submit(queue) for queue in ("low", "mid", "low", "mid", "low")]
    scheduler: Scheduler = rig.cluster.scheduler
    of_mid = scheduler.effective_policy(rig.cluster.jobs[1].request_group, rig.now.wall)
    rig.ask(set_queue("low", "max_running", "1"))
    assert scheduler.effective_policy(of_mid.request_group, rig.now.wall) is of_mid
    assert [sum(works.values()) for works in scheduler.state.waiting.usage.works.values()].count(
        2
    ) == 1
    rig.end(1)
    rig.end(3)
    assert rig.states(*numbers) == "RCQCQ"
    assert "runs at most 1 job at a time (max_running)" in rig.reason(2)
    rig.end(0)
    assert rig.states(*numbers) == "CCRCQ"


def test_one_batch_applies_a_setting_to_a_bounded_number_of_request_groups():
    def operations(size):
        rig = with_request_groups(size)
        rig.send(set_queue("low", "max_running", "5"))
        return count_operations(partial(one_batch, rig))

    # Working out an effective policy takes hundreds of operations.
    assert operations(2 * MANY_GROUPS) - operations(MANY_GROUPS) < 50 * MANY_GROUPS


def test_no_job_starts_by_the_old_settings_while_the_new_ones_are_applied():
    rig = with_request_groups(MANY_GROUPS)
    last = rig.submit("mid")
    rig.send(set_queue("low", "started", "false"))
    one_batch(rig)
    assert rig.cluster.scheduler.is_reviewing
    assert rig.reason(MANY_GROUPS) == "Not Running: queue low is stopped"
    assert "is applying a change of settings" in rig.reason(last)
    rig.end(0)
    assert list(rig.cluster.runs) == [last]


def test_jobs_that_come_and_go_during_a_review_count_rightly_toward_an_idle_limit():
    rig = with_request_groups(MANY_GROUPS)
    rig.send(Configure("set", "USERCFG[ada] MAXIJOB=3"))
    one_batch(rig)
    assert rig.cluster.scheduler.is_reviewing
    rig.send(Delete(["1", str(MANY_GROUPS)]))
    rig.send(submission("low", f"walltime={60 + MANY_GROUPS - 2}"))
    rig.commit()
    scheduler: Scheduler = rig.cluster.scheduler
    assert sum(pending.size for pending in scheduler.state.waiting.admitted.queues.values()) == 3
    assert len(scheduler.state.waiting.over_idle_limit) == MANY_GROUPS - 1 - 3
    assert [sum(works.values()) for works in scheduler.state.waiting.usage.works.values()] == [3]


def test_settings_that_keep_changing_stop_starts_for_only_a_minute():
    rig = with_request_groups(1000)
    for limit in range(2, 5):
        rig.send(Configure("set", f"USERCFG[ada] MAXJOB={limit}"))
        one_batch(rig)
        assert rig.cluster.scheduler.is_reviewing
        rig.now = type(rig.now)(rig.now.wall + 25, rig.now.uptime + 25)
    rig.send(Configure("set", "USERCFG[ada] MAXJOB=9"))
    one_batch(rig)
    assert not rig.cluster.scheduler.is_reviewing


def test_jobs_behind_an_idle_limit_keep_their_effective_policies():
    bench = Bench([node("n1", 1)], "USERCFG[ada] MAXIJOB=1")
    first = bench.jobs[bench.submit("walltime=1:00:00,nodes=2")].request_group
    bench.schedule()
    waiting = [bench.submit(f"walltime={60 + more}") for more in range(2100)]
    job_policy = bench.scheduler.effective_policy(bench.jobs[waiting[0]].request_group, bench.now)
    assert first in bench.scheduler.state.waiting.admitted.queues
    bench.schedule()
    assert bench.scheduler.effective_policy(job_policy.request_group, bench.now) is job_policy


def test_a_pass_is_linear_in_request_groups_that_have_priorities_of_their_own():
    def work_at(size):
        bench = Bench([node("n1", 2)])
        bench.start("walltime=60")
        for number in range(size):
            bench.submit(f"nodes=1:ppn=2,walltime={60 + number}", priority=number)
        return bench.forecast

    assert growth(work_at, 30) < 12


def test_a_costly_forecast_outlasts_other_changes_but_not_its_own_reservations():
    rig = with_request_groups(1000)
    scheduler: Scheduler = rig.cluster.scheduler
    forecast = scheduler.forecast(rig.now.wall)
    reserved = {reservation.job.number for reservation in forecast.reserved.reservations}
    rig.ask(Delete([str(max(set(range(1000)) - reserved))]))
    assert scheduler.forecast(rig.now.wall) is forecast
    assert all(reservation.job.number in rig.cluster.jobs for reservation, _ in forecast.ahead())
    rig.ask(Delete([str(min(reserved))]))
    assert scheduler.forecast(rig.now.wall) is not forecast


# Starts.


@pytest.mark.parametrize("users", [["ada"], ["ada", "bob"]])
def test_a_large_idle_cluster_fills_in_slices(users):
    rig = Rig([500])
    for user in users:
        rig.send(submission("low", array="1-600"), user)
    one_batch(rig)
    scheduler: Scheduler = rig.cluster.scheduler
    assert scheduler.resources.allocation_count == 200
    assert rig.cluster.scheduler.has_work_left
    rig.commit()
    assert scheduler.resources.allocation_count == 500
    assert not rig.cluster.scheduler.has_work_left


def test_starting_jobs_that_each_have_a_request_group_of_their_own_is_linear():
    def work_at(size):
        bench = Bench([node("n1", size)])
        for number in range(size):
            bench.submit(f"walltime={60 + number}")
        return bench.schedule

    assert growth(work_at, 30) < 11


def test_a_slice_has_few_starts_if_each_changes_every_priority():
    bench = Bench([node("n1", 400)])
    for number in range(400):
        bench.submit(f"walltime={60 + number}", priority=1)
    started = 0
    while not bench.scheduler.has_applied_settings(bench.now):
        bench.scheduler.continue_review(bench.now)
    for job, allocations in bench.scheduler.starts(bench.now, one_slice=True):
        bench.scheduler.begin(
            RunningJob(job.number, None, allocations, bench.now, 60), job.request_group, bench.now
        )
        bench.scheduler.withdraw(job)
        started += 1
    assert 1 < started < 20
    assert bench.scheduler.has_work_left


@pytest.mark.parametrize("seed", range(8))
def test_ruling_jobs_out_early_changes_no_start(seed, monkeypatch):
    def history(many_queues):
        monkeypatch.setattr(scheduling_pass, "_MANY_QUEUES", many_queues)
        chance = random.Random(seed)
        bench = Bench([node(f"n{number}", gpus=number % 2) for number in range(1 + seed % 7)])
        ada = (Credential(CredentialKind.USER, "ada"),)
        bench.reserve(Reservation("a.0", MIDNIGHT + 900, MIDNIGHT + 1500, ("n0", "n1"), access=ada))
        bench.reserve(Reservation("b.0", MIDNIGHT + 2000, MIDNIGHT + 2200))
        starts = []
        for _ in range(50):
            request = f"nodes={chance.randint(1, 2)}:ppn={chance.choice([1, 2, 4])}"
            request += chance.choice(["", "", ":gpus=1", ",mem=6gb"])
            request += f",walltime={chance.randint(50, 1200)}"
            bench.submit(request, user=chance.choice(["ada", "bob"]))
            due = [
                number
                for number, run in bench.running.items()
                if run.start + run.walltime_s <= bench.now + 40
            ]
            starts.append([(number, bench.nodes_of(number)) for number in bench.after(40, *due)])
        return starts

    assert history(0) == history(10**6)


def test_lifting_an_idle_limit_lets_the_jobs_in_by_slices():
    bench = Bench([], "USERCFG[ada] MAXIJOB=5000")
    for _ in range(1500):
        bench.submit(request_group())
    sizes = []
    for _ in range(2):
        assert not list(bench.scheduler.starts(bench.now, one_slice=True))
        sizes.append(
            (
                bench.scheduler.state.waiting.admitted.queues[request_group()].size,
                bench.scheduler.has_work_left,
            )
        )
    assert sizes == [(1000, True), (1500, False)]


# Arrays.


def test_an_elements_start_estimate_does_not_cost_by_the_gaps_in_its_array():
    def work_at(size):
        rig = Rig([1])
        rig.submit("high")
        indices = [3 * position + position % 2 for position in range(size)]
        job = rig.cluster.jobs[rig.submit("low", array=",".join(map(str, indices)))]
        forecast: Forecast = rig.cluster.scheduler.forecast(rig.now.wall)
        forecast.ahead()
        return partial(scheduler_reason.start_estimate_of, forecast, job, indices[-1])

    assert growth(work_at, 300) < 2


# Queues.


def with_queues(count):
    """Returns a rig with so many queues, each of which has a running job."""
    rig = Rig([count])
    names = [f"q{number}" for number in range(count)]
    settings = [("queue_type", "=", "e"), ("enabled", "=", "true"), ("started", "=", "true")]
    rig.ask(Manage("create", "queue", names, settings))
    rig.ask(SubmitMany([submission(name) for name in names]))
    return rig


def describe(rig, kind, **fields):
    return finish(
        server_queue_node_attributes.get_attributes(
            rig.engine, GetAttributes(kind, **fields), rig.now.wall
        )
    )


def test_describing_queues_is_linear_and_takes_steps():
    assert growth(lambda size: partial(describe, with_queues(size), "queue"), 15) < 11
    reply, steps = describe(with_queues(150), "queue")
    assert len(reply.objects) == 154
    assert steps > 3


def test_jobs_are_counted_in_steps_and_only_when_counts_are_asked_for(monkeypatch):
    monkeypatch.setattr(job_counts, "_ROWS_PER_STEP", 4)
    rig = with_request_groups(10)
    rig.submit("mid", array="1-5", held=True)
    rig.ask(Delete(["3"]))
    reply, steps = describe(rig, "server")
    attributes = dict(reply.objects[0].attributes)
    assert steps > 3
    assert attributes["total_jobs"] == "16"
    assert attributes["state_count"] == (
        "Transit:0 Queued:9 Held:5 Waiting:0 Running:1 Exiting:0 Complete:1 "
    )
    assert attributes["resources_assigned.nodect"] == "1"
    assert describe(rig, "server", attributes=["scheduling"])[1] == 1


def test_deleting_a_queue_does_not_look_at_other_queues_jobs():
    def work_at(size):
        return partial(with_request_groups(size).ask, Manage("delete", "queue", ["mid"]))

    assert growth(work_at, 20) < 1.1


# Nodes.


def nodes_of_cluster(count):
    resources = ClusterResources()
    for number in range(count):
        resources.define(node(f"n{number}"))
    return resources.nodes.values()


def test_loading_a_policy_that_names_every_node_is_linear():
    def work_at(size):
        lines = (
            f"NODECFG[n{number}] MAXJOB=2\nSRCFG[s{number}] HOSTLIST=n{number}\n"
            for number in range(size)
        )
        return partial(validate.load, "".join(lines), "cfg", Inventory([], nodes_of_cluster(size)))

    assert growth(work_at, 15) < 11


def test_a_long_list_of_hosts_is_read_once_for_all_nodes():
    class Hosts(tuple):
        readings = 0

        def __iter__(self):
            Hosts.readings += 1
            return super().__iter__()

    request = ResourceRequest(among=(Hosts(f"n{number}" for number in range(50)),))
    assert len(fit.allowed(request, nodes_of_cluster(100))) == 50
    assert Hosts.readings == 1


def test_request_groups_share_the_nodes_of_their_partitions_and_queue():
    def work_at(size):
        policy = "NODECFG[n1] PARTITION=a\nCLASSCFG[batch] HOSTLIST=n.*"
        bench = Bench([node(f"n{number}") for number in range(size)], policy)
        bench.start()
        return partial(bench.submit, "walltime=60", user="bob")

    assert growth(work_at, 20) < 1.1


# Reservations.


def with_standing(count):
    rig = Rig([1] * 4)
    lines = (
        f"SRCFG[s{number}] HOSTLIST=n{1 + number % 4} USERLIST=user{number}"
        f" STARTTIME={120 * number + 60} ENDTIME={120 * number + 120}\n"
        for number in range(count)
    )
    rig.ask(Configure("load", "".join(lines), "cfg"))
    rig.submit("low", "walltime=2:00:00:00")
    rig.cluster.scheduler.context(rig.now.wall)
    return rig


def test_listing_standing_reservations_is_linear():
    def survey(rig):
        reply = scheduler_status.get_scheduler_status(rig.cluster, ADA, GetSchedulerStatus("nodes"))
        return reply if hasattr(reply, "lines") else finish(reply)

    assert growth(lambda size: partial(survey, with_standing(size)), 8) < 11


def test_standing_reservations_are_worked_out_again_only_when_they_change():
    rig = with_standing(3)

    def occurrences():
        scheduler: Scheduler = rig.cluster.scheduler
        index = scheduler.context(rig.now.wall).index
        return [index.called(f"s{number}")[0] for number in range(3)]

    before = occurrences()
    rig.set("SRCFG[s2] HOSTLIST=n1")
    rig.wait(130)
    ended, unchanged, moved = occurrences()
    assert ended.start == before[0].start + 24 * 3600
    assert unchanged is before[1]
    assert moved.nodes == ("n1",)


def test_a_new_request_group_does_not_look_at_other_users_reservations():
    def work_at(size):
        rig = with_standing(size)
        scheduler: Scheduler = rig.cluster.scheduler
        new_group = request_group("walltime=60", "user1", "low")
        return partial(scheduler.effective_policy, new_group, rig.now.wall)

    assert growth(work_at, 8) < 1.1


def test_the_index_finds_exactly_the_reservations_that_admit_a_job():
    ada, bob, everyone = (Credential(CredentialKind.USER, name) for name in ("ada", "bob", "ALL"))
    lists = [(), (ada,), (bob,), (everyone,), (ada, bob)]
    others = [{}, {"max_walltime_s": 60}, {"max_slots": 1, "slots_required": True}]
    others += [{"for_preemptees": True}, {"by_name": True}, {"denied": (ada,)}]
    rules = [
        {"access": access, "required": required, **other}
        for access in lists
        for required in lists
        for other in others
    ]
    reservations = [
        Reservation(f"r{number % 7}.{number}", 0, 1, **fields)
        for number, fields in enumerate(rules * 2)
    ]
    index = ReservationIndex(reservations)
    for credential in (ada, bob, Credential(CredentialKind.USER, "eve")):
        for request in (ResourceRequest(), ResourceRequest(walltime_s=30)):
            for asked, preemptee in (("", False), ("r3", True), ("r3.10", False)):
                job = ([credential], request, asked)
                assert index.open_to(*job, preemptee=preemptee) == {
                    each.name for each in reservations if admits(each, *job, preemptee=preemptee)
                }


def test_a_reservation_returns_when_a_clock_that_ran_ahead_is_put_right():
    bench = Bench([node("n1")])
    bench.reserve(Reservation("r.0", MIDNIGHT, MIDNIGHT + 3600))
    bench.after(100 * 24 * 3600)
    bench.now = MIDNIGHT
    bench.submit("walltime=60")
    assert bench.schedule() == []


def test_doctor_checks_many_request_groups_in_steps_and_leaves_out_jobs_that_go_meanwhile():
    rig = with_request_groups(1000)
    rig.set("USERCFG[ada] MAXPS=1")
    steps = cluster_summary.check_waiting_jobs(rig.cluster, ADA)
    next(steps)
    rig.ask(Delete([str(number) for number in range(501, 1001)]))
    found, taken = finish(steps)
    assert taken > 1 and len(found) == 500
    assert all("it can never start" in finding.cause for finding in found)
