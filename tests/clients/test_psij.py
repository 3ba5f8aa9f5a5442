"""PSI/J on a personal cluster."""

import pytest

from tests.clients.user import DELETED, NEVER_RAN

pytestmark = pytest.mark.parametrize("executor", ["pbs_classic", "pbs"])


def test_a_job_of_two_processes_completes(user, cluster, executor):
    seen = user.run("with_psij.py", "compute", executor)
    job = seen["submitted"]["id"]
    assert seen["submitted"] == {"id": job, "state": "COMPLETED", "exit code": 0}
    assert seen["attached"]["state"] == "COMPLETED"
    assert (cluster.work / "greetings").read_text() == "hello\nhello\n"
    assert user.final_statuses() == {job: 0}
    attributes = cluster.job(job)
    assert attributes["exec_host"].endswith("/0-1")
    assert attributes["Resource_List.walltime"] == "00:10:00"


def test_a_job_fails_with_its_exit_code(user, executor):
    seen = user.run("with_psij.py", "fail", executor)
    assert (seen["state"], seen["exit code"]) == ("FAILED", 3)
    # PSI/J's script ends by writing the code to a file named after $PBS_JOBID, which succeeds.
    assert user.final_statuses() == {seen["id"]: 0}


def test_running_and_waiting_jobs_are_cancelled(user, executor):
    running, waiting = user.run("with_psij.py", "cancel", executor)
    assert running["state"] == waiting["state"] == "CANCELED"
    assert user.final_statuses() == {running["id"]: DELETED, waiting["id"]: NEVER_RAN}
