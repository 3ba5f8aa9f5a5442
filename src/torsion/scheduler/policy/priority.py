"""A job's priority, as Maui defines it.

The priority is a weighted sum of components, and each component is a weighted sum of factors.
Either sum, and each factor, may have a cap. A pass needs the priority of every pending queue, so
all that does not change with time is added up beforehand.
"""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.scheduler.config.parameters import COMPONENTS
from torsion.scheduler.config.policy import Policy, Weight
from torsion.scheduler.config.value_types import FairshareTarget
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.fairshare import Fairshare
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.policy_context import PolicyContext

# A priority that `setspri` sets is added to this, which is above every computed priority.
SYSTEM_PRIORITY = 10**9
_FIXED_COMPONENTS = ("CRED", "RES")
_MIN_TARGET_GAP = 0.0001
# Maui's walltime for a job that has none.
_MAX_WALLTIME_S = 100 * 24 * 3600 - 1

# Returns a factor's value for a job that has waited so many seconds.
_FactorValue = Callable[[EffectivePolicy, float], float]


class Factor(NamedTuple):
    """One term of a component, such as QUEUETIME."""

    name: str
    weight: float
    cap: float
    value: _FactorValue


class Component(NamedTuple):
    """One term of the priority, such as SERVICE."""

    name: str
    weight: float
    cap: float
    factors: list[Factor]

    def of(self, job_policy: EffectivePolicy, wait_s: float) -> float:
        total = 0.0
        for _, weight, cap, value in self.factors:
            amount = value(job_policy, wait_s)
            total += weight * (amount if amount < cap else cap)
        return self.weight * (total if total < self.cap else self.cap)


class Weighting:
    """The components and factors that count for one set of credentials.

    All request groups that have these credentials share it.
    """

    def __init__(
        self,
        credentials: tuple[Credential, ...],
        context: PolicyContext,
        fairshare: Fairshare,
        default_priority: DefaultPriority,
    ) -> None:
        policy = context.policy
        self.fairshare = fairshare
        self.min_priority = -SYSTEM_PRIORITY if policy.allows_negative else 1

        values: dict[str, _FactorValue] = {"URGENCY": default_priority.urgency, **_RESOURCE_FACTORS}
        values |= _credential_factors(credentials, context)
        values |= _service_factors(credentials[-1], policy)
        # A fairshare target that is a cap blocks jobs, and is not a factor.
        self.fairshare_caps: dict[Credential, FairshareTarget] = {}
        for credential, target in _fairshare_targets(credentials, policy).items():
            if target.is_cap:
                self.fairshare_caps[credential] = target
            else:
                values[f"FS{credential.kind.upper()}"] = _distance(fairshare, credential, target)
        self.components = _components(_weights(credentials[-1], policy), values)

        # The components that change with time. Those without a cap are one flat list of factors.
        self.fairshare_component: Component | None = None
        self.capped_components: list[Component] = []
        self.uncapped_factors: list[tuple[float, _FactorValue]] = []
        for component in self.components:
            if component.name in _FIXED_COMPONENTS:
                continue
            if component.name == "FS":
                self.fairshare_component = component
            elif component.cap < inf or any(factor.cap < inf for factor in component.factors):
                self.capped_components.append(component)
            else:
                for factor in component.factors:
                    self.uncapped_factors.append((component.weight * factor.weight, factor.value))


class Formula:
    """The priority of the jobs of one request group, as a function of their waiting time."""

    __slots__ = (
        "_base",
        "_fairshare_version",
        "_fixed",
        "_system_priority",
        "_weighting",
        "fairshare_caps",
        "job_policy",
    )

    def __init__(self, job_policy: EffectivePolicy, weighting: Weighting) -> None:
        self.job_policy = job_policy
        self.fairshare_caps = weighting.fairshare_caps
        self._weighting = weighting
        self._fixed = sum(
            component.of(job_policy, 0)
            for component in weighting.components
            if component.name in _FIXED_COMPONENTS
        )
        # The fixed part plus the fairshare part, as of a version of the shares.
        self._base = self._fixed
        self._fairshare_version = -1
        boost = job_policy.request_group.system_priority
        self._system_priority = SYSTEM_PRIORITY + boost if boost else 0

    @property
    def components(self) -> list[Component]:
        """The components to show, without the fixed factors that are 0."""
        shown = []
        for component in self._weighting.components:
            factors = component.factors
            if component.name in _FIXED_COMPONENTS:
                factors = [factor for factor in factors if factor.value(self.job_policy, 0)]
            if factors:
                shown.append(component._replace(factors=factors))
        return shown

    def priority(self, wait_s: float) -> float:
        if self._system_priority:
            return self._system_priority
        job_policy = self.job_policy
        weighting = self._weighting
        total = self.base_priority() if weighting.fairshare_component else self._fixed
        for weight, value in weighting.uncapped_factors:
            total += weight * value(job_policy, wait_s)
        for component in weighting.capped_components:
            total += component.of(job_policy, wait_s)
        if total < weighting.min_priority:
            return weighting.min_priority
        return total if total < SYSTEM_PRIORITY else SYSTEM_PRIORITY

    def base_priority(self) -> float:
        """Returns the part of the priority that waiting does not change."""
        weighting = self._weighting
        component = weighting.fairshare_component
        if component and self._fairshare_version != weighting.fairshare.version:
            self._fairshare_version = weighting.fairshare.version
            self._base = self._fixed + component.of(self.job_policy, 0)
        return self._system_priority or self._base

    def why_over_fairshare_cap(self) -> str:
        for credential, target in self.fairshare_caps.items():
            if self._weighting.fairshare.exceeds_cap(credential, target):
                cap = f"FSTARGET={target.amount:.15g}{target.mode}"
                kind, name = credential
                return f"{kind} {name} has used more than its fairshare cap ({cap})"
        return ""


