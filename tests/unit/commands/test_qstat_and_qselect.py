"""Listing and selecting jobs."""

from tests.support.shell import HOST
from torsion.daemon.own_user import own_account

USER, _, GROUP, _, _ = own_account()


def test_the_table_has_torques_columns(site):
    assert site.ok("qstat") == site.ok("qstat", "-f") == ""
    site.qsub("exit 0", "-N", "done")
    site.qsub("true", "-h", "-N", "a_very_long_job_name_that_is_cut")
    site.qsub("true", "-h", "-N", "arr", "-t", "1-3")
    done, cut, array = (f"{name}.{HOST}"[:25] for name in ("0", "1", "2[]"))
    assert site.ok("qstat") == (
        "Job ID                    Name             User            Time Use S Queue\n"
        "------------------------- ---------------- --------------- -------- - -----\n"
        f"{done:26} done             {USER:15.15} 00:00:00 C batch          \n"
        f"{cut:26} ...e_that_is_cut {USER:15.15}        0 H batch          \n"
        f"{array:26} arr              {USER:15.15}        0 H batch          \n"
    )
    assert site.ok("qstat", "batch") == site.ok("qstat", f"@{HOST}") == site.ok("qstat")


def test_unknown_jobs_get_torques_errors_and_the_rest_are_served(site):
    site.qsub("true", "-h")
    result = site.run("qstat", "9999", "0")
    assert (result.returncode, len(result.stdout.splitlines())) == (153, 3)
    assert result.stderr == f"qstat: Unknown Job Id Error 9999.{HOST}\n"
    complete = f"Request invalid for state of job MSG=invalid state for job - COMPLETE 0.{HOST}"
    for words, code, text in (
        (["qstat", "nosuch"], 172, "qstat: Unknown queue destination nosuch\n"),
        (["qstat", "0[]"], 153, f"qstat: Unknown Job Id Error 0[].{HOST}\n"),
        (["qdel", "abc"], 1, "qdel: illegally formed job identifier: abc\n"),
        (["qhold", "9999"], 153, "qhold: nonexistent job id: 9999\n"),
        (["qdel"], 2, "qdel: name a job, or all: see qdel --help\n"),
        (["qdel", "9999", "0"], 153, "qdel: nonexistent job id: 9999\n"),
        (["qdel", "0"], 170, f"qdel: {complete}\n"),
        (["qrls", "0"], 170, f"qrls: {complete}\n"),
    ):
        result = site.run(*words)
        assert (result.returncode, result.stderr) == (code, text)


def test_finished_jobs_leave_the_listing_but_answer_by_id(site):
    job = site.qsub("true")
    site.qmgr("set server keep_completed = 0")
    assert site.ok("qstat") == ""
    assert site.job(job)["exit_status"] == "0"


def test_qselect_finds_an_array_by_its_name(site):
    site.qsub("true", "-h", "-N", "fit", "-t", "1-2")
    site.qsub("true", "-h", "-N", "fit-1")
    assert site.ok("qselect", "-N", "fit").split() == [f"0[1].{HOST}", f"0[2].{HOST}"]
    assert site.ok("qselect", "-N", "fit-1").split() == [f"0[1].{HOST}", f"1.{HOST}"]
