"""Health checks at a job's start and end, and of network mounts and the spool."""

import os

import pytest

from tests.support.shell import wait_until

CHECK = "echo check >> /tmp/events; [ -e /tmp/sick ] && echo ERROR no scratch; exit 0"


def set_up_check(network, node, moment):
    """Returns the file of events, once the periodic check has run."""
    path, events = node.script("health", CHECK), node.path("/tmp/events")
    events.touch()
    events.chmod(0o666)
    settings = f"node_check_interval = 3600, node_check_at = {moment}, node_check_script = {path}"
    network.admin.qmgr(f"set node n1 {settings}")
    wait_until(events.read_text)
    return events


def await_comment(network, text):
    wait_until(lambda: text in network.node("n1").get("comment", ""), text)


def test_a_check_before_each_job_keeps_it_off_a_node_that_has_just_broken(network, node, alice):
    events = set_up_check(network, node, "jobstart")
    events.write_text("")
    for _ in range(2):
        alice.output_of("echo job >> /tmp/events")
    assert events.read_text().split() == ["check", "job", "check", "job"]
    node.path("/tmp/sick").touch()
    job = alice.qsub("hostname", "-r", "n", "-o", "out")
    await_comment(network, "ERROR no scratch")
    network.add_node("n2")
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "out").read_text() == "n2\n"


def test_a_check_after_a_job_is_over_before_the_next_one_starts(network, node, alice):
    network.admin.qmgr("set node n1 np = 1")
    events = set_up_check(network, node, "jobend")
    node.script("health", f"sleep 0.5; {CHECK}")
    job = alice.qsub("echo job >> /tmp/events; touch /tmp/sick", "-t", "1-2")
    await_comment(network, "ERROR no scratch")
    assert events.read_text().count("job") == 1
    node.path("/tmp/sick").unlink()
    node.root.ok("momctl", "-C")
    alice.wait_for(job)
    assert events.read_text().count("job") == 2


def test_a_job_outlasts_a_slow_check_and_can_be_deleted_during_it(network, node, alice):
    events = set_up_check(network, node, "jobstart")
    node.script("health", "echo slow >> /tmp/events; until [ -e /tmp/go ]; do sleep 0.05; done")
    network.set("job_start_timeout = 2")
    wait_until(lambda: "slow" in events.read_text())
    deleted, kept = alice.qsub("touch ran"), alice.qsub("true")
    alice.ok("qdel", deleted)
    assert alice.wait_for(deleted)["exit_status"] == "271"
    node.root.ok("sh", "-c", "sleep 2; touch /tmp/go")
    attributes = alice.wait_for(kept)
    assert (attributes["exit_status"], attributes["start_count"]) == ("0", "1")
    assert not (alice.work / "ran").exists()


def mount_without_a_daemon(node, point, kind, uid):
    """Mounts a file system on which every call fails at once, as on a stale NFS mount."""
    options = f"fd=3,rootmode=40000,user_id={uid},group_id={uid},allow_other"
    node.root.ok(
        "sh", "-ec", f"mkdir {point}; mount -i -t {kind} -o {options} x {point} 3<>/dev/fuse"
    )


@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs /dev/fuse")
def test_a_failed_or_missing_network_mount_withdraws_the_node(network, alice):
    node = network.add_host("n1")
    mount_without_a_daemon(node, "/tmp/alices", "fuse.glusterfs", 2001)
    mount_without_a_daemon(node, "/tmp/data", "fuse.glusterfs", 0)
    node.path("/tmp/fstab").touch()
    node.root.ok("mount", "--bind", "/tmp/fstab", "/etc/fstab")
    network.set("node_check_interval = 1")
    network.join(node)
    await_comment(network, "/tmp/data has failed")
    node.root.ok("umount", "-l", "/tmp/data")
    await_comment(network, "/tmp/data is not mounted")
    node.path("/tmp/fstab").write_text("head:/apps /tmp/work nfs defaults 0 0\n")
    node.root.ok("momctl", "-C")
    await_comment(network, "/tmp/work is not mounted")
    node.root.ok("sh", "-c", "mkdir /tmp/real; mount -t tmpfs x /tmp/real; ln -s real /tmp/work")
    assert alice.output_of("echo ran") == "ran\n"


def test_the_spool_is_probed_and_shown(network, node):
    network.set("node_check_interval = 1, spool_dir = /tmp/gone/spool")
    await_comment(network, "cannot write in /tmp/gone/spool")
    assert "spool directory: '/tmp/gone/spool/'" in node.root.ok("momctl", "-d", "1")
    node.root.ok("mkdir", "-p", "-m", "1777", "/tmp/gone/spool")
    network.wait_for_node("n1")
