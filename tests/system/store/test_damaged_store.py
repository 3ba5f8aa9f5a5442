"""Real daemons on a store with a damaged record or page."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.findings import await_finding
from tests.support.shell import number_of, wait_until


@pytest.fixture
def cluster(cluster):
    if not Path(cluster.paths.store).exists():
        pytest.skip("it damages an SQLite file")
    return cluster


def execute(cluster, query, *parameters):
    with closing(sqlite3.connect(cluster.paths.store)) as database, database:
        return database.execute(query, parameters).fetchall()


def zero_page(cluster, number):
    ((size,),) = execute(cluster, "PRAGMA page_size")
    with open(cluster.paths.store, "r+b") as file:
        file.seek((number - 1) * size)
        file.write(bytes(size))


def test_a_damaged_record_costs_its_own_job_and_every_command_says_so(cluster):
    running, _ = cluster.start_gated(then="exit 7")
    lost, shell = cluster.start_gated("-r", "n")
    waiting, other = (cluster.qsub("true", "-h") for _ in range(2))
    cluster.ok("torsion", "down")
    for table, job in (("jobs", running), ("jobs", waiting), ("runs", lost)):
        shorter = "substr(record, 1, length(record) - 3)"
        execute(cluster, f"UPDATE {table} SET record = {shorter} WHERE number = ?", number_of(job))
    cluster.up()

    cluster.ok("qrls", waiting, other)
    assert cluster.wait_for(other)["exit_status"] == "0"
    assert "its record in the store is damaged" in cluster.wait_for(waiting, "H")["comment"]
    assert "set aside" in cluster.ok("torsion", "why", waiting)
    await_finding(cluster, f"job {waiting}", "set aside", "qdel")
    assert "lost: the record of its run is damaged" in cluster.wait_for(lost)["comment"]
    shell.wait(60)
    cluster.open_gate()
    assert cluster.wait_for(running)["exit_status"] == "7"
    for job in (running, lost, waiting):
        for command in ("tracejob", "checkjob"):
            cluster.run(command, job)
    cluster.ok("qdel", waiting)
    assert cluster.states() == "CCCC"
    assert {job for _, job, _ in cluster.accounting("E")} == {running, lost, other}


def test_a_script_on_a_zeroed_page_is_not_run_and_the_next_job_is(cluster):
    damaged = cluster.qsub("touch ran\n" + "# padding\n" * 5000, "-h", "-d", cluster.work)
    other = cluster.qsub("true", "-h")
    cluster.ok("torsion", "down")
    ((size,),) = execute(cluster, "PRAGMA page_size")
    zero_page(cluster, Path(cluster.paths.store).read_bytes().rindex(b"# padding") // size + 1)
    cluster.up()

    cluster.ok("qrls", damaged, other)
    assert cluster.wait_for(other)["exit_status"] == "0"
    assert "script or variables cannot be read" in cluster.wait_for(damaged, "H")["comment"]
    await_finding(cluster, f"job {damaged}", "set aside", "qdel")
    assert not (cluster.work / "ran").exists()
    assert "disconnected" not in cluster.server_log().rpartition("is up")[2]


def test_jobs_whose_submissions_are_on_a_zeroed_page_are_listed_and_set_aside(cluster):
    jobs = [cluster.qsub("true", "-h", "-N", f"job{index}-{'x' * 200}") for index in range(12)]
    cluster.ok("torsion", "down")
    ((size,),) = execute(cluster, "PRAGMA page_size")
    zero_page(cluster, Path(cluster.paths.store).read_bytes().rindex(b"job0-x") // size + 1)
    cluster.up()

    cluster.ok("qrls", *jobs)
    wait_until(lambda: set(cluster.states()) == {"C", "H"})
    assert "submission is damaged" in cluster.job(jobs[0])["comment"]
    assert cluster.wait_for(jobs[-1])["exit_status"] == "0"
    assert cluster.output_of("echo well") == "well\n"

    # A request that must write to the page does not stop the server.
    server = cluster.daemon("pbs_server")
    assert "damaged page" in cluster.run("qdel", "-p", jobs[0]).stderr
    await_finding(cluster, "store", "a page of the store is damaged", "torsion repair")
    running, _ = cluster.start_gated(then="exit 7")
    assert cluster.daemon("pbs_server") == server
    assert "pbs_server is running" in cluster.run("torsion", "repair").stderr
    cluster.ok("torsion", "down")
    said = cluster.ok("torsion", "repair")
    assert "Some rows of specs could not be read" in said and "lost a record: 0, 1" in said
    cluster.ok("qdel", "-p", jobs[0])
    cluster.open_gate()
    assert cluster.wait_for(running)["exit_status"] == "7"
    assert "a page of the store" not in cluster.run("torsion", "doctor").stdout
    assert cluster.run("torsion", "backup").returncode == 0


def test_an_element_whose_row_is_damaged_does_not_run_without_its_values(cluster):
    array = cluster.torsion("run", "--hold", "--param", "n=1,2", "--", "touch", "ran{n}")
    cluster.ok("torsion", "down")
    execute(cluster, "UPDATE sweep_rows SET record = substr(record, 1, length(record) - 1)")
    cluster.up()
    cluster.ok("qrls", array)
    wait_until(lambda: "row 1" in cluster.torsion("why", array))
    assert cluster.output_of("echo next") == "next\n" and not list(cluster.work.glob("ran*"))
