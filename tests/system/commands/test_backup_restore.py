"""`torsion backup`, `restore` and `migrate-store`."""

import pytest

from tests.support.findings import await_finding, await_health
from tests.support.shell import HOST, is_alive, number_of, wait_until


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_a_restored_backup_reuses_no_id_kills_no_job_and_runs_none_twice(request, cluster, store):
    if store == "postgresql" and not (cluster.home / "server_priv/postgresql.json").exists():
        cluster.ok("torsion", "migrate-store", request.getfixturevalue("postgres").new_database())
    cluster.output_of("true")
    lasting, _ = cluster.start_gated("-r", "n", then="exit 7")
    ended, _ = cluster.start_gated("-r", "n")
    once, again = (cluster.qsub("true", "-a", "209901010000", *words) for words in (["-rn"], []))
    backup = cluster.work / cluster.ok("torsion", "backup").strip()
    assert backup.stat().st_mode & 0o777 == 0o600
    cluster.ok("qdel", ended, again)
    wait_until(lambda: not list(cluster.home.glob(f"mom_priv/journal/*-{number_of(ended)}-*")))
    later, stray = cluster.start_gated()
    assert "pbs_server is running" in cluster.run("torsion", "restore", backup).stderr
    cluster.ok("torsion", "down")

    (cut := cluster.work / "cut").write_bytes(backup.read_bytes()[:9000])
    for path, complaint in (
        (cut, "malformed"),
        ("/etc/passwd", "not a database"),
        ("no", "No such"),
    ):
        assert complaint in cluster.run("torsion", "restore", path).stderr
    said = cluster.ok("torsion", "restore", backup)
    assert "1 job with -r n" in said and "is kept as" in said
    await_finding(cluster, HOST, f"does not know to be running: {number_of(later)}", "momctl")
    assert cluster.wait_for(ended)["exit_status"] == "-4" and is_alive(stray)
    assert cluster.states() == "CRCHW" and cluster.job(once)["Hold_Types"] == "s"
    assert (fresh := cluster.qsub("true")) == f"2000000.{HOST}" and cluster.states(fresh) == "Q"
    cluster.qmgr("set server scheduling = true")
    cluster.open_gate()
    assert [cluster.wait_for(job_id)["exit_status"] for job_id in (lasting, fresh)] == ["7", "0"]
    await_health(cluster)
    assert f"job {number_of(later)}, from before the store was restored" in cluster.server_log()
    assert len(cluster.ok("torsion", "history").splitlines()) == 5


def test_a_cluster_moves_to_postgresql_under_a_running_job(make_cluster, postgres):
    cluster, url = make_cluster(), postgres.new_database()
    cluster.ok("torsion", "up")
    cluster.output_of("true")
    running, _ = cluster.start_gated("-r", "n", then="exit 7")
    sweep = ("run", "--resume", "--after", f"afterany:{running}", "--param")
    cluster.torsion(*sweep, "x=a,b", "--", "echo", "{x}")
    before = cluster.ok("qmgr", "-c", "print server"), cluster.ok("tracejob", "0")
    for bad, complaint in (
        ("mysql://a:hush@b", "is not such as"),
        (url.replace("///", "///no"), "does not exist"),
    ):
        refusal = cluster.run("torsion", "migrate-store", bad).stderr
        assert complaint in refusal and "hush" not in refusal
    assert "is not a backup" in cluster.run("torsion", "backup", cluster.paths.store).stderr
    assert "The store is now" in cluster.ok("torsion", "migrate-store", url)
    assert (cluster.ok("qmgr", "-c", "print server"), cluster.ok("tracejob", "0")) == before
    cluster.open_gate()
    assert cluster.wait_for(running)["exit_status"] == "7"
    cluster.ok("torsion", "wait", "2[]")
    assert len(cluster.accounting("E")) == 4
    assert postgres.sql("SELECT count(*) FROM torsion.runs", url) == [(4,)]
    cluster.torsion(*sweep, "x=b,c", "--wait", "--", "echo", "{x}")
    assert [cluster.torsion("logs", array) for array in "23"] == ["a\nb", "c"]

    other = make_cluster()
    other.ok("torsion", "up")
    assert "stop it first" in other.run("torsion", "migrate-store", url).stderr
    cluster.ok("torsion", "down")
    assert "holds a cluster already" in other.run("torsion", "migrate-store", url).stderr
    founding = make_cluster().run("torsion", "init", "--listen", "127.0.0.1:0", "--store", url)
    assert "holds a personal cluster" in founding.stderr
    assert other.output_of("echo unharmed") == "unharmed\n"


def test_killing_all_jobs_ends_those_that_a_restored_store_does_not_know(cluster):
    cluster.ok("torsion", "backup", "early.db")
    _, stray = cluster.start_gated()
    cluster.ok("torsion", "down")
    cluster.ok("torsion", "restore", "early.db")
    cluster.ok("torsion", "down", "--kill-jobs")
    wait_until(lambda: not is_alive(stray))
