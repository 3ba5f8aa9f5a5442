"""`torsion rerun`."""

import json
from itertools import permutations

import pytest

from tests.support.scheduling import ENDLESS


def details_of(site, job):
    return json.loads(site.torsion("show", "--json", job))


def indices_of(site, array):
    return details_of(site, array)["indices"]


def test_a_rerun_has_the_old_request_with_the_changes_and_each_refers_to_the_other(site):
    old = site.qsub("echo one\nfalse", "-N", "fit", "-l", "mem=1gb,walltime=60", "-v", "A=b")
    site.qmgr("set server keep_completed = 0")
    site.restart()
    new = site.torsion("rerun", "fit", "--mem", "2gb", "--hold")
    job = site.job(new)
    assert (job["Job_Name"], job["job_state"]) == ("fit", "H") and "A=b" in job["Variable_List"]
    assert (job["Resource_List.mem"], job["Resource_List.walltime"]) == ("2gb", "00:01:00")
    assert job["Output_Path"].endswith("/fit.o1")
    assert site.torsion("show", "--script", new) == "echo one\nfalse"
    assert details_of(site, old)["reruns"] == [new] and details_of(site, new)["rerun_of"] == old


def test_only_the_failed_elements_run_again_under_their_own_indices_and_rows(site):
    orders = []

    def status_of(order):
        orders.append(order)
        return int(order.run.number == 0 and order.element % 3 == 0)

    site.end_at_once(status_of)
    site.torsion("run", "--param", "x=a,b,c,d,e,f,g", "--limit", "2", "--", "echo", "{x}")
    orders.clear()
    new = site.torsion("rerun", "last", "--failed")
    assert [(order.element, order.row) for order in orders] == [(3, (b"c",)), (6, (b"f",))]
    assert indices_of(site, new) == "3,6%2"
    assert "no failed element" in site.run("torsion", "rerun", new, "--failed").stderr
    assert indices_of(site, site.torsion("rerun", "0[2-4]")) == "2-4%2"
    assert indices_of(site, site.torsion("rerun", "0[3]", "--limit", "1")) == "3%1"


def test_elements_that_were_deleted_or_never_started_count_as_failed(site):
    array = site.qsub(ENDLESS, "-t", "1-1000000")
    site.end("0[2]")
    site.ok("qdel", array)
    assert indices_of(site, site.torsion("rerun", "0[2-4]", "--failed")) == "3-4"
    assert indices_of(site, site.torsion("rerun", array, "--failed")) == "1,5-1000000"


def test_a_pipeline_is_mended_with_its_dependants(site):
    site.end_at_once(lambda order: int((order.run.number, order.element) == (0, 2)))
    align = site.qsub(ENDLESS, "-h", "-t", "1-3")
    count = site.qsub(ENDLESS, "-t", "1-3", "-W", f"depend=aftercorr:{align}")
    report = site.qsub(ENDLESS, "-W", f"depend=afterok:{count}")
    deleted = site.qsub(ENDLESS, "-W", f"depend=afterok:{count}")
    site.ok("qdel", deleted)
    site.ok("qrls", align)
    assert site.finished(report)["exit_status"] == "271"
    assert "--with-dependants" in site.torsion("why", align)

    site.end_at_once(lambda order: None)
    result = site.run("torsion", "rerun", align, "--failed", "--with-dependants")
    assert result.stdout.startswith("4[]") and result.stderr.count("submitted again") == 2
    assert (indices_of(site, "4[]"), indices_of(site, "5[]")) == ("2", "2")
    assert site.states("4[]", "5[]", "6") == "RHH"
    site.end("4[2]")
    assert site.states("5[]", "6") == "RH"
    site.end("5[2]")
    site.end("6")
    assert details_of(site, "6")["rerun_of"] == report

    # What has been mended is not submitted a third time.
    again = site.run("torsion", "rerun", align, "--failed", "--with-dependants")
    assert "submitted again as" not in again.stderr


