"""Which limits on running and idle work apply to a job. `usage_limits.py` enforces them."""

from collections.abc import Collection, Iterator, Sequence
from math import inf
from typing import NamedTuple

from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.model.settings import Queue, Server
from torsion.scheduler.config.keys import DEFAULT, member_name
from torsion.scheduler.config.parameters import EXEMPTIONS, MEASURES
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.value_types import LimitValue

# Whose work a limit adds up. The first credential has the limit, or is None for the server. If
# there is a second, only the work that has both credentials counts.
Scope = tuple[Credential | None, Credential | None]
# What a limit measures, as a position in MEASURES.
JOBS, SLOTS, NODES, MEGABYTES, EQUIVALENTS, SLOT_SECONDS, WALLTIME_SECONDS = range(len(MEASURES))
# The settings of a server or queue that limit its running jobs: in all, by user and by group.
QMGR_LIMITS = ("max_running", "max_user_run", "max_group_run")


class Limit(NamedTuple):
    """One limit on the work within a scope."""

    scope: Scope
    measure: int
    soft: float
    hard: float
    setting: str  # The setting that it comes from, for messages.

    @property
    def counts_jobs(self) -> bool:
        return self.measure == JOBS


class UsageLimits(NamedTuple):
    """The limits that apply to one job, and the scopes that its work counts toward."""

    running: tuple[Limit, ...]
    idle: tuple[Limit, ...]
    scopes: tuple[Scope, ...]  # A job counts even toward the limits that it is exempt from.


def limits_for(
    credentials: Sequence[Credential],
    flags: Collection[str],
    policy: Policy,
    server: Server,
    queue: Queue | None,
) -> UsageLimits:
    """Returns the limits of a job. The user is its first credential, and the QOS is its last."""
    running = list(_qmgr_limits(credentials, server, queue))
    idle: list[Limit] = []
    scopes = [limit.scope for limit in running]
    for prefix, applying in (("MAX", running), ("MAXI", idle)):
        for measure, measure_name in enumerate(MEASURES):
            attribute = prefix + measure_name
            if attribute not in policy.limits_in_use:
                continue
            limits: list[Limit] = []
            for credential in credentials:
                limits += _credential_limits(policy, credential, credentials, attribute, measure)
            scopes += (limit.scope for limit in limits)
            limits = _with_qos_override(limits, policy, credentials, attribute, measure)
            scopes += (limit.scope for limit in limits)
            applying += (limit for limit in limits if not _is_exempt(limit, attribute, flags))
    return UsageLimits(tuple(running), tuple(idle), tuple(dict.fromkeys(scopes)))


def _with_qos_override(
    limits: list[Limit],
    policy: Policy,
    credentials: Sequence[Credential],
    attribute: str,
    measure: int,
) -> list[Limit]:
    """Applies an attribute such as OMAXJOB, which replaces the other credentials' limits.

    The new amount applies to the same scopes as those limits, or to the user if there are none.
    """
    qos = credentials[-1]
    override = policy.of(qos).get(f"O{attribute}")
    if not override:
        return limits
    setting = f"QOSCFG[{qos.name}] O{attribute}"
    kept = [limit for limit in limits if limit.scope[0] == qos]
    scopes = [limit.scope for limit in limits if limit.scope[0] != qos] or [(credentials[0], None)]
    return kept + [_make_limit(scope, measure, override, setting) for scope in scopes]


def _make_limit(scope: Scope, measure: int, value: LimitValue, setting: str) -> Limit:
    # A limit of 0 is no limit.
    return Limit(scope, measure, value.soft if any(value) else inf, value.hard or inf, setting)


def _credential_limits(
    policy: Policy,
    credential: Credential,
    credentials: Sequence[Credential],
    attribute: str,
    measure: int,
) -> Iterator[Limit]:
    """Yields the credential's own limit, and its limits on the job's other credentials."""
    attributes = policy.of(credential)
    section = f"{credential.kind.upper()}CFG"
    for member in (None, *credentials):
        entries = [attribute]
        suffix = ""
        if member:
            kind = member.kind.upper()
            entries = [f"{attribute}:{member_name(kind, name)}" for name in (member.name, DEFAULT)]
            suffix = f"[{kind}]"
        if entry := next(filter(attributes.__contains__, entries), ""):
            is_own = entry in policy.section(section, credential.name)
            setting = f"{section}[{credential.name if is_own else DEFAULT}] {attribute}{suffix}"
            yield _make_limit((credential, member), measure, attributes[entry], setting)


def _qmgr_limits(
    credentials: Sequence[Credential], server: Server, queue: Queue | None
) -> Iterator[Limit]:
    user = credentials[0]
    group = next((each for each in credentials if each.kind is CredentialKind.GROUP), None)
    for settings in filter(None, (queue, server)):
        outer = Credential(CredentialKind.CLASS, settings.name) if settings is queue else None
        for name, member in zip(QMGR_LIMITS, (None, user, group), strict=True):
            if max_jobs := getattr(settings, name):
                yield Limit((outer, member), JOBS, max_jobs, max_jobs, name)


def _is_exempt(limit: Limit, attribute: str, flags: Collection[str]) -> bool:
    """Whether one of the job's flags lifts the limit. A QOS's own limits are never lifted."""
    credential = limit.scope[0]
    assert credential is not None
    return credential.kind is not CredentialKind.QOS and any(
        kind in (None, credential.kind) and (attributes is None or attribute in attributes)
        for kind, attributes in filter(None, map(EXEMPTIONS.get, flags))
    )
