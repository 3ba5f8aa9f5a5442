"""Running a daemon as a process: its lock, limits, log, event loop and signals."""

import asyncio
import ctypes
import gc
import logging
import os
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import uvloop

from torsion import __version__
from torsion.daemon import pid_lock, state_directory_setup, systemd
from torsion.daemon.clock import boot_id
from torsion.daemon.logs import DailyLog
from torsion.daemon.restore_removed_files import FileRestorer
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)

_EXIT_ALREADY_RUNNING = 3
_MAX_OPEN_FILES = 1 << 20


class DaemonContext(NamedTuple):
    """What `run_daemon` has set up for a daemon's main coroutine."""

    state_dir: StateDirectory
    log: DailyLog
    open_files: int  # The daemon's limit on open files.
    inherited_open_files: int  # The soft limit before the daemon raised it. Jobs get this one.
    file_restorer: FileRestorer


def run_daemon(
    name: str,
    state_dir: StateDirectory,
    lock_path: str,
    log_directory: str,
    serve: Callable[[DaemonContext], Coroutine[Any, Any, None]],
) -> int:
    """Runs `serve` until SIGTERM or SIGINT arrives, or the daemon's directory is removed."""
    os.umask(0o077)
    systemd.consume_environment()
    state_directory_setup.claim(state_dir)
    lock = pid_lock.acquire(lock_path)
    if lock is None:
        cause = f"its pid is {pid_lock.holder(lock_path)}"
        raise PbsError(_EXIT_ALREADY_RUNNING, f"already running in {state_dir.path}", cause)
    os.chdir("/")
    with suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)
    inherited_open_files, open_files = _raise_open_file_limit()
    daily_log = DailyLog(log_directory, name)
    logging.basicConfig(level=logging.INFO, handlers=[daily_log], format="%(message)s")
    log.info("Torsion %s started", __version__)
    # What has been imported lives as long as the process, so collections need not visit it.
    gc.freeze()
    gc.enable()
    try:
        restorer = FileRestorer(state_dir, lock)
        context = DaemonContext(state_dir, daily_log, open_files, inherited_open_files, restorer)
        uvloop.run(_serve_until_stopped(serve(context), restorer))
    except Exception as error:
        log.info("stopped by an error: %s", error, exc_info=not isinstance(error, PbsError))
        raise
    finally:
        daily_log.on_warning = None
        daily_log.report_repeats()
    log.info("stopped")
    return 0


def filesystem_view() -> str:
    """Returns a text that two processes share only if every path names the same file for both."""
    root = os.stat("/")
    return f"{boot_id()} {os.readlink('/proc/self/ns/mnt')} {root.st_dev} {root.st_ino}"


def release_memory() -> None:
    """Returns to the system the heap memory that a burst of work has left free."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _raise_open_file_limit() -> tuple[int, int]:
    """Raises the soft limit on open files, and returns its old and new values."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _MAX_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return soft, raised


async def _serve_until_stopped(main: Coroutine[Any, Any, None], restorer: FileRestorer) -> None:
    loop = asyncio.get_running_loop()
    serving = loop.create_task(main)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, serving.cancel)
    systemd.feed_watchdog()
    restoring = loop.create_task(restorer.run())
    restoring.add_done_callback(lambda _: serving.cancel())
    with suppress(asyncio.CancelledError):
        await serving
    if restoring.done():
        restoring.result()  # This raises the error that stopped the daemon.
