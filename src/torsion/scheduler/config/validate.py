"""Loads a whole maui.cfg, and finds the settings that are valid but have no effect together."""

from torsion.model.scheduler_records import (
    CredentialKind,
    PolicyDefaults,
    PolicySetting,
    SchedulerConfig,
)
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.scheduler.config import maui_parser, maui_syntax, unknown_names
from torsion.scheduler.config.keys import DEFAULT, SettingKey, split_key
from torsion.scheduler.config.maui_parser import Message, ParsedConfig
from torsion.scheduler.config.parameters import COMPONENTS, GLOBALS, KINDS, PREEMPTION_FLAGS
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.scheduler.config.value_types import LimitValue
from torsion.scheduler.reservations.standing import StandingReservation

_COMPONENT_OF = {factor: name for name, factors in COMPONENTS.items() for factor in factors}
# The attributes of NODECFG that only some values of NODEALLOCATIONPOLICY use.
_ALLOCATION_POLICIES_USING = {
    "PRIORITY": ("PRIORITY",),
    "PRIORITYF": ("PRIORITY",),
    "SPEED": ("PRIORITY", "FASTEST"),
}
_FACTOR_OF_TARGET = {"QTTARGET": "TARGETQUEUETIME", "XFTARGET": "TARGETXFACTOR"}
_MAX_REMARKS = 1000


def load(
    text: str, source: str, inventory: Inventory, present: Policy | None = None
) -> tuple[SchedulerConfig, list[str]]:
    """Like `load_policy`, for a caller that needs only the settings."""
    policy, remarks = load_policy(text, source, inventory, present)
    return policy.configuration, remarks


def load_policy(
    text: str, source: str, inventory: Inventory, present: Policy | None = None
) -> tuple[Policy, list[str]]:
    """Reads a whole file, and returns a remark for each line that is odd or has no effect.

    Maui refuses no file, so this raises PbsError only for one that is not a maui.cfg at all.
    `present` is the policy that the file replaces.
    """
    parsed = maui_parser.read(text, source, lenient=True)
    _check_is_maui_cfg(parsed, source)
    unchanged = set[str]()
    if parsed.base is None:
        parsed.drop_what_maui_ignores()
        configuration = SchedulerConfig(PolicyDefaults.MAUI, parsed.settings)
    else:
        configuration, unchanged = _from_showconfig(parsed.base, parsed.settings, present)
    policy = Policy(configuration)

    messages = parsed.errors + parsed.ignored + parsed.remarks
    for key in configuration.settings:
        if remark := remark_on(policy, key, inventory):
            messages += ((location, remark) for location in parsed.locations[key])
    if present:
        new_remarks = {remark_on(policy, key, inventory) for key in unchanged}
        new_remarks -= {remark_on(present, key, inventory) for key in unchanged}
        messages = _without_repeats(messages, parsed, unchanged, new_remarks)

    remarks = [f"{location}: {remark}" for location, remark in sorted(messages)]
    for name in maui_syntax.missing_includes(text):
        remarks.append(f"{source}: #INCLUDE {name} has no effect: that file cannot be read")
    if parsed.is_written_for_maui and policy.partitions:
        remarks.append(f"{source}: one job may span the partitions that it has access to")
    if len(remarks) > _MAX_REMARKS:
        remarks[_MAX_REMARKS:] = [f"{source}: and {len(remarks) - _MAX_REMARKS} more remarks"]
    return policy, [one_line(remark) for remark in remarks]


def _check_is_maui_cfg(parsed: ParsedConfig, source: str) -> None:
    if not parsed.recognised:
        raise PbsError(1, f"{source} has no settings of Maui's, so nothing was changed")
    # A script's `rm` or `LOGFILE=` is not enough to replace the policy with an empty one.
    if not parsed.settings and 2 * parsed.recognised < parsed.statement_count:
        cause = "most of its lines are not Maui's, and none sets anything"
        raise PbsError(1, f"{source} is not a maui.cfg, so nothing was changed", cause)


def _from_showconfig(
    base: PolicyDefaults, settings: dict[str, PolicySetting], present: Policy | None
) -> tuple[SchedulerConfig, set[str]]:
    """Returns the settings without the defaults that showconfig lists, and the unchanged keys."""
    old_settings = present.configuration.settings if present else {}
    kept = {}
    unchanged = set[str]()
    for key, setting in settings.items():
        if key in old_settings and old_settings[key].value == setting.value:
            kept[key] = old_settings[key]
            unchanged.add(key)
        elif key not in GLOBALS or setting.value != GLOBALS[key].default(base):
            kept[key] = setting
    return SchedulerConfig(base, kept), unchanged


def _without_repeats(
    messages: list[Message], parsed: ParsedConfig, unchanged: set[str], new_remarks: set[str]
) -> list[Message]:
    """Drops what was already said about the unchanged settings when they were made."""
    old_lines = {location for key in unchanged for location in parsed.locations[key]}
    errors = set(parsed.errors)
    return [
        (location, remark)
        for location, remark in messages
        if location not in old_lines or remark in new_remarks or (location, remark) in errors
    ]


def remark_on(policy: Policy, text: str, inventory: Inventory) -> str:
    """Returns a warning about the setting that has the key `text`, or ""."""
    key = split_key(text)
    if cause := _why_no_effect(policy, key):
        return f"{text} has no effect: {cause}"
    remark = unknown_names.remark_on(policy, key, inventory) or _remark_on_limit(policy, key)
    if not remark and key.name == "SRCFG":
        remark = _standing_reservation(policy, key).remark_on(key.attribute)
    return f"{text} {remark}" if remark else ""


