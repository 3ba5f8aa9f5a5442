import pytest

from tests.support.shell import HOST, wait_until

GATED = """#!/bin/sh
cd "$PBS_O_WORKDIR"; touch began-$PBS_ARRAYID
until [ -e gate ]; do sleep 0.05; done
"""


def began(cluster):
    return sorted(int(path.name.partition("-")[2]) for path in cluster.work.glob("began-*"))


@pytest.mark.parametrize(
    ("request_text", "indices"), [("3", [3]), ("1,3,7-9", [1, 3, 7, 8, 9]), ("0-9:4", [0, 4, 8])]
)
def test_each_element_runs_once_under_its_own_name(cluster, request_text, indices):
    script = "echo $PBS_ARRAYID $PBS_JOBID $PBS_JOBNAME"
    job = cluster.qsub(script, "-N", "arr", "-j", "oe", "-t", request_text, "-W", "block=true")
    assert job == f"0[].{HOST}"
    assert {path.name: path.read_text() for path in cluster.work.iterdir()} == {
        f"arr.o0-{index}": f"{index} 0[{index}].{HOST} arr-{index}\n" for index in indices
    }
    assert list(cluster.jobs("-t")) == [f"0[{index}].{HOST}" for index in indices]


def test_the_limit_holds_and_a_deleted_array_starts_nothing_more(cluster):
    job = cluster.qsub(GATED, "-t", "0-1000%2")
    wait_until(lambda: began(cluster) == [0, 1])
    assert (cluster.states(job), cluster.states("-t", job)) == ("R", "RR" + "H" * 999)
    third = cluster.job("0[2]")
    assert (third["Hold_Types"], third["job_array_id"]) == ("l", "2")
    assert "2 elements at a time" in third["comment"]

    cluster.ok("qdel", "0[0]")
    wait_until(lambda: began(cluster) == [0, 1, 2])
    cluster.ok("qdel", "0")
    cluster.wait_for(job)
    assert cluster.states("-t", job) == "C" * 1001
    assert began(cluster) == [0, 1, 2]


def test_elements_are_held_released_and_deleted_by_range(cluster):
    cluster.qmgr("set server scheduling = false")
    job = cluster.qsub(GATED, "-t", "1,3,7-9")
    cluster.ok("qdel", "-t", "7-8", job)
    cluster.ok("qhold", "-t", "1", job)
    assert cluster.states("-t") == "HQCCQ"
    cluster.ok("qhold", job)
    assert (cluster.states("-t"), cluster.states()) == ("HHCCH", "H")
    cluster.ok("qrls", "0[9]")
    cluster.open_gate()
    cluster.qmgr("set server scheduling = true")
    wait_until(lambda: cluster.states("-t") == "HHCCC")
    cluster.ok("qrls", job)
    assert cluster.wait_for(job)["exit_status"] == "271"
    assert began(cluster) == [1, 3, 9]
    assert cluster.run("qdel", "0[99]").stderr == "qdel: nonexistent job id: 0[99]\n"


def test_a_huge_array_is_one_record(cluster):
    job = cluster.qsub("true", "-h", "-t", "1-5000000")
    assert cluster.states("0[4999999]") == "H"
    cluster.ok("qdel", job)
    assert cluster.states("0[4999999]", job) == "CC"
    assert len(cluster.accounting()) == 2


def test_blocking_on_an_array_returns_its_first_failure(cluster):
    result = cluster.run(
        "qsub", "-t", "0-5", "-W", "block=true", stdin="exit $((PBS_ARRAYID / 3 * PBS_ARRAYID))"
    )
    assert (result.returncode, result.stdout) == (3, f"0[].{HOST}\n")
    assert "3 of 6 elements failed" in result.stderr
    assert cluster.states("-t") == "C" * 6


def test_blocking_on_a_job_that_is_deleted_fails(cluster):
    waiting = cluster.spawn("sh", "-c", "echo true | qsub -h -W block=true")
    cluster.ok("qdel", waiting.stdout.readline().strip())
    assert "Job deleted at request of" in waiting.communicate()[1]
    assert waiting.returncode == 1


