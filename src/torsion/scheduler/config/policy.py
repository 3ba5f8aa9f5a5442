"""The policy: the scheduler's stored settings, with their values parsed and defaults filled in."""

from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from torsion.model.scheduler_records import (
    Credential,
    CredentialKind,
    PolicyDefaults,
    PolicySetting,
    SchedulerConfig,
)
from torsion.scheduler.config.keys import DEFAULT, GLOBAL_NODE, parse_value, split_key
from torsion.scheduler.config.parameters import (
    BASE_SETTING,
    BASES,
    COMPONENTS,
    GLOBALS,
    JOB_MAXIMA,
    LIMITS,
    NEAREST_SUPPORTED,
)
from torsion.scheduler.config.value_types import without_mark

# The values of one section, such as `USERCFG[ada]`, by attribute. A limit on a member of the
# credential is under `ATTRIBUTE:MEMBER`.
Attributes = dict[str, Any]


def _preset(name: str, values: dict[str, str]) -> SchedulerConfig:
    settings = {key: PolicySetting(value, f"policy {name}") for key, value in values.items()}
    return SchedulerConfig(PolicyDefaults.MAUI, settings)


_EASY = {"NODEALLOCATIONPOLICY": "FIRSTAVAILABLE", "JOBNODEMATCHPOLICY": "EXACTNODE"}
PRESETS = {
    "default": SchedulerConfig(),
    "easy": _preset("easy", _EASY),
    "fcfs": _preset("fcfs", _EASY | {"BACKFILLPOLICY": "NONE"}),
}


class Weight(NamedTuple):
    """The weight and the cap of a component or factor of the priority."""

    weight: float
    cap: float  # Infinite if there is none.


