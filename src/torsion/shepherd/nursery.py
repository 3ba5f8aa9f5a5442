"""The process that forks shepherds, and a shepherd's main loop.

Forking this small process costs a tenth of starting Python, and shepherds share its memory. It
is a subreaper too: if a shepherd is killed, the job's processes come here, and are killed in turn.
It outlives pbs_mom for as long as any shepherd does.
"""

import ctypes
import gc
import math
import os
import resource
import select
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from torsion.shepherd import login, orders, processes
from torsion.shepherd.channel import Channel
from torsion.shepherd.tending import Tending

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_RETRY_AFTER_MS = 200
# Caught rather than ignored, because a program inherits what is ignored.
_SURVIVED = ("SIGCHLD", "SIGHUP", "SIGINT", "SIGQUIT", "SIGPIPE", "SIGTERM", "SIGXFSZ")
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def main(socket_path: str, requests: int, open_files: int) -> None:
    """Forks one shepherd for each byte read from `requests`."""
    _take_over_signals()
    _become_subreaper(b"pbs_nursery")
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (open_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    wakeups, waking = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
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
                    _be_shepherd(socket_path, (requests, wakeups, waking))
                shepherds.add(pid)
                wanted -= 1


def _take_over_signals() -> None:
    """Whatever pbs_mom's own parent ignored or blocked must not reach jobs."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    for name in _SURVIVED:
        signal.signal(signal.Signals[name], lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _become_subreaper(name: bytes) -> None:
    if _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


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
    family = processes.Family(processes.everyone())
    strays = [child for child in family.children(os.getpid()) if child.pid not in shepherds]
    for stray in strays:
        for process in (stray, *family.descendants(stray.pid)):
            processes.send(process, signal.SIGKILL)
    return bool(strays)


def _be_shepherd(socket_path: str, inherited: tuple[int, ...]) -> NoReturn:
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        for descriptor in inherited:
            os.close(descriptor)
        _become_subreaper(b"pbs_shepherd")
        status = _tend_runs(Channel(socket_path))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def _tend_runs(channel: Channel) -> int:
    """One run at a time, which is what makes every orphan that comes here that run's."""
    template, cached = None, None
    while channel.connected and not channel.was_orphaned:
        channel.wait(math.inf)
        if not channel.inbox:
            continue
        kind, *fields = channel.inbox.pop(0)
        if kind == orders.TEMPLATE:
            template = orders.Template(*fields)
        elif kind == orders.LOGIN:
            cached = login.Changes.decode(fields[0])
        elif kind == orders.RUN and template:
            tending = Tending(channel, template, orders.Task(*fields), cached)
            end = tending.run()
            channel.send(orders.ENDED, end, tending.flock.empty and not channel.was_orphaned)
            if not tending.flock.empty:
                return 1
    return 0
