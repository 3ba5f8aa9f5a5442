"""Answering momctl, whose questions come on this host's control socket or through the server."""

import os
from collections.abc import Callable

import msgspec

from torsion.daemon import host_report
from torsion.daemon.cluster_membership import Membership
from torsion.node import events
from torsion.node.health.health_check import HealthChecker
from torsion.node.host_info import HostInfo
from torsion.node.momctl import report
from torsion.node.momctl.report import ConnectionState, RunView
from torsion.node.monitor.journals import JournalDirectory
from torsion.node.monitor.supervisor import Supervisor
from torsion.node.state_machine import NodeStateMachine
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import parse_id
from torsion.protocol.connection import Connection
from torsion.protocol.node_messages import Hello, MomctlAnswer, MomctlQuestion, RunStatus
from torsion.state_directory import StateDirectory, host_name
from torsion.system.clock import boot_clock

_decode = msgspec.msgpack.Decoder(MomctlQuestion).decode


class MomctlHandler:
    """Answers each MomctlQuestion with lines of text."""

    def __init__(
        self,
        *,
        host: HostInfo,
        hello: Hello,
        membership: Membership | None,
        connection_state: ConnectionState,
        health: HealthChecker | None,
        supervisor: Supervisor,
        state_machine: NodeStateMachine,
        emit: Callable[[events.Event], None],
    ) -> None:
        """A personal cluster has no `membership`, and a login host has no `health`."""
        self._host = host
        self._hello = hello
        self._membership = membership
        self._connection_state = connection_state
        self._health = health
        self._supervisor = supervisor
        self._state_machine = state_machine
        self._emit = emit
        self._started_at = boot_clock()

    def new_connection(self) -> Connection:
        """Serves the control socket, which only root and the state directory's owner can open."""
        return _MomctlConnection(self)

    def answer(self, question: MomctlQuestion) -> MomctlAnswer:
        try:
            lines = self._answer_lines(question)
        except (PbsError, OSError) as error:
            return MomctlAnswer(question.ticket, [], failure=one_line(str(error)))
        return MomctlAnswer(question.ticket, [one_line(line) for line in lines])

    def _answer_lines(self, question: MomctlQuestion) -> list[str]:
        match question.action:
            case "diagnose":
                return self._diagnose(question.level)
            case "query":
                return [self._query(question.subject)]
            case "state":
                hardware = self._hello.hardware
                return [self._trouble(), hardware.containment, hardware.no_criu]
            case "checkup":
                return host_report.lines(self._host.state_dir, question.level)
            case "cycle":
                self._cycle()
                return []
            case "clear":
                return self._clear(question.subject, question.asker)
            case _:
                raise PbsError(1, f"this pbs_mom is too old to {question.action}")

    def _diagnose(self, level: int) -> list[str]:
        """Answers `momctl -d LEVEL`."""
        host = self._host
        trouble = self._trouble()
        return [
            *report.heading(self._hello.name, host.address, os.getpid()),
            *report.server_lines(
                host.state_dir, self._membership, self._connection_state.server_name
            ),
            *report.connection_lines(self._connection_state),
            report.row("HomeDirectory", host.state_dir.mom_priv),
            report.row("MOM active", report.seconds_since(self._started_at)),
            report.row("Health", f"WITHDRAWN: {trouble}" if trouble else "good"),
            *report.settings_lines(host, level),
            *report.run_lines(self._views(), level),
            *report.footer("diagnostics complete"),
        ]

    def _query(self, name: str) -> str:
        """Answers `momctl -q NAME`."""
        hardware = self._hello.hardware
        trouble = self._trouble()
        live = self._live_views()
        sessions = [str(view.status.session) for view in live if view.status.session]
        values = {
            "arch": os.uname().machine,
            "availmem": f"{self._host.available_bytes() >> 10}kb",
            "gpus": self._host.settings.gpus,
            "jobs": " ".join(view.job_id for view in live),
            "loadave": f"{os.getloadavg()[0]:.2f}",
            "message": trouble,
            "ncpus": hardware.cores,
            "nsessions": len(sessions),
            "nusers": len({view.claim.user for view in live}),
            "opsys": "linux",
            "physmem": f"{hardware.memory_bytes >> 10}kb",
            "pid": os.getpid(),
            "sessions": " ".join(sessions),
            "state": "down" if trouble else "free",
            "totmem": f"{hardware.memory_bytes >> 10}kb",
            "uname": hardware.uname,
            "version": hardware.version,
        }
        if name not in values:
            raise PbsError(1, f"unknown attribute '{name[:100]}'", f"try {', '.join(values)}")
        return f"{name}={values[name]}"

    def _cycle(self) -> None:
        """Carries out `momctl -C`, which checks the node's health and reports to the server."""
        if self._health:
            self._health.reset_and_check()
        if why_down := self._connection_state.why_down:
            raise PbsError(1, "it is not connected, so it cannot report", why_down)
        self._emit(events.ReportNow())

    def _clear(self, subject: str, asker: str) -> list[str]:
        """Carries out `momctl -c`, which ends one job or "all". Returns the ids of those jobs."""
        chosen = self._live_views()
        if subject != "all":
            chosen = [view for view in chosen if _has_id(view, subject)]
            if not chosen:
                raise PbsError(1, f"no job {subject[:100]} is running there")
        note = f"job killed: {one_line(asker)} cleared it from {self._hello.name} with momctl"
        for view in chosen:
            self._emit(events.ClearRequested(view.status.run, note))
        return [view.job_id for view in chosen]

    def _trouble(self) -> str:
        return self._health.load().trouble if self._health else ""

    def _views(self) -> list[RunView]:
        supervisor = self._supervisor
        return [
            RunView(
                supervisor.claim_of(status.run),
                status,
                has_shepherd=supervisor.has_connected_shepherd(status.run),
            )
            for status in self._state_machine.statuses()
        ]

    def _live_views(self) -> list[RunView]:
        return [view for view in self._views() if not view.status.end]


