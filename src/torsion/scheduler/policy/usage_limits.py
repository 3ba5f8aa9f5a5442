"""Counts running or idle work against its limits, and says which limit a job would exceed."""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import NamedTuple

from torsion.model.scheduler_records import CredentialKind
from torsion.pbs.escaping import counted
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.limit_settings import (
    JOBS,
    SLOT_SECONDS,
    SLOTS,
    WALLTIME_SECONDS,
    Limit,
    Scope,
)

# By measure.
_UNITS = (
    "job",
    "slot",
    "node",
    "megabyte",
    "processor equivalent",
    "slot-second",
    "walltime second",
)
_ROUNDING = 1e-6


class Work(NamedTuple):
    """One job as the limits count it, until `end`."""

    job_policy: EffectivePolicy
    node_count: int
    end: float

    def amounts(self, now: float) -> tuple[float, ...]:
        """Returns how much the job counts for, by measure."""
        job_policy = self.job_policy
        left_s = self.end - now
        return (
            1,
            job_policy.slots,
            self.node_count,
            job_policy.memory_bytes / 2**20,
            job_policy.equivalents,
            job_policy.slots * left_s,
            left_s,
        )


class Excess(NamedTuple):
    """A soft or hard limit that a job would exceed."""

    limit: Limit
    used: float
    wanted: float

    @property
    def hard(self) -> bool:
        return self.used + self.wanted > self.limit.hard + _ROUNDING

    @property
    def permanent(self) -> bool:
        """Whether the job exceeds the hard limit by itself."""
        return self.wanted > self.limit.hard + _ROUNDING


class LimitUsage:
    """The work that is counted in each scope."""

    def __init__(self) -> None:
        self.works: dict[Scope, dict[Work, int]] = {}  # How many there are of each.
        # By measure, as of time 0. The time that is left to run at any other moment follows.
        self._totals: dict[Scope, list[float]] = {}

    def add(self, work: Work, count: int) -> None:
        """Counts so many more such jobs. A negative count removes them."""
        scopes = work.job_policy.limits.scopes
        if not scopes:
            return
        amounts = work.amounts(0)
        for scope in scopes:
            totals = self._totals.get(scope) or [0.0] * len(amounts)
            self._totals[scope] = [
                total + count * amount for total, amount in zip(totals, amounts, strict=True)
            ]
            works = self.works.setdefault(scope, {})
            works[work] = works.get(work, 0) + count
            if not works[work]:
                del works[work]
            if not works:
                del self.works[scope], self._totals[scope]

    def excess(
        self, limits: Iterable[Limit], work: Work, now: float, planned: Collection[Work] = ()
    ) -> Excess | None:
        """Returns a hard limit that the work would exceed, or else a soft one.

        The work in `planned` counts as if it had been added.
        """
        first_soft = None
        wanted = work.amounts(now)
        for limit in limits:
            measure = limit.measure
            used = self._used(limit, now)
            for other in planned:
                if limit.scope in other.job_policy.limits.scopes:
                    used += other.amounts(now)[measure]
            if used + wanted[measure] > limit.soft + _ROUNDING:
                excess = Excess(limit, used, wanted[measure])
                if excess.hard:
                    return excess
                first_soft = first_soft or excess
        return first_soft

    def _used(self, limit: Limit, now: float) -> float:
        totals = self._totals.get(limit.scope)
        if totals is None:
            return 0
        used = totals[limit.measure]
        if limit.measure == SLOT_SECONDS:
            used -= totals[SLOTS] * now
        elif limit.measure == WALLTIME_SECONDS:
            used -= totals[JOBS] * now
        return max(0, used)


def first_time_within(limit: Limit, work: Work, others: Iterable[Work], now: float) -> float:
    """Returns when enough of the others will have ended for the work to be within the hard limit.

    For a limit on time, the work may be within the limit sooner, but never later.
    """
    left = limit.hard - work.amounts(now)[limit.measure] + _ROUNDING
    for other in sorted(others, key=attrgetter("end"), reverse=True):
        left -= other.amounts(now)[limit.measure]
        if left < 0:
            return max(now, other.end)
    return now


def describe(excess: Excess, *, idle: bool = False) -> str:
    """Says why the job waits. `idle` is for a limit on idle work."""
    limit = excess.limit
    subject, qualifier = _describe_scope(limit.scope)
    amount = counted(round(limit.hard if excess.hard else limit.soft), _UNITS[limit.measure])
    if idle:
        rule = f"{subject} has at most {amount} eligible to start{qualifier} ({limit.setting})"
        return f"{rule}, and this job is beyond that limit"
    rule = f"{subject} runs at most {amount} at a time{qualifier} ({limit.setting})"
    if excess.permanent:
        is_endless = limit.measure in (SLOT_SECONDS, WALLTIME_SECONDS) and excess.wanted > 1e9
        return f"{rule}, and this one {'has no walltime' if is_endless else 'alone needs more'}"
    if not excess.hard:
        return f"{rule}, and more only on slots that nobody else can use"
    if limit.counts_jobs:
        return rule
    verb = "is" if round(excess.used) == 1 else "are"
    return f"{rule}, and {excess.used:.0f} {verb} in use"


def _describe_scope(scope: Scope) -> tuple[str, str]:
    """Returns who has the limit, and a phrase that says whose part of the work it is for."""
    outer, member = scope
    if outer is None:
        subject = "the server"
    elif outer.kind is CredentialKind.CLASS:
        subject = f"queue {outer.name}"
    else:
        subject = f"{outer.kind} {outer.name}"
    if member is None:
        return subject, ""
    if member.kind is CredentialKind.CLASS:
        return subject, f" in queue {member.name}"
    return subject, f" for {member.name}"