def test_each_condition_is_met_or_ends_the_job_with_the_reason(cluster):
    good, bad = cluster.qsub("true", "-h"), cluster.qsub("false", "-h")
    expected = {
        f"afterok:{good}": "0",
        f"afterok:{bad}": "271",
        f"afterok:{good}:{bad}": "271",
        f"afternotok:{good}": "271",
        f"afternotok:{bad}": "0",
        f"afterok:{good},afterany:{bad}": "0",
        f"after:{bad}": "0",
    }
    early = {depend: cluster.qsub("true", "-W", f"depend={depend}") for depend in expected}
    first = cluster.job(early[f"afterok:{good}"])
    assert (first["job_state"], first["Hold_Types"], first["depend"]) == (
        "H",
        "s",
        f"afterok:{good}",
    )
    assert first["comment"] == f"Not Running: it waits for afterok:{good}"
    cluster.ok("qrls", good, bad)
    assert {key: cluster.wait_for(job)["exit_status"] for key, job in early.items()} == expected
    comment = cluster.job(early[f"afterok:{bad}"])["comment"]
    assert comment.startswith(f"Job deleted as result of dependency on job {bad}")

    # The same, long after the parents have left the listing and the server's memory.
    cluster.qmgr("set server keep_completed = 0")
    cluster.kill("pbs_server")
    cluster.up()
    late = {depend: cluster.qsub("true", "-W", f"depend={depend}") for depend in expected}
    assert {key: cluster.wait_for(job)["exit_status"] for key, job in late.items()} == expected
    assert len(cluster.accounting("A")) == 6


def test_a_job_waits_for_a_whole_array_and_a_plain_job(cluster):
    array, plain = cluster.qsub(GATED, "-t", "1-6%2"), cluster.qsub("true", "-h")
    script = 'ls "$PBS_O_WORKDIR"/began-* | wc -l'
    child = cluster.qsub(
        script, "-o", "n", "-W", f"depend=afterokarray:{array}", "-W", "depend=afterok:1"
    )
    handler = cluster.qsub("true", "-W", f"depend=afternotokarray:{array}")
    cluster.open_gate()
    assert cluster.wait_for(handler)["exit_status"] == "271"
    assert cluster.job(child)["depend"] == f"afterok:{plain}"
    cluster.ok("qrls", plain)
    cluster.wait_for(child)
    assert (cluster.work / "n").read_text().strip() == "6"


def test_a_job_can_depend_on_one_element(cluster):
    array = cluster.qsub("exit $PBS_ARRAYID", "-h", "-t", "0-2")
    children = [cluster.qsub("true", "-W", f"depend=afterok:0[{index}]") for index in range(3)]
    whole = cluster.qsub("true", "-t", "1-2", "-W", f"depend=afterokarray:{array}")
    cluster.ok("qrls", "-t", "0-1", array)
    assert [cluster.wait_for(child)["exit_status"] for child in children[:2]] == ["0", "271"]
    assert cluster.wait_for(cluster.qsub("true", "-W", "depend=afterok:0[0]"))["exit_status"] == "0"
    assert cluster.states(children[2], whole) == "HH"
    cluster.ok("qdel", "0[2]")
    assert cluster.states("-t", children[2], whole) == "CCC"


def test_after_is_met_while_the_parent_still_runs(cluster):
    parent, _ = cluster.start_gated()
    assert (
        cluster.wait_for(cluster.qsub("true", "-W", f"depend=after:{parent}"))["exit_status"] == "0"
    )
    assert cluster.states(parent) == "R"


def test_deleting_the_head_of_a_chain_ends_it_all(cluster):
    chain = [cluster.qsub("true", "-h")]
    for _ in range(2):
        chain.append(cluster.qsub("true", "-W", f"depend=afterok:{chain[-1]}"))
    cluster.ok("qdel", chain[0])
    assert cluster.states() == "CCC"
    assert chain[1] in cluster.job(chain[2])["comment"]
    assert cluster.accounting("S") == []


def test_a_dependency_may_list_elements_within_its_brackets(cluster):
    array = cluster.qsub("true", "-t", "1-7", "-h").partition("[")[0]
    child = cluster.qsub("true", "-W", f"depend=afterok:{array}[1,3-7:2],afterany:{array}[2]")
    cluster.ok("qrls", "-t", "1-3,5,7", array)
    assert cluster.wait_for(child)["exit_status"] == "0"


def test_elements_that_have_started_keep_the_resources_that_they_got(cluster):
    array = cluster.qsub("true", "-t", "1-2", "-h", "-l", "ncpus=1")
    first, second = (array.replace("[]", f"[{index}]") for index in (1, 2))
    cluster.ok("qrls", first)
    cluster.wait_for(first)
    cluster.ok("qalter", "-l", "ncpus=2", array)
    cluster.ok("qrls", second)
    assert [cluster.wait_for(it)["Resource_List.ncpus"] for it in (second, first)] == ["2", "1"]
    assert [it["Resource_List.ncpus"] for _, _, it in cluster.accounting("E")] == ["1", "2"]
