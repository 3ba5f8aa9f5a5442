"""Running criu in a job's namespaces, and holding it at the moment when the job stands still."""

import os
import re
import select
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torsion.pbs.escaping import one_line
from torsion.shepherd.checkpoint import worker
from torsion.shepherd.checkpoint.worker import CheckpointFailure
from torsion.shepherd.run_order import (
    CheckpointMethod,
)
from torsion.system import namespaces
from torsion.system.descriptors import signal_pipe

# criu runs this at each stage, and gives up if it fails. It fails if the clerk has gone.
ACTION_SCRIPT = b"""#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = "$TORSION_STAGE" ] || exit 0
{ echo >"$TORSION_SCRATCH/reached" && read -r go; } <"$TORSION_SCRATCH/gate"
"""
_COMMON = (b"--manage-cgroups=ignore", b"--file-locks", b"--ghost-limit=1G")
_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ERROR = re.compile(rb"Error(?: \([^)]*\))?: *(.+)")
# criu tries to raise its own limit, and goes on if it may not.
_HARMLESS = b"Can't setup RLIMIT_NOFILE for self"
_MOST_ERRORS = 2


class Criu:
    """For a clerk."""

    def __init__(self, method: CheckpointMethod, scratch: bytes, deputy: int) -> None:
        self._programs = method.programs
        self._limit_s = method.limit_s
        self._scratch = scratch
        self._deputy = deputy
        self.log = os.path.join(os.path.realpath(scratch), b"criu.log")

    def inside(self, work: Callable[[], object]) -> Any:
        """Does it in a child that sees what the job sees."""
        reading, writing = os.pipe()
        if (pid := namespaces.fork_into(self._deputy)) == 0:
            worker.perform(lambda deliver: deliver(work()), writing)
        os.close(writing)
        with open(reading, "rb") as results:
            report = results.read()
        os.waitpid(pid, 0)
        if not report:
            raise CheckpointFailure("the job has ended")
        return worker.result_in(report)

    @contextmanager
    def dumped(self, leader: int, *, stop: bool) -> Iterator[None]:
        """If the body raises, the job runs on. If not, `stop` kills it."""
        words = [b"dump", b"--tree=%d" % leader, b"--timeout=%d" % self._limit_s]
        with self._held(b"post-dump", words + [b"--leave-running"] * (not stop), lambda: None):
            yield

    @contextmanager
    def restored(self, before: Callable[[], None]) -> Iterator[None]:
        """Nothing of the job runs unless the body returns. It then becomes the deputy's child."""
        self.inside(lambda: namespaces.set_last_pid(1))
        with self._held(b"post-restore", [b"restore", b"--restore-detached"], before):
            yield

    @contextmanager
    def _held(self, stage: bytes, words: list[bytes], before: Callable[[], None]) -> Iterator[None]:
        program, script = self._programs
        scratch, log = self._scratch, self.log
        arguments = [
            program,
            *words,
            b"--images-dir",
            scratch,
            b"--action-script",
            script,
            *_COMMON,
        ]
        variables = dict(os.environb) | {b"TORSION_STAGE": stage, b"TORSION_SCRATCH": scratch}
        variables[b"PATH"] = variables.get(b"PATH", b"") + b":" + _PATH
        with ExitStack() as cleanup:
            reached, gate = (self._pipe(cleanup, name) for name in (b"reached", b"gate"))
            wakeups = signal_pipe()
            if (pid := namespaces.fork_into(self._deputy)) == 0:
                worker.run_program(arguments, variables, log, before)
            while not select.select([reached], [], [], 0)[0]:
                if os.waitpid(pid, os.WNOHANG)[0]:
                    raise CheckpointFailure(f"criu {words[0].decode()} failed: {_errors_in(log)}")
                if wakeups in select.select([reached, wakeups], [], [])[0]:
                    os.read(wakeups, 4096)
            try:
                yield
                os.write(gate, b"\n")
            except BaseException:
                cleanup.close()
                raise
            finally:
                status = os.waitpid(pid, 0)[1]
        if status:
            raise CheckpointFailure(f"criu {words[0].decode()} failed: {_errors_in(log)}")

    def _pipe(self, cleanup: ExitStack, name: bytes) -> int:
        os.mkfifo(path := os.path.join(self._scratch, name), 0o600)
        descriptor = os.open(path, os.O_RDWR)
        cleanup.callback(os.close, descriptor)
        return descriptor


def summarize_errors(text: bytes) -> str:
    """The first ones give the cause, and the others follow from those."""
    found = [match[1].strip() for match in _ERROR.finditer(text) if _HARMLESS not in match[1]]
    found = found or text.strip().splitlines()[-1:]
    return one_line(b"; ".join(found[:_MOST_ERRORS])[:600]) or "it said nothing"


def _errors_in(log: bytes) -> str:
    with open(log, "rb") as file:
        return summarize_errors(file.read(1 << 20))
