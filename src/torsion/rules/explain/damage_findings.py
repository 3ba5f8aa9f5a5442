"""What `torsion doctor` says about damaged records, jobs that are set aside and internal faults."""

from collections.abc import Iterator

from torsion.model.job import Job, SetAside
from torsion.pbs.units import describe_duration
from torsion.protocol.api_types import Finding
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.jobs import set_aside
from torsion.rules.state import Cluster

_SERIOUS_FOR_S = 24 * 3600
_MENTIONED_FOR_S = 7 * 24 * 3600
# After any other kind of damage, there is nothing that the admin must repair.
_KINDS_TO_REPAIR = ("queue", "node", "configuration", "reservation", "page")
_DEFAULT_REMEDY = "check the store's disk"
_REMEDIES = {
    "queue": "a stopped and disabled queue has replaced it; give that its settings with qmgr",
    "node": "an offline node has replaced it; set that up, join it again, and `pbsnodes -c` it",
    "configuration": "scheduling was turned off; load the policy again, and turn scheduling on",
    "reservation": "it was dropped; make it again",
    "token": "it was dropped; make another",
    "api_token": "it was dropped; its user can make another",
    "page": "run `torsion down` and `torsion repair`; on PostgreSQL, `torsion restore` a backup",
    "fault": "the server's log has the traceback; please report it",
}


def findings(cluster: Cluster, caller: Caller) -> Iterator[Finding]:
    """Yields a finding for each job that is set aside, and for all other recent damage."""
    set_aside_numbers = set()
    for number in sorted(cluster.jobs.set_aside):
        job = cluster.jobs.get(number)
        if job and job.set_aside and job.outcome is None:
            set_aside_numbers.add(number)
            if permissions.may_see(cluster.server, caller, job):
                yield _job_finding(cluster, job, job.set_aside)
    for damage in cluster.damage.values():
        age_s = max(0, cluster.now.wall - damage.found_at)
        if age_s >= _MENTIONED_FOR_S or damage.job_number in set_aside_numbers:
            continue
        age = describe_duration(age_s)
        yield Finding(
            serious=age_s < _SERIOUS_FOR_S and damage.kind in _KINDS_TO_REPAIR,
            subject="server" if damage.kind == "fault" else "store",
            cause=f"{set_aside.describe(damage)}; this was found {age} ago",
            remedy=_REMEDIES.get(damage.kind, _DEFAULT_REMEDY),
        )


def _job_finding(cluster: Cluster, job: Job, why: SetAside) -> Finding:
    subject = f"job {cluster.job_id(job)}"
    cause = f"it is set aside because {why.cause}"
    if job.number not in cluster.runs:
        return Finding(True, subject, cause, set_aside.remedy(why))
    if job.array and job.array.waiting:
        remedy = f"let its running elements finish; then {set_aside.remedy(why)}"
        return Finding(True, subject, cause, remedy)
    return Finding(False, subject, cause, "let it finish; it keeps its result, but cannot be rerun")
