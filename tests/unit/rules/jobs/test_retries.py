"""Retries, with more memory or time, and arrays that stop after some failures."""

import json

import pytest

from tests.support.scheduling import ENDLESS
from tests.support.shell import HOST
from torsion.pbs.exit_status import OVER_MEMORY, OVER_WALLTIME
from torsion.rules.jobs import waiting_retries

MB = 2**20


def note_starts(site, status_of):
    """Ends every run as `status_of` says, and returns the list that gathers the start orders."""
    orders = []

    def note(order):
        orders.append(order)
        return status_of(order)

    site.end_at_once(note)
    return orders


def test_a_job_has_one_outcome_and_every_attempt_is_recorded(site):
    job = site.qsub(ENDLESS, "-l", "retries=2")
    after_success = site.qsub("true", "-W", f"depend=afterok:{job}")
    after_failure = site.qsub("true", "-W", f"depend=afternotok:{job}")
    for status in (3, 4):
        site.wait(10)
        site.end(job, status=status)
        site.restart()
        assert site.states() == "RHH"
    site.end(job)
    assert site.finished(job)["exit_status"] == site.finished(after_success)["exit_status"] == "0"
    assert site.finished(after_failure)["exit_status"] == "271"

    records = [(kind, fields) for kind, job_id, fields in site.accounting() if job_id == job]
    assert "".join(kind for kind, _ in records) == "QSRSRSE"
    assert [fields["Exit_status"] for kind, fields in records if kind in "RE"] == ["3", "4", "0"]
    assert "retry 2 of 2 after exit status 4" in site.torsion("why", job)
    details = json.loads(site.torsion("show", "--json", job))
    assert [attempt["exit_status"] for attempt in details["attempts"]] == [3, 4, 0]
    assert details["job"]["retries"] == 2


def test_the_last_attempt_gives_the_outcome(site):
    job = site.finished(site.qsub("exit 5", "-l", "retries=3"))
    assert (job["exit_status"], job["start_count"]) == ("5", "4")


def test_each_element_has_retries_of_its_own(site):
    orders = note_starts(site, lambda order: int(order.start_count < order.element))
    array = site.qsub(ENDLESS, "-t", "1-4%1", "-l", "retries=2")
    assert [order.element for order in orders] == [1, 2, 2, 3, 3, 3, 4, 4, 4]
    assert [order.retry_count for order in orders] == [0, 0, 1, 0, 1, 2, 0, 1, 2]
    assert site.finished(array)["comment"].startswith("1 of 4 elements failed")


