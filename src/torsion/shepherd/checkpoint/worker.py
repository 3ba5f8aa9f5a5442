"""A clerk: a child of the shepherd that does the slow work on an image, and can be killed."""

import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from torsion.pbs.escaping import describe_error, one_line
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.system import processes
from torsion.system.clock import boot_clock
from torsion.system.descriptors import close_all_but, write_all

# For criu to notice that the clerk has gone, and let the job go in good order.
_ORDERLY_WITHIN_S = 1.0
_GONE_WITHIN_S = 5.0

# It is given the call that delivers its result, and may go on after that.
Work = Callable[[Callable[[object], None]], None]


class CheckpointFailure(Exception):
    pass


class ImageMissing(CheckpointFailure):
    """The image is not there, at least for this node."""


class JobOwner(NamedTuple):
    uid: int
    gid: int
    groups: list[int]

    @classmethod
    def of(cls, pid: int) -> "JobOwner":
        """From a process that has become the user, which spares a look-up."""
        if not (status := processes.status(pid)):
            raise CheckpointFailure("the job has ended")
        uid, gid = int(status[b"Uid"][0]), int(status[b"Gid"][0])
        return cls(uid, gid, [int(group) for group in status[b"Groups"]])

    @contextmanager
    def acting(self) -> Iterator[None]:
        """With the user's rights to files. The user cannot signal or trace this process."""
        if os.geteuid() == self.uid:
            yield
            return
        os.setgroups(self.groups)
        os.setegid(self.gid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups([])

    def become(self) -> None:
        if os.geteuid() != self.uid:
            os.setgroups(self.groups)
            os.setresgid(self.gid, self.gid, self.gid)
            os.setresuid(self.uid, self.uid, self.uid)


def employ(
    work: Work, pause: Callable[[float], None], limit_s: float, cancelled: Callable[[], object]
) -> Any:
    """Returns the work's result, even if it came in the last moment, or else raises Failure."""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as results:
        try:
            if (pid := os.fork()) == 0:
                _be_clerk(work, writing)
        finally:
            os.close(writing)
        with suppress(OSError):
            os.setpgid(pid, pid)
        give_up_at = boot_clock() + limit_s
        while not (done := _has_ended(pid)) and boot_clock() < give_up_at and not cancelled():
            pause(give_up_at - boot_clock())
        _dismiss(pid, pause, 0 if done or cancelled() else _ORDERLY_WITHIN_S)
        report = results.read(1 << 16) if select.select([results], [], [], 0)[0] else b""
    if report:
        return result_in(report)
    late = f"it did not finish within {limit_s:.0f} s (checkpoint_timeout)"
    raise CheckpointFailure("it was cut short" if done or cancelled() else late)


def perform(work: Work, results: int) -> NoReturn:
    """In a child."""
    delivered = False

    def deliver(result: object, failure: str = "", unseen: bool = False) -> None:
        nonlocal delivered
        if not delivered:
            delivered = True
            write_all(results, pack((result, failure[:2000], unseen)))

    try:
        work(deliver)
        deliver(None)
    except CheckpointFailure as failure:
        deliver(None, str(failure), isinstance(failure, ImageMissing))
    except OSError as error:
        deliver(None, describe_error(error))
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        deliver(None, f"internal fault: {error!r}")
    finally:
        os._exit(0)


def result_in(report: bytes) -> Any:
    result, failure, unseen = unpack(report)
    if failure:
        raise ImageMissing(failure) if unseen else CheckpointFailure(failure)
    return result


def run_program(
    arguments: list[bytes], variables: dict[bytes, bytes], log: bytes, before: Callable[[], None]
) -> NoReturn:
    """In a child. All that it says goes to the log."""
    try:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        before()
        os.execve(arguments[0], arguments, variables)
    except OSError as error:
        os.write(2, f"Error: cannot run {one_line(arguments[0])}: {error.strerror}\n".encode())
    finally:
        os._exit(127)


def _be_clerk(work: Work, results: int) -> NoReturn:
    def in_office(deliver: Callable[[object], None]) -> None:
        close_all_but(results)
        os.setpgid(0, 0)
        os.umask(0o077)
        os.chdir("/")
        processes.rename(processes.CHECKPOINT_WORKER_NAME)
        work(deliver)

    perform(in_office, results)


def _has_ended(pid: int) -> bool:
    """It is not reaped, so its group's id stays ours."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _dismiss(pid: int, pause: Callable[[float], None], grace_s: float) -> None:
    os.kill(pid, signal.SIGKILL)
    kill_at = boot_clock() + grace_s
    while boot_clock() < kill_at and any(
        it.group == pid and not it.dead for it in processes.all_processes()
    ):
        pause(0.02)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    give_up_at = boot_clock() + _GONE_WITHIN_S
    with suppress(ChildProcessError):
        while boot_clock() < give_up_at:
            if not os.waitpid(-pid, os.WNOHANG)[0]:
                pause(0.02)