def expansion_factor(job_policy: EffectivePolicy, wait_s: float, min_walltime_s: int) -> float:
    walltime_s = _walltime_s(job_policy)
    return (wait_s + walltime_s) / max(walltime_s, min_walltime_s)


def _weights(qos: Credential, policy: Policy) -> dict[str, Weight]:
    """Returns the policy's weights, with the QOS's additions."""
    of_qos = policy.of(qos)
    weights = dict(policy.weights)
    for factor, attribute in (("QUEUETIME", "QTWEIGHT"), ("XFACTOR", "XFWEIGHT")):
        weight, cap = weights[factor]
        weights[factor] = Weight(weight + of_qos.get(attribute, 0), cap)
    return weights


def _components(weights: dict[str, Weight], values: dict[str, _FactorValue]) -> list[Component]:
    """Returns the components that have a weight, each with its factors that have a weight."""
    components = []
    for name, factor_names in COMPONENTS.items():
        if not weights[name].weight:
            continue
        factors = [
            Factor(factor, *weights[factor], values[factor])
            for factor in factor_names
            if factor in values and weights[factor].weight
        ]
        if factors:
            components.append(Component(name, *weights[name], factors))
    return components


def _fairshare_targets(
    credentials: tuple[Credential, ...], policy: Policy
) -> dict[Credential, FairshareTarget]:
    if not policy.fairshare:
        return {}
    targets = {each: policy.of(each).get("FSTARGET") for each in credentials}
    return {credential: target for credential, target in targets.items() if target}


def _walltime_s(job_policy: EffectivePolicy) -> int:
    return min(job_policy.duration_s, _MAX_WALLTIME_S)


def _nodes_asked(job_policy: EffectivePolicy, wait_s: float) -> int:
    return sum(chunk.count for chunk in job_policy.request_group.request.chunks if chunk.scattered)


_RESOURCE_FACTORS: dict[str, _FactorValue] = {
    "NODE": _nodes_asked,
    "PROC": lambda job_policy, _: job_policy.slots,
    "MEM": lambda job_policy, _: job_policy.memory_bytes / 2**20,
    "SWAP": lambda job_policy, _: (
        job_policy.request_group.request.process_limits.virtual_bytes / 2**20
    ),
    "PS": lambda job_policy, _: job_policy.slots * _walltime_s(job_policy),
    "PE": lambda job_policy, _: job_policy.equivalents,
    "WALLTIME": lambda job_policy, _: _walltime_s(job_policy),
}


def _credential_factors(
    credentials: tuple[Credential, ...], context: PolicyContext
) -> dict[str, _FactorValue]:
    values = {}
    for credential in credentials:
        if credential.kind is CredentialKind.CLASS:
            queue = context.queue(credential.name)
            amount = context.policy.queue_priority(credential.name, queue.priority if queue else 0)
        else:
            amount = context.policy.of(credential).get("PRIORITY", 0)
        if amount:
            values[credential.kind.upper()] = _constant(amount)
    return values


def _service_factors(qos: Credential, policy: Policy) -> dict[str, _FactorValue]:
    """Returns the factors that grow while a job waits, including the QOS's service targets."""
    of_qos = policy.of(qos)
    min_walltime_s = policy.min_xfactor_walltime_s
    target_wait_s = of_qos.get("QTTARGET")
    target_xfactor = of_qos.get("XFTARGET")

    def xfactor(job_policy: EffectivePolicy, wait_s: float) -> float:
        return expansion_factor(job_policy, wait_s, min_walltime_s)

    values: dict[str, _FactorValue] = {
        "QUEUETIME": lambda _, wait_s: wait_s / 60,
        "XFACTOR": xfactor,
        "BYPASS": lambda job_policy, _: job_policy.pass_findings.bypassed,
    }
    if target_wait_s:
        values["TARGETQUEUETIME"] = lambda _, wait_s: _closeness((target_wait_s - wait_s) / 60)
    if target_xfactor:
        values["TARGETXFACTOR"] = lambda job_policy, wait_s: _closeness(
            target_xfactor - xfactor(job_policy, wait_s)
        )
    return values


def _closeness(gap: float) -> float:
    """Returns a value that grows steeply as a job comes close to its target."""
    return max(gap, _MIN_TARGET_GAP) ** -2


def _constant(amount: float) -> _FactorValue:
    return lambda job_policy, wait_s: amount


def _distance(
    fairshare: Fairshare, credential: Credential, target: FairshareTarget
) -> _FactorValue:
    return lambda job_policy, wait_s: fairshare.distance(credential, target)
