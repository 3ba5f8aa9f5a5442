"""Jobs in the XML of Moab's showq and checkjob, which workflow tools and portals parse."""

import time
from collections.abc import Iterable, Iterator, Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from torsion.pbs.escaping import one_line
from torsion.pbs.exit_status import DELETED
from torsion.protocol.maui_types import JobStatus, Totals

OPTION = {"-xml": ("", "in Moab's XML, as does --format=xml")}
# Some clients join two documents, so there is no declaration.
START, END = "<Data>", "</Data>"
_SPELLINGS = ("--xml", "--format=xml")
_NO_WALLTIME_S = 100 * 24 * 3600 - 1
_CLUSTER_COUNTS = (
    *("ActiveNodes", "AllocProcs", "ConfigNodes", "IdleNodes", "IdleProcs", "UpNodes"),
    "UpProcs",
)


def take_option(words: list[str]) -> tuple[bool, list[str]]:
    """Returns whether the words ask for XML, and the other words."""
    others = [word for word in words if word.lower() not in _SPELLINGS]
    return len(others) < len(words), others


def cluster(totals: Totals) -> str:
    """What comes first within showq's document."""
    counts = (
        *(totals.active_nodes, totals.taken_slots, totals.configured_nodes),
        *(totals.nodes - totals.active_nodes, max(0, totals.slots - totals.taken_slots)),
        *(totals.nodes, totals.slots),
    )
    local = {f"Local{name}": count for name, count in zip(_CLUSTER_COUNTS, counts, strict=True)}
    remote = {f"Remote{name}": 0 for name in _CLUSTER_COUNTS}
    element = _element("cluster", {**local, **remote, "time": int(time.time())})
    return f"<Object>queue</Object>{_text(element)}"


def queue(option: str, count: int, jobs: Iterable[str]) -> Iterator[str]:
    """`option` is Moab's word: active, eligible, blocked or completed."""
    yield f'<queue count="{count}" option="{option}">'
    yield from jobs
    yield "</queue>"


def listed_job(job: JobStatus) -> str:
    return _text(_element("job", _attributes(job)))


def detailed_job(job: JobStatus) -> str:
    assert job.diagnosis is not None
    facts = job.diagnosis
    nodes = ",".join(f"{name}:{slots}" for name, slots in facts.nodes if job.started_at)
    details = {"AllocNodeList": nodes, "Bypass": facts.bypassed, "StartCount": facts.starts}
    element = _element("job", _attributes(job) | details)
    request = {
        "AllocNodeList": nodes,
        "ReqNodeFeature": ",".join(facts.features),
        "ReqProcPerTask": 1,
        "TCReqMin": job.slots,
        "NCReqMin": facts.node_count,
    }
    element.append(_element("req", request))
    if facts.reason:
        SubElement(element, "Messages").append(_element("message", {"MSG": facts.reason}))
    return _text(element)


def state_of(job: JobStatus) -> str:
    """Moab says which hold a job has, and whether it was deleted."""
    if job.state == "Hold" and job.holds:
        return f"{job.holds[0]}Hold"
    if job.ended_at and job.exit_status in (None, DELETED):
        return "Removed"
    return job.state


def completion_code(job: JobStatus) -> str:
    return "CNCLD" if job.exit_status is None else str(job.exit_status)


def _attributes(job: JobStatus) -> dict[str, object]:
    attributes: dict[str, object] = {
        "Account": job.account,
        "Class": job.queue,
        "DRMJID": job.job_id,
        "EEDuration": int(job.waited_s),
        "GJID": job.name,
        "Group": job.group,
        "JobID": job.name,
        "JobName": job.title,
        "QOS": "" if job.qos == "DEFAULT" else job.qos,
        "ReqAWDuration": job.walltime_s or _NO_WALLTIME_S,
        "ReqNodes": job.node_count,
        "ReqProcs": job.slots,
        "StartPriority": round(job.priority),
        "StartTime": int(job.started_at or 0),
        "State": state_of(job),
        "SubmissionTime": int(job.created_at),
        "User": job.user,
    }
    if job.started_at:
        attributes |= {
            "AWDuration": int(job.used_s),
            "MasterHost": job.host,
            "RunPriority": round(job.priority),
            "StatPSDed": f"{job.slots * job.used_s:f}",
            "StatPSUtl": f"{job.cpu_s:f}",
        }
    if job.ended_at:
        attributes |= {"CompletionCode": completion_code(job), "CompletionTime": int(job.ended_at)}
    if job.count > 1:
        attributes["Elements"] = job.count
    if job.blocked:
        reason = "State" if job.state != "Idle" else "Policy"
        attributes |= {"BlockReason": reason, "Description": job.blocked}
    return attributes


def _element(tag: str, attributes: Mapping[str, object]) -> Element:
    """As in Moab, attributes are sorted, and empty ones are left out."""
    texts = {name: one_line(str(attributes[name])) for name in sorted(attributes)}
    return Element(tag, {name: text for name, text in texts.items() if text})


def _text(element: Element) -> str:
    """Some clients search for `</job>`, so even an empty element has its end tag."""
    return tostring(element, short_empty_elements=False).decode("ascii")
