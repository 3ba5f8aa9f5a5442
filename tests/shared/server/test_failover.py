"""A standby server takes over when the leader fails."""

import pytest

from tests.support.failover import FAULTS, server_pair
from tests.support.findings import await_finding
from tests.support.hosts import PORT
from tests.support.shell import number_of, wait_until
from torsion import JobRequest


@pytest.fixture
def pair(namespaces, tmp_path):
    with server_pair(tmp_path) as made:
        yield made


def test_no_job_is_lost_or_run_twice_however_the_leader_fails(pair):
    pair.add_fleet(100, 2)
    ids = []
    for fault in FAULTS:
        with pair.client(pair.standby) as client:
            before = len(ids)
            ids += client.submit_many([JobRequest("0.2", options=["-rn"])] * 3333)
            wait_until(lambda before=before: len(pair.begun()) > before + 300)
            with pair.leader_fails(fault):
                ids.append(client.submit("0"))
                client.wait(ids[-1])
    with pair.client(pair.standby) as client:
        wait_until(lambda: not next(client.jobs(states=["queued", "running"]), None))
        assert {(job.id, job.exit_status, job.starts) for job in client.history()} == {
            (job_id, 0, 1) for job_id in ids
        }
    assert (
        sorted(number for number, _ in pair.begun())
        == list(map(number_of, ids))
        == list(range(10_002))
    )

    def accounted_ends():
        files = (pair.leader.home / "server_priv/accounting").iterdir()
        records = (line.split(";") for path in files for line in path.read_text().splitlines())
        return sorted(record[2] for record in records if record[1] == "E")

    wait_until(lambda: len(accounted_ends()) >= len(ids))
    assert accounted_ends() == sorted(ids)


def test_real_jobs_and_commands_outlast_the_leader_and_the_database(pair):
    network = pair.network
    node, login = network.add_node("n1"), network.add_login_host("login")
    alice, admin = login.alice, network.admin
    assert pair.roles() == {"head": "leads", "spare": "stands by"}
    assert pair.standby.alice.output_of("id -un") == "alice\n"
    assert pair.standby.bob.run("qstop", "batch").returncode == 159
    job_id, _ = alice.start_gated("-r", "n", then="echo over; exit 7")
    waiting = alice.spawn("torsion", "wait", job_id)

    with pair.leader_fails("freeze") as frozen:
        assert alice.output_of("hostname") == "n1\n"
        # Its owner's commands go round it.
        assert admin.states(job_id) == "R"
        await_finding(pair.leader.root, "head", "standby server has been silent")
        late = frozen.alice.spawn("qsub", "-h", "/etc/profile")
    assert late.communicate()[0] == "3.head\n" and alice.states() == "CRCH"
    assert "could not renew its lease" in network.head.log("server")

    node.kill()
    pair.postgres.stop()
    alice.open_gate()
    submitting = alice.spawn("qsub", "-h", "/etc/profile")
    wait_until(lambda: "no server leads" in pair.leader.root.run("torsion", "doctor").stdout)
    wait_until(lambda: "cannot use postgresql" in pair.standby.root.run("torsion", "status").stdout)
    pair.postgres.start()
    node.root.up()
    assert (submitting.communicate()[0], waiting.wait()) == ("4.head\n", 7)
    assert alice.job(job_id)["start_count"] == "1"
    assert (alice.work / "STDIN.o1").read_text() == "over\n"
    assert not any("hush" in host.log("server") for host in (pair.leader, pair.standby))

    other = network.add_host("other")
    for token, words in (
        (network.token(), ["--listen", f":{PORT}"]),
        (network.token("--standby"), []),
    ):
        assert "--standby" in other.root.run("torsion", "join", token, *words).stderr
