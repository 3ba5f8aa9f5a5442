"""The summary's counts of jobs agree with the letters that `qstat -t` shows."""

from collections import Counter

from tests.support.scheduling import ENDLESS
from torsion.model.run import Ending, RunEnd
from torsion.pbs import exit_status
from torsion.protocol import requests
from torsion.rules.explain import cluster_statistics


def check_counts(site, expected):
    assert Counter(site.states("-t").replace("C", "")) == Counter(expected)
    letters = Counter(expected)
    loads = cluster_statistics.queue_loads(site.rig.cluster)
    counts = {
        state: sum(getattr(load, state) for load in loads)
        for state in ("running", "suspended", "queued", "held")
    }
    assert list(counts.values()) == [*map(letters.__getitem__, "RSQ"), letters["H"] + letters["W"]]


def test_a_suspended_job_is_not_running(site):
    job_id = site.qsub(ENDLESS, "-l", "ncpus=4")
    assert "suspended" not in site.ok("torsion", "top", "--once")
    site.ok("qsig", "-s", "suspend", job_id)
    check_counts(site, "S")
    assert "0 running, 0 queued, 0 held, 1 suspended" in site.ok("torsion", "top", "--once")
    site.qsub(ENDLESS, "-l", "ncpus=4")
    site.rig.send(requests.Signal([job_id], "resume"))
    site.rig.commit()
    check_counts(site, "SR")


def test_limits_holds_dependencies_and_times(site):
    array = site.qsub(ENDLESS, "-t", "1-9%6")
    site.qsub("true", "-h")
    site.qsub("true", "-W", f"depend=afterokarray:{array}")
    site.qsub("true", "-a", "209901010000", "-t", "1-2")
    check_counts(site, "RRRRQQHHH" + "HHWW")


def test_jobs_in_a_routing_queue(site):
    site.qmgr("create queue route queue_type = route, enabled = true")
    site.qmgr("set queue route route_destinations = batch")
    job_id = site.qsub(ENDLESS, "-q", "route")
    site.qsub(ENDLESS, "-q", "route", "-t", "1-3%2")
    check_counts(site, "QQQH")
    site.ok("qhold", job_id)
    site.restart()
    check_counts(site, "HQQH")
    site.ok("qstart", "route")
    check_counts(site, "HRRH")


def test_a_deferred_job_is_queued(site):
    site.rig.immediate_end = lambda node, order: RunEnd(Ending.NEVER_BEGAN, "its prologue failed")
    site.qsub(ENDLESS)
    jobs = site.rig.cluster.jobs
    for _ in range(100):
        if jobs.is_deferred(jobs[0]):
            break
        site.wait(10)
    assert jobs.is_deferred(jobs[0])
    check_counts(site, "Q")


def test_checkpointed_elements_count_within_their_arrays_limit(site):
    array = site.qsub(ENDLESS, "-t", "1-6%3", "-c", "signal=USR1")
    site.qmgr("set server scheduling = false")
    site.rig.send(requests.Hold([array], "u"))
    site.rig.commit()
    site.rig.settle()
    check_counts(site, "HHHHHH")
    site.ok("qrls", array)
    assert site.rig.cluster.placeholders.of(0)
    check_counts(site, "QQQHHH")


def test_retries_with_more_memory_count_within_their_arrays_limit(site):
    array = site.qsub(ENDLESS, "-t", "1-4%2", "-l", "mem=100mb,retries=1,retry_mem=2")
    site.qmgr("set server scheduling = false")
    site.end(array.replace("[]", "[1]"), status=exit_status.OVER_MEMORY)
    assert site.rig.cluster.placeholders.of(0)
    check_counts(site, "QRHH")
