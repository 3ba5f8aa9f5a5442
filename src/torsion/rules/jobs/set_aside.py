"""Setting aside a job that cannot be run safely, so that it harms no other job.

The usual cause is a damaged record in the store. Such a job gets a system hold, and its comment
says why. Its runs go on, and qdel works as usual. This module also notes the damage for doctor.
"""

from torsion.model.changes import HistoryKind
from torsion.model.damage import Damage
from torsion.model.job import Job, SetAside
from torsion.model.run import Ending, RunEnd, RunId
from torsion.pbs.escaping import one_line
from torsion.rules.events import LogNotice
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import end_run
from torsion.rules.state import Cluster

_MAX_DAMAGE_KEPT = 1000


def mark(cluster: Cluster, job: Job, cause: str, *, lasting: bool = False) -> None:
    """Sets a job aside. The caller must then refresh the job.

    A manager may release the job later, unless the cause is `lasting`.
    """
    if job.outcome is None:
        job.set_aside = SetAside(one_line(cause), lasting)
        if job.array:
            job.array.hold("s", job.array.every)
        elif "s" not in job.holds:
            job.holds = f"s{job.holds}"
        cluster.record(HistoryKind.NOTED, job, f"Job set aside: {job.set_aside.cause}")
    cluster.jobs.set_aside.add(job.number)


def refuse_start(cluster: Cluster, node_name: str, run_id: RunId, cause: str) -> None:
    """Takes back a run whose start order was never sent, because its script could not be read."""
    if job := cluster.jobs.get(run_id.number):
        if not job.set_aside:
            mark(cluster, job, cause)
        lifecycle.refresh(cluster, job)
    node = cluster.nodes.get(node_name)
    part = node.parts.get(run_id) if node else None
    if part:
        end_run.end_part(cluster, part, RunEnd(Ending.NEVER_BEGAN, cause))


def take_damage(cluster: Cluster, found: list[Damage]) -> None:
    """Notes damage that was found in the store, and sets aside jobs whose submission is damaged."""
    note_damage(cluster, found)
    for damage in found:
        job = cluster.jobs.get(damage.job_number) if damage.job_number is not None else None
        if damage.kind == "submission" and job and not job.set_aside:
            mark(cluster, job, f"the record of its submission is damaged ({damage.cause})")
            lifecycle.refresh(cluster, job)


def note_damage(cluster: Cluster, found: list[Damage]) -> None:
    """Logs new damage, and stores it for doctor together with the unreadable records."""
    for damage in found:
        known = cluster.damage.get(damage.key)
        if known and (known.cause, known.original) == (damage.cause, damage.original):
            continue
        dated = Damage(damage.kind, damage.name, damage.cause, damage.original, cluster.now.wall)
        cluster.damage[damage.key] = dated
        cluster.changes.damage[damage.key] = dated
        text = f"ALERT: {describe(damage)}; `torsion doctor` says what to do"
        cluster.effects.append(LogNotice(text, warning=True))
        if len(cluster.damage) > _MAX_DAMAGE_KEPT:
            oldest = next(iter(cluster.damage))
            del cluster.damage[oldest]
            cluster.changes.damage[oldest] = None


def describe(damage: Damage) -> str:
    name, cause = one_line(damage.name), one_line(damage.cause)
    match damage.kind:
        case "fault":
            return f"the server hit an internal fault {name} ({cause})"
        case "page":
            return f"a page of the store is damaged, so pruning or some requests fail ({cause})"
        case "configuration":
            subject = "the scheduler's policy"
        case "submission":
            subject = f"job {name}'s submission"
        case "script":
            subject = f"job {name}'s script or variables"
        case "run":
            subject = f"job {name}"
        case "progress":
            subject = f"job {damage.job_number}'s checkpoints"
        case _:
            subject = f"{damage.kind.replace('_', ' ')} {name}"
    return f"the stored record of {subject} cannot be read ({cause})"


def explain(job: Job) -> str:
    """Says why a job is set aside, and what to do about it."""
    assert job.set_aside is not None
    return f"it is set aside because {job.set_aside.cause}; {remedy(job.set_aside)}"


def remedy(why: SetAside) -> str:
    """Says what to do about a job that is set aside."""
    advice = "delete it with qdel, and submit it again"
    return advice if why.lasting else f"{advice}, or have a manager try it again with qrls -h s"
