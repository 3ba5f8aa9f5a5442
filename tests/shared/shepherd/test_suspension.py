"""Suspending a job that spans nodes."""

from tests.support.shell import wait_until

TASK = """trap 'echo $(hostname) >>warned' USR1
echo $$ >$(hostname).pid
until [ -e gate ]; do sleep 0.05; done
echo done on $(hostname)
"""


def test_an_operator_suspends_a_job_on_all_its_nodes_and_all_are_warned(network, nodes, alice):
    (alice.work / "task").write_text(TASK)
    job = alice.qsub(
        "trap : USR1; pbsdsh -u sh $PWD/task; exit $?",
        "-l",
        "nodes=2:ppn=2,walltime=1:00:00,signal=USR1@30:00",
        "-o",
        "out",
    )
    tasks = [alice.process_in(f"{name}.pid") for name in ("n1", "n2")]
    refused = alice.run("qsig", "-s", "suspend", job)
    assert (refused.returncode, refused.stderr) == (159, f"qsig: Unauthorized Request  {job}\n")

    network.admin.ok("qsig", "-s", "suspend", job)
    assert [task.status() for task in tasks] == ["stopped"] * 2 and alice.states() == "S"
    assert alice.run("qsig", "-s", "resume", job).returncode == 159
    assert alice.output_of("hostname", "-l", "nodes=n2:ppn=4") == "n2\n"
    tasks[1].resume()
    wait_until(lambda: tasks[1].status() == "stopped", "it to be stopped again")
    for host, daemon in ((nodes[1], "pbs_mom"), (network.head, "pbs_server")):
        host.kill(daemon)
        host.root.up()
    for name in ("n1", "n2"):
        network.wait_for_node(name)

    # So that it resumes on other slots of one node.
    alice.qsub("exec sleep 999", "-l", "nodes=n2")
    network.admin.ok("qsig", "-s", "resume", job)
    assert "stopped" not in [task.status() for task in tasks]
    assert alice.job(job)["exec_host"] == "n1/0-1+n2/1-2"
    alice.ok("qalter", "-l", "walltime=30:01", job)
    warned = alice.work / "warned"
    wait_until(lambda: warned.exists() and len(warned.read_text().split()) == 2, "the warnings")
    alice.open_gate()
    assert alice.wait_for(job)["exit_status"] == "0"
    assert sorted(warned.read_text().split()) == ["n1", "n2"]
    assert sorted((alice.work / "out").read_text().splitlines())[-2:] == [
        "done on n1",
        "done on n2",
    ]
