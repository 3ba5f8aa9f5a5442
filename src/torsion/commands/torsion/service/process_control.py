"""Starting and stopping a home's daemons in the background."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

from torsion.commands.common.command import say
from torsion.commands.torsion.service import autostart, systemd_units
from torsion.daemon import command_wrappers, given_gpus, pid_lock, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory
from torsion.system import processes

START_WITHIN_S = 120.0
POLL_S = 0.01
_STOP_WITHIN_S, _SAVE_WITHIN_S = 20.0, 660.0


class Daemon(NamedTuple):
    name: str
    lock: str
    logs: str
    home: StateDirectory


def server_of(home: StateDirectory) -> Daemon:
    return Daemon("pbs_server", home.server_lock, home.server_logs, home)


def mom_of(home: StateDirectory) -> Daemon:
    return Daemon("pbs_mom", home.mom_lock, home.mom_logs, home)


def held_in(home: StateDirectory) -> list[Daemon]:
    roles = home.roles()
    servers = [server_of(home)] if not roles or "server" in roles else []
    return servers + ([] if roles == ["server"] else [mom_of(home)])


def ensure(home: StateDirectory, daemon: Daemon, ready: Callable[[], bool]) -> None:
    """Starts the daemon unless it runs. One that holds its lock now may be dying, so look again."""
    started: subprocess.Popen[bytes] | None = None
    give_up_at = time.monotonic() + START_WITHIN_S
    if daemon.name == "pbs_mom" and pid_lock.holder(daemon.lock):
        _warn_of_other_gpus(home)
    with tempfile.TemporaryFile() as complaints:
        while not (pid_lock.holder(daemon.lock) and ready()):
            if started is None and not pid_lock.holder(daemon.lock):
                if daemon.name == "pbs_mom":
                    given_gpus.remember(home)  # A daemon that systemd starts lacks our variables.
                started = subprocess.Popen(
                    autostart.start_command(home, daemon.name)
                    or [*_wrapper(home, daemon), *command_wrappers.command_line(daemon.name)],
                    env=os.environ | {"TORSION_HOME": home.path},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=complaints,
                    start_new_session=True,
                )
            elif started and started.poll() is not None and not pid_lock.holder(daemon.lock):
                complaints.seek(0)
                last_words = complaints.read().decode(errors="replace").strip().splitlines()[-1:]
                if autostart.start_command(home, daemon.name):
                    last_words = [f"see `journalctl -t {daemon.name}`, or its log in {daemon.logs}"]
                    if fault := store_fault_of(daemon):
                        last_words = [fault]
                # On a full disk, its last words could not be written either.
                last_words = last_words or [state_directory_setup.why_cramped(home)]
                raise PbsError(1, f"{daemon.name} did not start", *last_words)
            if time.monotonic() > give_up_at:
                complaint = f"{daemon.name} is not ready after {START_WITHIN_S:.0f} s"
                raise PbsError(1, complaint, f"see its log in {daemon.logs}")
            time.sleep(POLL_S)


def store_fault_of(daemon: Daemon) -> str:
    """Why a server that is not running gave up on its store, if it did."""
    if daemon.name != "pbs_server" or not os.path.exists(daemon.home.store_fault):
        return ""
    from torsion.server import store_fault

    fault = None if pid_lock.holder(daemon.lock) else store_fault.read(daemon.home)
    return str(fault or "")


def process_of(daemon: Daemon) -> processes.Process | None:
    pid = pid_lock.holder(daemon.lock)
    return processes.read(pid) if pid else None


def stop(daemon: Daemon) -> None:
    process = process_of(daemon)
    # Or systemd would take a KILL for a crash, and start it again.
    autostart.stop_unit(daemon.home, daemon.name)
    if process is None:
        return
    for number in (signal.SIGTERM, signal.SIGCONT):
        processes.send(process, number)
    give_up_at = time.monotonic() + _SAVE_WITHIN_S
    while not await_exit(process) and time.monotonic() < give_up_at and _is_saving(daemon):
        say("torsion", "waiting for the checkpoints of jobs with -c shutdown")
    processes.send(process, signal.SIGKILL)
    if await_exit(process):
        return
    raise PbsError(1, f"{daemon.name} (pid {process.pid}) cannot be stopped")


def await_exit(process: processes.Process) -> bool:
    give_up_at = time.monotonic() + _STOP_WITHIN_S
    while processes.find(process.pid, process.start_ticks):
        if time.monotonic() > give_up_at:
            return False
        time.sleep(POLL_S)
    return True


def _warn_of_other_gpus(home: StateDirectory) -> None:
    wanted = given_gpus.from_environment(home)
    if wanted is not None and wanted != (kept := given_gpus.stored(home)):
        fact = f"pbs_mom is already running, and keeps {given_gpus.VARIABLE}={kept}"
        say("torsion", f"warning: {fact}; to change its GPUs, run `torsion down` first")


def _is_saving(daemon: Daemon) -> bool:
    from torsion.node.monitor.journals import JournalReader

    if daemon.name != "pbs_mom" or not os.path.isdir(daemon.home.journal):
        return False
    claims = JournalReader(daemon.home.journal)
    return any(
        claims.is_since_reboot(boot) and it.claim.saves_at_shutdown and it.end is None
        for _, boot, it in claims.recover()
    )


def _wrapper(home: StateDirectory, daemon: Daemon) -> tuple[str, ...]:
    """Only for a node that root starts from a login, whose cgroup has other processes."""
    if daemon.name != "pbs_mom" or "node" not in home.roles() or os.geteuid() != 0:
        return ()
    with open("/proc/self/cgroup") as file:
        in_session = file.read().startswith("0::/user.slice/")
    if not in_session or not shutil.which("systemd-run"):
        return ()
    options = autostart.accepted_by_systemd_run(list(systemd_units.IN_OWN_SCOPE))
    return ("systemd-run", *options) if options else ()
