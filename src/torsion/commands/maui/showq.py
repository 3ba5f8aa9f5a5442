"""showq: the jobs that run, those in line, and those that are blocked."""

import sys
from collections.abc import Iterator
from math import inf

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.common.sorted_lines import SortedLines
from torsion.commands.maui import common, moab_xml
from torsion.commands.maui.common import date, duration, label, plural, walltime
from torsion.pbs.errors import illegal
from torsion.protocol.maui_types import JobStatus, Totals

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
        "t": ("", "list every element of a huge array, not one line for those that are alike"),
        "v": ("", "show whole job ids"),
        **moab_xml.OPTION,
        "-blocking": ("", "ask the server and not a cache, as showq always does"),
    },
)
_TITLES = "JOBNAME            USERNAME      STATE  PROC {:>11} {:>20}\n"
_STATES = {"": "QHWRSE", "r": "RSE", "i": "Q", "b": "QHW", "c": "C"}
_SECTIONS = {"r": "active", "i": "eligible", "b": "blocked", "c": "completed"}
# What -w can select by, and the field of a job that has it.
_FIELDS = {
    **{name: name for name in ("user", "group", "account", "queue", "qos")},
    "acct": "account",
    "class": "queue",
}


def run() -> None:
    common.run(COMMAND, main)


class _Section:
    """The lines of the active, idle, blocked or completed jobs, and their sums."""

    def __init__(self) -> None:
        self.lines = SortedLines()
        self.count = 0
        self.busy_slots = 0
        self.slot_s = 0

    def add(self, job: JobStatus, line: str, key: tuple[float, ...]) -> None:
        self.lines.add(line, *key)
        self.count += job.count
        self.slot_s += job.count * job.slots * job.walltime_s
        if job.state != "Suspended":
            self.busy_slots += job.slots


def main(words: list[str]) -> int:
    as_xml, words = moab_xml.take_option([word for word in words if word != "--blocking"])
    flags = common.parse_flags(COMMAND, words)
    only = common.check_one_of(COMMAND, flags, "ribc")
    session = Session()
    sections = {letter: _Section() for letter in only or "rib"}
    line_of = moab_xml.listed_job if as_xml else _LINES[only]
    for job in _jobs(session, flags, _conditions(COMMAND.parse(words)[0]), _STATES[only]):
        letter, key = _place(job, as_xml=as_xml)
        if letter in sections:
            if "v" in flags and not as_xml:
                job.name = job.job_id
            sections[letter].add(job, line_of(job), key)
    totals = common.totals(session)
    if as_xml:
        print(moab_xml.START, moab_xml.cluster(totals), sep="", end="")
        for letter, section in sections.items():
            sys.stdout.writelines(moab_xml.queue(_SECTIONS[letter], section.count, section.lines))
        print(moab_xml.END)
        return 0
    if only == "c":
        lines = _completed(sections["c"])
    elif only == "r":
        lines = _running(sections["r"], totals)
    elif only == "i":
        lines = _idle(sections["i"], totals)
    elif only == "b":
        lines = _blocked(sections["b"])
    else:
        lines = _everything(sections["r"], sections["i"], sections["b"], totals)
    for line in lines:
        print(line)
    return 0


def _jobs(
    session: Session, flags: dict[str, str], wanted: dict[str, list[str]], states: str
) -> Iterator[JobStatus]:
    nodes = None
    if flags.get("p", "ALL") != "ALL":
        nodes = common.in_partition(common.nodes_without_queues(session), flags["p"])
    users = wanted.pop("user", [])
    for job in common.jobs(session, users=users, states=states, fold="t" not in flags):
        is_elsewhere = nodes is not None and job.host and job.host not in nodes
        if not is_elsewhere and all(getattr(job, key) in names for key, names in wanted.items()):
            yield job


def _place(job: JobStatus, *, as_xml: bool) -> tuple[str, tuple[float, ...]]:
    """Returns the letter of its section, and what that section is sorted by."""
    if job.ended_at is not None:
        return "c", () if as_xml else (job.ended_at,)
    if job.started_at is not None:
        return "r", (common.remaining_s(job) or inf,)
    return ("b", ()) if job.blocked else ("i", job.order)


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


