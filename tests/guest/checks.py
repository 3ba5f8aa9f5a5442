"""Tests that need systemd, pure cgroup v2 or all of root's capabilities.

They change the machine, so only `make guest` runs them.
"""

import os
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.checkpoints import COUNTER, assert_counts_up, await_growth
from tests.support.hosts import PATH
from tests.support.shell import COMMANDS, Shell, check_no_faults, is_alive, wait_until
from torsion.commands.torsion.service import systemd_units
from torsion.daemon import pid_lock
from torsion.state_directory import SYSTEM_STATE_DIRECTORY, StateDirectory

MEMORY_HOG = f"{sys.executable} -c \"import time; held = b'x' * (300 << 20); time.sleep(999)\""
OWN_GROUP = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
IN_SCOPE = ("systemd-run", "--scope", "--quiet")
IN_SESSION = (*IN_SCOPE, "--slice=user-0.slice")

DELEGATED = f"ExecStart={COMMANDS}/pbs_mom\nDelegate=yes\nKillMode=process\nTasksMax=infinity"


class Node:
    """A pbs_mom in the guest, with a name and a state directory of its own."""

    def __init__(self, root, name):
        self.root, self.name, self.home = root, name, Path(f"{SYSTEM_STATE_DIRECTORY}-{name}")
        self.request = ("-l", f"nodes={name}")  # The options that send a job to this node.

    def torsion(self, *words, within=()):
        self.root.ok(*within, "torsion", *words, env={"TORSION_HOME": str(self.home)})

    def join(self, *words, within=()):
        token = self.root.ok("torsion", "token").strip()
        self.torsion("join", token, "--name", self.name, "--slots", "2", *words, within=within)

    def start_as_unit(self, settings):
        self.join("--no-start")
        unit = f"[Service]\nEnvironment=TORSION_HOME={self.home}\n{settings}\n"
        Path(f"/etc/systemd/system/{self.name}.service").write_text(unit)
        self.root.ok("systemctl", "start", self.name)

    def pid(self):
        return pid_lock.holder(StateDirectory(str(self.home)).mom_lock)

    def containment(self):
        def described():
            text = self.root.ok("pbsnodes", self.name)
            return re.search(rf"\bpid={self.pid()}\b", text) and text

        return re.search("containment = (.*)", wait_until(described, "pbs_mom to report"))[1]


@pytest.fixture(scope="module")
def root():
    if os.uname().nodename != "torsion-guest":
        pytest.skip("only for the guest")
    shell = Shell(Path("/root"), {"PATH": PATH, "HOME": "/root"})
    shell.ok("useradd", "--create-home", "--shell=/bin/bash", "alice")
    Path("/etc/security/limits.conf").write_text("alice soft nofile 777\n")
    shell.ok(*IN_SESSION, "torsion", "init", "--listen", "127.0.0.1:15001")
    yield shell
    shell.ok("torsion", "down")
    check_no_faults(Path(SYSTEM_STATE_DIRECTORY))


@pytest.fixture
def alice(root):
    shell = Shell(Path("/home/alice"), {"PATH": PATH, "HOME": "/home/alice"})
    shell.prefix = ("setpriv", "--reuid=alice", "--regid=alice", "--init-groups")
    (shell.work / "gate").unlink(missing_ok=True)
    return shell


@pytest.fixture
def node(root):
    earlier_nodes = list(Path(SYSTEM_STATE_DIRECTORY).parent.glob("torsion-*"))
    new_node = Node(root, f"n{len(earlier_nodes)}")
    yield new_node
    print(root.run("journalctl", "--unit", new_node.name).stdout)
    root.run("systemctl", "stop", new_node.name)
    new_node.torsion("down")
    check_no_faults(new_node.home)


def check_out_of_memory(attributes):
    assert attributes["exit_status"] == "-10"
    assert "exceeded limit 100mb" in attributes["comment"]


def check_containment(node, alice):
    assert node.containment() == "cgroup v2"
    script = f"cat {OWN_GROUP}/memory.max {OWN_GROUP}/../pids.max > limits; {MEMORY_HOG}"
    check_out_of_memory(alice.wait_for(alice.qsub(script, *node.request, "-l", "mem=100mb")))
    memory, tasks = (alice.work / "limits").read_text().split()
    assert 100 << 20 <= int(memory) < 130 << 20
    assert tasks == "max"


@contextmanager
def restarting(node, alice):
    """Checks memory limits before and after a restart, and on a job that runs throughout it."""
    check_containment(node, alice)
    job, _ = alice.start_gated(*node.request, "-l", "mem=100mb", then=MEMORY_HOG)
    before = node.pid()
    yield
    node.root.ok("systemctl", "daemon-reload")
    wait_until(lambda: node.pid() and node.pid() != before, "a new pbs_mom")
    check_containment(node, alice)
    assert alice.states(job) == "R"
    alice.open_gate()
    check_out_of_memory(alice.wait_for(job))


