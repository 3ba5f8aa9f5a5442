"""The policy's limits on the size of one job, and its default walltime."""

from collections.abc import Collection, Iterator, Sequence
from math import inf

from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.pbs.units import format_duration
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.policy.credential_policy import credentials_without_qos
from torsion.scheduler.policy.qos_and_partitions import allowed_qoses

# What a limit measures, as messages name it.
_WALLTIME = "walltime"
_SLOTS = "slots"
_NODES = "nodes"
_SLOT_SECONDS = "slot-seconds"

_CREDENTIAL_LIMITS = {"MAX.WCLIMIT": _WALLTIME, "MAXPROCPERJOB": _SLOTS, "MAXNODEPERJOB": _NODES}
# For each setting: its measure, the QOS attribute that replaces it, and the QOS flag that lifts it.
_SYSTEM_LIMITS = {
    "SYSTEMMAXJOBWALLTIME": (_WALLTIME, "OMAXJWC", "IGNSYSMAXTIME"),
    "SYSTEMMAXPROCPERJOB": (_SLOTS, "OMAXJPROC", "IGNSYSMAXPROC"),
    "SYSTEMMAXPROCSECONDPERJOB": (_SLOT_SECONDS, "OMAXJPS", "IGNSYSMAXPS"),
}


def why_too_large(
    policy: Policy, credentials: Sequence[Credential], request: ResourceRequest
) -> str:
    """Names a limit that the request exceeds, or returns "". The QOS is the last credential."""
    walltime_s = request.walltime_s or inf
    amounts = {
        _WALLTIME: walltime_s,
        _SLOTS: request.slots,
        _NODES: sum(chunk.count for chunk in request.chunks if chunk.scattered),
        _SLOT_SECONDS: request.slots * walltime_s,
    }
    for setting, measure, limit in _limits(policy, credentials):
        if 0 < limit < amounts[measure]:
            allowed = format_duration(limit) if measure == _WALLTIME else f"{limit:.0f} {measure}"
            asked = "has no walltime" if amounts[measure] == inf else "asks for more"
            return f"a job may have at most {allowed} ({setting}), and this one {asked}"
    return ""


def default_walltime_s(policy: Policy, request_group: RequestGroup) -> int:
    """Returns the walltime for a job that has none from its owner, its queue or the server.

    That is the first that is set of the QOS's, the queue's, the account's, the group's, the user's
    and the system's, or else 0.
    """
    credentials = credentials_without_qos(request_group)
    qos = request_group.qos or allowed_qoses(policy, credentials)[0]
    for credential in (Credential(CredentialKind.QOS, qos), *reversed(credentials)):
        walltime_s: int = policy.of(credential).get("DEFAULT.WCLIMIT", 0)
        if walltime_s:
            return walltime_s
    return policy.default_walltime_s


def _limits(policy: Policy, credentials: Sequence[Credential]) -> Iterator[tuple[str, str, float]]:
    """Yields the setting, the measure and the amount of each limit that applies."""
    qos = credentials[-1]
    of_qos = policy.of(qos)
    flags: Collection[str] = of_qos.get("QFLAGS", ())
    for setting, (measure, override, exemption) in _SYSTEM_LIMITS.items():
        if override in of_qos:
            yield f"QOSCFG[{qos.name}] {override}", measure, of_qos[override]
        elif not {exemption, "IGNSYSTEM", "IGNALL"}.intersection(flags):
            yield setting, measure, policy.job_maxima[setting]
    for credential in credentials:
        attributes = policy.of(credential)
        for attribute, measure in _CREDENTIAL_LIMITS.items():
            if attribute in attributes:
                kind = "queue" if credential.kind is CredentialKind.CLASS else credential.kind
                yield f"{attribute} of {kind} {credential.name}", measure, attributes[attribute]
