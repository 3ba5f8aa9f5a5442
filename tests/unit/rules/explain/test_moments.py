"""How reasons say when something will happen."""

from datetime import datetime, timedelta, timezone

from hypothesis import given, strategies

from tests.support.rig import Rig
from torsion.model.bounds import MAX_SECONDS
from torsion.protocol import requests
from torsion.rules.explain.moments import format_moment

DAY_S = 24 * 3600


@given(strategies.integers(0, MAX_SECONDS), strategies.integers(-48, 56))
def test_dates_agree_with_the_standard_library(at, quarter_hours):
    zone = timezone(timedelta(minutes=15 * quarter_hours))
    expected = datetime.fromtimestamp(at, zone).strftime("%Y-%m-%d %H:%M %Z")
    assert format_moment(at, 900 * quarter_hours) == expected


def test_an_execution_time_has_its_date_and_zone(site):
    job_id = site.qsub("true", "-a", "209901010000")
    at = site.rig.cluster.jobs[0].not_before
    site.rig.cluster.scheduler.settings.zone = lambda at: -5 * 3600
    date = format_moment(at, -5 * 3600)
    for left_s, left in ((428 * DAY_S, "428 days"), (73 * 3600, "3 days 1 hour"), (60, "00:01:00")):
        site.wait(at - left_s - site.now)
        assert site.job(job_id)["comment"].endswith(f"comes in {left} ({date})")


def test_a_distant_reservation_and_start_are_given_in_days():
    rig = Rig([1])
    rig.ask(requests.Reserve("n1", "maint", int(rig.now.wall + 3 * DAY_S), duration_s=DAY_S))
    reason = rig.reason(rig.submit("low", "walltime=100:00:00"))
    assert f"begins in 3 days ({format_moment(rig.now.wall + 3 * DAY_S, 0)})" in reason
    assert " 4 days (" in reason
