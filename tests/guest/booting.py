"""Logout and reboot, under real systemd, logind and cron.

`make guest` runs the `before` tests last in one boot, and the `after` tests in the next.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SAVING_COUNTER, assert_counts_up, await_growth
from tests.support.shell import COMMANDS, Shell, is_alive, wait_until

PATH = f"{COMMANDS}:/usr/sbin:/usr/bin"  # This finds the real crontab, not the tests' own.
NO_LINGERING_FOR_ERIK = """polkit.addRule(function (action, subject) {
    if (subject.user == "erik") return polkit.Result.NO;
});"""


@pytest.fixture(scope="module")
def root():
    if os.uname().nodename != "torsion-guest":
        pytest.skip("only for the guest")
    shell = Shell(Path("/root"), {"PATH": PATH, "HOME": "/root"})
    shell.ok("systemctl", "start", "multi-user.target")
    return shell


def account(root, name, home=None):
    """Creates a user if need be, and returns a shell that is outside any login session."""
    root.run("useradd", "--create-home", "--shell=/bin/bash", name)
    variables = {"PATH": PATH, "HOME": f"/home/{name}"}
    if home:
        variables["TORSION_HOME"] = home
    shell = Shell(Path(f"/home/{name}"), variables)
    shell.prefix = ("setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups")
    return shell


def personal_cluster_owner(root, name):
    return account(root, name, f"/home/{name}/my cluster $1")


def log_in_and_run(root, name, command):
    variables = f"export PATH={PATH} TORSION_HOME=~/'my cluster $1'"
    result = root.run("su", "--login", name, "-c", f"{variables}; {command}")
    assert result.returncode == 0, result
    wait_until(lambda: name not in root.ok("loginctl", "list-sessions"), "the session to end")
    return result


def test_before_logout_kills_a_cluster_unless_it_starts_at_boot(root):
    Path("/etc/systemd/logind.conf").write_text("[Login]\nKillUserProcesses=yes\n")
    root.ok("systemctl", "restart", "systemd-logind")
    dana = personal_cluster_owner(root, "dana")
    warning = log_in_and_run(root, "dana", "torsion up").stderr
    assert "when you log out" in warning and "--at-boot" in warning
    assert "stopped" in dana.run("torsion", "status").stdout

    result = log_in_and_run(root, "dana", "torsion up 2>/dev/null; torsion up --at-boot")
    assert "under your own systemd" in result.stdout and result.stderr == ""
    job_id, shell = dana.start_gated("-l", "mem=100mb")
    assert log_in_and_run(root, "dana", "torsion down; torsion up").stderr == ""
    assert "containment = cgroup v2" in dana.ok("pbsnodes") and is_alive(shell)
    dana.open_gate()
    assert dana.wait_for(job_id)["exit_status"] == "0"
    dana.qsub("true", "-h")


def test_before_cron_stands_in_for_a_user_who_may_not_linger(root):
    Path("/etc/polkit-1/rules.d/erik.rules").write_text(NO_LINGERING_FOR_ERIK)
    root.ok("systemctl", "restart", "polkit")
    erik = personal_cluster_owner(root, "erik")
    result = log_in_and_run(root, "erik", "torsion up --at-boot && echo true | qsub -h")
    assert "from your crontab, because root has yet to run" in result.stdout
    assert "when you log out" in result.stderr and "@reboot" in root.ok("crontab", "-lu", "erik")
    assert erik.run("torsion", "status").returncode == 3


def test_before_the_shipped_units_run_a_shared_cluster(root):
    shipped = list(Path(sys.prefix).glob("share/torsion/systemd/*"))
    root.ok("ln", "-s", COMMANDS / "pbs_server", COMMANDS / "pbs_mom", "/usr/local/bin")
    root.ok("cp", *shipped, "/etc/systemd/system")
    assert root.run("systemd-analyze", "verify", "--man=no", *shipped).stderr == ""
    root.ok("torsion", "init", "--listen", "127.0.0.1:15001", "--no-start")
    root.ok("systemctl", "enable", "--now", "torsion-server")
    token = root.ok("torsion", "token", env={"TORSION_RETRY_SECONDS": "0"}).strip()
    root.ok("torsion", "join", token, "--no-start")
    root.ok("systemctl", "enable", "--now", "torsion-mom")
    fred = account(root, "fred")
    options = ("-rn", "-c", "shutdown,signal=USR1", "-l", "nodes=torsion-guest", "-o", "counted")
    (fred.work / "id").write_text(fred.qsub(SAVING_COUNTER, "-k", "o", *options))
    await_growth(fred.work / "counted")


@pytest.mark.parametrize("name", ["dana", "erik"])
def test_after_a_personal_cluster_is_back(root, name):
    user = personal_cluster_owner(root, name)
    wait_until(lambda: user.run("torsion", "status").returncode == 0, "the cluster to be up")
    (job_id,) = user.ok("qselect", "-s", "H").split()
    user.ok("qrls", job_id)
    assert user.wait_for(job_id)["exit_status"] == "0"


def test_after_a_job_goes_on_from_where_the_shutdown_saved_it(root):
    fred = account(root, "fred")
    await_growth(fred.work / "counted")
    fred.open_gate()
    job = fred.wait_for((fred.work / "id").read_text())
    assert (job["exit_status"], job["start_count"]) == ("0", "2")
    assert_counts_up(fred.work / "counted")
