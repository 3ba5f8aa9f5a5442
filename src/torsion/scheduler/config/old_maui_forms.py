"""Rewrites settings from before Maui had SRCFG, QOSCFG and USERCFG as attributes of those."""

import re
from collections.abc import Iterator

from torsion.scheduler.config.maui_syntax import Assignment
from torsion.scheduler.config.parameters import ACCESS_LISTS, SECTIONS
from torsion.scheduler.config.value_types import is_false

# `SRDAYS[NAME] MON TUE` is `SRCFG[NAME] DAYS=MON,TUE`.
_RESERVATION_ATTRIBUTES = {
    **{f"SR{attribute}": attribute for attribute in SECTIONS["SRCFG"]},
    "SRFEATURES": "NODEFEATURES",
}
_QOS_ATTRIBUTES = {
    "QOSPRIORITY": "PRIORITY",
    "QOSFLAGS": "QFLAGS",
    "QOSQTWEIGHT": "QTWEIGHT",
    "QOSXFWEIGHT": "XFWEIGHT",
    "QOSTARGETQT": "QTTARGET",
    "QOSTARGETXF": "XFTARGET",
}
_LIMIT_ATTRIBUTES = {
    **{measure: f"MAX{measure}" for measure in ("JOB", "PROC", "NODE", "PE")},
    "PROCSECOND": "MAXPS",
    "JOBQUEUED": "MAXIJOB",
}
# MAXJOBPERUSERCOUNT is the hard limit, SMAXJOBPERUSERCOUNT the soft one, and
# MAXJOBPERUSERPOLICY can turn both off.
_LIMIT = re.compile(rf"(S?)MAX({'|'.join(_LIMIT_ATTRIBUTES)})PER(USER|GROUP|ACCOUNT)(COUNT|POLICY)")


def is_old(name: str) -> bool:
    if name == "SRNAME" or name in _RESERVATION_ATTRIBUTES or name in _QOS_ATTRIBUTES:
        return True
    return bool(_LIMIT.fullmatch(name))


def modernise(
    assignments: list[Assignment], dropped: list[tuple[Assignment, str]]
) -> list[Assignment]:
    """Returns the assignments in today's form. It adds any that it drops to `dropped`, with why."""
    modern = [assignment for assignment in assignments if not is_old(assignment.name)]
    modern += _qos_assignments(assignments)
    modern += _reservation_assignments(assignments)
    modern += _limit_assignments(assignments, dropped)
    return sorted(modern, key=lambda assignment: assignment.location)


def _qos_assignments(assignments: list[Assignment]) -> Iterator[Assignment]:
    for old in assignments:
        attribute = _QOS_ATTRIBUTES.get(old.name)
        # Maui's showconfig prints zeros for QOSes that the site never made.
        if attribute and old.value.strip("0.:"):
            value = ",".join(old.value.split())
            yield Assignment(old.location, "QOSCFG", old.label or "0", attribute, value)


def _reservation_assignments(assignments: list[Assignment]) -> Iterator[Assignment]:
    names = {
        old.label or "0": "_".join(re.findall(r"[\w.-]+", old.value))
        for old in assignments
        if old.name == "SRNAME"
    }
    modern = []
    for old in assignments:
        if attribute := _RESERVATION_ATTRIBUTES.get(old.name):
            index = old.label or "0"
            name = names.get(index) or index
            value = ",".join(old.value.split())
            modern.append(Assignment(old.location, "SRCFG", name, attribute, value))
    with_lists = {each.label for each in modern if each.attribute in ACCESS_LISTS}
    with_logic = {each.label for each in modern if each.attribute == "TIMELOGIC"}
    for assignment in modern:
        yield assignment
        # Every job must meet SRMAXTIME, whereas SRCFG's MAXTIME is one more way to get access.
        if assignment.attribute == "MAXTIME" and assignment.label in with_lists - with_logic:
            yield assignment._replace(attribute="TIMELOGIC", value="AND")


def _limit_assignments(
    assignments: list[Assignment], dropped: list[tuple[Assignment, str]]
) -> Iterator[Assignment]:
    latest = {old.name: old for old in assignments if _LIMIT.fullmatch(old.name)}
    for name, old in latest.items():
        match = _LIMIT.fullmatch(name)
        assert match
        is_soft, measure, kind, suffix = match.groups()
        if suffix == "POLICY":
            continue
        stem = f"MAX{measure}PER{kind}"
        switch = latest.get(f"{stem}POLICY")
        if switch and is_false(switch.value):
            dropped.append((old, f"{switch.name} is {switch.value}"))
        elif is_soft and f"{stem}COUNT" not in latest:
            dropped.append((old, f"there is no {stem}COUNT"))
        elif not is_soft:
            soft = latest.get(f"S{stem}COUNT")
            value = f"{soft.value},{old.value}" if soft and soft.value != "0" else old.value
            attribute = _LIMIT_ATTRIBUTES[measure]
            yield Assignment(old.location, f"{kind}CFG", "DEFAULT", attribute, value)
