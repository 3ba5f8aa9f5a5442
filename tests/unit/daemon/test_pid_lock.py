"""The pid that commands read from a daemon's lock file."""

import fcntl
import os

from torsion.daemon import pid_lock


def test_the_previous_daemons_pid_is_never_reported_while_a_new_daemon_starts(
    tmp_path, monkeypatch
):
    path = tmp_path / "lock"
    path.write_text("999999999\n")
    real_flock = fcntl.flock
    seen = []

    def flock(descriptor, kind):
        """Reads the pid after each step of taking the lock."""
        real_flock(descriptor, kind)
        with monkeypatch.context() as unwatched:
            unwatched.setattr(fcntl, "flock", real_flock)
            seen.append(pid_lock.holder(path))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert pid_lock.acquire(path)
    assert set(seen) - {None} == {os.getpid()}
    assert path.read_text() == f"{os.getpid()}\n"
