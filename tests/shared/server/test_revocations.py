"""Retiring a standby, replacing the authority, and revocations across a restore."""

import json
import sys

from tests.support.failover import server_pair
from tests.support.findings import await_finding, findings
from tests.support.hosts import PORT, started_network
from tests.support.shell import is_alive, wait_until

# It shows the certificate that a server would, and says nothing.
POSE_AS_THE_SERVER = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1])
with context.wrap_socket(socket.create_server(("", int(sys.argv[2]))), server_side=True) as port:
    print("listening", flush=True)
    while True:
        try:
            port.accept()[0].recv(1)
        except OSError:
            pass
"""


def addresses_of(host):
    return json.loads((host.home / "mom_priv/membership.json").read_text())["addresses"]


def test_a_retired_standby_counts_nowhere_and_can_join_anew(namespaces, tmp_path):
    with server_pair(tmp_path) as pair:
        network = pair.network
        head, spare, node = pair.leader, pair.standby, network.add_node("n1")
        assert "head leads" in head.root.run("torsion", "retire-standby", "head").stderr
        refusal = head.root.run("torsion", "replace-authority").stderr
        assert "first run `torsion down` on spare" in refusal
        head.root.ok("torsion", "down")
        wait_until(lambda: addresses_of(node)[0] == f"{spare.address}:{PORT}")
        head.root.up()
        private = head.home / "server_priv"
        kept = {
            name: (private / name).read_bytes() for name in ("identity.pem", "peer.pem", "peers")
        }

        network.admin = spare.root
        said = spare.root.ok("torsion", "retire-standby", "head")
        assert "database's password" in said and "replace-authority" in said
        wait_until(lambda: not head.daemon("pbs_server"), "the retired server to stop")
        assert "this server was retired" in head.root.run("torsion", "up").stderr
        wait_until(lambda: addresses_of(node) == [f"{spare.address}:{PORT}"])
        assert f"{head.address}:" not in network.token()
        assert "head" not in [finding["subject"] for finding in findings(spare.root)]

        # Root there has kept copies.
        for name, content in kept.items():
            (private / name).write_bytes(content)
        assert "retired standby" in head.root.run("qstop", "batch").stderr
        spare.root.ok("torsion", "down")
        spare.path("/tmp/old.pem").write_bytes(kept["identity.pem"])
        poser = spare.root.spawn(sys.executable, "-c", POSE_AS_THE_SERVER, "old.pem", str(PORT))
        assert poser.stdout.readline() == "listening\n"
        wait_until(lambda: "that of a retired standby server" in node.log())
        poser.kill()
        poser.wait()

        spare.root.ok("torsion", "replace-authority")
        network.join(node)
        token = network.token("--standby")
        head.root.ok("torsion", "join", token, "--listen", f"{head.address}:{PORT}")
        wait_until(lambda: pair.roles() == {"head": "stands by", "spare": "leads"})
        assert head.alice.output_of("hostname") == "n1\n"


def test_jobs_and_settings_survive_the_replacement_of_the_authority(network, node, alice):
    admin, login = network.admin, network.add_login_host("login")
    network.join(network.head, "--slots", "2")
    admin.qmgr("set node n1 properties = fast")
    network.set("node_lost_timeout = 1")
    old_token, old_api_token = network.token(), alice.ok("torsion", "api-token").strip()
    ending, shell = alice.start_gated("-r", "y", "-l", "nodes=n1", then="echo over; exit 7")
    task = "touch began; until [ -e gate ]; do sleep 0.05; done; exit 8"
    running = network.bob.qsub(f"pbsdsh -h head sh -c 'cd; {task}'", "-l", "nodes=n1+head")
    wait_until((network.bob.work / "began").exists)
    admin.ok("torsion", "backup", "old.db")

    assert "no server" in node.root.run("torsion", "replace-authority").stderr
    assert "2 hosts must join again: login, n1." in admin.ok("torsion", "replace-authority")
    alice.open_gate()
    wait_until(lambda: not is_alive(shell))
    wait_until(lambda: "not from this cluster's CA" in node.log())
    await_finding(admin, "n1", "has yet to join again", "`torsion join TOKEN`")
    await_finding(node.root, "n1", "does not have the authority", "`torsion join` again")
    await_finding(admin, "login", "has yet to join again", "--submit-only")
    assert {found["subject"] for found in findings(admin) if found["serious"]} == {"login", "n1"}
    assert "join" in alice.ok("torsion", "why", ending)
    assert "not the one in the token" in node.root.run("torsion", "join", old_token).stderr
    assert alice.run("torsion", "api-token", "--revoke", old_api_token).returncode
    assert alice.output_of("hostname") == "head\n"

    network.join(node)
    network.join(login, "--submit-only")
    network.bob.open_gate()
    for job_id, status in ((ending, "7"), (running, "8")):
        job = admin.wait_for(job_id)
        assert (job["exit_status"], job["start_count"]) == (status, "1")
    assert (alice.work / "STDIN.o0").read_text() == "over\n"
    assert (network.node("n1")["properties"], network.node("n1")["np"]) == ("fast", "4")
    assert not [found for found in findings(admin) if found["serious"]]

    admin.ok("torsion", "down")
    assert "The newer one stays" in admin.ok("torsion", "restore", "old.db")
    wait_until(lambda: not any("join" in found["remedy"] for found in findings(admin)))
    assert login.alice.run("qstat").returncode == 0


def test_a_restore_revokes_again_though_the_store_is_lost(namespaces, tmp_path):
    with started_network(tmp_path) as network:
        admin, alice, private = network.admin, network.alice, network.head.home / "server_priv"
        node, token = network.add_node("n1"), network.token()
        api_token = alice.ok("torsion", "api-token").strip()
        admin.ok("torsion", "backup", "old.db")
        admin.qmgr("delete node n1")
        admin.ok("torsion", "token", "--revoke", token)
        alice.ok("torsion", "api-token", "--revoke", api_token)
        network.head.kill("pbs_server")
        for path in private.glob("store.db*"):
            path.unlink()
        (private / "revocations").rename(admin.work / "copy")

        said = admin.ok("torsion", "restore", "old.db", "--revocations", "copy")
        assert "Hosts deleted again: n1." in said and "(alice)" in said and "Not known" in said
        await_finding(admin, "n1", "its certificate was revoked")
        assert "its token was revoked" in node.root.run("torsion", "join", token).stderr
        assert "alice" not in admin.ok("torsion", "api-token", "--list")
