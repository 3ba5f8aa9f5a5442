"""A job's priority: a weighted sum of components, each a weighted sum of factors."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.scheduler.config.parameters import COMPONENTS
from torsion.scheduler.config.policy import Weight
from torsion.scheduler.config.value_types import FairshareTarget
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.fairshare import Fairshare
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.policy_context import PolicyContext

# Above every priority that is worked out.
SYSTEM_PRIORITY = 10**9
_FIXED, _SMALLEST_GAP = ("CRED", "RES"), 0.0001
# Maui's walltime for a job that has none.
_LONGEST_WALLTIME_S = 100 * 24 * 3600 - 1
_Value = Callable[[EffectivePolicy, float], float]


class Factor(NamedTuple):
    name: str
    weight: float
    cap: float
    value: _Value  # Of a job that has waited so many seconds.


class Component(NamedTuple):
    name: str
    weight: float
    cap: float
    factors: list[Factor]

    def of(self, terms: EffectivePolicy, wait_s: float) -> float:
        total = 0.0
        for _, weight, cap, value in self.factors:
            amount = value(terms, wait_s)
            total += weight * (amount if amount < cap else cap)
        return self.weight * (total if total < self.cap else self.cap)


class Weighting:
    """The factors that count for one set of credentials. All their shapes share it."""

    def __init__(
        self,
        holders: tuple[Credential, ...],
        site: PolicyContext,
        fairshare: Fairshare,
        urgency: DefaultPriority,
    ) -> None:
        policy = site.policy
        self.fairshare = fairshare
        qos = policy.of(holders[-1])
        weights = dict(policy.weights)
        for factor, attribute in (("QUEUETIME", "QTWEIGHT"), ("XFACTOR", "XFWEIGHT")):
            weights[factor] = Weight(
                weights[factor].weight + qos.get(attribute, 0), weights[factor].cap
            )
        targets = {it: policy.of(it).get("FSTARGET") for it in holders if policy.fairshare}
        self.caps = {it: aim for it, aim in targets.items() if aim and aim.mode in ("%", "^")}
        values: dict[str, _Value] = {"URGENCY": urgency.value, **_OF_THE_REQUEST}
        values |= _of_credentials(holders, site) | _moving(holders, site)
        for holder, target in targets.items():
            if target and holder not in self.caps:
                values[f"FS{holder.kind.upper()}"] = _distance(fairshare, holder, target)
        self.components = [
            Component(name, *weights[name], factors)
            for name, names in COMPONENTS.items()
            if weights[name].weight
            and (
                factors := [
                    Factor(it, *weights[it], values[it])
                    for it in names
                    if it in values and weights[it].weight
                ]
            )
        ]
        self.shares = next((it for it in self.components if it.name == "FS"), None)
        self.least = -SYSTEM_PRIORITY if policy.allows_negative else 1
        # Of the components that move with time, those without a cap are one sum of factors.
        self.capped: list[Component] = []
        self.plain: list[tuple[float, _Value]] = []
        for component in self.components:
            if component.name in (*_FIXED, "FS"):
                continue
            if min(component.cap, *(factor.cap for factor in component.factors)) < inf:
                self.capped.append(component)
            else:
                self.plain += ((component.weight * it.weight, it.value) for it in component.factors)


class Formula:
    """For one shape, with all that is fixed added up."""

    __slots__ = ("_edition", "_fixed", "_standing", "_system", "_weighting", "caps", "job_policy")

    def __init__(self, terms: EffectivePolicy, weighting: Weighting) -> None:
        self.job_policy, self._weighting, self.caps = terms, weighting, weighting.caps
        self._fixed = sum(it.of(terms, 0) for it in weighting.components if it.name in _FIXED)
        self._standing, self._edition = self._fixed, -1
        self._system = terms.shape.system_priority and SYSTEM_PRIORITY + terms.shape.system_priority

    @property
    def components(self) -> list[Component]:
        """Without the fixed factors that are 0."""
        shown = []
        for component in self._weighting.components:
            factors = component.factors
            if component.name in _FIXED:
                factors = [factor for factor in factors if factor.value(self.job_policy, 0)]
            if factors:
                shown.append(component._replace(factors=factors))
        return shown

    def priority(self, wait_s: float) -> float:
        """By the seconds waited. It is called for every line in every pass."""
        if self._system:
            return self._system
        terms, weighting = self.job_policy, self._weighting
        total = self.standing() if weighting.shares else self._fixed
        for weight, value in weighting.plain:
            total += weight * value(terms, wait_s)
        for component in weighting.capped:
            total += component.of(terms, wait_s)
        if total < weighting.least:
            return weighting.least
        return total if total < SYSTEM_PRIORITY else SYSTEM_PRIORITY

    def standing(self) -> float:
        """The part that waiting does not change."""
        weighting = self._weighting
        if weighting.shares and self._edition != weighting.fairshare.edition:
            self._edition = weighting.fairshare.edition
            self._standing = self._fixed + weighting.shares.of(self.job_policy, 0)
        return self._system or self._standing

    def why_capped(self) -> str:
        for holder, target in self.caps.items():
            if self._weighting.fairshare.passes_cap(holder, target):
                cap = f"FSTARGET={target.amount:.15g}{target.mode}"
                return f"{holder.kind} {holder.name} has used more than its fairshare cap ({cap})"
        return ""


def expansion_factor(terms: EffectivePolicy, wait_s: float, least_walltime_s: int) -> float:
    walltime_s = _walltime_s(terms)
    return (wait_s + walltime_s) / max(walltime_s, least_walltime_s)


def _walltime_s(terms: EffectivePolicy) -> int:
    return min(terms.duration_s, _LONGEST_WALLTIME_S)


_OF_THE_REQUEST: dict[str, _Value] = {
    "NODE": lambda terms, _: sum(it.count for it in terms.shape.request.chunks if it.scattered),
    "PROC": lambda terms, _: terms.slots,
    "MEM": lambda terms, _: terms.memory_bytes / 2**20,
    "SWAP": lambda terms, _: terms.shape.request.ceilings.virtual_bytes / 2**20,
    "PS": lambda terms, _: terms.slots * _walltime_s(terms),
    "PE": lambda terms, _: terms.equivalents,
    "WALLTIME": lambda terms, _: _walltime_s(terms),
}


def _of_credentials(holders: tuple[Credential, ...], site: PolicyContext) -> dict[str, _Value]:
    values = {}
    for holder in holders:
        if holder.kind is CredentialKind.CLASS:
            queue = site.queue(holder.name)
            amount = site.policy.queue_priority(holder.name, queue.priority if queue else 0)
        else:
            amount = site.policy.of(holder).get("PRIORITY", 0)
        if amount:
            values[holder.kind.upper()] = _constant(amount)
    return values


def _moving(holders: tuple[Credential, ...], site: PolicyContext) -> dict[str, _Value]:
    least_s, qos = site.policy.least_xfactor_walltime_s, site.policy.of(holders[-1])

    def xfactor(terms: EffectivePolicy, wait_s: float) -> float:
        return expansion_factor(terms, wait_s, least_s)

    values: dict[str, _Value] = {
        "QUEUETIME": lambda _, wait_s: wait_s / 60,
        "XFACTOR": xfactor,
        "BYPASS": lambda terms, _: terms.memo.bypassed,
    }
    if longest_s := qos.get("QTTARGET"):
        values["TARGETQUEUETIME"] = lambda _, wait_s: _closeness((longest_s - wait_s) / 60)
    if largest := qos.get("XFTARGET"):
        values["TARGETXFACTOR"] = lambda terms, wait_s: _closeness(largest - xfactor(terms, wait_s))
    return values


def _closeness(gap: float) -> float:
    return max(gap, _SMALLEST_GAP) ** -2


def _constant(amount: float) -> _Value:
    return lambda terms, wait_s: amount


def _distance(fairshare: Fairshare, holder: Credential, target: FairshareTarget) -> _Value:
    return lambda terms, wait_s: fairshare.distance(holder, target)
