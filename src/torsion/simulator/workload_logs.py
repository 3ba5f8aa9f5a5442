"""Logs of past jobs: the Standard Workload Format, and TORQUE's accounting records.

A log that is not one raises ValueError, which names the line.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.node_maxima import MOST_SLOTS
from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.pbs import errors, resources

_SWF_FIELDS = 18
_LONGEST_S = 2**32
_HEADER = re.compile(r";\s*(MaxProcs|MaxNodes|UnixStartTime)\s*:\s*([0-9]{1,10})\b", re.IGNORECASE)
_RECORD = re.compile(r"[0-9/]+ [0-9:]+;(\w);[^;]*;(.*)")
_NUMBER = re.compile(r"[0-9/]+ [0-9:]+;\w;([0-9]{1,17})[.;\[-]")
_CORES = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?(?:\*([0-9]{1,6}))?")
_SIZING = ("nodes", "ncpus", "procs", "select", "place", "walltime", "naccesspolicy")


class LoggedJob(NamedTuple):
    submitted_at: int
    run_s: int
    shape: RequestGroup


class WorkloadLog:
    def __init__(self) -> None:
        self.jobs: list[LoggedJob] = []
        self.slots = 0  # Of a machine that is one pool of processors, if the log says.
        self.nodes: dict[str, int] = {}  # Or else the slots of each node.
        self.began_at = 0
        self.exact_walltimes = False  # The log has no requested times.
        self.dropped: Counter[str] = Counter()  # How many records, by reason.
        self._shapes: dict[RequestGroup, RequestGroup] = {}

    def add(self, submitted_at: int, run_s: int, shape: RequestGroup) -> None:
        run_s = min(run_s, shape.request.walltime_s or run_s)
        self.jobs.append(LoggedJob(submitted_at, run_s, self._shapes.setdefault(shape, shape)))


def is_accounting(line: str) -> bool:
    return bool(_RECORD.match(line))


def read_swf(lines: Iterable[str]) -> WorkloadLog:
    """If no job has a requested time, as in many older logs, each asks for its runtime."""
    trace, header, unbounded = WorkloadLog(), dict[str, int](), list[LoggedJob]()
    for number, line in enumerate(lines, 1):
        fields = line.split()
        if not fields or fields[0].startswith(";"):
            if match := _HEADER.match(line.strip()):
                header.setdefault(match[1].lower(), int(match[2]))
            continue
        try:
            numbers = [round(float(field)) for field in fields[:_SWF_FIELDS]]
            submitted_at, _, run_s, used, _, _, asked, walltime_s, _, _, user = numbers[1:12]
        except (ValueError, OverflowError):
            raise ValueError(
                f"line {number} is not {_SWF_FIELDS} numbers: {line.strip()[:80]!r}"
            ) from None
        if max(submitted_at, run_s, walltime_s) > _LONGEST_S:
            raise ValueError(
                f"line {number} has a time of more than a century: {line.strip()[:80]!r}"
            )
        group, _, queue = (*numbers[12:15], -1, -1, -1)[:3]
        slots = asked if asked > 0 else used
        if submitted_at < 0 or run_s <= 0 or slots <= 0:
            trace.dropped["with no submit time, runtime or size"] += 1
            continue
        asked_s = walltime_s if walltime_s > 0 else run_s
        request = ResourceRequest((Chunk(slots, scattered=False),), walltime_s=asked_s)
        names = (str(user), str(group) * (group >= 0), "", str(queue) if queue >= 0 else "batch")
        if walltime_s > 0:
            trace.add(submitted_at, run_s, RequestGroup(*names, request))
        else:
            unbounded.append(LoggedJob(submitted_at, run_s, RequestGroup(*names, request)))
    if unbounded and trace.jobs:
        trace.dropped["with no requested time"] = len(unbounded)
    elif unbounded:
        trace.exact_walltimes = True
        for job in unbounded:
            trace.add(*job)
    trace.slots = header.get("maxprocs") or header.get("maxnodes", 0)
    trace.began_at = header.get("unixstarttime", 0)
    trace.jobs = [
        job._replace(submitted_at=job.submitted_at + trace.began_at) for job in trace.jobs
    ]
    return trace


def job_number(line: str) -> int:
    """That of an accounting record, or -1."""
    return int(match[1]) if (match := _NUMBER.match(line)) else -1


def read_accounting(lines: Iterable[str], *, as_they_ran: bool = False) -> WorkloadLog:
    """Its nodes are those that jobs ran on, each as large as the highest core that was used.

    With `as_they_ran`, each run counts, in full, and as submitted when it started.
    """
    trace = WorkloadLog()
    for line in lines:
        if not (match := _RECORD.match(line)):
            trace.dropped["in no known form"] += bool(line.strip())
        elif match[1] == "E" or (as_they_ran and match[1] == "R" and "end=" in match[2]):
            fields = dict(word.partition("=")[::2] for word in match[2].split())
            if as_they_ran:
                fields["etime"] = fields.get("start", "")
                fields.pop("Resource_List.walltime", None)  # A site may have let jobs overrun.
            try:
                _take_end(trace, fields)
            except (KeyError, ValueError):
                trace.dropped["of jobs that never ran, or that lack times or hosts"] += 1
    trace.dropped = +trace.dropped
    return trace


def _take_end(trace: WorkloadLog, fields: dict[str, str]) -> None:
    started_at, ended_at = int(fields["start"]), int(fields["end"])
    submitted_at = int(fields.get("etime") or 0) or int(fields.get("qtime") or fields["ctime"])
    if not (0 < started_at <= ended_at < _LONGEST_S and 0 < submitted_at < _LONGEST_S):
        raise ValueError
    used: Counter[str] = Counter()
    for part in fields["exec_host"].split("+"):
        host, _, cores = part.partition("/")
        for match in _CORES.finditer(cores or "0"):
            first, last = int(match[1]), int(match[2] or match[1])
            used[host] += (last - first + 1) * int(match[3] or 1)
            trace.nodes[host] = min(MOST_SLOTS, max(trace.nodes.get(host, 0), last + 1, used[host]))
    if not used or min(used.values()) < 1:
        raise ValueError
    asked = {name: fields[key] for name in _SIZING if (key := f"Resource_List.{name}") in fields}
    names = (
        fields["user"],
        fields.get("group", ""),
        fields.get("account", ""),
        fields.get("queue", "batch"),
    )
    request = _request(asked, used)
    trace.add(submitted_at, max(1, ended_at - started_at), RequestGroup(*names, request))


def _request(asked: dict[str, str], used: Counter[str]) -> ResourceRequest:
    """As it was asked for, if that agrees with what it got. The log has no features or memory."""
    got = tuple(Chunk(count, slots) for slots, count in sorted(Counter(used.values()).items()))
    try:
        walltime = resources.normalized({"walltime": asked.pop("walltime", "0")})
        walltime_s = resources.to_request(walltime).walltime_s
    except errors.PbsError:
        raise ValueError from None
    try:
        request = resources.to_request(resources.normalized(asked))
    except errors.PbsError:
        request = ResourceRequest(got)
    pieces = sum(chunk.count for chunk in request.chunks if chunk.scattered)
    scattered = pieces <= len(used)
    plain = tuple(
        Chunk(it.count, it.slots, scattered=it.scattered and scattered) for it in request.chunks
    )
    return replace(
        request, chunks=plain if request.slots == used.total() else got, walltime_s=walltime_s
    )
