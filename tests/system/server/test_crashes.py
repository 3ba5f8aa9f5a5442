"""Killing either daemon loses nothing."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support.shell import HOST, is_alive, number_of, wait_until

BURST = """for i in $(seq 40); do
    echo "echo ran >> ran-$0-$i" | qsub -d . -N "$0-$i" >> ids || exit
done"""


def printed_ids(cluster):
    path = cluster.work / "ids"
    return path.read_text().split() if path.exists() else []


def test_killing_the_server_in_a_burst_loses_no_id_and_duplicates_none(cluster):
    submitters = [cluster.spawn("sh", "-c", BURST, f"w{number}") for number in range(4)]
    for count in (20, 60, 100):
        wait_until(lambda count=count: len(printed_ids(cluster)) >= count)
        cluster.kill("pbs_server")
        cluster.up()
    assert [(each.communicate()[1], each.returncode) for each in submitters] == [("", 0)] * 4
    wait_until(lambda: set(cluster.states()) == {"C"})

    ids, jobs = printed_ids(cluster), cluster.jobs()
    assert sorted(ids) == sorted(jobs)
    assert len(set(ids)) == len({job["Job_Name"] for job in jobs.values()}) == 160
    assert [path.read_text() for path in cluster.work.glob("ran-*")] == ["ran\n"] * 160
    records = Counter((letter, job_id) for letter, job_id, _ in cluster.accounting())
    assert records == Counter((letter, job_id) for letter in "QSE" for job_id in ids)


@pytest.mark.parametrize("daemon", ["pbs_server", "pbs_mom"])
def test_each_element_runs_once_across_repeated_kills(cluster, daemon):
    ran = cluster.work / "ran"
    ran.touch()
    script = "#!/bin/sh\necho $PBS_ARRAYID >> ran; sleep 0.02; exit $((PBS_ARRAYID % 5))"
    job = cluster.qsub(script, "-d", ".", "-t", "1-400", "-r", "n")
    for count in range(20, 400, 70):
        wait_until(lambda count=count: len(ran.read_text().split()) >= count)
        cluster.kill(daemon)
        cluster.up()
    cluster.wait_for(job)
    assert sorted(map(int, ran.read_text().split())) == list(range(1, 401))
    statuses = [int(element["exit_status"]) for element in cluster.jobs("-t").values()]
    assert statuses == [index % 5 for index in range(1, 401)]


def test_commands_wait_out_a_restart(cluster):
    job, _ = cluster.start_gated(then="exit 6")
    blocked = cluster.spawn("sh", "-c", f"echo 'exit 9' | qsub -W block=true,depend=afterany:{job}")
    assert blocked.stdout.readline() == f"1.{HOST}\n"
    cluster.kill("pbs_server")
    asking = cluster.spawn("qstat", job)
    impatient = cluster.run("qstat", job, env={"TORSION_RETRY_SECONDS": "1"})
    assert impatient.returncode == 111
    assert "cannot connect to server" in impatient.stderr
    assert "Unknown Job" not in impatient.stderr
    assert asking.poll() is None
    cluster.up()
    output, errors = asking.communicate()
    assert (asking.returncode, errors, output.split()[-2]) == (0, "", "R")
    cluster.open_gate()
    assert blocked.wait() == 9


def test_slots_stay_taken_across_a_restart(cluster):
    job, _ = cluster.start_gated("-l", "ncpus=4")
    extra = cluster.qsub("true")
    cluster.kill("pbs_server")
    cluster.kill("pbs_mom")
    cluster.up()
    assert f"jobs = 0-3/{job}" in cluster.ok("pbsnodes")
    assert cluster.states(job, extra) == "RQ"


def test_a_job_that_exits_7_while_pbs_mom_is_dead_is_recorded_as_7(cluster):
    early, shell = cluster.start_gated(then="echo finished; exit 7")
    late, _ = cluster.start_gated(then="until [ -e second ]; do sleep 0.05; done; exit 9")
    doomed, survivor = cluster.start_gated(then="sleep 999")
    shepherd = shell.parent()
    cluster.kill("pbs_mom")
    wait_until(lambda: "has been silent" in cluster.job(early).get("comment", ""))
    cluster.open_gate()
    wait_until(lambda: not is_alive(shepherd))
    cluster.up()
    assert cluster.wait_for(early)["exit_status"] == "7"
    assert (cluster.work / "STDIN.o0").read_text() == "finished\n"

    assert cluster.states(late, doomed) == "RR"
    (cluster.work / "second").touch()
    cluster.ok("qdel", doomed)
    assert [cluster.wait_for(job)["exit_status"] for job in (late, doomed)] == ["9", "271"]
    assert not is_alive(survivor)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_qdel_completes_a_job_whose_node_is_silent(cluster, number):
    job, shell = cluster.start_gated()
    child = cluster.qsub("true", "-W", f"depend=afterany:{job}")
    mom = cluster.daemon("pbs_mom")
    mom.send_signal(number)
    cluster.ok("qdel", job)
    assert "kill unconfirmed" in cluster.wait_for(job)["comment"]
    assert is_alive(shell)
    assert f"jobs = 0/{job}" in cluster.ok("pbsnodes")
    assert cluster.states(child) == "H"

    mom.resume() if number == signal.SIGSTOP else cluster.up()
    assert cluster.wait_for(child)["exit_status"] == "0"
    assert not is_alive(shell)
    assert "unconfirmed" not in cluster.job(job)["comment"]
    assert [job_id for _, job_id, _ in cluster.accounting("E")] == [job, child]


def reboot_node(cluster):
    """Restarts the cluster as after a power cut, which loses the unsynced journal."""
    cluster.destroy()
    for path in Path(cluster.paths.journal).iterdir():
        path.unlink()
    cluster.up()


def test_after_a_reboot_only_rerunnable_jobs_run_again(cluster):
    once, _ = cluster.start_gated("-r", "n")
    again, _ = cluster.start_gated(before="echo started")
    reboot_node(cluster)
    cluster.open_gate()
    lost = cluster.wait_for(once)
    assert (lost["exit_status"], lost["start_count"]) == ("-4", "1")
    assert "rebooted" in lost["comment"]
    rerun = cluster.wait_for(again)
    assert (rerun["exit_status"], rerun["start_count"]) == ("0", "2")
    output = cluster.work / f"STDIN.o{number_of(again)}"
    assert output.read_text() == "started\n"
    earlier = output.with_name(f"{output.name}.run1")
    wait_until(lambda: earlier.exists() and earlier.read_text() == "started\n", "its output")


def test_only_a_job_that_asked_for_it_is_requeued_from_a_silent_node(cluster):
    cluster.qmgr("set server node_lost_timeout = 1")
    eager, old_run = cluster.start_gated("-r", "y")
    patient, _ = cluster.start_gated()
    cluster.kill("pbs_mom")
    cluster.wait_for(eager, "Q")
    assert cluster.states(patient) == "R"
    cluster.up()
    wait_until(lambda: not is_alive(old_run))
    cluster.open_gate()
    assert [cluster.wait_for(job)["start_count"] for job in (eager, patient)] == ["2", "1"]


def test_accounting_catches_up_after_its_files_could_not_be_written(cluster):
    cluster.qsub("true", "-W", "block=true")
    directory, aside = Path(cluster.paths.accounting), cluster.work / "aside"
    cluster.kill("pbs_server")
    directory.rename(aside)
    directory.touch()
    cluster.up()
    cluster.qsub("true", "-W", "block=true")
    cluster.kill("pbs_server")
    directory.unlink()
    aside.rename(directory)
    with max(directory.iterdir()).open("a") as torn:
        torn.write("12/25/2026 05:3")
    cluster.up()
    assert [letter for letter, _, _ in cluster.accounting()] == list("QSEQSE")
