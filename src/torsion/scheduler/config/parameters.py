"""Every setting that has an effect: how its value is read, and what it is by default."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.model.scheduler_records import CredentialKind, PolicyDefaults
from torsion.pbs.resources import parse_generic
from torsion.scheduler.config import value_types
from torsion.scheduler.config.value_types import (
    DAY_S,
    choice,
    count,
    duration,
    number,
    soft_and_hard,
    within,
)

Parser = Callable[[str], Any]


class Parameter(NamedTuple):
    """A setting that has neither an index nor attributes."""

    parse: Parser
    maui_default: str
    torsion_default: str | None = None  # Only where it differs from Maui's.

    def default(self, base: PolicyDefaults) -> str:
        if base is PolicyDefaults.MAUI or self.torsion_default is None:
            return self.maui_default
        return self.torsion_default


# Each component of the priority, and its factors.
COMPONENTS = {
    "CRED": ("USER", "GROUP", "ACCOUNT", "QOS", "CLASS"),
    "FS": ("FSUSER", "FSGROUP", "FSACCOUNT", "FSQOS", "FSCLASS"),
    "SERVICE": ("QUEUETIME", "XFACTOR", "BYPASS", "URGENCY"),
    "TARGET": ("TARGETQUEUETIME", "TARGETXFACTOR"),
    "RES": ("NODE", "PROC", "MEM", "SWAP", "PS", "PE", "WALLTIME"),
}
_TORSION_WEIGHTS = {
    **dict.fromkeys(("USER", "GROUP", "ACCOUNT", "QOS", "URGENCY"), "1"),
    **dict.fromkeys(COMPONENTS["FS"], "10"),
    "CLASS": "10000",  # This is more than any urgency, so a queue's Priority decides first.
    "QUEUETIME": "0",
}
_FACTORS = [factor for factors in COMPONENTS.values() for factor in factors]
_NODE_ACCESS = choice("SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK")
_PREEMPTION: dict[str, Parser] = {
    "PREEMPTPOLICY": choice("REQUEUE", "SUSPEND", "CHECKPOINT", "OVERCOMMIT"),
    "PREEMPTMINTIME": duration,
}
_FAIRSHARE_MEASURES = ("DEDICATEDPS", "DEDICATEDPES", "UTILIZEDPS")
_ALLOCATIONS = (
    "FIRSTAVAILABLE",
    "LASTAVAILABLE",
    "MINRESOURCE",
    "CPULOAD",
    "PRIORITY",
    "FASTEST",
    "CONTIGUOUS",
)


def _fairshare_policy(text: str) -> str:
    """Reads FSPOLICY, which old files just switch on or off. A final % makes it relative."""
    with suppress(ValueError):
        if not value_types.boolean(text.removesuffix("%")):
            return "NONE"
        return "DEDICATEDPS%" if text.endswith("%") else "DEDICATEDPS"
    relative = [f"{measure}%" for measure in _FAIRSHARE_MEASURES]
    return choice("NONE", *_FAIRSHARE_MEASURES, *relative)(text)


def _backfill_policy(text: str) -> str:
    """Reads BACKFILLPOLICY, which old files just switch on or off."""
    with suppress(ValueError):
        return "FIRSTFIT" if value_types.boolean(text) else "NONE"
    return choice("FIRSTFIT", "BESTFIT", "GREEDY", "NONE")(text)


def _seconds(text: str) -> float:
    return duration(text) if ":" in text else number(text)


# The setting that chooses between Torsion's defaults and Maui's, and its values.
BASE_SETTING = "POLICYDEFAULTS"
BASES = {"TORSION": PolicyDefaults.DEFAULT, "MAUI": PolicyDefaults.MAUI}
# The limits on one job. 0 means no limit.
JOB_MAXIMA: dict[str, Parser] = {
    "SYSTEMMAXJOBWALLTIME": value_types.or_unlimited(duration),
    "SYSTEMMAXPROCPERJOB": value_types.or_unlimited(count),
    "SYSTEMMAXPROCSECONDPERJOB": value_types.or_unlimited(within(number, 0, 1e15)),
}
# The settings that have neither an index nor attributes.
GLOBALS = {
    "BACKFILLPOLICY": Parameter(_backfill_policy, "FIRSTFIT"),
    "BACKFILLDEPTH": Parameter(count, "0"),
    "RESERVATIONPOLICY": Parameter(choice("CURRENTHIGHEST", "HIGHEST", "NEVER"), "CURRENTHIGHEST"),
    "RESERVATIONDEPTH": Parameter(count, "1"),
    "STARVATIONTIME": Parameter(duration, "0", "2:00:00:00"),
    "NODEALLOCATIONPOLICY": Parameter(choice(*_ALLOCATIONS), "LASTAVAILABLE", "FIRSTAVAILABLE"),
    "NODEACCESSPOLICY": Parameter(_NODE_ACCESS, "SHARED"),
    "JOBNODEMATCHPOLICY": Parameter(choice("EXACTNODE", "NONE"), "NONE", "EXACTNODE"),
    "NODEMAXLOAD": Parameter(within(number, 0, 1e6), "0"),
    **{name: Parameter(parse, "0") for name, parse in JOB_MAXIMA.items()},
    "SYSTEMDEFAULTJOBWALLTIME": Parameter(value_types.or_unlimited(duration), "0"),
    "FSPOLICY": Parameter(_fairshare_policy, "NONE"),
    "FSINTERVAL": Parameter(within(duration, 1, 3650 * DAY_S), "12:00:00"),
    "FSDEPTH": Parameter(within(count, 1, 400), "8"),
    "FSDECAY": Parameter(within(number, 0, 1), "1.00"),
    "ENABLENEGJOBPRIORITY": Parameter(value_types.boolean, "FALSE", "TRUE"),
    "REJECTNEGPRIOJOBS": Parameter(value_types.boolean, "FALSE"),
    "JOBPRIOACCRUALPOLICY": Parameter(choice("QUEUEPOLICY", "ALWAYS", "FULLPOLICY"), "QUEUEPOLICY"),
    "PREEMPTPOLICY": Parameter(_PREEMPTION["PREEMPTPOLICY"], "REQUEUE"),
    "PREEMPTMINTIME": Parameter(duration, "0"),
    "XFMINWCLIMIT": Parameter(duration, "00:02:00"),
    **{f"{component}WEIGHT": Parameter(number, "1") for component in COMPONENTS},
    **{
        f"{factor}WEIGHT": Parameter(
            number, "1" if factor == "QUEUETIME" else "0", _TORSION_WEIGHTS.get(factor)
        )
        for factor in _FACTORS
    },
    **{f"{part}CAP": Parameter(number, "0") for part in (*COMPONENTS, *_FACTORS)},
}
# These take the name of a group of QOSes as their index.
BY_QOS_GROUP: dict[str, Parser] = {
    "RESERVATIONDEPTH": count,
    "RESERVATIONQOSLIST": value_types.qos_names,
}

# What a limit can count, and how its amount is written.
MEASURES: dict[str, Parser] = {
    **dict.fromkeys(("JOB", "PROC", "NODE"), count),
    "MEM": value_types.megabytes,
    "PE": number,
    **dict.fromkeys(("PS", "WC"), _seconds),
}
PREEMPTION_FLAGS = ("PREEMPTOR", "PREEMPTEE")
JOB_FLAGS = (*PREEMPTION_FLAGS, "DEDICATEDNODE", "NASINGLETASK", "ADVRES")
# The limits that a QOS flag lifts: the kind of credential, and the attributes. None means all.
Exemption = tuple[CredentialKind | None, tuple[str, ...] | None]


def _exemptions() -> dict[str, Exemption]:
    exemptions: dict[str, Exemption] = {"IGNALL": (None, None)}
    for kind in CredentialKind:
        if kind is not CredentialKind.QOS:
            exemptions[f"IGN{kind.upper()}"] = (kind, None)
    for measure in MEASURES:
        for flag in (f"IGN{measure}", f"IGNMAX{measure}"):
            exemptions[flag] = (None, (f"MAX{measure}", f"MAXI{measure}"))
    for word in ("JOB", "PROC", "NODE", "PS", "JOBQUEUED"):
        attribute = "MAXIJOB" if word == "JOBQUEUED" else f"MAX{word}"
        for kind in (CredentialKind.USER, CredentialKind.GROUP, CredentialKind.ACCOUNT):
            exemptions[f"IGN{word}PER{kind.upper()}"] = (kind, (attribute,))
    return exemptions


# The QOS flags that lift limits on running or idle work.
EXEMPTIONS = _exemptions()
QOS_FLAGS = (
    *PREEMPTION_FLAGS,
    "DEDICATED",
    "NOBF",
    "NORESERVATION",
    "RESERVEALWAYS",
    "USERESERVED",
    "IGNSYSTEM",
    "IGNSYSMAXPROC",
    "IGNSYSMAXTIME",
    "IGNSYSMAXPS",
    *EXEMPTIONS,
)
RESERVATION_FLAGS = ("BYNAME",)
ACCESS_LISTS = tuple(f"{kind.upper()}LIST" for kind in CredentialKind)
# The limits on running work, such as MAXJOB, and on idle work, such as MAXIJOB.
LIMITS = {
    f"MAX{idle}{measure}": soft_and_hard(parse)
    for measure, parse in MEASURES.items()
    for idle in ("", "I")
}
_QOS_AND_PARTITIONS: dict[str, Parser] = {
    **dict.fromkeys(("QDEF", "PDEF"), value_types.name),
    "QLIST": value_types.qos_names,
    "PLIST": value_types.names,
}
_CREDENTIAL: dict[str, Parser] = {
    "PRIORITY": number,
    "FSTARGET": value_types.fairshare_target,
    **LIMITS,
    **dict.fromkeys(("MAX.WCLIMIT", "DEFAULT.WCLIMIT"), value_types.or_unlimited(duration)),
    **dict.fromkeys(("MAXPROCPERJOB", "MAXNODEPERJOB"), value_types.or_unlimited(count)),
    "JOBFLAGS": value_types.job_flags(*JOB_FLAGS),
}
KINDS = {f"{kind.upper()}CFG": kind for kind in CredentialKind}

# The settings that take attributes, each with its attributes.
SECTIONS: dict[str, dict[str, Parser]] = {
    **dict.fromkeys(("USERCFG", "GROUPCFG", "ACCOUNTCFG"), _CREDENTIAL | _QOS_AND_PARTITIONS),
    "CLASSCFG": {
        **_CREDENTIAL,
        **_QOS_AND_PARTITIONS,
        **_PREEMPTION,
        "HOSTLIST": value_types.patterns,
        "DEFAULT.FEATURES": value_types.names,
        "NODEACCESSPOLICY": _NODE_ACCESS,
    },
    "QOSCFG": {
        **_CREDENTIAL,
        **{f"O{name}": parse for name, parse in LIMITS.items()},
        **dict(zip(("OMAXJWC", "OMAXJPROC", "OMAXJPS"), JOB_MAXIMA.values(), strict=True)),
        **dict.fromkeys(("QTWEIGHT", "XFWEIGHT", "XFTARGET"), number),
        "QTTARGET": duration,
        "QFLAGS": value_types.job_flags(*QOS_FLAGS),
        **_PREEMPTION,
    },
    "SYSCFG": _QOS_AND_PARTITIONS,
    "NODECFG": {
        **dict.fromkeys(("MAXJOB", "MAXJOBPERUSER"), value_types.or_unlimited(count)),
        "MAXLOAD": value_types.or_unlimited(within(number, 0, 1e6)),
        "SPEED": within(number, 0, 1e6),
        "PRIORITY": number,
        "ACCESS": _NODE_ACCESS,
        "PRIORITYF": value_types.node_formula,
        "PARTITION": value_types.name,
        "GRES": parse_generic,
    },
    "SRCFG": {
        "PERIOD": choice("DAY", "WEEK", "INFINITY", INFINITE="INFINITY"),
        "DAYS": value_types.days,
        **dict.fromkeys(
            ("STARTTIME", "ENDTIME", "WSTARTTIME", "WENDTIME"), value_types.time_in_period
        ),
        "DEPTH": within(count, 1, 100),
        "HOSTLIST": value_types.patterns,
        "NODEFEATURES": value_types.names,
        "PARTITION": value_types.name,
        **dict.fromkeys(("TASKCOUNT", "TPN"), count),
        "RESOURCES": value_types.slots_per_task,
        **dict.fromkeys(ACCESS_LISTS, value_types.names),
        "MAXTIME": value_types.access_limit(duration),
        "PROCLIMIT": value_types.access_limit(count),
        "TIMELOGIC": choice("OR", "AND"),
        "JOBATTRLIST": choice("PREEMPTEE"),
        "FLAGS": value_types.flags,
    },
}
# Maui kept only the last line for each of these lists.
REPLACED_IN_MAUI = {"HOSTLIST", "QLIST", "PLIST", "QFLAGS"}
# A second line adds to each of these lists. It replaces the value of any other attribute.
ACCUMULATING = {
    *REPLACED_IN_MAUI,
    "GRES",
    "JOBFLAGS",
    "NODEFEATURES",
    "DEFAULT.FEATURES",
    *ACCESS_LISTS,
}
# Maui's settings and attributes that are a length of time, or a time of day.
TIME_SETTINGS = {
    "FSINTERVAL",
    "XFMINWCLIMIT",
    "SYSTEMMAXJOBWALLTIME",
    "MAX.WCLIMIT",
    "DEFAULT.WCLIMIT",
    "MAXTIME",
    "STARTTIME",
    "ENDTIME",
    "WSTARTTIME",
    "WENDTIME",
}

# Other names that Maui accepts for settings, and for attributes.
SYNONYMS = {
    **dict.fromkeys(("SERVWEIGHT", "SERVICETARGETWEIGHT"), "SERVICEWEIGHT"),
    **dict.fromkeys(("SERVCAP", "SERVICEWCAP"), "SERVICECAP"),
    "RESOURCEWEIGHT": "RESWEIGHT",
    "DIRECTSPECWEIGHT": "CREDWEIGHT",
    "UFSWEIGHT": "FSUSERWEIGHT",
    "GFSWEIGHT": "FSGROUPWEIGHT",
    "AFSWEIGHT": "FSACCOUNTWEIGHT",
    "QUEUETIMETARGETWEIGHT": "TARGETQUEUETIMEWEIGHT",
    "XFACTORTARGETWEIGHT": "TARGETXFACTORWEIGHT",
    "XFWEIGHT": "XFACTORWEIGHT",
    "XFCAP": "XFACTORCAP",
    "BACKFILLTYPE": "BACKFILLPOLICY",
    "PREEMPTIONPOLICY": "PREEMPTPOLICY",
    "RESQOSLIST": "RESERVATIONQOSLIST",
    "ACCTCFG": "ACCOUNTCFG",
    "SYSTEMCFG": "SYSCFG",
}
ATTRIBUTE_SYNONYMS = {
    **{f"MAX{measure}PERUSER": f"MAX{measure}[USER]" for measure in MEASURES},
    "TIMELIMIT": "MAXTIME",
    "TASKLIMIT": "PROCLIMIT",
}
# Values that Torsion does not implement, each with the nearest one that it does.
NEAREST_SUPPORTED = {
    "GREEDY": "BESTFIT",
    "SINGLETASK": "SINGLEJOB",
    "CONTIGUOUS": "FIRSTAVAILABLE",
    "OVERCOMMIT": "SUSPEND",
    "FULLPOLICY": "QUEUEPOLICY",
}
# The attributes that can have those values. "" stands for a setting that has no attributes.
CHOICE_ATTRIBUTES = ("", "ACCESS", "NODEACCESSPOLICY", "PREEMPTPOLICY")
