"""Running criu in a job's namespaces, and holding criu at the moment when the job stands still."""

import os
import re
import select
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torsion.pbs.escaping import one_line
from torsion.shepherd.checkpoint import worker
from torsion.shepherd.checkpoint.worker import CheckpointFailure
from torsion.shepherd.job.prologue_epilogue import SYSTEM_PATH
from torsion.shepherd.run_order import CheckpointMethod
from torsion.system import namespaces
from torsion.system.descriptors import signal_pipe

# criu runs this script at each of its stages, and gives up if the script fails. At one stage, the
# script writes to the FIFO `reached`, and waits for a line from the FIFO `gate`. It fails if the
# checkpoint worker has gone.
ACTION_SCRIPT = b"""#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = "$TORSION_STAGE" ] || exit 0
{ echo >"$TORSION_SCRATCH/reached" && read -r go; } <"$TORSION_SCRATCH/gate"
"""
_COMMON_OPTIONS = (b"--manage-cgroups=ignore", b"--file-locks", b"--ghost-limit=1G")
_ERROR_LINE = re.compile(rb"Error(?: \([^)]*\))?: *(.+)")
# criu tries to raise its own limit, and goes on if it may not.
_HARMLESS_ERROR = b"Can't setup RLIMIT_NOFILE for self"
_MAX_ERRORS_SHOWN = 2


class Criu:
    """Runs criu for a checkpoint worker. criu's own files are in the scratch directory."""

    def __init__(self, method: CheckpointMethod, scratch: bytes, executor_pid: int) -> None:
        self._programs = method.programs
        self._limit_s = method.limit_s
        self._scratch = scratch
        self._executor_pid = executor_pid
        self.log_path = os.path.join(os.path.realpath(scratch), b"criu.log")

    def call_in_namespaces(self, function: Callable[[], object]) -> Any:
        """Calls the function in a child that sees what the job sees, and returns its result."""
        reading, writing = os.pipe()
        pid = namespaces.fork_into(self._executor_pid)
        if pid == 0:
            worker.perform_and_exit(lambda send_result: send_result(function()), writing)
        os.close(writing)
        with open(reading, "rb") as results:
            report = results.read()
        os.waitpid(pid, 0)
        if not report:
            raise CheckpointFailure("the job has ended")
        return worker.unpack_result(report)

    @contextmanager
    def dumped(self, leader: int, *, stop: bool) -> Iterator[None]:
        """Dumps the job, and keeps it standing still during the block.

        If the block raises, the job runs on. Otherwise the job is then killed, if `stop` is set.
        """
        arguments = [b"dump", b"--tree=%d" % leader, b"--timeout=%d" % self._limit_s]
        if not stop:
            arguments.append(b"--leave-running")
        with self._held_at(b"post-dump", arguments, lambda: None):
            yield

    @contextmanager
    def restored(self, prepare: Callable[[], None]) -> Iterator[None]:
        """Restores the job, and keeps it standing still during the block.

        The job runs only if the block returns, and its script is then a child of the executor.
        `prepare` is called in the process that becomes criu.
        """
        # criu itself must get a low pid, which the job does not need.
        self.call_in_namespaces(lambda: namespaces.set_last_pid(1))
        with self._held_at(b"post-restore", [b"restore", b"--restore-detached"], prepare):
            yield

    @contextmanager
    def _held_at(
        self, stage: bytes, arguments: list[bytes], prepare: Callable[[], None]
    ) -> Iterator[None]:
        """Runs criu up to the stage, then the block, and then the rest of criu."""
        program, action_script = self._programs
        options = [b"--images-dir", self._scratch, b"--action-script", action_script]
        command = [program, *arguments, *options, *_COMMON_OPTIONS]
        variables = dict(os.environb) | {b"TORSION_STAGE": stage, b"TORSION_SCRATCH": self._scratch}
        variables[b"PATH"] = variables.get(b"PATH", b"") + b":" + SYSTEM_PATH
        with ExitStack() as cleanup:
            reached = self._open_fifo(cleanup, b"reached")
            gate = self._open_fifo(cleanup, b"gate")
            wakeups = signal_pipe()
            pid = namespaces.fork_into(self._executor_pid)
            if pid == 0:
                worker.exec_with_log(command, variables, self.log_path, prepare)
            if not _reaches_stage(pid, reached, wakeups):
                raise self._failure(arguments[0])
            try:
                yield
                os.write(gate, b"\n")
            except BaseException:
                cleanup.close()  # This makes the action script fail, so that criu exits.
                raise
            finally:
                _, wait_status = os.waitpid(pid, 0)
        if wait_status:
            raise self._failure(arguments[0])

    def _open_fifo(self, cleanup: ExitStack, name: bytes) -> int:
        path = os.path.join(self._scratch, name)
        os.mkfifo(path, 0o600)
        descriptor = os.open(path, os.O_RDWR)
        cleanup.callback(os.close, descriptor)
        return descriptor

    def _failure(self, action: bytes) -> CheckpointFailure:
        return CheckpointFailure(f"criu {action.decode()} failed: {summarize_log(self.log_path)}")


def summarize_errors(text: bytes) -> str:
    """Returns the first errors in criu's output, which give the cause, or else its last line."""
    errors = [
        match[1].strip() for match in _ERROR_LINE.finditer(text) if _HARMLESS_ERROR not in match[1]
    ]
    if not errors:
        errors = text.strip().splitlines()[-1:]
    return one_line(b"; ".join(errors[:_MAX_ERRORS_SHOWN])[:600]) or "it said nothing"


def summarize_log(path: bytes) -> str:
    with open(path, "rb") as file:
        return summarize_errors(file.read(1 << 20))


def _reaches_stage(criu_pid: int, reached: int, wakeups: int) -> bool:
    """Waits until the action script writes to its FIFO. Returns False if criu exits first."""
    while not select.select([reached], [], [], 0)[0]:
        ended_pid, _ = os.waitpid(criu_pid, os.WNOHANG)
        if ended_pid:
            return False
        ready, _, _ = select.select([reached, wakeups], [], [])
        if wakeups in ready:
            os.read(wakeups, 4096)
    return True
