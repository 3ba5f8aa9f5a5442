"""Composing a mail message about a job, in TORQUE's words."""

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
from torsion.server.formats.qstat_attributes import exec_host, output_paths, resources_used
from torsion.server.queries.job_view import job_name

# For each mail point, its name in one word, and its headline.
_MAIL_POINT_TEXTS = {
    mail_events.BEGUN: ("begun", "Begun execution"),
    mail_events.ENDED: ("ended", "Execution terminated"),
    mail_events.ABORTED: ("aborted", "Aborted by PBS Server "),
}
_DEFAULT_SUBJECT_FORMAT = "PBS JOB %i"
_POLICY = policy.default.clone(max_line_length=998, refold_source="none", utf8=True)
_MAX_UNENCODED_SUBJECT = 900


class Mail(NamedTuple):
    """A message that is ready for sendmail."""

    recipients: list[str]
    message: bytes


def compose(
    cluster: Cluster, event: HistoryEvent, job: Job, spec: JobSpec, run: Run | None
) -> Mail:
    """Composes the message for a history event, whose detail is a mail point and then a note."""
    server = cluster.server
    mail_point = event.detail[0]
    point_name, headline = _MAIL_POINT_TEXTS[mail_point]
    job_id = cluster.job_id(job, event.element)
    name = job_name(spec.name, event.element)
    hosts = exec_host(run.allocations) if run else ""
    details, usage = _details_and_usage(cluster, event, job, run)
    placeholders = {
        "%i": job_id,
        "%j": name,
        "%h": hosts,
        "%d": "\n".join(details),
        "%%": "%",
        "%r": point_name,
        "%m": headline,
        "%u": " ".join(usage),
        "%R": " ".join(f"{resource}={value}" for resource, value in spec.resources.items()),
        "%w": one_line(spec.work_dir),
        "%o": spec.user,
        "%q": job.request_group.queue,
        "\\n": "\n",
        "\\t": "\t",
    }
    subject = _fill_in(server.mail_subject_fmt or _DEFAULT_SUBJECT_FORMAT, placeholders)
    if server.mail_body_fmt:
        body = _fill_in(server.mail_body_fmt, placeholders)
    else:
        output_path, error_path = output_paths(cluster, spec, event.element)
        lines = [f"PBS Job Id: {job_id}", f"Job Name:   {name}"]
        if hosts:
            lines.append(f"Exec host:  {hosts}")
        lines += [headline, *details, f"Error_Path: {error_path}", f"Output_Path: {output_path}"]
        body = "\n".join(lines)
    domain = server.mail_domain or spec.submit_host
    recipients = [
        address if "@" in address else f"{address}@{domain}"
        for address in spec.mail_users or (spec.user,)
    ]
    return Mail(recipients, as_message(recipients, subject, body))


def _details_and_usage(
    cluster: Cluster, event: HistoryEvent, job: Job, run: Run | None
) -> tuple[list[str], list[str]]:
    """Returns the lines that follow the headline, and those of them that give the usage."""
    details = []
    if note := one_line(event.detail[1:]):
        details.append(note)
    outcome = run.outcome if run else job.outcome
    if event.detail[0] == mail_events.BEGUN or outcome is None:
        return details, []
    if job.array and not run and (troubles := output_location.describe_troubles(job.array)):
        details.append(troubles)
    if run or job.starts:
        details.append(f"Exit_status={outcome.exit_status}")
    usage = [f"{name}={value}" for name, value in resources_used(cluster, run)] if run else []
    return details + usage, usage


def _fill_in(template: str, placeholders: dict[str, str]) -> str:
    return re.sub(r"[%\\].", lambda match: placeholders.get(match[0], match[0]), template)


def as_message(recipients: list[str], subject: str, body: str) -> bytes:
    """Encodes a message. No text from a user can add a header to it."""
    subject = " ".join(subject.split())
    if not subject.isascii() or "=?" in subject or len(subject) > _MAX_UNENCODED_SUBJECT:
        subject = Header(subject, "utf-8", header_name="Subject").encode()
    message = EmailMessage(_POLICY)
    # These headers are set raw. Otherwise the library would decode a user's `=?utf-8?q?=0A?=`, and
    # would fail on unusual addresses.
    message.set_raw("To", ",\n ".join(recipients))
    message.set_raw("Subject", subject)
    message["Precedence"] = "bulk"
    # sendmail takes a line with a single dot for the end of the message.
    message.set_content(re.sub(r"(?m)^\.$", ". ", body))
    return message.as_bytes()
