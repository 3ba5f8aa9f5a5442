"""When and where standing reservations occur, and the times that setres reads."""

import time
from datetime import UTC, datetime
from math import inf

import pytest

from torsion.commands.maui.reservation_times import parse_moment
from torsion.model.settings import Node
from torsion.scheduler.config import validate
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import ClusterResources
from torsion.scheduler.reservations.standing import StandingReservation

HOUR_S = 3600


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def central_europe(moment):
    summer = utc("2027-03-28T01:00") <= moment < utc("2027-10-31T01:00")
    return 2 * HOUR_S if summer else HOUR_S


def occurrences(attributes, now="2027-01-06T12:00", zone=lambda moment: 0):
    """Returns the occurrences of a standing reservation. The default time is on a Wednesday."""
    resources = ClusterResources()
    for name in ("n1", "n10", "n2"):
        resources.define(Node(name, np=4, properties=("gpu",) if name == "n10" else ()))
    policy = Policy(validate.load(f"SRCFG[a] {attributes}", "cfg", Inventory())[0])
    standing = StandingReservation("a", policy.section("SRCFG", "a"))
    return list(standing.occurrences(utc(now), zone, NodeNames(resources.nodes.values())))


def first_two(attributes, *arguments):
    def text(moment):
        return time.strftime("%a %d %H:%M", time.gmtime(moment))

    found = occurrences(f"HOSTLIST=n1 {attributes}", *arguments)
    return ", ".join(
        f"{text(reservation.start)} to {text(reservation.end)}" for reservation in found[:2]
    )


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            "STARTTIME=8:00:00 ENDTIME=17:00:00",
            "Wed 06 08:00 to Wed 06 17:00, Thu 07 08:00 to Thu 07 17:00",
        ),
        (
            "STARTTIME=8:00:00 ENDTIME=12:00:00 DAYS=MON,WED",
            "Mon 11 08:00 to Mon 11 12:00, Wed 13 08:00 to Wed 13 12:00",
        ),
        (
            "STARTTIME=22:00:00 ENDTIME=13:00:00 DAYS=TUE",
            "Tue 05 22:00 to Wed 06 13:00, Tue 12 22:00 to Wed 13 13:00",
        ),
        (
            "PERIOD=WEEK WSTARTTIME=1:08:00:00 WENDTIME=5:17:00:00",
            "Mon 04 08:00 to Fri 08 17:00, Mon 11 08:00 to Fri 15 17:00",
        ),
        (
            "STARTTIME=20:00 ENDTIME=30:00:00",
            "Wed 06 20:00 to Thu 07 06:00, Thu 07 20:00 to Fri 08 06:00",
        ),
        ("DAYS=NEVER", ""),
        ("DAYS=SAT-SUN", "Sat 09 00:00 to Mon 11 00:00, Sat 16 00:00 to Mon 18 00:00"),
        (
            "PERIOD=WEEK STARTTIME=MON:08:00:00 ENDTIME=5:17:00:00",
            "Mon 04 08:00 to Fri 08 17:00, Mon 11 08:00 to Fri 15 17:00",
        ),
        (
            "PERIOD=WEEK STARTTIME=FRI:18:00:00 ENDTIME=MON:06:00:00",
            "Fri 08 18:00 to Mon 11 06:00, Fri 15 18:00 to Mon 18 06:00",
        ),
    ],
)
def test_a_standing_reservation_recurs(attributes, expected):
    assert first_two(attributes) == expected


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("2027-03-27T06:00", "Sat 27 07:00 to Sat 27 16:00, Sun 28 06:00 to Sun 28 15:00"),
        ("2027-10-30T06:00", "Sat 30 06:00 to Sat 30 15:00, Sun 31 07:00 to Sun 31 16:00"),
    ],
)
def test_a_standing_reservation_keeps_to_local_time_when_the_clocks_change(now, expected):
    assert first_two("STARTTIME=8:00:00 ENDTIME=17:00:00", now, central_europe) == expected


@pytest.mark.parametrize(
    "attributes", ["", "PERIOD=WEEK", "PERIOD=INFINITY DAYS=ALL ENDTIME=24:00:00"]
)
def test_a_standing_reservation_without_gaps_never_ends(attributes):
    (only,) = occurrences(f"HOSTLIST=n1 {attributes}", "2027-03-27T06:00", central_europe)
    assert only.start <= utc("2027-03-27T06:00")
    assert only.end == inf


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("HOSTLIST=n1", [(("n1",), 0)]),
        ("HOSTLIST=n1.*", [(("n1", "n10"), 0)]),
        ("HOSTLIST=^N[12]$", [(("n1", "n2"), 0)]),
        ("TASKCOUNT=1 RESOURCES=PROCS:1,MEM:512", [(("n2",), 1)]),
        ("TASKCOUNT=1 RESOURCES=PROCS:ALL", [(("n2",), 0)]),
        ("TASKCOUNT=1 RESOURCES=MEM:512", []),
        ("NODEFEATURES=gpu", [(("n10",), 0)]),
        ("TASKCOUNT=2", [(("n10", "n2"), 0)]),
        ("TASKCOUNT=2 RESOURCES=PROCS:1", [(("n10", "n2"), 1)]),
        ("TASKCOUNT=2 RESOURCES=PROCS:1 TPN=2", [(("n2",), 2)]),
        ("TASKCOUNT=3 RESOURCES=PROCS:1 HOSTLIST=n1", [(("n1",), 3)]),
        ("TASKCOUNT=0 HOSTLIST=[NONE] NODEFEATURES=[NONE]", []),
    ],
)
def test_the_nodes_and_slots_that_a_standing_reservation_takes(attributes, expected):
    assert [
        (reservation.nodes, reservation.slots) for reservation in occurrences(attributes)
    ] == expected


@pytest.fixture
def in_central_europe(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("+1:00:00:00", "2027-03-28T11:00"),
        ("NOW", "2027-03-27T11:00"),
        ("+90", "2027-03-27T11:01:30"),
        ("14:30", "2027-03-27T13:30"),
        ("9", "2027-03-28T07:00"),
        ("24:00", "2027-03-27T23:00"),
        ("14:30_06/20", "2027-06-20T12:30"),
        ("_01/02", "2028-01-01T23:00"),
        ("8:00:05_12/31/29", "2029-12-31T07:00:05"),
        ("2027-06-20T14:30", "2027-06-20T12:30"),
    ],
)
def test_the_times_of_setres(in_central_europe, text, expected):
    assert parse_moment(text, utc("2027-03-27T11:00")) == utc(expected)


def test_an_end_without_a_date_follows_the_start(in_central_europe):
    start = int(utc("2027-06-20T20:00"))
    assert parse_moment("6:00", utc("2027-03-27T11:00"), start) == utc("2027-06-21T04:00")


@pytest.mark.parametrize("text", ["", "25:00", "8:61", "_02/30", "_13/01", "+", "+-1", "noon"])
def test_a_time_that_does_not_exist_is_refused(text):
    with pytest.raises(ValueError, match=r"no such|is not a time"):
        parse_moment(text, utc("2027-03-27T11:00"))
