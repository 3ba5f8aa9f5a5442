"""Every setting that has an effect: how its value is read, and what it is by default."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.model.scheduler_records import CredentialKind, PolicyDefaults
from torsion.pbs.resources import parse_counted
from torsion.scheduler.config import value_types
from torsion.scheduler.config.value_types import (
    DAY_S,
    bound,
    choice,
    count,
    duration,
    number,
    within,
)

Parser = Callable[[str], Any]


class Parameter(NamedTuple):
    parse: Parser
    mauis: str
    ours: str | None = None  # Where Torsion's own default differs.

    def default(self, base: PolicyDefaults) -> str:
        return self.mauis if base is PolicyDefaults.MAUI or self.ours is None else self.ours


# Each component of the priority, and its factors.
COMPONENTS = {
    "CRED": ("USER", "GROUP", "ACCOUNT", "QOS", "CLASS"),
    "FS": ("FSUSER", "FSGROUP", "FSACCOUNT", "FSQOS", "FSCLASS"),
    "SERVICE": ("QUEUETIME", "XFACTOR", "BYPASS", "URGENCY"),
    "TARGET": ("TARGETQUEUETIME", "TARGETXFACTOR"),
    "RES": ("NODE", "PROC", "MEM", "SWAP", "PS", "PE", "WALLTIME"),
}
_OUR_WEIGHTS = {
    **dict.fromkeys(("USER", "GROUP", "ACCOUNT", "QOS", "URGENCY"), "1"),
    **dict.fromkeys(COMPONENTS["FS"], "10"),
    "CLASS": "10000",  # More than any urgency, so that a queue's Priority decides first.
    "QUEUETIME": "0",
}
_FACTORS = [factor for factors in COMPONENTS.values() for factor in factors]
_ACCESS = choice("SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK")
_PREEMPTION: dict[str, Parser] = {
    "PREEMPTPOLICY": choice("REQUEUE", "SUSPEND", "CHECKPOINT", "OVERCOMMIT"),
    "PREEMPTMINTIME": duration,
}
_FS_POLICIES = ("DEDICATEDPS", "DEDICATEDPES", "UTILIZEDPS")
_ALLOCATIONS = (
    *("FIRSTAVAILABLE", "LASTAVAILABLE", "MINRESOURCE", "CPULOAD", "PRIORITY", "FASTEST"),
    "CONTIGUOUS",
)


def _fairshare_policy(text: str) -> str:
    """Old files just switch it on or off."""
    with suppress(ValueError):
        on = value_types.truth(text.removesuffix("%"))
        return "DEDICATEDPS" + "%" * text.endswith("%") if on else "NONE"
    return choice("NONE", *_FS_POLICIES, *(f"{it}%" for it in _FS_POLICIES))(text)


def _backfill_policy(text: str) -> str:
    """Old files just switch it on or off."""
    with suppress(ValueError):
        return "FIRSTFIT" if value_types.truth(text) else "NONE"
    return choice("FIRSTFIT", "BESTFIT", "GREEDY", "NONE")(text)


# The setting that says whose defaults stand where nothing is set, and its values.
BASE_SETTING = "POLICYDEFAULTS"
BASES = {"TORSION": PolicyDefaults.DEFAULT, "MAUI": PolicyDefaults.MAUI}
# Limits on one job. 0 is none.
JOB_MAXIMA: dict[str, Parser] = {
    "SYSTEMMAXJOBWALLTIME": value_types.or_unlimited(duration),
    "SYSTEMMAXPROCPERJOB": value_types.or_unlimited(count),
    "SYSTEMMAXPROCSECONDPERJOB": value_types.or_unlimited(within(number, 0, 1e15)),
}
GLOBALS = {
    "BACKFILLPOLICY": Parameter(_backfill_policy, "FIRSTFIT"),
    "BACKFILLDEPTH": Parameter(count, "0"),
    "RESERVATIONPOLICY": Parameter(choice("CURRENTHIGHEST", "HIGHEST", "NEVER"), "CURRENTHIGHEST"),
    "RESERVATIONDEPTH": Parameter(count, "1"),
    "STARVATIONTIME": Parameter(duration, "0", "2:00:00:00"),
    "NODEALLOCATIONPOLICY": Parameter(choice(*_ALLOCATIONS), "LASTAVAILABLE", "FIRSTAVAILABLE"),
    "NODEACCESSPOLICY": Parameter(_ACCESS, "SHARED"),
    "JOBNODEMATCHPOLICY": Parameter(choice("EXACTNODE", "NONE"), "NONE", "EXACTNODE"),
    "NODEMAXLOAD": Parameter(within(number, 0, 1e6), "0"),
    **{name: Parameter(parse, "0") for name, parse in JOB_MAXIMA.items()},
    "SYSTEMDEFAULTJOBWALLTIME": Parameter(value_types.or_unlimited(duration), "0"),
    "FSPOLICY": Parameter(_fairshare_policy, "NONE"),
    "FSINTERVAL": Parameter(within(duration, 1, 3650 * DAY_S), "12:00:00"),
    "FSDEPTH": Parameter(within(count, 1, 400), "8"),
    "FSDECAY": Parameter(within(number, 0, 1), "1.00"),
    "ENABLENEGJOBPRIORITY": Parameter(value_types.truth, "FALSE", "TRUE"),
    "REJECTNEGPRIOJOBS": Parameter(value_types.truth, "FALSE"),
    "JOBPRIOACCRUALPOLICY": Parameter(choice("QUEUEPOLICY", "ALWAYS", "FULLPOLICY"), "QUEUEPOLICY"),
    "PREEMPTPOLICY": Parameter(_PREEMPTION["PREEMPTPOLICY"], "REQUEUE"),
    "PREEMPTMINTIME": Parameter(duration, "0"),
    "XFMINWCLIMIT": Parameter(duration, "00:02:00"),
    **{f"{component}WEIGHT": Parameter(number, "1") for component in COMPONENTS},
    **{
        f"{factor}WEIGHT": Parameter(
            number, str(int(factor == "QUEUETIME")), _OUR_WEIGHTS.get(factor)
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
    **dict.fromkeys(("PS", "WC"), lambda text: duration(text) if ":" in text else number(text)),
}
PREEMPTION_FLAGS = ("PREEMPTOR", "PREEMPTEE")
JOB_FLAGS = (*PREEMPTION_FLAGS, "DEDICATEDNODE", "NASINGLETASK", "ADVRES")
# Each QOS flag that lifts limits on running or idle work: whose (None for every credential's),
# and which (None for all).
EXEMPTIONS: dict[str, tuple[CredentialKind | None, tuple[str, ...] | None]] = {
    "IGNALL": (None, None),
    **{
        f"IGN{kind.upper()}": (kind, None)
        for kind in CredentialKind
        if kind is not CredentialKind.QOS
    },
    **{
        f"IGN{prefix}{measure}": (None, (f"MAX{measure}", f"MAXI{measure}"))
        for measure in MEASURES
        for prefix in ("", "MAX")
    },
    **{
        f"IGN{word}PER{kind.upper()}": (kind, ("MAXIJOB" if word == "JOBQUEUED" else f"MAX{word}",))
        for word in ("JOB", "PROC", "NODE", "PS", "JOBQUEUED")
        for kind in (CredentialKind.USER, CredentialKind.GROUP, CredentialKind.ACCOUNT)
    },
}
QOS_FLAGS = (
    *PREEMPTION_FLAGS,
    *("DEDICATED", "NOBF", "NORESERVATION", "RESERVEALWAYS", "USERESERVED"),
    *("IGNSYSTEM", "IGNSYSMAXPROC", "IGNSYSMAXTIME", "IGNSYSMAXPS", *EXEMPTIONS),
)
RESERVATION_FLAGS = ("BYNAME",)
ACCESS_LISTS = tuple(f"{kind.upper()}LIST" for kind in CredentialKind)
LIMITS = {
    f"MAX{idle}{measure}": bound(parse) for measure, parse in MEASURES.items() for idle in ("", "I")
}
_ACCESS_TO: dict[str, Parser] = {
    **dict.fromkeys(("QDEF", "PDEF"), value_types.name),
    "QLIST": value_types.qos_names,
    "PLIST": value_types.names,
}
_CREDENTIAL: dict[str, Parser] = {
    "PRIORITY": number,
    "FSTARGET": value_types.target,
    **LIMITS,
    **dict.fromkeys(("MAX.WCLIMIT", "DEFAULT.WCLIMIT"), value_types.or_unlimited(duration)),
    **dict.fromkeys(("MAXPROCPERJOB", "MAXNODEPERJOB"), value_types.or_unlimited(count)),
    "JOBFLAGS": value_types.job_flags(*JOB_FLAGS),
}
KINDS = {f"{kind.upper()}CFG": kind for kind in CredentialKind}

# By the setting that takes them: the attributes.
SECTIONS: dict[str, dict[str, Parser]] = {
    **dict.fromkeys(("USERCFG", "GROUPCFG", "ACCOUNTCFG"), _CREDENTIAL | _ACCESS_TO),
    "CLASSCFG": {
        **_CREDENTIAL,
        **_ACCESS_TO,
        **_PREEMPTION,
        "HOSTLIST": value_types.patterns,
        "DEFAULT.FEATURES": value_types.names,
        "NODEACCESSPOLICY": _ACCESS,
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
    "SYSCFG": _ACCESS_TO,
    "NODECFG": {
        **dict.fromkeys(("MAXJOB", "MAXJOBPERUSER"), value_types.or_unlimited(count)),
        "MAXLOAD": value_types.or_unlimited(within(number, 0, 1e6)),
        "SPEED": within(number, 0, 1e6),
        "PRIORITY": number,
        "ACCESS": _ACCESS,
        "PRIORITYF": value_types.formula,
        "PARTITION": value_types.name,
        "GRES": parse_counted,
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
# Another line adds to each of these, where any other attribute is replaced.
REPLACED_IN_MAUI = {"HOSTLIST", "QLIST", "PLIST", "QFLAGS"}
ACCUMULATING = {
    *REPLACED_IN_MAUI,
    *("GRES", "JOBFLAGS", "NODEFEATURES", "DEFAULT.FEATURES"),
    *ACCESS_LISTS,
}
# Maui's settings and attributes that are a length of time, or a time of day.
TIMES = {
    *("FSINTERVAL", "XFMINWCLIMIT", "SYSTEMMAXJOBWALLTIME", "MAX.WCLIMIT", "DEFAULT.WCLIMIT"),
    *("MAXTIME", "STARTTIME", "ENDTIME", "WSTARTTIME", "WENDTIME"),
}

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
# Values that are served by the nearest thing, and the attributes that can have them.
NEAREST = {
    "GREEDY": "BESTFIT",
    "SINGLETASK": "SINGLEJOB",
    "CONTIGUOUS": "FIRSTAVAILABLE",
    "OVERCOMMIT": "SUSPEND",
    "FULLPOLICY": "QUEUEPOLICY",
}
CHOICES = ("", "ACCESS", "NODEACCESSPOLICY", "PREEMPTPOLICY")
