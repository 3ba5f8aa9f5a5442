"""Jumps of the wall clock, and what may be deleted in spite of them."""

import pytest

from torsion.daemon import clock
from torsion.daemon.clock import ClockWatch
from torsion.rules.events import Now

HOUR, DAY = 3600, 24 * 3600
START = 1_800_000_000


class Host:
    def __init__(self, path, monkeypatch):
        self.wall, self.uptime_s, self.boot, self._path = START, 50.0, "first", str(path)
        monkeypatch.setattr(clock, "_uptime_s", lambda: self.uptime_s)
        monkeypatch.setattr(clock, "boot_id", lambda: self.boot)
        self.restart_daemon()
        self.now()

    def restart_daemon(self, last_seen=None):
        self.watch = ClockWatch(self._path, last_seen)

    def run_for(self, seconds):
        self.wall += seconds
        self.uptime_s += seconds
        return self.now()

    def now(self):
        return Now(self.wall, 0, self.watch.jumps(self.wall))


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path / "clock", monkeypatch)


def test_time_that_passes_while_the_daemon_is_down_is_believed(host):
    host.restart_daemon()
    now = host.run_for(200 * DAY)
    assert (now.ago(DAY), now.trusted) == (host.wall - DAY, host.wall)


@pytest.mark.parametrize("reboots", [False, True])
def test_a_jump_ages_nothing_across_restarts_until_it_is_taken_back(host, reboots):
    host.wall += 100 * DAY
    if reboots:
        host.boot, host.uptime_s = "second", 0.0
        host.restart_daemon()
    assert host.now().ago(90 * DAY) == START - 90 * DAY
    host.run_for(3 * DAY)
    host.restart_daemon()
    assert host.now().trusted == START + 3 * DAY
    # Whatever is from before the jump really is a day old by now.
    assert host.now().ago(DAY) == host.wall - DAY
    host.wall -= 100 * DAY
    assert host.now().jumps == ()


def test_a_night_for_which_the_host_was_off_counts_after_as_long_again(host):
    host.wall, host.boot, host.uptime_s = START + 12 * HOUR, "second", 0.0
    host.restart_daemon()
    assert host.now().trusted == START
    assert host.run_for(12 * HOUR).ago(90 * DAY) == host.wall - 90 * DAY


def test_what_was_dated_by_a_clock_that_was_behind_is_kept_for_its_full_time(host):
    host.wall = misdated = START - 400 * DAY
    host.run_for(HOUR)
    host.wall = START + HOUR
    host.now()
    assert host.run_for(89 * DAY).ago(90 * DAY) < misdated
    assert host.run_for(2 * DAY).ago(90 * DAY) > misdated


def test_a_clock_that_runs_fast_is_doubted(host):
    for _ in range(100):
        host.wall += 999
        now = host.run_for(1)
    assert now.trusted == START + 100 and len(now.jumps) == 1


def test_the_time_since_a_restored_store_was_last_used_is_doubted_once(host):
    for _ in range(2):
        host.watch.doubt_since(START - 100 * DAY, host.wall)
        host.restart_daemon()
    assert host.now().trusted == START - 100 * DAY


def test_without_its_file_it_counts_from_the_last_sign_of_life(host, tmp_path):
    (tmp_path / "clock").write_bytes(b"\xff{")
    host.wall += 100 * DAY
    host.restart_daemon(last_seen=START)
    assert host.now().trusted == START
