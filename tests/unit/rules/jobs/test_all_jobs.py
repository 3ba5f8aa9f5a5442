"""What `all` and `everyone` mean, in the commands that take them."""

import pytest

from tests.support.rig import Rig
from torsion.commands.pbs import qdel
from torsion.commands.pbs.job_changes import job_selection
from torsion.pbs.errors import UNAUTHORIZED, UsageError
from torsion.protocol import requests
from torsion.rules.events import Caller

ALL = {"everything": True}
EVERYONE = {"everything": True, "all_users": True}


@pytest.fixture
def rig():
    """The operator ada has jobs 0 and 2, and bob has 1 and 3. The first two run."""
    rig = Rig([2])
    for user in ("ada", "bob", "ada", "bob"):
        rig.submit("low", user=user)
    assert rig.states() == "RRQQ"
    return rig


def ask_as_bob(rig, request):
    rig.engine.take_request(
        0, Caller("bob", 1001, "lab", "head", manager=False), b"bob", request, rig.now
    )
    return rig.commit()[0]


@pytest.mark.parametrize(
    ("kind", "fields", "after_all", "after_everyone"),
    [
        (requests.Delete, {}, "ERCQ", "EECC"),
        (requests.Hold, {}, "RRHQ", "RRHH"),
        (requests.Rerun, {}, "ERQQ", "EEQQ"),
        (requests.Signal, {"signal": "suspend"}, "SRRQ", "SSSR"),
    ],
)
def test_an_operators_all_is_their_own_jobs_alone(rig, kind, fields, after_all, after_everyone):
    (warning,) = rig.ask(kind([], **fields, **ALL)).warnings
    assert "your own jobs" in warning and "`everyone`" in warning
    assert rig.states() == after_all
    assert rig.ask(kind([], **fields, **EVERYONE)).warnings == []
    assert rig.states() == after_everyone


@pytest.mark.parametrize(
    "release",
    [
        lambda scope: requests.Hold([], "o", release=True, **scope),
        lambda scope: requests.ReleaseHolds([], **scope),
    ],
)
def test_releasing_all_keeps_the_holds_on_other_users_jobs(rig, release):
    rig.ask(requests.Hold(["2", "3"], "o"))
    assert "leaves out 1 job of other users" in rig.ask(release(ALL)).warnings[0]
    assert rig.states() == "RRQH"
    rig.ask(release(EVERYONE))
    assert rig.states() == "RRQQ"


def test_everyone_is_for_operators(rig):
    assert ask_as_bob(rig, requests.Delete([], **EVERYONE)).code == UNAUTHORIZED[0]
    assert rig.states() == "RRQQ"
    assert ask_as_bob(rig, requests.Delete([], **ALL)).warnings == []
    assert rig.states() == "REQC"


def test_a_job_that_cannot_be_rerun_is_named_and_stops_no_other():
    rig = Rig([2])
    rig.submit("low", rerunnable=False)
    rig.submit("low")
    rig.send(requests.Rerun([], **ALL))
    assert [problem.subject for problem in rig.commit()[0].problems] == ["0.head"]
    assert rig.states() == "RE"


def test_holding_all_leaves_an_arrays_running_elements_alone():
    rig = Rig([1])
    array = rig.cluster.jobs[rig.submit("low", array="1-3")].array
    rig.ask(requests.Hold([], **ALL))
    assert [array.holds_on(index) for index in (1, 2, 3)] == ["", "u", "u"]


def test_all_and_everyone_are_read_in_any_letter_case_and_beside_ids():
    chosen = {"jobs": ["7"], "everything": True, "all_users": False}
    assert job_selection(qdel.COMMAND, ["ALL", "7"], None) == chosen
    assert job_selection(qdel.COMMAND, ["Everyone"], None)["all_users"] is True
    with pytest.raises(UsageError, match="-t needs the id of an array"):
        job_selection(qdel.COMMAND, ["all"], "1-3")
