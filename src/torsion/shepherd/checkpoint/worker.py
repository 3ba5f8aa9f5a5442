"""The checkpoint worker: a child of the shepherd that does the slow work on an image.

That work can hang on a file system, so it runs in a process that the shepherd can kill.
"""

import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torsion.pbs.escaping import describe_error, one_line
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.system import processes
from torsion.system.clock import boot_clock
from torsion.system.descriptors import close_all_but, write_all

# criu gets this long to notice that the worker has gone, and to release the job in good order.
_CRIU_EXITS_WITHIN_S = 1.0
_GONE_WITHIN_S = 5.0
_POLL_S = 0.02

SendResult = Callable[[object], None]
# Work is given the function that sends its result, because it may have to go on after that.
Work = Callable[[SendResult], None]


class CheckpointFailure(Exception):
    """A checkpoint or a restore has failed. The text says why."""


class ImageMissing(CheckpointFailure):
    """The image is not there, at least for this node."""


def run_in_worker(
    work: Work, pause: Callable[[float], None], limit_s: float, is_cancelled: Callable[[], bool]
) -> Any:
    """Forks a worker, and returns its result or raises CheckpointFailure.

    A result counts even if it came just before the worker was killed.
    """
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as results:
        try:
            pid = os.fork()
            if pid == 0:
                _run_worker(work, writing)
        finally:
            os.close(writing)
        with suppress(OSError):
            os.setpgid(pid, pid)  # The worker does this too, and either may come first.
        give_up_at = boot_clock() + limit_s
        has_ended = _has_ended(pid)
        while not has_ended and boot_clock() < give_up_at and not is_cancelled():
            pause(give_up_at - boot_clock())
            has_ended = _has_ended(pid)
        _kill_worker(pid, pause, 0 if has_ended or is_cancelled() else _CRIU_EXITS_WITHIN_S)
        has_report = select.select([results], [], [], 0)[0]
        report = results.read(1 << 16) if has_report else b""
    if report:
        return unpack_result(report)
    if has_ended or is_cancelled():
        raise CheckpointFailure("it was cut short")
    raise CheckpointFailure(f"it did not finish within {limit_s:.0f} s (checkpoint_timeout)")


def perform_and_exit(work: Work, result_pipe: int) -> NoReturn:
    """Does the work in a forked child, and writes one report on it for `unpack_result`."""
    has_reported = False

    def report(result: object, failure: str = "", image_is_missing: bool = False) -> None:
        nonlocal has_reported
        if not has_reported:
            has_reported = True
            write_all(result_pipe, pack((result, failure[:2000], image_is_missing)))

    try:
        work(report)
        report(None)
    except CheckpointFailure as failure:
        report(None, str(failure), isinstance(failure, ImageMissing))
    except OSError as error:
        report(None, describe_error(error))
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        report(None, f"internal fault: {error!r}")
    finally:
        os._exit(0)


def unpack_result(report: bytes) -> Any:
    """Returns the result in a child's report, or raises the child's failure."""
    result, failure, image_is_missing = unpack(report)
    if failure:
        raise ImageMissing(failure) if image_is_missing else CheckpointFailure(failure)
    return result


def exec_with_log(
    arguments: list[bytes],
    variables: dict[bytes, bytes],
    log_path: bytes,
    prepare: Callable[[], None],
) -> NoReturn:
    """Turns a forked child into a program whose output goes to a log. It calls `prepare` first."""
    try:
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        prepare()
        os.execve(arguments[0], arguments, variables)
    except OSError as error:
        os.write(2, f"Error: cannot run {one_line(arguments[0])}: {error.strerror}\n".encode())
    finally:
        os._exit(127)


def _run_worker(work: Work, result_pipe: int) -> NoReturn:
    def set_up_and_work(send_result: SendResult) -> None:
        close_all_but(result_pipe)
        os.setpgid(0, 0)
        os.umask(0o077)
        os.chdir("/")
        processes.set_name(processes.CHECKPOINT_WORKER_NAME)
        work(send_result)

    perform_and_exit(set_up_and_work, result_pipe)


def _has_ended(pid: int) -> bool:
    """Whether the worker has ended. It is not reaped, so the id of its group cannot be reused."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _kill_worker(pid: int, pause: Callable[[float], None], grace_s: float) -> None:
    """Kills the worker at once and its process group after the grace period, and reaps them."""
    os.kill(pid, signal.SIGKILL)
    kill_group_at = boot_clock() + grace_s
    while boot_clock() < kill_group_at and _group_is_alive(pid):
        pause(_POLL_S)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    give_up_at = boot_clock() + _GONE_WITHIN_S
    with suppress(ChildProcessError):
        while boot_clock() < give_up_at:
            ended_pid, _ = os.waitpid(-pid, os.WNOHANG)
            if not ended_pid:
                pause(_POLL_S)


def _group_is_alive(group: int) -> bool:
    return any(process.group == group and not process.dead for process in processes.all_processes())
