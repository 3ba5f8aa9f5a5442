"""checkjob: show a job's state, and why it waits."""

import sys
import time
from collections.abc import Iterator
from itertools import chain

from torsion.commands.common.command import Command
from torsion.commands.common.sorted_lines import SortedLines
from torsion.commands.maui import common, moab_xml
from torsion.commands.maui.formatting import (
    NONE,
    bare_reason,
    bracketed,
    date,
    duration,
    remaining_s,
    size,
    walltime,
)
from torsion.commands.pbs.job_changes import parse_with_jobs
from torsion.protocol.maui_types import JobDiagnosis, JobStatus

COMMAND = Command(
    "checkjob",
    "JOB...",
    "Shows a job as the scheduler sees it: why it waits, and when it should start.",
    {
        "v": ("", "also show the job's whole id, its use of nodes and the parts of its priority"),
        **moab_xml.XML_OPTION,
    },
    {
        "A": "qstat -f has the attributes",
        **dict.fromkeys("lnqr", "the reason shown is the real one"),
    },
)
_NODES_PER_LINE = 4


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    as_xml, words = moab_xml.take_xml_option(words)
    flags, jobs = parse_with_jobs(COMMAND, words)
    if as_xml:
        return _show_xml(jobs)

    def show(job: JobStatus, diagnosis: JobDiagnosis) -> int:
        print("\n".join(_report_lines(job, diagnosis, time.time(), verbose="v" in flags)))
        return 0

    return common.for_each_job(COMMAND, jobs, show)


def _show_xml(names: list[str]) -> int:
    """Prints one document with all the jobs that were found, after any errors."""
    xml_jobs = SortedLines()  # They need no sorting, but this keeps a long list out of memory.

    def collect(job: JobStatus, diagnosis: JobDiagnosis) -> int:
        xml_jobs.add(moab_xml.detailed_job(job, diagnosis))
        return 0

    code = common.for_each_job(COMMAND, names, collect)
    remaining = iter(xml_jobs)
    if first := next(remaining, None):
        sys.stdout.writelines(chain([moab_xml.START, first], remaining, [moab_xml.END, "\n"]))
    return code


def _report_lines(
    job: JobStatus, diagnosis: JobDiagnosis, now: float, *, verbose: bool
) -> Iterator[str]:
    yield from _summary_lines(job, now, verbose=verbose)
    yield from _request_lines(job, diagnosis, verbose=verbose)
    yield from _node_lines(job, diagnosis, verbose=verbose)
    yield from _flag_and_hold_lines(job, diagnosis)
    yield from _reservation_lines(job, diagnosis, now)
    yield from _priority_lines(job, diagnosis, verbose=verbose)
    yield from _reason_lines(job, diagnosis)
    yield ""


def _summary_lines(job: JobStatus, now: float, *, verbose: bool) -> Iterator[str]:
    whole_id = f" (RM job '{job.job_id}')" if verbose else ""
    account = f"  account:{job.account}" if job.account else ""
    queued_s = (job.started_at or job.ended_at or now) - job.created_at
    yield f"\n\nchecking job {job.name}{whole_id}"
    yield f"\nState: {job.state}"
    yield f"Creds:  user:{job.user}  group:{job.group}{account}  class:{job.queue}  qos:{job.qos}"
    yield f"WallTime: {duration(job.used_s)} of {walltime(job)}"
    yield f"SubmitTime: {date(job.created_at)}"
    yield f"  (Time Queued  Total: {duration(queued_s)}  Eligible: {duration(job.waited_s)})\n"
    if job.started_at:
        yield f"StartTime: {date(job.started_at)}"
    yield f"Total Tasks: {job.slots}\n"


