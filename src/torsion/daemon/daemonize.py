"""A daemon's life as a process."""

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
from torsion.daemon.logs import DailyLog
from torsion.daemon.restore_removed_files import FileRestorer
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

ALREADY_RUNNING = 3
_MOST_OPEN_FILES = 1 << 20
log = logging.getLogger(__name__)


class DaemonContext(NamedTuple):
    home: StateDirectory
    log: DailyLog
    open_files: int
    inherited_open_files: int  # The soft limit before we raised it, which jobs get back.
    upkeep: FileRestorer


def run_daemon(
    name: str,
    home: StateDirectory,
    lock_path: str,
    log_folder: str,
    serve: Callable[[DaemonContext], Coroutine[Any, Any, None]],
) -> int:
    """Runs `serve` until TERM or INT cancels it, or the daemon's folder is removed."""
    os.umask(0o077)
    systemd.take_over()
    state_directory_setup.claim(home)
    if not (held := pid_lock.acquire(lock_path)):
        cause = f"its pid is {pid_lock.holder(lock_path)}"
        raise PbsError(ALREADY_RUNNING, f"already running in {home.path}", cause)
    os.chdir("/")
    with suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _MOST_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    daily = DailyLog(log_folder, name)
    logging.basicConfig(level=logging.INFO, handlers=[daily], format="%(message)s")
    log.info("Torsion %s started", __version__)
    gc.freeze()
    gc.enable()
    try:
        upkeep = FileRestorer(home, held)
        uvloop.run(
            _until_signalled(serve(DaemonContext(home, daily, raised, soft, upkeep)), upkeep)
        )
    except Exception as error:
        log.info("stopped by an error: %s", error, exc_info=not isinstance(error, PbsError))
        raise
    finally:
        daily.on_warning = None
        daily.unfold()
    log.info("stopped")
    return 0


def file_view() -> str:
    """The same for two processes only if every path names the same file for both."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot, root = file.read().strip(), os.stat("/")
    return f"{boot} {os.readlink('/proc/self/ns/mnt')} {root.st_dev} {root.st_ino}"


def release_memory() -> None:
    """Hands back to the system what a burst of work left free in the heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


async def _until_signalled(serving: Coroutine[Any, Any, None], upkeep: FileRestorer) -> None:
    loop = asyncio.get_running_loop()
    task = loop.create_task(serving)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, task.cancel)
    systemd.feed_watchdog()
    watching = loop.create_task(upkeep.run())
    watching.add_done_callback(lambda _: task.cancel())
    with suppress(asyncio.CancelledError):
        await task
    if watching.done():
        watching.result()
