"""Setting aside a job that cannot be run safely, so that it harms no other job.

Such a job has a system hold and says why. What is running of it goes on, and qdel works as usual.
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

_MOST_DAMAGE_KEPT = 1000


def mark(cluster: Cluster, job: Job, cause: str, *, lasting: bool = False) -> None:
    """The caller refreshes the job. A manager may release one whose cause is not `lasting`."""
    if job.outcome is None:
        job.set_aside = SetAside(one_line(cause), lasting)
        if job.array:
            job.array.hold("s", job.array.every)
        elif "s" not in job.holds:
            job.holds = f"s{job.holds}"
        cluster.record(HistoryKind.NOTED, job, f"Job set aside: {job.set_aside.cause}")
    cluster.jobs.set_aside.add(job.number)


def refuse_start(cluster: Cluster, node_name: str, run_id: RunId, cause: str) -> None:
    """The run's script could not be read, so its order was never sent to this node."""
    if job := cluster.jobs.get(run_id.number):
        if not job.set_aside:
            mark(cluster, job, cause)
        lifecycle.refresh(cluster, job)
    node = cluster.nodes.get(node_name)
    if part := node and node.parts.get(run_id):
        end_run.end_part(cluster, part, RunEnd(Ending.NEVER_BEGAN, cause))


def take_damage(cluster: Cluster, found: list[Damage]) -> None:
    """For what reads have met. A job whose submission is lost is stopped before it comes to run."""
    note_damage(cluster, found)
    for damage in found:
        job = cluster.jobs.get(damage.job_number) if damage.job_number is not None else None
        if damage.kind == "submission" and job and not job.set_aside:
            mark(cluster, job, f"the record of its submission is damaged ({damage.cause})")
            lifecycle.refresh(cluster, job)


def note_damage(cluster: Cluster, found: list[Damage]) -> None:
    """Stores it for doctor, with the unreadable records themselves."""
    for damage in found:
        known = cluster.damage.get(damage.key)
        if known and (known.cause, known.original) == (damage.cause, damage.original):
            continue
        damage = Damage(damage.kind, damage.name, damage.cause, damage.original, cluster.now.wall)
        cluster.damage[damage.key] = cluster.changes.damage[damage.key] = damage
        text = f"ALERT: {describe(damage)}; `torsion doctor` says what to do"
        cluster.effects.append(LogNotice(text, warning=True))
        if len(cluster.damage) > _MOST_DAMAGE_KEPT:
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


def reason(job: Job) -> str:
    """Why it waits, and the way out."""
    assert job.set_aside is not None
    return f"it is set aside because {job.set_aside.cause}; {way_out(job.set_aside)}"


def way_out(why: SetAside) -> str:
    advice = "delete it with qdel, and submit it again"
    return advice if why.lasting else f"{advice}, or have a manager try it again with qrls -h s"
