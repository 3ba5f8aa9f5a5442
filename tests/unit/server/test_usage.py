"""Reports of usage, which come from the stored totals or else from the history."""

import csv
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import asdict

from tests.support.bench import GB
from tests.support.shell import HOST
from torsion import PbsError
from torsion.model.run import Usage
from torsion.server.capacity_history import CapacityHistory
from torsion.server.queries import list_totals

HOUR = 3600


def report(site, by, **filters):
    """Returns the rows from the stored totals, after checking them against the history."""
    stored = site.call("usage", by, **filters)
    # Only the history knows the names of jobs.
    scanned = site.call("usage", by, name="*", **filters)
    assert [asdict(row) for row in stored.rows] == [
        pytest.approx(asdict(row)) for row in scanned.rows
    ]
    return stored.rows


def run_for(site, job_id, hours, cpu_hours=0, gigabytes=0, status=0):
    site.wait(hours * HOUR)
    usage = Usage(hours * HOUR, cpu_hours * HOUR, gigabytes * GB >> 10)
    site.end(job_id, status=status, usage=usage)


def test_usage_is_added_up_and_set_against_the_capacity(make_site, monkeypatch):
    monkeypatch.setattr(list_totals, "_PAGE_ROWS", 2)
    site = make_site({HOST: (4, 8, 2)})
    alice = site.login("alice", 2001)
    job = alice.qsub("work", "-A", "=cmd", "-l", "nodes=1:ppn=2:gpus=1,mem=4gb,retries=1")
    run_for(site, job, hours=1, cpu_hours=1, status=1)
    run_for(site, job, hours=2, cpu_hours=2, gigabytes=1)
    for _ in range(5):
        run_for(site, site.qsub("work"), hours=1)
    first, second = report(site, ["user"])
    assert (first.user, first.jobs, first.core_hours, first.gpu_hours) == ("alice", 1, 6, 3)
    assert (first.cpu_efficiency, first.memory_efficiency) == (0.5, 0.25)
    assert (first.capacity_core_hours, first.utilisation, second.core_hours) == (32, 6 / 32, 5)
    assert [row.jobs for row in report(site, ["queue"], users=["alice"], accounts=["=cmd"])] == [1]
    assert report(site, ["queue"], groups=["nobody"]) == []
    exported = list(csv.DictReader(site.torsion("usage", "--by", "account", "--csv").splitlines()))
    assert [row["account"] for row in exported] == ["'=cmd", ""]


def test_months_are_those_of_the_time_zone(site):
    today = datetime.fromtimestamp(site.now, UTC)
    next_month = datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
    site.wait(next_month.timestamp() - site.now - 2 * HOUR)
    run_for(site, site.qsub("work"), hours=1)
    site.wait(24 * HOUR)
    months = [f"{today:%Y-%m}", f"{next_month:%Y-%m}"]
    for zone, job_counts in (("UTC", [1, 0]), ("Asia/Kathmandu", [0, 1])):
        rows = report(site, ["month"], time_zone=ZoneInfo(zone))[-2:]
        assert [(row.month, row.jobs) for row in rows] == list(zip(months, job_counts, strict=True))
    assert rows[-1].capacity_core_hours == 4 * (23 + 5.75)
    (row,) = json.loads(site.torsion("usage", "--by", "month", "--by", "user", "--json"))
    assert row["month"] in months and row["jobs"] == 1


def test_the_totals_follow_a_job_that_is_moved_or_purged(site):
    site.qmgr("create queue other queue_type = execution, enabled = true, started = true")
    site.qsub("work", "-t", "1-2%1")
    site.ok("qhold", "0[2]")
    run_for(site, "0[1]", hours=1)
    site.wait(HOUR)
    site.ok("qmove", "other", "0[]")
    assert [(row.queue, row.core_hours) for row in report(site, ["queue"])] == [("other", 1)]
    site.ok("qdel", "-p", "0[]")
    assert report(site, ["queue"]) == []


def test_a_time_before_the_capacity_was_recorded_has_no_utilisation(site, monkeypatch):
    run_for(site, site.qsub("work"), hours=1)
    site.wait(HOUR)
    upgraded_at = site.now
    monkeypatch.setattr(CapacityHistory, "known_since", upgraded_at)
    run_for(site, site.qsub("work"), hours=1)
    assert site.call("usage").total.utilisation is None
    assert site.call("usage", since=upgraded_at).total.utilisation == 1 / 4


def test_a_wrong_key_or_queue_is_refused(site):
    with pytest.raises(PbsError, match="'colour' is not one of month"):
        site.call("usage", ["colour"])
    assert "Unknown queue" in site.run("torsion", "usage", "--queue", "nope").stderr
