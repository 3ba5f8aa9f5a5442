"""The sections of the report that `momctl -d` prints, in TORQUE's layout.

A higher `level` shows more detail.
"""

import hashlib
import os
import ssl

from msgspec import Struct

from torsion import __version__
from torsion.daemon import given_gpus
from torsion.daemon.cluster_membership import Membership
from torsion.model.run import Ending, RunEnd, Usage
from torsion.node.host_info import HostInfo
from torsion.node.launch.find_hooks import require_safe_script
from torsion.node.monitor.journals import JournalClaim
from torsion.pbs.units import format_duration
from torsion.protocol.addresses import parse_address
from torsion.protocol.node_messages import RunStatus
from torsion.shepherd.job import prologue_epilogue
from torsion.state_directory import StateDirectory, host_name
from torsion.system.clock import boot_clock

_LABEL_WIDTH = 24
_INDENTED_LABEL_WIDTH = 26


class ConnectionState(Struct):
    """What pbs_mom records about its connection to the server. Times are on the boot clock."""

    since: float  # When the connection last came up or went down.
    why_down: str = "it has not reached the server yet"  # Empty while it is connected.
    server_name: str = ""
    received_at: float | None = None
    received_type: type = object  # The class of the last message from the server.
    sent_at: float | None = None


class RunView(Struct):
    """What the report shows about one run."""

    claim: JournalClaim
    status: RunStatus
    has_shepherd: bool

    @property
    def job_id(self) -> str:
        return self.claim.job_id or str(self.status.run.number)

    @property
    def state(self) -> str:
        """TORQUE's name for the run's state."""
        status = self.status
        if status.end:
            return "OBIT"
        if status.stopping or status.script_ended:
            return "EXITING"
        is_prepared_sister = status.prepared and self.claim.rank > 0
        return "RUNNING" if status.session or is_prepared_sister else "PRERUN"


def heading(name: str, address: str, pid: int | None) -> list[str]:
    facts = f"Version: {__version__}   IP address: {address or 'none'}   PID: {pid or 'none'}"
    return ["", f"Host: {name}/{host_name()}   {facts}"]


def server_lines(
    state_dir: StateDirectory, membership: Membership | None, server_name: str = ""
) -> list[str]:
    """Shows where the server is, and which CA this host trusts."""
    if membership is None:
        return [f"Server[0]: {server_name or host_name()} ({state_dir.node_socket})"]
    name = server_name or parse_address(membership.addresses[-1])[0]
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(membership.authority)).digest()
    return [
        f"Server[0]: {name} ({', '.join(membership.addresses)})",
        row("  Trusted CA (SHA-256)", digest.hex(":").upper()),
    ]


def connection_lines(state: ConnectionState) -> list[str]:
    duration = seconds_since(state.since)
    if state.why_down:
        summary = f"NOT CONNECTED for {duration}: {state.why_down}"
    else:
        summary = f"connected for {duration}"
    received = "never"
    if state.received_at is not None:
        received = f"{seconds_since(state.received_at)} ({state.received_type.__name__})"
    sent = "never" if state.sent_at is None else seconds_since(state.sent_at)
    return [
        row("  Link", summary),
        row("  Last Msg From Server", received),
        row("  Last Msg To Server", sent),
    ]


def settings_lines(host: HostInfo, level: int) -> list[str]:
    if level < 1:
        return []
    settings = host.settings
    lines = [
        _spool_line(host),
        row("Check Poll Time", f"{settings.check_every_s} seconds"),
        row("Server Update Interval", f"{settings.report_every_s:g} seconds"),
        row("Communication Model", "TLS" if host.shared else "Unix socket"),
        row("Containment", host.containment or "none: it runs no jobs"),
        row("GPUs", _describe_gpus(host)),
    ]
    if level >= 2:
        mom_priv = host.state_dir.mom_priv
        check_script = settings.check_script
        lines += [
            row("Prolog", _describe_script(f"{mom_priv}/{prologue_epilogue.PROLOGUE}")),
            row("Epilog", _describe_script(f"{mom_priv}/{prologue_epilogue.EPILOGUE}")),
            row("Prolog Alarm Time", f"{settings.setup_limit_s} seconds"),
            row("Node Check Script", _describe_script(check_script) if check_script else "none"),
        ]
    if level >= 3:
        lines.append(row("TMPDIR Parent", host.tmpdir))
        lines += [row("Usecp", rule) for rule in settings.usecp]
    return lines


def run_lines(views: list[RunView], level: int) -> list[str]:
    lines = []
    for view in views:
        lines += _lines_for_run(view, level)
    if not views:
        lines.append("NOTE:  no local jobs detected")
    used_slots = sum(view.claim.slots for view in views if not view.status.end)
    return [*lines, row("Assigned CPU Count", used_slots)]


def footer(text: str) -> list[str]:
    return ["", text, ""]


def row(label: str, value: object) -> str:
    width = _INDENTED_LABEL_WIDTH if label.startswith(" ") else _LABEL_WIDTH
    return f"{label}:".ljust(width) + str(value)


def seconds_since(moment: float) -> str:
    return f"{int(boot_clock() - moment)} seconds"


def _lines_for_run(view: RunView, level: int) -> list[str]:
    status, claim = view.status, view.claim
    summary = f"job[{view.job_id}]  state={view.state}"
    if level >= 2:
        final_usage = status.end.usage if status.end else None
        usage = final_usage or status.usage or Usage()
        summary += f" cput={usage.cpu_s:.0f} vmem={usage.virtual_kb}kb mem={usage.memory_kb}kb"
    lines = [f"{summary} sidlist={status.session or ''}"]
    if status.end:
        lines.append(f"  ended: {_describe_end(status.end)}; the server has yet to record that")
    elif not view.has_shepherd:
        lines.append("  no shepherd is attending to it")
    if level >= 3:
        journal_stem = "-".join(map(str, status.run))
        limit = _describe_walltime_limit(status.walltime_s)
        lines.append(
            f"  run={journal_stem} user={claim.user} rank={claim.rank}"
            f" slots={claim.slots} walltime_limit={limit} shepherd={claim.shepherd_pid or ''}"
        )
    return lines


def _describe_end(end: RunEnd) -> str:
    if end.ending is Ending.FINISHED:
        how = f"exit status {end.exit_status}"
    else:
        how = end.ending.name.lower().replace("_", " ")
    return f"{how} ({end.note})" if end.note else how


def _describe_walltime_limit(limit_s: int | None) -> str:
    if limit_s is None:
        return "unknown"
    return format_duration(limit_s) if limit_s else "none"


def _spool_line(host: HostInfo) -> str:
    if directory := host.settings.spool_dir:
        # Its free space is not shown, because it may be on shared storage that could hang pbs_mom.
        # The file system probe checks that directory.
        remark = "set by spool_dir"
    else:
        directory = host.state_dir.undelivered
        remark = _describe_free_space(directory)
    return f"stdout/stderr spool directory: '{directory.rstrip('/')}/' ({remark})"


def _describe_free_space(directory: str) -> str:
    try:
        return f"{os.statvfs(directory).f_bavail} blocks available"
    except OSError as error:
        return error.strerror or "unusable"


def _describe_gpus(host: HostInfo) -> str:
    if host.gpus.given_numbers is None:
        return str(host.settings.gpus)
    return f"{host.settings.gpus} (given {given_gpus.VARIABLE}={host.gpus.given})"


def _describe_script(path: str) -> str:
    try:
        require_safe_script(path)
    except FileNotFoundError:
        return f"{path} (disabled)"
    except OSError as error:
        return f"{path} (unusable: {error.strerror})"
    return f"{path} (enabled)"
