"""Settings that are each sound, but do nothing or make no sense together."""

from collections.abc import Iterator

from torsion.model.scheduler_records import (
    CredentialKind,
    PolicyDefaults,
    PolicySetting,
    SchedulerConfig,
)
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.scheduler.config import maui_meanings, maui_parser, maui_syntax, unknown_names
from torsion.scheduler.config.keys import DEFAULT, SettingKey, split_key
from torsion.scheduler.config.parameters import COMPONENTS, GLOBALS, KINDS, PREEMPTION_FLAGS
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.scheduler.config.value_types import Bound
from torsion.scheduler.reservations.standing import StandingReservation

_COMPONENT_OF = {factor: name for name, factors in COMPONENTS.items() for factor in factors}
_ALLOCATION_OF = {
    **dict.fromkeys(("PRIORITY", "PRIORITYF"), ("PRIORITY",)),
    "SPEED": ("PRIORITY", "FASTEST"),
}
_FACTOR_OF = {"QTTARGET": "TARGETQUEUETIME", "XFTARGET": "TARGETXFACTOR"}
_MOST_REMARKS = 1000


def load(
    text: str, source: str, inventory: Inventory, present: Policy | None = None
) -> tuple[SchedulerConfig, list[str]]:
    """As `load_policy`, for a caller that needs only the settings."""
    policy, remarks = load_policy(text, source, inventory, present)
    return policy.configuration, remarks


def load_policy(
    text: str, source: str, inventory: Inventory, present: Policy | None = None
) -> tuple[Policy, list[str]]:
    """Reads a whole file, with a remark for each line that is odd or has no effect.

    Maui refuses no file. This raises PbsError only for one that is not a maui.cfg at all.
    """
    reading = maui_parser.read(text, source, lenient=True)
    if not reading.recognised:
        raise PbsError(1, f"{source} has no settings of Maui's, so nothing was changed")
    # A script's `rm` or `LOGFILE=` is not enough to replace the policy with an empty one.
    if not reading.settings and 2 * reading.recognised < reading.statements:
        cause = "most of its lines are not Maui's, and none sets anything"
        raise PbsError(1, f"{source} is not a maui.cfg, so nothing was changed", cause)
    if reading.base is None:
        maui_meanings.apply(reading)
        configuration, unchanged = (
            SchedulerConfig(PolicyDefaults.MAUI, reading.settings),
            set[str](),
        )
    else:
        configuration, unchanged = _read_back(reading.base, reading.settings, present)
    policy = Policy(configuration)
    remarks = reading.errors + reading.ignored + reading.remarks
    for key in configuration.settings:
        remark = remark_on(policy, key, inventory)
        remarks += ((place, remark) for place in reading.places[key] if remark)
    if present:
        # What was said of a setting when it was made is not said again.
        old = {place for key in unchanged for place in reading.places[key]}
        news = {remark_on(policy, key, inventory) for key in unchanged}
        news -= {remark_on(present, key, inventory) for key in unchanged}
        faults = {*reading.errors}
        remarks = [
            (place, remark)
            for place, remark in remarks
            if place not in old or remark in news or (place, remark) in faults
        ]
    told = [f"{place}: {remark}" for place, remark in sorted(remarks)]
    told += (
        f"{source}: #INCLUDE {name} has no effect: that file cannot be read"
        for name in maui_syntax.missing_includes(text)
    )
    if reading.is_mauis and policy.partitions:
        told.append(f"{source}: one job may span the partitions that it has access to")
    if len(told) > _MOST_REMARKS:
        told[_MOST_REMARKS:] = [f"{source}: and {len(told) - _MOST_REMARKS} more remarks"]
    return policy, [one_line(remark) for remark in told]


def _read_back(
    base: PolicyDefaults, settings: dict[str, PolicySetting], present: Policy | None
) -> tuple[SchedulerConfig, set[str]]:
    """For showconfig's output, which lists defaults too. Also returns the unchanged keys."""
    before = present.configuration.settings if present else {}
    kept, unchanged = {}, set[str]()
    for key, setting in settings.items():
        if key in before and before[key].value == setting.value:
            kept[key] = before[key]
            unchanged.add(key)
        elif key not in GLOBALS or setting.value != GLOBALS[key].default(base):
            kept[key] = setting
    return SchedulerConfig(base, kept), unchanged


def remark_on(policy: Policy, text: str, inventory: Inventory) -> str:
    key = split_key(text)
    if cause := _why_idle(policy, key):
        return f"{text} has no effect: {cause}"
    remark = unknown_names.remark_on(policy, key, inventory) or _about_limit(policy, key)
    if key.name == "SRCFG" and not remark:
        remark = StandingReservation(key.label, policy.section(key.name, key.label)).remark_on(
            key.attribute
        )
    return remark and f"{text} {remark}"


