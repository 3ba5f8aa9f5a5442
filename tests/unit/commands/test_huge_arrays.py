"""Listings fold a huge array into a few lines, with true counts."""

import json
from xml.etree.ElementTree import fromstring

from tests.support.shell import HOST


def job_lines(text):
    return [line.split()[0] for line in text.splitlines() if line.lstrip()[:1].isdigit()]


def test_a_million_elements_take_a_few_lines(site):
    site.qmgr("set server scheduling = false")
    site.qsub("true", "-t", "1-1000000%100", "-l", "walltime=1:00:00")
    site.qsub("true", "-t", "1-2", "-h")
    site.ok("qdel", "0[500001-900000]")
    site.ok("qhold", "0[101-1100]")

    shown = site.ok("showq")
    names = [name for name in job_lines(shown) if "[" in name]
    assert names == ["0[](100)", "0[](1000)", "0[](598900)", "1[1]", "1[2]"]
    assert "Total Jobs: 600002   Active Jobs: 0   Idle Jobs: 100   Blocked Jobs: 599902" in shown
    assert "Jobs: 100  Total Backlog:  100.00 ProcHours" in site.ok("showq", "-i")
    assert len(job_lines(site.ok("showq", "-i", "-t"))) == 100
    assert job_lines(site.ok("showq", "-c")) == ["0[](400000)", "400000"]
    queues = fromstring(site.ok("showq", "--xml")).findall("queue")
    assert [queue.get("count") for queue in queues] == ["0", "100", "599902"]
    assert [(job.get("JobID"), job.get("Elements")) for job in queues[1]] == [("0[]", "100")]
    assert job_lines(site.ok("diagnose", "-p")) == ["0[](100)"]
    assert "job 0[](1000)            it has a user hold" in site.ok("diagnose", "-q")

    site.ok("qdel", "0[]", "1[]")
    ids = [f"0[].{HOST}(1000000)", f"1[1].{HOST}", f"1[2].{HOST}"]
    assert job_lines(site.ok("torsion", "history")) == ids
    rows = json.loads(site.ok("torsion", "history", "--json"))
    assert [row.get("elements") for row in rows] == [1_000_000, None, None]
    assert f'"{ids[0]}"' in site.ok("torsion", "history", "--csv")
    (usage,) = json.loads(site.ok("torsion", "usage", "--json"))
    assert (usage["jobs"], usage["failed"], usage["deleted"]) == (1_000_002, 0, 1_000_002)