class Pipeline:
    """Two arrays that `aftercorr` joins, and a total. Some elements of the arrays fail."""

    def __init__(self, site, failing):
        self.failing = set(failing)
        self.successes = []
        self._site = site
        site.end_at_once(self._status_of)
        first = site.qsub(ENDLESS, "-N", "A", "-t", "1-3", "-h")
        second = site.qsub(ENDLESS, "-N", "B", "-t", "1-3", "-W", f"depend=aftercorr:{first}")
        site.qsub(ENDLESS, "-N", "T", "-W", f"depend=afterok:{second}")
        site.ok("qrls", first)

    def mend(self, step, job):
        self.failing.discard(step)
        return self._site.torsion("rerun", job, "--failed", "--with-dependants")

    def _status_of(self, order):
        step = self._site.rig.engine.spec(order.run.number).name + str(order.element or "")
        if step not in self.failing:
            self.successes.append(step)
        return int(step in self.failing)


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("order", permutations(["A1", "A2", "B3"]))
def test_failures_in_several_stages_are_mended_in_any_order_and_nothing_succeeds_twice(
    site, order, by_name
):
    pipeline = Pipeline(site, order)
    for step in order:
        assert site.run("torsion", "wait", "B").returncode and "T" not in pipeline.successes
        pipeline.mend(step, step[0] if by_name else str("AB".index(step[0])))
    assert sorted(pipeline.successes) == ["A1", "A2", "A3", "B1", "B2", "B3", "T"]
    assert pipeline.successes[-1] == "T"
    site.torsion("wait", "A", "B", "T")


def test_failed_goes_by_the_latest_result_of_each_index(site):
    failing = {1, 2, 3}
    site.end_at_once(lambda order: int(order.element in failing))
    array = site.qsub(ENDLESS, "-N", "fit", "-t", "1-4")
    failing.remove(1)
    assert "leaves out 2 elements" in site.run("torsion", "rerun", "0[1]").stderr
    failing.remove(2)
    assert indices_of(site, site.torsion("rerun", "fit", "--failed")) == "2-3"
    site.ok("qdel", site.torsion("rerun", array, "--hold"))
    assert "It has been rerun since" in site.torsion("why", array)
    failing.clear()
    assert indices_of(site, site.torsion("rerun", array, "--failed")) == "3"
    assert "have been rerun" in site.run("torsion", "rerun", array, "--failed").stderr

    assert "--with-reruns includes them" in site.run("torsion", "history", "fit").stderr
    jobs = json.loads(site.torsion("history", "fit", "--with-reruns", "--json"))
    assert [job["id"].partition(".")[0] for job in jobs] == ["1[1]", "2[2]", "4[3]", "0[4]"]


def test_an_aborted_job_is_not_rerun_without_what_it_waited_for(site):
    parent = site.qsub("false")
    child = site.qsub("true", "-W", f"depend=afterok:{parent}")
    assert f"dependency on {parent}" in site.run("torsion", "rerun", child).stderr
    assert site.finished(site.torsion("rerun", child, "-W", "depend="))["exit_status"] == "0"
    site.end_at_once(lambda order: None)
    new_parent = site.torsion("rerun", parent)
    assert site.job(site.torsion("rerun", child))["depend"] == f"afterok:{new_parent}"


def test_only_the_owner_may_rerun_a_job_or_read_its_script(site, alice, bob):
    job = alice.qsub("false")
    for other in (bob, site):
        assert "only a job's owner" in other.run("torsion", "rerun", job).stderr
    assert bob.run("torsion", "show", "--script", job).returncode
    assert "you have no jobs" in bob.run("torsion", "rerun", "last").stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--failed", "has succeeded"),
        ("--limit 2", "only an array"),
        ("--resume", "not one of your sweeps"),
        ("--mem 2gb", "mem"),
        ("-q nowhere", "nowhere"),
    ],
)
def test_a_rerun_is_checked_as_a_new_job_is(site, options, cause):
    site.qmgr("set queue batch resources_max.mem = 1gb")
    job = site.qsub("true")
    result = site.run("torsion", "rerun", job, *options.split())
    assert result.returncode and cause in result.stderr and len(site.jobs()) == 1
