"""The counts, searches and maps behind the dashboard agree with each other and with qstat."""

from collections import Counter

import pytest

from tests.support.shell import HOST
from torsion import PbsError
from torsion.model.clock import period_of
from torsion.protocol.api_types import STATES

OUTCOMES = ("succeeded", "failed", "deleted")


def short_ids(jobs):
    return [job.id.partition(".")[0] for job in jobs]


def search(site, text="", limit=1000, **filters):
    """Returns the matches of all pages."""
    jobs, cursor = site.call("search", text, elements=True, limit=limit, **filters)
    while cursor:
        more, cursor = site.call(
            "search", text, elements=True, limit=limit, cursor=cursor, **filters
        )
        jobs += more
    return jobs


def count_found(site, **filters):
    return sum(job.matches for job in search(site, **filters))


def outcome_counts(site, since):
    """Returns the counts from the stored totals, and checks every other source against them."""
    total = site.call("usage", since=since).total
    counts = [getattr(total, outcome) for outcome in OUTCOMES]
    history = Counter(job.outcome for job in site.call("history", since=since))
    assert counts == [history[outcome] for outcome in OUTCOMES]
    assert counts == [count_found(site, outcomes=[each], since=since) for each in OUTCOMES]
    return counts


def test_succeeded_failed_and_deleted_are_different_and_survive_a_restart(site):
    since = period_of(site.now)
    site.qsub("true")
    site.qsub("exit 3")
    held, running = site.qsub("work", "-h"), site.qsub("work")
    site.qsub("work", "-W", f"depend=afterok:{running}")
    site.ok("qdel", held, running)
    assert outcome_counts(site, since) == [1, 1, 3]
    site.restart()
    assert outcome_counts(site, since) == [1, 1, 3]
    assert site.torsion("usage").splitlines()[1].split()[1:4] == ["5", "1", "3"]
    for option, count in (("--failed", 1), ("--deleted", 3)):
        assert site.torsion("history", option).split().count(option[2:]) == count
    assert len(site.torsion("history", "--failed", "--deleted").splitlines()) == 1 + 4


def test_a_job_that_something_else_terminated_has_failed(site):
    site.end(site.qsub("work"), status=271)
    assert site.call("job", "0").outcome == "failed"
    assert "nobody deleted it" in site.torsion("why", "0")


def test_an_array_with_failures_and_a_deletion_has_failed(site):
    site.qsub("work", "-t", "1-6")
    site.ok("qdel", "0[1]", "0[6]")
    site.end("0[2]", "0[3]", "0[4]", status=3)
    site.end("0[5]")
    array = site.call("job", "0[]")
    counts = array.elements
    assert (array.outcome, counts.succeeded, counts.failed, counts.deleted) == ("failed", 1, 3, 2)
    assert "3 of 6 elements failed and 2 were deleted" in array.reason
    assert "(1 succeeded, 3 failed, 2 deleted)" in site.torsion("why", "0[]")
    groups = [(group.outcome, group.indices) for group in site.call("why", "0[]").failures]
    assert groups == [("failed", "2-4"), ("deleted", "1"), ("deleted", "6")]
    assert short_ids(site.call("elements", "0[]", outcomes=["deleted"])) == ["0[1]", "0[6]"]


def test_deleted_elements_keep_the_time_of_their_deletion(site):
    site.qsub("work", "-h", "-t", "1-100")
    site.ok("qdel", "-t", "1-30", "0[]")
    first_at = site.now
    site.wait(7200)
    site.ok("qdel", "-t", "31-50", "0[]")
    assert site.call("job", "0[1]").ended_at == first_at
    assert outcome_counts(site, period_of(site.now)) == [0, 0, 20]
    assert outcome_counts(site, period_of(first_at)) == [0, 0, 50]
    assert [group.indices for group in site.call("why", "0[]").failures] == ["1-50"]


def test_an_array_that_is_cut_short_again_and_again_keeps_a_small_record(site):
    since = period_of(site.now)
    site.qsub("work", "-h", "-t", "1-200")
    for index in range(1, 121):
        site.call("delete", f"0[{index}]")
        site.wait(900)
    assert len(site.rig.cluster.jobs[0].array.cancellations) == 100
    assert outcome_counts(site, since) == [0, 0, 120]
    assert outcome_counts(site, since + 50 * 900) == [0, 0, 70]


def test_each_count_of_a_state_agrees_with_qstat_and_with_its_list(make_site):
    site = make_site({HOST: 6})
    site.ok("qsig", "-s", "suspend", site.qsub("work"))
    site.qsub("work", "-t", "1-40%2")
    site.qsub("work", "-t", "1-200")
    site.ok("qsig", "-s", "suspend", "2[1]")
    site.ok("qhold", "-t", "50-53", "2[]")
    site.qsub("work", "-a", "203001010000", "-t", "1-3")
    site.qsub("work", "-W", "depend=afterok:0")
    letters = Counter(site.states("-t"))
    assert letters == {"R": 6, "Q": 191, "H": 43, "W": 3, "S": 2}
    counts = site.call("counts")
    for letter in "QHWRSE":
        state = STATES[letter]
        assert getattr(counts, state) == count_found(site, states=[state]) == letters[letter]
    (array,) = search(site, states=["queued"])
    assert len(site.call("elements", array.id, states=["queued"])) == array.matches == 191
    assert count_found(site) == letters.total()


