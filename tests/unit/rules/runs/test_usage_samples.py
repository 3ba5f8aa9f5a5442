"""A run's CPU and memory over time, from the nodes' reports to the API's samples."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.operations import count_operations
from tests.support.rig import Rig
from torsion.model import usage_series
from torsion.model.run import Ending, RunEnd, Usage
from torsion.pbs import exit_status
from torsion.protocol import node_messages, requests
from torsion.rules.events import Now
from torsion.server.queries.usage_samples import samples_of

MB = 1 << 20


class Job:
    """A job that keeps one core busy on each of its nodes, which report when the test says."""

    def __init__(self, width=1, **fields):
        self.rig = Rig([1] * width)
        self.number = self.rig.submit("low", f"nodes={width},walltime=1000:00:00", **fields)
        self.nodes = self.rig.nodes_of(self.number)
        self.walltime_s = self.earlier_s = 0
        self.peak_kb = 0

    def status(self, node):
        (status,) = self.rig.node_runs[node].values()
        return status

    def advance(self, seconds):
        self.walltime_s += seconds
        self.rig.now = Now(self.rig.now.wall + seconds, self.rig.now.uptime + seconds)

    def usage(self):
        return Usage(self.walltime_s, self.walltime_s - self.earlier_s, self.peak_kb)

    def report(self, node, megabytes, **fields):
        self.peak_kb = max(self.peak_kb, megabytes << 10)
        status = self.status(node)
        status.usage, status.recent_memory_kb = self.usage(), megabytes << 10
        self.rig.send_from_node(node, node_messages.Update(replace(status, **fields)))

    def run(self, seconds, megabytes, every_s=5, **fields):
        """The nodes take turns to report, as real ones have no common beat."""
        for _ in range(seconds // every_s):
            for node in self.nodes:
                self.advance(every_s / len(self.nodes))
                self.report(node, megabytes, **fields)
            self.rig.commit()

    def end(self, megabytes, status=0):
        self.peak_kb = max(self.peak_kb, megabytes << 10)
        for node in reversed(self.nodes):
            is_first = node == self.nodes[0]
            code = status if is_first else exit_status.DELETED
            if not is_first:
                self.report(self.nodes[0], megabytes, script_ended=True)
            self.report(node, megabytes, end=RunEnd(Ending.FINISHED, "", code, usage=self.usage()))
            self.rig.node_runs[node].clear()
        self.rig.commit()

    def stored(self):
        return self.rig.store.last_run(self.number, None)

    def samples(self):
        return samples_of(self.rig.cluster, self.stored())

    def megabytes(self):
        return [sample.memory_bytes / MB for sample in self.samples()]


def spans(samples):
    return [end - start for start, end in pairwise([0, *(each.walltime_s for each in samples)])]


def cpu_s(samples):
    return sum(each.cores * span for each, span in zip(samples, spans(samples), strict=True))


def has_steady_rate(samples, cores):
    return all(sample.cores == pytest.approx(cores, rel=0.01) for sample in samples)


def test_memory_is_seen_to_fall_while_a_job_runs_and_after_its_end():
    job = Job()
    for megabytes in (10, 300, 20):
        job.run(5, megabytes)
    assert job.megabytes() == [10, 300, 20]
    job.advance(4)
    job.end(30)
    job.rig.restart()
    assert job.megabytes() == [10, 300, 20, 30]
    assert spans(job.samples()) == [5, 5, 5, 4] and has_steady_rate(job.samples(), 1)


@pytest.mark.parametrize("seconds", [0.25, 2])
def test_a_short_job_stores_no_series_but_has_one_sample(seconds):
    job = Job()
    job.advance(seconds)
    job.report("n1", 7)
    job.end(7)
    assert job.stored().usage_series == b""
    assert (job.megabytes(), spans(job.samples())) == ([7], [seconds])


def test_a_node_of_the_first_release_gives_its_peak():
    job = Job()
    for megabytes in (10, 300, 20):
        job.run(5, megabytes, recent_memory_kb=None)
    assert job.megabytes() == [10, 300, 300]


def test_a_job_that_is_killed_for_memory_ends_at_its_peak():
    job = Job()
    job.run(10, 10)
    job.advance(4)
    job.peak_kb = 500 << 10
    job.end(10, exit_status.OVER_MEMORY)
    assert job.megabytes() == [10, 10, 500]


def test_a_long_run_is_thinned_evenly_and_keeps_its_peak():
    job = Job()
    job.run(300, 10)
    job.run(5, 900)
    job.run(20_000, 10)
    job.advance(1)
    job.end(10)
    samples = job.samples()
    assert 90 < len(samples) <= usage_series.MAX_POINTS
    assert max(spans(samples)) < 3 * min(spans(samples)[:-1])
    assert sorted(job.megabytes())[-2:] == [10, 900]
    assert cpu_s(samples) == pytest.approx(job.stored().usage.cpu_s)
    assert has_steady_rate(samples, 1)


def test_a_crash_of_the_server_loses_only_the_detail_of_the_last_quarter():
    job = Job()
    job.run(1000, 10)
    assert usage_series.last_point(job.stored().usage_series).walltime_s >= 740
    job.rig.restart()
    job.run(50, 20)
    assert job.samples()[-1].walltime_s == 1050 and has_steady_rate(job.samples(), 1)


def test_runs_that_are_due_together_are_stored_over_several_commits():
    rig = Rig([40])
    rig.submit("low", array="1-40")
    stored_counts = []
    for walltime_s in (35, 40, 45):
        for status in rig.node_runs["n1"].values():
            status.usage = Usage(walltime_s)
        rig.wait(5)
        runs = rig.store.element_runs(0, 1, 40).values()
        stored_counts.append(sum(bool(run.usage_series) for run in runs))
    assert stored_counts == [16, 32, 40]


def test_a_parallel_run_is_summed_at_a_steady_rate():
    job = Job(width=4)
    job.run(60, 100)
    for node in job.nodes:
        job.status(node).usage = job.usage()
    job.rig.restart()
    job.run(60, 10)
    job.advance(1)
    job.end(10)
    samples = job.samples()
    assert max(job.megabytes()) == 400 and job.megabytes()[-1] == 40
    assert has_steady_rate(samples, 4)
    assert cpu_s(samples) == pytest.approx(job.stored().usage.cpu_s)


def test_a_silent_sister_makes_no_dip_or_spike():
    job = Job(width=2)
    job.run(20, 10)
    for _ in range(10):
        job.advance(5)
        job.report(job.nodes[0], 10)
    job.run(20, 10)
    assert has_steady_rate(job.samples(), 2)


def test_a_report_costs_no_more_for_a_wider_job():
    def cost(width):
        job = Job(width)
        job.run(60, 10)
        job.advance(5)
        return count_operations(lambda: [job.report(node, 10) for node in job.nodes[:2]])

    assert cost(40) <= 1.2 * cost(4)


def test_a_suspension_and_a_restart_of_pbs_mom_leave_no_trace():
    job = Job()
    job.run(10, 10)
    job.rig.signal("suspend", job.number)
    for _ in range(5):
        job.rig.wait(100)
    job.rig.signal("resume", job.number)
    # At first, a new pbs_mom knows neither the walltime nor the memory.
    job.report("n1", 10, usage=Usage(), recent_memory_kb=0)
    assert job.megabytes() == [10, 10]
    job.run(10, 10)
    assert spans(job.samples()) == [5] * 4 and has_steady_rate(job.samples(), 1)


def test_one_sample_covers_the_runs_before_a_checkpoint():
    job = Job(checkpoint="signal=USR1")
    job.run(100, 50)
    job.rig.send(requests.Hold([str(job.number)], "u"))
    job.rig.commit()
    job.rig.settle()
    assert cpu_s(job.samples()) == pytest.approx(100)
    job.rig.ask(requests.Hold([str(job.number)], "u", release=True))
    job.earlier_s, job.peak_kb = 100, 0
    job.run(10, 20)
    assert job.megabytes() == [50, 20, 20]
    job.end(20)
    assert spans(job.samples()) == [100, 5, 5] and has_steady_rate(job.samples(), 1)
