"""The process that forks shepherds.

Forking this small process costs a tenth of starting Python, and shepherds share its memory. It
is a subreaper too: if a shepherd is killed, the job's processes come here, and are killed in turn.
It outlives pbs_mom for as long as any shepherd does.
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
# Caught rather than ignored, because a program inherits what is ignored.
_SURVIVED = ("SIGCHLD", "SIGHUP", "SIGINT", "SIGQUIT", "SIGPIPE", "SIGTERM", "SIGXFSZ")


def main(socket_path: str, requests_descriptor: str, open_files: str) -> None:
    """Forks one shepherd for each byte read from the descriptor."""
    requests = int(requests_descriptor)
    _take_over_signals()
    processes.become_subreaper(b"pbs_forkserver")
    switch_user.unlock_memory()
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (int(open_files), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    wakeups = signal_pipe()
    poll = select.poll()
    poll.register(wakeups, select.POLLIN)
    poll.register(requests, select.POLLIN)
    gc.freeze()
    shepherds: set[int] = set()
    wanted, wanted_more, strays = 0, True, False
    while wanted_more or shepherds or strays:
        for descriptor, _ in poll.poll(_RETRY_AFTER_MS if wanted or strays else None):
            data = os.read(descriptor, 4096)
            if descriptor == requests and data:
                wanted += len(data)
            elif descriptor == requests:
                poll.unregister(requests)
                wanted, wanted_more = 0, False
        if _reap(shepherds) or strays:
            strays = _kill_strays(shepherds)
        with suppress(BlockingIOError, MemoryError):
            while wanted:
                if (pid := os.fork()) == 0:
                    _be_shepherd(socket_path)
                shepherds.add(pid)
                wanted -= 1


def _take_over_signals() -> None:
    """Whatever pbs_mom's own parent ignored or blocked must not reach jobs."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    for name in _SURVIVED:
        signal.signal(signal.Signals[name], lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _reap(shepherds: set[int]) -> bool:
    """Whether a shepherd died in a way that can leave processes behind."""
    abrupt = False
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            abrupt = abrupt or (pid in shepherds and status != 0)
            shepherds.discard(pid)
    return abrupt


def _kill_strays(shepherds: set[int]) -> bool:
    """Whether there were any."""
    family = processes.ProcessTable(processes.all_processes())
    strays = [child for child in family.children(os.getpid()) if child.pid not in shepherds]
    for stray in strays:
        for process in (stray, *family.descendants(stray.pid)):
            processes.send(process, signal.SIGKILL)
    return bool(strays)


def _be_shepherd(socket_path: str) -> NoReturn:
    status = 1
    try:
        close_all_but()
        processes.become_subreaper(processes.SHEPHERD_NAME)
        status = Shepherd(MomChannel(socket_path)).serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)
