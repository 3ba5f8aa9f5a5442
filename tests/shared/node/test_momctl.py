"""momctl across the hosts of a shared cluster."""

import hashlib
import json
import ssl

from tests.support.hosts import PORT
from tests.support.shell import wait_until


def test_a_node_that_is_cut_off_shows_whom_it_trusts_and_what_it_runs(network, node, alice):
    job, _ = alice.start_gated()
    authority = json.loads((node.home / "mom_priv/membership.json").read_text())["authority"]
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(authority)).digest().hex(":").upper()
    network.head.kill("pbs_server")
    wait_until(lambda: "cannot reach the server" in node.root.ok("momctl", "-d0"))
    wait_until(lambda: f"job[{job}]  state=RUNNING" in node.root.ok("momctl", "-d0"))
    shown = node.root.ok("momctl", "-d0")
    assert f"IP address: {node.address} " in shown
    assert f"Server[0]: head ({network.head.address}:{PORT})\n" in shown
    assert f"  Trusted CA (SHA-256):   {digest}\n" in shown
    node.kill()
    assert digest in node.root.run("momctl", "-d0").stdout


def test_only_root_on_the_node_and_operators_elsewhere_may_ask(network, node, alice):
    refused = node.alice.run("momctl", "-d0")
    assert (refused.returncode, refused.stderr) == (1, "Must be run as root\n")
    assert (node.home / "mom_priv/momctl.sock").stat().st_mode & 0o777 == 0o600
    for login in (alice, node.alice):
        assert login.run("momctl", "-h", "n1", "-d0").returncode == 159
    assert "name a node with -h" in network.admin.run("momctl", "-d0").stderr
    network.set("operators = olga@head")
    job, _ = alice.start_gated()
    assert f"job[{job}]" in network.head.olga.ok("momctl", "-h", "n1", "-d0")
    network.head.olga.ok("momctl", "-h", "n1", "-c", job)
    assert "olga@head cleared it from n1" in alice.wait_for(job)["comment"]


def test_many_hosts_are_asked_and_those_that_fail_are_named(network, nodes):
    admin = network.admin
    admin.qmgr("set node n2 properties = fast")
    (admin.work / "hosts").write_text("n1  # the first\n:fast\n")
    for words in (("-h", "n1,n2"), ("-f", "hosts")):
        lines = admin.ok("momctl", "-q", "opsys", *words).splitlines()
        assert [line.split()[0] for line in lines] == ["n1:", "n2:"]
    assert "no node has the property slow" in admin.run("momctl", "-C", "-h", ":slow").stderr
    nodes[0].kill()
    network.wait_for_node("n1", "down")
    result = admin.run("momctl", "-C", "-v", "-h", "n1,n2,n3")
    assert (result.returncode, result.stdout.splitlines()) == (
        1,
        ["mom n2 successfully cycled cycle forced", "Node Summary:  1 Successful  2 Failed"],
    )
    assert "n1: it is down" in result.stderr
    assert "n3: Unknown node" in result.stderr
    nodes[1].freeze()
    assert admin.run("momctl", "-d0", "-h", "n2").returncode == 1


def test_clearing_a_job_on_a_sister_ends_all_of_it(nodes, alice):
    job, _ = alice.start_gated("-l", "nodes=n1+n2")
    assert f"job[{job}]  state=RUNNING sidlist=\n" in nodes[1].root.ok("momctl", "-d0")
    nodes[1].root.ok("momctl", "-c", "all")
    attributes = alice.wait_for(job)
    assert attributes["exit_status"] == "271"
    assert "root cleared it from n2" in attributes["comment"]
