"""A listing is the same however it is cut into pages, and a page's cost depends on its size."""

import gc
import sys
from collections import Counter
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.operations import count_operations
from tests.support.rig import Rig, submission
from tests.support.rig_session import CALLER, RigSession
from torsion.client.api import Client
from torsion.commands.maui import checknode, diagnose, queries, showq
from torsion.commands.pbs import pbsnodes, qselect, qstat
from torsion.commands.torsion import main
from torsion.protocol import requests
from torsion.server.queries import list_elements, page_budget
from torsion.server.queries.job_filter import JobFilter


@pytest.fixture(autouse=True)
def untimed_pages(monkeypatch):
    monkeypatch.setattr(page_budget, "_PAGE_S", inf)


def comma_list(indices):
    return ",".join(map(str, indices))


def scattered(count):
    """Returns indices that each have a gap after them, and that no single step describes."""
    return comma_list(3 * number + number % 2 for number in range(count))


def submit_many(rig, count, **fields):
    for first in range(0, count, 1000):
        jobs = [submission("low", **fields)] * min(1000, count - first)
        rig.ask(requests.SubmitMany(jobs))


def client_of(session):
    client = Client("/nonexistent")
    client._ask = session.ask
    return client


def element_actions():
    verbs = st.sampled_from(["hold u", "hold s", "delete", "end", "requeue"])
    return st.lists(st.tuples(verbs, st.integers(0, 59), st.integers(1, 12)), max_size=8)


def act_on(rig, indices, verb, first, count):
    array = rig.cluster.jobs[0].array if 0 in rig.cluster.jobs else None
    chosen = [
        index for index in indices[first : first + count] if array and array.is_waiting(index)
    ]
    running = sorted(rig.cluster.runs.of(0))
    if verb == "end":
        for index in running[:count]:
            rig.end(0, index)
    elif verb == "requeue" and running:
        rig.ask(requests.Hold([f"0[{running[0]}]"]))
        rig.ask(requests.Rerun([f"0[{running[0]}]"]))
        rig.settle()
    elif verb == "delete" and chosen:
        rig.ask(requests.Delete(["0[]"], comma_list(chosen)))
    elif verb.startswith("hold") and chosen:
        rig.ask(requests.Hold(["0[]"], verb[-1], comma_list(chosen)))


@settings(max_examples=60, deadline=None)
@given(
    st.sets(st.integers(0, 90), min_size=2, max_size=60).map(sorted),
    st.sampled_from([1, 3]),
    st.sampled_from(["", "%2", "%9"]),
    element_actions(),
    st.sampled_from(["", "Q", "H", "R", "C", "QHWRSE", "HC"]),
    st.sampled_from([0, inf]),
)
def test_elements_are_listed_once_and_folded_with_true_counts(
    numbers, step, limit, actions, states, page_s
):
    indices = [step * number for number in numbers]
    rig = Rig([4])
    rig.submit("low", array=comma_list(indices) + limit)
    rig.submit("low", held=True)
    for action in actions:
        act_on(rig, indices, *action)
    session = RigSession(rig)
    targets = [*(f"0[{index}]" for index in indices), "1"]
    expected = [row for target in targets for row in session.rows(target=target, states=states)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page_budget, "_PAGE_S", page_s)
        patch.setattr(list_elements, "_WINDOW_RUNS", 2)
        patch.setattr(list_elements, "_WINDOW_RANGES", 3)
        patch.setattr(list_elements, "_MAX_UNFOLDED_ARRAY", 1)
        patch.setattr(list_elements, "_MAX_UNFOLDED_GROUP", 1)
        assert session.rows(elements=True, states=states) == expected
        wanted = [row for row in expected if row.startswith("0[")]
        wanted = [row for row in wanted if 20 <= int(row[2 : row.index("]")]) <= 70]
        assert session.rows(target="0[20-70]", states=states) == wanted

        def counts(*, fold):
            found = Counter()
            for job in queries.jobs(session, states=states, fold=fold):
                found[job.name[0], job.state, job.blocked, *job.holds] += job.count
            return found

        assert counts(fold=True) == counts(fold=False)
        history = list(client_of(session).history(fold=True))
        complete = session.rows(elements=True, states="C")
        assert sum(job.elements.total if job.elements else 1 for job in history) == len(complete)
        assert sum(bool(job.elements) for job in history) <= 1


