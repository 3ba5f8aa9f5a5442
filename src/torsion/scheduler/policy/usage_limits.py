"""Limits on running and idle work: which apply to a job, and how much of them is used."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.model.settings import Queue, Server
from torsion.pbs.escaping import counted
from torsion.scheduler.config.keys import DEFAULT, member_of
from torsion.scheduler.config.parameters import EXEMPTIONS, MEASURES
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.value_types import Bound

if TYPE_CHECKING:
    from torsion.scheduler.policy.job_policy import EffectivePolicy

# Whose work is added up: a credential's or, with a second, that one's share of it.
Scope = tuple[Credential | None, Credential | None]
_JOB, _PROC, _NODE, _MEM, _PE, _PS, _WC = range(len(MEASURES))
_UNITS = (
    *("job", "slot", "node", "megabyte", "processor equivalent"),
    *("slot-second", "walltime second"),
)
_ROUNDING = 1e-6
# The settings of a server or queue that limit its running jobs: in all, by user and by group.
QMGR_LIMITS = ("max_running", "max_user_run", "max_group_run")


class Limit(NamedTuple):
    scope: Scope
    measure: int
    soft: float
    hard: float
    setting: str

    @property
    def counts_jobs(self) -> bool:
        return self.measure == _JOB


class UsageLimits(NamedTuple):
    running: tuple[Limit, ...]
    idle: tuple[Limit, ...]
    scopes: tuple[Scope, ...]  # A job counts even toward the limits that it is exempt from.


class Work(NamedTuple):
    """A job's, until `end`."""

    terms: "EffectivePolicy"
    nodes: int
    end: float

    def amounts(self, now: float) -> tuple[float, ...]:
        terms, left_s = self.terms, self.end - now
        megabytes = terms.memory_bytes / 2**20
        return (
            1,
            terms.slots,
            self.nodes,
            megabytes,
            terms.equivalents,
            terms.slots * left_s,
            left_s,
        )


class Excess(NamedTuple):
    limit: Limit
    used: float
    wanted: float

    @property
    def hard(self) -> bool:
        return self.used + self.wanted > self.limit.hard + _ROUNDING

    @property
    def permanent(self) -> bool:
        return self.wanted > self.limit.hard + _ROUNDING


class LimitUsage:
    def __init__(self) -> None:
        # As of time 0, from which the time still to run follows for any other.
        self._totals: dict[Scope, list[float]] = {}
        self.works: dict[Scope, dict[Work, int]] = {}

    def add(self, work: Work, sign: int) -> None:
        amounts = work.amounts(0) if work.terms.limits.scopes else ()
        for scope in work.terms.limits.scopes:
            before = self._totals.get(scope) or [0.0] * len(amounts)
            self._totals[scope] = [
                it + sign * more for it, more in zip(before, amounts, strict=True)
            ]
            works = self.works.setdefault(scope, {})
            works[work] = works.get(work, 0) + sign
            if not works[work]:
                del works[work]
            if not works:
                del self.works[scope], self._totals[scope]

    def excess(
        self, limits: Iterable[Limit], work: Work, now: float, planned: Collection[Work] = ()
    ) -> Excess | None:
        """A hard limit that this work would pass, or else a soft one."""
        found, wanted = None, work.amounts(now)
        for limit in limits:
            used, measure = self._used(limit, now), limit.measure
            for other in planned:
                if limit.scope in other.terms.limits.scopes:
                    used += other.amounts(now)[measure]
            if used + wanted[measure] > limit.soft + _ROUNDING:
                excess = Excess(limit, used, wanted[measure])
                if excess.hard:
                    return excess
                found = found or excess
        return found

    def _used(self, limit: Limit, now: float) -> float:
        if (totals := self._totals.get(limit.scope)) is None:
            return 0
        rate = totals[_PROC] if limit.measure == _PS else totals[_JOB] * (limit.measure == _WC)
        return max(0, totals[limit.measure] - rate * now)


def first_time_within(limit: Limit, work: Work, others: Iterable[Work], now: float) -> float:
    """When enough of the others will have ended. For a limit on time, that is late enough."""
    room = limit.hard - work.amounts(now)[limit.measure] + _ROUNDING
    for other in sorted(others, key=lambda it: it.end, reverse=True):
        if (room := room - other.amounts(now)[limit.measure]) < 0:
            return max(now, other.end)
    return now


