"""Finding and running the sendmail program, without ever blocking the event loop."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import BinaryIO

from torsion.pbs.escaping import describe_error, one_line

_USUAL_DIRECTORIES = ("/usr/sbin", "/usr/lib")
_TIMEOUT_S = 30.0
_MAX_OUTPUT_BYTES = 300


class MailFailed(Exception):
    """A message was not sent. The text says why."""


class MailDeferred(MailFailed):
    """sendmail has reported a temporary failure, so the message can be tried again later."""


def find() -> str | None:
    """Returns the path of sendmail, if it is on the PATH or in one of its usual directories."""
    directories = (*os.get_exec_path(), *_USUAL_DIRECTORIES)
    return shutil.which("sendmail", path=os.pathsep.join(directories))


async def run(command: list[str], message: bytes) -> None:
    """Runs sendmail with the message as its input. Raises MailFailed or MailDeferred."""
    try:
        # These are files, because a process that sendmail leaves behind could hold a pipe open.
        with _scratch_file() as input_file, _scratch_file() as output_file:
            input_file.write(message)
            input_file.seek(0)
            # asyncio's subprocesses start on the event loop, which a hung file system would block.
            process = await asyncio.to_thread(
                subprocess.Popen,
                command,
                stdin=input_file,
                stdout=output_file,
                stderr=output_file,
                process_group=0,
            )
            status = await _wait_or_kill(process)
            output = one_line(os.pread(output_file.fileno(), _MAX_OUTPUT_BYTES, 0).strip())
    except OSError as error:
        raise MailFailed(describe_error(error)) from None
    if status:
        failure = MailDeferred if status == os.EX_TEMPFAIL else MailFailed
        raise failure(f"sendmail exited with {status} {output}".strip())


async def _wait_or_kill(process: subprocess.Popen[bytes]) -> int:
    """Returns the exit status. On a timeout or a cancellation, the process group is killed."""
    status: Future[int] = Future()
    status.set_running_or_notify_cancel()
    try:
        # A daemon thread lets the server exit even if the process cannot be killed.
        Thread(target=lambda: status.set_result(process.wait()), daemon=True).start()
        return await asyncio.wait_for(asyncio.wrap_future(status), _TIMEOUT_S)
    except TimeoutError:
        raise MailFailed(f"sendmail did not finish within {_TIMEOUT_S:.0f} s") from None
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def _scratch_file() -> BinaryIO:
    """Opens a nameless file, in memory where that is possible, so a full disk stops no mail."""
    try:
        return open(os.memfd_create("mail"), "w+b", buffering=0)
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(buffering=0)
