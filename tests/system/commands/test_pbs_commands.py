"""TORQUE's commands, where their output depends on a real node, pipe or restart."""

import re
import subprocess

from tests.support.shell import HOST, wait_until
from torsion.daemon.own_user import own_account

USER, _, GROUP, _, _ = own_account()


def test_full_listings_have_torques_attributes_in_its_order(cluster):
    job = cluster.qsub("exit 3", "-N", "done", "-l", "walltime=3600,nodes=1")
    attributes = cluster.wait_for(job)
    expected = """Job_Name Job_Owner resources_used.cput resources_used.vmem resources_used.walltime
        resources_used.mem resources_used.energy_used job_state queue server Checkpoint ctime
        Error_Path exec_host Hold_Types Join_Path Keep_Files Mail_Points mtime Output_Path Priority
        qtime Rerunable Resource_List.walltime Resource_List.nodes Resource_List.nodect session_id
        Variable_List euser egroup queue_type etime exit_status submit_args start_time start_count
        fault_tolerant comp_time job_radix total_runtime submit_host init_work_dir
        request_version"""
    assert list(attributes) == expected.split()
    assert attributes["Output_Path"] == f"{HOST}:{cluster.work}/done.o0"
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}", attributes["comp_time"])
    wrapped = cluster.ok("qstat", "-f", job)
    assert "\n\t" in wrapped
    assert wrapped.replace("\n\t", "") == cluster.ok("qstat", "-f", "-1", job)


def test_a_listing_into_a_closed_pipe_ends_quietly(cluster):
    cluster.qsub("true", "-h", "-t", "1-100000")
    result = cluster.run("sh", "-c", "qstat -t | head -1")
    assert (result.stdout[:6], result.stderr) == ("Job ID", "")


def test_a_listing_that_spans_a_restart_is_whole(cluster):
    cluster.qsub("true", "-h", "-t", "1-20000")
    listing = cluster.spawn("qstat", "-t", stderr=subprocess.STDOUT)
    first = listing.stdout.readline()
    cluster.kill("pbs_server")
    cluster.up()
    rows = [first, *listing.stdout][2:]
    assert [row.partition("]")[0] for row in rows] == [f"0[{n}" for n in range(1, 20001)]


def test_a_small_job_passes_one_that_does_not_fit_and_each_wait_has_its_reason(cluster):
    def reason(job):
        return cluster.job(job)["comment"].removeprefix("Not Running: ")

    # One such reservation fits into the memory that is free, and two do not.
    free_kb = int(re.search(r"availmem=(\d+)kb", cluster.ok("pbsnodes"))[1])
    memory = f"mem={free_kb * 2 // 3}kb"
    cluster.start_gated("-l", f"ncpus=2,{memory}")
    wide, large = cluster.qsub("true", "-l", "ncpus=3"), cluster.qsub("true", "-l", memory)
    assert cluster.output_of("echo passed") == "passed\n"
    assert reason(wide).startswith("it waits for 3 slots to be free; nodes are reserved for it")
    assert re.match(r"it waits for \w+ of memory to be free; ", reason(large))
    for command, expected in (
        (f"set node {HOST} state=offline, note=repairs", f"{HOST} is offline (repairs)"),
        (f"set node {HOST} np=2", "it needs 3 slots on one node, and the most is 2"),
        ("set queue batch started=false", "queue batch is stopped"),
        ("set server scheduling=false", "scheduling is turned off on the server"),
    ):
        cluster.qmgr(command)
        assert reason(wide) == expected
    cluster.open_gate()
    cluster.qmgr(f"s s scheduling=t; s q batch started=t; s n {HOST} np=4,state=free")
    assert [cluster.wait_for(job)["exit_status"] for job in (wide, large)] == ["0", "0"]


def test_pbsnodes(cluster):
    cluster.qmgr(f"set node {HOST} properties = fast,big")
    first, _ = cluster.start_gated("-l", "nodes=1:ppn=3:fast")
    second, _ = cluster.start_gated()
    assert re.sub("status = .*\n +containment = .*", "status", cluster.ok("pbsnodes", "-a")) == (
        f"{HOST}\n     state = job-exclusive\n     power_state = Running\n     np = 4\n"
        f"     properties = fast,big\n     ntype = cluster\n"
        f"     jobs = 0-2/{first},3/{second}\n     status\n\n"
    )
    assert cluster.ok("pbsnodes", ":big").startswith(HOST)
    assert cluster.ok("pbsnodes", "-l") == ""
    cluster.ok("pbsnodes", "-o", "-N", "bad disk", HOST)
    assert cluster.ok("pbsnodes", "-ln") == f"{HOST:20} {'offline,job-exclusive':26} bad disk\n"
    cluster.ok("pbsnodes", "-c", "-N", "", HOST)
    cluster.kill("pbs_mom")
    wait_until(lambda: cluster.ok("pbsnodes", "-l") == f"{HOST:20} down,job-exclusive\n")
    assert cluster.ok("pbsnodes", "-ln").endswith(" down (its pbs_mom is not connected)\n")
    result = cluster.run("pbsnodes", "nosuch")
    assert result.returncode == 1
    assert result.stderr == "pbsnodes: Unknown node  MSG=cannot locate specified node\n"


def test_accounting_records_are_torques(cluster):
    cluster.qmgr("set server next_job_number = 40")
    cluster.wait_for(cluster.qsub("exit 3", "-N", "three", "-l", "walltime=3600,nodes=1"))
    cluster.ok("qdel", cluster.qsub("true", "-h"))
    cluster.ok("qstat")
    days = sorted(cluster.home.glob("server_priv/accounting/[0-9]*"))
    text = "".join(path.read_text() for path in days)
    text = re.sub(r"(?m)^\d\d/\d\d/\d{4} \d\d:\d\d:\d\d;", "", text)
    text = re.sub(r"\b([cqe]time|start|end|session|v?mem|cput)=\d+", r"\1=N", text)
    start = (
        f"40.{HOST};user={USER} group={GROUP} jobname=three queue=batch ctime=N qtime=N etime=N"
        f" start_count=1 start=N owner={USER}@{HOST} exec_host={HOST}/0"
        " Resource_List.walltime=01:00:00 Resource_List.nodes=1 Resource_List.nodect=1"
        " Resource_List.neednodes=1 "
    )
    assert re.sub(r"used.walltime=\d\d:\d\d:\d\d", "used.walltime=T", text).splitlines() == [
        f"Q;40.{HOST};queue=batch",
        f"S;{start}",
        f"E;{start}session=N total_execution_slots=1 unique_node_count=1 end=N Exit_status=3"
        " resources_used.cput=N resources_used.vmem=Nkb resources_used.walltime=T"
        " resources_used.mem=Nkb resources_used.energy_used=0",
        f"Q;41.{HOST};queue=batch",
        f"D;41.{HOST};requestor={USER}@{HOST}",
    ]