def _request_lines(job: JobStatus, diagnosis: JobDiagnosis, *, verbose: bool) -> Iterator[str]:
    yield f"Req[0]  TaskCount: {job.slots}  Partition: {'DEFAULT' if job.started_at else 'ALL'}"
    yield f"Network: {NONE}  Memory >= 0  Disk >= 0  Swap >= 0"
    yield f"Opsys: {NONE}  Arch: {NONE}  Features: {bracketed(diagnosis.features)}"
    if diagnosis.memory_bytes:
        memory = size(diagnosis.memory_bytes // job.slots)
        yield f"Dedicated Resources Per Task: PROCS: 1  MEM: {memory}"
    elif verbose:
        yield "Dedicated Resources Per Task: PROCS: 1"
    per_job = [f"GPUS: {diagnosis.gpus}"] if diagnosis.gpus else []
    per_job += [f"{name}: {count}" for name, count in diagnosis.generic]
    if per_job:
        yield f"Dedicated Resources Per Job:  {'  '.join(per_job)}"
    if verbose:
        node_count = diagnosis.node_count
        yield f"NodeAccess: {'SINGLEJOB' if diagnosis.exclusive else 'SHARED'}"
        yield f"TasksPerNode: {job.slots // node_count}  NodeCount: {node_count}"


def _node_lines(job: JobStatus, diagnosis: JobDiagnosis, *, verbose: bool) -> Iterator[str]:
    if diagnosis.nodes and (job.started_at or verbose):
        yield "Allocated Nodes:" if job.started_at else "Reserved Nodes:"
        entries = [f"[{name}:{slots}]" for name, slots in diagnosis.nodes]
        for first in range(0, len(entries), _NODES_PER_LINE):
            yield "".join(entries[first : first + _NODES_PER_LINE])
    if verbose and job.started_at:
        node_of_each_slot = (name for name, slots in diagnosis.nodes for _ in range(slots))
        yield f"Task Distribution: {','.join(node_of_each_slot)}"


def _flag_and_hold_lines(job: JobStatus, diagnosis: JobDiagnosis) -> Iterator[str]:
    yield f"\n\nIWD: {NONE}  Executable:  {NONE}"
    yield f"Bypass: {diagnosis.bypassed}  StartCount: {diagnosis.starts}"
    yield "PartitionMask: [ALL]"
    job_flags = []
    if diagnosis.rerunnable:
        job_flags.append("RESTARTABLE")
    if diagnosis.exclusive:
        job_flags.append("DEDICATEDNODE")
    yield f"Flags:       {' '.join(job_flags) or NONE}\n"
    if diagnosis.deferral:
        yield f"job is deferred.  Reason:  RMFailure  ({diagnosis.deferral})"
    if diagnosis.holds and not job.ended_at:
        yield f"Holds:    {'  '.join(diagnosis.holds)}"


def _reservation_lines(job: JobStatus, diagnosis: JobDiagnosis, now: float) -> Iterator[str]:
    """Maui shows a reservation both for a running job and for one whose start is reserved."""
    if job.started_at and job.state != "Suspended":
        start = job.started_at
    elif job.reserved and diagnosis.start:
        start = diagnosis.start
    else:
        return
    if job.ended_at:
        return
    until_end_s = remaining_s(job)
    if until_end_s:
        until_end_s += max(0, start - now)
    times = f"{duration(start - now)} -> {duration(until_end_s)}  Duration: {walltime(job)}"
    yield f"Reservation '{job.name}' ({times})"


def _priority_lines(job: JobStatus, diagnosis: JobDiagnosis, *, verbose: bool) -> Iterator[str]:
    yield f"PE:  {diagnosis.equivalents:.2f}  StartPriority:  {job.priority:.0f}"
    if verbose and diagnosis.parts and not (job.started_at or job.ended_at):
        factors = "  ".join(f"{part.factor}: {part.weighted:.1f}" for part in diagnosis.parts)
        yield f"Priority Factors:  {factors}"


def _reason_lines(job: JobStatus, diagnosis: JobDiagnosis) -> Iterator[str]:
    reason = bare_reason(diagnosis)
    if job.started_at or job.ended_at or job.state == "Running":
        if reason:
            yield f"Messages:  {reason}"
    elif job.blocked:
        state = "" if job.state == "Idle" else f"non-idle state '{job.state}': "
        yield f"cannot select job {job.name} for partition DEFAULT ({state}{reason})\n"
    else:
        yield f"job cannot run in partition DEFAULT ({reason})\n"