def test_the_unit_contains_jobs_across_a_restart_a_crash_and_a_hang(root, node, alice):
    unit = systemd_units.unit_name(StateDirectory(str(node.home)), "pbs_mom")
    overrides = Path(f"/etc/systemd/system/{unit}.d")
    overrides.mkdir()
    (overrides / "sooner.conf").write_text("[Service]\nWatchdogSec=20\n")
    node.join(within=IN_SESSION)
    node.torsion("up", "--at-boot", within=IN_SESSION)
    with restarting(node, alice):
        root.ok("systemctl", "restart", unit)
        assert root.ok("momctl", "-d", "0", env={"TORSION_HOME": str(node.home)}), "it is ready"
        for number in (signal.SIGKILL, signal.SIGSTOP):
            node.containment()
            failed = node.pid()
            os.kill(failed, number)
            wait_until(lambda failed=failed: node.pid() not in (None, failed), "a new pbs_mom")
        assert root.ok("journalctl", "--unit", unit).count("Watchdog timeout") == 1
        node.torsion("down")
        wait_until(lambda: root.run("systemctl", "is-active", unit).stdout == "inactive\n")
        node.torsion("up", within=IN_SESSION)
        assert root.ok("systemctl", "show", "--value", "-pMainPID", unit) == f"{node.pid()}\n"
    node.torsion("up", "--no-at-boot")
    assert not Path(f"/etc/systemd/system/{unit}").exists()


def test_delegation_alone_contains_jobs_but_cannot_restart_while_one_runs(root, node, alice):
    """systemd starts pbs_mom in the unit's group, but a cgroup that enables the memory controller
    for its children can have no process of its own.
    """
    node.start_as_unit(f"{DELEGATED}\nType=exec")
    check_containment(node, alice)
    _, shell = alice.start_gated(*node.request)
    assert root.run("systemctl", "restart", node.name).returncode
    status = root.run("systemctl", "status", node.name).stdout
    assert re.search("219/CGROUP|Result: resources", status)
    assert not node.pid()
    assert is_alive(shell)
    alice.open_gate()
    wait_until(lambda: not is_alive(shell), "the job to end")


def test_a_node_started_from_a_login_contains_jobs_across_a_restart(node, alice):
    node.join(within=IN_SESSION)
    with restarting(node, alice):
        node.torsion("down", within=IN_SESSION)
        node.torsion("up", within=IN_SESSION)


def test_a_shepherd_killed_in_an_earlier_scope_leaves_nothing(node, alice):
    node.join(within=IN_SESSION)
    job, shell = alice.start_gated(
        *node.request, before=f"(setsid sleep 999 &); echo {OWN_GROUP} >in"
    )
    scope = Path((alice.work / "in").read_text()).parent
    node.torsion("down", within=IN_SESSION)
    node.torsion("up", within=IN_SESSION)
    shell.parent().parent().kill()
    assert alice.wait_for(job)["exit_status"] == "-4"
    wait_until(lambda: not scope.exists(), "the earlier scope to go")


def test_a_job_may_lock_any_memory_and_has_its_users_limits(node, alice):
    node.join(within=IN_SESSION)
    assert alice.output_of("ulimit -l; ulimit -n", *node.request) == "unlimited\n777\n"


def test_in_a_shared_group_a_node_polls_and_says_so(node, alice):
    node.join(within=IN_SCOPE)
    assert re.match("polling, because .* has other processes", node.containment())
    check_out_of_memory(alice.wait_for(alice.qsub(MEMORY_HOG, *node.request, "-l", "mem=100mb")))


def test_criu_restores_an_ordinary_users_job_with_no_more_than_their_rights(root, node, alice):
    node.join(within=IN_SESSION)
    node.containment()
    assert "checkpointing = CRIU\n" in root.ok("pbsnodes", node.name)
    output, data = alice.work / "counted", alice.work / "data"
    alice.ok("sh", "-c", "echo open > data; chmod 600 data; rm -f gate")
    holding = 'exec 3< ~/data 4> "$TMPDIR/gone"; rm "$TMPDIR/gone"; echo kept > "$TMPDIR/kept"\n'
    ending = 'echo $(id -un) $(cat "$TMPDIR/kept" - <&3) > finally'
    options = ("-c", "dir=images", "-k", "o", "-o", "counted", "-l", "mem=100mb", *node.request)
    job = alice.qsub(holding + COUNTER + ending, *options)
    await_growth(output)
    alice.ok("qchkpt", job)
    alice.ok("qhold", job)

    def only_image():
        images = list(alice.work.glob("images/*/*"))
        return images[0] if len(images) == 1 else None

    image = wait_until(only_image)
    assert image.owner() == "alice"

    def why_held_again():
        alice.ok("qrls", job)
        return alice.wait_for(job, "H")["comment"]

    owner = data.stat().st_uid
    os.chown(data, 0, -1)
    assert f"its owner may not open {data}" in why_held_again()
    os.chown(data, owner, -1)
    alice.ok("qrls", job)
    await_growth(output)
    session = wait_until(lambda: alice.job(job).get("session_id"))
    assert "torsion-" in Path(f"/proc/{session}/cgroup").read_text()
    alice.open_gate()
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "finally").read_text() == "alice kept open\n"
    assert_counts_up(output)
    wait_until(lambda: not any(alice.work.glob("images/*")))
