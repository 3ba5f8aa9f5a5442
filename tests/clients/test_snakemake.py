"""Snakemake on a personal cluster."""

import re
import shlex
import signal
import subprocess

from tests.clients.user import DELETED, PROGRAMS
from tests.support.shell import PATIENCE_S, is_alive

ASK_QSTAT = "--cluster-generic-status-cmd", shlex.quote(str(PROGRAMS / "job-status"))


def start(user, target, *words, interval_s=1, **options):
    return user.start(
        "snakemake",
        target,
        f"--snakefile={PROGRAMS / 'Snakefile'}",
        "--executor=cluster-generic",
        "--cluster-generic-submit-cmd=qsub -N {rule} -j oe -l nodes=1:ppn={threads},walltime=600",
        "--cluster-generic-cancel-cmd=qdel",
        "--jobs=4",
        "--scheduler=greedy",
        f"--seconds-between-status-checks={interval_s}",
        *words,
        stderr=subprocess.STDOUT,
        **options,
    )


def finish(process):
    """Returns Snakemake's exit code, its log, and the ids that it got from qsub."""
    log, _ = process.communicate(timeout=4 * PATIENCE_S)
    return process.returncode, log, re.findall(r"with external jobid '(.+)'", log)


def test_a_workflow_runs_one_job_for_each_step(user, cluster):
    code, log, jobs = finish(start(user, "total", *ASK_QSTAT))
    assert (code, len(jobs)) == (0, 3), log
    assert (cluster.work / "total").read_text() == f"{12 + 22}\n"
    assert user.final_statuses() == dict.fromkeys(jobs, 0)
    assert [job["Job_Name"] for job in cluster.jobs().values()] == ["part", "part", "total"]


def test_a_failing_step_fails_the_workflow(user, cluster):
    code, log, (job,) = finish(start(user, "broken", *ASK_QSTAT))
    assert code == 1 and "Error in rule broken" in log, log
    assert not (cluster.work / "never").exists()
    assert user.final_statuses() == {job: 1}


def test_an_interrupt_deletes_the_running_job(user, cluster):
    """Snakemake forgets to cancel a job while it checks on it, so here its checks are rare, and
    are only a look for a marker file."""
    snakemake = start(
        user,
        "endless",
        interval_s=5,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    step = cluster.process_in("endless.pid")
    snakemake.send_signal(signal.SIGINT)
    code, log, (job,) = finish(snakemake)
    assert code == 1 and "Terminating processes on user request" in log, log
    assert user.final_statuses() == {job: DELETED}
    assert not is_alive(step) and not (cluster.work / "not-yet").exists()
