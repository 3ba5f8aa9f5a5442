"""Reading a maui.cfg: its syntax, its remarks, and parsed back what showconfig prints."""

import re
from contextlib import suppress
from string import printable

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from torsion.commands.common.policy_files import read_file
from torsion.commands.maui.showconfig import config_line
from torsion.model.scheduler_records import (
    Credential,
    CredentialKind,
    PolicyDefaults,
    SchedulerConfig,
)
from torsion.model.settings import Node
from torsion.pbs.errors import PbsError
from torsion.protocol.maui_types import SettingRow
from torsion.scheduler.config import maui_parser, validate
from torsion.scheduler.config.parameters import GLOBALS, SECTIONS
from torsion.scheduler.config.policy import PRESETS, Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.scheduler.placement.node_resources import ClusterResources


def load(text, present=None):
    resources = ClusterResources()
    for name in ("n1", "n2"):
        resources.define(Node(name, np=4))
    return validate.load(text, "cfg", Inventory(["batch"], resources.nodes.values()), present)


def policy_of(text) -> Policy:
    return Policy(load(text)[0])


def shown(policy: Policy):
    return "\n".join(
        config_line(SettingRow(key, setting.value, setting.origin, ""))
        for key, setting in policy.effective()
    )


def test_lines_are_read_as_sites_write_them():
    policy = policy_of(
        "\ufeff# Ours\r\nfsdepth\t28   # more than Maui's most\r\nFSINTERVAL[0] = 1:00:00:00\n"
        "USERCFG[DEFAULT] MAXJOB=2,4 \\\n  MAXPS=1:00:00\n"
        "USERCFG[ada] MAXJOB = 8 FSTARGET=20.5+\nUSERCFG[ada] QLIST=a:b\nUSERCFG[ada] QLIST=c\n"
        "CLASSCFG[batch] MAXPROCPERUSER=16 MAXMEM[USER:ada]=2gb\n"
        "NODECFG[DEFAULT] PRIORITYF='APROCS - 2 * LOAD'\nNODECFG[GLOBAL] GRES=matlab:2,ansys:1"
    )
    assert (policy.window_count, policy.window_s) == (28, 86400)
    assert policy.of(Credential(CredentialKind.USER, "ada")) == {
        "MAXJOB": (8, 8),
        "MAXPS": (3600, 3600),
        "FSTARGET": (20.5, "+"),
        "QLIST": ("a", "b", "c"),
    }
    assert policy.of(Credential(CredentialKind.USER, "bo"))["MAXJOB"] == (2, 4)
    assert policy.section("CLASSCFG", "batch") == {
        "MAXPROC:DEFAULT": (16, 16),
        "MAXMEM:ada": (2048, 2048),
    }
    assert policy.section("NODECFG", "DEFAULT")["PRIORITYF"] == (("APROCS", 1), ("LOAD", -2))
    assert policy.generic_resources == {"matlab": 2, "ansys": 1}


