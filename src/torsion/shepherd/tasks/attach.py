"""Answering a run's attach requests, by forking one task server for each client."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from torsion.protocol.streams.resumable_stream import ATTACH_SESSION_PREFIX
from torsion.shepherd.job.process_tree import ProcessTree
from torsion.shepherd.messages import AttachRequest
from torsion.shepherd.tasks.attach_server import AttachServer
from torsion.shepherd.tasks.task_server import TaskDefaults, TaskServer, set_terminal_size
from torsion.shepherd.tasks.x11 import Display
from torsion.system import processes
from torsion.system.descriptors import close_all_but


class _ForkedServer(NamedTuple):
    pid: int
    ticket_pipe: int


class TaskServers:
    """The task servers of one run on this node."""

    def __init__(self, process_tree: ProcessTree) -> None:
        self._process_tree = process_tree
        self._by_session: dict[bytes, _ForkedServer] = {}
        # An interactive job's pseudo-terminal master and X11 display, until a task server has them.
        self.terminal: int | None = None
        self.display: Display | None = None
        self.terminal_server_pid: int | None = None

    @property
    def terminal_has_closed(self) -> bool:
        """Whether the task server that had the terminal has exited."""
        return self.terminal_server_pid in self._process_tree.ended_pids

    def pids(self) -> list[int]:
        return [server.pid for server in self._by_session.values()]

    def attach(self, request: AttachRequest, defaults: Callable[[], TaskDefaults]) -> None:
        """Gives the request's ticket to the task server for its session, which may be a new one."""
        self._forget_ended()
        if request.session not in self._by_session:
            if request.terminal and self.terminal is None:
                return  # The job has no terminal, or another session has it.
            task_defaults = defaults()
            if _is_from_torsion_attach(request) and task_defaults.job_context is None:
                return  # The server repeats the request, so it is served once the login is over.
            self._start(request, task_defaults)
        os.write(self._by_session[request.session].ticket_pipe, request.ticket)

    def close(self) -> None:
        """Closes this process's descriptors, when the run is over."""
        while self._by_session:
            _, server = self._by_session.popitem()
            os.close(server.ticket_pipe)
        if self.terminal is not None:
            os.close(self.terminal)
        if self.display:
            os.close(self.display.listener)

    def _forget_ended(self) -> None:
        for session, server in list(self._by_session.items()):
            if server.pid in self._process_tree.ended_pids:
                os.close(server.ticket_pipe)
                del self._by_session[session]
                if server.pid != self.terminal_server_pid:
                    self._process_tree.stop_watching(server.pid)

    def _start(self, request: AttachRequest, defaults: TaskDefaults) -> None:
        terminal = self.terminal if request.terminal else None
        display = self.display if request.terminal else None
        if request.terminal and terminal is not None:
            set_terminal_size(terminal, *request.terminal)
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            pid = os.fork()
            if pid == 0:
                _run_task_server(request, defaults, reading, terminal, display)
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        self._by_session[request.session] = _ForkedServer(pid, writing)
        self._process_tree.watch(pid)
        if _is_from_torsion_attach(request):
            self._process_tree.attach_server_pids.add(pid)
        if terminal is not None:
            os.close(terminal)
            self.terminal = None
            self.terminal_server_pid = pid
        if display:
            os.close(display.listener)
            self.display = None


def _is_from_torsion_attach(request: AttachRequest) -> bool:
    return request.session.startswith(ATTACH_SESSION_PREFIX) and not request.terminal


def _run_task_server(
    request: AttachRequest,
    defaults: TaskDefaults,
    ticket_pipe: int,
    terminal: int | None,
    display: Display | None,
) -> NoReturn:
    try:
        kept = [ticket_pipe]
        if terminal is not None:
            kept.append(terminal)
        if display:
            kept.append(display.listener)
        close_all_but(*kept)
        processes.set_name(processes.TASK_SERVER_NAME)
        if _is_from_torsion_attach(request):
            AttachServer(defaults, ticket_pipe).serve()
        else:
            TaskServer(defaults, ticket_pipe, terminal, display).serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
