"""Every setting that has an effect: how its value is read, and what it is by default."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.model.policy import Base, Kind
from torsion.pbs.resources import parse_counted
from torsion.pbs.units import parse_duration
from torsion.scheduler.config import values
from torsion.scheduler.config.values import DAY_S, bound, choice, count, number, within

Parser = Callable[[str], Any]


class Parameter(NamedTuple):
    parse: Parser
    mauis: str
    ours: str | None = None  # Where Torsion's own default differs.

    def default(self, base: Base) -> str:
        return self.mauis if base is Base.MAUI or self.ours is None else self.ours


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
    "PREEMPTMINTIME": parse_duration,
}
_FS_POLICIES = ("DEDICATEDPS", "DEDICATEDPES", "UTILIZEDPS")
_ALLOCATIONS = (
    *("FIRSTAVAILABLE", "LASTAVAILABLE", "MINRESOURCE", "CPULOAD", "PRIORITY", "FASTEST"),
    "CONTIGUOUS",
)


def _fairshare_policy(text: str) -> str:
    """Old files just switch it on or off."""
    with suppress(ValueError):
        on = values.truth(text.removesuffix("%"))
        return "DEDICATEDPS" + "%" * text.endswith("%") if on else "NONE"
    return choice("NONE", *_FS_POLICIES, *(f"{it}%" for it in _FS_POLICIES))(text)


GLOBALS = {
    "BACKFILLPOLICY": Parameter(choice("FIRSTFIT", "BESTFIT", "GREEDY", "NONE"), "FIRSTFIT"),
    "BACKFILLDEPTH": Parameter(count, "0"),
    "RESERVATIONPOLICY": Parameter(choice("CURRENTHIGHEST", "HIGHEST", "NEVER"), "CURRENTHIGHEST"),
    "RESERVATIONDEPTH": Parameter(count, "1"),
    "STARVATIONTIME": Parameter(parse_duration, "0", "2:00:00:00"),
    "NODEALLOCATIONPOLICY": Parameter(choice(*_ALLOCATIONS), "LASTAVAILABLE", "FIRSTAVAILABLE"),
    "NODEACCESSPOLICY": Parameter(_ACCESS, "SHARED"),
    "JOBNODEMATCHPOLICY": Parameter(choice("EXACTNODE", "NONE"), "NONE", "EXACTNODE"),
    "NODEMAXLOAD": Parameter(within(number, 0, 1e6), "0"),
    "FSPOLICY": Parameter(_fairshare_policy, "NONE"),
    "FSINTERVAL": Parameter(within(parse_duration, 1, 3650 * DAY_S), "12:00:00"),
    "FSDEPTH": Parameter(within(count, 1, 400), "8"),
    "FSDECAY": Parameter(within(number, 0, 1), "1.00"),
    "ENABLENEGJOBPRIORITY": Parameter(values.truth, "FALSE", "TRUE"),
    "REJECTNEGPRIOJOBS": Parameter(values.truth, "FALSE"),
    "JOBPRIOACCRUALPOLICY": Parameter(choice("QUEUEPOLICY", "ALWAYS"), "QUEUEPOLICY"),
    "PREEMPTPOLICY": Parameter(_PREEMPTION["PREEMPTPOLICY"], "REQUEUE"),
    "PREEMPTMINTIME": Parameter(parse_duration, "0"),
    "XFMINWCLIMIT": Parameter(parse_duration, "00:02:00"),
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
BY_QOS_GROUP: dict[str, Parser] = {"RESERVATIONDEPTH": count, "RESERVATIONQOSLIST": values.names}

# What a limit can count, and how its amount is written.
MEASURES: dict[str, Parser] = {
    **dict.fromkeys(("JOB", "PROC", "NODE"), count),
    "MEM": values.megabytes,
    "PE": number,
    **dict.fromkeys(
        ("PS", "WC"), lambda text: parse_duration(text) if ":" in text else number(text)
    ),
}
JOB_FLAGS = ("PREEMPTOR", "PREEMPTEE")
QOS_FLAGS = (
    *JOB_FLAGS,
    *("DEDICATED", "NOBF", "NORESERVATION", "RESERVEALWAYS", "IGNALL", "IGNUSER", "IGNGROUP"),
    *("IGNACCOUNT", "IGNCLASS", *(f"IGN{measure}" for measure in MEASURES)),
)
RESERVATION_FLAGS = ("BYNAME",)
_LIMITS = {f"MAX{idle}{it}": bound(parse) for it, parse in MEASURES.items() for idle in ("", "I")}
_QOS_ACCESS: dict[str, Parser] = {"QDEF": values.name, "QLIST": values.names}
_CREDENTIAL: dict[str, Parser] = {"PRIORITY": number, "FSTARGET": values.target, **_LIMITS}
KINDS = {f"{kind.upper()}CFG": kind for kind in Kind}

# By the setting that takes them: the attributes.
SECTIONS: dict[str, dict[str, Parser]] = {
    **dict.fromkeys(("USERCFG", "GROUPCFG", "ACCOUNTCFG"), _CREDENTIAL | _QOS_ACCESS),
    "CLASSCFG": {
        **_CREDENTIAL,
        **_QOS_ACCESS,
        **_PREEMPTION,
        "HOSTLIST": values.patterns,
        "JOBFLAGS": values.flags,
    },
    "QOSCFG": {
        **_CREDENTIAL,
        **{f"O{name}": parse for name, parse in _LIMITS.items()},
        **dict.fromkeys(("QTWEIGHT", "XFWEIGHT", "XFTARGET"), number),
        "QTTARGET": parse_duration,
        "QFLAGS": values.flags,
        **_PREEMPTION,
    },
    "SYSCFG": _QOS_ACCESS,
    "NODECFG": {
        **dict.fromkeys(("MAXJOB", "MAXJOBPERUSER"), count),
        **dict.fromkeys(("MAXLOAD", "SPEED"), within(number, 0, 1e6)),
        "PRIORITY": number,
        "ACCESS": _ACCESS,
        "PRIORITYF": values.formula,
        "GRES": parse_counted,
    },
    "SRCFG": {
        "PERIOD": choice("DAY", "WEEK", "INFINITY"),
        "DAYS": values.days,
        **dict.fromkeys(("STARTTIME", "ENDTIME"), values.time_in_period),
        "DEPTH": within(count, 1, 100),
        "HOSTLIST": values.patterns,
        "NODEFEATURES": values.names,
        **dict.fromkeys(("TASKCOUNT", "TPN"), count),
        "RESOURCES": values.slots_per_task,
        **{f"{kind.upper()}LIST": values.names for kind in Kind},
        "MAXTIME": parse_duration,
        "FLAGS": values.flags,
    },
}
# A line adds to these, where any other attribute is replaced.
ACCUMULATING = {
    "HOSTLIST",
    "GRES",
    "QLIST",
    "QFLAGS",
    "JOBFLAGS",
    *(f"{kind.upper()}LIST" for kind in Kind),
}

SYNONYMS = {
    "SERVWEIGHT": "SERVICEWEIGHT",
    "SERVCAP": "SERVICECAP",
    "RESOURCEWEIGHT": "RESWEIGHT",
    "XFWEIGHT": "XFACTORWEIGHT",
    "XFCAP": "XFACTORCAP",
    "PREEMPTIONPOLICY": "PREEMPTPOLICY",
    "RESQOSLIST": "RESERVATIONQOSLIST",
}
# Before SRCFG, each attribute of a standing reservation was a setting: `SRDAYS[NAME] MON TUE`.
OLD_RESERVATION_SETTINGS = {
    **{f"SR{attribute}": attribute for attribute in SECTIONS["SRCFG"]},
    "SRFEATURES": "NODEFEATURES",
    "SRWSTARTTIME": "STARTTIME",
    "SRWENDTIME": "ENDTIME",
}
ATTRIBUTE_SYNONYMS = {
    **{f"MAX{measure}PERUSER": f"MAX{measure}[USER]" for measure in MEASURES},
    "FLAGS": "QFLAGS",
    "TIMELIMIT": "MAXTIME",
}
# Values that are served by the nearest thing.
NEAREST = {
    "GREEDY": "BESTFIT",
    "SINGLETASK": "SINGLEJOB",
    "CONTIGUOUS": "FIRSTAVAILABLE",
    "OVERCOMMIT": "SUSPEND",
}
