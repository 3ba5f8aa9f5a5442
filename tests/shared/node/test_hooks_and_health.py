"""Prologues, epilogues, and nodes that withdraw when they are unhealthy."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.shell import is_alive, kill_all, wait_until
from torsion.system import cgroups

SHOW = """echo "${0##*/} $(id -un) $PWD $PBS_MSHOST $PBS_NODENUM $SECRET$(printf '[%s]' "$@")" |
    tee -a /tmp/hooks-$(id -un)"""
ROLES = ("prologue", "prologue.user", "epilogue.user", "epilogue")


def test_hooks_run_in_order_as_whom_they_should_with_torques_arguments(network, nodes, alice):
    for host in nodes:
        for role in ROLES:
            host.script(role, SHOW)
            host.script(f"{role}.parallel", SHOW)
    words = ("-N", "args", "-A", "acct", "-l", "nodes=n1+n2", "-v", "SECRET=x")
    session = alice.wait_for(alice.qsub("echo BODY; exit 5", *words))["session_id"]
    job, private = "[0.head][alice][alice][args]", "/var/spool/torsion/mom_priv"
    asked, script = "[nodes=n1+n2,neednodes=n1+n2]", f"[{private}/jobs/0.head.1.SC]"
    before = f"n1 0 {job}{asked}[batch][acct]{script}"
    lines = (alice.work / "args.o0").read_text().splitlines()
    assert lines[:3] == [
        f"prologue root {private} {before}",
        f"prologue.user alice /home/alice {before}",
        "BODY",
    ]
    starts = ("epilogue.user alice /home/alice", f"epilogue root {private}")
    for line, start in zip(lines[3:], starts, strict=True):
        assert line.startswith(f"{start} n1 0 {job}[{session}]{asked}[cput=00:00:")
        assert line.endswith(f",energy_used=0][batch][acct][5]{script}")
    for user, roles in (("root", ROLES[::3]), ("alice", ROLES[1:3])):
        lines = nodes[1].path(f"/tmp/hooks-{user}").read_text().splitlines()
        assert [line.split()[0] for line in lines] == [f"{role}.parallel" for role in roles]
        assert all(" n1 1 " in line for line in lines)


@pytest.mark.parametrize("role", ["prologue", "prologue.user", "prologue.parallel"])
def test_a_prologue_that_exits_1_aborts_the_job(network, nodes, alice, role):
    for host in nodes:
        host.script(role, "exit 1")
    attributes = alice.wait_for(alice.qsub("touch ran", "-l", "nodes=2"))
    assert (attributes["exit_status"], f"the {role} exited with 1" in attributes["comment"]) == (
        "-2",
        True,
    )
    assert not (alice.work / "ran").exists()


@pytest.mark.parametrize(
    ("text", "mode", "why"),
    [
        ("echo no scratch; exit 2", 0o755, "exited with 2 (no scratch)"),
        ("sleep 999", 0o755, "did not finish within 2 s"),
        ("true", 0o777, "writable by nobody else"),
    ],
)
def test_a_failing_prologue_costs_the_job_nothing_and_the_node_returns(
    network, node, alice, text, mode, why
):
    network.set("prologalarm = 2")
    node.script("prologue", text, mode)
    job = alice.qsub("echo ran >> count", "-r", "n")
    wait_until(lambda: why in alice.job(job).get("comment", ""))
    wait_until(lambda: why in network.node("n1").get("comment", ""))
    node.script("prologue", "true")
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "count").read_text() == "ran\n"
    assert not node.processes("sleep")


def test_a_failing_epilogue_keeps_the_exit_status_and_is_mentioned(network, node, alice):
    network.set("prologalarm = 2")
    node.script("epilogue", "sleep 999")
    attributes = alice.wait_for(alice.qsub("exit 5"))
    assert (attributes["exit_status"], attributes["comment"]) == (
        "5",
        "the epilogue did not finish within 2 s",
    )


def test_precancel_runs_while_a_deleted_job_still_lives(node, alice):
    node.script("epilogue.precancel", "kill -0 $5 && echo $1 lives")
    job, _ = alice.start_gated("-o", "out")
    alice.ok("qdel", job)
    wait_until(lambda: not node.processes("sh"))
    wait_until((alice.work / "out").exists)
    assert (alice.work / "out").read_text() == f"{job} lives\n"


def test_a_job_can_be_deleted_during_its_prologue(node, alice):
    node.script("prologue", "touch /tmp/began; sleep 999")
    job = alice.qsub("touch ran")
    wait_until(node.path("/tmp/began").exists)
    alice.ok("qdel", job)
    assert alice.wait_for(job)["exit_status"] == "271"
    wait_until(lambda: not node.processes("sleep"))
    assert not (alice.work / "ran").exists()


@contextmanager
def failing_check(network, node):
    node.path("/tmp/sick").touch()
    path = node.script("health", "[ -e /tmp/sick ] && echo ERROR fan 3 has stopped; exit 0")
    network.admin.qmgr(f"set node n1 node_check_script = {path}")
    yield "ERROR fan 3 has stopped"
    node.path("/tmp/sick").unlink()


@contextmanager
def full_disk(network, node):
    node.root.ok("mount", "-t", "tmpfs", "-o", "size=256k", "spool", "/var/spool/torsion/aux")
    node.root.run("sh", "-c", "cat /dev/zero > /var/spool/torsion/aux/filler")
    yield "/var/spool/torsion/aux is full"
    node.root.ok("rm", "/var/spool/torsion/aux/filler")


@contextmanager
def read_only_disk(network, node):
    node.root.ok("mount", "-t", "tmpfs", "-o", "ro", "spool", "/var/spool/torsion/mom_priv/jobs")
    yield "Read-only file system"
    node.root.ok("mount", "-o", "remount,rw", "/var/spool/torsion/mom_priv/jobs")


@contextmanager
def hung_mount(network, node):
    """A FUSE file system whose daemon never answers."""
    if not os.path.exists("/dev/fuse"):
        pytest.skip("needs /dev/fuse")
    options = "fd=3,rootmode=40000,user_id=0,group_id=0,allow_other"
    script = f"exec 3<> /dev/fuse; mkdir /tmp/hung; mount -i -t fuse -o {options} hung /tmp/hung"
    daemon = node.root.spawn("sh", "-ec", f"{script}; echo mounted; exec sleep 999")
    assert daemon.stdout.readline() == "mounted\n"
    yield "/tmp/hung is hung"
    daemon.kill()


@contextmanager
def memory_pressure(network, node):
    network.admin.qmgr("set node n1 min_free_memory = 1pb")
    yield "memory pressure"
    network.admin.qmgr("unset node n1 min_free_memory")


@pytest.mark.parametrize(
    "fault", [failing_check, full_disk, read_only_disk, hung_mount, memory_pressure]
)
def test_an_unhealthy_node_withdraws_with_a_reason_and_returns_unaided(
    network, nodes, alice, fault
):
    network.set("node_check_interval = 1")
    running, shell = alice.start_gated("-l", "nodes=n1", then="exit 7")
    with fault(network, nodes[0]) as reason:
        wait_until(lambda: reason in network.node("n1").get("comment", ""), reason)
        assert reason in alice.ok("pbsnodes", "-ln") and reason in network.head.log("server")
        alice.qsub("hostname", "-t", "1-8", "-o", "where", "-W", "block=true")
        assert {path.read_text() for path in alice.work.glob("where-*")} == {"n2\n"}
        waiting = alice.qsub("true", "-l", "nodes=n1")
        assert reason in alice.job(waiting)["comment"] and is_alive(shell)
        alice.open_gate()
        assert alice.wait_for(running)["exit_status"] == "7"
    assert alice.wait_for(waiting)["exit_status"] == "0"


def test_a_node_that_breaks_between_checks_swallows_no_job(network, nodes, alice):
    network.set("node_check_interval = 3600")
    with full_disk(network, nodes[0]):
        alice.qsub("hostname", "-t", "1-30", "-r", "n", "-o", "where", "-W", "block=true")
        assert [path.read_text() for path in alice.work.glob("where-*")] == ["n2\n"] * 30


def test_a_job_hung_on_its_output_can_be_deleted_and_stalls_no_other(network, node, alice):
    network.set("node_check_interval = 3600, usecp = '*:/tmp/hung /tmp/hung'")
    alice.output_of("true")
    with hung_mount(network, node):
        stuck = alice.qsub("true", "-o", "/tmp/hung/out")
        assert alice.output_of("echo fine") == "fine\n"
        alice.ok("qdel", stuck)
        assert alice.wait_for(stuck)["exit_status"] == "271"
        wait_until(lambda: "jobs" not in network.node("n1"))


@pytest.mark.parametrize("condition", ["$2 = alice", "$4 = doomed"])
def test_a_job_that_can_never_start_keeps_nobody_else_off_the_node(network, node, alice, condition):
    node.script("prologue", f"[ {condition} ] && exit 2; exit 0")
    doomed = alice.qsub("true", "-N", "doomed", "-l", "ncpus=4")
    assert (network.bob if "alice" in condition else alice).output_of("echo ran") == "ran\n"
    assert "the prologue exited with 2" in alice.job(doomed)["comment"]


def test_a_user_who_spoils_their_spool_harms_nobody(network, alice):
    network.add_node("n1", shared_homes=False)
    assert alice.output_of("chmod 500 /var/spool/torsion/undelivered/alice; echo 1") == "1\n"
    job = alice.qsub("true", "-l", "ncpus=4")
    assert network.bob.output_of("echo ran") == "ran\n"
    assert alice.wait_for(job)["exit_status"] == "0"


def test_a_node_within_a_memory_limit_reports_it_and_withdraws_when_it_is_nearly_reached(
    network, alice
):
    if "memory" not in cgroups.own_groups():
        pytest.skip("needs a version 1 memory cgroup")
    node, box = network.add_host("n1"), Path(cgroups.own_groups()["memory"], f"test-{os.getpid()}")
    box.mkdir()
    try:
        (box / "memory.limit_in_bytes").write_text(str(500 << 20))
        node.root.ok(
            "sh", "-c", f"echo $$ > {box}/cgroup.procs; exec torsion join {network.token()}"
        )
        assert "physmem=512000kb" in network.node("n1")["status"]
        alice.output_of("head -c 380M /dev/zero > /dev/shm/ballast")
        assert "memory pressure" in network.wait_for_node("n1", "down")["comment"]
        node.root.ok("rm", "/dev/shm/ballast")
        assert alice.output_of("echo again") == "again\n"
    finally:
        kill_all(node.processes)
        for directory in (*box.glob("torsion-*"), box):
            wait_until(lambda directory=directory: not (directory / "tasks").read_text())
            directory.rmdir()
