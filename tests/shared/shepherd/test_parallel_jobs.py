"""Jobs that span nodes, and the tasks that they start there."""

import hashlib
import os
from pathlib import Path

import pytest

from tests.support.shell import is_alive, wait_until


def test_requests_are_placed_with_the_right_node_file_and_exec_host(network, nodes, alice):
    network.add_node("n3", slots=2)
    network.admin.qmgr("set node n2,n3 properties = fast")
    for words, lines, exec_host in (
        ("-l nodes=2:ppn=2:fast+n1:ppn=3", "n2 n2 n3 n3 n1 n1 n1", "n2/0-1+n3/0-1+n1/0-2"),
        ("-l nodes=1+1:ppn=4:fast+n1", "n3 n2 n2 n2 n2 n1", "n3/0+n2/0-3+n1/0"),
        ("-l procs=6", "n1 n1 n1 n1 n2 n2", "n1/0-3+n2/0-1"),
        ("-l select=3:ncpus=2:mpiprocs=1", "n1 n1 n2", "n1/0-3+n2/0-1"),
        ("-l select=2:ncpus=2:mpiprocs=2,place=scatter", "n1 n1 n2 n2", "n1/0-1+n2/0-1"),
        ("-l select=2:ncpus=2:model=fast,place=pack", "n2 n2", "n2/0-3"),
    ):
        assert alice.output_of("cat $PBS_NODEFILE", *words.split()).split() == lines.split(), words
        assert list(alice.jobs().values())[-1]["exec_host"] == exec_host


@pytest.mark.parametrize("words", [["-n"], ["-l", "select=1,place=excl"]])
def test_an_exclusive_job_shares_its_node_with_none(network, node, alice, words):
    first, _ = alice.start_gated()
    alone = alice.qsub("echo $$ > alone; until [ -e second ]; do sleep 0.05; done", *words)
    assert "to itself" in alice.job(alone)["comment"]
    alice.open_gate()
    alice.process_in("alone")
    later = alice.qsub("true")
    assert (alice.states(first, later), network.node("n1")["state"]) == ("CQ", "job-exclusive")
    (alice.work / "second").touch()
    assert alice.wait_for(later)["exit_status"] == "0"


def test_pbsdsh_chooses_lines_of_the_node_file(network, nodes, alice):
    task = "sh -c 'echo $(hostname)/$PBS_NODENUM/$PBS_VNODENUM'"
    options = ("", "-u", "-c 3", "-n 3", "-h n2", "-o -s")
    script = "".join(f"echo $(pbsdsh {option} {task} | sort)\n" for option in options)
    assert alice.output_of(script, "-l", "nodes=2:ppn=2").splitlines() == [
        "n1/0/0 n1/0/1 n2/1/2 n2/1/3",
        "n1/0/0 n2/1/2",
        "n1/0/0 n1/0/1 n2/1/2",
        "n2/1/3",
        "n2/1/2",
        "n1/0/0 n1/0/1 n2/1/2 n2/1/3",
    ]


def test_pbsdsh_reports_failures_in_torques_words(network, nodes, alice):
    commands = ("-n 1 sh -c 'exit 7'", "-n 1 /nosuch", "-n 99 true", "-h n9 true")
    script = "".join(f"pbsdsh {words} 2>&1; echo rc=$?\n" for words in commands)
    assert alice.output_of(script, "-l", "nodes=2").splitlines() == [
        "pbsdsh(): task 1 exit status 7",
        "rc=7",
        "PBS: /nosuch: No such file or directory",
        "pbsdsh(): task 1 exit status 254",
        "rc=254",
        "pbsdsh(): only 2 nodes available",
        "rc=1",
        "pbsdsh(): n9 is not one of the job's nodes",
        "rc=1",
    ]
    assert alice.run("pbsdsh", "true").stderr == "pbsdsh(): not executing under PBS\n"


def test_the_agent_carries_bytes_variables_and_status_only_to_the_jobs_nodes(network, nodes, alice):
    network.add_node("n3")
    data = os.urandom(8 << 20)
    (alice.work / "data").write_bytes(data)
    (alice.work / "data").chmod(0o644)
    script = """mkdir sub; cd sub; export MINE='a  b'
        pbs_tmrsh n2 cat < ../data | sha256sum
        pbs_tmrsh -x n2 -n 'echo "$MINE" $PWD $(id -un) $(hostname);' exit 9; echo $?
        pbs_tmrsh n3 true 2>&1 || true"""
    assert alice.output_of(script, "-l", "nodes=n1+n2").splitlines() == [
        f"{hashlib.sha256(data).hexdigest()}  -",
        "a  b /home/alice/sub alice n2",
        "9",
        "pbs_tmrsh: Invalid request: n3 is not one of the job's nodes",
    ]


