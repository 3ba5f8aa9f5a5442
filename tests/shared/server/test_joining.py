"""Hosts join a shared cluster with tokens, and keep their certificates current."""

import json
import re
import shutil
import time

import pytest
from cryptography import x509

from tests.support.hosts import PORT
from tests.support.shell import wait_until


def refusal(host, token, *words):
    result = host.root.run("torsion", "join", token, *words)
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result
    return result.stderr


def test_a_waiting_job_starts_when_the_first_node_joins(network, alice):
    job = alice.qsub("hostname")
    assert "no node is defined" in alice.job(job)["comment"]
    network.add_host("n1").root.ok("torsion", "join", network.token())
    assert alice.wait_for(job)["exec_host"] == "n1/0"
    assert (alice.work / "STDIN.o0").read_text() == "n1\n"
    status = dict(pair.split("=", 1) for pair in network.node("n1")["status"].split(","))
    assert status["ncpus"] == network.node("n1")["np"]
    assert int(status["physmem"].removesuffix("kb")) > 100_000


def test_a_login_host_submits_but_runs_nothing(network, node):
    login = network.add_login_host("login1")
    assert login.alice.output_of("hostname; echo $PBS_O_HOST") == "n1\nlogin1\n"
    assert "login1" not in network.admin.ok("pbsnodes")
    assert re.search("login host +login1", network.admin.ok("torsion", "status"))
    assert "n1" in login.alice.ok("torsion", "status")


def test_the_servers_own_home_can_be_a_node_too(network, node, alice):
    network.admin.ok("torsion", "join", network.token())
    assert alice.output_of("pbsdsh -s hostname", "-l", "nodes=head+n1") == "head\nn1\n"
    assert alice.output_of("pbsdsh -s hostname", "-l", "nodes=n1+head") == "n1\nhead\n"


def test_a_token_is_good_for_one_host_and_one_hour(network):
    token = network.token()
    (row,) = network.admin.ok("torsion", "token", "--list").splitlines()[1:]
    expiry = time.mktime(time.strptime(" ".join(row.split()[4:6]), "%Y-%m-%d %H:%M:%S"))
    assert expiry <= time.time() + 3600 + abs(time.timezone)
    first = network.add_host("n1")
    first.root.ok("torsion", "join", token)
    first.root.ok("torsion", "join", token)
    assert "is used up" in refusal(network.add_host("n2"), token)
    assert "refused n2 from 10.77.0.3" in network.admin.run("pbsnodes").stderr
    assert "refused n2" in network.head.log("server")


def test_a_rack_token_admits_only_its_names_and_role_until_revoked(network):
    token = network.token("--uses", "3", "--names", "r1-*", "--expires", "never", "--role", "node")
    for name in ("r1-a", "r1-b"):
        network.add_host(name).root.ok("torsion", "join", "-", stdin=f"{token}\r\n")
    other = network.add_host("r2-a")
    assert "only for the names r1-*" in refusal(other, token)
    assert "only for the role node" in refusal(other, token, "--name", "r1-c", "--submit-only")
    (row,) = network.admin.ok("torsion", "token", "--list").splitlines()[1:]
    assert row.split()[1:5] == ["node", "r1-*", "1", "never"]
    network.admin.ok("torsion", "token", "--revoke", row.split()[0])
    assert "revoked" in refusal(other, token, "--name", "r1-c")
    assert network.node("r1-a")["state"] == "free"


def test_expired_forged_and_garbled_tokens_are_refused(network):
    host, brief = network.add_host("n1"), network.token("--expires", "1")
    wait_until(lambda: len(network.admin.ok("torsion", "token", "--list").splitlines()) == 1)
    assert "has expired" in refusal(host, brief)
    start, fingerprint, secret = network.token().rsplit("/", 2)
    assert "never made by this cluster" in refusal(host, f"{start}/{fingerprint}/{'a' * 32}")
    assert "its CA is not the one in the token" in refusal(host, f"{start}/{'a' * 52}/{secret}")
    assert "not a whole token" in host.root.run("torsion", "join", start).stderr
    host.root.ok("torsion", "join", f"{start}/{fingerprint}/{secret}")


