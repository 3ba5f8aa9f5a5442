"""What starts, where and when, in cases small enough to work out by hand."""

from math import inf

import pytest

from tests.support.bench import MIDNIGHT, Bench, node
from torsion.model.scheduler_records import (
    Credential,
    CredentialKind,
    PolicyDefaults,
    Reservation,
    SchedulerConfig,
)
from torsion.scheduler.config import maui_parser
from torsion.scheduler.config.policy import Policy

HOUR = 3600
DAY = 24 * HOUR


def one_node(policy="", base=PolicyDefaults.DEFAULT, **size) -> Bench:
    return Bench([node("n1", **size)], policy, base)


@pytest.mark.parametrize(
    ("running", "wide", "long_filler"),
    [
        ("ncpus=2", "ncpus=4", "ncpus=1"),
        ("mem=5gb", "mem=7gb", "mem=2gb"),
        ("gpus=1", "gpus=2", "gpus=1"),
        ("software=matlab:1", "software=matlab:2", "software=matlab"),
    ],
)
def test_backfill_spares_whatever_the_reserved_job_needs(running, wide, long_filler):
    bench = one_node("NODECFG[GLOBAL] GRES=matlab:2", gpus=2)
    first = bench.start(f"{running},walltime=100")
    reserved = bench.submit(f"{wide},walltime=100")
    too_long, in_time = (
        bench.submit(f"{long_filler},walltime={seconds}") for seconds in (101, 100)
    )
    assert bench.schedule() == [in_time]
    assert (bench.starts_in(reserved), bench.starts_in(too_long)) == (100, 200)
    assert bench.after(100, first, in_time) == [reserved]


def test_a_long_job_backfills_on_nodes_that_the_reserved_one_cannot_use():
    bench = Bench([node("a", properties=("fast",)), node("b")])
    bench.start("nodes=1:fast,walltime=100")
    bench.submit("nodes=1:ppn=4:fast,walltime=100")
    assert bench.nodes_of(bench.start("walltime=1000")) == ["b"]


@pytest.mark.parametrize(("depth", "starts"), [(1, True), (2, False)])
def test_the_depth_is_how_many_jobs_backfill_must_not_delay(depth, starts):
    bench = one_node(f"RESERVATIONDEPTH {depth}", PolicyDefaults.MAUI)
    bench.start("ncpus=3,walltime=100")
    bench.submit("ncpus=3,walltime=100")
    bench.submit("ncpus=4,walltime=100")
    filler = bench.submit("walltime=250")
    assert bench.schedule() == ([filler] if starts else [])


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("FIRSTFIT", [3, 4]), ("BESTFIT", [5]), ("NONE", []), ("FIRSTFIT\nBACKFILLDEPTH 2", [3])],
)
def test_backfill_policies(policy, expected):
    bench = one_node(f"BACKFILLPOLICY {policy}", PolicyDefaults.MAUI)
    bench.start("ncpus=2,walltime=100")
    for text in (
        "ncpus=4,walltime=9",
        "walltime=500",
        "walltime=10",
        "walltime=11",
        "ncpus=2,walltime=12",
    ):
        bench.submit(text)
    assert bench.schedule() == expected


@pytest.mark.parametrize(("policy", "first"), [("CURRENTHIGHEST", 2), ("HIGHEST", 1)])
def test_whether_an_outranked_job_keeps_its_reservation(policy, first):
    bench = one_node(
        f"RESERVATIONPOLICY {policy}\nUSERWEIGHT 1\nUSERCFG[bob] PRIORITY=99", PolicyDefaults.MAUI
    )
    running = bench.start("ncpus=4,walltime=100")
    bench.submit("ncpus=4,walltime=100")
    assert not bench.schedule()
    bench.submit("ncpus=4,walltime=100", user="bob")
    assert bench.after(100, running) == [first]


def test_a_job_that_fits_no_node_in_service_holds_up_nobody():
    bench = Bench([node("a"), node("b")], "BACKFILLPOLICY NONE")
    bench.scheduler.resources.set_in_service("b", False)
    wide, small = bench.submit("nodes=2,walltime=10"), bench.submit("walltime=1000")
    assert (bench.schedule(), bench.starts_in(wide)) == ([small], inf)
    bench.scheduler.resources.set_in_service("b", True)
    assert bench.schedule() == [wide]


