"""`torsion up`: start this host's daemons, and wait until they are ready."""

import json
import os
import time
from argparse import Namespace
from contextlib import closing, suppress

from torsion.client.session import Unreachable
from torsion.commands.torsion.service import autostart, logout, process_control, server_probe
from torsion.commands.torsion.support.messages import warn
from torsion.daemon import pid_lock, state_directory_setup, unused_torque_files
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import counted
from torsion.state_directory import StateDirectory

# How long to wait for a server or a database on another host. This host may well be started first,
# and its daemon then keeps trying by itself.
_REMOTE_PATIENCE_S = 8.0


def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    if arguments.slots and state_dir.roles():
        remedy = "use `torsion join --slots`, or `qmgr -c 'set node NAME np = N'`"
        raise UsageError("a shared cluster's slots are set on its server", remedy)
    state_directory_setup.claim(state_dir)
    if not state_dir.roles() and os.path.exists(state_dir.host_identity):
        remedy = f"run that again or, for a personal cluster, delete {state_dir.host_identity}"
        raise PbsError(1, f"a `torsion join` in {state_dir.path} did not succeed", remedy)
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        if arguments.at_boot is True:
            _enable_start_at_boot(state_dir)
        elif arguments.at_boot is False:
            autostart.disable(state_dir)
            print("Torsion will not start at boot.")
        start_daemons(state_dir, arguments.slots)
    return 0


def start_daemons(state_dir: StateDirectory, slots: int | None = None) -> None:
    """Starts the daemons that are not running, and says what is up.

    The caller holds the lifecycle lock. `slots` sets the size of a personal cluster's node.
    """
    for notice in unused_torque_files.notices(state_dir):
        warn(notice)
    with suppress(FileNotFoundError):
        os.unlink(state_dir.stopped_file)
    _start_and_report(state_dir, slots)
    if shortage := state_directory_setup.why_short_of_space(state_dir):
        warn(shortage)
    _warn_if_logout_kills(state_dir)


def _enable_start_at_boot(state_dir: StateDirectory) -> None:
    """Also stops any daemon that was started by hand, so that systemd can start it in its place."""
    daemons = process_control.daemons_of(state_dir)
    method = autostart.enable(state_dir, [daemon.name for daemon in daemons])
    print(f"Torsion will start at boot, {method}.")
    unsupervised = list(filter(_runs_outside_its_unit, daemons))
    mom_pid = process_control.mom_of(state_dir).pid()
    if mom_pid and logout.why_logout_kills(mom_pid):
        running = server_probe.running_jobs(state_dir)
        if running:
            warn(f"{counted(len(running), 'job')} began in your session, and will not outlast it")
    for daemon in unsupervised:
        process_control.stop(daemon)


def _runs_outside_its_unit(daemon: process_control.Daemon) -> bool:
    pid = daemon.pid()
    if not pid or not autostart.start_command(daemon.state_dir, daemon.name):
        return False
    return not autostart.is_supervised(daemon.state_dir, daemon.name, pid)


def _warn_if_logout_kills(state_dir: StateDirectory) -> None:
    for daemon in process_control.daemons_of(state_dir):
        pid = daemon.pid()
        if pid and (reason := logout.why_logout_kills(pid)):
            remedy = "`torsion up --at-boot` prevents that"
            if autostart.boot_method(state_dir):
                remedy = "ask root for `loginctl enable-linger`, then run `torsion up --at-boot`"
            warn(f"{reason}, and with them Torsion and its jobs; {remedy}")
            return


def _start_and_report(state_dir: StateDirectory, slots: int | None) -> None:
    has_mom = process_control.has_mom(state_dir)
    if process_control.has_server(state_dir):
        if obstacle := _start_server(state_dir):
            print(f"pbs_server is up in {state_dir.path}, and goes on trying: {obstacle}.")
            if slots:
                raise PbsError(1, "the slots were not set", "try again once the server answers")
            if has_mom:
                process_control.ensure_running(process_control.mom_of(state_dir))
            return
        _require_writable_store(state_dir)
    if not has_mom:
        print(f"Torsion's server is up in {state_dir.path}.")
        return
    name = server_probe.own_name(state_dir)
    if slots:
        # The slots are set before pbs_mom starts, so that no job starts under the old number.
        _set_slots(state_dir, name, slots)
    attributes = _start_mom(state_dir, name)
    _report_host(state_dir, name, attributes, slots)


