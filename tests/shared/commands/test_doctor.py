"""Each finding about a host, from the real fault."""

import glob
import signal
import time
from pathlib import Path

import pytest
from cryptography import x509

import torsion
from tests.support.findings import await_finding, await_health, findings
from tests.support.hosts import PORT, USERS
from tests.support.shell import wait_until


def test_a_node_that_cannot_reach_the_server_says_why_on_both_sides(network, node, alice):
    admin = network.admin
    assert not [finding for finding in findings(admin) + findings(node.alice) if finding["serious"]]
    network.set("node_check_rate = 3")
    running, _ = alice.start_gated()
    node.cut_off()
    await_finding(admin, "n1", "with 1 job on it", "run `torsion doctor` on n1")
    assert "For n1: run `torsion doctor` on n1" in alice.ok("torsion", "why", running)
    await_finding(node.root, "n1", f"cannot connect to {network.head.address}:{PORT}", "firewalls")
    node.reconnect()
    await_health(admin)
    timeline = alice.ok("torsion", "why", running)
    assert "n1      It dropped out" in timeline and "n1      It connected" in timeline

    network.head.kill("pbs_server")
    await_finding(admin, "head", "pbs_server is not running", "torsion up")
    await_finding(node.root, "n1", "Connection refused")
    await_finding(node.alice, "n1", "no contact with the server", "ask an admin")
    admin.up()
    await_health(admin)
    for _ in range(3):
        node.kill()
        node.root.up()
    await_finding(admin, "n1", "dropped out 3 times", "mom_logs")
    network.head.daemon("pbs_server").send_signal(signal.SIGSTOP)
    await_finding(admin, "head", "the server does not answer", "harm no job")


def test_hosts_whose_certificates_are_revoked_or_have_expired(network, node):
    admin = network.admin
    network.set("certificate_lifetime = 4")
    brief = network.add_node("brief")
    brief.kill()
    admin.qmgr("delete node n1")
    await_finding(admin, "n1", "its certificate was revoked", "torsion join")
    await_finding(node.root, "n1", "its certificate was revoked")
    pem = (brief.home / "mom_priv/identity.pem").read_bytes()
    expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
    wait_until(lambda: time.time() > expiry + 1)
    brief.root.run("torsion", "up")
    await_finding(admin, "brief", "its certificate has expired", "--rejoin brief")
    await_finding(brief.root, "brief", "its certificate expired at", "--rejoin brief")


@pytest.mark.cold_start
def test_a_node_with_another_clock_version_and_users(network, alice):
    if not (libraries := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        pytest.skip("needs Debian's faketime")
    odd = network.add_host("odd", users=USERS | {"alice": 3001}, shared_homes=False)
    source = Path(torsion.__file__).resolve()
    odd.path("/tmp/older.py").write_text(source.read_text().replace(torsion.__version__, "0.0.0.1"))
    odd.root.ok("mount", "--bind", "/tmp/older.py", source)
    odd.root.ok("mount", "-t", "tmpfs", "none", source.with_name("__pycache__"))
    clock = {"LD_PRELOAD": libraries[0], "FAKETIME": "+300", "DONT_FAKE_MONOTONIC": "1"}
    odd.root.ok("torsion", "join", network.token(), "--no-start")
    odd.root.spawn("pbs_mom", env=clock)
    admin = network.admin
    await_finding(admin, "odd", "ahead of the server's", "NTP")
    await_finding(admin, "odd", "it runs Torsion 0.0.0.1", "install one version")
    await_finding(odd.bob, "server", "this command is 0.0.0.1", "install one version")
    await_finding(admin, "odd", "alice has uid 3001 there, and 2001 on head", "same name and uid")
    await_finding(odd.alice, "you", "alice has uid 3001 on odd", "same name and uid")
    job_id = alice.qsub("true")
    await_finding(alice, "odd", "alice has uid 3001 on odd, but 2001", "give alice the same")
    assert "For odd: give alice the same name and uid" in alice.ok("torsion", "why", job_id)


def test_a_node_without_room_cgroups_or_a_working_criu(network, alice):
    admin, node = network.admin, network.add_host("n1")
    await_finding(admin, "server", "it has no node", "torsion token")
    (criu := node.path("/tmp/criu")).write_text("#!/bin/sh\necho Error: too old; exit 1\n")
    criu.chmod(0o755)
    node.root.variables["PATH"] = f"/tmp:{node.root.variables['PATH']}"
    node.root.ok("mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup")
    node.root.ok("mount", "-t", "tmpfs", "-o", "size=8m,mode=755", "small", "/var/spool")
    network.join(node)
    await_finding(admin, "n1", "only by polling", "as root", serious=False)
    await_finding(admin, "n1", "too old", "restart its pbs_mom", serious=False)
    node.root.run("sh", "-c", "cat /dev/zero > /var/spool/filler")
    await_finding(admin, "n1", "has only 0 MB free", "make room")
    job_id = alice.qsub("true")
    await_finding(admin, "n1", "is full", "returns to service by itself")
    assert "is full" in alice.ok("torsion", "why", job_id)
    network.head.kill("pbs_server")
    causes = " ".join(finding["cause"] for finding in findings(node.root))
    assert all(text in causes for text in ("has only 0 MB free", "withdrawn", "polling", "too old"))


def test_a_deferred_job_is_traced_to_the_prologue_on_its_nodes(network, nodes, alice):
    for node in nodes:
        node.script("prologue", '[ "$2" != alice ] || { echo no scratch for $2 >&2; exit 2; }')
    job_id = alice.qsub("true")
    await_finding(network.admin, job_id, "it is deferred", f"torsion why {job_id}")
    told = alice.ok("torsion", "why", job_id)
    assert "prologue" in told.splitlines()[0] and "n1" in told and "n2" in told


def test_a_node_that_was_defined_with_its_domain_and_joined_without(network, node):
    admin = network.admin
    admin.qmgr("create node n1.example.org")
    await_finding(admin, "n1.example.org", "not joined", "torsion join TOKEN --name n1.example.org")
    await_finding(admin, "n1", "defined as n1.example.org", "delete node n1'", serious=False)
    admin.qmgr("delete node n1.example.org")
    assert not [finding for finding in findings(admin) if "example.org" in finding["cause"]]
