"""`torsion why`, `torsion doctor` and the logs, on a personal cluster."""

import json
import socket
import time

from tests.support.findings import await_finding, await_health, findings
from tests.support.scheduling import set_policy, submit
from tests.support.shell import HOST, wait_until


def why(cluster, job_id):
    return cluster.ok("torsion", "why", job_id)


def test_why_tells_how_each_job_ended_and_what_to_do(cluster):
    cases = {
        ("true",): ("succeeded after 00:00:0", "Timeline:"),
        ("exit 3",): ("its script exited with 3", "torsion logs -e"),
        ("no-such-command",): ("exited with 127", "a command was not found"),
        ("kill -SEGV $$",): ("stands for SIGSEGV", "ulimit -s"),
        ("sleep 99", "-l", "walltime=1"): ("killed at its walltime", "Ask for more"),
        ("exit $PBS_ARRAYID", "-t", "0-1"): ("1 succeeded, 1 failed", "torsion why '5[1]"),
        ("exit 254",): ("its script exited with 254",),
        ("true", "-S", "/no/shell"): ("could not start its shell", "gave with -S"),
    }
    jobs = {cluster.qsub(*words): wanted for words, wanted in cases.items()}
    for job_id, wanted in jobs.items():
        cluster.wait_for(job_id)
        told = why(cluster, job_id)
        assert all(text in told for text in wanted), told
    assert f"`torsion logs -e '5[1].{HOST}'`" in why(cluster, "5[1]")
    timeline = json.loads(cluster.ok("torsion", "why", "--json", "4"))["timeline"]
    assert [event["source"] for event in timeline] == ["server", "server", HOST, HOST, "server"]
    assert "The script began" in timeline[2]["text"]
    unknown = cluster.run("torsion", "why", "99", "0")
    assert unknown.returncode == 153 and "Unknown Job Id" in unknown.stderr and unknown.stdout


def test_doctor_finds_what_keeps_jobs_from_starting(cluster):
    assert cluster.ok("torsion", "doctor") == "Found no problem.\n"
    cluster.ok("qstop", "batch")
    await_finding(cluster, "queue batch", "it is stopped", "qstart batch", serious=False)
    job_id = submit(cluster, 4)
    await_finding(cluster, "queue batch", "stopped, with 1 unfinished job", "qstart batch")
    result = cluster.run("torsion", "doctor")
    assert result.returncode == 1 and result.stdout.startswith("PROBLEM  queue batch: it is")
    cluster.qmgr("set server scheduling = false")
    cluster.ok("qdisable", "batch")
    cluster.ok("qstart", "batch")
    await_finding(cluster, "server", "scheduling is turned off", "scheduling = true")
    await_finding(cluster, "queue batch", "disabled, and is the default", "qenable batch")
    set_policy(cluster, "USERCFG[DEFAULT] MAXPROC=3")
    await_finding(cluster, job_id, "MAXPROC", "qalter")
    cluster.ok("torsion", "policy", "reset")
    cluster.qmgr(f"set node {HOST} np = 2")
    await_finding(cluster, job_id, "it can never start", "qalter")
    cluster.ok("qdel", job_id)
    cluster.ok("qenable", "batch")
    cluster.qmgr("set server scheduling = true")
    cluster.ok("pbsnodes", "-o", "-N", "new disk", HOST)
    await_finding(cluster, HOST, "offline (new disk)", "pbsnodes -c", serious=False)
    await_health(cluster)


def test_doctor_works_without_the_daemons(make_cluster):
    cluster = make_cluster()
    await_finding(cluster, HOST, "there is no cluster", "torsion up")
    cluster.up()
    cluster.kill("pbs_server")
    await_finding(cluster, HOST, "pbs_server is not running; its log ends at", "torsion up")
    assert (
        "see `torsion doctor`"
        in cluster.run("torsion", "why", "0", env={"TORSION_RETRY_SECONDS": "0"}).stderr
    )
    cluster.up()
    cluster.kill("pbs_mom")
    await_finding(cluster, HOST, "pbs_mom is not running", "torsion up")
    cluster.ok("torsion", "down")
    assert ["told to stop" in finding["cause"] for finding in findings(cluster)] == [True, True]


def test_logs_reach_syslog_and_the_server_fold_repeats_and_are_pruned(make_cluster):
    cluster = make_cluster()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        cluster.variables["TORSION_SYSLOG"] = "@" + (name := f"torsion-{time.time_ns()}")
        syslog.bind(f"\0{name}")
        cluster.up()
        first = syslog.recv(4096).decode()
    assert first.startswith(f"<30>pbs_server[{cluster.daemon('pbs_server').pid}]: Torsion")

    days = [
        time.strftime("%Y%m%d", time.localtime(time.time() - days_ago * 86400))
        for days_ago in (2, 9)
    ]
    files = [
        cluster.home / directory / name
        for directory in ("server_logs", "mom_logs")
        for name in (*days, "notes")
    ]
    for path in files:
        path.touch()
    cluster.qmgr("set server log_keep_days = 5")
    wait_until(
        lambda: [path.exists() for path in files] == [True, False, True] * 2, "old logs to go"
    )

    saver = cluster.work / "save"
    saver.write_text("#!/bin/sh\necho no tape; exit 1\n")
    saver.chmod(0o755)
    cluster.qmgr(f"set server checkpoint_script = {saver}, restart_script = {saver}")
    job_id, _ = cluster.start_gated("-c", "enabled")
    for _ in range(3):
        assert cluster.run("qchkpt", job_id).returncode
    said = "its checkpoint failed: the checkpoint_script exited with 1: no tape"
    assert f"{HOST} says: job 0: {said}" in cluster.server_log()
    assert f"{HOST}      job 0: {said}".split() == next(
        line.split()[2:] for line in why(cluster, job_id).splitlines() if f"0: {said}" in line
    )
    cluster.ok("torsion", "down", "--kill-jobs")
    lines = [line for line in cluster.server_log().splitlines() if "was not checkpointed" in line]
    assert len(lines) == 2 and lines[1].endswith("no tape (and 2 more times)")
