"""Answering momctl, which asks on this host's own socket or through the server."""

import os
from collections.abc import Callable

import msgspec

from torsion.daemon import host_report
from torsion.daemon.cluster_membership import Membership
from torsion.node import state_machine
from torsion.node.health.health_check import HealthChecker
from torsion.node.host_info import HostInfo
from torsion.node.momctl import report
from torsion.node.momctl.report import ConnectionState, RunView
from torsion.node.monitor.journals import JournalReader
from torsion.node.monitor.supervisor import Supervisor
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import parse_id
from torsion.protocol.connection import Connection
from torsion.protocol.node_messages import Hello, MomctlAnswer, MomctlQuestion, NodeLoad, RunStatus
from torsion.state_directory import StateDirectory, host_name
from torsion.system import processes
from torsion.system.clock import boot_clock

_decode = msgspec.msgpack.Decoder(MomctlQuestion).decode


class MomctlHandler:
    def __init__(
        self,
        site: HostInfo,
        hello: Hello,
        membership: Membership | None,
        health: HealthChecker | None,
        supervision: Supervisor,
        node_rules: state_machine.NodeStateMachine,
        tell: Callable[[state_machine.Event], None],
    ) -> None:
        """A login host has no `health`."""
        self._site = site
        self._hello = hello
        self._membership = membership
        self._health = health
        self._supervision = supervision
        self._rules = node_rules
        self._tell = tell
        self._started_at = boot_clock()
        self.link = ConnectionState(self._started_at)

    def connection(self) -> Connection:
        """For a socket that only the home's owner and root can open."""
        return _Asker(self)

    def answer(self, question: MomctlQuestion) -> MomctlAnswer:
        try:
            if question.action == "diagnose":
                lines = self._diagnose(question.level)
            elif question.action == "query":
                lines = [self._query(question.subject)]
            elif question.action == "state":
                hardware = self._hello.hardware
                lines = [self._load().trouble, hardware.containment, hardware.no_criu]
            elif question.action == "checkup":
                lines = host_report.lines(self._site.home, question.level)
            elif question.action == "cycle":
                lines = self._cycle()
            elif question.action == "clear":
                lines = self._clear(question.subject, question.asker)
            else:
                raise PbsError(1, f"this pbs_mom is too old to {question.action}")
        except (PbsError, OSError) as error:
            return MomctlAnswer(question.ticket, [], one_line(str(error)))
        return MomctlAnswer(question.ticket, [one_line(line) for line in lines])

    def _diagnose(self, level: int) -> list[str]:
        site, trouble = self._site, self._load().trouble
        return [
            *report.heading(self._hello.name, site.address, os.getpid()),
            *report.trust(site.home, self._membership, self.link.server),
            *report.link(self.link),
            report.row("HomeDirectory", site.home.mom_priv),
            report.row("MOM active", report.seconds_since(self._started_at)),
            report.row("Health", f"WITHDRAWN: {trouble}" if trouble else "good"),
            *report.settings(site, level),
            *report.runs(self._views(), level),
            *("", "diagnostics complete", ""),
        ]

    def _query(self, name: str) -> str:
        hardware, load = self._hello.hardware, self._load()
        live = [view for view in self._views() if not view.status.end]
        sessions = [str(view.status.session) for view in live if view.status.session]
        values = {
            "arch": os.uname().machine,
            "availmem": f"{self._site.available_bytes() >> 10}kb",
            "gpus": self._site.settings.gpus,
            "jobs": " ".join(view.job_id for view in live),
            "loadave": f"{os.getloadavg()[0]:.2f}",
            "message": load.trouble,
            "ncpus": hardware.cores,
            "nsessions": len(sessions),
            "nusers": len({view.claim.user for view in live}),
            "opsys": "linux",
            "physmem": f"{hardware.memory_bytes >> 10}kb",
            "pid": os.getpid(),
            "sessions": " ".join(sessions),
            "state": "down" if load.trouble else "free",
            "totmem": f"{hardware.memory_bytes >> 10}kb",
            "uname": hardware.uname,
            "version": hardware.version,
        }
        if name not in values:
            raise PbsError(1, f"unknown attribute '{name[:100]}'", f"try {', '.join(values)}")
        return f"{name}={values[name]}"

    def _cycle(self) -> list[str]:
        if self._health:
            self._health.check_afresh()
        if self.link.why_down:
            raise PbsError(1, "it is not connected, so it cannot report", self.link.why_down)
        self._tell(state_machine.ReportNow())
        return []

    def _clear(self, subject: str, asker: str) -> list[str]:
        """Returns the jobs' ids."""
        live = [view for view in self._views() if not view.status.end]
        chosen = live if subject == "all" else [it for it in live if _is_named(it, subject)]
        if not chosen and subject != "all":
            raise PbsError(1, f"no job {subject[:100]} is running there")
        note = f"job killed: {one_line(asker)} cleared it from {self._hello.name} with momctl"
        for view in chosen:
            self._tell(state_machine.ClearRequested(view.status.run, note))
        return [view.job_id for view in chosen]

    def _load(self) -> NodeLoad:
        return self._health.load() if self._health else NodeLoad()

    def _views(self) -> list[RunView]:
        supervision = self._supervision
        return [
            RunView(supervision.claim_of(status.run), status, supervision.attends(status.run))
            for status in self._rules.statuses()
        ]


class _Asker(Connection):
    def __init__(self, inspection: MomctlHandler) -> None:
        super().__init__()
        self._inspection = inspection

    def received(self, payload: bytes) -> None:
        self.send(self._inspection.answer(_decode(payload)))
        self.close()


def diagnose_from_files(home: StateDirectory, level: int, pid: int | None) -> list[str]:
    """As much as can be told without pbs_mom."""
    membership = Membership.load(home) if home.roles() else None
    views = []
    if os.path.isdir(home.journal):
        claims = JournalReader(home.journal)
        for run, boot, progress in claims.recover():
            claim, session = progress.claim, progress.leader[0] if progress.leader else 0
            status = RunStatus(run, session, end=progress.end, prepared=progress.prepared)
            alive = processes.find(claim.shepherd_pid, claim.shepherd_start_ticks)
            views.append(RunView(claim, status, bool(alive) and claims.is_since_reboot(boot)))
    return [
        *report.heading(membership.name if membership else host_name(), "", pid),
        *report.trust(home, membership),
        report.row("HomeDirectory", home.mom_priv),
        *report.runs(views, level),
        *("", "diagnostics incomplete: this is from the journal", ""),
    ]


def _is_named(view: RunView, subject: str) -> bool:
    """An array's own id names all of its elements."""
    own, _, server = view.job_id.partition(".")
    ref = parse_id(subject, server)
    whole = ref.element is None
    return ref.number == view.status.run.number and (whole or own.endswith(f"[{ref.element}]"))
