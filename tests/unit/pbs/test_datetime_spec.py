"""The date and time of `-a`."""

from datetime import datetime

from hypothesis import given
from hypothesis import strategies as st

from torsion.pbs.datetime_spec import parse_moment

MOMENTS = st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1))


def fields(moment):
    return moment.timetuple()[:6]


@given(MOMENTS, MOMENTS)
def test_a_full_date_is_read_back_the_same(moment, now):
    assert parse_moment(f"{moment:%Y%m%d%H%M.%S}", fields(now)) == fields(moment)


@given(MOMENTS, MOMENTS, st.sampled_from(["%H%M", "%d%H%M", "%m%d%H%M"]))
def test_a_short_date_is_the_next_that_fits(moment, now, form):
    found = datetime(*parse_moment(moment.strftime(form), fields(now)))
    assert found.strftime(form) == moment.strftime(form)
    assert now.replace(second=0, microsecond=0) <= found
    assert moment < now or found <= moment