class Policy:
    """The value of every setting. It never changes: a change of settings makes a new one."""

    def __init__(self, configuration: SchedulerConfig) -> None:
        self.configuration = configuration
        # The settings that have an index or attributes: by name, then by index. An indexed setting
        # without attributes, such as `RESERVATIONDEPTH[group]`, has its value under "".
        self.sections: dict[str, dict[str, Attributes]] = {}
        values = {
            name: parameter.parse(parameter.default(configuration.base))
            for name, parameter in GLOBALS.items()
        }
        for text, setting in configuration.settings.items():
            key = split_key(text)
            value = parse_value(key, setting.value)
            if key.attribute or key.label:
                self.sections.setdefault(key.name, {}).setdefault(key.label, {})[key.entry] = value
            else:
                values[key.name] = NEAREST_SUPPORTED.get(value, value)

        # Backfill.
        self.backfill: str = values["BACKFILLPOLICY"]
        self.backfill_depth: int = values["BACKFILLDEPTH"]
        self.reservation_policy: str = values["RESERVATIONPOLICY"]
        self.starvation_s: int = values["STARVATIONTIME"]
        self._reservation_depth: int = values["RESERVATIONDEPTH"]

        # Nodes.
        self.node_allocation: str = values["NODEALLOCATIONPOLICY"]
        self.node_access: str = values["NODEACCESSPOLICY"]
        self.max_load: float = values["NODEMAXLOAD"]
        self.exact_nodes: bool = values["JOBNODEMATCHPOLICY"] == "EXACTNODE"
        self.generic_resources = dict[str, int](
            self.section("NODECFG", GLOBAL_NODE).get("GRES", ())
        )
        self._node_partitions = {
            node: attributes["PARTITION"]
            for node, attributes in self.sections.get("NODECFG", {}).items()
            if attributes.get("PARTITION")
        }
        self.partitions = sorted(set(self._node_partitions.values()))
        for attributes in self.sections.get("SRCFG", {}).values():
            _use_weekly_times(attributes)
            if not self.partitions:
                attributes.pop("PARTITION", None)

        # Priority.
        self.weights = {
            part: Weight(values[f"{part}WEIGHT"], max(0, values[f"{part}CAP"]) or inf)
            for component, factors in COMPONENTS.items()
            for part in (component, *factors)
        }
        self.rejects_negative: bool = values["REJECTNEGPRIOJOBS"]
        self.allows_negative: bool = values["ENABLENEGJOBPRIORITY"] or self.rejects_negative
        self.blocked_jobs_age: bool = values["JOBPRIOACCRUALPOLICY"] == "ALWAYS"
        self.min_xfactor_walltime_s: int = values["XFMINWCLIMIT"]

        # Fairshare. The policy is empty if fairshare is off.
        self.fairshare: str = "" if values["FSPOLICY"] == "NONE" else values["FSPOLICY"]
        self.window_s: int = values["FSINTERVAL"]
        self.window_count: int = values["FSDEPTH"]
        self.decay: float = values["FSDECAY"]

        # Limits. Those in use are the attributes, such as MAXJOB, that are set for anyone.
        self.job_maxima: dict[str, float] = {name: values[name] for name in JOB_MAXIMA}
        self.default_walltime_s: int = values["SYSTEMDEFAULTJOBWALLTIME"]
        attributes_set = {split_key(key).attribute for key in configuration.settings}
        self.limits_in_use = {name.removeprefix("O") for name in attributes_set} & LIMITS.keys()

        # Preemption and QOS.
        self.flags, self.offered_qoses = _flags_and_qoses(self.sections)
        self.preempts = "PREEMPTOR" in self.flags
        self.preempt_policy: str = values["PREEMPTPOLICY"]
        self.preempt_min_time_s: int = values["PREEMPTMINTIME"]

    def section(self, name: str, index: str = "") -> Attributes:
        return self.sections.get(name, {}).get(index, {})

    def of(self, credential: Credential) -> Attributes:
        """Returns what is set for the credential, together with what it inherits from DEFAULT."""
        section = f"{credential.kind.upper()}CFG"
        own = self.section(section, credential.name)
        default = self.section(section, DEFAULT)
        if credential.kind is not CredentialKind.QOS:
            return default | own
        # The QOS that is called DEFAULT is just one QOS. In Maui, the others inherit a part of it.
        if self.configuration.base is not PolicyDefaults.MAUI:
            return own
        inherited = (name for name in default if name in LIMITS or name == "FSTARGET")
        return {name: default[name] for name in inherited} | own

    def flags_of(self, credential: Credential) -> tuple[str, ...]:
        attributes = self.of(credential)
        return (*attributes.get("QFLAGS", ()), *attributes.get("JOBFLAGS", ()))

    def queue_priority(self, queue: str, from_qmgr: int | None) -> float:
        """Returns the queue's own PRIORITY, or else its Priority in qmgr, or else DEFAULT's."""
        own = self.section("CLASSCFG", queue)
        if "PRIORITY" in own:
            return float(own["PRIORITY"])
        return float(from_qmgr or self.section("CLASSCFG", DEFAULT).get("PRIORITY", 0))

    def partition_of(self, node: str) -> str:
        for label in (node, node.partition(".")[0], DEFAULT):
            if label in self._node_partitions:
                return str(self._node_partitions[label])
        return DEFAULT

    def reservation_depth_of(self, qos: str) -> tuple[str, int]:
        """Returns the group that the QOS is in, and how many backfill reservations that may have.

        Group 0 has every QOS that no RESERVATIONQOSLIST names, unless it has a list of its own.
        """
        lists = self.sections.get("RESERVATIONQOSLIST", {})
        for group, attributes in lists.items():
            if qos in attributes[""] or "ALL" in attributes[""]:
                default_depth = self._reservation_depth if group == "0" else 1
                return group, self.section("RESERVATIONDEPTH", group).get("", default_depth)
        return "0", 0 if "0" in lists else self._reservation_depth

    def effective(self) -> Iterator[tuple[str, PolicySetting]]:
        """Yields every setting, including the defaults, with its value and its origin."""
        base = self.configuration.base
        settings = self.configuration.settings
        origin = "Maui's default" if base is PolicyDefaults.MAUI else "default"
        (base_name,) = (name for name, each in BASES.items() if each is base)
        yield BASE_SETTING, PolicySetting(base_name, "whose defaults stand where nothing is set")
        for name, parameter in GLOBALS.items():
            yield name, settings.get(name) or PolicySetting(parameter.default(base), origin)
        yield from sorted((key, setting) for key, setting in settings.items() if key not in GLOBALS)


def _flags_and_qoses(sections: dict[str, dict[str, Attributes]]) -> tuple[set[str], set[str]]:
    """Returns all the flags that any credential has, and all the QOSes that any may use."""
    flags = set[str]()
    qoses = set[str]()
    for by_index in sections.values():
        for attributes in by_index.values():
            if attributes.keys().isdisjoint(("QFLAGS", "JOBFLAGS", "QDEF", "QLIST")):
                continue
            flags.update(attributes.get("QFLAGS", ()), attributes.get("JOBFLAGS", ()))
            entries = (attributes.get("QDEF", ""), *attributes.get("QLIST", ()))
            qoses.update(map(without_mark, entries))
    return flags, qoses


def _use_weekly_times(attributes: Attributes) -> None:
    """Renames WSTARTTIME and WENDTIME, which are Maui's names for a weekly reservation's times."""
    if attributes.get("PERIOD") == "WEEK":
        for name in ("STARTTIME", "ENDTIME"):
            if weekly := attributes.pop(f"W{name}", 0):
                attributes[name] = weekly
