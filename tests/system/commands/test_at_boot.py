"""What needs a real systemd, or a real cron, is in tests/guest."""

import signal
import socket
from contextlib import suppress

import pytest

from tests.support.shell import COMMANDS, PATIENCE_S, is_stopped, wait_until

pytestmark = pytest.mark.cold_start


def test_without_systemd_cron_brings_a_cluster_back(no_systemd, make_cluster, tmp_path):
    cluster = make_cluster(tmp_path / "it's a home")
    crontab, others = cluster.user_home / "crontab", "MAILTO=me\n0 6 * * * backup\n"
    crontab.write_text(others)
    for _ in range(2):
        assert "will start at boot, from your crontab, because" in cluster.up("--at-boot")
    assert "at boot     started by cron" in cluster.ok("torsion", "status")
    job_id = cluster.qsub("true", "-h")
    cluster.ok("torsion", "down")

    (line,) = crontab.read_text().removeprefix(others).splitlines()
    assert line.startswith("@reboot ")
    cluster.ok("env", "-i", "TORSION_SYSLOG=", "/bin/sh", "-c", line.removeprefix("@reboot "))
    cluster.ok("qrls", job_id)
    assert cluster.wait_for(job_id)["exit_status"] == "0"

    assert "will not start at boot" in cluster.up("--no-at-boot")
    assert crontab.read_text() == others
    assert "at boot" not in cluster.ok("torsion", "status")


def test_with_neither_it_says_what_to_do(no_systemd, make_cluster):
    result = make_cluster().run(COMMANDS / "torsion", "up", "--at-boot", env={"PATH": "/nowhere"})
    assert result.returncode == 1
    assert "there is no crontab" in result.stderr and "boot scripts" in result.stderr


@pytest.mark.parametrize("daemon", ["pbs_server", "pbs_mom"])
def test_a_daemon_tells_systemd_that_it_is_ready_and_alive(cluster, daemon):
    cluster.kill(daemon)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(PATIENCE_S)
        variables = {"NOTIFY_SOCKET": f"@{manager.getsockname()[1:].decode()}"}
        cluster.spawn(daemon, env=variables | {"WATCHDOG_USEC": "200000"})
        while manager.recv(99) != b"READY=1":
            pass
        assert [manager.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        assert cluster.output_of('echo "[$NOTIFY_SOCKET$WATCHDOG_USEC]"') == "[]\n"

        # A manager that reads nothing more must not hold the daemon up.
        process = cluster.daemon(daemon)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: is_stopped(process))
        with suppress(BlockingIOError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
            while other.sendto(b"x", socket.MSG_DONTWAIT, manager.getsockname()):
                pass
        process.send_signal(signal.SIGCONT)
        assert cluster.output_of("echo well") == "well\n"


def test_a_path_that_cron_cannot_take_draws_a_warning(no_systemd, make_cluster):
    cluster = make_cluster()
    result = cluster.run(
        "torsion", "up", "--at-boot", env={"PATH": f"{cluster.variables['PATH']}:/5%"}
    )
    assert result.returncode == 0 and "the daemons get cron's own" in result.stderr
    assert "%" not in (cluster.user_home / "crontab").read_text()