class _MomctlConnection(Connection):
    """A connection on the control socket, which carries one question and its answer."""

    def __init__(self, handler: MomctlHandler) -> None:
        super().__init__()
        self._handler = handler

    def received(self, payload: bytes) -> None:
        self.send(self._handler.answer(_decode(payload)))
        self.close()


def diagnose_from_files(state_dir: StateDirectory, level: int, pid: int | None) -> list[str]:
    """Returns as much of `momctl -d` as the files show, for when pbs_mom does not answer."""
    membership = Membership.load(state_dir) if state_dir.roles() else None
    views = _views_from_journals(state_dir)
    return [
        *report.heading(membership.name if membership else host_name(), "", pid),
        *report.server_lines(state_dir, membership),
        report.row("HomeDirectory", state_dir.mom_priv),
        *report.run_lines(views, level),
        *report.footer("diagnostics incomplete: this is from the journal"),
    ]


def _views_from_journals(state_dir: StateDirectory) -> list[RunView]:
    if not os.path.isdir(state_dir.journal):
        return []
    journals = JournalDirectory(state_dir.journal)
    views = []
    for run, boot, journal in journals.recover():
        session = journal.leader[0] if journal.leader else 0
        status = RunStatus(run, session, end=journal.end, prepared=journal.prepared)
        has_shepherd = bool(journal.claim.find_shepherd()) and journals.is_since_reboot(boot)
        views.append(RunView(journal.claim, status, has_shepherd))
    return views


def _has_id(view: RunView, job_id: str) -> bool:
    """Returns whether the id names this run's job. An array's id names all of its elements."""
    short_id, _, server = view.job_id.partition(".")
    wanted = parse_id(job_id, server)
    if wanted.number != view.status.run.number:
        return False
    return wanted.element is None or short_id.endswith(f"[{wanted.element}]")
