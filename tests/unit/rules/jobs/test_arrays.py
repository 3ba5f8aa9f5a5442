"""Arrays: their slot limits, and the ways to name their elements."""

import re

from tests.support.scheduling import ENDLESS
from tests.support.shell import HOST


def started_indices(site):
    """Returns the indices of the elements that have started."""
    job_ids = [job_id for _, job_id, _ in site.accounting("S")]
    return sorted(int(re.search(r"\[(\d+)\]", job_id)[1]) for job_id in job_ids)


def test_the_limit_holds_and_a_deleted_array_starts_nothing_more(site):
    job = site.qsub(ENDLESS, "-t", "0-1000%2")
    assert started_indices(site) == [0, 1]
    assert (site.states(job), site.states("-t", job)) == ("R", "RR" + "H" * 999)
    third = site.job("0[2]")
    assert (third["Hold_Types"], third["job_array_id"]) == ("l", "2")
    assert "2 elements at a time" in third["comment"]

    site.ok("qdel", "0[0]")
    assert started_indices(site) == [0, 1, 2]
    site.ok("qdel", "0")
    site.finished(job)
    assert site.states("-t", job) == "C" * 1001
    assert started_indices(site) == [0, 1, 2]


def test_elements_are_held_released_and_deleted_by_range(site):
    site.qmgr("set server scheduling = false")
    job = site.qsub(ENDLESS, "-t", "1,3,7-9")
    site.ok("qdel", "-t", "7-8", job)
    site.ok("qhold", "-t", "1", job)
    assert site.states("-t") == "HQCCQ"
    site.ok("qhold", job)
    assert (site.states("-t"), site.states()) == ("HHCCH", "H")
    site.ok("qrls", "0[9]")
    site.qmgr("set server scheduling = true")
    site.end_all()
    assert site.states("-t") == "HHCCC"
    site.ok("qrls", job)
    site.end_all()
    assert site.finished(job)["exit_status"] == "271"
    assert started_indices(site) == [1, 3, 9]
    assert site.run("qdel", "0[99]").stderr == "qdel: nonexistent job id: 0[99]\n"


def test_a_huge_array_is_one_record(site):
    job = site.qsub("true", "-h", "-t", "1-5000000")
    assert site.states("0[4999999]") == "H"
    site.ok("qdel", job)
    assert site.states("0[4999999]", job) == "CC"
    assert len(site.accounting()) == 2


def test_elements_that_have_started_keep_the_resources_that_they_got(site):
    array = site.qsub("true", "-t", "1-2", "-h", "-l", "ncpus=1")
    first, second = (array.replace("[]", f"[{index}]") for index in (1, 2))
    site.ok("qrls", first)
    site.finished(first)
    site.ok("qalter", "-l", "ncpus=2", array)
    site.ok("qrls", second)
    assert site.finished(second)["Resource_List.ncpus"] == "2"
    assert site.finished(first)["Resource_List.ncpus"] == "1"
    assert [fields["Resource_List.ncpus"] for _, _, fields in site.accounting("E")] == ["1", "2"]


def test_an_array_is_addressed_whole_by_element_by_range_or_by_number(site):
    site.qmgr("set server scheduling = false")
    site.qsub("true", "-J", "1-9")
    site.ok("qdel", "0[1]", f"0[2-3].{HOST}")
    site.ok("qhold", "0[5,7-8]")
    site.ok("qrls", "-t", "8", "0")
    assert site.states("-t", "0") == "CCCQHQHQQ"
    assert site.states("0[3-5]") == "CQH"
    site.ok("qdel", "0")
    assert site.states("0[]") == "C"
