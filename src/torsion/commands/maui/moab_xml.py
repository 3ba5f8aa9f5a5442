"""Jobs in the XML of Moab's showq and checkjob, which workflow tools and portals parse."""

import time
from collections.abc import Iterable, Iterator, Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from torsion.pbs.escaping import one_line
from torsion.pbs.exit_status import DELETED
from torsion.protocol.maui_types import JobDiagnosis, JobStatus, Totals

# This entry is only for the help. `take_xml_option` reads the option.
XML_OPTION = {"-xml": ("", "print Moab's XML; --format=xml does the same")}
# Some clients concatenate two documents, so there is no XML declaration.
START = "<Data>"
END = "</Data>"
_XML_OPTION_SPELLINGS = ("--xml", "--format=xml")
# The walltime that is shown for a job that has none.
_UNLIMITED_WALLTIME_S = 100 * 24 * 3600 - 1


def take_xml_option(words: list[str]) -> tuple[bool, list[str]]:
    """Returns whether the words ask for XML, and the other words."""
    others = [word for word in words if word.lower() not in _XML_OPTION_SPELLINGS]
    return len(others) < len(words), others


def cluster_summary(totals: Totals) -> str:
    """The elements with which showq's document begins."""
    counts = {
        "ActiveNodes": totals.active_nodes,
        "AllocProcs": totals.taken_slots,
        "ConfigNodes": totals.configured_nodes,
        "IdleNodes": totals.nodes - totals.active_nodes,
        "IdleProcs": max(0, totals.slots - totals.taken_slots),
        "UpNodes": totals.nodes,
        "UpProcs": totals.slots,
    }
    attributes = {"time": int(time.time())}
    for name, count in counts.items():
        attributes[f"Local{name}"] = count
        attributes[f"Remote{name}"] = 0
    return f"<Object>queue</Object>{_serialised(_element('cluster', attributes))}"


def queue_section(name: str, count: int, jobs: Iterable[str]) -> Iterator[str]:
    """Yields one section of showq's document. It is active, eligible, blocked or completed."""
    yield f'<queue count="{count}" option="{name}">'
    yield from jobs
    yield "</queue>"


def listed_job(job: JobStatus) -> str:
    """A job as showq lists it."""
    return _serialised(_element("job", _job_attributes(job)))


def detailed_job(job: JobStatus, diagnosis: JobDiagnosis) -> str:
    """A job as checkjob shows it."""
    allocated = diagnosis.nodes if job.started_at else []
    nodes = ",".join(f"{name}:{slots}" for name, slots in allocated)
    details = {"AllocNodeList": nodes, "Bypass": diagnosis.bypassed, "StartCount": diagnosis.starts}
    element = _element("job", _job_attributes(job) | details)
    request = {
        "AllocNodeList": nodes,
        "ReqNodeFeature": ",".join(diagnosis.features),
        "ReqProcPerTask": 1,
        "TCReqMin": job.slots,
        "NCReqMin": diagnosis.node_count,
    }
    element.append(_element("req", request))
    if diagnosis.reason:
        SubElement(element, "Messages").append(_element("message", {"MSG": diagnosis.reason}))
    return _serialised(element)


def moab_state(job: JobStatus) -> str:
    """The job's state in Moab's words, which tell which hold it has and whether it was deleted."""
    if job.state == "Hold" and job.holds:
        return f"{job.holds[0]}Hold"
    if job.ended_at and job.exit_status in (None, DELETED):
        return "Removed"
    return job.state


def completion_code(job: JobStatus) -> str:
    return "CNCLD" if job.exit_status is None else str(job.exit_status)


def _job_attributes(job: JobStatus) -> dict[str, object]:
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
        "ReqAWDuration": job.walltime_s or _UNLIMITED_WALLTIME_S,
        "ReqNodes": job.node_count,
        "ReqProcs": job.slots,
        "StartPriority": round(job.priority),
        "StartTime": int(job.started_at or 0),
        "State": moab_state(job),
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
        reason = "Policy" if job.state == "Idle" else "State"
        attributes |= {"BlockReason": reason, "Description": job.blocked}
    return attributes


def _element(tag: str, attributes: Mapping[str, object]) -> Element:
    """Makes an element. As in Moab, its attributes are sorted, and empty ones are left out."""
    texts = {name: one_line(str(attributes[name])) for name in sorted(attributes)}
    return Element(tag, {name: text for name, text in texts.items() if text})


def _serialised(element: Element) -> str:
    # Some clients search for `</job>`, so even an empty element has its end tag.
    return tostring(element, short_empty_elements=False).decode("ascii")
