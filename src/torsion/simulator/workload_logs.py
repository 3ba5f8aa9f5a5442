"""Reads logs of past jobs: the Standard Workload Format (SWF), and TORQUE's accounting records."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.node_maxima import MAX_SLOTS
from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.pbs import errors, resources

_MAX_TIME_S = 2**32
_SWF_FIELD_COUNT = 18
_SWF_HEADER = re.compile(
    r";\s*(MaxProcs|MaxNodes|UnixStartTime)\s*:\s*([0-9]{1,10})\b", re.IGNORECASE
)
# An accounting record's type and its fields.
_RECORD = re.compile(r"[0-9/]+ [0-9:]+;(\w);[^;]*;(.*)")
_RECORD_JOB_NUMBER = re.compile(r"[0-9/]+ [0-9:]+;\w;([0-9]{1,17})[.;\[-]")
# The cores of one host in `exec_host`: `2`, `0-3` or `0*4`.
_CORES = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?(?:\*([0-9]{1,6}))?")
_SIZE_RESOURCES = ("nodes", "ncpus", "procs", "select", "place", "walltime", "naccesspolicy")


class LoggedJob(NamedTuple):
    """One job of a log."""

    submitted_at: int
    run_s: int
    request_group: RequestGroup


class WorkloadLog:
    """The jobs of a log, and what the log says about the machine that they ran on."""

    def __init__(self) -> None:
        self.jobs: list[LoggedJob] = []
        self.slots = 0  # The size of a machine that is one pool of processors, if the log gives it.
        self.nodes: dict[str, int] = {}  # Otherwise, the slots of each node.
        self.began_at = 0
        self.exact_walltimes = False  # The log has no requested times, so runtimes stand for them.
        self.dropped: Counter[str] = Counter()  # How many records were left out, by reason.
        self._interned: dict[RequestGroup, RequestGroup] = {}

    def add(self, submitted_at: int, run_s: int, request_group: RequestGroup) -> None:
        """Adds a job, with its runtime cut off at its walltime."""
        run_s = min(run_s, request_group.request.walltime_s or run_s)
        request_group = self._interned.setdefault(request_group, request_group)
        self.jobs.append(LoggedJob(submitted_at, run_s, request_group))


class _SwfRecord(NamedTuple):
    """The fields of an SWF line that matter here. -1 stands for an unknown value."""

    submitted_at: int
    run_s: int
    slots: int
    walltime_s: int
    user: int
    group: int
    queue: int


def read_swf(lines: Iterable[str]) -> WorkloadLog:
    """Reads an SWF log. A line that is not in that format raises ValueError, which names it.

    If no job has a requested time, as in many older logs, each job asks for its runtime.
    """
    log = WorkloadLog()
    header: dict[str, int] = {}
    without_walltime: list[LoggedJob] = []
    for line_number, line in enumerate(lines, 1):
        text = line.strip()
        if not text or text.startswith(";"):
            if match := _SWF_HEADER.match(text):
                header.setdefault(match[1].lower(), int(match[2]))
            continue
        record = _parse_swf_line(text, line_number)
        if record.submitted_at < 0 or record.run_s <= 0 or record.slots <= 0:
            log.dropped["with no submit time, runtime or size"] += 1
        elif record.walltime_s > 0:
            log.add(record.submitted_at, record.run_s, _swf_request_group(record))
        else:
            job = LoggedJob(record.submitted_at, record.run_s, _swf_request_group(record))
            without_walltime.append(job)
    if without_walltime and log.jobs:
        log.dropped["with no requested time"] = len(without_walltime)
    elif without_walltime:
        log.exact_walltimes = True
        for job in without_walltime:
            log.add(*job)
    log.slots = header.get("maxprocs") or header.get("maxnodes", 0)
    log.began_at = header.get("unixstarttime", 0)
    log.jobs = [job._replace(submitted_at=job.submitted_at + log.began_at) for job in log.jobs]
    return log


def _parse_swf_line(text: str, line_number: int) -> _SwfRecord:
    try:
        numbers = [round(float(field)) for field in text.split()[:_SWF_FIELD_COUNT]]
        required = numbers[1:12]
        submitted_at, _, run_s, used_slots, _, _, asked_slots, walltime_s, _, _, user = required
    except (ValueError, OverflowError):
        problem = f"is not {_SWF_FIELD_COUNT} numbers"
        raise ValueError(f"line {line_number} {problem}: {text[:80]!r}") from None
    if max(submitted_at, run_s, walltime_s) > _MAX_TIME_S:
        raise ValueError(f"line {line_number} has a time of more than a century: {text[:80]!r}")
    # A line may lack its last fields.
    group = numbers[12] if len(numbers) > 12 else -1
    queue = numbers[14] if len(numbers) > 14 else -1
    slots = asked_slots if asked_slots > 0 else used_slots
    return _SwfRecord(submitted_at, run_s, slots, walltime_s, user, group, queue)


def _swf_request_group(record: _SwfRecord) -> RequestGroup:
    walltime_s = record.walltime_s if record.walltime_s > 0 else record.run_s
    request = ResourceRequest((Chunk(record.slots, scattered=False),), walltime_s=walltime_s)
    group = str(record.group) if record.group >= 0 else ""
    queue = str(record.queue) if record.queue >= 0 else "batch"
    return RequestGroup(str(record.user), group, "", queue, request)


def is_accounting(line: str) -> bool:
    return bool(_RECORD.match(line))


def job_number(line: str) -> int:
    """Returns the job number of an accounting record, or -1 if the line has none."""
    match = _RECORD_JOB_NUMBER.match(line)
    return int(match[1]) if match else -1


def read_accounting(lines: Iterable[str], *, as_they_ran: bool = False) -> WorkloadLog:
    """Reads TORQUE's accounting records, and leaves out those that it cannot use.

    The log's nodes are those that jobs ran on, each as large as the highest core that was used.
    With `as_they_ran`, every run counts, for its whole length, as submitted when it started.
    """
    log = WorkloadLog()
    for line in lines:
        match = _RECORD.match(line)
        if match is None:
            if line.strip():
                log.dropped["in no known form"] += 1
            continue
        kind, text = match.groups()
        is_finished_rerun = as_they_ran and kind == "R" and "end=" in text
        if kind != "E" and not is_finished_rerun:
            continue
        fields = dict(word.partition("=")[::2] for word in text.split())
        if as_they_ran:
            fields["etime"] = fields.get("start", "")
            fields.pop("Resource_List.walltime", None)  # A site may have let jobs overrun.
        try:
            _add_ended_job(log, fields)
        except (KeyError, ValueError):
            log.dropped["of jobs that never ran, or that lack times or hosts"] += 1
    return log


def _add_ended_job(log: WorkloadLog, fields: dict[str, str]) -> None:
    """Adds the job and its nodes. It raises KeyError or ValueError if the record is unusable."""
    started_at = int(fields["start"])
    ended_at = int(fields["end"])
    submitted_at = int(fields.get("etime") or 0) or int(fields.get("qtime") or fields["ctime"])
    if not (0 < started_at <= ended_at < _MAX_TIME_S and 0 < submitted_at < _MAX_TIME_S):
        raise ValueError("the times are impossible")
    slots_by_host = _read_exec_host(log, fields["exec_host"])
    if not slots_by_host or min(slots_by_host.values()) < 1:
        raise ValueError("the job has no cores")
    asked = {
        name: fields[f"Resource_List.{name}"]
        for name in _SIZE_RESOURCES
        if f"Resource_List.{name}" in fields
    }
    request_group = RequestGroup(
        fields["user"],
        fields.get("group", ""),
        fields.get("account", ""),
        fields.get("queue", "batch"),
        _logged_request(asked, slots_by_host),
    )
    log.add(submitted_at, max(1, ended_at - started_at), request_group)


def _read_exec_host(log: WorkloadLog, exec_host: str) -> Counter[str]:
    """Returns the job's slots on each host, and makes the log's nodes large enough for them."""
    slots_by_host: Counter[str] = Counter()
    for entry in exec_host.split("+"):
        host, _, cores = entry.partition("/")
        for match in _CORES.finditer(cores or "0"):
            first = int(match[1])
            last = int(match[2] or match[1])
            slots_by_host[host] += (last - first + 1) * int(match[3] or 1)
            node_slots = max(log.nodes.get(host, 0), last + 1, slots_by_host[host])
            log.nodes[host] = min(MAX_SLOTS, node_slots)
    return slots_by_host


def _logged_request(asked: dict[str, str], slots_by_host: Counter[str]) -> ResourceRequest:
    """Returns what the job asked for if that agrees with what it got, and otherwise what it got.

    Features and memory are left out, because the log does not say which nodes have them.
    """
    hosts_by_slots = Counter(slots_by_host.values())
    got = tuple(Chunk(count, slots) for slots, count in sorted(hosts_by_slots.items()))
    try:
        walltime = resources.normalized({"walltime": asked.pop("walltime", "0")})
        walltime_s = resources.to_request(walltime).walltime_s
    except errors.PbsError:
        raise ValueError("the walltime is malformed") from None
    try:
        request = resources.to_request(resources.normalized(asked))
    except errors.PbsError:
        request = ResourceRequest(got)
    if request.slots != slots_by_host.total():
        return replace(request, chunks=got, walltime_s=walltime_s)
    # The site's scheduler may have packed pieces that asked for a node each.
    scattered_pieces = sum(chunk.count for chunk in request.chunks if chunk.scattered)
    was_scattered = scattered_pieces <= len(slots_by_host)
    chunks = tuple(
        Chunk(chunk.count, chunk.slots, scattered=chunk.scattered and was_scattered)
        for chunk in request.chunks
    )
    return replace(request, chunks=chunks, walltime_s=walltime_s)
