"""A configuration, with its values read and its defaults filled in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torsion.model.scheduler_records import (
    Credential,
    CredentialKind,
    PolicyDefaults,
    PolicySetting,
    SchedulerConfig,
)
from torsion.scheduler.config.keys import DEFAULT, GLOBAL_NODE, split_key, value_of
from torsion.scheduler.config.parameters import (
    BASE_SETTING,
    BASES,
    COMPONENTS,
    GLOBALS,
    JOB_MAXIMA,
    LIMITS,
    NEAREST,
)
from torsion.scheduler.config.value_types import unmarked

# By attribute; a limit within a credential is by `ATTRIBUTE:MEMBER`.
Attributes = dict[str, Any]
_EASY = {"NODEALLOCATIONPOLICY": "FIRSTAVAILABLE", "JOBNODEMATCHPOLICY": "EXACTNODE"}
PRESETS = {
    "default": SchedulerConfig(),
    **{
        name: SchedulerConfig(
            PolicyDefaults.MAUI,
            {key: PolicySetting(it, f"policy {name}") for key, it in settings.items()},
        )
        for name, settings in (("easy", _EASY), ("fcfs", _EASY | {"BACKFILLPOLICY": "NONE"}))
    },
}


class Weight(NamedTuple):
    weight: float
    cap: float  # Infinite if there is none.


class Policy:
    def __init__(self, configuration: SchedulerConfig) -> None:
        self.configuration = configuration
        plain = {name: it.parse(it.default(configuration.base)) for name, it in GLOBALS.items()}
        self.sections: dict[str, dict[str, Attributes]] = {}
        for text, setting in configuration.settings.items():
            key = split_key(text)
            value = value_of(key, setting.value)
            if key.attribute or key.label:
                self.sections.setdefault(key.name, {}).setdefault(key.label, {})[key.entry] = value
            else:
                plain[key.name] = NEAREST.get(value, value)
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
        self.job_maxima: dict[str, float] = {name: plain[name] for name in JOB_MAXIMA}
        self.default_walltime_s: int = plain["SYSTEMDEFAULTJOBWALLTIME"]
        self.backfill: str = plain["BACKFILLPOLICY"]
        self.backfill_depth: int = plain["BACKFILLDEPTH"]
        self.reservation_policy: str = plain["RESERVATIONPOLICY"]
        self.starvation_s: int = plain["STARVATIONTIME"]
        self.allocation: str = plain["NODEALLOCATIONPOLICY"]
        self.node_access: str = plain["NODEACCESSPOLICY"]
        self.most_load: float = plain["NODEMAXLOAD"]
        self.exact_nodes: bool = plain["JOBNODEMATCHPOLICY"] == "EXACTNODE"
        self.fairshare: str = "" if plain["FSPOLICY"] == "NONE" else plain["FSPOLICY"]
        self.window_s: int = plain["FSINTERVAL"]
        self.windows: int = plain["FSDEPTH"]
        self.decay: float = plain["FSDECAY"]
        self.rejects_negative: bool = plain["REJECTNEGPRIOJOBS"]
        self.allows_negative: bool = plain["ENABLENEGJOBPRIORITY"] or self.rejects_negative
        self.blocked_jobs_age: bool = plain["JOBPRIOACCRUALPOLICY"] == "ALWAYS"
        self.least_xfactor_walltime_s: int = plain["XFMINWCLIMIT"]
        self.weights = {
            part: Weight(plain[f"{part}WEIGHT"], max(0, plain[f"{part}CAP"]) or float("inf"))
            for component, factors in COMPONENTS.items()
            for part in (component, *factors)
        }
        self.counted = dict[str, int](self.section("NODECFG", GLOBAL_NODE).get("GRES", ()))
        # Attributes such as MAXJOB, for whomever they are set and however.
        attributes_set = {split_key(key).attribute for key in configuration.settings}
        self.limits_set = {name.removeprefix("O") for name in attributes_set} & LIMITS.keys()
        self.preemption: str = plain["PREEMPTPOLICY"]
        self.safe_for_s: int = plain["PREEMPTMINTIME"]
        # All the flags, and all the QOSes, that any credential has.
        self.flags, self.offered_qoses = set[str](), set[str]()
        for section in self.sections.values():
            for each in section.values():
                if each.keys().isdisjoint(("QFLAGS", "JOBFLAGS", "QDEF", "QLIST")):
                    continue
                self.flags.update(each.get("QFLAGS", ()), each.get("JOBFLAGS", ()))
                entries = (each.get("QDEF", ""), *each.get("QLIST", ()))
                self.offered_qoses.update(map(unmarked, entries))
        self.preempts = "PREEMPTOR" in self.flags
        self._depth: int = plain["RESERVATIONDEPTH"]

    def section(self, name: str, index: str = "") -> Attributes:
        return self.sections.get(name, {}).get(index, {})

    def of(self, holder: Credential) -> Attributes:
        """What is set for it, over what is set for DEFAULT."""
        name = f"{holder.kind.upper()}CFG"
        own, default = self.section(name, holder.name), self.section(name, DEFAULT)
        if holder.kind is not CredentialKind.QOS:
            return default | own
        if self.configuration.base is not PolicyDefaults.MAUI:
            return own
        # The QOS that is called DEFAULT is one among others, but in Maui they inherit these.
        inherited = (name for name in default if name in LIMITS or name == "FSTARGET")
        return {name: default[name] for name in inherited} | own

    def flags_of(self, holder: Credential) -> tuple[str, ...]:
        attributes = self.of(holder)
        return (*attributes.get("QFLAGS", ()), *attributes.get("JOBFLAGS", ()))

    def queue_priority(self, queue: str, from_qmgr: int | None) -> float:
        """Its own PRIORITY, or else its Priority in qmgr, or else that of CLASSCFG[DEFAULT]."""
        own, default = (self.section("CLASSCFG", name) for name in (queue, DEFAULT))
        if "PRIORITY" in own:
            return float(own["PRIORITY"])
        return float(from_qmgr or default.get("PRIORITY", 0))

    def partition_of(self, node: str) -> str:
        labels = (node, node.partition(".")[0], DEFAULT)
        return str(next(filter(None, map(self._node_partitions.get, labels)), DEFAULT))

    def depth_of(self, qos: str) -> tuple[str, int]:
        """The group whose reservations a job's counts among, and how many that may have."""
        lists = self.sections.get("RESERVATIONQOSLIST", {})
        for group, attributes in lists.items():
            if qos in attributes[""] or "ALL" in attributes[""]:
                own = self._depth if group == "0" else 1
                return group, self.section("RESERVATIONDEPTH", group).get("", own)
        return "0", 0 if "0" in lists else self._depth

    def effective(self) -> Iterator[tuple[str, PolicySetting]]:
        """Every value, and where it comes from."""
        base, settings = self.configuration.base, self.configuration.settings
        origin = "Maui's default" if base is PolicyDefaults.MAUI else "default"
        (word,) = (word for word, each in BASES.items() if each is base)
        yield BASE_SETTING, PolicySetting(word, "whose defaults stand where nothing is set")
        for name, parameter in GLOBALS.items():
            yield name, settings.get(name) or PolicySetting(parameter.default(base), origin)
        yield from sorted((key, it) for key, it in settings.items() if key not in GLOBALS)


def _use_weekly_times(attributes: Attributes) -> None:
    """WSTARTTIME and WENDTIME are Maui's names for the times of a weekly reservation."""
    if attributes.get("PERIOD") == "WEEK":
        for name in ("STARTTIME", "ENDTIME"):
            if weekly := attributes.pop(f"W{name}", 0):
                attributes[name] = weekly
