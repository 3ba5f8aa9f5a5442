"""The policy's limits on the size of one job, and its default walltime."""

from collections.abc import Collection, Iterator, Sequence
from math import inf

from torsion.model.resource_request import ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.pbs.units import format_duration
from torsion.scheduler.config.policy import Policy

_WALLTIME, _SLOTS, _NODES, _SLOT_SECONDS = "walltime", "slots", "nodes", "slot-seconds"
_OF_CREDENTIALS = {"MAX.WCLIMIT": _WALLTIME, "MAXPROCPERJOB": _SLOTS, "MAXNODEPERJOB": _NODES}
# Each setting's measure, the QOS attribute that replaces it, and the QOS flag that lifts it.
_OF_SYSTEM = {
    "SYSTEMMAXJOBWALLTIME": (_WALLTIME, "OMAXJWC", "IGNSYSMAXTIME"),
    "SYSTEMMAXPROCPERJOB": (_SLOTS, "OMAXJPROC", "IGNSYSMAXPROC"),
    "SYSTEMMAXPROCSECONDPERJOB": (_SLOT_SECONDS, "OMAXJPS", "IGNSYSMAXPS"),
}


def why_too_large(policy: Policy, holders: Sequence[Credential], request: ResourceRequest) -> str:
    """The QOS is the last of `holders`."""
    walltime_s = request.walltime_s or inf
    amounts = {
        _WALLTIME: walltime_s,
        _SLOTS: request.slots,
        _NODES: sum(chunk.count for chunk in request.chunks if chunk.scattered),
        _SLOT_SECONDS: request.slots * walltime_s,
    }
    for setting, measure, most in _limits(policy, holders):
        if 0 < most < amounts[measure]:
            allowed = format_duration(most) if measure == _WALLTIME else f"{most:.0f} {measure}"
            asked = "has no walltime" if amounts[measure] == inf else "asks for more"
            return f"a job may have at most {allowed} ({setting}), and this one {asked}"
    return ""


def default_walltime_s(policy: Policy, holders: Sequence[Credential]) -> int:
    """The QOS's, or else the queue's, the account's, the group's, the user's or the system's."""
    own = (policy.of(holder).get("DEFAULT.WCLIMIT", 0) for holder in reversed(holders))
    return next(filter(None, own), policy.default_walltime_s)


def _limits(policy: Policy, holders: Sequence[Credential]) -> Iterator[tuple[str, str, float]]:
    qos = policy.of(holders[-1])
    flags: Collection[str] = qos.get("QFLAGS", ())
    for setting, (measure, override, exemption) in _OF_SYSTEM.items():
        if override in qos:
            yield f"QOSCFG[{holders[-1].name}] {override}", measure, qos[override]
        elif not {exemption, "IGNSYSTEM", "IGNALL"}.intersection(flags):
            yield setting, measure, policy.job_maxima[setting]
    for holder in holders:
        attributes = policy.of(holder)
        for attribute, measure in _OF_CREDENTIALS.items():
            if attribute in attributes:
                whose = "queue" if holder.kind is CredentialKind.CLASS else holder.kind
                yield f"{attribute} of {whose} {holder.name}", measure, attributes[attribute]