@pytest.fixture(scope="module")
def empty_cluster():
    return Rig([]).cluster


@given(st.text("ab-1*?[]!", min_size=1, max_size=6), st.text("ab-1", min_size=1, max_size=3))
def test_an_array_is_skipped_or_folded_by_name_only_if_its_elements_agree(
    empty_cluster, pattern, name
):
    request = requests.ListJobs(name=pattern)
    prediction = JobFilter(empty_cluster, CALLER, request, "").matches_element_names(name)
    for index in (0, 1, 11, 210):
        matches = fnmatchcase(name, pattern) or fnmatchcase(f"{name}-{index}", pattern)
        assert prediction in (None, matches)


def test_a_later_page_shows_what_has_changed_since_the_first():
    rig = Rig([])
    rig.submit("low", array="0-1499")
    pages = RigSession(rig).pages({"type": "listjobs", "elements": True})
    states = [{row.split("\0")[4] for row in next(pages)["rows"]} for _ in range(2)]
    rig.ask(requests.Hold(["0[]"]))
    assert [*states, {row.split("\0")[4] for row in next(pages)["rows"]}] == [{"Q"}, {"Q"}, {"H"}]


@pytest.mark.parametrize(
    "fields",
    [
        {"layout": "schedule", "states": "QHWRSE", "fold": True},
        {"layout": "facts", "history": True, "ended_after": 1, "fold": True},
        {"layout": "facts", "history": True, "ended_after": 1, "name": "other*"},
        {"layout": "facts", "history": True, "ended_after": 1, "nodes": ["n1"]},
        {"states": "R"},
        {"target": "0[5,9999]"},
    ],
    ids=str,
)
def test_elements_that_get_no_row_cost_nothing(fields):
    def cost(count):
        rig = Rig([2])
        rig.submit("low", array=f"1-{count}")
        rig.submit("low", array=f"1-{count}")
        rig.ask(requests.Delete(["1[]"]))
        session = RigSession(rig)
        session.rows(elements=True, **fields)  # The first listing fills caches.
        return count_operations(lambda: session.rows(elements=True, **fields))

    assert cost(100_000) < 1.2 * cost(10_000)