def test_a_file_brings_mauis_defaults():
    ours = Policy(SchedulerConfig())
    mauis = policy_of("SERVERHOST head")
    assert [name for name, weight in mauis.weights.items() if weight.weight] == [
        "CRED",
        "FS",
        "SERVICE",
        "QUEUETIME",
        "TARGET",
        "RES",
    ]
    assert (mauis.node_allocation, mauis.exact_nodes, ours.exact_nodes) == (
        "LASTAVAILABLE",
        False,
        True,
    )


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("DEFERTIME 60", "a failed start is retried at once"),
        ("FSDEPHT 3", "did you mean FSDEPTH?"),
        ("FSPOLICY PSDEDICATED", "did you mean DEDICATEDPS?"),
        ("BACKFILLPOLICY LAZY", "LAZY is not one of"),
        ("JOBPRIOACCRUALPOLICY FULLPOLICY", "acts as QUEUEPOLICY"),
        ("SRCFG[a] HOSTLIST=n1 ENDTIME=25:00:00", "beyond the day"),
        ("SRCFG[a] HOSTLIST=n1 WENDTIME=5:00:00:00", "PERIOD is DAY"),
        ("SRCFG[a] HOSTLIST=n1 MAXTIME=30:00", "Maui itself read hours and minutes"),
        ("USERCFG[ada] PLIST=a", "no NODECFG has a PARTITION"),
        ("SMAXJOBPERUSERCOUNT 2", "there is no MAXJOBPERUSERCOUNT"),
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
        ("Dear all,\nplease", "has no settings"),
        ("Server head\n server_state = Active\n log_events = 5", "has no settings"),
        ("#!/bin/sh\ncd work\nrm -f out\n./solve > out", "is not a maui.cfg"),
    ],
)
def test_only_what_is_not_a_maui_cfg_is_refused(text, cause):
    with pytest.raises(PbsError) as refusal:
        load(text)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("odd", "plain", "remark"),
    [
        ("FSDECAY 0,8", "FSDECAY 0", "FSDECAY is read as 0: '0,8' is not a number"),
        ("FSDECAY 80", "FSDECAY 1", "is read as 1: '80' is not from 0 to 1"),
        ("FSDECAY much", "", "FSDECAY has no effect: 'much' is not a number"),
        ("FSDEPTH 7 days", "FSDEPTH 7", "is read as 7"),
        ("FSWEIGHT 50%", "FSWEIGHT 10", "is read as 10"),
        ("FSINTERVAL 24:00", "FSINTERVAL 86400", "is read as 24:00:00"),
        ("JOBNODEMATCHPOLICY EXACTPROC EXACTNODE", "JOBNODEMATCHPOLICY EXACTNODE", "is read as"),
        ("-------", "", "is not NAME VALUE"),
        ("USERCFG MAXJOB=1", "", "is not USERCFG[NAME]"),
        ("USERCFG[ada] MAXJOB MAXPROC=8", "USERCFG[ada] MAXPROC=8", "'MAXJOB' is not ATTRIBUTE="),
        ("USERCFG[ada] QLIST= MAXPROC=8", "USERCFG[ada] MAXPROC=8", "QLIST has no effect"),
        ("USERCFG[ada] MAXJOB=4,2", "USERCFG[ada] MAXJOB=2", "above the hard limit"),
        ("USERCFG[ada] MAXJOB=2,4;", "USERCFG[ada] MAXJOB=2,4", "is read as 2,4"),
        ("USERCFG[ada] FSTARGET=20+x", "USERCFG[ada] FSTARGET=20+", "is read as 20+"),
        ("USERCFG[ada] FSTARGET=0", "", "0 is no target"),
        ("USERCFG[DEFAULT] FSTARGET=25%", "", "leave the % out"),
        ("QOSCFG[a] OMAXJOB=0", "", "0 is not set"),
        (
            "USERCFG[DEFAULT] MAXJOB=4 PRIORITY=9\nUSERCFG[ada] MAXJOB=0 PRIORITY=0",
            "USERCFG[DEFAULT] MAXJOB=4 PRIORITY=9",
            "so USERCFG[DEFAULT] MAXJOB applies; -1 is no limit",
        ),
        ("SRCFG[a] HOSTLIST=n1,(", "SRCFG[a] HOSTLIST=n1", "not a regular expression"),
        ("SRCFG[a] DAYS=MON,FRX", "SRCFG[a] DAYS=MON", "is read as MON"),
        ("SRCFG[a] DAYS=WEEKEND", "SRCFG[a] DAYS=[NONE]", "is read as [NONE]"),
        ("SRCFG[a] STARTTIME=8:00", "SRCFG[a] STARTTIME=8:00:00", "is read as 8:00:00"),
        ("SRCFG[a] ENDTIME=FRI:17:00", "SRCFG[a] ENDTIME=5:17:00:00", "is read as FRI:17:00:00"),
        ("SRCFG[a] HOSTLIST=n1 RESOURCES=PROCS:2", "SRCFG[a] HOSTLIST=n1", "tasks fill the nodes"),
        (
            "SRCFG[a] TASKCOUNT=1 RESOURCES=PROCS:2;MEM:256",
            "SRCFG[a] TASKCOUNT=1 RESOURCES=PROCS:2",
            "leaves out MEM",
        ),
        (
            "NODECFG[n1] PRIORITYF='5 * PREF + -2 * LOAD'",
            "NODECFG[n1] PRIORITYF=-2*LOAD",
            "leaves out PREF",
        ),
        ("SYSCFG QLIST=a\nSYSCFG QLIST=b", "SYSCFG QLIST=a,b", "Maui kept only the last"),
    ],
)
def test_an_odd_line_is_loaded_with_a_remark_on_what_was_made_of_it(odd, plain, remark):
    configuration, remarks = load(f"RESERVATIONDEPTH 2\n{odd}")
    assert_same(Policy(configuration), policy_of(f"RESERVATIONDEPTH 2\n{plain}"))
    assert any(remark in each for each in remarks), remarks