def test_memory_grows_only_after_running_out_and_within_the_queues_bound(site):
    site.qmgr("set queue batch resources_max.mem = 500mb")
    statuses = iter((OVER_MEMORY, 1, OVER_MEMORY, OVER_MEMORY, OVER_MEMORY, OVER_MEMORY))
    orders = note_starts(site, lambda order: next(statuses))
    job = site.qsub(ENDLESS, "-l", "mem=100mb,retries=5,retry_mem=2")
    given_mb = [order.allocations[0].memory_bytes // MB for order in orders]
    assert given_mb == [100, 200, 200, 400, 500, 500]
    assert site.finished(job)["exit_status"] == str(OVER_MEMORY)
    assert "mem=500mb, the most that it can have" in site.ok("tracejob", job)


def test_memory_grows_no_further_than_the_largest_node(site):
    orders = note_starts(site, lambda order: OVER_MEMORY)
    site.finished(site.qsub(ENDLESS, "-l", "mem=5gb,retries=1,retry_mem=10"))
    assert 5 * 1024 < orders[1].allocations[0].memory_bytes // MB <= 8 * 1024


def test_time_grows_for_only_the_element_that_ran_out(site):
    site.qmgr("set queue batch resources_max.walltime = 200")
    orders = note_starts(site, lambda order: OVER_WALLTIME if order.element == 2 else 0)
    site.finished(site.qsub(ENDLESS, "-t", "1-3%1", "-l", "walltime=100,retries=2,retry_time=1.5"))
    limits = [(order.element, order.walltime_s) for order in orders]
    assert limits == [(1, 100), (2, 100), (2, 150), (2, 200), (3, 100)]


def test_a_retry_with_more_memory_waits_for_it_across_a_restart(site):
    other = site.qsub(ENDLESS, "-l", "mem=4gb")
    array = site.qsub(ENDLESS, "-t", "1", "-l", "mem=3gb,retries=1,retry_mem=2")
    site.end("1[1]", status=OVER_MEMORY)
    site.restart()
    element = site.job("1[1]")
    assert (element["job_state"], element["Resource_List.mem"]) == ("Q", "6gb")
    assert "memory" in element["comment"]
    site.end(other)
    site.end("1[1]")
    assert site.finished(array)["exit_status"] == "0"


def test_an_array_finishes_although_every_element_needs_more_memory(site, monkeypatch):
    monkeypatch.setattr(waiting_retries, "_MAX_RAISED", 3)
    note_starts(site, lambda order: OVER_MEMORY if order.start_count == 1 else 0)
    array = site.qsub(ENDLESS, "-t", "1-40", "-l", "mem=1gb,retries=1,retry_mem=5")
    assert site.finished(array)["exit_status"] == "0"


def test_nothing_is_retried_after_qdel(site):
    running = site.qsub(ENDLESS, "-l", "retries=2")
    waiting = site.qsub(ENDLESS, "-l", "retries=2")
    site.qmgr("set server scheduling = false")
    site.end(waiting, status=1)
    assert site.states() == "RQ"
    site.ok("qdel", running, waiting)
    site.qmgr("set server scheduling = true")
    assert [site.finished(job)["start_count"] for job in (running, waiting)] == ["1", "1"]


def test_qrerun_uses_up_no_retry(site):
    job = site.qsub(ENDLESS, "-l", "retries=1")
    site.ok("qrerun", job)
    site.end(job, status=1)
    site.ok("qrerun", job)
    site.end(job, status=2)
    assert site.finished(job)["exit_status"] == "2"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-r n -l retries=1", "a job with -r n never runs twice"),
        ("-l retries=-1", "retries"),
        ("-l retries=many", "retries"),
        ("-l mem=1gb,retry_mem=2", "it needs retries=N too"),
        ("-l retries=1,retry_mem=2", "it multiplies mem, and the job has none"),
        ("-l retries=1,retry_time=2", "it multiplies walltime, and the job has none"),
        ("-l retries=1,mem=1gb,retry_mem=0.5", "retry_mem"),
        ("-l retries=1,mem=1gb,retry_mem=nan", "retry_mem"),
        ("-l max_failures=3", "it is only for arrays"),
    ],
)
def test_options_that_could_have_no_effect_are_refused(site, options, cause):
    result = site.run("qsub", *options.split(), stdin="true")
    assert result.returncode and cause in result.stderr


def test_qalter_cannot_make_a_job_with_retries_unrerunnable(site):
    job = site.qsub("false", "-h", "-l", "retries=1")
    assert "never runs twice" in site.run("qalter", "-r", "n", job).stderr
    site.ok("qalter", "-l", "retries=2", job)
    site.ok("qrls", job)
    assert site.finished(job)["start_count"] == "3"


def test_a_queues_default_retries_spare_a_job_that_must_not_run_twice(site):
    site.qmgr("set queue batch resources_default.retries = 2")
    assert site.finished(site.qsub("false"))["start_count"] == "3"
    assert site.finished(site.qsub("false", "-r", "n"))["start_count"] == "1"


def test_an_array_stops_after_its_failures_and_lets_running_elements_end(site):
    array = site.qsub(ENDLESS, "-t", "1-1000000", "-l", "max_failures=2,retries=1")
    site.ok("qdel", "0[1]")  # A deletion is no failure, and neither is an attempt that is retried.
    site.end("0[2]", "0[3]", status=1)
    site.end("0[2]", status=1)
    assert site.job("0[1000]")["job_state"] == "Q"
    site.end("0[3]", status=1)
    assert "the array was stopped after 2 failures" in site.finished("0[1000]")["comment"]
    assert site.job("0[4]")["exec_host"].startswith(HOST) and site.states(array) == "R"
    site.end("0[4]", status=1)
    assert site.finished("0[4]")["start_count"] == "1"
    site.end_all()
    site.finished(array)
