"""A node that runs out of memory. Its memory is that of a cgroup which the test makes."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.hosts import started_network
from tests.support.shell import wait_until
from torsion.system import cgroups

NODE_MB = 500


def holding(megabytes, then="pass"):
    return f"{sys.executable} -Sc \"import os, time; held = b'x' * ({megabytes} << 20)\n{then}\""


UNTIL_GATE = "open('holds', 'w').close()\nwhile not os.path.exists('gate'): time.sleep(0.05)"


@pytest.fixture
def small_memory():
    """Gives the words that run a command in that cgroup."""
    parent = cgroups.own_groups().get("memory")
    if not parent or not os.access(parent, os.W_OK):
        pytest.skip("needs root and the memory controller of cgroup v1")
    (group := Path(parent, f"torsion-test-{os.getpid()}")).mkdir()
    for name in ("limit_in_bytes", "memsw.limit_in_bytes"):
        if (path := group / f"memory.{name}").exists():
            path.write_text(str(NODE_MB << 20))
    yield ("sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh")

    def removed():
        for directory in (*filter(Path.is_dir, group.iterdir()), group):
            with suppress(OSError):
                directory.rmdir()
        return not group.exists()

    wait_until(removed, "the cgroup to go")


def check_what_was_reserved_is_safe(owner, other, *greedy_scripts):
    reserved = owner.qsub(holding(260, UNTIL_GATE), "-l", "mem=300mb", "-d", ".")
    wait_until((owner.work / "holds").exists)
    for script in greedy_scripts:
        greedy = other.qsub(script, "-d", ".", "-e", "err")
        job = other.wait_for(greedy)
        assert (job["exit_status"], job["start_count"]) == ("-10", "2")
        assert "its node ran out of memory" in job["comment"] and "exceeded" not in job["comment"]
        assert "its node ran out" in (other.work / "err.run1").read_text()
        assert "Reserve the memory that the job needs" in other.ok("torsion", "why", greedy)
    job = other.wait_for(other.qsub(holding(245), "-r", "n"))
    assert (job["exit_status"], job["start_count"]) == ("-10", "1")
    owner.open_gate()
    assert owner.wait_for(reserved)["exit_status"] == "0"


def test_on_a_shared_cluster(small_memory, namespaces, tmp_path):
    with started_network(tmp_path) as network:
        node = network.add_host("n1")
        node.root.ok(*small_memory, "torsion", "join", network.token(), "--slots", "4")
        network.set("min_free_memory = 1mb")
        check_what_was_reserved_is_safe(network.alice, network.bob, f"{holding(245)}; exit 0")


def test_on_a_personal_cluster(small_memory, make_cluster):
    cluster = make_cluster()
    cluster.ok(*small_memory, "torsion", "up", "--slots", "4")
    cluster.qmgr("set server min_free_memory = 1mb, login_shell = never")
    check_what_was_reserved_is_safe(cluster, cluster, f"{holding(245)}; exit 0")
    (cluster.work / "gate").unlink()
    (cluster.work / "holds").unlink()

    unreserved = cluster.qsub(holding(260, UNTIL_GATE), "-d", ".")
    wait_until((cluster.work / "holds").exists)
    late = cluster.qsub(holding(260), "-l", "mem=300mb")
    wait_until(lambda: "memory" in cluster.job(late).get("comment", ""))
    cluster.open_gate()
    for job in map(cluster.wait_for, (unreserved, late)):
        assert (job["exit_status"], job["start_count"]) == ("0", "1")
