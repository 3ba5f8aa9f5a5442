"""Checking the node's file systems, memory and GPUs, and running the admin's health script.

Each check yields a *trouble*: a sentence that says what is wrong, or "" if nothing is. A node with
any trouble starts no jobs, but its running jobs go on.
"""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from torsion.daemon.command_wrappers import helper_command
from torsion.model.settings import JOB_END, JOB_START
from torsion.node import gpus
from torsion.node.health import filesystem_probe, timed_command
from torsion.node.health.mounts import Mounts
from torsion.node.host_info import HostInfo
from torsion.node.launch.find_hooks import require_safe_script
from torsion.pbs.escaping import describe_error
from torsion.pbs.units import format_size
from torsion.protocol.node_messages import NodeLoad

_Check = Literal["files", "script", "memory", "gpus"]

# The file system probe counts as hung after two check intervals, within these bounds.
_MIN_PROBE_LIMIT_S = 3
_MAX_PROBE_LIMIT_S = 10.0
_UNHEALTHY_CHECK_EVERY_S = 3.0
_MIN_PAUSE_S = 0.5
_COUNT_GPUS_WITHIN_S = 60
_WAIT_FOR_FIRST_COUNT_S = 5.0
_MAX_PAUSE_WITHOUT_DRIVER_S = 3600.0


