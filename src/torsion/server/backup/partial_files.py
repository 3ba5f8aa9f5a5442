"""The temporary files that a copy of the store is written to until it is complete."""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from torsion.daemon.durable_files import sync
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

_LINK_PREFIX = "draft."
_SYNC_INTERVAL_S = 0.02


def remove(path: str) -> None:
    """Removes a file, together with the files that SQLite keeps beside it."""
    for suffix in ("-wal", "-journal", ""):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path + suffix)


@contextmanager
def temporary_file(state_dir: StateDirectory, directory: str, prefix: str) -> Iterator[str]:
    """Creates an empty temporary file for a command, which must hold the lifecycle lock.

    A symbolic link in the state directory points to the file, so that the file can be found and
    removed even if the command is killed.
    """
    random_name = os.urandom(6).hex()
    path = f"{directory}/{prefix}{random_name}"
    link = f"{state_dir.server_priv}/{_LINK_PREFIX}{random_name}"
    # A backup to another disk must work even when the state directory's disk is full.
    with suppress(OSError):
        os.symlink(path, link)
    try:
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise PbsError(1, f"cannot write in {directory}", str(error.strerror)) from None
        yield path
    finally:
        with suppress(OSError):
            remove(path)
        remove(link)


def remove_abandoned(state_dir: StateDirectory) -> None:
    """Removes the files of killed commands, unless a command holds the lifecycle lock."""
    links = _find_links(state_dir)
    if not links:
        return
    with suppress(OSError), open(state_dir.lifecycle_lock, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _remove_with_targets(links)


def remove_all(state_dir: StateDirectory) -> None:
    """Removes the files of killed commands. The caller has just taken the lifecycle lock."""
    _remove_with_targets(_find_links(state_dir))


@contextmanager
def synced_while_growing(path: str) -> Iterator[None]:
    """Syncs a file while it grows, and at the end. One large sync would hold up commits."""
    done = Event()

    def keep_syncing() -> None:
        while not done.wait(_SYNC_INTERVAL_S):
            for suffix in ("", "-wal"):
                with suppress(OSError):
                    sync(path + suffix)

    # Only a descriptor that has been open the whole time is sure to report a failed write.
    with open(path, "rb") as file:
        thread = Thread(target=keep_syncing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        os.fsync(file.fileno())


def _find_links(state_dir: StateDirectory) -> list[str]:
    return glob.glob(f"{glob.escape(state_dir.server_priv)}/{_LINK_PREFIX}*")


def _remove_with_targets(links: list[str]) -> None:
    for link in links:
        with suppress(OSError):
            target = os.readlink(link)
            random_name = link.rpartition(_LINK_PREFIX)[2]
            if target.endswith(random_name):
                remove(target)
            os.unlink(link)
