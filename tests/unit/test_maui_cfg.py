from contextlib import suppress
from string import printable

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from torsion.commands.showconfig import line_of
from torsion.model.policy import Configuration, Holder, Kind
from torsion.model.settings import Node
from torsion.pbs.errors import PbsError
from torsion.scheduler.capacity import Capacity
from torsion.scheduler.config import review
from torsion.scheduler.config.absences import Inventory
from torsion.scheduler.config.parameters import GLOBALS, SECTIONS
from torsion.scheduler.config.policy import PRESETS, Policy
from torsion.wire.schedule import SettingRow


def load(text):
    capacity = Capacity()
    for name in ("n1", "n2"):
        capacity.define(Node(name, np=4))
    return review.load(text, "cfg", Inventory(["batch"], capacity.rooms.values()))


def policy_of(text):
    return Policy(load(text)[0])


def shown(policy):
    return "\n".join(
        line_of(SettingRow(key, it.value, it.origin, "")) for key, it in policy.effective()
    )


def test_lines_are_read_as_sites_write_them():
    policy = policy_of(
        "\ufeff# Ours\r\nfsdepth\t28   # more than Maui's most\r\nFSINTERVAL[0] = 1:00:00:00\n"
        "USERCFG[DEFAULT] MAXJOB=2,4 \\\n  MAXPS=1:00:00\n"
        "USERCFG[ada] MAXJOB = 8 FSTARGET=20.5+\nUSERCFG[ada] QLIST=a:b\nUSERCFG[ada] QLIST=c\n"
        "CLASSCFG[batch] MAXPROCPERUSER=16 MAXMEM[USER:ada]=2gb\n"
        "NODECFG[DEFAULT] PRIORITYF='APROCS - 2 * LOAD'\nNODECFG[GLOBAL] GRES=matlab:2,ansys:1"
    )
    assert (policy.windows, policy.window_s) == (28, 86400)
    assert policy.of(Holder(Kind.USER, "ada")) == {
        "MAXJOB": (8, 8),
        "MAXPS": (3600, 3600),
        "FSTARGET": (20.5, "+"),
        "QLIST": ("a", "b", "c"),
    }
    assert policy.of(Holder(Kind.USER, "bo"))["MAXJOB"] == (2, 4)
    assert policy.section("CLASSCFG", "batch") == {
        "MAXPROC:DEFAULT": (16, 16),
        "MAXMEM:ada": (2048, 2048),
    }
    assert policy.section("NODECFG", "DEFAULT")["PRIORITYF"] == (("APROCS", 1), ("LOAD", -2))
    assert policy.counted == {"matlab": 2, "ansys": 1}