def _start_server(state_dir: StateDirectory) -> str:
    """Starts pbs_server, and waits until it answers.

    If the server is still waiting for PostgreSQL or for another server after a few seconds, this
    returns the reason. Otherwise it returns an empty string.
    """
    give_up_at = time.monotonic() + _REMOTE_PATIENCE_S
    obstacle = ""

    def is_ready() -> bool:
        nonlocal obstacle
        try:
            server_probe.fetch_hosts(state_dir)
        except Unreachable as error:
            obstacle = error.cause.partition("; ")[2]  # This drops "gave up after N s".
            server_is_listening = error.in_doubt
            uses_postgres = os.path.exists(state_dir.store_location)
            return server_is_listening and uses_postgres and time.monotonic() > give_up_at
        obstacle = ""
        return True

    process_control.ensure_running(process_control.server_of(state_dir), is_ready)
    return obstacle


def _require_writable_store(state_dir: StateDirectory) -> None:
    """Fails if the server cannot write. It then accepts no nodes, so waiting for one is useless."""
    if os.path.exists(state_dir.store_location):
        return  # PostgreSQL may be back in a moment.
    reason = _why_changes_are_refused(state_dir)
    if not reason:
        return
    if process_control.has_mom(state_dir):
        process_control.ensure_running(process_control.mom_of(state_dir))
    raise PbsError(1, f"pbs_server is up, but {reason}", "it goes on by itself once that is fixed")


def _why_changes_are_refused(state_dir: StateDirectory) -> str:
    """Returns an empty string if the server accepts changes, or does not answer."""
    with suppress(Unreachable), closing(server_probe.impatient_session(state_dir)) as session:
        (summary,) = session.ask({"type": "inquire", "topic": "summary"})["lines"]
        if json.loads(summary)["accepts_changes"]:
            return ""
        for line in session.ask({"type": "inquire", "topic": "findings"})["lines"]:
            cause: str = json.loads(line)["cause"]
            if cause.startswith("changes are refused"):
                return cause
    return ""


def _set_slots(state_dir: StateDirectory, node: str, slots: int) -> None:
    is_known = node in (server_probe.try_fetch_hosts(state_dir) or {})
    server_probe.ask(
        state_dir,
        {
            "type": "manage",
            "verb": "set" if is_known else "create",
            "kind": "node",
            "names": [node],
            "assignments": [("np", "=", str(slots))],
        },
    )


def _start_mom(state_dir: StateDirectory, name: str) -> dict[str, str] | None:
    """Starts pbs_mom, and waits until it has connected and passed its first health check.

    It returns this host's attributes, or None if the server is on another host and out of reach.
    """
    mom = process_control.mom_of(state_dir)
    server_is_remote = state_dir.front_daemon() == mom.name
    give_up_at = time.monotonic() + _REMOTE_PATIENCE_S
    attributes = None

    def is_ready() -> bool:
        nonlocal attributes
        attributes = (server_probe.try_fetch_hosts(state_dir, name) or {}).get(name)
        # The pid shows that the attributes come from this pbs_mom, and not from an earlier one.
        if attributes and f"pid={mom.pid()}" in attributes.get("status", "").split(","):
            is_checked = "first health check" not in attributes.get("comment", "")
            return is_checked or time.monotonic() > give_up_at
        attributes = None
        if server_is_remote:
            return time.monotonic() > give_up_at
        if fault := process_control.store_fault_of(process_control.server_of(state_dir)):
            raise PbsError(1, "pbs_server has stopped", fault)
        _require_writable_store(state_dir)
        return False

    process_control.ensure_running(mom, is_ready)
    return attributes


def _report_host(
    state_dir: StateDirectory,
    name: str,
    attributes: dict[str, str] | None,
    wanted_slots: int | None,
) -> None:
    if attributes is None:
        print(f"pbs_mom is up in {state_dir.path}, and will join the server when it can reach it.")
    elif "np" not in attributes:
        print(f"Torsion is up in {state_dir.path}, as the login host {name}.")
    else:
        slots = int(attributes["np"])
        if wanted_slots and slots < wanted_slots:
            warn(f"the hard limit on open files allows only {slots} slots")
        role = f"as the node {name}, " if state_dir.roles() else ""
        print(f"Torsion is up in {state_dir.path}, {role}with {counted(slots, 'slot')}.")
