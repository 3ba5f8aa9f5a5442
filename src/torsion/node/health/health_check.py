"""Whether the node is fit to start jobs. Its running jobs go on either way."""

import asyncio
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from torsion.daemon.command_wrappers import helper_line
from torsion.model.settings import JOB_END, JOB_START
from torsion.node import gpus
from torsion.node.health import filesystem_probe
from torsion.node.health.mounts import Mounts
from torsion.node.host_info import HostInfo
from torsion.node.launch.find_hooks import check_script
from torsion.pbs.escaping import describe_error, one_line
from torsion.pbs.units import format_size
from torsion.protocol.node_messages import NodeLoad

_HUNG_AFTER_S = 10.0
_WHILE_UNWELL_EVERY_S = 3.0
_LEAST_PAUSE_S = 0.5
_POLL_S = (0.002, 0.05)
_COUNT_GPUS_WITHIN_S = 60
_AWAIT_FIRST_COUNT_S = 5.0
_LONGEST_WAIT_FOR_DRIVER_S = 3600.0
_MOST_OUTPUT_BYTES = 64 * 1024
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class HealthChecker:
    def __init__(
        self, site: HostInfo, changed: Callable[[], None], counted_gpus: Callable[[], None]
    ) -> None:
        self._site = site
        self._changed = changed
        self._counted_gpus = counted_gpus
        self._troubles = {"files": "", "script": "", "memory": ""}
        self._troubles["gpus"] = "its first health check is counting its GPUs"
        self._due = {"files": asyncio.Event(), "script": asyncio.Event()}
        self._configured = False
        self._mounts = Mounts()
        self._first_count = asyncio.Event()
        self._recount = asyncio.Event()
        # The outcomes of the script's next run and of its present one, if a job is the occasion.
        self._next_job_check: asyncio.Future[str] | None = None
        self._running_job_check: asyncio.Future[str] | None = None
        self._job_check_due = asyncio.Event()

    def load(self) -> NodeLoad:
        available, least = self._site.available_bytes(), self._site.settings.least_memory_bytes
        pressure = f"it is under memory pressure: less than {format_size(least)} is available"
        self._troubles["memory"] = pressure if available < least else ""
        return NodeLoad(
            os.getloadavg()[0], available, "; ".join(filter(None, self._troubles.values()))
        )

    def reconfigure(self) -> None:
        if not self._configured and self._site.settings.check_script:
            self._troubles["script"] = "its first health check is running"
        self._configured = True
        self.check_now()

    def check_now(self) -> None:
        for due in self._due.values():
            due.set()

    def check_afresh(self) -> None:
        """An admin asks, who may have mended the node or taken a mount away on purpose."""
        self._mounts.forget()
        self._recount.set()
        self.check_now()

    def check_before_job(self) -> asyncio.Future[str] | None:
        """The run of the script that a new job must await. Its result is the trouble, if any."""
        self._check_at(JOB_START)
        return self._next_job_check or self._running_job_check

    def check_after_job(self) -> None:
        self._check_at(JOB_END)

    def doubt(self) -> None:
        """A job could not be started."""
        self._due["files"].set()

    async def watch_files(self) -> None:
        await self._due["files"].wait()
        while True:
            trouble = await self._check("files", self._check_files)
            await asyncio.sleep(_LEAST_PAUSE_S)
            await _wait(self._due["files"], self._interval_s(trouble) - _LEAST_PAUSE_S)

    async def watch_script(self) -> None:
        """One run of the script serves all the jobs that started or ended before it began."""
        await self._due["script"].wait()
        while True:
            self._running_job_check, self._next_job_check = self._next_job_check, None
            self._job_check_due.clear()
            trouble = await self._check("script", self._check_script)
            if self._running_job_check:
                self._running_job_check.set_result(trouble)
                self._running_job_check = None
            await _wait(self._job_check_due, _LEAST_PAUSE_S)
            await _wait(self._due["script"], self._interval_s(trouble) - _LEAST_PAUSE_S)

    async def watch_gpus(self) -> None:
        """Counts them until that succeeds."""
        pause_s = _WHILE_UNWELL_EVERY_S
        while True:
            self._recount.clear()
            try:
                trouble = await self._count_gpus()
            except OSError as error:
                trouble = gpus.cannot_count(describe_error(error))
            # The server must learn of the cards before it learns that the node is well.
            self._counted_gpus()
            self._note("gpus", trouble)
            self._first_count.set()
            if trouble:
                await _wait(self._recount, _WHILE_UNWELL_EVERY_S)
            elif self._site.gpus.lacks_driver:
                await _wait(self._recount, pause_s)
                pause_s = min(2 * pause_s, _LONGEST_WAIT_FOR_DRIVER_S)
            else:
                return

    async def await_first_gpu_count(self) -> None:
        """A node that waits briefly can name its cards when it first greets the server."""
        await _wait(self._first_count, _AWAIT_FIRST_COUNT_S)

    def _check_at(self, moment: str) -> None:
        settings = self._site.settings
        if settings.check_script and moment in settings.check_at and not self._next_job_check:
            self._next_job_check = asyncio.get_running_loop().create_future()
            self._job_check_due.set()
            self._due["script"].set()

    async def _check(self, kind: str, check: Callable[[], Awaitable[str]]) -> str:
        self._due[kind].clear()
        try:
            trouble = await check()
        except OSError as error:
            trouble = f"its health cannot be checked: {describe_error(error)}"
        self._note(kind, trouble)
        return trouble

    def _interval_s(self, trouble: str) -> float:
        every_s = self._site.settings.check_every_s
        return min(every_s, _WHILE_UNWELL_EVERY_S) if trouble else every_s

    def _note(self, kind: str, trouble: str) -> None:
        if trouble != self._troubles[kind]:
            self._troubles[kind] = trouble
            self._changed()

    async def _count_gpus(self) -> str:
        """It asks the driver's own command, so that a hung driver cannot hang this process."""
        cards = self._site.gpus
        if cards.wants_none:
            cards.note_unneeded()
            return ""
        if not (program := shutil.which(gpus.PROGRAM) or shutil.which(gpus.PROGRAM, path=_PATH)):
            return cards.note_no_program()
        late = gpus.cannot_count(f"{gpus.PROGRAM} did not finish within {_COUNT_GPUS_WITHIN_S} s")
        command = [program, *gpus.QUERY]
        code, lines = await self._run("gpus", command, _COUNT_GPUS_WITHIN_S, lambda _: late)
        return late if code is None else cards.note_listing(code, lines)

    async def _check_files(self) -> str:
        site, home = self._site, self._site.home
        folders = [home.journal, home.scripts, home.node_files, home.undelivered, site.tmpdir]
        if site.settings.spool_dir:
            folders.append(site.settings.spool_dir)
        demands = [f"{filesystem_probe.WRITABLE}:{folder}" for folder in folders]
        # A workstation's hung sshfs is no reason to stop its owner's jobs.
        if site.shared:
            wanted = self._mounts.wanted()
            demands += [f"{filesystem_probe.MOUNTED}:{point}" for point in wanted.missing]
            demands += [f"{filesystem_probe.WORKING}:{point}" for point in wanted.working]
            demands += [f"{filesystem_probe.ANSWERING}:{point}" for point in wanted.answering]
        least = site.settings.least_disk_bytes
        command = helper_line(
            "node.health.filesystem_probe", "" if least is None else str(least), *demands
        )

        def hung(lines: list[str]) -> str:
            return f"the file system at {lines[-1]} is hung" if lines else "it is too busy to check"

        limit_s = min(_HUNG_AFTER_S, max(3, 2 * site.settings.check_every_s))
        code, lines = await self._run("files", command, limit_s, hung)
        return (
            hung(lines) if code is None else lines[-1] if lines else "its disks cannot be checked"
        )

    async def _check_script(self) -> str:
        """It fails by printing a line that starts with ERROR, as in TORQUE, or by its exit code."""
        settings = self._site.settings
        if not (path := settings.check_script):
            return ""
        check_script(path)
        late = f"its health check did not finish within {settings.setup_limit_s} s"
        code, lines = await self._run("script", [path], settings.setup_limit_s, lambda _: late)
        if complaint := next((line for line in lines if line.startswith("ERROR")), None):
            return f"its health check says {complaint[:500]}"
        if code is None:
            return late
        last_words = f" ({lines[-1][:500]})" if lines else ""
        return f"its health check exited with {code}{last_words}" if code else ""

    async def _run(
        self, kind: str, command: list[str], limit_s: float, if_late: Callable[[list[str]], str]
    ) -> tuple[int | None, list[str]]:
        """The exit code, or None if it was too slow, and the output's lines.

        It returns only when the process is gone, so that those which cannot die do not pile up.
        """
        output, give_up_at, late = b"", time.monotonic() + limit_s, False
        process = subprocess.Popen(
            command,
            env=os.environ | {"PATH": _PATH},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdout is not None
        os.set_blocking(process.stdout.fileno(), False)
        pause_s, longest_pause_s = _POLL_S
        try:
            while True:
                code = process.poll()
                output += process.stdout.read() or b""
                if len(output) > 2 * _MOST_OUTPUT_BYTES:
                    # A script's complaint comes first, and the probe's finding last.
                    output = output[:_MOST_OUTPUT_BYTES] + output[-_MOST_OUTPUT_BYTES:]
                lines = [one_line(line) for line in output.splitlines()]
                if code is not None:
                    return None if late else code, lines
                if not late and time.monotonic() > give_up_at:
                    late = True
                    self._note(kind, if_late(lines))
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, longest_pause_s)
        finally:
            process.stdout.close()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


async def _wait(event: asyncio.Event, most_s: float) -> None:
    # Before Python 3.12, wait_for can swallow a cancellation, and the daemon then never stops.
    with suppress(TimeoutError):
        async with asyncio.timeout(most_s):
            await event.wait()