def test_only_a_manager_handles_tokens(network, node):
    for login in (network.alice, node.root):
        for words in ([], ["--list"], ["--revoke", "x"]):
            assert "is not a manager" in login.run("torsion", "token", *words).stderr


def test_a_reinstalled_node_keeps_its_settings_but_needs_a_token_made_for_that(network, node):
    network.admin.qmgr("set node n1 properties = fast, note = 'new disk', state = offline")
    fresh = network.add_host("n1")
    assert "a live host is called n1" in refusal(fresh, network.token("--rejoin", "n1"))
    node.root.ok("torsion", "down")
    assert "torsion token --rejoin n1" in refusal(fresh, network.token())
    fresh.root.ok("torsion", "join", network.token("--rejoin", "n1"))
    described = network.wait_for_node("n1", "offline")
    assert (described["properties"], described["note"], described["np"]) == (
        "fast",
        "new disk",
        "4",
    )
    assert "revoked when another host joined as n1" in node.root.run("torsion", "up").stderr
    assert f"pid={fresh.daemon().pid}," in network.node("n1")["status"]


def test_a_name_with_rights_needs_a_token_that_names_it(network):
    network.set("managers += alice@admin1")
    host = network.add_host("admin1")
    assert "has special rights" in refusal(host, network.token(), "--submit-only")
    host.root.ok("torsion", "join", network.token("--names", "admin1"), "--submit-only")


def test_deleting_a_node_revokes_it(network, node):
    network.admin.qmgr("delete node n1")
    wait_until(lambda: "revoked when n1 was deleted" in node.log())
    assert "revoked" in node.alice.run("qstat").stderr
    assert "revoked" in node.root.run("torsion", "status").stdout
    assert "refused n1" in network.admin.run("pbsnodes", "-l").stderr
    node.root.ok("torsion", "join", network.token())
    assert network.admin.run("pbsnodes", "-l").stderr == ""


def test_certificates_renew_themselves_and_an_expired_one_is_refused(network):
    network.set("certificate_lifetime = 8")
    node = network.add_node("n1")
    wait_until(lambda: node.log().count("renewed") >= 3)
    node.kill()
    node.root.up()
    assert node.alice.output_of("echo still here") == "still here\n"
    node.kill()
    pem = (node.home / "mom_priv/identity.pem").read_bytes()
    expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
    wait_until(lambda: time.time() > expiry + 1)
    assert "certificate has expired" in node.root.run("torsion", "up").stderr
    assert "certificate has expired" in network.node("n1")["comment"]
    assert "certificate has expired" in network.head.log("server")


def test_a_host_of_another_cluster_is_told_why_and_so_is_the_admin(network, node):
    network.admin.ok("torsion", "down")
    shutil.rmtree(network.head.home)
    network.admin.ok("torsion", "init", "--listen", f"{network.head.address}:{PORT}")
    wait_until(lambda: "not from this cluster's CA" in node.log())
    wait_until(lambda: f"refused {node.address}" in network.admin.run("pbsnodes", "-l").stderr)


def test_boot_order_does_not_matter(network, node, alice):
    network.admin.ok("torsion", "down")
    node.root.ok("torsion", "down")
    assert "when it can reach it" in node.root.up()
    network.admin.up()
    assert alice.output_of("hostname") == "n1\n"


def test_a_node_keeps_working_when_its_address_changes(network, node, alice):
    network.set("node_check_rate = 3")
    job, _ = alice.start_gated(then="exit 7")
    node.ip("address flush dev eth0\naddress add 10.77.0.99/24 dev eth0")
    alice.open_gate()
    assert alice.wait_for(job)["exit_status"] == "7"


