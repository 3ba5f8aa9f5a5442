"""Starting and stopping a personal cluster."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.shell import HOST, is_alive, wait_until

COMMANDS = ("qsub", "qstat", "qdel", "qhold", "qrls", "qmgr", "pbsnodes", "pbs_server", "pbs_mom")
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.cold_start
def test_up_status_and_down(make_cluster):
    cluster = make_cluster()
    assert cluster.run("torsion", "status").returncode == 3
    assert "with 3 slots" in cluster.up("--slots", "3")
    server, mom = cluster.daemon("pbs_server"), cluster.daemon("pbs_mom")
    assert (cluster.home / "server_priv/server.lock").read_text() == f"{server.pid}\n"
    assert (cluster.home / "mom_priv/mom.lock").read_text() == f"{mom.pid}\n"
    assert f"pbs_mom     running, pid {mom.pid}" in cluster.ok("torsion", "status")

    assert "with 3 slots" in cluster.up()
    assert cluster.daemon("pbs_server") == server

    cluster.ok("torsion", "down")
    assert cluster.processes() == []
    status = cluster.run("torsion", "status")
    assert (status.returncode, status.stdout.count("stopped")) == (3, 2)
    assert "with 3 slots" in cluster.up()
    assert "with 500 slots" in cluster.up("--slots", "500")


def test_a_personal_cluster_opens_no_network_port(cluster):
    for name in ("pbs_server", "pbs_mom"):
        assert cluster.daemon(name).net_connections("inet") == []


def test_down_leaves_jobs_running_and_up_finds_them(cluster):
    job, shell = cluster.start_gated(then="exit 5")
    assert "1 job still running" in cluster.ok("torsion", "down")
    assert is_alive(shell)
    cluster.open_gate()
    wait_until(lambda: not cluster.processes(), "the shepherd and the fork server to leave")
    cluster.up()
    assert cluster.wait_for(job)["exit_status"] == "5"


@pytest.mark.parametrize("stopped_first", [False, True])
def test_down_can_kill_jobs(cluster, stopped_first):
    running, shell = cluster.start_gated()
    waiting = cluster.qsub("true", "-l", "ncpus=4")
    if stopped_first:
        cluster.ok("torsion", "down")
    cluster.ok("torsion", "down", "--kill-jobs")
    assert not is_alive(shell)
    wait_until(lambda: not cluster.processes())
    cluster.up()
    assert cluster.states(running, waiting) == "CC"


def test_simultaneous_ups_start_one_cluster(make_cluster):
    cluster = make_cluster()
    ups = [cluster.spawn("torsion", "up", "--slots", "3") for _ in range(4)]
    assert [(up.communicate()[1], up.returncode) for up in ups] == [("", 0)] * 4
    cluster.ok("torsion", "down")
    assert cluster.processes() == []


def test_a_second_daemon_is_refused(cluster):
    result = cluster.run("pbs_server")
    assert result.returncode == 3
    assert f"its pid is {cluster.daemon('pbs_server').pid}" in result.stderr


def test_daemons_run_in_the_foreground_in_either_order(make_cluster):
    cluster = make_cluster()
    mom = cluster.spawn("pbs_mom")
    wait_until(lambda: cluster.daemon("pbs_mom"))
    server = cluster.spawn("pbs_server")
    assert cluster.output_of("echo hello") == "hello\n"
    for daemon in (mom, server):
        daemon.terminate()
        assert (daemon.communicate(), daemon.returncode) == (("", ""), 0)


def test_with_no_node_a_job_is_accepted_with_a_warning_and_runs_later(make_cluster):
    cluster = make_cluster()
    cluster.spawn("pbs_server")
    wait_until(lambda: cluster.run("qstat").returncode == 0)
    result = cluster.run("qsub", stdin="true")
    assert (result.returncode, result.stdout) == (0, f"0.{HOST}\n")
    assert "no node is defined" in result.stderr
    assert cluster.job("0")["comment"] == "Not Running: no node is defined"
    cluster.up()
    assert cluster.wait_for("0")["exit_status"] == "0"


@pytest.mark.parametrize("words", [["qsub"], ["qstat"], ["qdel", "1"], ["qmgr", "-c", "l s"]])
@pytest.mark.cold_start
def test_with_no_cluster_commands_fail_at_once(make_cluster, words):
    # If it waited at all, this patience would outlast the test.
    result = make_cluster().run(*words, stdin="true", env={"TORSION_RETRY_SECONDS": "99999"})
    assert (result.returncode, result.stdout) == (111, "")
    assert "cannot connect to server" in result.stderr
    assert "start one with `torsion up`" in result.stderr


def test_long_after_down_commands_fail_at_once(cluster):
    cluster.ok("torsion", "down")
    os.utime(cluster.paths.stopped_file, (0, 0))
    result = cluster.run("qstat", env={"TORSION_RETRY_SECONDS": "99999"})
    assert result.returncode == 111
    assert "stopped by `torsion down`" in result.stderr


@pytest.mark.cold_start
def test_a_home_may_have_a_long_and_awkward_path(make_cluster, tmp_path):
    cluster = make_cluster(tmp_path / ("deep " * 30) / "é?#%'\"$x")
    cluster.up()
    assert cluster.output_of('wc -l < "$PBS_NODEFILE"; qstat | wc -l').split() == ["1", "3"]


def test_the_default_home_is_named_for_the_host(make_cluster):
    cluster = make_cluster()
    result = cluster.run("torsion", "status", env={"TORSION_HOME": ""})
    if not Path("/var/spool/torsion/host").exists():
        assert f"{cluster.user_home}/.local/state/torsion/{HOST}" in result.stdout


@pytest.mark.cold_start
def test_a_second_host_on_the_same_home_is_refused(cluster):
    cluster.ok("torsion", "down")
    (cluster.home / "host").write_text("elsewhere\n")
    for words in (["torsion", "up"], ["pbs_mom"], ["qstat"]):
        result = cluster.run(*words)
        assert result.returncode != 0
        assert "belongs to the host elsewhere" in result.stderr
    assert cluster.processes() == []


@pytest.mark.cold_start
def test_a_damaged_store_is_named(cluster):
    cluster.ok("torsion", "down")
    Path(cluster.paths.store).write_bytes(b"rubbish" * 1000)
    result = cluster.run("torsion", "up")
    assert result.returncode == 1
    assert "store.db: file is not a database" in result.stderr


def test_down_stops_frozen_daemons(cluster):
    for name in ("pbs_server", "pbs_mom"):
        cluster.daemon(name).send_signal(signal.SIGSTOP)
    assert "not answering" in cluster.run("torsion", "status").stdout
    cluster.ok("torsion", "down")
    assert cluster.processes() == []


def test_a_low_hard_limit_on_open_files_caps_the_slots(make_cluster):
    result = make_cluster().run("sh", "-c", "ulimit -n 100; torsion up --slots 1000")
    assert result.returncode == 0
    assert "limit on open files allows only 66 slots" in result.stderr


@pytest.mark.parametrize("command", [*COMMANDS, "torsion"])
@pytest.mark.cold_start
def test_help_and_version(make_cluster, command):
    cluster = make_cluster()
    assert cluster.ok(command, "--help").startswith(f"usage: {command}")
    assert cluster.ok(command, "--version").startswith("Version: ")
    assert len(cluster.run(command, "-Y").stderr.splitlines()) == 1


def test_qsub_and_qstat_import_nothing_slow(cluster):
    def imported(*words):
        lines = cluster.run(*words, stdin="true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        return {line.rpartition("|")[2].strip() for line in lines.splitlines()}

    extra = (imported("qsub") | imported("qstat", "0")) - imported("python", "-c", "pass")
    quick = {"__future__", "_socket", "_struct", "gc"}
    assert {name for name in extra if not name.startswith("torsion")} <= quick


@pytest.mark.skipif(not shutil.which("awk"), reason="the example needs awk")
def test_the_demo_counts_primes_and_leaves_nothing(make_cluster):
    cluster = make_cluster()
    output = cluster.ok("sh", EXAMPLES / "demo.sh", env={"TMPDIR": str(cluster.work)})
    assert "2 elements: exit status 3" in output
    assert "There are 78498 primes up to 1000000." in output
    assert list(cluster.work.iterdir()) == []

    def from_demo(process):
        return (process.info["environ"] or {}).get("TMPDIR") == str(cluster.work)

    assert not list(filter(from_demo, psutil.process_iter(["environ"])))
