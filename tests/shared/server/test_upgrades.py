"""Hosts move from one release to another, one at a time, under running jobs."""

import json
import shutil

import pytest

from tests.homes import installations
from tests.homes.stored import STATE_ARCHIVES, command_outputs, unpack
from tests.support.checkpoints import SAVING_COUNTER, Logs, assert_counts_up, await_growth
from tests.support.findings import await_finding
from tests.support.hosts import PORT, Network
from tests.support.releases import command_from, copy_package
from tests.support.shell import wait_until
from torsion import __version__
from torsion.protocol.framing import OLDEST_PROTOCOL, PROTOCOL_VERSION

pytestmark = pytest.mark.cold_start

NEXT_PROTOCOL = PROTOCOL_VERSION + 1


def install_later_release(host, oldest=OLDEST_PROTOCOL):
    """Installs a release with a newer protocol, and more fields in the opening messages."""
    versions = "OLDEST_PROTOCOL, PROTOCOL_VERSION = {}, {}"
    hello_field = "    oldest_version: int = 1\n"
    welcome_field = "    protocol: int = 1  # As agreed"
    edits = [
        (
            "protocol/framing.py",
            versions.format(OLDEST_PROTOCOL, PROTOCOL_VERSION),
            versions.format(oldest, NEXT_PROTOCOL),
        ),
        ("protocol/node_messages.py", hello_field, f"{hello_field}    novelty: int = 7\n"),
        (
            "protocol/node_messages.py",
            welcome_field,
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
        return [
            line for line in node.log().splitlines() if "the server" in line or "started" in line
        ]

    wait_until(lambda: connections()[-1].endswith(f"in protocol {version}"), f"protocol {version}")


def test_hosts_are_upgraded_and_taken_back_one_at_a_time_under_running_jobs(network, nodes, alice):
    head, (first, second) = network.head, nodes
    network.set("spool_as_final_name = true")  # The test watches a job's output grow.
    for host in (head, first, second):
        install_later_release(host)
    parallel_job, _ = alice.start_gated(
        "-rn", "-l", "nodes=n1+n2", then="pbsdsh hostname > hosts; exit 7"
    )

    restart(first, "pbs_mom", later=True)
    wait_until(lambda: first.log().count("in protocol") == 2)
    await_protocol(first, PROTOCOL_VERSION)
    options = ("-c", "signal=USR1", "-l", "nodes=n1", "-o", "counted")
    counter = alice.qsub(SAVING_COUNTER, *options)
    await_growth(Logs(alice, counter))

    restart(head, "pbs_server", later=True)
    await_protocol(first, NEXT_PROTOCOL)
    wait_until(lambda: second.log().count("in protocol") == 2)
    await_protocol(second, PROTOCOL_VERSION)
    assert second.alice.output_of("hostname", "-l", "nodes=n2") == "n2\n"

    # A shepherd must keep working after its own release has been removed.
    restart(first, "pbs_mom", later=False)
    shutil.rmtree(first.path("/tmp/later"))
    alice.ok("qhold", counter)
    alice.ok("qrls", counter)
    await_growth(Logs(alice, counter))

    alice.open_gate()
    job = alice.wait_for(parallel_job)
    assert (job["exit_status"], job["start_count"]) == ("7", "1")
    assert sorted((alice.work / "hosts").read_text().split()) == ["n1", "n2"]
    assert alice.wait_for(counter)["exit_status"] == "0"
    assert_counts_up(alice.work / "counted")


def test_a_node_with_no_protocol_in_common_is_told_so_and_keeps_its_jobs(network, node, alice):
    job_id, _ = alice.start_gated("-rn")
    install_later_release(node, oldest=NEXT_PROTOCOL)
    restart(node, "pbs_mom", later=True)
    await_finding(network.admin, "n1", "so the server needs an upgrade", "version of Torsion")
    wait_until(lambda: f"it speaks protocol {NEXT_PROTOCOL} and the server speaks" in node.log())
    restart(node, "pbs_mom", later=False)
    alice.open_gate()
    assert alice.wait_for(job_id)["exit_status"] == "0"


@pytest.fixture(params=STATE_ARCHIVES, ids=lambda archive: archive.name)
def stored(request, namespaces, tmp_path):
    network = Network(tmp_path)
    try:
        head = network.add_host("head")
        yield head, unpack(request.param, head)
    finally:
        network.destroy()
    network.check_no_faults()


def test_a_state_directory_that_an_earlier_release_stored_opens_whole(stored):
    head, stored_outputs = stored
    alice = head.alice
    head.root.up()
    assert alice.wait_for("7")["exit_status"] == "9", "only the node's journal had this end"
    outputs = command_outputs(head)
    settings = "qmgr -c 'print server'"
    stored_outputs[settings].remove("set server login_shell = cached")
    assert "set server login_shell = always" in outputs[settings]
    stored_outputs["showconfig | grep -v default"].remove("# Torsion version 0.1.0")
    for command, lines in outputs.items():
        assert [line for line in stored_outputs[command] if line not in lines] == [], command

    # The first report comes from the totals that the migration has made, and the second from jobs.
    usage = ("torsion", "usage", "--since", "all", "--by", "queue", "--json")
    reports = [json.loads(head.root.ok(*usage, *words)) for words in ((), ("--name", "*"))]
    for row in (*reports[0], *reports[1]):
        del row["capacity_core_hours"], row["utilisation"]  # These change as time passes.
    assert reports[0] == reports[1] and sum(row["jobs"] for row in reports[0]) >= 3

    head.root.ok("releaseres", "upkeep")
    alice.ok("qrls", "2", "3", "5")
    await_growth(Logs(alice, "5"))
    alice.open_gate()
    assert [alice.wait_for(job_id)["exit_status"] for job_id in "2345"] == ["0"] * 4
    assert (alice.work / "held.o2").read_text() == "grüß dich\n"
    assert len(list(alice.work.glob("array.o3-*"))) == 5
    assert_counts_up(alice.work / "counted")
    assert alice.qsub("true") == "8.head"


@pytest.fixture(params=installations.RELEASES, ids=lambda archive: archive.name)
def earlier_cluster(request, namespaces, tmp_path):
    """A head and one node, which run an earlier release's own code."""
    network = Network(tmp_path)
    try:
        package = installations.unpack_release(request.param, network)
        head, node = network.add_host("head"), network.add_host("n1")
        for host in (head, node):
            installations.install(host, package)
        head.root.ok("torsion", "init", "--listen", f"{head.address}:{PORT}")
        network.admin = head.root
        network.join(node, "--slots", "3")
        yield network, request.param.name.removesuffix(".tar.xz")
    finally:
        network.destroy()
    network.check_no_faults()


def test_a_cluster_of_an_earlier_release_is_upgraded_in_place_under_running_jobs(earlier_cluster):
    network, release = earlier_cluster
    head, node = network.hosts
    alice = head.alice

    def await_versions(of_server, of_node):
        assert f"pbs_version = {of_server}" in head.root.qmgr("list server")
        wait_until(lambda: f"version={of_node}" in network.node("n1").get("status", ""))

    def outcome(job_id):
        job = alice.wait_for(job_id)
        output = alice.work / f"STDIN.o{job_id.partition('.')[0]}"
        return job["exit_status"], job["start_count"], output.read_text(), job.get("comment")

    await_versions(release, release)
    head.root.qmgr("set server resources_default.walltime = 10:00")  # This lets jobs backfill.
    array = alice.qsub("[ -e mended ] || exit $((PBS_ARRAYID % 2))", "-t", "1-4", "-h")
    alice.ok("qdel", "0[4]")
    alice.ok("qrls", array)
    alice.wait_for(array)
    options = ("-rn", "-l", "walltime=1:00:00")
    lasting, _ = alice.start_gated(*options, before="echo before", then="echo after; exit 7")
    queued = alice.qsub("echo queued", "-l", "nodes=1:ppn=3")
    held = alice.qsub('echo "$GREETING"', "-h", "-v", "GREETING=grüß dich")

    installations.upgrade(head)
    await_versions(__version__, release)
    # The new server drives the old node, and that node's old commands still reach it.
    assert outcome(node.alice.qsub("echo mixed; exit 3")) == ("3", "1", "mixed\n", None)
    assert "no node has a release that can" in alice.run("torsion", "run", "--", "true").stderr
    spanning, _ = alice.start_gated("-rn", before="echo early", then="pbsdsh hostname; exit 5")

    installations.upgrade(node)
    await_versions(__version__, __version__)
    assert alice.states(lasting, queued, held, spanning) == "RQHR"
    assert f"was started by Torsion {release}" in alice.run("torsion", "attach", lasting).stderr
    assert outcome(alice.qsub("echo new")) == ("0", "1", "new\n", None)
    alice.open_gate()
    assert outcome(lasting) == ("7", "1", "before\nafter\n", None)
    assert outcome(spanning) == ("5", "1", "early\nn1\n", None)
    assert outcome(queued) == ("0", "1", "queued\n", None)
    alice.ok("qrls", held)
    assert outcome(held) == ("0", "1", "grüß dich\n", None)
    assert alice.wait_for(alice.torsion("run", "--", "true"))["exit_status"] == "0"
    assert alice.job(alice.torsion("rerun", array, "--failed"))["job_array_request"] == "1,3-4"
