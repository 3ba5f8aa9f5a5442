"""showq: the jobs that run, those in line, and those that are blocked."""

from math import inf

from torsion.client.thin import Session
from torsion.commands import maui
from torsion.commands.command import Command
from torsion.commands.maui import date, duration, plural, walltime
from torsion.wire.schedule import JobStatus, Totals

COMMAND = Command(
    "showq",
    "",
    "Shows the active jobs, the idle ones in order of priority, and the blocked ones.",
    {
        "r": ("", "only active jobs, with their efficiency"),
        "i": ("", "only idle jobs, with their priority; * marks a reserved start"),
        "b": ("", "only blocked jobs, with the reason"),
        "u": ("USERS", "only these users' jobs"),
        "v": ("", "show whole job ids"),
    },
    {"p": "there are no partitions"},
)
_TITLES = "JOBNAME            USERNAME      STATE  PROC {:>11} {:>20}\n"


def run() -> None:
    maui.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags = maui.parse_flags(COMMAND, words)
    only = maui.check_one_of(COMMAND, flags, "rib")
    session = Session()
    users = flags["u"].split(",") if "u" in flags else []
    jobs = list(maui.jobs(session, users=users, states={"": "QHWRSE", "r": "RSE"}.get(only, "QHW")))
    totals = maui.totals(session)
    for job in jobs if "v" in flags else ():
        job.name = job.job_id
    active = [job for job in jobs if job.started_at is not None]
    active.sort(key=lambda job: maui.remaining_s(job) or inf)
    waiting = [job for job in jobs if job.started_at is None]
    idle = sorted((job for job in waiting if not job.blocked), key=lambda job: job.order)
    blocked = [job for job in waiting if job.blocked]
    if only == "r":
        lines = _running(active, totals)
    elif only == "i":
        lines = _idle(idle, totals)
    elif only == "b":
        lines = ["           JobName      User               Reason", ""]
        lines += (f"{job.name:>18} {job.user:>9} '{job.blocked}'" for job in blocked)
    else:
        lines = _everything(active, idle, blocked, totals)
    print("\n".join(lines))
    return 0


def _everything(
    active: list[JobStatus],
    idle: list[JobStatus],
    blocked: list[JobStatus],
    totals: Totals,
) -> list[str]:
    def row(job: JobStatus) -> str:
        length = walltime(job) if job.started_at is None else duration(maui.remaining_s(job))
        since = date(job.started_at or job.created_at)
        return f"{job.name:18} {job.user:>8} {job.state:>10} {job.slots:5} {length:>11} {since:>20}"

    waiting_titles = _TITLES.format("WCLIMIT", "QUEUETIME")
    slots, nodes = _busy_slots(active), totals.active_nodes
    return [
        "ACTIVE JOBS--------------------",
        _TITLES.format("REMAINING", "STARTTIME"),
        *map(row, active),
        f"\n{len(active):6} Active {plural(len(active), 'Job')} {slots:7} of {totals.slots:4}"
        f" Processors Active ({_percent(slots, totals.slots)})",
        f"{nodes:26} of {totals.nodes:4} Nodes Active      ({_percent(nodes, totals.nodes)})",
        "\nIDLE JOBS----------------------",
        waiting_titles,
        *map(row, idle),
        f"\n{len(idle)} Idle {plural(len(idle), 'Job')}",
        "\nBLOCKED JOBS----------------",
        waiting_titles,
        *map(row, blocked),
        f"\nTotal Jobs: {len(active) + len(idle) + len(blocked)}   Active Jobs: {len(active)}"
        f"   Idle Jobs: {len(idle)}   Blocked Jobs: {len(blocked)}",
    ]


def _running(active: list[JobStatus], totals: Totals) -> list[str]:
    def row(job: JobStatus) -> str:
        efficiency = 100 * job.cpu_s / job.slots / max(1, job.used_s)
        return (
            f"{job.name:>18}  {job.state[0]} DEF {efficiency:6.2f} {job.xfactor:8.1f}"
            f" {job.qos[:2]:>2} {job.user:>9} {job.group:>8} {job.host:>8} {job.slots:5}"
            f" {duration(maui.remaining_s(job)):>11} {date(job.started_at or 0):>20}"
        )

    slots = _busy_slots(active)
    return [
        "           JobName  S Par  Effic  XFactor  Q      User    Group    MHost Procs"
        "   Remaining            StartTime\n",
        *map(row, active),
        f"\n{len(active):3} {plural(len(active), 'Job')} {slots:7} of {totals.slots:5}"
        f" Processors Active ({_percent(slots, totals.slots)})",
    ]


def _idle(idle: list[JobStatus], totals: Totals) -> list[str]:
    def row(job: JobStatus) -> str:
        qos = "-" if job.qos == "DEFAULT" else job.qos[:2]
        return (
            f"{job.name:>18}{'*' if job.reserved else ' '}{job.priority:11.0f} {job.xfactor:8.1f}"
            f" {qos:>2} {job.user:>9} {job.group:>8} {job.slots:6} {walltime(job):>11}"
            f" {job.queue:>9} {date(job.created_at):>20}"
        )

    hours = sum(job.slots * job.walltime_s for job in idle) / 3600
    return [
        "           JobName    Priority  XFactor  Q      User    Group  Procs     WCLimit"
        "     Class      SystemQueueTime\n",
        *map(row, idle),
        f"\nJobs: {len(idle)}  Total Backlog:  {hours:.2f} ProcHours"
        f"  ({hours / max(1, totals.slots):.2f} Hours)",
    ]


def _busy_slots(active: list[JobStatus]) -> int:
    return sum(job.slots for job in active if job.state != "Suspended")


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / max(1, whole):.2f}%"
