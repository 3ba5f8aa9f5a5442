"""showq: the jobs that run, those in line, and those that are blocked."""

from math import inf

from torsion.client.thin import Session
from torsion.commands import maui, moab_xml
from torsion.commands.command import Command
from torsion.commands.maui import date, duration, plural, walltime
from torsion.pbs.errors import illegal
from torsion.wire.schedule import JobStatus, NodeStatus, Totals

COMMAND = Command(
    "showq",
    "",
    "Shows the active jobs, the idle ones in order of priority, and the blocked ones.",
    {
        "r": ("", "only active jobs, with their efficiency"),
        "i": ("", "only idle jobs, with their priority; * marks a reserved start"),
        "b": ("", "only blocked jobs, with the reason"),
        "c": ("", "only jobs that have lately completed, with their exit status"),
        "u": ("USERS", "only these users' jobs"),
        "w": ("KIND=NAME", "only the jobs of this user, group, acct, class or qos"),
        "p": ("PARTITION", "only the jobs that run there, and those that wait; ALL is any"),
        "v": ("", "show whole job ids"),
        **moab_xml.OPTION,
        "-blocking": ("", "ask the server and not a cache, as showq always does"),
    },
)
_TITLES = "JOBNAME            USERNAME      STATE  PROC {:>11} {:>20}\n"
_STATES = {"": "QHWRSE", "r": "RSE", "i": "QHW", "b": "QHW", "c": "C"}
_SECTIONS = {"r": "active", "i": "eligible", "b": "blocked", "c": "completed"}
# What -w can select by, and the field of a job that has it.
_FIELDS = {
    **{name: name for name in ("user", "group", "account", "queue", "qos")},
    "acct": "account",
    "class": "queue",
}


def run() -> None:
    maui.run(COMMAND, main)


def main(words: list[str]) -> int:
    as_xml, words = moab_xml.take_option([word for word in words if word != "--blocking"])
    flags = maui.parse_flags(COMMAND, words)
    only = maui.check_one_of(COMMAND, flags, "ribc")
    wanted = _conditions(COMMAND.parse(words)[0])
    session = Session()
    users = wanted.pop("user", [])
    jobs = [
        job
        for job in maui.jobs(session, users=users, states=_STATES[only])
        if all(getattr(job, field) in names for field, names in wanted.items())
    ]
    if flags.get("p", "ALL") != "ALL":
        nodes = maui.in_partition(maui.survey(session, "nodes", NodeStatus), flags["p"])
        jobs = [job for job in jobs if not job.host or job.host in nodes]
    totals = maui.totals(session)
    if "v" in flags and not as_xml:
        for job in jobs:
            job.name = job.job_id
    active = [job for job in jobs if job.started_at is not None]
    active.sort(key=lambda job: maui.remaining_s(job) or inf)
    waiting = [job for job in jobs if job.started_at is None]
    idle = sorted((job for job in waiting if not job.blocked), key=lambda job: job.order)
    blocked = [job for job in waiting if job.blocked]
    if as_xml:
        groups = {"r": active, "i": idle, "b": blocked, "c": jobs}
        sections = {_SECTIONS[letter]: groups[letter] for letter in only or "rib"}
        lines = [moab_xml.queue_document(sections, totals)]
    elif only == "c":
        lines = _completed(jobs)
    elif only == "r":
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


def _conditions(options: list[tuple[str, str]]) -> dict[str, list[str]]:
    """By a field of a job: the values that it may have."""
    wanted: dict[str, list[str]] = {}
    for letter, text in options:
        if letter == "u":
            wanted.setdefault("user", []).extend(text.split(","))
        elif letter == "w":
            for kind, _, name in (item.partition("=") for item in text.split(",")):
                if kind.lower() not in _FIELDS or not name:
                    raise illegal("w", "give user, group, acct, class or qos, and then =NAME")
                wanted.setdefault(_FIELDS[kind.lower()], []).append(name)
    return wanted


def _completed(jobs: list[JobStatus]) -> list[str]:
    def row(job: JobStatus) -> str:
        return (
            f"{job.name:18} {job.user:>8} {moab_xml.state_of(job):>10}"
            f" {moab_xml.completion_code(job):>5} {job.slots:5} {duration(job.used_s):>11}"
            f" {date(job.ended_at or 0):>20}"
        )

    return [
        "COMPLETED JOBS-----------------",
        "JOBNAME            USERNAME      STATE CCODE  PROC    WALLTIME       COMPLETIONTIME\n",
        *map(row, sorted(jobs, key=lambda job: job.ended_at or 0)),
        f"\n{len(jobs)} Completed {plural(len(jobs), 'Job')}",
    ]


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