def test_a_signal_to_the_agent_reaches_its_task(network, nodes, alice):
    task = 'trap "echo caught; exit 3" TERM; touch ready; while :; do sleep 0.05; done'
    script = f"""pbs_tmrsh n2 '{task}' &
        until [ -e ready ]; do sleep 0.05; done; kill $!; wait $!; echo $?"""
    assert alice.output_of(script, "-l", "nodes=n1+n2") == "caught\n3\n"


def test_tasks_are_contained_and_accounted(network, nodes, alice):
    burn = "ulimit -t 2; while :; do :; done"
    script = f"pbs_tmrsh n2 '{burn}'; pbs_tmrsh n2 'setsid sleep 999 & echo $! > stray'"
    job, _ = alice.start_gated("-l", "nodes=n1+n2", before=script)
    stray = alice.process_in("stray")
    assert "/torsion-" in Path(f"/proc/{stray.pid}/cgroup").read_text()
    assert network.node("n2")["jobs"] == f"0/{job}"
    alice.open_gate()
    attributes = alice.wait_for(job)
    assert not is_alive(stray)
    assert attributes["resources_used.cput"] >= "00:00:01"
    assert (attributes["exit_status"], attributes.get("comment")) == ("0", None)


def test_slots_and_gpus_are_freed_only_after_the_processes_die(network, nodes, alice):
    network.admin.qmgr("set node n1,n2 gpus = 1")
    stubborn = "trap '' TERM; echo \\$\\$ > pid-\\$PBS_NODENUM; while :; do sleep 0.05; done"
    job = alice.qsub(f'pbsdsh sh -c "{stubborn}"', "-l", "nodes=2:gpus=1")
    pids = [alice.process_in(f"pid-{number}").pid for number in range(2)]
    heirs = [
        alice.qsub(f"! kill -0 {pid}", "-l", f"nodes=n{number}:gpus=1")
        for number, pid in enumerate(pids, 1)
    ]
    assert "waits for 1 GPU" in alice.job(heirs[1])["comment"]
    alice.ok("qdel", job)
    assert [alice.wait_for(heir)["exit_status"] for heir in heirs] == ["0", "0"]


def test_a_task_loses_no_byte_when_every_daemon_is_killed_or_cut_off(network, nodes, alice):
    network.set("node_check_rate = 3")
    task = (
        "i=0; until [ -e gate ]; do i=$((i+1)); echo $i; sleep 0.01; done; echo $i > last; exit 5"
    )
    job = alice.qsub(f"pbs_tmrsh n2 '{task}'", "-l", "nodes=n1+n2", "-k", "o", "-o", "out")

    def await_more_output():
        size = (alice.work / "out").stat().st_size
        wait_until(lambda: (alice.work / "out").stat().st_size > size + 100, "more output")

    wait_until((alice.work / "out").exists)
    for host, daemon in ((network.head, "pbs_server"), *((host, "pbs_mom") for host in nodes)):
        await_more_output()
        host.kill(daemon)
        host.root.up()
    await_more_output()
    network.head.cut_off()
    network.wait_for_node("n2", "down")
    network.head.reconnect()
    await_more_output()
    alice.open_gate()
    attributes = alice.wait_for(job)
    assert (attributes["exit_status"], attributes["start_count"]) == ("5", "1")
    last = int((alice.work / "last").read_text())
    assert (alice.work / "out").read_text().split() == [
        str(number) for number in range(1, last + 1)
    ]


def test_jobs_turn_off_the_tm_launcher_and_may_lock_all_the_memory_allowed(network, node, alice):
    allowed = node.root.ok("bash", "-c", "ulimit -l unlimited 2>/dev/null; ulimit -Hl").strip()
    output = alice.output_of("echo $OMPI_MCA_plm $OMPI_MCA_ras; ulimit -l")
    assert output.split() == ["^tm", "^tm", allowed]


def test_a_job_spans_an_old_node_and_one_that_was_added_while_it_waited(network, node, alice):
    network.admin.qmgr("create node n2")
    job = alice.qsub("pbsdsh -u hostname", "-l", "nodes=2", "-o", "out")
    network.add_node("n2")
    assert alice.wait_for(job)["exit_status"] == "0"
    assert sorted((alice.work / "out").read_text().split()) == ["n1", "n2"]


def test_features_and_lists_of_hosts_choose_the_node(network, nodes, alice):
    network.admin.qmgr("set node n2 properties = big")
    for wish in ("feature=big", "feature=huge|big", "hostlist=n2", "hostlist=^n1", "host=n2"):
        assert alice.output_of("hostname", "-l", wish) == "n2\n"
