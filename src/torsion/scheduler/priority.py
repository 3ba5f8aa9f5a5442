"""A job's priority: a weighted sum of components, each a weighted sum of factors."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from torsion.model.policy import Holder, Kind
from torsion.scheduler.config.parameters import COMPONENTS
from torsion.scheduler.config.policy import Weight
from torsion.scheduler.config.values import Target
from torsion.scheduler.fairshare import Fairshare
from torsion.scheduler.terms import Site, Terms
from torsion.scheduler.urgency import Urgency

# Above every priority that is worked out.
SYSTEM_PRIORITY = 10**9
_FIXED, _SMALLEST_GAP = ("CRED", "RES"), 0.0001
# Maui's walltime for a job that has none.
_LONGEST_WALLTIME_S = 100 * 24 * 3600 - 1
_Value = Callable[[Terms, float], float]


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

    def of(self, terms: Terms, wait_s: float) -> float:
        total = 0.0
        for _, weight, cap, value in self.factors:
            amount = value(terms, wait_s)
            total += weight * (amount if amount < cap else cap)
        return self.weight * (total if total < self.cap else self.cap)


class Formula:
    """For one shape, with all that is 0 left out and all that is fixed added up."""

    def __init__(self, terms: Terms, site: Site, fairshare: Fairshare, urgency: Urgency) -> None:
        policy = site.policy
        self._terms, self._fairshare = terms, fairshare
        qos = policy.of(terms.holders[-1])
        weights = dict(policy.weights)
        for factor, attribute in (("QUEUETIME", "QTWEIGHT"), ("XFACTOR", "XFWEIGHT")):
            weights[factor] = Weight(
                weights[factor].weight + qos.get(attribute, 0), weights[factor].cap
            )
        targets = {it: policy.of(it).get("FSTARGET") for it in terms.holders if policy.fairshare}
        self.caps = {it: aim for it, aim in targets.items() if aim and aim.mode in ("%", "^")}
        values: dict[str, _Value] = {"URGENCY": urgency.value, **_moving(terms, site)}
        values |= {name: _constant(amount) for name, amount in _fixed(terms, site) if amount}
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
        self._fixed = sum(it.of(terms, 0) for it in self.components if it.name in _FIXED)
        self._moving = [it for it in self.components if it.name not in (*_FIXED, "FS")]
        self._shares = [it for it in self.components if it.name == "FS"]
        self._standing, self._edition = self._fixed, -1
        self._least = -SYSTEM_PRIORITY if policy.allows_negative else 1
        self._system = terms.shape.system_priority and SYSTEM_PRIORITY + terms.shape.system_priority
        self.priority = self._compiled()

    def _compiled(self) -> Callable[[float], float]:
        """By the seconds waited. It is called for every line in every pass."""
        terms, fixed, least, shares = self._terms, self._fixed, self._least, self._shares
        capped = [
            it for it in self._moving if min(it.cap, *(factor.cap for factor in it.factors)) < inf
        ]
        plain = [
            (it.weight * factor.weight, factor.value)
            for it in self._moving
            if it not in capped
            for factor in it.factors
        ]

        def priority(wait_s: float) -> float:
            total = self.standing() if shares else fixed
            for weight, value in plain:
                total += weight * value(terms, wait_s)
            for component in capped:
                total += component.of(terms, wait_s)
            return least if total < least else total if total < SYSTEM_PRIORITY else SYSTEM_PRIORITY

        return (lambda wait_s: self._system) if self._system else priority

    def standing(self) -> float:
        """The part that waiting does not change."""
        if self._shares and self._edition != self._fairshare.edition:
            self._edition = self._fairshare.edition
            self._standing = self._fixed + self._shares[0].of(self._terms, 0)
        return self._system or self._standing

    def why_capped(self) -> str:
        for holder, target in self.caps.items():
            if self._fairshare.passes_cap(holder, target):
                cap = f"FSTARGET={target.amount:.15g}{target.mode}"
                return f"{holder.kind} {holder.name} has used more than its fairshare cap ({cap})"
        return ""


def expansion_factor(terms: Terms, wait_s: float, least_walltime_s: int) -> float:
    walltime_s = min(terms.duration_s, _LONGEST_WALLTIME_S)
    return (wait_s + walltime_s) / max(walltime_s, least_walltime_s)


def _fixed(terms: Terms, site: Site) -> Iterator[tuple[str, float]]:
    queue = site.queues.get(terms.shape.queue)
    for holder in terms.holders:
        if holder.kind is Kind.CLASS:
            yield "CLASS", site.policy.queue_priority(holder.name, queue.priority if queue else 0)
        else:
            yield holder.kind.upper(), site.policy.of(holder).get("PRIORITY", 0)
    request, walltime_s = terms.shape.request, min(terms.duration_s, _LONGEST_WALLTIME_S)
    yield "NODE", sum(chunk.count for chunk in request.chunks if chunk.scattered)
    yield "PROC", terms.slots
    yield "MEM", terms.memory_bytes / 2**20
    yield "SWAP", request.ceilings.virtual_bytes / 2**20
    yield "PS", terms.slots * walltime_s
    yield "PE", terms.equivalents
    yield "WALLTIME", walltime_s


def _moving(terms: Terms, site: Site) -> dict[str, _Value]:
    least_s, qos = site.policy.least_xfactor_walltime_s, site.policy.of(terms.holders[-1])

    at_first = expansion_factor(terms, 0, least_s)
    per_second = at_first / min(terms.duration_s, _LONGEST_WALLTIME_S)

    def xfactor(terms: Terms, wait_s: float) -> float:
        return at_first + per_second * wait_s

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


def _distance(fairshare: Fairshare, holder: Holder, target: Target) -> _Value:
    return lambda terms, wait_s: fairshare.distance(holder, target)
