"""Requests that touch many jobs: their cost, and that being done in steps changes no result."""

import pytest
from msgspec import msgpack

from tests.support.operations import count_operations
from tests.support.rig import Rig, submission
from torsion.model.changes import HistoryKind
from torsion.model.run import Ending, RunEnd
from torsion.protocol import node_messages
from torsion.protocol.requests import Alter, Configure, Delete, Hold, Rerun, Signal, SubmitMany
from torsion.rules.events import Caller, SendReply
from torsion.server.commit.engine import for_steps

ADA = Caller("ada", 1000, "lab", "head", manager=False)
BOB = Caller("bob", 1001, "lab", "head", manager=False)


def submit_many(rig, count, **fields):
    first = rig.cluster.server.next_job_number
    rig.ask(SubmitMany([submission("low", **fields)] * count))
    return [str(number) for number in range(first, first + count)]


def one_batch(rig, steps):
    """Commits one batch with this many steps of bulk requests, and returns its replies."""
    if write := rig.engine.close_batch(rig.now, for_steps(steps)):
        write()
    return [effect.reply for effect in rig.engine.finish_commit() if isinstance(effect, SendReply)]


def jobs_with_event(rig, kind):
    history = rig.store.history(0, 100_000)
    return [entry.number for _, entry, _ in history if entry.kind is kind]


def scattered(size):
    """Returns a list of indices that no ranges can shorten."""
    return ",".join(str(index * index) for index in range(size))


class Meter:
    """Counts a rig's operations, and the bytes that it gives its store."""

    def __init__(self, rig):
        self.stored_bytes = 0
        prepare = rig.store.prepare

        def counting(changes):
            records = [changes.jobs, list(changes.array_blocks.values())]
            self.stored_bytes += len(msgpack.encode(records))
            return prepare(changes)

        rig.store.prepare = counting

    def cost_of(self, work):
        self.stored_bytes = 0
        return count_operations(work), self.stored_bytes


def assert_linear(cost, size, factor=10):
    """Asserts that each figure which `cost` returns grows about linearly with the size, or less."""
    for small, large in zip(cost(size), cost(size * factor), strict=True):
        assert large < 1.5 * factor * small


@pytest.mark.parametrize("request_type", [Delete, Hold])
def test_the_cost_of_naming_every_other_element_is_linear(request_type):
    def cost(size):
        rig = Rig([])
        rig.submit("low", array=f"0-{2 * size}")
        ids = [f"0[{index}]" for index in range(0, 2 * size, 2)]
        found = Meter(rig).cost_of(lambda: rig.ask(request_type(ids)))
        assert list(rig.store.job(0).array.ready().numbers()) == [*range(1, 2 * size, 2), 2 * size]
        return found

    assert_linear(cost, 300)


