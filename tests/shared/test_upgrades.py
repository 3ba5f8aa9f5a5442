"""Hosts move from one release to another, one at a time, under running jobs."""

import shutil

import pytest

from tests.homes.stored import HOMES, unpack, what_commands_say
from tests.support.checkpoints import SAVING_COUNTER, assert_counts_up, await_growth
from tests.support.findings import await_finding
from tests.support.hosts import Network
from tests.support.releases import command_from, copy_package
from tests.support.shell import wait_until
from torsion.wire.framing import OLDEST_PROTOCOL, PROTOCOL_VERSION

NEXT = PROTOCOL_VERSION + 1


def install_later_release(host, oldest=OLDEST_PROTOCOL):
    """It has a newer protocol, and more fields in what the server and a node say first."""
    versions = "OLDEST_PROTOCOL, PROTOCOL_VERSION = {}, {}"
    last_fields = ("    oldest_version: int = 1\n", "    protocol: int = 1  # As agreed")
    edits = [
        (
            "wire/framing.py",
            versions.format(OLDEST_PROTOCOL, PROTOCOL_VERSION),
            versions.format(oldest, NEXT),
        ),
        ("wire/link.py", last_fields[0], f"{last_fields[0]}    novelty: int = 7\n"),
        (
            "wire/link.py",
            last_fields[1],
            "    protocol: int = 1\n    novelty: int = 7  # As agreed",
        ),
    ]
    copy_package(host.path("/tmp/later"), edits)


def restart(host, daemon, *, later):
    host.root.ok("torsion", "down")
    if later:
        host.root.spawn(*command_from("/tmp/later", daemon))
    else:
        host.root.up()


def await_protocol(node, version):
    def connections():
        return [it for it in node.log().splitlines() if "the server" in it or "started" in it]

    wait_until(lambda: connections()[-1].endswith(f"in protocol {version}"), f"protocol {version}")


def test_hosts_are_upgraded_and_taken_back_one_at_a_time_under_running_jobs(network, nodes, alice):
    head, (first, second) = network.head, nodes
    for host in (head, first, second):
        install_later_release(host)
    wide, _ = alice.start_gated("-rn", "-l", "nodes=n1+n2", then="pbsdsh hostname > hosts; exit 7")

    restart(first, "pbs_mom", later=True)
    wait_until(lambda: first.log().count("in protocol") == 2)
    await_protocol(first, PROTOCOL_VERSION)
    options = ("-c", "signal=USR1", "-l", "nodes=n1", "-o", "counted")
    counter = alice.qsub(SAVING_COUNTER, *options)
    await_growth(alice.work / "counted")

    restart(head, "pbs_server", later=True)
    await_protocol(first, NEXT)
    wait_until(lambda: second.log().count("in protocol") == 2)
    await_protocol(second, PROTOCOL_VERSION)
    assert second.alice.output_of("hostname", "-l", "nodes=n2") == "n2\n"

    # A shepherd of the release that goes has nothing left to load.
    restart(first, "pbs_mom", later=False)
    shutil.rmtree(first.path("/tmp/later"))
    alice.ok("qhold", counter)
    alice.ok("qrls", counter)
    await_growth(alice.work / "counted")

    alice.open_gate()
    job = alice.wait_for(wide)
    assert (job["exit_status"], job["start_count"]) == ("7", "1")
    assert sorted((alice.work / "hosts").read_text().split()) == ["n1", "n2"]
    assert alice.wait_for(counter)["exit_status"] == "0"
    assert_counts_up(alice.work / "counted")


def test_a_node_with_no_protocol_in_common_is_told_so_and_keeps_its_jobs(network, node, alice):
    job_id, _ = alice.start_gated("-rn")
    install_later_release(node, oldest=NEXT)
    restart(node, "pbs_mom", later=True)
    await_finding(network.admin, "n1", "so the server needs an upgrade", "version of Torsion")
    wait_until(lambda: f"it speaks protocol {NEXT} and the server speaks" in node.log())
    restart(node, "pbs_mom", later=False)
    alice.open_gate()
    assert alice.wait_for(job_id)["exit_status"] == "0"


@pytest.fixture(params=HOMES, ids=lambda it: it.name)
def stored(request, namespaces, tmp_path):
    network = Network(tmp_path)
    try:
        head = network.add_host("head")
        yield head, unpack(request.param, head)
    finally:
        network.destroy()
    network.check_no_faults()


def test_a_home_that_an_earlier_release_stored_opens_whole(stored):
    head, said_then = stored
    alice = head.alice
    head.root.up()
    assert alice.wait_for("7")["exit_status"] == "9", "only the node's journal had this end"
    for command, lines in what_commands_say(head).items():
        assert [it for it in said_then[command] if it not in lines] == [], command

    head.root.ok("releaseres", "upkeep")
    alice.ok("qrls", "2", "3", "5")
    await_growth(alice.work / "counted")
    alice.open_gate()
    assert [alice.wait_for(it)["exit_status"] for it in "2345"] == ["0"] * 4
    assert (alice.work / "held.o2").read_text() == "grüß dich\n"
    assert len(list(alice.work.glob("array.o3-*"))) == 5
    assert_counts_up(alice.work / "counted")
    assert alice.qsub("true") == "8.head"
