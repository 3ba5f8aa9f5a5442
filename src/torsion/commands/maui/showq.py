"""showq: show the active jobs, the idle jobs in order of priority, and the blocked jobs."""

import sys
from collections.abc import Callable, Iterator
from math import inf

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.common.sorted_lines import SortedLines
from torsion.commands.maui import common, moab_xml, queries
from torsion.commands.maui.formatting import (
    date,
    duration,
    job_label,
    padded_plural,
    remaining_s,
    walltime,
)
from torsion.pbs.errors import illegal
from torsion.protocol.maui_types import JobStatus, Totals

COMMAND = Command(
    "showq",
    "",
    "Shows the active jobs, the idle ones in order of priority, and the blocked ones.",
    {
        "r": ("", "show only active jobs, with their efficiency"),
        "i": ("", "show only idle jobs, with their priority; * marks a reserved start"),
        "b": ("", "show only blocked jobs, with the reason"),
        "c": ("", "show only recently completed jobs, with their exit status"),
        "u": ("USERS", "show only these users' jobs"),
        "w": ("KIND=NAME", "show only the jobs of this user, group, acct, class or qos"),
        "p": ("PARTITION", "show only waiting jobs and those that run there; ALL means anywhere"),
        "t": ("", "list every element of a huge array, and not one line for similar elements"),
        "v": ("", "show whole job ids"),
        **moab_xml.XML_OPTION,
        "-blocking": ("", "has no effect, because showq always asks the server and has no cache"),
    },
)
_OVERVIEW_TITLES = "JOBNAME            USERNAME      STATE  PROC {:>11} {:>20}\n"
# The sections have Moab's names. Maui's text calls the eligible jobs "idle".
_SECTION_BY_FLAG = {"r": "active", "i": "eligible", "b": "blocked", "c": "completed"}
# With none of those flags, showq prints an overview of these sections.
_OVERVIEW_SECTIONS = ("active", "eligible", "blocked")
# The job states to ask the server for, by the flag that chooses a section.
_STATES_BY_FLAG = {"": "QHWRSE", "r": "RSE", "i": "Q", "b": "QHW", "c": "C"}
# What -w can select by, and the field of a JobStatus that holds it.
_FIELD_BY_KIND = {
    "user": "user",
    "group": "group",
    "account": "account",
    "acct": "account",
    "queue": "queue",
    "class": "queue",
    "qos": "qos",
}


def run() -> None:
    common.run(COMMAND, main)


class _Section:
    """The lines for the active, idle, blocked or completed jobs, and the sums over those jobs."""

    def __init__(self) -> None:
        self.lines = SortedLines()
        self.count = 0
        self.busy_slots = 0
        self.requested_slot_s = 0

    def add(self, job: JobStatus, line: str, sort_key: tuple[float, ...]) -> None:
        self.lines.add(line, *sort_key)
        self.count += job.count
        self.requested_slot_s += job.count * job.slots * job.walltime_s
        if job.state != "Suspended":
            self.busy_slots += job.slots


def main(words: list[str]) -> int:
    as_xml, words = moab_xml.take_xml_option([word for word in words if word != "--blocking"])
    flags = common.parse_without_operands(COMMAND, words)
    section_flag = common.exclusive_flag(COMMAND, flags, "ribc")
    options, _ = COMMAND.parse(words)  # Unlike the flags, these keep every -u and -w.
    session = Session()
    section_names = (_SECTION_BY_FLAG[section_flag],) if section_flag else _OVERVIEW_SECTIONS
    sections = {name: _Section() for name in section_names}
    format_job = moab_xml.listed_job if as_xml else _JOB_FORMAT_BY_FLAG[section_flag]
    for job in _selected_jobs(session, flags, _conditions(options), _STATES_BY_FLAG[section_flag]):
        section_name, sort_key = _section_and_sort_key(job, as_xml=as_xml)
        if section_name in sections:
            if "v" in flags and not as_xml:
                job.name = job.job_id
            sections[section_name].add(job, format_job(job), sort_key)
    totals = queries.totals(session)
    if as_xml:
        _print_xml(sections, totals)
    else:
        for line in _report(section_flag, sections, totals):
            print(line)
    return 0