@pytest.mark.parametrize("line", ["FSDEPTH 7 days", "USERCFG[ada] MAXJOB=4,2", "USERCFG[a] b"])
def test_a_line_that_is_set_alone_must_be_right(line):
    parsed = maui_parser.read(line, "")
    assert parsed.errors and not parsed.settings


def test_a_target_may_be_above_a_hundred():
    text = "FSPOLICY DEDICATEDPS\nFSCLASSWEIGHT 20\nCLASSCFG[batch] FSTARGET=200"
    assert load(text)[1] == []
    assert policy_of(text).section("CLASSCFG", "batch") == {"FSTARGET": (200, "")}


def test_qoses_inherit_only_the_limits_and_target_of_the_default_one():
    policy = policy_of("QOSCFG[DEFAULT] MAXJOB=2 FSTARGET=5 PRIORITY=9 QFLAGS=NOBF")
    assert policy.of(Credential(CredentialKind.QOS, "a")) == {
        "MAXJOB": (2, 2),
        "FSTARGET": (5, ""),
    }


def test_a_comma_or_a_missing_space_does_not_swallow_an_attribute():
    policy = policy_of("USERCFG[ada]MAXJOB=2, 4, MAXPROC=8\nQOSCFG[plain]")
    assert policy.section("USERCFG", "ada") == {"MAXJOB": (2, 4), "MAXPROC": (8, 8)}
    assert "plain" in policy.sections["QOSCFG"]


