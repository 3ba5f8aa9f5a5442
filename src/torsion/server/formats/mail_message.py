"""A message about a job, in TORQUE's words."""

import re
from email import policy
from email.header import Header
from email.message import EmailMessage
from typing import NamedTuple

from torsion.model.changes import HistoryEvent
from torsion.model.job import Job, JobSpec
from torsion.model.run import Run
from torsion.pbs.escaping import one_line
from torsion.rules.jobs import mail_events
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.server.formats.qstat_attributes import exec_host, resources_used, stream_paths
from torsion.server.queries.job_view import job_name

_HEADLINES = {
    mail_events.BEGUN: ("begun", "Begun execution"),
    mail_events.ENDED: ("ended", "Execution terminated"),
    mail_events.ABORTED: ("aborted", "Aborted by PBS Server "),
}
_POLICY = policy.default.clone(max_line_length=998, refold_source="none", utf8=True)
_LONGEST_PLAIN_SUBJECT = 900


class Mail(NamedTuple):
    recipients: list[str]
    message: bytes


def compose(
    cluster: Cluster, entry: HistoryEvent, job: Job, spec: JobSpec, run: Run | None
) -> Mail:
    server, point = cluster.server, entry.detail[0]
    job_id, name = cluster.job_id(job, entry.element), job_name(spec.name, entry.element)
    outcome = None if point == mail_events.BEGUN else run.outcome if run else job.outcome
    hosts = exec_host(run.allotments) if run else ""
    used = [f"{it}={text}" for it, text in resources_used(cluster, run)] if run and outcome else []
    status = [f"Exit_status={outcome.exit_status}"] if outcome and (run or job.starts) else []
    troubles = (
        output_location.describe_troubles(job.array) if job.array and outcome and not run else ""
    )
    details = [*filter(None, [one_line(entry.detail[1:]), troubles]), *status, *used]
    output, error = stream_paths(cluster, spec, entry.element)
    lines = [
        f"PBS Job Id: {job_id}",
        f"Job Name:   {name}",
        *([f"Exec host:  {hosts}"] if hosts else []),
        _HEADLINES[point][1],
        *details,
        f"Error_Path: {error}",
        f"Output_Path: {output}",
    ]
    fields = {
        "%i": job_id,
        "%j": name,
        "%h": hosts,
        "%d": "\n".join(details),
        "%%": "%",
        "%r": _HEADLINES[point][0],
        "%m": _HEADLINES[point][1],
        "%u": " ".join(used),
        "%R": " ".join(f"{resource}={text}" for resource, text in spec.resources.items()),
        "%w": one_line(spec.work_dir),
        "%o": spec.user,
        "%q": job.shape.queue,
        "\\n": "\n",
        "\\t": "\t",
    }

    def filled(form: str) -> str:
        return re.sub(r"[%\\].", lambda match: fields.get(match[0], match[0]), form)

    domain = server.mail_domain or spec.submit_host
    recipients = [
        address if "@" in address else f"{address}@{domain}"
        for address in spec.mail_users or (spec.user,)
    ]
    body = filled(server.mail_body_fmt) if server.mail_body_fmt else "\n".join(lines)
    subject = filled(server.mail_subject_fmt or "PBS JOB %i")
    return Mail(recipients, as_message(recipients, subject, body))


def as_message(recipients: list[str], subject: str, body: str) -> bytes:
    subject = " ".join(subject.split())
    if not subject.isascii() or "=?" in subject or len(subject) > _LONGEST_PLAIN_SUBJECT:
        subject = Header(subject, "utf-8", header_name="Subject").encode()
    message = EmailMessage(_POLICY)
    # Raw, or the library would decode a user's `=?utf-8?q?=0A?=` and fail on odd addresses.
    message.set_raw("To", ",\n ".join(recipients))
    message.set_raw("Subject", subject)
    message["Precedence"] = "bulk"
    # To sendmail, a line that is one dot would end the message.
    message.set_content(re.sub(r"(?m)^\.$", ". ", body))
    return message.as_bytes()