def _about_limit(policy: Policy, key: SettingKey) -> str:
    attribute = key.entry
    if not isinstance(bound := policy.section(key.name, key.label).get(attribute), Bound):
        return ""
    # To lift what DEFAULT sets is the one good reason to write 0.
    lifts = key.label != DEFAULT and attribute in policy.section(key.name, DEFAULT)
    if not any(bound) and not lifts and not attribute.startswith("O"):
        return "is 0, which is no limit"
    if "MAXI" in key.attribute and bound.soft != bound.hard:
        return f"acts as {bound.soft:.15g}: a limit on idle work has one value"
    return ""


def _why_idle(policy: Policy, key: SettingKey) -> str:
    name, attribute = key.name, key.attribute
    if cause := _why_none_preempted(policy, key):
        return cause
    if attribute in ("PLIST", "PDEF", "PARTITION") and not policy.partitions:
        return "no NODECFG has a PARTITION"
    if name in KINDS:
        return _why_attribute_idle(policy, KINDS[name], key)
    if name == "NODECFG" and policy.allocation not in _ALLOCATION_OF.get(
        attribute, [policy.allocation]
    ):
        return f"NODEALLOCATIONPOLICY is {policy.allocation}"
    if name == "SRCFG":
        return StandingReservation(key.label, policy.section(name, key.label)).why_unused(attribute)
    if name == "FSDECAY" and policy.windows == 1:
        return "with FSDEPTH 1 there is no earlier window"
    if name == "FSPOLICY" and policy.fairshare and not any(_targets(policy)):
        return "nobody has an FSTARGET"
    if name == "BACKFILLDEPTH" and policy.backfill == "NONE":
        return "BACKFILLPOLICY is NONE"
    if name == "RESERVATIONDEPTH" and policy.reservation_policy == "NEVER":
        return "RESERVATIONPOLICY is NEVER"
    if (
        name == "RESERVATIONDEPTH"
        and key.label
        and not policy.section("RESERVATIONQOSLIST", key.label)
    ):
        return f"there is no RESERVATIONQOSLIST[{key.label}]"
    part = name.removesuffix("WEIGHT").removesuffix("CAP")
    if part not in policy.weights or (name.endswith("WEIGHT") and not policy.weights[part].weight):
        return ""
    if part in COMPONENTS and not any(policy.weights[it].weight for it in COMPONENTS[part]):
        return f"{', '.join(f'{it}WEIGHT' for it in COMPONENTS[part])} are all 0"
    return why_unweighted(policy, part)


def _why_none_preempted(policy: Policy, key: SettingKey) -> str:
    flags = (
        policy.section(key.name, key.label).get(key.attribute) if "FLAGS" in key.attribute else ()
    )
    about_it = "PREEMPT" in key.name + key.attribute or (
        flags and set(flags) <= set(PREEMPTION_FLAGS)
    )
    lacking = [flag for flag in PREEMPTION_FLAGS if about_it and flag not in policy.flags]
    return f"no QOS, queue or other credential is a {lacking[0]}" if lacking else ""


def _why_attribute_idle(policy: Policy, kind: CredentialKind, key: SettingKey) -> str:
    value = policy.section(key.name, key.label).get(key.attribute)
    ranks = kind in (CredentialKind.QOS, CredentialKind.CLASS) or "JOBFLAGS" in policy.section(
        key.name, key.label
    )
    if key.attribute == "PRIORITY" and policy.preempts and ranks:
        return ""
    if key.attribute == "NODEACCESSPOLICY" and value == "SHARED" != policy.node_access:
        return f"a queue cannot loosen NODEACCESSPOLICY {policy.node_access}"
    if key.attribute == "PRIORITY" and value:
        return why_unweighted(policy, kind.upper())
    if key.attribute == "FSTARGET" and value:
        is_cap = policy.fairshare and value.mode in ("%", "^")
        return "" if is_cap else why_unweighted(policy, f"FS{kind.upper()}")
    if key.attribute in _FACTOR_OF:
        return why_unweighted(policy, _FACTOR_OF[key.attribute])
    return ""


def why_unweighted(policy: Policy, part: str) -> str:
    if part.startswith("FS") and not policy.fairshare:
        return "FSPOLICY is not set"
    parts = (part, _COMPONENT_OF.get(part, part))
    return next((f"{it}WEIGHT is 0" for it in parts if not policy.weights[it].weight), "")


def _targets(policy: Policy) -> Iterator[bool]:
    for name in KINDS:
        yield from ("FSTARGET" in it for it in policy.sections.get(name, {}).values())
