"""checkjob: a job's state, and why it waits."""

import sys
import time
from collections.abc import Iterator
from itertools import chain

from torsion.commands.common.command import Command
from torsion.commands.common.sorted_lines import SortedLines
from torsion.commands.maui import common, moab_xml
from torsion.commands.maui.common import NONE, date, duration
from torsion.commands.pbs.job_changes import parse_with_jobs
from torsion.protocol.maui_types import JobDiagnosis, JobStatus

COMMAND = Command(
    "checkjob",
    "JOB...",
    "Shows a job as the scheduler sees it: why it waits, and when it should start.",
    {
        "v": ("", "also show its whole id, its use of nodes and the parts of its priority"),
        **moab_xml.OPTION,
    },
    {
        "A": "qstat -f has the attributes",
        **dict.fromkeys("lnqr", "the reason shown is the real one"),
    },
)
_NODES_ON_A_LINE = 4


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    as_xml, words = moab_xml.take_option(words)
    flags, jobs = parse_with_jobs(COMMAND, words)
    if as_xml:
        return _show_xml(jobs)

    def show(job: JobStatus) -> int:
        assert job.diagnosis is not None
        print("\n".join(_lines(job, job.diagnosis, time.time(), verbose="v" in flags)))
        return 0

    return common.for_each_job(COMMAND, jobs, show)


def _show_xml(names: list[str]) -> int:
    """One document has all the jobs that were found. It comes after any errors."""
    elements = SortedLines()

    def keep(job: JobStatus) -> int:
        elements.add(moab_xml.detailed_job(job))
        return 0

    code = common.for_each_job(COMMAND, names, keep)
    remaining = iter(elements)
    if first := next(remaining, None):
        sys.stdout.writelines(chain([moab_xml.START, first], remaining, [moab_xml.END, "\n"]))
    return code


def _lines(job: JobStatus, facts: JobDiagnosis, now: float, *, verbose: bool) -> Iterator[str]:
    started_at, until = job.started_at, job.ended_at or now
    account = f"  account:{job.account}" * bool(job.account)
    queued_s = (started_at or until) - job.created_at
    yield f"\n\nchecking job {job.name}" + f" (RM job '{job.job_id}')" * verbose
    yield f"\nState: {job.state}"
    yield f"Creds:  user:{job.user}  group:{job.group}{account}  class:{job.queue}  qos:{job.qos}"
    yield f"WallTime: {duration(job.used_s)} of {common.walltime(job)}"
    yield f"SubmitTime: {date(job.created_at)}"
    yield f"  (Time Queued  Total: {duration(queued_s)}  Eligible: {duration(job.waited_s)})\n"
    if started_at:
        yield f"StartTime: {date(started_at)}"
    yield f"Total Tasks: {job.slots}\n"
    yield from _request(job, facts, verbose=verbose)
    yield f"\n\nIWD: {NONE}  Executable:  {NONE}"
    yield f"Bypass: {facts.bypassed}  StartCount: {facts.starts}"
    yield "PartitionMask: [ALL]"
    flags = ["RESTARTABLE"] * facts.rerunnable + ["DEDICATEDNODE"] * facts.exclusive
    yield f"Flags:       {' '.join(flags) or NONE}\n"
    if facts.deferral:
        yield f"job is deferred.  Reason:  RMFailure  ({facts.deferral})"
    if facts.holds and not job.ended_at:
        yield f"Holds:    {'  '.join(facts.holds)}"
    runs = started_at and job.state != "Suspended"
    start = started_at if runs else facts.start if job.reserved else None
    if start and not job.ended_at:
        left_s = common.remaining_s(job)
        end_s = left_s and left_s + max(0, start - now)
        times = f"{duration(start - now)} -> {duration(end_s)}  Duration: {common.walltime(job)}"
        yield f"Reservation '{job.name}' ({times})"
    yield f"PE:  {facts.equivalents:.2f}  StartPriority:  {job.priority:.0f}"
    if verbose and facts.parts and not (started_at or job.ended_at):
        parts = "  ".join(f"{part.factor}: {part.weighted:.1f}" for part in facts.parts)
        yield f"Priority Factors:  {parts}"
    yield from _verdict(job, facts)
    yield ""


def _request(job: JobStatus, facts: JobDiagnosis, *, verbose: bool) -> Iterator[str]:
    yield f"Req[0]  TaskCount: {job.slots}  Partition: {'DEFAULT' if job.started_at else 'ALL'}"
    yield f"Network: {NONE}  Memory >= 0  Disk >= 0  Swap >= 0"
    yield f"Opsys: {NONE}  Arch: {NONE}  Features: {common.bracketed(facts.features)}"
    if verbose or facts.memory_bytes:
        memory = f"  MEM: {common.size(facts.memory_bytes // job.slots)}" * bool(facts.memory_bytes)
        yield f"Dedicated Resources Per Task: PROCS: 1{memory}"
    if counted := [("GPUS", facts.gpus)] * bool(facts.gpus) + facts.counted:
        yield "Dedicated Resources Per Job:  " + "  ".join(
            f"{it}: {count}" for it, count in counted
        )
    if verbose:
        yield f"NodeAccess: {'SINGLEJOB' if facts.exclusive else 'SHARED'}"
        yield f"TasksPerNode: {job.slots // facts.node_count}  NodeCount: {facts.node_count}"
    if facts.nodes and (job.started_at or verbose):
        yield "Allocated Nodes:" if job.started_at else "Reserved Nodes:"
        shares = [f"[{name}:{slots}]" for name, slots in facts.nodes]
        for first in range(0, len(shares), _NODES_ON_A_LINE):
            yield "".join(shares[first : first + _NODES_ON_A_LINE])
    if verbose and job.started_at:
        yield "Task Distribution: " + ",".join(
            name for name, slots in facts.nodes for _ in range(slots)
        )


def _verdict(job: JobStatus, facts: JobDiagnosis) -> Iterator[str]:
    reason = facts.reason.removeprefix("Not Running: ")
    if job.started_at or job.ended_at or job.state == "Running":
        yield from [f"Messages:  {reason}"] * bool(reason)
    elif job.blocked:
        state = f"non-idle state '{job.state}': " * (job.state != "Idle")
        yield f"cannot select job {job.name} for partition DEFAULT ({state}{reason})\n"
    else:
        yield f"job cannot run in partition DEFAULT ({reason})\n"