def test_running_an_element_costs_the_same_however_many_gaps_its_array_has():
    def cost(size):
        rig = Rig([1])
        rig.submit("low", array=scattered(size))
        rig.ask(Hold(["0[]"], elements=scattered(size).split(",", size // 2)[-1]))
        return Meter(rig).cost_of(lambda: [rig.end(0, index * index) for index in range(20)])

    for few_gaps, many_gaps in zip(cost(500), cost(5000), strict=True):
        assert many_gaps < 1.5 * few_gaps


def test_an_array_with_many_gaps_is_stored_whole_through_changes_and_restarts():
    rig = Rig([2])
    rig.submit("low", array=scattered(2000))
    for step, request in enumerate(
        [
            Hold(["0[]"], elements="1000-3000000"),
            Delete([f"0[{index * index}]" for index in range(100, 1500, 2)]),
            Hold(["0[]"], elements="0-2000000", release=True),
            Delete(["0[]"], elements="50-3900000"),
        ]
    ):
        rig.ask(request)
        rig.end(0, step * step)
        assert rig.store.job(0) == rig.cluster.jobs[0] == rig.store.listed_jobs(0, 0, 1)[0].job
        assert list(rig.store.load().jobs) == [rig.cluster.jobs[0]]
        if step % 2:
            rig.restart()
    rig.ask(Delete(["0[]"]))
    rig.settle()
    assert list(rig.store.job(0).array.indices()) == [index * index for index in range(2000)]
    assert rig.store.array_block_names() == []


def test_reading_an_unfinished_array_costs_the_same_however_many_gaps_it_has():
    def cost(size):
        rig = Rig([])
        rig.submit("low", array=scattered(size))
        rig.restart()
        return count_operations(lambda: rig.store.job(0))

    assert cost(5000) == cost(500)


def test_the_cost_of_restarting_and_resuming_an_arrays_elements_is_linear():
    def cost(size):
        rig = Rig([size])
        rig.submit("low", array=f"1-{size}", checkpoint="signal=USR1")

        def interrupt_and_continue():
            rig.ask(Hold(["0[]"]))
            rig.settle()
            assert len(rig.cluster.jobs[0].array.saved) == size
            rig.ask(Hold(["0[]"], release=True))
            rig.signal("suspend", "0[]")
            rig.signal("resume", "0[]")
            assert rig.states(0) == "R" * size

        return [count_operations(interrupt_and_continue)]

    assert_linear(cost, 30)


@pytest.mark.parametrize("condition", ["afterany", "afterok"])
def test_the_cost_of_ending_parents_is_linear_in_the_number_of_dependencies(condition):
    def cost(size):
        rig = Rig([])
        parents = submit_many(rig, size)
        children = submit_many(rig, 10, depend=":".join([condition, *parents]))
        found = Meter(rig).cost_of(lambda: [rig.ask(Delete([parent])) for parent in parents])
        assert rig.states(*map(int, children)) == ("Q" if condition == "afterany" else "C") * 10
        return found

    assert_linear(cost, 50)


def test_the_dependants_of_an_array_are_not_visited_for_each_of_its_elements():
    def cost(children):
        rig = Rig([1])
        rig.submit("low", array="0-20")
        submit_many(rig, children, depend="afterokarray:0[]")
        return count_operations(lambda: [rig.end(0, index) for index in range(20)])

    assert cost(200) < 1.2 * cost(2)


def test_a_dependency_may_name_a_long_list_of_elements():
    rig = Rig([])
    rig.submit("low", array=scattered(1000))
    child = rig.submit("low", depend=f"afterany:0[{scattered(1000)}],after:0[1-4:3]")
    assert len(rig.cluster.jobs[child].awaits) == 1002


def test_a_long_list_of_dependencies_stays_true_across_a_restart():
    rig = Rig([])
    parents = submit_many(rig, 100)
    child = rig.submit("low", depend=":".join(["afterany", *parents]))
    rig.ask(Delete(parents[:30]))
    for _ in range(2):
        unmet = rig.cluster.dependencies.unmet(rig.store.job(child))
        assert [dependency.number for dependency in unmet] == list(range(30, 100))
        rig.restart()
    rig.ask(Delete(parents[30:-1]))
    assert rig.states(child) == "H"
    rig.ask(Delete(parents[-1:]))
    assert rig.states(child) == "Q"


def test_children_that_were_not_yet_told_at_a_crash_are_told_afterwards():
    rig = Rig([])
    parent = rig.submit("low")
    for _ in range(3):
        submit_many(rig, 1000, depend=f"afterok:{parent}")
    rig.send(Delete([str(parent)]))
    one_batch(rig, 10)
    assert 0 < len(rig.cluster.jobs) < 3000
    rig.restart()
    assert not rig.cluster.jobs and len(jobs_with_event(rig, HistoryKind.ABORTED)) == 3000


def test_another_users_request_is_answered_in_the_middle_of_a_large_one():
    rig = Rig([])
    submit_many(rig, 100)
    rig.engine.take_request(1, ADA, b"large", Delete([], everything=True), rig.now)
    assert one_batch(rig, 10) == []
    rig.engine.take_request(2, BOB, b"small", submission("low"), rig.now)
    rig.engine.take_request(3, ADA, b"later", submission("low"), rig.now)
    assert [reply.job_id for reply in one_batch(rig, 10)] == ["100.head", "101.head"]
    (reply,) = rig.commit()
    assert not reply.problems and sorted(rig.cluster.jobs) == [100, 101]


@pytest.mark.parametrize("deletes_all", [False, True])
def test_no_job_starts_while_it_waits_for_its_turn_to_be_deleted(deletes_all):
    rig = Rig([2])
    ids = submit_many(rig, 50) + submit_many(rig, 10, depend="afterany:3")
    rig.send(Delete([] if deletes_all else ids, everything=deletes_all))
    while not one_batch(rig, 3):
        for run_id in list(rig.cluster.runs.stopping):
            rig._end(run_id, RunEnd(Ending.FINISHED))
    assert jobs_with_event(rig, HistoryKind.STARTED) == [0, 1]
    assert sorted(jobs_with_event(rig, HistoryKind.DELETED)) == list(range(60))


def test_a_request_that_is_made_again_after_a_crash_goes_on_where_it_stopped():
    rig = Rig([])
    request = Delete(["999", *submit_many(rig, 100), "998"])
    for _ in range(3):
        rig.engine.take_request(1, ADA, b"id", request, rig.now)
        assert one_batch(rig, 60) == []
        rig.restart()
    assert 0 < len(rig.cluster.jobs) < 100
    rig.engine.take_request(1, ADA, b"id", request, rig.now)
    (reply,) = rig.commit()
    assert [problem.given for problem in reply.problems] == ["999", "998"]
    assert jobs_with_event(rig, HistoryKind.DELETED) == list(range(100))


def test_many_jobs_are_submitted_once_each_across_a_crash():
    rig = Rig([])
    request = SubmitMany([submission("low")] * 300, b"fingerprint")
    rig.engine.take_request(1, ADA, b"id", request, rig.now)
    assert one_batch(rig, 1) == []
    rig.restart()
    assert 0 < len(rig.cluster.jobs) < 300
    for client in (1, 2):
        rig.engine.take_request(client, ADA, b"id", request, rig.now)
    first, second = rig.commit()
    assert first == second and len(rig.cluster.jobs) == 300
    assert [job.job_id for job in first.jobs] == [f"{number}.head" for number in range(300)]


@pytest.mark.parametrize(
    ("request_", "order_type"),
    [
        (Delete(["0[]"]), node_messages.Stop),
        (Signal(["0[]"], "USR1"), node_messages.SignalRun),
        (Alter(["0[]"], resources={"walltime": "10:00"}), node_messages.SetWalltime),
    ],
)
def test_an_arrays_many_running_elements_are_reached_a_few_at_a_time(request_, order_type):
    rig = Rig([200])
    rig.submit("low", array="1-200")
    rig.send(request_)
    orders_per_step = []
    while rig.cluster.bulk_requests:
        rig.engine.close_batch(rig.now, for_steps(1))
        orders = [getattr(effect, "order", None) for effect in rig.engine.finish_commit()]
        orders_per_step.append(sum(isinstance(order, order_type) for order in orders))
    assert sum(orders_per_step) == 200 and max(orders_per_step) < 100


def test_an_element_that_is_requeued_during_its_arrays_deletion_is_deleted_too():
    rig = Rig([100])
    rig.submit("low", array="1-100")
    rig.send(Delete(["0[]"]))
    rig.send(Rerun(["0[100]"], force=True))
    rig.commit()
    rig.settle()
    assert rig.states(0) == "C"


def test_filling_a_large_idle_cluster_takes_several_batches():
    rig = Rig([2500])
    rig.send(submission("low", array="1-2500"))
    rig.engine.close_batch(rig.now)()
    rig.engine.finish_commit()
    assert 0 < rig.cluster.jobs[0].array.running < 2500
    rig.commit()
    assert rig.cluster.jobs[0].array.running == 2500


def test_only_a_manager_may_have_a_huge_policy_checked():
    text = "# comment\n" * 20_000 + "BACKFILLDEPTH 5\n"
    rig, request = Rig([]), Configure("load", text, "maui.cfg", trial=True)
    rig.engine.take_request(1, ADA, b"id", request, rig.now)
    assert "only a manager" in rig.commit()[0].cause
    assert rig.ask(request).results == ["would load 1 setting from maui.cfg"]


def test_purging_one_element_does_not_list_its_finished_array_again():
    rig = Rig([])
    rig.submit("low", array="1-3")
    rig.ask(Delete(["0[]"]))
    ended_at = rig.store.job(0).modified_at
    rig.wait(1000)
    assert "only a whole array" in rig.ask(Delete(["0[2]"], purge=True)).warnings[0]
    assert rig.store.listed_jobs(0, rig.now.wall - 300, 9) == []
    rig.ask(Delete(["0[]"], purge=True))
    assert rig.store.job(0).purged and rig.store.job(0).modified_at == ended_at
