"""Detecting jumps of the wall clock, so that a jump does not make records seem old."""

import pytest

from torsion.daemon import clock
from torsion.daemon.clock import ClockWatch
from torsion.rules.events import Now

HOUR, DAY = 3600, 24 * 3600
START = 1_800_000_000


class Host:
    """A machine whose wall clock, uptime and boot id the test controls."""

    def __init__(self, path, monkeypatch):
        self.wall = START
        self.uptime_s = 50.0
        self.boot = "first"
        self._path = str(path)
        monkeypatch.setattr(clock, "_uptime_s", lambda: self.uptime_s)
        monkeypatch.setattr(clock, "boot_id", lambda: self.boot)
        self.restart_daemon()
        self.now()

    def restart_daemon(self, last_seen=None):
        self.watch = ClockWatch(self._path, last_seen)

    def reboot(self):
        self.boot = "second"
        self.uptime_s = 0.0
        self.restart_daemon()

    def run_for(self, seconds):
        self.wall += seconds
        self.uptime_s += seconds
        return self.now()

    def now(self):
        return Now(self.wall, 0, self.watch.jumps(self.wall))


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path / "clock", monkeypatch)


def test_time_that_passes_while_the_daemon_is_down_is_trusted(host):
    host.restart_daemon()
    now = host.run_for(200 * DAY)
    assert (now.ago(DAY), now.trusted) == (host.wall - DAY, host.wall)


@pytest.mark.parametrize("reboots", [False, True])
def test_a_jump_is_distrusted_across_restarts_until_the_clock_is_set_back(host, reboots):
    host.wall += 100 * DAY
    if reboots:
        host.reboot()
    assert host.now().ago(90 * DAY) == START - 90 * DAY
    host.run_for(3 * DAY)
    host.restart_daemon()
    assert host.now().trusted == START + 3 * DAY
    # By now, every record from before the jump really is a day old.
    assert host.now().ago(DAY) == host.wall - DAY
    host.wall -= 100 * DAY
    assert host.now().jumps == ()


def test_time_for_which_the_host_was_off_is_trusted_once_it_has_been_up_for_as_long(host):
    host.wall = START + 12 * HOUR
    host.reboot()
    assert host.now().trusted == START
    assert host.run_for(12 * HOUR).ago(90 * DAY) == host.wall - 90 * DAY


def test_a_record_dated_by_a_clock_that_was_behind_is_kept_for_its_full_time(host):
    host.wall = misdated = START - 400 * DAY
    host.run_for(HOUR)
    host.wall = START + HOUR
    host.now()
    assert host.run_for(89 * DAY).ago(90 * DAY) < misdated
    assert host.run_for(2 * DAY).ago(90 * DAY) > misdated


def test_a_clock_that_runs_fast_is_distrusted(host):
    for _ in range(100):
        host.wall += 999
        now = host.run_for(1)
    assert now.trusted == START + 100 and len(now.jumps) == 1


def test_the_time_since_a_restored_store_was_last_used_is_distrusted_once(host):
    for _ in range(2):
        host.watch.doubt_since(START - 100 * DAY, host.wall)
        host.restart_daemon()
    assert host.now().trusted == START - 100 * DAY


def test_without_the_clock_file_the_time_since_the_daemon_last_ran_is_distrusted(host, tmp_path):
    (tmp_path / "clock").write_bytes(b"\xff{")
    host.wall += 100 * DAY
    host.restart_daemon(last_seen=START)
    assert host.now().trusted == START