def test_included_files_are_read_last_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "maui.cfg").write_text("#INCLUDE users.cfg\n#INCLUDE gone.cfg\nFSDEPTH 3 \\")
    (tmp_path / "users.cfg").write_text("#INCLUDE users.cfg\nFSDEPTH 4\nUSERCFG[ada] MAXJOB=2")
    configuration, remarks = load(read_file(str(tmp_path / "maui.cfg"))[0])
    assert {key: (each.value, each.origin) for key, each in configuration.settings.items()} == {
        "FSDEPTH": ("4", "users.cfg, line 2"),
        "USERCFG[ada] MAXJOB": ("2", "users.cfg, line 3"),
    }
    assert remarks == [
        "cfg, line 3: FSDEPTH has no effect: users.cfg, line 2 sets it again",
        "cfg: #INCLUDE gone.cfg has no effect: that file cannot be read",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FSPOLICY ON", "FSPOLICY DEDICATEDPS"),
        ("FSPOLICY true%", "FSPOLICY DEDICATEDPS%"),
        ("FSPOLICY OFF", "FSPOLICY NONE"),
        ("BACKFILLPOLICY OFF", "BACKFILLPOLICY NONE"),
        ("BACKFILLTYPE ON", "BACKFILLPOLICY FIRSTFIT"),
        (
            "UFSWEIGHT 2\nGFSWEIGHT 3\nAFSWEIGHT 4\nDIRECTSPECWEIGHT 5\nSERVICEWCAP 6",
            "FSUSERWEIGHT 2\nFSGROUPWEIGHT 3\nFSACCOUNTWEIGHT 4\nCREDWEIGHT 5\nSERVICECAP 6",
        ),
        ("QUEUETIMECAP -1", "QUEUETIMECAP 0"),
        (
            "QOSPRIORITY[1] 50\nQOSFLAGS[1] NOBF DEDICATED\nQOSPRIORITY[2] 0\nSYSCFG QLIST=1-3",
            "QOSCFG[1] PRIORITY=50 QFLAGS=NOBF:DEDICATED\nSYSCFG[base] QLIST=1,2,3",
        ),
        (
            "MAXJOBPERUSERPOLICY ON\nSMAXJOBPERUSERCOUNT 2\nMAXJOBPERUSERCOUNT 4\n"
            "MAXJOBQUEUEDPERGROUPCOUNT 8\nMAXPROCPERUSERCOUNT 9\nMAXPROCPERUSERPOLICY OFF",
            "USERCFG[DEFAULT] MAXJOB=2,4\nGROUPCFG[DEFAULT] MAXIJOB=8",
        ),
        (
            "SRMAXTIME[a] 1:00:00\nSRUSERLIST[a] ada bo",
            "SRCFG[a] MAXTIME=1:00:00 USERLIST=ada|bo TIMELOGIC=AND",
        ),
        ("CLASSCFG[batch] FLAGS=PREEMPTEE", "CLASSCFG[batch] JOBFLAGS=PREEMPTEE"),
        ("SRCFG[a] PERIOD=INFINITE DAYS=[Mon][Tue]", "SRCFG[a] PERIOD=INFINITY DAYS=MON,TUE"),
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
    assert_same(older, newer)
    assert not [text for text in load(old)[1] if "is not one of" in text or "no such" in text]


values = st.sampled_from(
    (
        "0",
        "1",
        "3",
        "0.5",
        "2,4",
        "-1",
        "20+",
        "50%",
        "8:00:00",
        "MON:8:00:00",
        "MON-FRI",
        "n1",
        "n[12]",
        "a:b",
        "ALL",
        "[NONE]",
        "TRUE",
        "WEEK",
        "INFINITY",
        "DEDICATEDPS",
        "PROCS:2",
        "lic:2",
        "NOBF",
        "'APROCS - LOAD'",
        '"o\'hara"',
        "'a\"b'",
        "1:00",
        "a&",
        "!a",
        "1:00:00*",
        '"a\\"',
        '"a, b"',
    )
) | st.text(printable, max_size=6)
labels = st.sampled_from(("DEFAULT", "GLOBAL", "batch", "n1", "0", "[NONE]", "a]"))
attributes = st.sampled_from(
    [(name, attribute) for name, known in SECTIONS.items() for attribute in known]
)
lines = st.one_of(
    st.builds("{} {}".format, st.sampled_from([*GLOBALS, "RESERVATIONQOSLIST"]), values),
    st.builds("RESERVATIONDEPTH[{}] {}".format, labels, values),
    st.builds(
        "{0[0]}[{1}] {0[1]}{2}={3}".format,
        attributes,
        labels,
        st.sampled_from(("", "", "", "[USER]", "[USER:ada]", "[CLASS]", "[GROUP:lab]")),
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


def test_an_edit_to_what_showconfig_prints_changes_that_setting_alone():
    settings = maui_parser.read("USERCFG[DEFAULT] MAXJOB=4\nUSERCFG[ada] MAXJOB=0", "set").settings
    present = Policy(SchedulerConfig(PolicyDefaults.DEFAULT, settings))
    edited = re.sub(r"(RESERVATIONDEPTH +)1", r"\g<1>5", shown(present))
    configuration, remarks = load(edited, present)
    assert configuration.settings.pop("RESERVATIONDEPTH").value == "5"
    assert (configuration, remarks) == (present.configuration, [])


def assert_reads_back(policy):
    assert load(shown(policy), policy) == (policy.configuration, [])
    assert_same(policy_of(shown(policy)), policy)  # On another cluster.


def assert_same(policy, other):
    assert vars(policy) | {"configuration": None} == vars(other) | {"configuration": None}