def test_small_jobs_without_walltimes_do_not_starve_a_wide_one():
    bench = one_node()
    running = [bench.start() for _ in range(4)]
    wide = bench.submit("ncpus=4")
    for _ in range(6):
        bench.submit()
    assert [bench.after(HOUR, number) for number in running] == [[], [], [], [wide]]


def test_slots_are_not_kept_idle_for_ever_behind_a_job_without_a_walltime():
    bench = one_node()
    endless = bench.start()
    wide, small = bench.submit("ncpus=4"), bench.submit()
    assert bench.after(2 * DAY - 1) == []
    assert bench.after(2) == [small]
    assert bench.after(1, small, endless) == [wide]


def test_by_default_short_jobs_go_first_once_they_have_waited_a_little():
    for waited_s, first in ((60, 1), (HOUR, 2)):
        bench = one_node()
        running = bench.start("ncpus=4,walltime=7200")
        bench.submit("ncpus=4,walltime=36000")
        bench.submit("ncpus=4,walltime=60", user="bob")
        assert bench.after(waited_s, running) == [first]


def test_by_default_the_oldest_job_starts_by_its_deadline_however_many_outrank_it():
    bench = one_node()
    running = bench.start("ncpus=4,walltime=600", user="bob")
    big = bench.submit("ncpus=4,walltime=200000")
    while big not in bench.started:
        bench.submit("ncpus=4,walltime=600", user="bob")
        (running,) = bench.after(600, running)
    assert bench.now - MIDNIGHT == 32 * HOUR


@pytest.mark.parametrize("backlog_age_s", [0, HOUR, 5 * DAY])
@pytest.mark.parametrize("single", ["walltime=3600", "ncpus=4,walltime=90000"])
def test_a_bulk_submitter_does_not_starve_a_single_job(backlog_age_s, single):
    bench = one_node()
    for number in range(1000):
        bench.submit(f"walltime={HOUR + number % 50}")
    bench.schedule()
    while bench.now - MIDNIGHT < backlog_age_s:
        bench.after(HOUR, *list(bench.running))
    job = bench.submit(single, user="bob")
    assert job in bench.after(HOUR, *list(bench.running))


def test_two_bulk_submitters_share_the_cluster():
    bench = one_node()
    for user in ["ada"] * 100 + ["bob"] * 100:
        bench.submit("walltime=60", user=user)
    bench.schedule()
    users = [
        bench.jobs[number].request_group.user for number in bench.after(60, *list(bench.running))
    ]
    assert sorted(users) == ["ada", "ada", "bob", "bob"]


def test_an_urgent_job_passes_its_owners_others_and_gains_nothing_on_strangers():
    bench = one_node(slots=1)
    running = bench.start()
    ordinary, strangers, urgent = bench.submit(), bench.submit(user="bob"), bench.submit(priority=9)
    order = []
    for _ in range(3):
        order += bench.after(1, order[-1] if order else running)
    assert order == [strangers, urgent, ordinary]


def test_between_the_soft_and_the_hard_limit_a_job_takes_only_what_nobody_else_can():
    bench = one_node("USERCFG[ada] MAXJOB=1,3")
    adas = [bench.submit() for _ in range(4)]
    bobs = [bench.submit(user="bob") for _ in range(2)]
    assert bench.schedule() == [adas[0], *bobs, adas[1]]
    assert bench.after(1, *bobs) == [adas[2]]


def test_backfill_does_not_use_up_the_limit_that_the_reserved_job_needs():
    bench = one_node("USERCFG[ada] MAXJOB=1", slots=8)
    bench.start("ncpus=6,walltime=100", user="bob")
    bench.submit("ncpus=4,walltime=100")
    bench.submit("walltime=101")
    assert bench.schedule() == []
    bench.start("walltime=100")


def test_jobs_beyond_an_idle_limit_do_not_age():
    bench = one_node("USERCFG[ada] MAXIJOB=1", PolicyDefaults.MAUI, slots=1)
    running = bench.start(user="eve")
    first, second = bench.submit(), bench.submit()
    bench.schedule()
    bench.now += HOUR
    bobs = bench.submit(user="bob")
    assert [bench.after(HOUR, number) for number in (running, first, bobs)] == [
        [first],
        [bobs],
        [second],
    ]


