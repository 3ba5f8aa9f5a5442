"""Thousands of jobs, and hundreds of clients, at once."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.shell import wait_until

JOBS, AT_ONCE = 5000, 1000
# Opening the pipe blocks until the test opens its other end.
SCRIPT = """#!/bin/sh
echo "$PBS_JOBID"
echo >> began
: < gate
exit $((PBS_ARRAYID % 251))
"""


def has_room():
    limits = (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)
    hard_files, processes = resource.getrlimit(limits[0])[1], resource.getrlimit(limits[1])[0]
    return hard_files > 2 * AT_ONCE and not 0 <= processes < 3 * AT_ONCE


@pytest.mark.alone
@pytest.mark.skipif(not has_room(), reason="the limits on processes or open files are too low")
def test_thousands_of_short_jobs_each_end_as_themselves_and_leave_nothing(make_cluster):
    cluster = make_cluster()
    cluster.ok(
        "sh", "-c", f"ulimit -Sn 1024; mkfifo gate; touch began; torsion up --slots {AT_ONCE}"
    )
    cluster.qmgr("set server login_shell = never")
    daemons = [cluster.daemon("pbs_server"), cluster.daemon("pbs_mom")]

    def descriptors():
        return [daemon.num_fds() for daemon in daemons]

    def is_at_rest():
        """Only the daemons, the fork server and its two spare shepherds are left."""
        return len(cluster.processes()) == 5

    before = wait_until(lambda: is_at_rest() and descriptors())
    job = cluster.qsub(SCRIPT, "-d", ".", "-t", f"1-{JOBS}")
    wait_until(lambda: (cluster.work / "began").stat().st_size == AT_ONCE)
    assert cluster.states("-t") == "R" * AT_ONCE + "Q" * (JOBS - AT_ONCE)
    with open(cluster.work / "gate", "w"):
        cluster.wait_for(job)

    elements = cluster.jobs("-t")
    assert len(elements) == len(cluster.accounting("E")) == JOBS
    for index, (job_id, element) in enumerate(elements.items(), 1):
        assert (element["job_state"], element["exit_status"]) == ("C", str(index % 251))
        assert (cluster.work / f"STDIN.o0-{index}").read_text() == f"{job_id}\n"
    # Counting descriptors comes first, because it is cheap while many shepherds are left.
    wait_until(lambda: all(map(int.__le__, descriptors(), before)) and is_at_rest())
    paths = cluster.paths
    directories = (paths.journal, paths.scripts, paths.node_files)
    wait_until(
        lambda: (
            [path.name for directory in directories for path in Path(directory).iterdir()]
            == ["identity"]
        ),
        "the spare files to go",
    )


@pytest.mark.alone
def test_each_of_a_crowd_of_clients_is_answered_or_told_to_retry(cluster):
    cluster.qsub("true", "-h")
    script = Path(__file__).parents[2] / "support/crowd.py"
    crowd = cluster.spawn(sys.executable, script, "500", stdin=subprocess.PIPE)
    assert crowd.stdout.readline() == "begun\n"
    assert cluster.output_of("echo through") == "through\n"
    answers, complaints = crowd.communicate()
    assert (crowd.returncode, complaints) == (0, "") and int(answers.split()[0]) >= 450
