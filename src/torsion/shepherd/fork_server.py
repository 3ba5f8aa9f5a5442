"""The fork server: the small process that forks shepherds for pbs_mom.

Forking it costs a tenth as much as starting Python, and the shepherds share its memory. It is also
a subreaper. If a shepherd is killed, the job's processes become the fork server's children, and it
kills them. It outlives pbs_mom for as long as any shepherd does.
"""

import gc
import os
import resource
import select
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from torsion.shepherd.channel import MomChannel
from torsion.shepherd.main import Shepherd
from torsion.system import processes, switch_user
from torsion.system.descriptors import close_all_but, signal_pipe

_RETRY_AFTER_MS = 200
# These are caught rather than ignored, because a job would inherit an ignored signal.
_SURVIVED_SIGNALS = (
    signal.SIGCHLD,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGPIPE,
    signal.SIGTERM,
    signal.SIGXFSZ,
)


def main(socket_path: str, requests_descriptor: str, open_files_limit: str) -> None:
    """Forks one shepherd for each byte that pbs_mom writes to the pipe of requests."""
    _reset_signals()
    processes.become_subreaper()
    processes.set_name(processes.FORK_SERVER_NAME)
    switch_user.lift_memory_lock_limit()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(open_files_limit), hard_limit))
    _serve(socket_path, int(requests_descriptor))


def _serve(socket_path: str, requests: int) -> None:
    wakeups = signal_pipe()
    poll = select.poll()
    poll.register(wakeups, select.POLLIN)
    poll.register(requests, select.POLLIN)
    gc.freeze()  # Otherwise a shepherd's garbage collector would copy the shared pages.
    shepherd_pids: set[int] = set()
    wanted_count = 0
    takes_requests = True
    has_orphans = False
    while takes_requests or shepherd_pids or has_orphans:
        for descriptor, _ in poll.poll(_RETRY_AFTER_MS if wanted_count or has_orphans else None):
            data = os.read(descriptor, 4096)
            if descriptor == requests and data:
                wanted_count += len(data)
            elif descriptor == requests:
                poll.unregister(requests)
                wanted_count = 0
                takes_requests = False
        shepherd_failed = _reap(shepherd_pids)
        if shepherd_failed or has_orphans:
            has_orphans = _kill_orphans(shepherd_pids)
        with suppress(BlockingIOError, MemoryError):  # A fork that fails is tried again later.
            while wanted_count:
                pid = os.fork()
                if pid == 0:
                    _run_shepherd(socket_path)
                shepherd_pids.add(pid)
                wanted_count -= 1


def _reset_signals() -> None:
    """Keeps jobs from inheriting the signals that pbs_mom's own parent ignored or blocked."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    for number in _SURVIVED_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _reap(shepherd_pids: set[int]) -> bool:
    """Reaps ended children, and returns whether a shepherd may have left processes behind."""
    shepherd_failed = False
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid in shepherd_pids and status != 0:
                shepherd_failed = True
            shepherd_pids.discard(pid)
    return shepherd_failed


def _kill_orphans(shepherd_pids: set[int]) -> bool:
    """Kills each child that is no shepherd, and its descendants. Returns whether there were any."""
    table = processes.ProcessTable(processes.all_processes())
    orphans = [child for child in table.children(os.getpid()) if child.pid not in shepherd_pids]
    for orphan in orphans:
        for process in (orphan, *table.descendants(orphan.pid)):
            processes.send(process, signal.SIGKILL)
    return bool(orphans)


def _run_shepherd(socket_path: str) -> NoReturn:
    status = 1
    try:
        close_all_but()
        processes.become_subreaper()
        processes.set_name(processes.SHEPHERD_NAME)
        status = Shepherd(MomChannel(socket_path)).serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)
