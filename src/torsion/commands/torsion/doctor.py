"""`torsion doctor`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from msgspec import json

from torsion import __version__
from torsion.client.api import Client
from torsion.client.session import Session
from torsion.commands.torsion import doctor_local
from torsion.commands.torsion.why import paragraph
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


def doctor(arguments: Namespace) -> int:
    findings = sorted(
        dict.fromkeys(_findings(StateDirectory.find())), key=lambda it: not it.serious
    )
    problems = sum(it.serious for it in findings)
    if arguments.json:
        print(json.encode(findings).decode())
        return int(problems > 0)
    # The same trouble on a thousand nodes is one trouble.
    alike: dict[Finding, list[Finding]] = {}
    for it in findings:
        general = Finding(it.serious, "", it.cause, it.remedy.replace(it.subject, ""))
        alike.setdefault(general, []).append(it)
    for first, *others in alike.values():
        subjects = listed([it.subject for it in (first, *others)], 8)
        lead = "PROBLEM  " if first.serious else "note     "
        print(paragraph(one_line(f"{subjects}: {first.cause}"), lead, " " * 9))
        print(paragraph(one_line(first.remedy), "  to do  ", " " * 9), end="\n\n")
    print(f"Found {counted(problems, 'problem')}." if problems else "Found no problem.")
    return int(problems > 0)


def _findings(home: StateDirectory) -> Iterator[Finding]:
    if (owner := home.owning_host()) != host_name():
        cause = f"the cluster in {home.path} belongs to the host {owner}"
        remedy = "run this there, or set TORSION_HOME"
        if owner is None:
            cause, remedy = f"there is no cluster in {home.path}", "start one with `torsion up`"
        yield Finding(True, host_name(), cause, remedy)
        return
    privileged, stopped = doctor_local.may_look(home), []
    yield from doctor_local.cramped(host_name(), [state_directory_setup.why_cramped(home)])
    yield from doctor_local.of_logind(home)
    if privileged:
        stopped = list(doctor_local.stopped_daemons(home))
        yield from (_with_lasting_cause(home, finding) for finding in stopped)
        for notice in unused_torque_files.notices(home):
            yield Finding(False, host_name(), notice, "remove that, once its settings have moved")
    front_is_down = any(it.cause.startswith(home.front_daemon()) for it in stopped)
    try:
        yield from _from_the_server(home, 0 if front_is_down else _PATIENCE_S)
    except PbsError as error:
        if not front_is_down:
            yield _unreachable(home, error, privileged)
        if privileged:
            yield from doctor_local.without_the_server(home)


def _with_lasting_cause(home: StateDirectory, stopped: Finding) -> Finding:
    """Starting a server again does not help if it stopped for its store, or was retired."""
    if not stopped.cause.startswith("pbs_server"):
        return stopped
    if fault := store_fault.read(home):
        cause = f"pbs_server is not running: {fault.cause}"
        return Finding(True, stopped.subject, cause, fault.remedy)
    with suppress(StoreError):
        location = PostgresLocation.of(home)
        if location and location.id in revocation_record.retired_ids(home.revocations):
            cause = "pbs_server is not running: this server was retired"
            remedy = "to serve again, `torsion join` with a token from `torsion token --standby`"
            return Finding(True, stopped.subject, cause, remedy)
    return stopped


def _from_the_server(home: StateDirectory, patience_s: float) -> Iterator[Finding]:
    with Client(home.path, patience_s=patience_s) as client:
        yield from (findings := client.findings())
        if (version := client.summary().version) != __version__:
            cause = f"it runs Torsion {version}, and this command is {__version__}"
            yield Finding(True, "server", cause, "install one version, and restart the daemons")
        if not (home.roles() and client.identity().operator):
            return
    silent = ("it is down", "it is silent")
    troubled = {it.subject for it in findings if it.cause.startswith(silent)}
    session = Session(home, 0, _PATIENCE_S)
    for kind in ("node", "login"):
        request: dict[str, object] = {"type": "describe", "kind": kind, "attributes": ["state"]}
        for host in (it["name"] for it in session.ask(request)["objects"]):
            if host in troubled:
                continue  # It may never answer.
            with suppress(PbsError):
                question = {"type": "inspect", "host": host, "action": "checkup", "level": 1}
                yield from doctor_local.of_checkup(host, session.ask(question)["lines"])


def _unreachable(home: StateDirectory, error: PbsError, privileged: bool) -> Finding:
    cause = error.cause.partition("; ")[2] if error.cause.startswith("gave up") else error.cause
    if error.code == errors.UNAUTHORIZED[0]:
        remedy = "run `torsion doctor` on the server, which has the other side of it"
    elif not privileged:
        remedy = f"ask an admin to run `torsion doctor` on {host_name()}"
    elif "cannot use postgresql://" in cause:
        remedy = "mend PostgreSQL, or give `torsion init` its new URL; jobs go on meanwhile"
    elif home.front_daemon() == "pbs_server":
        remedy = f"see {home.server_logs}; `torsion down` and `torsion up` harm no job"
    else:
        remedy = "run `torsion doctor` on the server; jobs here go on meanwhile"
    return Finding(
        True, host_name(), f"it has no contact with the server: {cause or error}", remedy
    )
