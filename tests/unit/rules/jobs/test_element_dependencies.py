"""`aftercorr`, and dependencies with alternatives."""

import pytest

from tests.support.scheduling import ENDLESS
from tests.unit.rules.test_damaged_records import cut_short


def statuses(site, array):
    return [job.get("exit_status", job["job_state"]) for job in site.jobs("-t", array).values()]


def test_each_element_starts_after_its_namesake_and_a_failure_costs_only_that_one(site):
    first = site.qsub(ENDLESS, "-t", "1-3")
    second = site.qsub("true", "-t", "1-3", "-W", f"depend=aftercorr:{first}")
    third = site.qsub("true", "-t", "1-3", "-W", f"depend=aftercorr:{second}")
    assert site.job("1[2]")["comment"] == f"Not Running: it waits for aftercorr:{first}"
    site.end("0[3]")
    assert statuses(site, third) == ["H", "H", "0"]
    site.restart()
    site.end("0[2]", status=1)
    assert statuses(site, third) == ["H", "271", "0"]
    assert f"it depends on job {first}" in site.torsion("why", "1[2]")
    site.end("0[1]")
    assert statuses(site, second) == statuses(site, third) == ["0", "271", "0"]
    assert not site.rig.cluster.dependencies


def test_an_array_that_has_ended_can_still_be_followed(site):
    first = site.qsub("exit $PBS_ARRAYID", "-t", "0-2")
    site.qmgr("set server keep_completed = 0")
    site.restart()
    second = site.qsub("true", "-t", "0-2", "-W", f"depend=aftercorr:{first}")
    assert statuses(site, second) == ["0", "271", "271"]


def test_namesakes_are_matched_by_index_and_not_by_position(site):
    site.end_at_once(lambda order: int((order.run.number, order.element) == (0, 6)))
    first = site.qsub(ENDLESS, "-h", "-t", "0-20:2")
    second = site.qsub(ENDLESS, "-t", "2-14:4", "-W", f"depend=aftercorr:{first}")
    site.ok("qrls", first)
    assert statuses(site, second) == ["0", "271", "0", "0"]


def test_a_namesake_that_is_retried_is_judged_by_its_last_attempt(site):
    site.end_at_once(lambda order: int(order.run.number == 0 and order.start_count == 1))
    first = site.qsub(ENDLESS, "-h", "-t", "1-2", "-l", "retries=1")
    second = site.qsub(ENDLESS, "-t", "1-2", "-W", f"depend=aftercorr:{first}")
    site.ok("qrls", first)
    assert statuses(site, second) == ["0", "0"]


def test_a_million_elements_are_followed_and_aborted_as_ranges(site):
    first = site.qsub(ENDLESS, "-t", "1-1000000")
    second = site.qsub(ENDLESS, "-t", "1-1000000", "-W", f"depend=aftercorr:{first}")
    site.ok("qdel", "-t", "1001-1000000", first)
    assert len(site.rig.cluster.jobs[1].array.waiting) == 1000
    assert len(site.rig.store.history(0, 1000)) < 30
    site.ok("qdel", first)
    assert site.finished(second)["exit_status"] == "271"


def test_qrls_does_not_lift_the_dependency_and_qalter_does(site):
    first = site.qsub("true", "-h", "-t", "1-2")
    second = site.qsub("true", "-h", "-t", "1-2", "-W", f"depend=aftercorr:{first}")
    site.run("qrls", "-h", "uso", second)
    assert statuses(site, second) == ["H", "H"]
    site.ok("qalter", "-W", "depend=", second)
    assert statuses(site, second) == ["0", "0"]


def test_an_element_does_not_wait_for_a_namesake_whose_record_was_lost(site):
    first = site.qsub(ENDLESS, "-t", "1-9")
    second = site.qsub("true", "-t", "1-9", "-W", f"depend=aftercorr:{first}")
    for table in ("jobs", "specs"):
        cut_short(site.rig, table, "number = 0")
    site.restart()
    site.end("0[1]", "0[2]", "0[3]", "0[4]")
    assert statuses(site, second) == 4 * ["0"] + 5 * ["271"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-W depend=aftercorr:0", "array"),
        ("-t 1-3 -W depend=aftercorr:1", "array"),
        ("-t 1-4 -W depend=aftercorr:0", "4"),
        ("-t 1-3 -W depend=aftercorr:0[2]", "the whole of"),
        ("-t 1-3 -W depend=aftercorr:0?afterok:1", "aftercorr"),
        ("-W depend=afterok:1?", "afterok:1?"),
    ],
)
def test_what_cannot_be_followed_is_refused(site, options, cause):
    site.qsub("true", "-h", "-t", "1-3")
    site.qsub("true", "-h")
    result = site.run("qsub", *options.split(), stdin="true")
    assert result.returncode and cause in result.stderr
    assert len(site.jobs()) == 2


def test_two_arrays_cannot_follow_each_other(site):
    first = site.qsub("true", "-h", "-t", "1-2")
    second = site.qsub("true", "-t", "1-2", "-W", f"depend=aftercorr:{first}")
    assert site.run("qalter", "-W", f"depend=aftercorr:{second}", first).returncode


def test_one_alternative_is_enough_and_the_job_is_aborted_only_when_none_is_left(site):
    first, second, third = (site.qsub(ENDLESS) for _ in range(3))
    either = site.qsub("true", "-W", f"depend=afterok:{first}?afterok:{second}")
    neither = site.qsub("true", "-W", f"depend=afterok:{first}?afternotok:{second}")
    both = site.qsub("true", "-W", f"depend=afterok:{first}?afterok:{second},afterok:{third}")
    assert site.job(either)["depend"] == f"afterok:{first}?afterok:{second}"
    site.end(first, status=1)
    site.restart()
    assert site.states(either, neither, both) == "HHH"
    site.end(second)
    assert site.finished(either)["exit_status"] == "0"
    assert site.finished(neither)["exit_status"] == "271"
    assert site.job(both)["depend"] == f"afterok:{third}"
    site.end(third)
    assert site.finished(both)["exit_status"] == "0"


def test_an_element_may_follow_either_of_two_namesakes(site):
    failing = {(0, 1), (0, 2), (1, 2), (1, 3)}
    site.end_at_once(lambda order: int((order.run.number, order.element) in failing))
    first, second = (site.qsub(ENDLESS, "-h", "-t", "1-4") for _ in range(2))
    either = site.qsub("true", "-t", "1-4", "-W", f"depend=aftercorr:{first}?aftercorr:{second}")
    both = site.qsub("true", "-t", "1-4", "-W", f"depend=aftercorr:{first}:{second}")
    site.ok("qrls", first)
    assert statuses(site, either) == ["H", "H", "0", "0"]
    site.ok("qrls", second)
    assert statuses(site, either) == ["0", "271", "0", "0"]
    assert statuses(site, both) == ["271", "271", "271", "0"]


def test_a_follower_is_not_routed_into_the_last_places_that_its_parent_needs(site):
    site.qmgr("create queue narrow enabled = true, started = true, max_queuable = 2")
    site.qmgr("create queue entry queue_type = route, route_destinations = narrow")
    site.qmgr("set queue entry enabled = true, started = true")
    first = site.qsub("true", "-h", "-t", "1-2")
    second = site.qsub("true", "-t", "1-2", "-W", f"depend=aftercorr:{first}")
    for array in (second, first):
        site.ok("qmove", "entry", array)
    site.ok("qrls", first)
    assert statuses(site, second) == ["0", "0"]