def why_unweighted(policy: Policy, part: str) -> str:
    """Says why a component or factor does not count toward the priority, or returns ""."""
    if part.startswith("FS") and not policy.fairshare:
        return "FSPOLICY is not set"
    for name in (part, _COMPONENT_OF.get(part, part)):
        if not policy.weights[name].weight:
            return f"{name}WEIGHT is 0"
    return ""


def _standing_reservation(policy: Policy, key: SettingKey) -> StandingReservation:
    return StandingReservation(key.label, policy.section(key.name, key.label))


def _remark_on_limit(policy: Policy, key: SettingKey) -> str:
    limit = policy.section(key.name, key.label).get(key.entry)
    if not isinstance(limit, LimitValue):
        return ""
    # The one good reason to write 0 is to lift a limit that DEFAULT sets.
    lifts_default = key.label != DEFAULT and key.entry in policy.section(key.name, DEFAULT)
    if not any(limit) and not lifts_default and not key.attribute.startswith("O"):
        return "is 0, which is no limit"
    if "MAXI" in key.attribute and limit.soft != limit.hard:
        return f"acts as {limit.soft:.15g}: a limit on idle work has one value"
    return ""


def _why_no_effect(policy: Policy, key: SettingKey) -> str:
    if cause := _why_nothing_is_preempted(policy, key):
        return cause
    if key.attribute in ("PLIST", "PDEF", "PARTITION") and not policy.partitions:
        return "no NODECFG has a PARTITION"
    if key.name in KINDS:
        return _why_credential_attribute_has_no_effect(policy, key)
    if key.name == "SRCFG":
        return _standing_reservation(policy, key).why_no_effect(key.attribute)
    if key.name == "NODECFG":
        policies = _ALLOCATION_POLICIES_USING.get(key.attribute)
        if policies and policy.node_allocation not in policies:
            return f"NODEALLOCATIONPOLICY is {policy.node_allocation}"
        return ""
    return _why_global_has_no_effect(policy, key)


def _why_nothing_is_preempted(policy: Policy, key: SettingKey) -> str:
    """For a setting about preemption alone, says which of the two flags nobody has."""
    is_about_preemption = "PREEMPT" in key.name + key.attribute
    if not is_about_preemption and "FLAGS" in key.attribute:
        flags = policy.section(key.name, key.label).get(key.attribute, ())
        is_about_preemption = bool(flags) and set(flags) <= set(PREEMPTION_FLAGS)
    if is_about_preemption:
        for flag in PREEMPTION_FLAGS:
            if flag not in policy.flags:
                return f"no QOS, queue or other credential is a {flag}"
    return ""


def _why_credential_attribute_has_no_effect(policy: Policy, key: SettingKey) -> str:
    kind = KINDS[key.name]
    attributes = policy.section(key.name, key.label)
    value = attributes.get(key.attribute)
    if key.attribute == "PRIORITY" and value:
        sets_level = kind in (CredentialKind.QOS, CredentialKind.CLASS) or "JOBFLAGS" in attributes
        if policy.preempts and sets_level:
            return ""  # Even without a weight, it decides who may preempt whom.
        return why_unweighted(policy, kind.upper())
    if key.attribute == "NODEACCESSPOLICY" and value == "SHARED" and policy.node_access != "SHARED":
        return f"a queue cannot loosen NODEACCESSPOLICY {policy.node_access}"
    if key.attribute == "FSTARGET" and value:
        if policy.fairshare and value.is_cap:
            return ""
        return why_unweighted(policy, f"FS{kind.upper()}")
    if key.attribute in _FACTOR_OF_TARGET:
        return why_unweighted(policy, _FACTOR_OF_TARGET[key.attribute])
    return ""


def _why_global_has_no_effect(policy: Policy, key: SettingKey) -> str:
    name = key.name
    if name == "FSDECAY" and policy.window_count == 1:
        return "with FSDEPTH 1 there is no earlier window"
    if name == "FSPOLICY" and policy.fairshare and not _has_fairshare_targets(policy):
        return "nobody has an FSTARGET"
    if name == "BACKFILLDEPTH" and policy.backfill == "NONE":
        return "BACKFILLPOLICY is NONE"
    if name == "RESERVATIONDEPTH":
        if policy.reservation_policy == "NEVER":
            return "RESERVATIONPOLICY is NEVER"
        if key.label and not policy.section("RESERVATIONQOSLIST", key.label):
            return f"there is no RESERVATIONQOSLIST[{key.label}]"

    part = name.removesuffix("WEIGHT").removesuffix("CAP")
    if part not in policy.weights:
        return ""
    if name.endswith("WEIGHT") and not policy.weights[part].weight:
        return ""  # A weight of 0 does what it says.
    factors = COMPONENTS.get(part)
    if factors and not any(policy.weights[factor].weight for factor in factors):
        names = ", ".join(f"{factor}WEIGHT" for factor in factors)
        return f"{names} are all 0"
    return why_unweighted(policy, part)


def _has_fairshare_targets(policy: Policy) -> bool:
    return any(
        "FSTARGET" in attributes
        for section in KINDS
        for attributes in policy.sections.get(section, {}).values()
    )