def _everything(
    active: _Section, idle: _Section, blocked: _Section, totals: Totals
) -> Iterator[str]:
    waiting_titles = _TITLES.format("WCLIMIT", "QUEUETIME")
    slots, nodes = active.busy_slots, totals.active_nodes
    yield "ACTIVE JOBS--------------------"
    yield _TITLES.format("REMAINING", "STARTTIME")
    yield from active.lines
    yield (
        f"\n{active.count:6} Active {plural(active.count, 'Job')} {slots:7} of {totals.slots:4}"
        f" Processors Active ({_percent(slots, totals.slots)})"
    )
    yield f"{nodes:26} of {totals.nodes:4} Nodes Active      ({_percent(nodes, totals.nodes)})"
    yield "\nIDLE JOBS----------------------"
    yield waiting_titles
    yield from idle.lines
    yield f"\n{idle.count} Idle {plural(idle.count, 'Job')}"
    yield "\nBLOCKED JOBS----------------"
    yield waiting_titles
    yield from blocked.lines
    yield (
        f"\nTotal Jobs: {active.count + idle.count + blocked.count}   Active Jobs: {active.count}"
        f"   Idle Jobs: {idle.count}   Blocked Jobs: {blocked.count}"
    )


def _running(active: _Section, totals: Totals) -> Iterator[str]:
    yield (
        "           JobName  S Par  Effic  XFactor  Q      User    Group    MHost Procs"
        "   Remaining            StartTime\n"
    )
    yield from active.lines
    yield (
        f"\n{active.count:3} {plural(active.count, 'Job')} {active.busy_slots:7}"
        f" of {totals.slots:5} Processors Active ({_percent(active.busy_slots, totals.slots)})"
    )


def _idle(idle: _Section, totals: Totals) -> Iterator[str]:
    hours = idle.slot_s / 3600
    yield (
        "           JobName    Priority  XFactor  Q      User    Group  Procs     WCLimit"
        "     Class      SystemQueueTime\n"
    )
    yield from idle.lines
    yield (
        f"\nJobs: {idle.count}  Total Backlog:  {hours:.2f} ProcHours"
        f"  ({hours / max(1, totals.slots):.2f} Hours)"
    )


def _blocked(blocked: _Section) -> Iterator[str]:
    yield "           JobName      User               Reason\n"
    yield from blocked.lines


def _completed(completed: _Section) -> Iterator[str]:
    yield "COMPLETED JOBS-----------------"
    yield "JOBNAME            USERNAME      STATE CCODE  PROC    WALLTIME       COMPLETIONTIME\n"
    yield from completed.lines
    yield f"\n{completed.count} Completed {plural(completed.count, 'Job')}"


def _plain_line(job: JobStatus) -> str:
    length = walltime(job) if job.started_at is None else duration(common.remaining_s(job))
    since = date(job.started_at or job.created_at)
    return f"{label(job):18} {job.user:>8} {job.state:>10} {job.slots:5} {length:>11} {since:>20}"


def _running_line(job: JobStatus) -> str:
    efficiency = 100 * job.cpu_s / job.slots / max(1, job.used_s)
    return (
        f"{job.name:>18}  {job.state[0]} DEF {efficiency:6.2f} {job.xfactor:8.1f}"
        f" {job.qos[:2]:>2} {job.user:>9} {job.group:>8} {job.host:>8} {job.slots:5}"
        f" {duration(common.remaining_s(job)):>11} {date(job.started_at or 0):>20}"
    )


def _idle_line(job: JobStatus) -> str:
    qos = "-" if job.qos == "DEFAULT" else job.qos[:2]
    return (
        f"{label(job):>18}{'*' if job.reserved else ' '}{job.priority:11.0f} {job.xfactor:8.1f}"
        f" {qos:>2} {job.user:>9} {job.group:>8} {job.slots:6} {walltime(job):>11}"
        f" {job.queue:>9} {date(job.created_at):>20}"
    )


def _blocked_line(job: JobStatus) -> str:
    return f"{label(job):>18} {job.user:>9} '{job.blocked}'"


def _completed_line(job: JobStatus) -> str:
    return (
        f"{label(job):18} {job.user:>8} {moab_xml.state_of(job):>10}"
        f" {moab_xml.completion_code(job):>5} {job.slots:5} {duration(job.used_s):>11}"
        f" {date(job.ended_at or 0):>20}"
    )


_LINES = {
    "": _plain_line,
    "r": _running_line,
    "i": _idle_line,
    "b": _blocked_line,
    "c": _completed_line,
}


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / max(1, whole):.2f}%"
