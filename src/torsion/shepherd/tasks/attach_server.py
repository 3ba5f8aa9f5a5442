"""The attach server: the kind of task server that serves one `torsion attach`.

It runs one process, with what the job's script got. It is a subreaper, so all that this process
starts stays beneath it. That is how the run tells attached processes from the job's own.
"""

import errno
import os
import signal
from contextlib import ExitStack
from typing import Any

from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.protocol.streams import resumable_stream
from torsion.shepherd.tasks.task_server import STDOUT, TaskDefaults, TaskServer, set_terminal_size
from torsion.system import processes
from torsion.system.launch_process import ProcessSpec, launch

_TASK = 0  # The number of the only task.


class AttachServer(TaskServer):
    """Runs a command or a shell, on pipes or on a pseudo-terminal of its own."""

    def __init__(self, defaults: TaskDefaults, ticket_pipe: int) -> None:
        super().__init__(defaults, ticket_pipe, terminal=None, display=None)
        assert defaults.job_context is not None
        self._context = defaults.job_context
        self._own_terminal: int | None = None  # The master, until the hang-up.
        self._has_children = False
        self._has_hung_up = False
        processes.become_subreaper()

    def _is_finished(self) -> bool:
        # Nobody can come back to this process, so it does not wait for ever as a task does.
        if self._client_has_left() and not self._has_hung_up:
            self._hang_up()
        return not self._has_children and super()._is_finished()

    def _handle_message(self, kind: str, fields: list[Any]) -> None:
        if kind == resumable_stream.START_ATTACHED:
            self._start_attached(*fields)
        elif kind == resumable_stream.RESIZE and self._own_terminal is not None:
            set_terminal_size(self._own_terminal, *fields)
        elif kind in (resumable_stream.INPUT, resumable_stream.SIGNAL):
            super()._handle_message(kind, fields)

    def _start_attached(
        self, command: list[bytes], variables: dict[bytes, bytes], terminal_size: list[int] | None
    ) -> None:
        context = self._context
        arguments = command or [context.shell]
        self._variables = dict(context.variables)
        self._enter_directory(context.variables[b"PWD"])
        os.umask(context.umask)
        try:
            process = self._process_spec(arguments, variables, context.limits)
            if terminal_size:
                self._launch_on_terminal(process, *terminal_size)
            else:
                self._launch_on_pipes(_TASK, process, gets_input=True)
        except OSError as error:
            # The statuses are those that a shell gives.
            if error.errno == errno.ENOENT:
                status, cause = exit_status.NO_INTERPRETER, "command not found"
            else:
                status, cause = exit_status.CANNOT_EXECUTE, str(error.strerror)
            line_end = "\r\n" if terminal_size else "\n"  # The client's terminal is in raw mode.
            error_text = f"torsion: {one_line(arguments[0])}: {cause}{line_end}"
            self._report_failure(_TASK, error_text, status)
        else:
            self._has_children = True

    def _launch_on_terminal(self, process: ProcessSpec, rows: int, columns: int) -> None:
        # The slave stays open here. Otherwise the master's output would end whenever the process
        # closed its streams, although it may open /dev/tty again.
        master, slave = os.openpty()
        with ExitStack() as on_failure:
            on_failure.callback(os.close, master)
            on_failure.callback(os.close, slave)
            set_terminal_size(master, rows, columns)
            os.set_blocking(master, False)
            process = process._replace(streams=(slave, slave, slave), has_terminal=True)
            self._tasks[launch(process)] = _TASK
            on_failure.pop_all()
        self._own_terminal = self._input = master
        self._outputs[master] = (_TASK, STDOUT)

    def _reap_tasks(self) -> None:
        """Reaps the task, and the orphans that this process has adopted."""
        try:
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if pid in self._tasks:
                    if self._job_is_ending:
                        self._stream.send(resumable_stream.JOB_ENDING)
                    self._report_exit(self._tasks.pop(pid), wait_status)
        except ChildProcessError:
            self._has_children = False

    def _hang_up(self) -> None:
        self._has_hung_up = True
        self._stream.peer_gone = True  # From now on, output is dropped.
        super()._hang_up()
        self._signal_tasks(signal.SIGCONT)  # A stopped process would not act on the SIGHUP.
        if self._own_terminal is not None:
            if self._outputs.pop(self._own_terminal, None):
                os.close(self._own_terminal)
            self._own_terminal = self._input = None
