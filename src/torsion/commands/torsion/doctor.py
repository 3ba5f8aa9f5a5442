"""`torsion doctor`: check the whole cluster, and say what to do about each problem.

Most findings come from the server. `doctor_local` has the checks that this host makes itself.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from msgspec import json

from torsion import __version__
from torsion.client.api import Client
from torsion.client.session import Session
from torsion.commands.torsion import doctor_local
from torsion.commands.torsion.doctor_local import note, problem
from torsion.commands.torsion.support.messages import paragraph
from torsion.daemon import state_directory_setup, unused_torque_files
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted, listed, one_line
from torsion.protocol.api_types import Finding
from torsion.server import store_fault
from torsion.server.backup import revocation_record
from torsion.state_directory import StateDirectory, host_name
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation

_PATIENCE_S = 2.0
_MAX_NAMED_SUBJECTS = 8
_INDENT = " " * len("PROBLEM  ")
# The server's finding about a host starts with one of these if the host may never answer.
_UNREACHABLE_HOST_CAUSES = ("it is down", "it is silent")


def main(arguments: Namespace) -> int:
    distinct_findings = dict.fromkeys(_all_findings(StateDirectory.find()))
    findings = sorted(distinct_findings, key=lambda finding: not finding.serious)
    problems = sum(finding.serious for finding in findings)
    if arguments.json:
        print(json.encode(findings).decode())
    else:
        _print_findings(findings)
        print(f"Found {counted(problems, 'problem')}." if problems else "Found no problem.")
    return 1 if problems else 0


def _print_findings(findings: list[Finding]) -> None:
    """Prints findings that differ only in their subject as one, such as on a thousand nodes."""
    groups: dict[tuple[bool, str, str], list[Finding]] = {}
    for finding in findings:
        key = (finding.serious, finding.cause, finding.remedy.replace(finding.subject, ""))
        groups.setdefault(key, []).append(finding)
    for group in groups.values():
        first = group[0]
        subjects = listed([finding.subject for finding in group], _MAX_NAMED_SUBJECTS)
        label = "PROBLEM  " if first.serious else "note     "
        print(paragraph(one_line(f"{subjects}: {first.cause}"), label, _INDENT))
        print(paragraph(one_line(first.remedy), "  to do  ", _INDENT), end="\n\n")


def _all_findings(state_dir: StateDirectory) -> Iterator[Finding]:
    owner = state_dir.owning_host()
    if owner is None:
        yield problem(f"there is no cluster in {state_dir.path}", "start one with `torsion up`")
        return
    if owner != host_name():
        cause = f"the cluster in {state_dir.path} belongs to the host {owner}"
        yield problem(cause, "run this there, or set TORSION_HOME")
        return

    is_privileged = doctor_local.is_privileged(state_dir)
    yield from doctor_local.disk_findings(
        host_name(), state_directory_setup.why_short_of_space(state_dir)
    )
    yield from doctor_local.logind_findings(state_dir)
    stopped = []
    if is_privileged:
        stopped = list(doctor_local.stopped_daemons(state_dir))
        for finding in stopped:
            yield _with_lasting_cause(state_dir, finding)
        for notice in unused_torque_files.notices(state_dir):
            yield note(notice, "remove that, once its settings have moved")

    # The front daemon is the one that commands on this host talk to.
    front_is_down = any(finding.cause.startswith(state_dir.front_daemon()) for finding in stopped)
    try:
        yield from _cluster_findings(state_dir, 0 if front_is_down else _PATIENCE_S)
    except PbsError as error:
        if not front_is_down:
            yield _no_contact_finding(state_dir, error, is_privileged=is_privileged)
        if is_privileged:
            yield from doctor_local.findings_without_server(state_dir)


def _with_lasting_cause(state_dir: StateDirectory, stopped: Finding) -> Finding:
    """Corrects the advice for a stopped server that starting again would not help.

    That is so if the server stopped because of its store, or was retired.
    """
    if not stopped.cause.startswith("pbs_server"):
        return stopped
    if fault := store_fault.read(state_dir):
        return problem(f"pbs_server is not running: {fault.cause}", fault.remedy)
    with suppress(StoreError):
        location = PostgresLocation.of(state_dir)
        if location and location.id in revocation_record.retired_ids(state_dir.revocations):
            remedy = "to serve again, `torsion join` with a token from `torsion token --standby`"
            return problem("pbs_server is not running: this server was retired", remedy)
    return stopped


def _cluster_findings(state_dir: StateDirectory, patience_s: float) -> Iterator[Finding]:
    """Yields the server's findings and, for an operator of a shared cluster, those of each host."""
    with Client(state_dir.path, patience_s=patience_s) as client:
        findings = client.findings()
        yield from findings
        version = client.summary().version
        if version != __version__:
            cause = f"it runs Torsion {version}, and this command is {__version__}"
            yield problem(cause, "install one version, and restart the daemons", subject="server")
        if not (state_dir.roles() and client.identity().operator):
            return
    unreachable_hosts = {
        finding.subject
        for finding in findings
        if finding.cause.startswith(_UNREACHABLE_HOST_CAUSES)
    }
    session = Session(state_dir, 0, _PATIENCE_S)
    for kind in ("node", "login"):
        reply = session.ask({"type": "describe", "kind": kind, "attributes": ["state"]})
        for host in reply["objects"]:
            if host["name"] not in unreachable_hosts:
                yield from _host_findings(session, host["name"])


def _host_findings(session: Session, host: str) -> Iterator[Finding]:
    """Asks a host's pbs_mom to check its host. One that does not answer gives no findings."""
    with suppress(PbsError):
        reply = session.ask({"type": "inspect", "host": host, "action": "checkup", "level": 1})
        yield from doctor_local.checkup_findings(host, reply["lines"])


def _no_contact_finding(
    state_dir: StateDirectory, error: PbsError, *, is_privileged: bool
) -> Finding:
    cause = error.cause.partition("; ")[2] if error.cause.startswith("gave up") else error.cause
    if error.code == errors.UNAUTHORIZED[0]:
        remedy = "run `torsion doctor` on the server, which knows why it refuses this host"
    elif not is_privileged:
        remedy = f"ask an admin to run `torsion doctor` on {host_name()}"
    elif "cannot use postgresql://" in cause:
        remedy = "repair PostgreSQL, or give `torsion init` its new URL; jobs go on meanwhile"
    elif state_dir.front_daemon() == "pbs_server":
        remedy = f"see {state_dir.server_logs}; `torsion down` and `torsion up` harm no job"
    else:
        remedy = "run `torsion doctor` on the server; jobs here go on meanwhile"
    return problem(f"it has no contact with the server: {cause or error}", remedy)
