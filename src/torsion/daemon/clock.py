"""Noticing jumps of the wall clock, by comparing it with the host's uptime, across restarts too."""

import os
from contextlib import suppress

import msgspec

from torsion.model.clock import ClockJump

_COMPARE_EVERY_S = 1.0
_LEAST_JUMP_S = 5.0
# Jumps in quick succession count as one, so a clock that runs too fast is doubted too.
_SAME_JUMP_WITHIN_S = 60.0
# After a reboot, the time since the last save counts as time for which the host was off.
_SAVE_EVERY_S = 600.0


class _Reading(msgspec.Struct, frozen=True):
    wall: float
    boot: str = ""
    uptime_s: float = 0.0
    jumps: tuple[ClockJump, ...] = ()


class ClockWatch:
    def __init__(self, path: str, last_seen: float | None = None) -> None:
        """`last_seen` is the latest time that there is a sign of, in case the file is missing."""
        self._path, self._boot = path, boot_id()
        self._saved: _Reading | None = None
        self._jumps: tuple[ClockJump, ...] = ()
        self._compared_at = 0.0
        with suppress(OSError, ValueError, msgspec.DecodeError), open(path, "rb") as file:
            self._saved = msgspec.json.decode(file.read(), type=_Reading)
        self._last_seen = last_seen

    def jumps(self, wall: float) -> tuple[ClockJump, ...]:
        """Those that are not yet believed, as of this reading of the wall clock. It is cheap."""
        if abs(wall - self._compared_at) >= _COMPARE_EVERY_S:
            self._compared_at = wall
            self._compare(wall, _uptime_s())
        return self._jumps

    def doubt_since(self, moment: float, wall: float) -> None:
        """For records from elsewhere: this host has not seen the time pass since that moment."""
        jumps = self.jumps(wall)
        unseen_s = wall - moment - sum(jump.size_s for jump in jumps)
        if unseen_s >= _LEAST_JUMP_S:
            self._jumps = _after_step(list(jumps), unseen_s)
            self._save(_Reading(wall, self._boot, _uptime_s(), self._jumps))

    def _compare(self, wall: float, uptime_s: float) -> None:
        saved = self._saved
        if saved is None:
            since = wall if self._last_seen is None else min(wall, self._last_seen)
            saved = _Reading(since, self._boot, uptime_s)
        same_boot = saved.boot == self._boot
        passed_s = max(0.0, uptime_s - saved.uptime_s) if same_boot else uptime_s
        jumps = [ClockJump(size_s, lasted_s + passed_s) for size_s, lasted_s in saved.jumps]
        jumps = [jump for jump in jumps if jump.lasted_s < jump.size_s]
        step_s = wall - saved.wall - passed_s
        has_stepped = abs(step_s) >= _LEAST_JUMP_S
        self._jumps = _after_step(jumps, step_s) if has_stepped else tuple(jumps)
        if has_stepped or not same_boot or self._saved is None or passed_s >= _SAVE_EVERY_S:
            self._save(_Reading(wall, self._boot, uptime_s, self._jumps))

    def _save(self, reading: _Reading) -> None:
        """Without a sync, because an older reading only makes the next daemon doubt more."""
        self._saved = reading
        with suppress(OSError):
            with open(f"{self._path}.new", "wb") as file:
                file.write(msgspec.json.encode(reading))
            os.replace(f"{self._path}.new", self._path)


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _after_step(jumps: list[ClockJump], step_s: float) -> tuple[ClockJump, ...]:
    """A step back takes back the latest jumps."""
    while jumps and (step_s < 0 or jumps[-1].lasted_s < _SAME_JUMP_WITHIN_S):
        latest = jumps.pop()
        if step_s < 0 < latest.size_s + step_s:
            return (*jumps, ClockJump(latest.size_s + step_s, latest.lasted_s))
        step_s += latest.size_s
    return (*jumps, ClockJump(step_s, 0.0)) if step_s > 0 else tuple(jumps)


def _uptime_s() -> float:
    """From the kernel's file, which a library that fakes a process's clocks does not reach."""
    with open("/proc/uptime", "rb") as file:
        return float(file.read().split()[0])
