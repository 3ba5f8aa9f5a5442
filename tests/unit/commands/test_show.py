"""`torsion show`, and the names that it and other commands take for a job."""

import pytest

from tests.support.scheduling import ENDLESS
from torsion.model.run import Ending, RunEnd, Usage
from torsion.pbs.exit_status import OVER_MEMORY, OVER_WALLTIME


def end_with(site, status=0, *, walltime_s, cores, megabytes):
    """Makes each run end at once. Element N takes N times as long and as much memory."""

    def immediate_end(node, order):
        factor = order.element or 1
        seconds = factor * walltime_s
        usage = Usage(seconds, cores * seconds, factor * megabytes * 1024)
        return RunEnd(Ending.FINISHED, "", status, usage=usage)

    site.rig.immediate_end = immediate_end


@pytest.mark.parametrize(
    ("resources", "status", "suggestion"),
    [
        ("ncpus=4,mem=6gb,walltime=10:00:00", 0, "ncpus=1,mem=1280mb,walltime=00:15:00"),
        ("nodes=1:ppn=4,mem=2gb,walltime=20:00", 0, "nodes=1:ppn=1"),
        ("mem=2gb,walltime=20:00", 0, None),
        ("mem=1000mb,walltime=10:00:00", OVER_MEMORY, "mem=2gb"),
        ("mem=6gb,walltime=10:00", OVER_WALLTIME, "walltime=00:20:00"),
        # A job that failed may have ended before it needed what it asked for.
        ("ncpus=4,mem=6gb,walltime=10:00:00", 1, None),
    ],
)
def test_a_better_request_is_suggested_where_the_use_shows_one(site, resources, status, suggestion):
    end_with(site, status, walltime_s=600, cores=1, megabytes=1000)
    shown = site.torsion("show", site.qsub(ENDLESS, "-l", resources))
    assert (shown.partition("A better request: -l ")[2] or None) == suggestion


def test_an_array_shows_the_spread_of_its_use(site):
    end_with(site, walltime_s=100, cores=2, megabytes=100)
    shown = site.torsion("show", site.qsub(ENDLESS, "-t", "1-5", "-l", "mem=1000mb"))
    rows = [line.split() for line in shown.splitlines()]
    assert ["Memory", "100mb", "300mb", "500mb", "1000mb", "50%"] in rows
    assert ["CPU", "cores", "2", "2", "2", "1", "200%"] in rows


def test_a_name_or_last_stands_for_ones_own_newest_such_job(site, alice, bob):
    ids = [alice.qsub("true", "-N", name, "-t", "1-2") for name in ("fit", "fit", "fit-2")]
    bob.qsub("true", "-N", "fit")
    site.qmgr("set server keep_completed = 0")
    site.restart()
    for given, job_id in (("fit", ids[1]), ("last", ids[2]), ("fit[2]", "1[2]")):
        for command in ("show", "why", "history"):
            assert job_id.removesuffix("]").partition("].")[0] in alice.torsion(command, given)
        alice.torsion("wait", given)
    assert "neither an id nor the name" in alice.run("torsion", "show", "fi").stderr
