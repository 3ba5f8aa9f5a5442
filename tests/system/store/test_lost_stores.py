"""A store that is removed, emptied, damaged or put back in time, and the server's own backups."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.findings import await_finding, await_health
from tests.support.shell import HOST, number_of, wait_until
from torsion.store.location import PostgresLocation


@pytest.fixture
def cluster(make_cluster):
    """A cluster on SQLite, whichever store the other tests use."""
    made = make_cluster()
    made.home.mkdir()
    made.up("--slots", "2")
    return made


def held_job(cluster):
    return number_of(cluster.qsub("true", "-h"))


def refusal(cluster):
    result = cluster.run("pbs_server")
    assert result.returncode == 78, result.stderr
    return result.stderr


def test_a_lost_store_is_never_replaced_in_silence_and_no_id_comes_twice(cluster):
    store = Path(cluster.paths.store)
    held_job(cluster)
    (backup,) = wait_until(lambda: list(cluster.home.glob("server_priv/backups/0*.db")))
    assert (backup.stat().st_mode & 0o777, backup.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    cluster.qmgr("set server next_job_number = 5000000")
    last = held_job(cluster)
    cluster.ok("torsion", "down")

    store.unlink()
    said = cluster.run("torsion", "up").stderr
    assert "store.db is missing" in said and f"`torsion restore {backup}`" in said
    assert not store.exists() and "store.db is missing" in cluster.server_log()
    await_finding(cluster, HOST, "store.db is missing", f"`torsion restore {backup}`")
    store.touch()
    assert "store.db is empty" in refusal(cluster)

    cluster.ok("torsion", "restore", backup)
    assert (restored := held_job(cluster)) > last
    cluster.ok("torsion", "down")
    shutil.rmtree(cluster.paths.server_priv)
    assert "`torsion restore --empty`" in refusal(cluster)
    cluster.ok("torsion", "restore", "--empty")
    assert cluster.jobs() == {} and held_job(cluster) > restored
    await_health(cluster)


def test_a_home_of_the_first_release_is_known_by_its_accounting_files(cluster):
    cluster.qmgr("set server next_job_number = 5000000")
    last = held_job(cluster)
    cluster.ok("torsion", "down")
    for path in (cluster.paths.store, cluster.paths.high_water):
        Path(path).unlink()
    assert "has had a cluster" in refusal(cluster)
    said = cluster.ok("torsion", "restore", "--empty", "--no-start")
    assert int(re.search(r"numbered from (\d+)", said)[1]) > last


def test_an_old_copy_and_a_lost_log_are_refused(cluster):
    store, log = Path(cluster.paths.store), Path(f"{cluster.paths.store}-wal")
    job = cluster.qsub("true", "-h", "-r", "n")
    cluster.ok("torsion", "backup", "old.db")
    cluster.ok("qdel", job)
    cluster.ok("torsion", "down")
    newer = store.read_bytes()
    shutil.copyfile(cluster.work / "old.db", store)
    assert "lacks the latest events" in refusal(cluster)

    store.write_bytes(newer)
    cluster.up()
    last = held_job(cluster)
    cluster.kill("pbs_server")
    log.unlink()
    assert f"lacks the jobs from 1 to {last}" in (said := refusal(cluster))
    assert f"`torsion restore {store}`" in said
    cluster.ok("torsion", "restore", store)
    assert held_job(cluster) > last


def test_files_that_are_removed_under_the_server_are_written_back(cluster):
    for suffixes in (["-wal"], ["", "-wal"]):
        before = held_job(cluster)
        for suffix in suffixes:
            Path(cluster.paths.store + suffix).unlink()
        after = held_job(cluster)
        cluster.kill("pbs_server")
        cluster.up()
        assert cluster.states(str(before), str(after)) == "HH"
    assert "store.db-wal was removed under the running server" in cluster.server_log()


def test_a_damaged_page_stops_the_server_with_the_way_to_restore(cluster):
    held_job(cluster)
    cluster.ok("torsion", "backup", "good.db")
    cluster.ok("torsion", "down")
    with closing(sqlite3.connect(cluster.paths.store)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'jobs'"
        (page,) = database.execute(query).fetchone()
    with open(cluster.paths.store, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    good = (cluster.work / "good.db").read_bytes()
    assert "malformed" in cluster.run("torsion", "backup", "good.db").stderr
    assert (cluster.work / "good.db").read_bytes() == good

    assert cluster.run("pbs_server").returncode == 78
    await_finding(cluster, HOST, "malformed", "`torsion repair` keeps all that can still be read")
    assert "damaged store" in cluster.run("qstat", env={"TORSION_RETRY_SECONDS": "0"}).stderr
    assert "`torsion restore" in cluster.run("torsion", "up").stderr
    cluster.ok("torsion", "restore", "good.db")
    assert cluster.states() == "H"


def test_postgresql_that_has_gone_back_or_is_emptied_gives_out_no_id_twice(make_cluster, postgres):
    cluster, url = make_cluster(), postgres.new_database()
    Path(cluster.paths.server_priv).mkdir(parents=True)
    Path(cluster.paths.store_location).write_bytes(PostgresLocation(url).text())
    cluster.up()
    postgres.sql("CREATE TABLE old AS SELECT * FROM torsion.objects WHERE kind = 'server'", url)
    last = held_job(cluster)
    (backup,) = wait_until(lambda: list(cluster.home.glob("server_priv/backups/0*.db")))
    cluster.ok("torsion", "down")
    postgres.sql(
        "UPDATE torsion.objects SET record = old.record FROM old WHERE objects.kind = 'server'", url
    )
    cluster.up()
    assert (later := held_job(cluster)) > last and "lost its latest" in cluster.server_log()
    cluster.ok("torsion", "down")
    postgres.sql("DROP SCHEMA torsion CASCADE", url)
    assert "is empty, but this state directory has had a cluster" in refusal(cluster)
    cluster.ok("torsion", "restore", backup)
    assert held_job(cluster) > later


def test_doctor_names_accounting_files_that_cannot_be_written(cluster):
    directory = Path(cluster.paths.accounting)
    shutil.rmtree(directory)
    directory.touch()
    job = cluster.qsub("true", "-h")
    await_finding(cluster, "server", "cannot write the accounting files")
    directory.unlink()
    await_health(cluster)
    assert [job_id for _, job_id, _ in cluster.accounting("Q")] == [job]