@pytest.mark.parametrize("change", ["the name is gone", "the server has moved"])
def test_a_node_keeps_working_when_the_servers_name_lookup_changes(network, alice, change):
    network.admin.ok("torsion", "init", "--listen", f"batch:{PORT}")
    node, head = network.add_host("n1"), network.head
    node.path("/etc/hosts").write_text(f"{head.address} batch\n")
    token = network.token()
    assert token.startswith(f"torsion://{head.address}:{PORT},batch:{PORT}/")
    node.root.ok("torsion", "join", token.replace(f"{head.address}:{PORT},", ""))
    head.kill("pbs_server")
    node.path("/etc/hosts").write_text("")
    if change == "the server has moved":
        head.ip("address flush dev eth0\naddress add 10.77.0.99/24 dev eth0")
        node.path("/etc/hosts").write_text("10.77.0.99 batch\n")
    network.admin.up()
    assert alice.output_of("hostname") == "n1\n"
    assert (
        f"batch:{PORT}"
        in json.loads((node.home / "mom_priv/membership.json").read_text())["addresses"]
    )


def test_a_personal_home_is_not_taken_over(cluster):
    result = cluster.run("torsion", "init", "--listen", "127.0.0.1:0")
    assert "holds a personal cluster" in result.stderr
    assert "torsion init" in cluster.run("torsion", "token").stderr


def test_several_homes_share_a_machine_with_or_without_root(make_cluster):
    server, *nodes = (make_cluster() for _ in range(3))
    server.ok("torsion", "init", "--listen", "127.0.0.1:0")
    server.qmgr("set server acl_roots = root")
    token = server.ok("torsion", "token", "--uses", "2").strip()
    for number, each in enumerate(nodes):
        each.ok("torsion", "join", token, "--name", f"n{number}")
    script = "pbsdsh -s sh -c 'touch $TMPDIR/mine; echo $PBS_NODENUM $(ls $TMPDIR)'"
    assert server.output_of(script, "-l", "nodes=2").splitlines()[-2:] == ["0 mine", "1 mine"]
    server.ok("torsion", "down", "--kill-jobs")


def test_joining_again_changes_slots_but_not_role_and_needs_a_good_token(network):
    node, token = network.add_host("n1"), network.token()
    node.root.ok("torsion", "join", token)
    assert "n1 is a node" in refusal(node, token, "--submit-only")
    node.root.ok("torsion", "join", network.token(), "--slots", "7")
    assert network.node("n1")["np"] == "7"
    assert "is used up" in refusal(node, token)


def test_a_listing_shortens_a_long_servers_name_to_an_id_that_works(network):
    user = network.add_host("h" * 60).root
    user.up()
    job = user.qsub("true", "-h")
    for words, row in (([], 2), (["-a"], 5)):
        shown = user.ok("qstat", *words).splitlines()[row].split()[0]
        assert job.startswith(shown)
        assert shown != job
    user.ok("qdel", shown)
    assert user.states(job) == "C"


def test_jobs_run_though_short_long_and_reverse_names_disagree(network):
    head, node = network.head, network.add_host("n1.cluster.example")
    head.ip("address add 10.77.0.200/24 dev eth0")
    head.path("/etc/hosts").write_text(
        f"127.0.1.1 head\n10.77.0.200 head.example.org\n{node.address} other.example.org other\n"
    )
    node.path("/etc/hosts").write_text(
        f"127.0.1.1 n1\n10.77.0.98 head n1.cluster.example\n{head.address} gateway.example.org\n"
    )
    node.root.ok("torsion", "join", network.token())
    for user in (network.alice, node.alice):
        assert user.output_of("hostname") == "n1.cluster.example\n"
    assert network.alice.output_of("hostname", "-l", "nodes=n1") == "n1.cluster.example\n"


def test_a_refused_namesake_is_not_why_a_node_is_down(network, node):
    assert "a live host" in refusal(network.add_host("other"), network.token(), "--name", "n1")
    node.root.ok("torsion", "down")
    wait_until(lambda: "its pbs_mom is not connected" in network.node("n1").get("comment", ""))
    assert "slots, its pbs_mom is not connected\n" in network.admin.run("torsion", "status").stdout
