"""The CPU and memory of a real job over time."""

import sys

import pytest

from tests.support.shell import number_of
from torsion.server.queries.usage_samples import samples_of
from torsion.store.location import PostgresLocation, opened

MB = 1 << 20
# A point covers about four seconds, so the first and last stages each have one to themselves.
PROGRAM = """
import time
def work(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.001)
work(5.5)
held = b"x" * (150 << 20)
work(2.5)
del held
work(9)
"""


def test_memory_rises_and_falls(cluster):
    # This makes the node report every second.
    cluster.qmgr("set server node_check_rate = 6")
    job_id = cluster.qsub(f"#!{sys.executable} -S\n{PROGRAM}")
    cluster.wait_for(job_id)
    cluster.torsion("down")
    with opened(cluster.paths, PostgresLocation.of(cluster.paths), to_change=False) as store:
        run = store.last_run(number_of(job_id), None)
    # A run with an outcome needs nothing from the server's memory.
    samples = samples_of(None, run)
    sizes = [sample.memory_bytes for sample in samples]
    assert sizes[0] < 50 * MB and 0 < sizes[-1] < 50 * MB, samples
    assert 150 * MB <= max(sizes) <= run.usage.memory_kb << 10
    starts = [0, *(sample.walltime_s for sample in samples)]
    cpu_s = sum(
        sample.cores * (sample.walltime_s - start)
        for sample, start in zip(samples, starts, strict=False)
    )
    assert cpu_s == pytest.approx(run.usage.cpu_s)
    assert all(0 <= sample.cores < 1.5 for sample in samples)
