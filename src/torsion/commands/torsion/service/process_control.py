"""Starts this host's daemons in the background, and stops them."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import IO, NamedTuple

from torsion.commands.torsion.service import autostart, systemd_units
from torsion.commands.torsion.support.messages import say, warn
from torsion.daemon import command_wrappers, given_gpus, pid_lock, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory
from torsion.system import processes

_START_TIMEOUT_S = 120.0
_STOP_TIMEOUT_S = 20.0
# pbs_mom gets this long to stop while it is checkpointing jobs with -c shutdown.
_CHECKPOINT_TIMEOUT_S = 660.0
_POLL_S = 0.01


class Daemon(NamedTuple):
    """The pbs_server or the pbs_mom of a state directory, whether or not it is running."""

    name: str
    lock_path: str
    log_directory: str
    state_dir: StateDirectory

    def pid(self) -> int | None:
        """None if the daemon is not running."""
        return pid_lock.holder(self.lock_path)


def server_of(state_dir: StateDirectory) -> Daemon:
    return Daemon("pbs_server", state_dir.server_lock, state_dir.server_logs, state_dir)


def mom_of(state_dir: StateDirectory) -> Daemon:
    return Daemon("pbs_mom", state_dir.mom_lock, state_dir.mom_logs, state_dir)


def has_server(state_dir: StateDirectory) -> bool:
    """Whether pbs_server belongs here. A personal cluster has no roles, and has both daemons."""
    roles = state_dir.roles()
    return not roles or "server" in roles


def has_mom(state_dir: StateDirectory) -> bool:
    return state_dir.roles() != ["server"]


def daemons_of(state_dir: StateDirectory) -> list[Daemon]:
    """The daemons that should run for this state directory, with the server first."""
    daemons = []
    if has_server(state_dir):
        daemons.append(server_of(state_dir))
    if has_mom(state_dir):
        daemons.append(mom_of(state_dir))
    return daemons


def ensure_running(daemon: Daemon, is_ready: Callable[[], bool] = lambda: True) -> None:
    """Starts the daemon unless it is running, and waits until `is_ready` returns True.

    A daemon that holds its lock at first may be exiting, so the lock is checked again and again.
    """
    child: subprocess.Popen[bytes] | None = None
    give_up_at = time.monotonic() + _START_TIMEOUT_S
    if daemon.name == "pbs_mom" and daemon.pid():
        _warn_if_gpus_differ(daemon.state_dir)
    with tempfile.TemporaryFile() as error_output:
        while not (daemon.pid() and is_ready()):
            if child is None and not daemon.pid():
                child = _spawn(daemon, error_output)
            elif child and child.poll() is not None and not daemon.pid():
                raise PbsError(
                    1, f"{daemon.name} did not start", _start_error(daemon, error_output)
                )
            if time.monotonic() > give_up_at:
                text = f"{daemon.name} is not ready after {_START_TIMEOUT_S:.0f} s"
                raise PbsError(1, text, f"see its log in {daemon.log_directory}")
            time.sleep(_POLL_S)


def stop(daemon: Daemon) -> None:
    """Stops the daemon with TERM or, if that takes too long, with KILL."""
    process = process_of(daemon)
    # systemd is told first. Otherwise it would take a KILL for a crash, and restart the daemon.
    autostart.stop_unit(daemon.state_dir, daemon.name)
    if process is None:
        return
    processes.send(process, signal.SIGTERM)
    processes.send(process, signal.SIGCONT)
    give_up_at = time.monotonic() + _CHECKPOINT_TIMEOUT_S
    while not wait_for_exit(process):
        if time.monotonic() >= give_up_at or not _is_checkpointing(daemon):
            break
        say("waiting for the checkpoints of jobs with -c shutdown")
    processes.send(process, signal.SIGKILL)
    if not wait_for_exit(process):
        raise PbsError(1, f"{daemon.name} (pid {process.pid}) cannot be stopped")


def process_of(daemon: Daemon) -> processes.Process | None:
    pid = daemon.pid()
    return processes.read(pid) if pid else None


def wait_for_exit(process: processes.Process) -> bool:
    """Waits a limited time for the process to exit, and returns whether it did."""
    give_up_at = time.monotonic() + _STOP_TIMEOUT_S
    while processes.find(process.pid, process.start_ticks):
        if time.monotonic() > give_up_at:
            return False
        time.sleep(_POLL_S)
    return True


def store_fault_of(daemon: Daemon) -> str:
    """If the daemon is a server that has stopped because of its store, this says what is wrong."""
    if daemon.name != "pbs_server" or not os.path.exists(daemon.state_dir.store_fault):
        return ""
    from torsion.server import store_fault

    fault = None if daemon.pid() else store_fault.read(daemon.state_dir)
    return str(fault or "")


def _spawn(daemon: Daemon, error_output: IO[bytes]) -> subprocess.Popen[bytes]:
    """Starts the daemon through its systemd unit if it has one, and otherwise directly."""
    state_dir = daemon.state_dir
    if daemon.name == "pbs_mom":
        given_gpus.remember(state_dir)  # A daemon that systemd starts lacks this shell's variables.
    command = autostart.start_command(state_dir, daemon.name)
    if command is None:
        command = [*_scope_prefix(daemon), *command_wrappers.command_line(daemon.name)]
    return subprocess.Popen(
        command,
        env=os.environ | {"TORSION_HOME": state_dir.path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=error_output,
        start_new_session=True,
    )


def _start_error(daemon: Daemon, error_output: IO[bytes]) -> str:
    """Says why the daemon exited as it started, or where to find out."""
    if autostart.start_command(daemon.state_dir, daemon.name):
        advice = f"see `journalctl -t {daemon.name}`, or its log in {daemon.log_directory}"
        return store_fault_of(daemon) or advice
    error_output.seek(0)
    lines = error_output.read().decode(errors="replace").strip().splitlines()
    if lines:
        return lines[-1]
    # On a full disk, the daemon's error message could not be written either.
    return state_directory_setup.why_short_of_space(daemon.state_dir)


def _warn_if_gpus_differ(state_dir: StateDirectory) -> None:
    """Warns if this shell names other GPUs than those that the running pbs_mom was given."""
    wanted = given_gpus.from_environment(state_dir)
    if wanted is None:
        return
    current = given_gpus.stored(state_dir)
    if wanted != current:
        warn(
            f"pbs_mom is already running, and keeps {given_gpus.VARIABLE}={current};"
            " to change its GPUs, run `torsion down` first"
        )


def _is_checkpointing(daemon: Daemon) -> bool:
    """Whether the daemon is a pbs_mom that still has running jobs with -c shutdown."""
    from torsion.node.monitor.journals import JournalDirectory

    if daemon.name != "pbs_mom" or not os.path.isdir(daemon.state_dir.journal):
        return False
    journal = JournalDirectory(daemon.state_dir.journal)
    return any(
        journal.is_since_reboot(boot) and contents.claim.saves_at_shutdown and contents.end is None
        for _, boot, contents in journal.recover()
    )


def _scope_prefix(daemon: Daemon) -> list[str]:
    """The words that start pbs_mom in a systemd scope of its own, if it needs one.

    Only a node that root starts from a login session does, because the session's cgroup has other
    processes in it.
    """
    if daemon.name != "pbs_mom" or "node" not in daemon.state_dir.roles() or os.geteuid() != 0:
        return []
    with open("/proc/self/cgroup") as file:
        in_login_session = file.read().startswith("0::/user.slice/")
    if not in_login_session or not shutil.which("systemd-run"):
        return []
    options = autostart.accepted_by_systemd_run(list(systemd_units.OWN_SCOPE_OPTIONS))
    return ["systemd-run", *options] if options else []
