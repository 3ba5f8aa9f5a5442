"""What is removed under live daemons is put back, or they stop and say why."""

import os
import shutil
from pathlib import Path

from tests.support.findings import findings
from tests.support.shell import is_alive, number_of, wait_until
from torsion.commands.torsion import doctor_local

DAEMONS = ("pbs_server", "pbs_mom")


def test_without_its_lock_file_a_daemon_is_still_found_and_stays_the_only_one(cluster):
    job, _ = cluster.start_gated("-r", "n", then="exit 7")
    daemons = [cluster.daemon(name) for name in DAEMONS]
    locks = [Path(cluster.paths.server_lock), Path(cluster.paths.mom_lock)]
    for daemon, path in zip(daemons, locks, strict=True):
        daemon.suspend()  # So that it cannot put the file back yet.
        path.unlink()
    seconds = [cluster.spawn(name) for name in DAEMONS]
    assert list(doctor_local.stopped_daemons(cluster.paths)) == []
    for second, daemon in zip(seconds, daemons, strict=True):
        assert f"its pid is {daemon.pid}" in second.communicate()[1] and second.returncode == 3
        daemon.resume()
    pids = [f"{daemon.pid}\n" for daemon in daemons]
    wait_until(lambda: [path.read_text() for path in locks if path.exists()] == pids)
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "7"


def test_directories_sockets_and_small_files_are_put_back(cluster):
    job, _ = cluster.start_gated("-r", "n", before="echo before", then="echo after; exit 7")
    paths, daemons = cluster.paths, [cluster.daemon(name) for name in DAEMONS]
    directories = [paths.node_files, paths.scripts, paths.undelivered, paths.images, paths.commands]
    directories += [paths.journal, f"{paths.journal}.links"]
    files = [paths.client_socket, paths.node_socket, paths.shepherd_socket, paths.control_socket]
    files += [paths.host_file]
    for directory in directories:
        shutil.rmtree(directory)
    for path in files:
        os.unlink(path)
    wait_until(lambda: all(map(os.path.exists, directories + files)))
    assert [cluster.daemon(name) for name in DAEMONS] == daemons
    assert cluster.output_of("pbsdsh echo task") == "task\n"
    cluster.ok("momctl", "-d", "0")

    cluster.kill("pbs_mom")
    cluster.up()
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "7"
    assert (cluster.work / f"STDIN.o{number_of(job)}").read_text() == "before\nafter\n"


def test_a_node_whose_directory_is_removed_stops_and_the_next_takes_up_its_jobs(cluster):
    job, _ = cluster.start_gated("-r", "n", then="exit 7")
    mom = cluster.daemon("pbs_mom")
    os.rename(cluster.paths.mom_priv, removed := cluster.home / "removed")
    shutil.rmtree(removed)
    wait_until(lambda: not is_alive(mom))
    assert any("mom_priv was removed" in finding["cause"] for finding in findings(cluster))
    cluster.up()
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "7"


def test_when_the_home_is_removed_its_daemons_stop_and_its_jobs_can_be_killed(cluster):
    _, shell = cluster.start_gated()
    daemons = [cluster.daemon(name) for name in DAEMONS]
    os.rename(cluster.home, removed := cluster.home.with_name("removed"))
    shutil.rmtree(removed)
    wait_until(lambda: not any(map(is_alive, daemons)))
    for directory in ("server_logs", "mom_logs"):
        assert any("was removed" in log.read_text() for log in (cluster.home / directory).iterdir())
    assert "--kill-jobs" in cluster.ok("torsion", "down") and is_alive(shell)
    assert "have been killed" in cluster.ok("torsion", "down", "--kill-jobs")
    assert not is_alive(shell)
    cluster.up()
    assert cluster.output_of("echo anew") == "anew\n"
