"""CentOS 7's kernel has no pidfd or memfd, and nor has a Python that was built to run there."""

import platform
import signal
import sys
from pathlib import Path

import pytest

from tests.support.releases import command_from, copy_package
from tests.support.shell import is_alive, is_stopped, wait_until

PORTABLE_PYTHON = """import os, signal
del os.pidfd_open, os.memfd_create, signal.pidfd_send_signal
def _posix_spawn(*arguments, **options):
    raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
os.posix_spawn = _posix_spawn
__version__ ="""


@pytest.fixture
def old(make_cluster):
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64's numbers for system calls")
    cluster = make_cluster()
    cluster.prefix = (sys.executable, Path(__file__).parents[2] / "support/old_kernel.py")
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


@pytest.mark.parametrize("old_libc", [False, True])
def test_jobs_and_mail_work_with_a_portable_python(make_cluster, tmp_path, old_libc):
    edits = [("__init__.py", "__version__ =", PORTABLE_PYTHON)]
    if old_libc:
        edits.append(("system/spawn.py", "= 0x80", "= 0x4000"))
    copy_package(tmp_path, edits)
    cluster = make_cluster()
    cluster.ok(*command_from(tmp_path, "torsion"), "up")
    script = "#!/bin/sh\necho $1 $WHO $(($(cut -d' ' -f6 /proc/$$/stat) == $$))"
    assert cluster.output_of(script, "-F", "hello", "-vWHO=you", "-me") == "hello you 1\n"
    assert cluster.wait_for(cluster.qsub("#!/no/such/shell\n:"))["exit_status"] == "127"
    wait_until(cluster.mails, "the mail")
    job_id, shell = cluster.start_gated()
    cluster.ok("qdel", job_id)
    assert cluster.wait_for(job_id)["exit_status"] == "271" and not is_alive(shell)
