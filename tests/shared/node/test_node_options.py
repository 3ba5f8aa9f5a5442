"""Job options and node settings that take effect on the nodes of a shared cluster."""

from contextlib import suppress

import psutil

from tests.support.hosts import LAB_GROUP
from tests.support.shell import wait_until

GROUPS = "echo $(id -gn) $(id -Gn | tr ' ' '\\n' | sort)"


def test_a_job_runs_in_the_group_that_it_names_and_the_next_does_not(nodes, alice):
    nodes[0].script("prologue", "echo hook $3")
    words = ("-l", "nodes=n1+n2")
    job = f"{GROUPS}; pbsdsh -h n2 id -gn; touch made"
    shown = alice.output_of(job, "-W", "group_list=lab", *words)
    assert shown == "hook lab\nlab alice lab\nlab\n"
    assert (alice.work / "made").stat().st_gid == LAB_GROUP
    assert alice.output_of(job, *words) == "hook alice\nalice alice lab\nalice\n"


def test_the_node_checks_the_group_itself(network, node, alice):
    groups = node.path("/etc/group")
    proper = groups.read_text()
    groups.write_text(proper.replace(f"{LAB_GROUP}:alice", f"{LAB_GROUP}:"))
    job = alice.qsub("id -gn >ran", "-W", "group_list=lab")
    wait_until(lambda: "group lab" in alice.job(job).get("comment", ""))
    assert not (alice.work / "ran").exists()
    described = network.node("n1")
    assert described["state"] == "free" and "group lab" in described["comment"]
    groups.write_text(proper)
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "ran").read_text() == "lab\n"


def test_a_personal_cluster_changes_groups_only_as_root(network):
    host = network.add_host("desk")
    host.root.prefix += ("setpriv", "--groups=lab")
    for login in (host.root, host.alice):
        login.variables["TORSION_HOME"] = f"{login.variables['HOME']}/state"
        login.up("--slots", "1")
    assert host.root.output_of("id -gn", "-W", "group_list=lab") == "lab\n"
    assert host.root.output_of("id -gn") == "root\n"
    shown = host.alice.output_of("id -gn", "-W", "group_list=lab", "-j", "oe").splitlines()
    assert shown[0].startswith("PBS: it runs in the group alice, not lab: ")
    assert shown[1] == "alice"
    assert "not lab" in host.alice.job("0")["comment"]


def test_a_jobs_own_prologue_runs_as_the_user_on_the_first_node_alone(nodes, alice):
    (own := alice.work / "own").write_text("#!/bin/sh\necho $(id -un) $(hostname) >> log\n")
    own.chmod(0o755)
    alice.output_of("true", "-l", "nodes=n1+n2,prologue=/home/alice/own,epilogue=/home/alice/own")
    assert (alice.work / "log").read_text() == "alice n1\n" * 2


def test_signals_niceness_and_walltime_reach_every_node(nodes, alice):
    task = "trap 'echo $PBS_NODENUM $(nice) >> told' USR1; echo $$ > t$PBS_NODENUM"
    (alice.work / "task").write_text(f"{task}\nwhile :; do sleep 0.1; done\n")
    job = alice.qsub("trap : USR1; pbsdsh sh task", "-l", "nodes=n1+n2,nice=19,walltime=600")
    for name in ("t0", "t1"):
        alice.process_in(name)
    alice.ok("qsig", "-s", "USR1", job)
    told = alice.work / "told"
    wait_until(lambda: told.exists() and told.read_text().count("\n") >= 2)
    for node in nodes:
        assert "walltime_limit=00:10:00" in node.root.ok("momctl", "-d3")
    alice.ok("qalter", "-l", "walltime=300", job)
    wait_until(lambda: all("limit=00:05:00" in host.root.ok("momctl", "-d3") for host in nodes))
    alice.ok("qalter", "-l", "walltime=1", job)
    assert alice.wait_for(job)["exit_status"] == "-11"
    assert sorted(told.read_text().splitlines()) == ["0 19", "1 19"]


def test_a_run_whose_go_cannot_be_journalled_never_began(nodes, alice):
    first, sister = nodes
    sister.script("prologue.parallel", "until [ -e /tmp/gate ]; do sleep 0.05; done")
    job = alice.qsub("echo ran >> count", "-l", "nodes=n1+n2", "-r", "n")
    (journal,) = wait_until(lambda: list(first.home.glob("mom_priv/journal/*-0-1.*")))
    wait_until(lambda: b"prepared" in journal.read_bytes())
    (executor,) = first.processes("pbs_deputy")
    shepherd = executor.parent()
    shepherd.rlimit(psutil.RLIMIT_FSIZE, (journal.stat().st_size, psutil.RLIM_INFINITY))
    sister.path("/tmp/gate").touch()
    wait_until(lambda: "cannot write its journal" in alice.ok("tracejob", job))
    with suppress(psutil.NoSuchProcess):
        shepherd.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "count").read_text() == "ran\n"
