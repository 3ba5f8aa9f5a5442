"""Arrays whose elements really run, and a qsub that waits for them."""

import pytest

from tests.support.shell import HOST


@pytest.mark.parametrize(
    ("request_text", "indices"), [("3", [3]), ("1,3,7-9", [1, 3, 7, 8, 9]), ("0-9:4", [0, 4, 8])]
)
def test_each_element_runs_once_under_its_own_name(cluster, request_text, indices):
    script = "echo $PBS_ARRAYID $PBS_JOBID $PBS_JOBNAME"
    job = cluster.qsub(script, "-N", "arr", "-j", "oe", "-t", request_text, "-W", "block=true")
    assert job == f"0[].{HOST}"
    assert {path.name: path.read_text() for path in cluster.work.iterdir()} == {
        f"arr.o0-{index}": f"{index} 0[{index}].{HOST} arr-{index}\n" for index in indices
    }
    assert list(cluster.jobs("-t")) == [f"0[{index}].{HOST}" for index in indices]


def test_blocking_on_an_array_returns_its_first_failure(cluster):
    result = cluster.run(
        "qsub", "-t", "0-5", "-W", "block=true", stdin="exit $((PBS_ARRAYID / 3 * PBS_ARRAYID))"
    )
    assert (result.returncode, result.stdout) == (3, f"0[].{HOST}\n")
    assert "3 of 6 elements failed" in result.stderr
    assert cluster.states("-t") == "C" * 6


def test_blocking_on_a_job_that_is_deleted_fails(cluster):
    waiting = cluster.spawn("sh", "-c", "echo true | qsub -h -W block=true")
    cluster.ok("qdel", waiting.stdout.readline().strip())
    assert "Job deleted at request of" in waiting.communicate()[1]
    assert waiting.returncode == 1