@pytest.mark.parametrize("target", ["", "0[]", "0[1-99999]"])
def test_a_page_of_an_array_costs_no_more_with_more_gaps(target):
    def cost(count):
        rig = Rig([])
        rig.submit("low", array=f"{scattered(count)}%5")
        rig.ask(requests.Hold(["0[]"], "u", scattered(count // 2)))
        request = {"type": "listjobs", "elements": True, "target": target}
        pages = RigSession(rig).pages(request)
        next(pages)
        next(pages)
        rig.store.job = rig.store.listed_jobs = None  # The record must not be read again.
        return count_operations(lambda: next(pages))

    assert cost(20_000) < 1.5 * cost(2000)


def test_elements_do_not_each_repeat_a_long_list_of_indices():
    rig = Rig([])
    indices = scattered(2000)
    rig.submit("low", array=indices, submit_args=f"-t {indices} job.sh")
    session = RigSession(rig)
    assert f"\0-t {indices} job.sh\0" in session.rows(target="0[]", layout="full")[0]
    assert f"\0-t {indices[:200]}... job.sh\0" in session.rows(target="0[4]", layout="full")[0]


def test_plans_are_shown_while_a_change_of_settings_is_reviewed():
    rig = Rig([1])
    for first in (1000, 2000):
        seconds = range(first, first + 1000)
        rig.ask(requests.SubmitMany([submission("low", f"walltime={limit}") for limit in seconds]))
    rig.send(requests.Configure("set", "RESERVATIONDEPTH 2"))
    assert not rig.cluster.scheduler.has_applied_settings(rig.now.wall)
    assert sum(job.reserved for job in queries.jobs(RigSession(rig))) >= 2


def test_a_page_reads_few_more_jobs_than_it_shows(monkeypatch):
    monkeypatch.setattr(page_budget, "_PAGE_CHARACTERS", 5000)
    rig = Rig([])
    submit_many(rig, 200, held=True)
    submit_many(rig, 100, depend=f"afterok:{':'.join(map(str, range(200)))}")
    read = []
    listed_jobs = rig.store.listed_jobs

    def counting(*arguments):
        found = listed_jobs(*arguments)
        read.extend(found)
        return found

    rig.store.listed_jobs = counting
    assert len(RigSession(rig).rows(layout="full")) == 300
    assert len(read) <= 3 * 300


@pytest.mark.parametrize("page_s", [0, inf])
def test_search_and_trace_miss_nothing_between_pages(monkeypatch, page_s):
    rig = Rig([1])
    submit_many(rig, 70)
    rig.end(0)
    session = RigSession(rig)
    whole_trace = session.ask({"type": "trace", "job": "0"})["lines"]
    monkeypatch.setattr(page_budget, "_PAGE_S", page_s)
    pages = session.pages({"type": "trace", "job": "0"})
    assert [line for page in pages for line in page["lines"]] == whole_trace
    client = client_of(session)
    found = []
    cursor = None
    while not found or cursor is not None:
        jobs, cursor = client.search(limit=9, cursor=cursor)
        found += [job.id for job in jobs]
    assert found == [f"{number}.head" for number in reversed(range(70))]
    assert [job.id for job in client.search(states=["running"])[0]] == ["1.head"]
    assert [job.id for job in client.search("7")[0]] == ["7.head"]


def test_a_page_of_nodes_costs_no_more_on_a_larger_cluster():
    def cost(count):
        rig = Rig([1] * count)
        session = RigSession(rig)
        names = [node.name for node in queries.nodes_without_queues(session)]
        assert names == sorted(rig.sizes)
        survey = {"type": "survey", "topic": "nodes", "resume": 10}
        describe = {"type": "describe", "kind": "node", "resume": "n10"}
        return count_operations(lambda: (session.ask(survey), session.ask(describe)))

    assert cost(2500) < 1.1 * cost(250)


@pytest.fixture(scope="module")
def crowded_rig():
    rig = Rig([1] * 1500)
    rig.ask(requests.Manage("set", "server", [], [("scheduling", "=", "false")]))
    submit_many(rig, 3000)
    submit_many(rig, 3000, held=True)
    rig.ask(requests.Delete([f"{rig.submit('low', array='1-9000')}[]"]))
    return rig


class CountingSession(RigSession):
    """Notes how many objects are alive at each request."""

    def __init__(self, rig):
        super().__init__(rig)
        self.live_objects = []

    def ask(self, fields, request_id=b""):
        # Garbage and Python's free lists would count too, and their size depends on earlier tests.
        gc.collect()
        self.live_objects.append(sys.getallocatedblocks())
        return super().ask(fields, request_id)


@pytest.fixture
def counting_session(crowded_rig):
    gc.freeze()  # Each collection then looks only at the objects that the test has made.
    yield CountingSession(crowded_rig)
    gc.unfreeze()


@pytest.mark.parametrize(
    ("module", "words", "min_lines"),
    [
        (showq, "", 6000),
        (showq, "--xml", 1),
        (showq, "-c -t", 9000),
        (diagnose, "-p", 3000),
        (diagnose, "-q", 3000),
        (diagnose, "-n", 1500),
        (checknode, "ALL", 1500),
        (pbsnodes, "-a", 1500),
        (qselect, "-p 0", 15_000),
        (qstat, "-t", 15_000),
        (main, "history --elements --since all", 9000),
        (main, "history --elements --since all --json", 9000),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)).rpartition(".")[2],
)
def test_a_command_keeps_no_object_for_each_row(
    monkeypatch, tmp_path, counting_session, module, words, min_lines
):
    session = counting_session
    monkeypatch.setattr(module, "Session", lambda: session, raising=False)
    monkeypatch.setattr(Client, "_ask", lambda _, request: session.ask(request))
    monkeypatch.setattr("torsion.commands.common.tables._BATCH_LINES", 100)
    # The server's objects count too, so a first run fills its caches.
    for _ in range(2):
        session.live_objects.clear()
        with open(tmp_path / "output", "w") as output, redirect_stdout(output):
            assert module.main(words.split()) == 0
    assert len((tmp_path / "output").read_text().splitlines()) >= min_lines
    # Keeping the rows would take several objects for each row. The first pages only fill caches.
    later = session.live_objects[3:]
    assert len(later) >= 3 and max(later) - later[0] < 4000
