"""What doctor says of damaged records, of jobs that are set aside, and of internal faults."""

from collections.abc import Iterator

from torsion.model.damage import Damage
from torsion.model.job import Job, SetAside
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Finding
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.jobs import set_aside
from torsion.rules.state import Cluster

_SERIOUS_FOR_S, _MENTIONED_FOR_S = 24 * 3600, 7 * 24 * 3600
_CHECK_THE_DISK = "check the store's disk"
_REMEDIES = {
    "queue": "it was made anew, stopped and disabled; give it its settings again with qmgr",
    "node": "it was made anew, offline; set it up again, join it again, and `pbsnodes -c` it",
    "configuration": "scheduling was turned off; load the policy again, and turn scheduling on",
    "reservation": "it was dropped; make it again",
    "token": "it was dropped; make another",
    "api_token": "it was dropped; its user can make another",
    "page": "run `torsion down` and `torsion repair`; on PostgreSQL, `torsion restore` a backup",
    "fault": "the server's log has the traceback; please report it",
}


def findings(cluster: Cluster, caller: Caller) -> Iterator[Finding]:
    told = set()
    for number in sorted(cluster.jobs.set_aside):
        job = cluster.jobs.get(number)
        if job and job.set_aside and job.outcome is None:
            told.add(number)
            if permissions.may_see(cluster.server, caller, job):
                yield _of_job(cluster, job, job.set_aside)
    for damage in cluster.damage.values():
        age_s = max(0, cluster.now.wall - damage.found_at)
        if age_s < _MENTIONED_FOR_S and damage.job_number not in told:
            cause = f"{set_aside.describe(damage)}, as found {format_duration(age_s)} ago"
            remedy = _REMEDIES.get(damage.kind, _CHECK_THE_DISK)
            subject = "server" if damage.kind == "fault" else "store"
            yield Finding(age_s < _SERIOUS_FOR_S and _needs_mending(damage), subject, cause, remedy)


def _of_job(cluster: Cluster, job: Job, why: SetAside) -> Finding:
    subject, cause = f"job {cluster.job_id(job)}", f"it is set aside because {why.cause}"
    if job.number not in cluster.runs:
        return Finding(True, subject, cause, set_aside.way_out(why))
    if job.array and job.array.waiting:
        remedy = f"let its running elements finish; then {set_aside.way_out(why)}"
        return Finding(True, subject, cause, remedy)
    return Finding(False, subject, cause, "let it finish; it keeps its result, but cannot be rerun")


def _needs_mending(damage: Damage) -> bool:
    """Otherwise nothing is left for the admin to mend."""
    return damage.kind in ("queue", "node", "configuration", "reservation", "page")
