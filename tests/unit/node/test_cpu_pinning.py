"""Personal clusters on one machine pin their jobs to different CPUs."""

import os

import pytest

from torsion.model.run import RunId
from torsion.node.launch import cpu_pinning

FIRST, SECOND, THIRD = (RunId("a1", number, 1) for number in range(3))


@pytest.fixture
def clusters(monkeypatch):
    """Two personal clusters, on CPUs that no real cluster can be using."""
    base = os.getpid() * 10_000
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {base, base + 1})
    pinnings = [cpu_pinning.CpuPinning(lambda: 2, shared=False) for _ in range(2)]
    yield (*pinnings, base)
    for pinning in pinnings:
        for run in (FIRST, SECOND, THIRD):
            pinning.release(run)


def test_a_job_gets_all_of_its_cpus_or_is_not_pinned(clusters):
    mine, yours, base = clusters
    assert mine.take(FIRST, (1,)) == [base + 1]
    assert yours.take(SECOND, (0, 1)) == []
    assert yours.take(THIRD, (1,)) == [base]


def test_a_suspended_job_frees_its_cpu_and_resumes_on_a_free_one(clusters):
    mine, yours, base = clusters
    assert mine.take(FIRST, (0,)) == [base]
    mine.suspend_or_resume(FIRST, 1, (0,))
    assert yours.take(SECOND, (0,)) == [base]
    assert (
        mine.suspend_or_resume(FIRST, 2, (0,))
        == mine.suspend_or_resume(FIRST, 2, (0,))
        == [base + 1]
    )
    mine.suspend_or_resume(FIRST, 3, (0,))
    assert yours.take(THIRD, (1,)) == [base + 1]
    assert mine.suspend_or_resume(FIRST, 4, (0,)) == [base, base + 1]
