"""One node in three lacks the program that an array runs."""

import json
import re
import sys

from tests.support.findings import await_finding, findings
from tests.support.shell import wait_until


def test_a_node_that_fails_an_array_is_left_out_and_named(network, alice):
    broken, *healthy = (network.add_node(name) for name in ("n1", "n2", "n3"))
    for host in healthy:
        host.path("/tmp/solver").symlink_to("/bin/true")
    array = alice.qsub("/tmp/solver", "-t", "1-100", "-N", "sweep", "-l", "login_shell=never")
    alice.run("torsion", "wait", array)

    def history(*words):
        return json.loads(alice.ok("torsion", "history", "--json", "-N", "sweep", *words))

    failed = history("--failed")
    assert 3 <= len(failed) <= 20 and len(history()) == 100
    assert failed == history("--node", "n1")
    await_finding(network.admin, "n1", "exit status 127", "pbsnodes -c n1")
    assert not [each for each in findings(network.admin) if each["subject"] in ("n2", "n3")]
    node = network.node("n1")
    assert node["state"] == "free" and "of alice's array 0" in node["comment"]
    assert "of alice's array 0" in alice.ok("checknode", "n1")
    for job_id in (array, failed[0]["id"]):
        assert "The fault may lie with n1" in alice.ok("torsion", "why", job_id)
    assert 'torsion_node_faults{node="n1"} 1.0' in metrics(alice)

    def next_node(user):
        return user.wait_for(user.qsub("true", "-l", "login_shell=never"))["exec_host"]

    assert (next_node(alice), next_node(network.bob)) == ("n2/0", "n1/0")
    broken.path("/tmp/solver").symlink_to("/bin/true")
    network.admin.ok("pbsnodes", "-c", "n1")
    assert next_node(alice) == "n1/0"
    network.head.kill("pbs_server")
    network.admin.up()
    wait_until(lambda: "seems to be repaired" in network.node("n1").get("comment", ""))


def metrics(user):
    """Fetches the metrics from within the test's network."""
    web = user.spawn("torsion", "web", "--port", "0")
    url = re.search(r"http://[^/]+", web.stdout.readline())[0]
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    return user.ok(sys.executable, "-c", fetch, f"{url}/metrics")