def test_a_limit_on_time_lets_a_job_in_as_others_use_theirs_up():
    bench = one_node("USERCFG[ada] MAXPS=150")
    bench.start("walltime=100")
    second = bench.submit("walltime=100")
    assert (bench.after(49), bench.after(1)) == ([], [second])


def test_a_maintenance_window_drains_the_nodes():
    bench = one_node()
    bench.reserve(Reservation("down.0", MIDNIGHT + 100, MIDNIGHT + 200))
    late, unbounded, short = (
        bench.submit("walltime=101"),
        bench.submit(),
        bench.submit("walltime=100"),
    )
    assert (bench.schedule(), bench.starts_in(late)) == ([short], 200)
    assert (bench.after(100, short), bench.after(100)) == ([], [late, unbounded])


def test_a_job_that_names_a_reservation_runs_within_it():
    bench = Bench([node("a"), node("b")])
    bench.reserve(
        Reservation(
            "mine.0",
            MIDNIGHT + 100,
            MIDNIGHT + 200,
            ("b",),
            access=(Credential(CredentialKind.USER, "ada"),),
        )
    )
    inside, too_long = (
        bench.submit(f"walltime={seconds}", reservation="mine") for seconds in (100, 101)
    )
    assert (bench.schedule(), bench.starts_in(inside), bench.starts_in(too_long)) == ([], 100, inf)
    assert (bench.after(100), bench.nodes_of(inside)) == ([inside], ["b"])


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("FIRSTAVAILABLE", "a"),
        ("LASTAVAILABLE", "d"),
        ("MINRESOURCE", "b"),
        ("CPULOAD", "c"),
        ("FASTEST\nNODECFG[b] SPEED=2", "b"),
        ("PRIORITY\nNODECFG[c] PRIORITY=5", "c"),
        ("PRIORITY\nNODECFG[DEFAULT] PRIORITYF='CMEM - 2000 * CPROCS'", "d"),
    ],
)
def test_node_allocation_policies(policy, expected):
    nodes = [node("a"), node("b", 2, 2), node("c", 16), node("d", 4, 16)]
    bench = Bench(nodes, f"NODEALLOCATIONPOLICY {policy}")
    assert bench.nodes_of(bench.start()) == [expected]


@pytest.mark.parametrize(
    ("base", "text", "expected"),
    [
        (PolicyDefaults.DEFAULT, "nodes=2:ppn=2", ["a", "b"]),
        (PolicyDefaults.MAUI, "nodes=2:ppn=2", ["b"]),
        (PolicyDefaults.MAUI, "select=2:ncpus=2,place=scatter", ["b", "a"]),
    ],
)
def test_mauis_defaults_let_pieces_share_a_node(base, text, expected):
    bench = Bench([node("a"), node("b")], base=base)
    assert bench.nodes_of(bench.start(text)) == expected


def test_a_loaded_node_takes_no_job_until_its_load_falls():
    bench = one_node("NODECFG[n1] MAXLOAD=2")
    bench.scheduler.resources.set_load("n1", 2.5)
    job = bench.submit()
    assert bench.schedule() == []
    bench.scheduler.resources.set_load("n1", 1.5)
    assert bench.schedule() == [job]


def test_estimates_go_on_beyond_the_jobs_that_are_planned_one_by_one():
    bench = one_node()
    jobs = [bench.submit("walltime=100") for _ in range(4000)]
    bench.schedule()
    forecast = bench.forecast()
    early, last = (forecast.start_estimate(bench.jobs[jobs[at]]) for at in (9, -1))
    assert (early.start - bench.now, early.rough) == (200, False)
    assert last.rough and last.start - bench.now == pytest.approx(999 * 100, abs=200)


def test_a_node_is_kept_for_one_user_when_the_policy_changes_under_a_running_job():
    bench = one_node()
    first = bench.start(queue="private")
    parsed = maui_parser.read("CLASSCFG[private] NODEACCESSPOLICY=SINGLEUSER", "test")
    assert not parsed.errors and not parsed.ignored
    configuration = SchedulerConfig(PolicyDefaults.DEFAULT, parsed.settings)
    bench.scheduler.settings.set_policy(Policy(configuration))
    second = bench.submit(user="bob")
    assert bench.schedule() == []
    assert bench.after(1, first) == [second]
