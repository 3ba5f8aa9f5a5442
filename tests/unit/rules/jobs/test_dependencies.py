"""Jobs that wait for other jobs."""

from tests.support.scheduling import ENDLESS


def test_each_condition_is_met_or_ends_the_job_with_the_reason(site):
    good, bad = site.qsub("true", "-h"), site.qsub("false", "-h")
    expected = {
        f"afterok:{good}": "0",
        f"afterok:{bad}": "271",
        f"afterok:{good}:{bad}": "271",
        f"afternotok:{good}": "271",
        f"afternotok:{bad}": "0",
        f"afterok:{good},afterany:{bad}": "0",
        f"after:{bad}": "0",
    }
    early = {depend: site.qsub("true", "-W", f"depend={depend}") for depend in expected}
    first = site.job(early[f"afterok:{good}"])
    assert (first["job_state"], first["Hold_Types"]) == ("H", "s")
    assert first["depend"] == f"afterok:{good}"
    assert first["comment"] == f"Not Running: it waits for afterok:{good}"
    site.ok("qrls", good, bad)
    assert {key: site.finished(job)["exit_status"] for key, job in early.items()} == expected
    comment = site.job(early[f"afterok:{bad}"])["comment"]
    assert comment.startswith(f"Job deleted as result of dependency on job {bad}")

    # The results are the same after the parents have left the listing and the server's memory.
    site.qmgr("set server keep_completed = 0")
    site.restart()
    late = {depend: site.qsub("true", "-W", f"depend={depend}") for depend in expected}
    assert {key: site.finished(job)["exit_status"] for key, job in late.items()} == expected
    assert len(site.accounting("A")) == 6


def test_a_job_waits_for_a_whole_array_and_a_plain_job(site):
    array, plain = site.qsub(ENDLESS, "-t", "1-6%2"), site.qsub("true", "-h")
    child = site.qsub("true", "-W", f"depend=afterokarray:{array}", "-W", "depend=afterok:1")
    handler = site.qsub("true", "-W", f"depend=afternotokarray:{array}")
    site.end_all()
    assert site.finished(handler)["exit_status"] == "271"
    assert site.job(child)["depend"] == f"afterok:{plain}"
    site.ok("qrls", plain)
    site.finished(child)
    of_array = [kind for kind, job_id, _ in site.accounting() if job_id.startswith("0[")]
    assert of_array.count("S") == 6 and site.accounting("S")[-1][1] == child


def test_a_job_can_depend_on_one_element(site):
    array = site.qsub("exit $PBS_ARRAYID", "-h", "-t", "0-2")
    children = [site.qsub("true", "-W", f"depend=afterok:0[{index}]") for index in range(3)]
    whole = site.qsub("true", "-t", "1-2", "-W", f"depend=afterokarray:{array}")
    site.ok("qrls", "-t", "0-1", array)
    assert [site.finished(child)["exit_status"] for child in children[:2]] == ["0", "271"]
    assert site.finished(site.qsub("true", "-W", "depend=afterok:0[0]"))["exit_status"] == "0"
    assert site.states(children[2], whole) == "HH"
    site.ok("qdel", "0[2]")
    assert site.states("-t", children[2], whole) == "CCC"


def test_after_is_met_while_the_parent_still_runs(site):
    parent = site.qsub(ENDLESS)
    assert site.finished(site.qsub("true", "-W", f"depend=after:{parent}"))["exit_status"] == "0"
    assert site.states(parent) == "R"


def test_deleting_the_head_of_a_chain_ends_it_all(site):
    chain = [site.qsub("true", "-h")]
    for _ in range(2):
        chain.append(site.qsub("true", "-W", f"depend=afterok:{chain[-1]}"))
    site.ok("qdel", chain[0])
    assert site.states() == "CCC"
    assert chain[1] in site.job(chain[2])["comment"]
    assert site.accounting("S") == []


def test_a_dependency_may_list_elements_within_its_brackets(site):
    array = site.qsub("true", "-t", "1-7", "-h").partition("[")[0]
    child = site.qsub("true", "-W", f"depend=afterok:{array}[1,3-7:2],afterany:{array}[2]")
    site.ok("qrls", "-t", "1-3,5,7", array)
    assert site.finished(child)["exit_status"] == "0"


def test_before_makes_other_jobs_wait_and_on_counts_them(site):
    last = site.qsub("true", "-W", "depend=on:2")
    assert "2 more jobs" in site.job(last)["comment"]
    first = site.qsub(ENDLESS, "-W", f"depend=beforeok:{last}")
    assert site.job(first)["depend"] == f"beforeok:{last}"
    site.restart()
    assert site.job(last)["depend"] == f"on:1,afterok:{first}"
    site.finished(site.qsub("exit 1", "-W", f"depend=beforenotok:{last},after:{first}"))
    assert site.states(last) == "H"
    site.end_all()
    assert site.finished(last)["exit_status"] == "0"


def test_a_before_that_cannot_be_met_ends_a_job_and_says_why(site):
    child = site.qsub("true", "-W", "depend=on:1")
    both_ways = site.run("qsub", "-W", "depend=beforeok:0,afterok:0", stdin="true")
    assert (both_ways.returncode, "wait for itself" in both_ways.stderr) == (208, True)
    failing = site.qsub("exit 1", "-W", f"depend=beforeok:{child}")
    assert f"dependency on job {failing}" in site.finished(child)["comment"]
    late = site.qsub("true", "-W", f"depend=before:{failing}")
    assert site.finished(late)["comment"].endswith("it has started already")


def test_a_count_of_an_arrays_elements_can_be_awaited(site):
    array = site.qsub(ENDLESS, "-t", "1-4")
    forms = ("afterokarray:{}[2]", "afternotokarray:{}[1]", "afterokarray:{}[4]", "afterok:0[1-2]")
    children = [site.qsub("true", "-W", f"depend={form.format(array)}") for form in forms]
    site.end("0[1]", "0[2]")
    site.end("0[3]", status=1)
    assert [site.finished(job)["exit_status"] for job in children] == ["0", "0", "271", "0"]
    assert site.states(array) == "R"


def test_a_failure_handler_of_an_array_that_succeeds_ends_with_the_reason(site):
    array = site.qsub("true", "-h", "-t", "1-3")
    ok = site.qsub("true", "-W", f"depend=afterokarray:{array}")
    handler = site.qsub("true", "-W", f"depend=afternotokarray:{array}")
    site.ok("qrls", array)
    assert site.finished(ok)["exit_status"] == "0"
    assert site.finished(handler)["comment"].endswith("it succeeded")


def test_qalter_replaces_dependencies(site):
    first, second = site.qsub("true", "-h"), site.qsub("true", "-h")
    child = site.qsub("true", "-W", f"depend=afterok:{first}")
    site.ok("qalter", "-W", f"depend=afterok:{second}", child)
    site.ok("qdel", first)
    assert site.states(child) == "H"
    site.ok("qalter", "-W", "depend=", child)
    assert site.finished(child)["exit_status"] == "0"
