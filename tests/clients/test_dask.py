"""dask-jobqueue on a personal cluster."""

from tests.clients.user import DELETED, NEVER_RAN
from tests.support.shell import number_of


def test_workers_compute_and_go_when_the_cluster_closes(user, cluster):
    seen = user.run("with_dask.py", "compute")
    assert seen["sum"] == sum(number**2 for number in range(1000))
    assert seen["error"] == "ZeroDivisionError"
    statuses = user.final_statuses()
    assert sorted(statuses) == seen["jobs"] and len(statuses) == 2
    # dask asks each worker to leave, and deletes its job without waiting for that.
    assert set(statuses.values()) <= {0, DELETED}
    for job, attributes in cluster.jobs().items():
        assert attributes["Account_Name"] == "physics"
        assert attributes["Resource_List.select"].lower() == "1:ncpus=2:mem=954mb"
        log = cluster.work / "logs" / f"dask-worker.e{number_of(job)}"
        assert "Start worker at" in log.read_text()


def test_a_worker_that_dies_fails_its_task_and_its_job(user):
    seen = user.run("with_dask.py", "crash")
    assert seen["killed"]
    assert user.final_statuses() == {seen["job"]: 3}


def test_scaling_down_deletes_busy_and_waiting_workers(user):
    seen = user.run("with_dask.py", "cancel")
    assert seen["futures"] == ["cancelled"] * 2
    statuses = user.final_statuses()
    assert [statuses.pop(job) for job in seen["running"]] == [DELETED] * 2
    # The third job may get the slots of another just before it is deleted too.
    assert list(statuses.values()) in ([NEVER_RAN], [DELETED])