class HealthChecker:
    """Runs the health checks in the background, and keeps the latest trouble from each."""

    def __init__(
        self, host: HostInfo, on_change: Callable[[], None], on_gpus_counted: Callable[[], None]
    ) -> None:
        self._host = host
        self._on_change = on_change
        self._on_gpus_counted = on_gpus_counted
        self._mounts = Mounts()
        self._is_configured = False
        self._troubles: dict[_Check, str] = {
            "files": "",
            "script": "",
            "memory": "",
            "gpus": "its first health check is counting its GPUs",
        }
        # Setting one of these events makes that check run before its interval is over.
        self._files_due = asyncio.Event()
        self._script_due = asyncio.Event()
        self._gpus_due = asyncio.Event()
        self._gpus_counted = asyncio.Event()
        # When a job's start or end calls for the script, this event also skips the minimum pause,
        # and the futures get the troubles from the script's next run and from its present run.
        self._script_due_for_job = asyncio.Event()
        self._next_job_check: asyncio.Future[str] | None = None
        self._running_job_check: asyncio.Future[str] | None = None

    def load(self) -> NodeLoad:
        """Checks the free memory, and returns the node's load together with all its troubles."""
        available_bytes = self._host.available_bytes()
        min_bytes = self._host.settings.min_memory_bytes
        self._troubles["memory"] = ""
        if available_bytes < min_bytes:
            self._troubles["memory"] = (
                f"it is under memory pressure: less than {format_size(min_bytes)} is available"
            )
        trouble = "; ".join(filter(None, self._troubles.values()))
        return NodeLoad(os.getloadavg()[0], available_bytes, trouble)

    # Reasons to check ahead of time.

    def reconfigure(self) -> None:
        """Checks the node with the settings that the server has just sent."""
        if not self._is_configured and self._host.settings.check_script:
            self._troubles["script"] = "its first health check is running"
        self._is_configured = True
        self.check_now()

    def check_now(self) -> None:
        self._files_due.set()
        self._script_due.set()

    def reset_and_check(self) -> None:
        """Checks everything for an admin, who may have fixed the node or removed a mount."""
        self._mounts.reset_baseline()
        self._gpus_due.set()
        self.check_now()

    def check_before_job(self) -> asyncio.Future[str] | None:
        """Returns the future trouble from the script, if a new job must wait for the script."""
        self._run_script_for_job(JOB_START)
        return self._next_job_check or self._running_job_check

    def check_after_job(self) -> None:
        self._run_script_for_job(JOB_END)

    def check_after_start_failure(self) -> None:
        self._files_due.set()

    # File systems.

    async def watch_files(self) -> None:
        """Checks the file systems periodically, once the server has sent the settings."""
        await self._files_due.wait()
        while True:
            self._files_due.clear()
            trouble = await self._run_check("files", self._check_files)
            await asyncio.sleep(_MIN_PAUSE_S)
            await _wait(self._files_due, self._interval_s(trouble) - _MIN_PAUSE_S)

    async def _check_files(self) -> str:
        settings = self._host.settings
        min_free_bytes = "" if settings.min_disk_bytes is None else str(settings.min_disk_bytes)
        command = helper_command(
            "node.health.filesystem_probe", min_free_bytes, *self._file_checks()
        )
        limit_s = min(_MAX_PROBE_LIMIT_S, max(_MIN_PROBE_LIMIT_S, 2 * settings.check_every_s))
        exit_code, lines = await timed_command.run(
            command, limit_s, lambda lines: self._set_trouble("files", _describe_hang(lines))
        )
        if exit_code is None:
            return _describe_hang(lines)
        return lines[-1] if lines else "its disks cannot be checked"

    def _file_checks(self) -> list[str]:
        """Returns the arguments that tell `filesystem_probe` what to check."""
        host = self._host
        state_dir = host.state_dir
        directories = [
            state_dir.journal,
            state_dir.scripts,
            state_dir.node_files,
            state_dir.undelivered,
            host.tmpdir,
        ]
        if host.settings.spool_dir:
            directories.append(host.settings.spool_dir)
        checks = [f"{filesystem_probe.WRITABLE}:{directory}" for directory in directories]
        # On a personal cluster, a workstation's hung sshfs is no reason to stop its owner's jobs.
        if host.shared:
            mounts = self._mounts.current_checks()
            checks += [f"{filesystem_probe.MOUNTED}:{point}" for point in mounts.missing]
            checks += [f"{filesystem_probe.WORKING}:{point}" for point in mounts.working]
            checks += [f"{filesystem_probe.ANSWERING}:{point}" for point in mounts.answering]
        return checks

    # The admin's health script.

    async def watch_script(self) -> None:
        """Runs the health script periodically, and when jobs start or end if that is configured.

        One run of the script serves all the jobs that started or ended before that run began.
        """
        await self._script_due.wait()
        while True:
            self._running_job_check = self._next_job_check
            self._next_job_check = None
            self._script_due_for_job.clear()
            self._script_due.clear()
            trouble = await self._run_check("script", self._check_script)
            if self._running_job_check:
                self._running_job_check.set_result(trouble)
                self._running_job_check = None
            await _wait(self._script_due_for_job, _MIN_PAUSE_S)
            await _wait(self._script_due, self._interval_s(trouble) - _MIN_PAUSE_S)

    def _run_script_for_job(self, moment: str) -> None:
        settings = self._host.settings
        if settings.check_script and moment in settings.check_at and not self._next_job_check:
            self._next_job_check = asyncio.get_running_loop().create_future()
            self._script_due_for_job.set()
            self._script_due.set()

    async def _check_script(self) -> str:
        """Runs the script, which fails by its exit code or, as in TORQUE, by printing ERROR."""
        settings = self._host.settings
        if not settings.check_script:
            return ""
        require_safe_script(settings.check_script)
        too_slow = f"its health check did not finish within {settings.setup_limit_s} s"
        exit_code, lines = await timed_command.run(
            [settings.check_script],
            settings.setup_limit_s,
            lambda _: self._set_trouble("script", too_slow),
        )
        for line in lines:
            if line.startswith("ERROR"):
                return f"its health check says {line[:500]}"
        if exit_code is None:
            return too_slow
        if exit_code == 0:
            return ""
        last_line = f" ({lines[-1][:500]})" if lines else ""
        return f"its health check exited with {exit_code}{last_line}"

    # GPUs.

    async def watch_gpus(self) -> None:
        """Counts the GPUs until that succeeds. Without a driver, it tries ever more seldom."""
        pause_without_driver_s = _UNHEALTHY_CHECK_EVERY_S
        while True:
            self._gpus_due.clear()
            try:
                trouble = await self._count_gpus()
            except OSError as error:
                trouble = gpus.cannot_count(describe_error(error))
            # The server must learn of the GPUs before it learns that the node is healthy.
            self._on_gpus_counted()
            self._set_trouble("gpus", trouble)
            self._gpus_counted.set()
            if trouble:
                await _wait(self._gpus_due, _UNHEALTHY_CHECK_EVERY_S)
            elif self._host.gpus.lacks_driver:
                await _wait(self._gpus_due, pause_without_driver_s)
                pause_without_driver_s = min(
                    2 * pause_without_driver_s, _MAX_PAUSE_WITHOUT_DRIVER_S
                )
            else:
                return

    async def wait_for_first_gpu_count(self) -> None:
        """Waits briefly, so that the node's first Hello to the server can include its GPUs."""
        await _wait(self._gpus_counted, _WAIT_FOR_FIRST_COUNT_S)

    async def _count_gpus(self) -> str:
        """Asks nvidia-smi rather than a library, so that a hung driver cannot hang pbs_mom."""
        node_gpus = self._host.gpus
        if node_gpus.is_given_none:
            node_gpus.record_given_none()
            return ""
        name = gpus.PROGRAM
        program = shutil.which(name) or shutil.which(name, path=timed_command.SYSTEM_PATH)
        if not program:
            return node_gpus.record_no_program()
        too_slow = gpus.cannot_count(f"{name} did not finish within {_COUNT_GPUS_WITHIN_S} s")
        exit_code, lines = await timed_command.run(
            [program, *gpus.QUERY],
            _COUNT_GPUS_WITHIN_S,
            lambda _: self._set_trouble("gpus", too_slow),
        )
        return too_slow if exit_code is None else node_gpus.record_listing(exit_code, lines)

    # What the checks have in common.

    async def _run_check(self, check: _Check, find_trouble: Callable[[], Awaitable[str]]) -> str:
        try:
            trouble = await find_trouble()
        except OSError as error:
            trouble = f"its health cannot be checked: {describe_error(error)}"
        self._set_trouble(check, trouble)
        return trouble

    def _set_trouble(self, check: _Check, trouble: str) -> None:
        if trouble != self._troubles[check]:
            self._troubles[check] = trouble
            self._on_change()

    def _interval_s(self, trouble: str) -> float:
        every_s = self._host.settings.check_every_s
        return min(every_s, _UNHEALTHY_CHECK_EVERY_S) if trouble else every_s


def _describe_hang(probe_output: list[str]) -> str:
    """Returns the trouble for a probe that hung. Its last line is the path that it was checking."""
    if not probe_output:
        return "it is too busy to check"
    return f"the file system at {probe_output[-1]} is hung"


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    """Waits until the event is set or the time is up."""
    # Before Python 3.12, wait_for can swallow a cancellation, and the daemon then never stops.
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
