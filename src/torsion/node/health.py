"""Whether the node is fit to start jobs. Its running jobs go on either way."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from torsion.daemon.shims import helper_line
from torsion.node.site import Site
from torsion.node.site_scripts import check_script
from torsion.pbs.text import describe_error, one_line
from torsion.pbs.units import format_size
from torsion.wire.link import Load

_HUNG_AFTER_S = 10.0
_WHILE_UNWELL_EVERY_S = 3.0
_LEAST_PAUSE_S = 0.5
_MOST_OUTPUT_BYTES = 64 * 1024
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Health:
    def __init__(self, site: Site, changed: Callable[[], None]) -> None:
        self._site = site
        self._changed = changed
        self._troubles = {"files": "", "script": "", "memory": ""}
        self._due = {"files": asyncio.Event(), "script": asyncio.Event()}
        self._configured = False

    def load(self) -> Load:
        available, least = self._site.available_bytes(), self._site.settings.least_memory_bytes
        pressure = f"it is under memory pressure: less than {format_size(least)} is available"
        self._troubles["memory"] = pressure if available < least else ""
        return Load(os.getloadavg()[0], available, "; ".join(filter(None, self._troubles.values())))

    def reconfigure(self) -> None:
        if not self._configured and self._site.settings.check_script:
            self._troubles["script"] = "its first health check is running"
        self._configured = True
        self.check_now()

    def check_now(self) -> None:
        for due in self._due.values():
            due.set()

    def doubt(self) -> None:
        """A job could not be started."""
        self._due["files"].set()

    async def watch_files(self) -> None:
        await self._watch("files", self._check_files)

    async def watch_script(self) -> None:
        await self._watch("script", self._check_script)

    async def _watch(self, kind: str, check: Callable[[], Awaitable[str]]) -> None:
        due = self._due[kind]
        await due.wait()
        while True:
            due.clear()
            try:
                trouble = await check()
            except OSError as error:
                trouble = f"its health cannot be checked: {describe_error(error)}"
            self._note(kind, trouble)
            every_s: float = self._site.settings.check_every_s
            await asyncio.sleep(_LEAST_PAUSE_S)
            every_s = min(every_s, _WHILE_UNWELL_EVERY_S) if trouble else every_s
            with suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), every_s - _LEAST_PAUSE_S)

    def _note(self, kind: str, trouble: str) -> None:
        if trouble != self._troubles[kind]:
            self._troubles[kind] = trouble
            self._changed()

    async def _check_files(self) -> str:
        site, home = self._site, self._site.home
        least = site.settings.least_disk_bytes
        folders = (home.journal, home.scripts, home.node_files, home.undelivered, site.tmpdir)
        # A workstation's hung sshfs is no reason to stop its owner's jobs.
        arguments = ("" if least is None else str(least), "mounts" * site.shared, *folders)

        def hung(lines: list[str]) -> str:
            return f"the file system at {lines[-1]} is hung" if lines else "it is too busy to check"

        limit_s = min(_HUNG_AFTER_S, max(3, 2 * site.settings.check_every_s))
        code, lines = await self._run("files", helper_line("node.probe", *arguments), limit_s, hung)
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
        try:
            while True:
                code = process.poll()
                output = (output + (process.stdout.read() or b""))[:_MOST_OUTPUT_BYTES]
                lines = [one_line(line) for line in output.splitlines()]
                if code is not None:
                    return None if late else code, lines
                if not late and time.monotonic() > give_up_at:
                    late = True
                    self._note(kind, if_late(lines))
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.sleep(0.05)
        finally:
            process.stdout.close()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
