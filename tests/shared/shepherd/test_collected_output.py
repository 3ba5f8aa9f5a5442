"""A sweep's output, collected from several nodes."""

from tests.support.shell import wait_until

SCRIPT = "echo {} $(hostname); until [ -e /tmp/gate ]; do sleep 0.05; done"


def test_each_host_that_writes_has_a_file_of_its_own_and_only_the_owner_reads_them(network, alice):
    nodes = [network.add_node(name, shared_homes=name != "n3") for name in ("n1", "n2", "n3")]
    values = [str(number) for number in range(40)]
    words = ("--each", "-", "-N", "s", "--", "sh", "-c", SCRIPT)
    nodes[2].root.ok("install", "-d", "-o", "alice", "/home/alice")
    array = alice.torsion("run", *words, stdin="\n".join(values))
    wait_until(lambda: "n3" in alice.torsion("logs", array))
    for node in nodes:
        node.path("/tmp/gate").touch()
    alice.torsion("wait", array)
    lines = [line.split() for line in alice.torsion("logs", array).splitlines()]
    assert [value for value, _ in lines] == values
    assert {host for _, host in lines} == {"n1", "n2", "n3"}
    # The node that cannot see the directory has the submitting host write for it.
    files = sorted((alice.work / "s.o0").iterdir())
    assert [path.name.partition(".")[0] for path in files] == ["head", "n1", "n2"]
    assert {path.stat().st_uid for path in files} == {2001} and not (alice.work / "s.e0").exists()
    for stranger in (network.bob, network.admin):
        result = stranger.run("torsion", "logs", array)
        assert result.returncode and not result.stdout


def test_output_outlasts_a_power_loss_and_the_absence_of_its_host(network, alice):
    network.set("prologalarm = 3")
    node = network.add_node("n1", shared_homes=False)
    login = network.add_login_host("login1", shared_homes=False)
    script = f"{SCRIPT}; echo oops >&2; exit 1"
    array = login.alice.torsion("run", "--each", "-", "--", "sh", "-c", script, stdin="a\nb\n")
    wait_until(lambda: alice.torsion("logs", array) == "a n1\nb n1")
    login.kill()
    node.path("/tmp/gate").touch()
    assert "undelivered" in alice.wait_for(array)["comment"]
    assert alice.torsion("logs", array) == "a n1\nb n1"
    node.lose_power()
    assert "2 elements: exit status 1" in alice.torsion("why", array)
    node.root.up()
    login.root.up()
    wait_until(lambda: "undelivered" not in alice.job(array)["comment"])
    node.kill()
    assert alice.torsion("logs", array) == "a n1\nb n1"
    assert "| oops" in alice.torsion("why", array)
