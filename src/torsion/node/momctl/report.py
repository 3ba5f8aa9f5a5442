"""What `momctl -d` shows, in TORQUE's layout."""

import hashlib
import os
import ssl

from msgspec import Struct

from torsion import __version__
from torsion.daemon import given_gpus
from torsion.daemon.cluster_membership import Membership
from torsion.model.run import Ending, RunId, Usage
from torsion.node.host_info import HostInfo
from torsion.node.launch.find_hooks import check_script
from torsion.node.monitor.journals import JournalClaim
from torsion.pbs.units import format_duration
from torsion.protocol.addresses import parse_address
from torsion.protocol.node_messages import RunStatus
from torsion.shepherd.job import prologue_epilogue
from torsion.state_directory import StateDirectory, host_name
from torsion.system.clock import boot_clock


class ConnectionState(Struct):
    """Times are on the boot clock."""

    since: float
    why_down: str = "it has not reached the server yet"  # Empty while it is connected.
    server: str = ""
    heard_at: float | None = None
    heard: type = object
    sent_at: float | None = None


class RunView(Struct):
    claim: JournalClaim
    status: RunStatus
    attended: bool  # A shepherd has it, and is in touch.

    @property
    def job_id(self) -> str:
        return self.claim.job_id or str(self.status.run.number)

    @property
    def state(self) -> str:
        status = self.status
        if status.end:
            return "OBIT"
        if status.stopping or status.script_ended:
            return "EXITING"
        return "RUNNING" if status.session or (status.prepared and self.claim.rank) else "PRERUN"


def heading(name: str, address: str, pid: int | None) -> list[str]:
    facts = f"Version: {__version__}   IP address: {address or 'none'}   PID: {pid or 'none'}"
    return ["", f"Host: {name}/{host_name()}   {facts}"]


def trust(home: StateDirectory, membership: Membership | None, server: str = "") -> list[str]:
    if membership is None:
        return [f"Server[0]: {server or host_name()} ({home.node_socket})"]
    name = server or parse_address(membership.addresses[-1])[0]
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(membership.authority)).digest()
    return [
        f"Server[0]: {name} ({', '.join(membership.addresses)})",
        row("  Trusted CA (SHA-256)", digest.hex(":").upper()),
    ]


def link(state: ConnectionState) -> list[str]:
    lasted = f"for {seconds_since(state.since)}"
    heard = "never"
    if state.heard_at is not None:
        heard = f"{seconds_since(state.heard_at)} ({state.heard.__name__})"
    down = f"NOT CONNECTED {lasted}: {state.why_down}"
    return [
        row("  Link", down if state.why_down else f"connected {lasted}"),
        row("  Last Msg From Server", heard),
        row(
            "  Last Msg To Server",
            "never" if state.sent_at is None else seconds_since(state.sent_at),
        ),
    ]


def settings(site: HostInfo, level: int) -> list[str]:
    if level < 1:
        return []
    given, home = site.settings, site.home
    lines = [
        _spool(site),
        row("Check Poll Time", f"{given.check_every_s} seconds"),
        row("Server Update Interval", f"{given.report_every_s:g} seconds"),
        row("Communication Model", "TLS" if site.shared else "Unix socket"),
        row("Containment", site.containment or "none: it runs no jobs"),
        row("GPUs", _gpus(site)),
    ]
    if level >= 2:
        lines += [
            row("Prolog", _script(f"{home.mom_priv}/{prologue_epilogue.PROLOGUE}")),
            row("Epilog", _script(f"{home.mom_priv}/{prologue_epilogue.EPILOGUE}")),
            row("Prolog Alarm Time", f"{given.setup_limit_s} seconds"),
            row("Node Check Script", _script(given.check_script) if given.check_script else "none"),
        ]
    if level >= 3:
        lines += [row("TMPDIR Parent", site.tmpdir), *(row("Usecp", it) for it in given.usecp)]
    return lines


def runs(views: list[RunView], level: int) -> list[str]:
    lines = [line for view in views for line in _run(view, level)]
    slots = sum(view.claim.slots for view in views if not view.status.end)
    return [*(lines or ["NOTE:  no local jobs detected"]), row("Assigned CPU Count", slots)]


def row(label: str, value: object) -> str:
    return f"{label + ':':{26 if label.startswith(' ') else 24}}{value}"


def seconds_since(moment: float) -> str:
    return f"{int(boot_clock() - moment)} seconds"


def _run(view: RunView, level: int) -> list[str]:
    status, claim = view.status, view.claim
    end = status.end
    used = (end and end.usage) or status.usage or Usage()
    words = [f"job[{view.job_id}]  state={view.state}"]
    if level >= 2:
        words.append(f"cput={used.cpu_s:.0f} vmem={used.virtual_kb}kb mem={used.memory_kb}kb")
    lines = [" ".join([*words, f"sidlist={status.session or ''}"])]
    if end:
        finished = end.ending is Ending.FINISHED
        how = f"exit status {end.exit_status}" if finished else end.ending.name.lower()
        note = f" ({end.note})" if end.note else ""
        lines.append(f"  ended: {how.replace('_', ' ')}{note}; the server has yet to record that")
    elif not view.attended:
        lines.append("  no shepherd is attending to it")
    if level >= 3:
        limit_s = status.walltime_s
        limit = "unknown" if limit_s is None else format_duration(limit_s) if limit_s else "none"
        lines.append(
            f"  run={_run_name(status.run)} user={claim.user} rank={claim.rank}"
            f" slots={claim.slots} walltime_limit={limit} shepherd={claim.shepherd_pid or ''}"
        )
    return lines


def _run_name(run: RunId) -> str:
    """As its journal is named."""
    return "-".join(map(str, run))


def _spool(site: HostInfo) -> str:
    if folder := site.settings.spool_dir:
        # It may be on shared storage, which could hang this daemon. The health probe looks at it.
        remark = "set by spool_dir"
    else:
        folder = site.home.undelivered
        remark = _room(folder)
    return f"stdout/stderr spool directory: '{folder.rstrip('/')}/' ({remark})"


def _gpus(site: HostInfo) -> str:
    if site.gpus.given_numbers is None:
        return str(site.settings.gpus)
    return f"{site.settings.gpus} (given {given_gpus.VARIABLE}={site.gpus.given})"


def _room(folder: str) -> str:
    try:
        return f"{os.statvfs(folder).f_bavail} blocks available"
    except OSError as error:
        return error.strerror or "unusable"


def _script(path: str) -> str:
    try:
        check_script(path)
    except FileNotFoundError:
        return f"{path} (disabled)"
    except OSError as error:
        return f"{path} (unusable: {error.strerror})"
    return f"{path} (enabled)"