def applying(
    holders: Sequence[Credential],
    flags: Collection[str],
    policy: Policy,
    server: Server,
    queue: Queue | None,
) -> UsageLimits:
    """The QOS is the last of `holders`."""
    qos = holders[-1]
    found: dict[str, list[Limit]] = {"MAX": [*_from_qmgr(holders, server, queue)], "MAXI": []}
    scopes = [limit.scope for limit in found["MAX"]]
    for prefix, limits in found.items():
        for measure, name in enumerate(MEASURES):
            if prefix + name not in policy.limits_set:
                continue
            own = [
                it
                for holder in holders
                for it in _set_for(policy, holder, holders, prefix + name, measure)
            ]
            scopes += (limit.scope for limit in own)
            if bound := policy.of(qos).get(f"O{prefix}{name}"):
                # It replaces the others, for the same people.
                setting = f"QOSCFG[{qos.name}] O{prefix}{name}"
                whose = [it.scope for it in own if it.scope[0] != qos] or [(holders[0], None)]
                own = [it for it in own if it.scope[0] == qos]
                own += (_limit(scope, measure, bound, setting) for scope in whose)
                scopes += whose
            limits += (it for it in own if not _is_exempt(it, prefix + name, flags))
    return UsageLimits(tuple(found["MAX"]), tuple(found["MAXI"]), tuple(dict.fromkeys(scopes)))


def describe(excess: Excess, *, idle: bool = False) -> str:
    limit, (holder, inner) = excess.limit, excess.limit.scope
    place = (
        f"{'queue' if holder.kind is CredentialKind.CLASS else holder.kind} {holder.name}"
        if holder
        else "the server"
    )
    whose = ""
    if inner:
        whose = (
            f" in queue {inner.name}"
            if inner.kind is CredentialKind.CLASS
            else f" for {inner.name}"
        )
    most = counted(round(limit.hard if excess.hard else limit.soft), _UNITS[limit.measure])
    if idle:
        return f"{place} has at most {most} in line{whose} ({limit.setting}), and it waits outside"
    rule = f"{place} runs at most {most} at a time{whose} ({limit.setting})"
    if excess.permanent:
        endless = limit.measure in (_PS, _WC) and excess.wanted > 1e9
        return f"{rule}, and this one {'has no walltime' if endless else 'alone needs more'}"
    if not excess.hard:
        return f"{rule}, and more only on slots that nobody else can use"
    used = f"{excess.used:.0f} {'is' if round(excess.used) == 1 else 'are'} in use"
    return rule if limit.measure == _JOB else f"{rule}, and {used}"


def _limit(scope: Scope, measure: int, bound: Bound, setting: str) -> Limit:
    """A limit of 0 is no limit."""
    return Limit(scope, measure, bound.soft if any(bound) else inf, bound.hard or inf, setting)


def _set_for(
    policy: Policy, holder: Credential, holders: Sequence[Credential], attribute: str, measure: int
) -> Iterator[Limit]:
    """Yields the credential's own limit, and those on the job's other credentials within it."""
    attributes, section = policy.of(holder), f"{holder.kind.upper()}CFG"
    for inner in (None, *holders):
        names, suffix = [attribute], ""
        if inner:
            kind = inner.kind.upper()
            names = [f"{attribute}:{member_of(kind, name)}" for name in (inner.name, DEFAULT)]
            suffix = f"[{kind}]"
        if name := next(filter(attributes.__contains__, names), ""):
            index = holder.name if name in policy.section(section, holder.name) else DEFAULT
            setting = f"{section}[{index}] {attribute}{suffix}"
            yield _limit((holder, inner), measure, attributes[name], setting)


def _from_qmgr(
    holders: Sequence[Credential], server: Server, queue: Queue | None
) -> Iterator[Limit]:
    group = next((holder for holder in holders if holder.kind is CredentialKind.GROUP), None)
    for settings in filter(None, (queue, server)):
        place = Credential(CredentialKind.CLASS, settings.name) if settings is queue else None
        for name, inner in zip(QMGR_LIMITS, (None, holders[0], group), strict=True):
            if most := getattr(settings, name):
                yield Limit((place, inner), _JOB, most, most, name)


def _is_exempt(limit: Limit, attribute: str, flags: Collection[str]) -> bool:
    """A QOS's flags never lift its own limits."""
    holder = limit.scope[0]
    assert holder is not None
    return holder.kind is not CredentialKind.QOS and any(
        kind in (None, holder.kind) and (attributes is None or attribute in attributes)
        for kind, attributes in filter(None, map(EXEMPTIONS.get, flags))
    )
