import fcntl
import os

from torsion.daemon import pid_lock


def test_a_daemon_that_is_starting_is_never_taken_for_the_one_before(tmp_path, monkeypatch):
    (path := tmp_path / "lock").write_text("999999999\n")
    real, seen = fcntl.flock, []

    def flock(descriptor, kind):
        real(descriptor, kind)
        with monkeypatch.context() as unwatched:
            unwatched.setattr(fcntl, "flock", real)
            seen.append(pid_lock.holder(path))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert pid_lock.acquire(path)
    assert set(seen) - {None} == {os.getpid()}
    assert path.read_text() == f"{os.getpid()}\n"
