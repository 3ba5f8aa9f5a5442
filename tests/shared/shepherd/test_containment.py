"""Limits on a job's memory, CPUs and GPUs, and what is left when the job has ended."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.shell import is_alive, wait_until
from torsion.system import cgroups

CORES = sorted(os.sched_getaffinity(0))
CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"


def holding(megabytes, then="import time; time.sleep(1.5)"):
    return f"{sys.executable} -c \"held = b'x' * ({megabytes} << 20); {then}\""


def kilobytes(attributes):
    return int(attributes["resources_used.mem"].removesuffix("kb"))


@pytest.fixture
def node(network):
    made = network.add_node("n1")
    if not (containment := network.node("n1")["containment"]).startswith("cgroup"):
        pytest.skip(f"needs cgroups, and has {containment}")
    return made


@pytest.mark.parametrize("then", ["sleep 999", "exit 0"])
def test_a_job_over_its_memory_ends_and_says_so_though_its_shell_survived(node, alice, then):
    attributes = alice.wait_for(alice.qsub(f"{holding(300)}; {then}", "-l", "mem=100mb"))
    assert attributes["exit_status"] == "-10"
    assert "ran out of memory: mem exceeded limit 100mb" in attributes["comment"]
    assert "ran out of memory" in (alice.work / "STDIN.e0").read_text()
    assert alice.output_of(f"{holding(300, 'print(1)')}") == "1\n"


def test_memory_is_divided_among_nodes_by_slots(network, node, alice):
    network.add_node("n2")
    size = ("-l", "nodes=n1:ppn=3+n2,mem=400mb")
    assert alice.output_of(f"{holding(200, 'print(1)')}", *size) == "1\n"
    job = alice.qsub(f"pbsdsh -h n2 {holding(200)}; sleep 999", *size)
    attributes = alice.wait_for(job)
    assert attributes["exit_status"] == "-10"
    assert (
        "on n2: job killed: it ran out of memory: mem exceeded limit 100mb" in attributes["comment"]
    )


def test_pmem_is_for_each_slot(node, alice):
    assert alice.output_of(holding(150, "print(1)"), "-l", "ncpus=2,pmem=100mb") == "1\n"
    assert alice.wait_for(alice.qsub(holding(150), "-l", "pmem=100mb"))["exit_status"] == "-10"


def test_usage_counts_every_process_but_no_cached_file_and_no_earlier_job(node, alice):
    orphan = "(ulimit -t 2; while :; do :; done; ) & echo $! > orphan"
    script = f"""({orphan}); head -c 400M /dev/zero > big; rm big
        for _ in 1 2; do {holding(60, "import time; time.sleep(3)")} & done; wait
        while kill -0 $(cat orphan); do sleep 0.1; done"""
    attributes = alice.wait_for(alice.qsub(script, "-l", "mem=250mb"))
    assert attributes["exit_status"] == "0"
    assert 120 << 10 <= kilobytes(attributes) < 250 << 10
    assert attributes["resources_used.cput"] >= "00:00:01"
    assert kilobytes(alice.wait_for(alice.qsub("sleep 1"))) < 60 << 10


def test_what_an_earlier_job_left_in_shared_memory_is_not_charged_to_the_next(network, node, alice):
    network.admin.qmgr("set node n1 np = 1")
    alice.qsub("head -c 150M /dev/zero > /dev/shm/left")
    assert alice.output_of(holding(50, "print(1)"), "-l", "mem=100mb") == "1\n"


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_cores_are_pinned_unless_slots_exceed_them_or_the_queue_says_not(network, node, alice):
    everything = node.root.ok("sh", "-c", CPUS)
    network.admin.qmgr(f"set node n1 np = {len(CORES) + 1}")
    assert alice.output_of(CPUS) == everything
    network.admin.qmgr("set node n1 np = 2")
    alice.start_gated(before=f"{CPUS} > first")
    escape = f"taskset -c {','.join(map(str, CORES))} sh -c '{CPUS}'"
    assert int(alice.output_of(escape)) != int((alice.work / "first").read_text())
    network.admin.qmgr("set queue batch pin_cores = false")
    assert alice.output_of(CPUS) == everything


def test_a_queue_can_switch_off_the_memory_limit(network, node, alice):
    network.admin.qmgr("set queue batch enforce_memory = false")
    assert alice.output_of(holding(200), "-l", "mem=50mb") == ""


def test_jobs_die_before_daemons(node, alice):
    _, shell = alice.start_gated()
    shepherd = shell.parent().parent()
    scores = [
        Path(f"/proc/{process.pid}/oom_score_adj").read_text()
        for process in (shell, shepherd, node.daemon())
    ]
    assert int(scores[0]) > max(map(int, scores[1:]))


def test_the_shepherd_is_outside_the_jobs_uid_and_cgroup(node, alice):
    _, shell = alice.start_gated()
    shepherd = shell.parent().parent()
    assert (shepherd.name(), tuple(shepherd.uids())) == ("pbs_shepherd", (0, 0, 0))
    groups = [Path(f"/proc/{process.pid}/cgroup").read_text() for process in (shell, shepherd)]
    assert groups[0] != groups[1]


@pytest.mark.parametrize("signal_name", ["KILL", "STOP"])
def test_a_job_that_attacks_its_parent_is_killed_and_lost(network, alice, signal_name):
    node = network.add_node("n1", shared_homes=False)
    script = f"echo $TMPDIR; setsid sleep 999 & kill -{signal_name} $PPID; sleep 999"
    attributes = alice.wait_for(alice.qsub(script))
    assert attributes["exit_status"] == "-4"
    assert "its shepherd was" in attributes["comment"]
    assert not node.processes("sleep")
    assert not node.path((alice.work / "STDIN.o0").read_text().strip()).exists()
    assert alice.output_of("echo fine") == "fine\n"


def test_a_killed_shepherd_leaves_no_process_cgroup_or_tmpdir(node, alice):
    job, shell = alice.start_gated(before="mkdir $TMPDIR/a; chmod 0 $TMPDIR/a")
    shepherd = shell.parent().parent()
    shepherd.send_signal(signal.SIGKILL)
    assert alice.wait_for(job)["exit_status"] == "-4"
    assert not is_alive(shell)
    wait_until(lambda: not list(node.path("/tmp").glob("torsion.*")), "TMPDIR to go")
    own = [Path(directory) for directory in cgroups.own_groups().values()]
    pattern = f"torsion-*-{shepherd.pid}-*"
    wait_until(
        lambda: not any(list(directory.glob(pattern)) for directory in own), "the cgroup to go"
    )


def test_a_user_has_no_process_left_soon_after_their_last_job(node, alice):
    def only_roots_are_left():
        with suppress(psutil.NoSuchProcess):
            return all(process.uids().real == 0 for process in node.processes())

    alice.output_of("setsid sleep 999 &")
    wait_until(only_roots_are_left)


@pytest.mark.parametrize(
    ("limit", "script", "status", "comment"),
    [
        (
            "cput=2",
            "for _ in 1 2; do (while :; do :; done) & done; wait",
            "-12",
            "exceeded limit 2",
        ),
        ("vmem=200mb", "for _ in $(seq 150); do sleep 999 & done; wait", "-10", "vmem"),
        ("vmem=200mb", holding(300), "1", ""),
        ("file=1mb", "exec head -c 2M /dev/zero > big", "153", "File size limit"),
        ("walltime=1", "trap '' TERM; sleep 999", "-11", "walltime"),
    ],
    ids=["cput", "vmem in all", "vmem at once", "file", "walltime"],
)
def test_other_limits(node, alice, limit, script, status, comment):
    attributes = alice.wait_for(alice.qsub(script, "-l", limit))
    assert attributes["exit_status"] == status
    assert comment in attributes.get("comment", "")


def test_cpu_time_adds_up_across_nodes(network, nodes, alice):
    network.set("node_check_rate = 6")
    script = "pbsdsh sh -c 'ulimit -t 3; while :; do :; done'; sleep 999"
    assert alice.wait_for(alice.qsub(script, "-l", "nodes=2,cput=4"))["exit_status"] == "-12"


def test_each_job_has_a_private_tmpdir_that_is_removed(network, node, alice):
    node.root.ok("mkdir", "-m", "1777", "/tmp/scratch")
    network.admin.qmgr("set node n1 tmpdir = /tmp/scratch")
    (alice.work / "keep").mkdir()
    (alice.work / "keep/me").touch()
    script = """stat -c '%U %a' $TMPDIR; dirname $TMPDIR; cd $TMPDIR
        mkdir -p a/b; touch a/b/c; ln -s ~/keep link; chmod 0 a/b a"""
    assert alice.output_of(script, "-V", env={"TMPDIR": "/tmp"}) == "alice 700\n/tmp/scratch\n"
    assert not list(node.path("/tmp/scratch").glob("torsion.*"))
    assert (alice.work / "keep/me").exists()


def test_gpus_are_found_or_declared_and_each_goes_to_one_job(network, alice):
    node = network.add_host("n1")
    node.path("/tmp/nvidia-smi").write_text("#!/bin/sh\nseq 0 2\n")
    node.path("/tmp/nvidia-smi").chmod(0o755)
    node.root.variables["PATH"] = f"/tmp:{node.root.variables['PATH']}"
    network.join(node, "--slots", "4")
    assert network.node("n1")["gpus"] == "3"
    job, _ = alice.start_gated("-l", "gpus=1")
    assert alice.job(job)["exec_gpus"] == "n1-gpu/0"
    script = 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"; cat $PBS_GPUFILE 2>/dev/null || true'
    assert alice.output_of(script, "-l", "nodes=1:gpus=2").split() == [
        "[1,2]",
        "n1-gpu1",
        "n1-gpu2",
    ]
    assert alice.output_of(script, "-v", "CUDA_VISIBLE_DEVICES=0") == "[]\n"
    assert "the most is 3" in alice.run("qsub", "-l", "ngpus=4", stdin="true").stderr
    network.admin.qmgr("set node n1 gpus = 5")
    assert alice.output_of(script, "-l", "select=1:ngpus=4").split()[0] == "[1,2,3,4]"


def test_without_cgroups_a_node_polls_and_says_so(network, alice):
    node = network.add_host("n1")
    node.root.ok("mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup")
    network.join(node)
    assert network.node("n1")["containment"].startswith("polling, because there are no cgroups")
    assert "enforced by polling" in node.log()
    job = alice.qsub(holding(200, "import time; time.sleep(999)"), "-l", "mem=100mb")
    assert "ran out of memory" in alice.wait_for(job)["comment"]
    assert alice.output_of(CPUS).strip().isdigit()
    mapping = "import mmap, time; held = mmap.mmap(0, 0, prot=1); held[::4096]; time.sleep(3)"
    alice.output_of(f"head -c 200M /dev/zero > big; {holding(1, mapping)} < big", "-l", "mem=100mb")
