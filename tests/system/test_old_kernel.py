"""CentOS 7's kernel has no pidfd, close_range, statx, getrandom or memfd_create."""

import platform
import signal
import sys
from pathlib import Path

import pytest

from tests.support.shell import is_alive, is_stopped, wait_until


@pytest.fixture
def old(make_cluster):
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64's numbers for system calls")
    cluster = make_cluster()
    cluster.prefix = (sys.executable, Path(__file__).parents[1] / "support/old_kernel.py")
    cluster.up("--slots", "4")
    return cluster


def test_jobs_are_run_signalled_and_killed_without_pidfd(old):
    trial = f"{sys.executable} -c 'import os; os.pidfd_open(1)' 2>&1 | tail -n 1"
    assert "Function not implemented" in old.output_of(trial)
    assert old.output_of("pbsdsh echo task", "-l", "nodes=1:ppn=2,mem=300mb") == "task\n" * 2

    job_id, shell = old.start_gated(before="(setsid sh -c 'echo $$ > orphan; exec sleep 999' &)")
    orphan = old.process_in("orphan")
    old.kill("pbs_mom")
    old.up()
    old.ok("qsig", "-s", "suspend", job_id)
    wait_until(lambda: is_stopped(orphan), "the job to stand still")
    old.ok("qdel", job_id)
    assert old.wait_for(job_id)["exit_status"] == "271"
    assert not is_alive(shell) and not is_alive(orphan)

    job_id, shell = old.start_gated("-rn")
    shell.parent().send_signal(signal.SIGKILL)
    assert old.wait_for(job_id)["exit_status"] == "-4"
    assert not is_alive(shell)
    old.await_nothing_left()
    old.ok("torsion", "down")
    wait_until(lambda: not old.processes(), "the daemons to go")