def test_a_file_brings_mauis_defaults():
    ours, mauis = Policy(Configuration()), policy_of("SERVERHOST head")
    assert [name for name, it in mauis.weights.items() if it.weight] == [
        *("CRED", "FS", "SERVICE", "QUEUETIME", "TARGET", "RES")
    ]
    assert (mauis.allocation, mauis.exact_nodes, ours.exact_nodes) == ("LASTAVAILABLE", False, True)


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("DEFERTIME 60", "a failed start is retried at once"),
        ("QOSFLAGS[1] NOBF", "write it as QOSCFG"),
        ("FSDEPHT 3", "did you mean FSDEPTH?"),
        ("FSPOLICY PSDEDICATED", "did you mean DEDICATEDPS?"),
        ("BACKFILLPOLICY ON", "ON is not one of"),
        ("BACKFILLPOLICY GREEDY", "acts as BESTFIT"),
        ("FSDEPTH 3\nFSDEPTH 4", "line 3 sets it again"),
        ("USERCFG[ada] MAXNODES=3", "did you mean MAXNODE?"),
        ("USERCFG[ada] PRIORITY=5", "USERWEIGHT is 0"),
        ("USERCFG[ada] FSTARGET=5\nFSPOLICY DEDICATEDPS", "FSUSERWEIGHT is 0"),
        ("USERCFG[ada] MAXJOB=0", "no limit"),
        ("USERCFG[ada] MAXIJOB=2,4", "acts as 2"),
        ("USERCFG[default] MAXJOB=1", "write DEFAULT for all"),
        ("USERCFG[ada] QDEF=high", "there is no QOSCFG[high]"),
        ("QOSCFG[high] MAXJOB=1", "until a QDEF or QLIST names high"),
        ("CLASSCFG[long] MAXJOB=1", "until there is a queue long"),
        ("CLASSCFG[batch] HOSTLIST=n1,gpu", "gpu, which matches no node"),
        ("NODECFG[n3] MAXJOB=1", "until there is a node n3"),
        ("SRCFG[a] TASKCOUNT=0", "it has no HOSTLIST"),
        ("SRCFG[a] TASKCOUNT=3", "more than the 2 tasks"),
        ("SRCFG[a] NODEFEATURES=gpu", "until a node has them all"),
        ("SRCFG[a] HOSTLIST=n1 PERIOD=INFINITY STARTTIME=8:00:00", "PERIOD is INFINITY"),
        ("SRCFG[a] HOSTLIST=n1 PERIOD=WEEK DAYS=MON", "PERIOD is WEEK"),
    ],
)
def test_a_line_that_does_not_do_what_it_says_is_named(text, remark):
    (only,) = load(f"RESERVATIONDEPTH 2\n{text}")[1]
    assert only.startswith("cfg, line 2: ")
    assert remark in only


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "has no settings"),
        ("Dear all,\nplease", "neither this nor any other line"),
        ("Server head\n server_state = Active\n log_events = 5", "neither this nor any other line"),
        ("\nFSDECAY 0,8", "line 2: FSDECAY: '0,8' is not a number"),
        ("USERCFG MAXJOB=1", "say whose"),
        ("USERCFG[ada] MAXJOB", "is not ATTRIBUTE=VALUE"),
        ("USERCFG[ada] MAXJOB=4,2", "above the hard limit"),
        ("NODECFG[n1] MAXLOAD=-1", "is not from 0"),
        ("SRCFG[a] HOSTLIST=(", "not a regular expression"),
        ("SRCFG[a] HOSTLIST=n1 STARTTIME=8:00", "write HH:MM:SS"),
        ("SRCFG[a] HOSTLIST=n1 ENDTIME=25:00:00", "beyond the day"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(PbsError) as refusal:
        load(text)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FSPOLICY ON", "FSPOLICY DEDICATEDPS"),
        ("FSPOLICY true%", "FSPOLICY DEDICATEDPS%"),
        ("FSPOLICY OFF", "FSPOLICY NONE"),
        (
            "SRDAYS[1] MON TUE\nSRNAME[1] debug\nSRTASKCOUNT[1] 2\nSRMAXTIME[1] 30:00",
            "SRCFG[debug] DAYS=MON,TUE TASKCOUNT=2 MAXTIME=30:00",
        ),
        (
            "SRPERIOD WEEK\nSRWSTARTTIME 1:08:00:00\nSRHOSTLIST n1 n2\nSRFEATURES ib",
            "SRCFG[0] PERIOD=WEEK STARTTIME=MON:08:00:00 HOSTLIST=n1,n2 NODEFEATURES=ib",
        ),
    ],
)
def test_older_spellings_mean_the_same(old, new):
    older, newer = policy_of(old), policy_of(new)
    assert (older.fairshare, older.sections) == (newer.fairshare, newer.sections)
    assert not [it for it in load(old)[1] if "is not one of" in it or "no such" in it]


values = st.sampled_from(
    (
        *("0", "1", "3", "0.5", "2,4", "-1", "20+", "50%", "8:00:00", "MON:8:00:00", "MON-FRI"),
        *("n1", "n[12]", "a:b", "ALL", "[NONE]", "TRUE", "WEEK", "INFINITY", "DEDICATEDPS"),
        *("PROCS:2", "lic:2", "NOBF", "'APROCS - LOAD'", '"o\'hara"', "'a\"b'", '"a\\"', '"a, b"'),
    )
) | st.text(printable, max_size=6)
labels = st.sampled_from(("DEFAULT", "GLOBAL", "batch", "n1", "0", "[NONE]", "a]"))
attributes = st.sampled_from([(name, it) for name, known in SECTIONS.items() for it in known])
lines = st.one_of(
    st.builds("{} {}".format, st.sampled_from([*GLOBALS, "RESERVATIONQOSLIST"]), values),
    st.builds("RESERVATIONDEPTH[{}] {}".format, labels, values),
    st.builds(
        "{0[0]}[{1}] {0[1]}{2}={3}".format,
        attributes,
        labels,
        st.sampled_from(("", "", "", "[USER]", "[USER:ada]")),
        values,
    ),
)


@given(st.lists(lines | st.text(max_size=20), max_size=4).map("\n".join))
def test_any_text_is_loaded_or_refused(text):
    with suppress(PbsError):
        assert all(remark.isprintable() for remark in load(text)[1])


@given(st.lists(lines, max_size=8))
@example(['RESERVATIONQOSLIST "a\\"'])
def test_what_showconfig_prints_reads_back_as_the_same_policy(candidates):
    text = "SERVERHOST head"
    for line in candidates:
        with suppress(PbsError):
            load(f"{text}\n{line}")
            text += f"\n{line}"
    assert_reads_back(policy_of(text))


@pytest.mark.parametrize("name", PRESETS)
def test_a_built_in_policy_reads_back_too(name):
    assert_reads_back(Policy(PRESETS[name]))


def assert_reads_back(policy):
    again = policy_of(shown(policy))
    assert vars(again) | {"configuration": None} == vars(policy) | {"configuration": None}
