"""Settings that are each sound, but do nothing or make no sense together."""

from collections.abc import Iterator

from torsion.model.policy import Base, Configuration, Kind
from torsion.pbs.errors import PbsError
from torsion.pbs.text import one_line
from torsion.scheduler.config import absences, language
from torsion.scheduler.config.absences import Inventory
from torsion.scheduler.config.language import DEFAULT, Key, split_key
from torsion.scheduler.config.parameters import COMPONENTS, JOB_FLAGS, KINDS
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.values import Bound
from torsion.scheduler.standing import Standing

_COMPONENT_OF = {factor: name for name, factors in COMPONENTS.items() for factor in factors}
_ALLOCATION_OF = {
    **dict.fromkeys(("PRIORITY", "PRIORITYF"), ("PRIORITY",)),
    "SPEED": ("PRIORITY", "FASTEST"),
}
_FACTOR_OF = {"QTTARGET": "TARGETQUEUETIME", "XFTARGET": "TARGETXFACTOR"}
_MOST_ERRORS = 20


def load(text: str, source: str, inventory: Inventory) -> tuple[Configuration, list[str]]:
    """A whole file, and a remark for each line that has no effect. A wrong one raises PbsError."""
    reading = language.read(text, source)
    configuration = Configuration(Base.MAUI, reading.settings)
    policy = Policy(configuration)
    errors = reading.errors or [(reading.lines[key][0], it) for key, it in contradictions(policy)]
    if reading.ignored and not reading.recognised:
        errors = [(reading.ignored[0][0], "neither this nor any other line is a setting of Maui's")]
    if not errors and not reading.recognised:
        raise PbsError(1, f"{source} has no settings, so nothing was changed")
    if errors:
        causes = [f"line {number}: {one_line(cause)}" for number, cause in errors[:_MOST_ERRORS]]
        more = "; and more" * (len(errors) > _MOST_ERRORS)
        raise PbsError(1, f"{source} is wrong, so nothing was changed", "; ".join(causes) + more)
    remarks = reading.ignored + reading.remarks
    for key in reading.settings:
        if remark := remark_on(policy, key, inventory):
            remarks += ((number, remark) for number in reading.lines[key])
    return configuration, [f"{source}, line {line}: {one_line(it)}" for line, it in sorted(remarks)]


def contradictions(policy: Policy) -> Iterator[tuple[str, str]]:
    """Each with a key that has a part in it."""
    for name, attributes in policy.sections.get("SRCFG", {}).items():
        try:
            Standing(name, attributes)
        except ValueError as error:
            yield f"SRCFG[{name}] {next(iter(attributes))}", f"SRCFG[{name}]: {error}"


def remark_on(policy: Policy, text: str, inventory: Inventory) -> str:
    key = split_key(text)
    if cause := _why_idle(policy, key):
        return f"{text} has no effect: {cause}"
    remark = absences.remark_on(policy, key, inventory) or _about_limit(policy, key)
    return remark and f"{text} {remark}"


def _about_limit(policy: Policy, key: Key) -> str:
    attribute = f"{key.attribute}:{key.user}" if key.user else key.attribute
    if not isinstance(bound := policy.section(key.name, key.label).get(attribute), Bound):
        return ""
    # To lift what DEFAULT sets is the one good reason to write 0.
    lifts = key.label != DEFAULT and attribute in policy.section(key.name, DEFAULT)
    if not any(bound) and not lifts and not attribute.startswith("O"):
        return "is 0, which is no limit"
    if "MAXI" in key.attribute and bound.soft != bound.hard:
        return f"acts as {bound.soft:.15g}: a limit on idle work has one value"
    return ""


def _why_idle(policy: Policy, key: Key) -> str:
    name, attribute = key.name, key.attribute
    if cause := _why_none_preempted(policy, key):
        return cause
    if name in KINDS:
        return _why_attribute_idle(policy, KINDS[name], key)
    if name == "NODECFG" and policy.allocation not in _ALLOCATION_OF.get(
        attribute, [policy.allocation]
    ):
        return f"NODEALLOCATIONPOLICY is {policy.allocation}"
    if name == "SRCFG":
        return Standing(key.label, policy.section(name, key.label)).why_unused(attribute)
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


def _why_none_preempted(policy: Policy, key: Key) -> str:
    flags = (
        policy.section(key.name, key.label).get(key.attribute) if "FLAGS" in key.attribute else ()
    )
    about_it = "PREEMPT" in key.name + key.attribute or (flags and set(flags) <= set(JOB_FLAGS))
    lacking = [flag for flag in JOB_FLAGS if about_it and not policy.flagged(flag)]
    return f"no QOS or queue is a {lacking[0]}" if lacking else ""


def _why_attribute_idle(policy: Policy, kind: Kind, key: Key) -> str:
    value = policy.section(key.name, key.label).get(key.attribute)
    if key.attribute == "PRIORITY" and policy.preempts and kind in (Kind.QOS, Kind.CLASS):
        return ""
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
