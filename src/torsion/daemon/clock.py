"""Detecting jumps of the wall clock, by comparing that clock with the host's uptime.

The last reading is kept in a file, so a jump is also detected across a restart or a reboot.
"""

import os
from contextlib import suppress

import msgspec

from torsion.model.clock import ClockJump

_COMPARE_EVERY_S = 1.0
_MIN_JUMP_S = 5.0
# Jumps in quick succession count as one, so a clock that runs too fast is distrusted too.
_MERGE_JUMPS_WITHIN_S = 60.0
# After a reboot, the time since the last save counts as time for which the host was off.
_SAVE_EVERY_S = 600.0


class _Reading(msgspec.Struct, frozen=True):
    """The content of the clock file."""

    wall: float
    boot: str = ""
    uptime_s: float = 0.0
    jumps: tuple[ClockJump, ...] = ()


class ClockWatch:
    """Keeps the list of forward jumps of the wall clock that are not yet trusted.

    A jump is trusted once the host has been up for as long as the clock jumped.
    """

    def __init__(self, path: str, last_seen: float | None = None) -> None:
        """`last_seen` is when the daemon last ran. It is used if the file cannot be read."""
        self._path = path
        self._boot = boot_id()
        self._last_seen = last_seen
        self._jumps: tuple[ClockJump, ...] = ()
        self._compared_at = 0.0
        self._saved: _Reading | None = None
        with suppress(OSError, ValueError, msgspec.DecodeError), open(path, "rb") as file:
            self._saved = msgspec.json.decode(file.read(), type=_Reading)

    def jumps(self, wall: float) -> tuple[ClockJump, ...]:
        """Returns the untrusted jumps, given the wall clock's time. It is cheap to call often."""
        if abs(wall - self._compared_at) >= _COMPARE_EVERY_S:
            self._compared_at = wall
            self._compare(wall, _uptime_s())
        return self._jumps

    def doubt_since(self, moment: float, wall: float) -> None:
        """Treats the time since `moment` as a jump.

        This is for records that came from elsewhere, since this host did not see that time pass.
        """
        jumps = self.jumps(wall)
        unseen_s = wall - moment - sum(jump.size_s for jump in jumps)
        if unseen_s >= _MIN_JUMP_S:
            self._jumps = _with_step(list(jumps), unseen_s)
            self._save(_Reading(wall, self._boot, _uptime_s(), self._jumps))

    def _compare(self, wall: float, uptime_s: float) -> None:
        """Works out the jumps from how far each of the two clocks has moved since the last save."""
        saved = self._saved
        if saved is None:
            since = wall if self._last_seen is None else min(wall, self._last_seen)
            saved = _Reading(since, self._boot, uptime_s)
        is_same_boot = saved.boot == self._boot
        passed_s = max(0.0, uptime_s - saved.uptime_s) if is_same_boot else uptime_s
        aged = [ClockJump(size_s, lasted_s + passed_s) for size_s, lasted_s in saved.jumps]
        untrusted = [jump for jump in aged if jump.lasted_s < jump.size_s]
        step_s = wall - saved.wall - passed_s
        has_stepped = abs(step_s) >= _MIN_JUMP_S
        self._jumps = _with_step(untrusted, step_s) if has_stepped else tuple(untrusted)
        if has_stepped or not is_same_boot or self._saved is None or passed_s >= _SAVE_EVERY_S:
            self._save(_Reading(wall, self._boot, uptime_s, self._jumps))

    def _save(self, reading: _Reading) -> None:
        # No sync is needed, because an older reading only makes the next daemon more cautious.
        self._saved = reading
        with suppress(OSError):
            with open(f"{self._path}.new", "wb") as file:
                file.write(msgspec.json.encode(reading))
            os.replace(f"{self._path}.new", self._path)


def boot_id() -> str:
    """Returns the kernel's random id for this boot of the machine."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _with_step(jumps: list[ClockJump], step_s: float) -> tuple[ClockJump, ...]:
    """Returns the jumps after one more step of the clock.

    A step forward is merged with recent jumps, and a step back cancels the latest jumps.
    """
    while jumps and (step_s < 0 or jumps[-1].lasted_s < _MERGE_JUMPS_WITHIN_S):
        latest = jumps.pop()
        if step_s < 0 < latest.size_s + step_s:
            return (*jumps, ClockJump(latest.size_s + step_s, latest.lasted_s))
        step_s += latest.size_s
    if step_s > 0:
        return (*jumps, ClockJump(step_s, 0.0))
    return tuple(jumps)


def _uptime_s() -> float:
    """Reads the uptime from /proc, which a library that fakes a process's clocks cannot alter."""
    with open("/proc/uptime", "rb") as file:
        return float(file.read().split()[0])