def _conditions(options: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Reads -u and -w. It returns the values that a job's fields may have, by field."""
    conditions: dict[str, list[str]] = {}
    for letter, value in options:
        if letter == "u":
            conditions.setdefault("user", []).extend(value.split(","))
        elif letter == "w":
            for item in value.split(","):
                kind, _, name = item.partition("=")
                field = _FIELD_BY_KIND.get(kind.lower())
                if not field or not name:
                    raise illegal("w", "give user, group, acct, class or qos, and then =NAME")
                conditions.setdefault(field, []).append(name)
    return conditions


def _selected_jobs(
    session: Session, flags: dict[str, str], conditions: dict[str, list[str]], states: str
) -> Iterator[JobStatus]:
    nodes = None
    if flags.get("p", "ALL") != "ALL":
        nodes = queries.names_in_partition(queries.nodes_without_queues(session), flags["p"])
    users = conditions.pop("user", [])  # The server applies this condition itself.
    for job in queries.jobs(session, users=users, states=states, fold="t" not in flags):
        if nodes is not None and job.host and job.host not in nodes:
            continue
        if all(getattr(job, field) in values for field, values in conditions.items()):
            yield job


def _section_and_sort_key(job: JobStatus, *, as_xml: bool) -> tuple[str, tuple[float, ...]]:
    """An empty sort key leaves the jobs in the server's order."""
    if job.ended_at is not None:
        return "completed", () if as_xml else (job.ended_at,)
    if job.started_at is not None:
        return "active", (remaining_s(job) or inf,)
    if job.blocked:
        return "blocked", ()
    return "eligible", job.order


def _print_xml(sections: dict[str, _Section], totals: Totals) -> None:
    print(moab_xml.START + moab_xml.cluster_summary(totals), end="")
    for name, section in sections.items():
        sys.stdout.writelines(moab_xml.queue_section(name, section.count, section.lines))
    print(moab_xml.END)


def _report(section_flag: str, sections: dict[str, _Section], totals: Totals) -> Iterator[str]:
    match section_flag:
        case "r":
            return _active_report(sections["active"], totals)
        case "i":
            return _idle_report(sections["eligible"], totals)
        case "b":
            return _blocked_report(sections["blocked"])
        case "c":
            return _completed_report(sections["completed"])
    return _overview(sections["active"], sections["eligible"], sections["blocked"], totals)


def _overview(active: _Section, idle: _Section, blocked: _Section, totals: Totals) -> Iterator[str]:
    waiting_titles = _OVERVIEW_TITLES.format("WCLIMIT", "QUEUETIME")
    slots = active.busy_slots
    nodes = totals.active_nodes
    yield "ACTIVE JOBS--------------------"
    yield _OVERVIEW_TITLES.format("REMAINING", "STARTTIME")
    yield from active.lines
    yield (
        f"\n{active.count:6} Active {padded_plural(active.count, 'Job')}"
        f" {slots:7} of {totals.slots:4} Processors Active ({_percent(slots, totals.slots)})"
    )
    yield f"{nodes:26} of {totals.nodes:4} Nodes Active      ({_percent(nodes, totals.nodes)})"
    yield "\nIDLE JOBS----------------------"
    yield waiting_titles
    yield from idle.lines
    yield f"\n{idle.count} Idle {padded_plural(idle.count, 'Job')}"
    yield "\nBLOCKED JOBS----------------"
    yield waiting_titles
    yield from blocked.lines
    yield (
        f"\nTotal Jobs: {active.count + idle.count + blocked.count}   Active Jobs: {active.count}"
        f"   Idle Jobs: {idle.count}   Blocked Jobs: {blocked.count}"
    )


def _active_report(active: _Section, totals: Totals) -> Iterator[str]:
    yield (
        "           JobName  S Par  Effic  XFactor  Q      User    Group    MHost Procs"
        "   Remaining            StartTime\n"
    )
    yield from active.lines
    yield (
        f"\n{active.count:3} {padded_plural(active.count, 'Job')} {active.busy_slots:7}"
        f" of {totals.slots:5} Processors Active ({_percent(active.busy_slots, totals.slots)})"
    )


def _idle_report(idle: _Section, totals: Totals) -> Iterator[str]:
    hours = idle.requested_slot_s / 3600
    yield (
        "           JobName    Priority  XFactor  Q      User    Group  Procs     WCLimit"
        "     Class      SystemQueueTime\n"
    )
    yield from idle.lines
    yield (
        f"\nJobs: {idle.count}  Total Backlog:  {hours:.2f} ProcHours"
        f"  ({hours / max(1, totals.slots):.2f} Hours)"
    )


def _blocked_report(blocked: _Section) -> Iterator[str]:
    yield "           JobName      User               Reason\n"
    yield from blocked.lines


def _completed_report(completed: _Section) -> Iterator[str]:
    yield "COMPLETED JOBS-----------------"
    yield "JOBNAME            USERNAME      STATE CCODE  PROC    WALLTIME       COMPLETIONTIME\n"
    yield from completed.lines
    yield f"\n{completed.count} Completed {padded_plural(completed.count, 'Job')}"


def _overview_line(job: JobStatus) -> str:
    length = walltime(job) if job.started_at is None else duration(remaining_s(job))
    since = date(job.started_at or job.created_at)
    name = job_label(job)
    return f"{name:18} {job.user:>8} {job.state:>10} {job.slots:5} {length:>11} {since:>20}"


def _active_line(job: JobStatus) -> str:
    efficiency = 100 * job.cpu_s / job.slots / max(1, job.used_s)
    return (
        f"{job.name:>18}  {job.state[0]} DEF {efficiency:6.2f} {job.xfactor:8.1f}"
        f" {job.qos[:2]:>2} {job.user:>9} {job.group:>8} {job.host:>8} {job.slots:5}"
        f" {duration(remaining_s(job)):>11} {date(job.started_at or 0):>20}"
    )


def _idle_line(job: JobStatus) -> str:
    qos = "-" if job.qos == "DEFAULT" else job.qos[:2]
    return (
        f"{job_label(job):>18}{'*' if job.reserved else ' '}{job.priority:11.0f}"
        f" {job.xfactor:8.1f} {qos:>2} {job.user:>9} {job.group:>8} {job.slots:6}"
        f" {walltime(job):>11} {job.queue:>9} {date(job.created_at):>20}"
    )


def _blocked_line(job: JobStatus) -> str:
    return f"{job_label(job):>18} {job.user:>9} '{job.blocked}'"


def _completed_line(job: JobStatus) -> str:
    return (
        f"{job_label(job):18} {job.user:>8} {moab_xml.moab_state(job):>10}"
        f" {moab_xml.completion_code(job):>5} {job.slots:5} {duration(job.used_s):>11}"
        f" {date(job.ended_at or 0):>20}"
    )


_JOB_FORMAT_BY_FLAG: dict[str, Callable[[JobStatus], str]] = {
    "": _overview_line,
    "r": _active_line,
    "i": _idle_line,
    "b": _blocked_line,
    "c": _completed_line,
}


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / max(1, whole):.2f}%"
