"""Mail, sent by following the history through a stored cursor. Nothing ever waits for it.

After a crash, the message that was being sent may be sent again.
"""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import BinaryIO

from torsion.cluster import mail
from torsion.pbs.text import describe_error, one_line
from torsion.server.mail_text import compose
from torsion.server.pipeline import Pipeline
from torsion.store.interface import StoreError, Told

log = logging.getLogger(__name__)
_CURSOR = "mail"
_USUAL_FOLDERS = ("/usr/sbin", "/usr/lib")
_PAGE_ENTRIES = 100
_LOOK_EVERY_S = 0.25
_SEARCH_EVERY_S = 5.0
_SEND_WITHIN_S = 30.0
_RETRY_AFTER_S = (2.0, 15.0)
_TEMPORARY = f"sendmail exited with {os.EX_TEMPFAIL} "
# While sendmail is broken every message takes long, so the oldest are given up.
_STALE_AFTER_S = 24 * 3600


class Mailer:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._found = _search()
        pipeline.engine.cluster.has_sendmail = bool(self._found)
        self._sent = int(pipeline.store.cursor(_CURSOR) or 0)

    async def run(self) -> None:
        search_at = 0.0
        while True:
            with suppress(StoreError):
                if time.monotonic() >= search_at:
                    search_at = time.monotonic() + _SEARCH_EVERY_S
                    await self._find_program()
                for told in self._pipeline.store.mail_due(self._sent, _PAGE_ENTRIES):
                    await self._deliver(told)
                    self._advance(told[0])
                    await asyncio.sleep(0)
            await asyncio.sleep(_LOOK_EVERY_S)

    def _advance(self, sequence: int) -> None:
        self._sent = sequence
        self._pipeline.feed(lambda engine, _: engine.save_cursor(_CURSOR, b"%d" % sequence))

    async def _find_program(self) -> None:
        self._found = await asyncio.to_thread(_search)
        self._pipeline.engine.cluster.has_sendmail = bool(self._found)

    async def _deliver(self, told: Told) -> None:
        _, entry, run = told
        engine = self._pipeline.engine
        cluster, job = engine.cluster, engine.store.job(entry.number)
        if job is None or mail.is_off(cluster):
            return
        job_id, spec = cluster.job_id(job, entry.element), engine.spec(job.number)
        try:
            letter = compose(cluster, entry, job, spec, run)
        except Exception:
            # It is stored as due, so it would otherwise stop the server at every start.
            log.exception("no mail about %s: it cannot be worded", job_id)
            return
        program, failure = cluster.server.sendmail_path or self._found, mail.why_none(cluster)
        if time.time() - entry.at > _STALE_AFTER_S:
            failure = "it is more than a day old"
        elif program:
            command = [program, "-f", cluster.server.mail_from, *letter.recipients]
            failure = await _send(command, letter.message)
            for pause_s in _RETRY_AFTER_S:
                if failure.startswith(_TEMPORARY):
                    await asyncio.sleep(pause_s)
                    failure = await _send(command, letter.message)
        if failure:
            level = logging.WARNING if program else logging.INFO
            log.log(level, "no mail about %s: %s", job_id, failure)


def _search() -> str | None:
    return shutil.which("sendmail", path=os.pathsep.join((*os.get_exec_path(), *_USUAL_FOLDERS)))


def _scratch_file() -> BinaryIO:
    """In memory, so that a full disk stops no mail, if the kernel and Python can."""
    try:
        return open(os.memfd_create("mail"), "w+b", buffering=0)
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(buffering=0)


async def _send(command: list[str], message: bytes) -> str:
    """Returns why it failed. Its input and output are files, which no reader can hold up."""
    try:
        with (
            _scratch_file() as given,
            _scratch_file() as said,
        ):
            given.write(message)
            given.seek(0)
            process = await asyncio.to_thread(
                subprocess.Popen, command, stdin=given, stdout=said, stderr=said, process_group=0
            )
            if not await _ends_in_time(process):
                return f"sendmail did not finish within {_SEND_WITHIN_S:.0f} s"
            complaint = one_line(os.pread(said.fileno(), 300, 0).strip())
    except OSError as error:
        return describe_error(error)
    return f"sendmail exited with {process.returncode} {complaint}" if process.returncode else ""


async def _ends_in_time(process: subprocess.Popen[bytes]) -> bool:
    give_up_at, pause_s = time.monotonic() + _SEND_WITHIN_S, 0.002
    try:
        while process.poll() is None and time.monotonic() < give_up_at:
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, _LOOK_EVERY_S)
        return process.returncode is not None
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
