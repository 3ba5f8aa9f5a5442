"""Which exits after the signal of `-c signal=` are checkpoints."""

import pytest

from tests.support.checkpoints import refusal_of

# Each run waits for the signal, and then does as the test says.
SCRIPT = """cd "$PBS_O_WORKDIR"; trap 'got=yes' USR1
until [ "$got" ]; do sleep 0.02; done
echo run >> runs
"""


def submit(cluster, then):
    return cluster.qsub(SCRIPT + then, "-c", "signal=USR1")


@pytest.mark.parametrize(
    ("then", "status", "cause"),
    [('touch "$TORSION_FINISHED_FILE"', "0", ""), ("kill -SEGV $$", "139", "crashed with SIGSEGV")],
)
def test_a_job_that_has_finished_or_crashed_is_not_run_again(cluster, then, status, cause):
    job_id = submit(cluster, then)
    assert cause in refusal_of(cluster, "qchkpt", job_id)
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job["start_count"]) == (status, "1")


def test_success_is_the_end_of_a_job_that_has_saved_with_another_status(cluster):
    job_id = submit(cluster, '[ "$TORSION_RESTART_COUNT" ] || exit 85')
    cluster.ok("qchkpt", job_id)
    refusal_of(cluster, "qchkpt", job_id)
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job["start_count"]) == ("0", "2")


def test_a_job_that_saves_and_exits_with_0_is_not_taken_for_finished(cluster):
    job_id = submit(cluster, "exit 0")
    cluster.ok("qchkpt", job_id)
    cluster.ok("qhold", job_id)
    assert cluster.job(job_id)["job_state"] == "H"
