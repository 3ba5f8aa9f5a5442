"""Fairshare's ledgers, and the priority formula."""

import pytest

from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.model.settings import Hardware, Node, Server
from torsion.scheduler.config import validate
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.scheduler.config.value_types import fairshare_target
from torsion.scheduler.policy.fairshare import Fairshare, ledger_names
from torsion.scheduler.scheduler import Scheduler

ADA = Credential(CredentialKind.USER, "ada")
BO = Credential(CredentialKind.USER, "bo")
GB = 1 << 30
WINDOWS = "FSPOLICY DEDICATEDPS\nFSINTERVAL 100\nFSDEPTH 3\nFSDECAY 0.5"


def configured(text):
    return validate.load(text, "cfg", Inventory())[0]


def used(text=WINDOWS) -> Fairshare:
    """Returns ledgers in which Ada has 2 slots from 1050 to 1250, and Bo 4 since 1200."""
    fairshare = Fairshare(Policy(configured(text)), {})
    fairshare.change_rate(ledger_names([ADA]), 2, 1050, 1050)
    fairshare.change_rate(ledger_names([BO]), 4, 1200, 1200)
    fairshare.change_rate(ledger_names([ADA]), -2, 1250, 1250)
    return fairshare


def windows(fairshare: Fairshare, now):
    return {
        standing.credential: (standing.usage, standing.windows)
        for standing in fairshare.standings(now)
    }


def test_usage_is_kept_in_windows_that_decay():
    fairshare = used()
    assert windows(fairshare, 1275) == {
        None: (525, [400, 200, 100]),
        ADA: (100 + 200 / 2 + 100 / 4, [100, 200, 100]),
        BO: (300, [300, 0, 0]),
    }
    assert windows(fairshare, 1400)[ADA] == (25, [0, 0, 100])
    assert windows(fairshare, 1500)[ADA] == (0, [0, 0, 0])


def test_a_run_whose_end_is_reported_late_is_charged_only_until_its_end():
    fairshare = used()
    fairshare.change_rate(ledger_names([BO]), -4, 1290, 1320)
    assert windows(fairshare, 1350)[BO] == (180, [0, 360, 0])


def test_stored_ledgers_go_on_where_they_were_left():
    before = used()
    after = Fairshare(Policy(configured(WINDOWS)), before.take_changes())
    after.resume(ledger_names([BO]), 4)
    assert windows(after, 1330) == windows(before, 1330)


@pytest.mark.parametrize(
    ("policy", "text", "expected"),
    [
        ("DEDICATEDPS", "50", 50 - 300 / 7),
        ("DEDICATEDPS", "20", 20 - 300 / 7),
        ("DEDICATEDPS", "20+", 0),
        ("DEDICATEDPS", "50-", 0),
        ("DEDICATEDPS%", "50", 1 - 300 / 7 / 50),
    ],
)
def test_the_distance_from_a_target(policy, text, expected):
    fairshare = used(f"{WINDOWS}\nFSPOLICY {policy}")
    fairshare.refresh(1275, 1)
    assert fairshare.distance(ADA, fairshare_target(text)) == pytest.approx(expected)


def priority(text, **fields):
    """Returns a job's priority after it has waited for half an hour.

    The job asks for 2 x 2 slots and half of all memory, for an hour.
    """
    scheduler = Scheduler(configured(text), Server("", ""), {}, lambda moment: 0)
    for name in ("n1", "n2"):
        scheduler.resources.define(Node(name, np=8, hardware=Hardware(8, 8 * GB, 1000)))
    scheduler.fairshare.charge(ledger_names([ADA]), 30, 0)
    scheduler.fairshare.charge(ledger_names([BO]), 70, 0)
    request = ResourceRequest((Chunk(2, 2),), walltime_s=3600, memory_bytes=8 * GB)
    request_group = RequestGroup("ada", "lab", "grant", "batch", request, **fields)
    return scheduler.priority_formula(request_group, 1).priority(1800)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SERVERHOST head", 30),
        ("QUEUETIMEWEIGHT 2;QUEUETIMECAP 10", 20),
        ("QUEUETIMEWEIGHT 2;SERVICECAP 10;SERVICEWEIGHT 3", 30),
        ("XFACTORWEIGHT 10", 30 + 15),
        ("XFACTORWEIGHT 10;XFMINWCLIMIT 3:00:00", 30 + 5),
        ("USERWEIGHT 2;CREDWEIGHT 3;USERCFG[DEFAULT] PRIORITY=1;USERCFG[ada] PRIORITY=5", 30 + 30),
        ("GROUPWEIGHT 1;GROUPCFG[DEFAULT] PRIORITY=7", 30 + 7),
        ("ACCOUNTWEIGHT 1;ACCOUNTCFG[grant] PRIORITY=7", 30 + 7),
        ("CLASSWEIGHT 1;CLASSCFG[batch] PRIORITY=7", 30 + 7),
        ("QOSWEIGHT 1;SYSCFG QDEF=high;QOSCFG[high] PRIORITY=7 QTWEIGHT=1", 60 + 7),
        ("TARGETQUEUETIMEWEIGHT 8;SYSCFG QDEF=high;QOSCFG[high] QTTARGET=32:00", 30 + 8 / 2**2),
        ("TARGETXFACTORWEIGHT 1;SYSCFG QDEF=high;QOSCFG[high] XFTARGET=2", 30 + 1 / 0.5**2),
        ("NODEWEIGHT 1;PROCWEIGHT 10", 30 + 2 + 40),
        ("MEMWEIGHT 1", 30 + 8192),
        ("PEWEIGHT 1", 30 + 8),
        ("PSWEIGHT 1;WALLTIMEWEIGHT 1", 30 + 4 * 3600 + 3600),
        ("FSPOLICY DEDICATEDPS;FSWEIGHT 2;FSUSERWEIGHT 3;USERCFG[ada] FSTARGET=40", 30 + 60),
        ("FSUSERWEIGHT 3;USERCFG[ada] FSTARGET=40", 30),
        ("QUEUETIMEWEIGHT -1", 1),
        ("QUEUETIMEWEIGHT -1;ENABLENEGJOBPRIORITY TRUE", -30),
        ("PSWEIGHT 1000000", 10**9),
    ],
)
def test_the_priority_follows_mauis_formula(text, expected):
    assert priority(text.replace(";", "\n")) == pytest.approx(expected)


def test_a_system_priority_is_above_all_that_are_worked_out():
    assert priority("PSWEIGHT 1000000", system_priority=5) == 10**9 + 5
