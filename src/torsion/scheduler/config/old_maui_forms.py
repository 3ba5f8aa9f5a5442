"""Settings from before Maui had SRCFG, QOSCFG and USERCFG, rewritten as attributes of those."""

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
    tables = (_RESERVATION_ATTRIBUTES, _QOS_ATTRIBUTES, ("SRNAME",))
    return any(name in table for table in tables) or bool(_LIMIT.fullmatch(name))


def rewrite(
    assignments: list[Assignment], ignored: list[tuple[Assignment, str]]
) -> list[Assignment]:
    """Returns them in today's form. Each one that is dropped is added to `ignored`, with why."""
    rewritten = [each for each in assignments if not is_old(each.name)]
    rewritten += (*_qoses(assignments), *_reservations(assignments), *_limits(assignments, ignored))
    return sorted(rewritten, key=lambda each: each.place)


def _qoses(assignments: list[Assignment]) -> Iterator[Assignment]:
    for old in assignments:
        # Maui's showconfig prints zeros for QOSes that the site never made.
        if (attribute := _QOS_ATTRIBUTES.get(old.name)) and old.value.strip("0.:"):
            value = ",".join(old.value.split())
            yield Assignment(old.place, "QOSCFG", old.label or "0", attribute, value)


def _reservations(assignments: list[Assignment]) -> Iterator[Assignment]:
    titles = {
        each.label or "0": "_".join(re.findall(r"[\w.-]+", each.value))
        for each in assignments
        if each.name == "SRNAME"
    }
    found = [
        Assignment(
            old.place,
            "SRCFG",
            titles.get(old.label or "0") or old.label or "0",
            _RESERVATION_ATTRIBUTES[old.name],
            ",".join(old.value.split()),
        )
        for old in assignments
        if old.name in _RESERVATION_ATTRIBUTES
    ]
    with_lists = {each.label for each in found if each.attribute in ACCESS_LISTS}
    with_logic = {each.label for each in found if each.attribute == "TIMELOGIC"}
    for each in found:
        yield each
        # Maui requires SRMAXTIME of every job, where SRCFG's MAXTIME is one more way in.
        if each.attribute == "MAXTIME" and each.label in with_lists - with_logic:
            yield each._replace(attribute="TIMELOGIC", value="AND")


def _limits(
    assignments: list[Assignment], ignored: list[tuple[Assignment, str]]
) -> Iterator[Assignment]:
    latest = {each.name: each for each in assignments if _LIMIT.fullmatch(each.name)}
    for name, old in latest.items():
        match = _LIMIT.fullmatch(name)
        assert match
        is_soft, measure, kind, part = match.groups()
        stem = f"MAX{measure}PER{kind}"
        switch, soft = latest.get(f"{stem}POLICY"), latest.get(f"S{stem}COUNT")
        if part == "POLICY":
            continue
        if switch and is_false(switch.value):
            ignored.append((old, f"{switch.name} is {switch.value}"))
        elif is_soft and f"{stem}COUNT" not in latest:
            ignored.append((old, f"there is no {stem}COUNT"))
        elif not is_soft:
            value = f"{soft.value},{old.value}" if soft and soft.value != "0" else old.value
            yield Assignment(old.place, f"{kind}CFG", "DEFAULT", _LIMIT_ATTRIBUTES[measure], value)