def test_a_user_who_may_see_no_other_jobs_gets_only_figures_of_their_own(site, alice):
    site.qmgr("set server query_other_jobs = false")
    site.qsub("false")
    site.qsub("work", "-N", "secret")
    alice.qsub("false", "-t", "1-2")
    for _ in range(40):
        alice.qsub("work", "-h")
    counts = alice.call("counts")
    assert (counts.only_own, counts.running, counts.held) == (True, 0, 40)
    assert outcome_counts(alice, period_of(site.now)) == [0, 2, 0]
    (job,) = alice.call("node", HOST).jobs
    assert (job.id, job.name, job.user, job.slots) == ("", "", "", 1)


@pytest.mark.parametrize("limit", [1, 7, 1000])
def test_elements_are_found_by_node_outcome_name_and_id(make_site, limit):
    site = make_site({"n1": 1, "n10": 1})
    site.end_at_once(lambda order: 1 if (order.element or 0) % 10 == 3 else 0)
    site.qsub("work", "-N", "fit", "-t", "1-150")
    site.qsub("work", "-l", "nodes=n1")
    everything = site.call("history")
    on_n1 = [job for job in everything if job.nodes == ["n1"]]
    assert 1 < len(on_n1) < len(everything)
    wanted = short_ids([on_n1[-1], *on_n1[:-1]])
    assert short_ids(search(site, node="n1", limit=limit)) == wanted
    assert short_ids(search(site, "n1", limit=limit)) == wanted
    failed_there = [job for job in everything if job.outcome == "failed" and job.nodes == ["n10"]]
    found = search(site, node="n10", outcomes=["failed"], limit=limit)
    assert short_ids(found) == short_ids(failed_there)
    assert count_found(site, outcomes=["failed"], since=site.now - 1, limit=limit) == 15
    for text in ("fit-13", "FIT-13", "0[13]", f"0[13].{HOST}"):
        assert short_ids(search(site, text, limit=limit)) == ["0[13]"]
    assert short_ids(search(site, "fit-")) == ["0[]"]
    assert search(site, "fit-151") == search(site, "fit-13", outcomes=["succeeded"]) == []


def test_a_wrong_filter_is_refused_by_name(site):
    for options in ({"outcomes": ["lost"]}, {"cursor": "x"}):
        with pytest.raises(PbsError, match=r"'lost' is not one of|'x' is not the cursor"):
            site.call("search", **options)


@pytest.mark.parametrize(("indices", "cell_count"), [("1-9:2,50", 6), ("1-1000000", 1000)])
def test_a_map_covers_every_element_once(site, indices, cell_count):
    site.qsub("work", "-t", indices)
    site.end("0[1]", status=1)
    site.end("0[3]")
    site.ok("qdel", "0[5]")
    cells = site.call("element_map", "0[]")
    whole = site.call("job", "0[]").elements
    assert len(cells) == cell_count and cells[0].elements.failed == 1
    for field in ("total", "waiting", "running", *OUTCOMES):
        assert sum(getattr(cell.elements, field) for cell in cells) == getattr(whole, field)


def test_dependencies_are_shown_in_both_directions_even_when_they_are_met(site):
    done, running = site.qsub("true"), site.qsub("work")
    child = site.qsub("work", "-W", f"depend=afterok:{done},afterany:{running}")

    def parents():
        return [
            (each.id, each.condition, each.is_met) for each in site.call("show", child).depends_on
        ]

    assert parents() == [(done, "afterok", True), (running, "afterany", False)]
    assert site.call("show", running).dependants == [child]
    site.ok("qalter", "-W", f"depend=afterok:{running}", child)
    site.end(running)
    assert parents() == [(running, "afterok", True)]


def test_history_with_reruns_filters_the_latest_results(make_site):
    site = make_site({"bad": 2, "good": 2})
    site.qsub("work", "-t", "1-2", "-l", "nodes=bad")
    site.end("0[1]", "0[2]", status=1)
    site.torsion("rerun", "0[1]", "-l", "nodes=good")
    site.end("1[1]")
    for filters in ({"nodes": ["bad"]}, {"failed": True}):
        assert short_ids(site.call("history", job_id="0[]", with_reruns=True, **filters)) == [
            "0[2]"
        ]


@pytest.mark.parametrize(("join", "suffix"), [("oe", ".o0"), ("eo", ".e0")])
def test_joined_streams_name_only_the_file_that_exists(site, join, suffix):
    job = site.call("job", site.qsub("false", "-j", join))
    assert job.output_path == job.error_path and job.error_path.endswith(suffix)
    assert f"STDIN{suffix}." in site.torsion("why", "0")
