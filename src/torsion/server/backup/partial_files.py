"""The files that a copy of the store is written to until it is whole."""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from torsion.daemon.durable_files import sync
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

_POINTER = "draft."
_SYNC_EVERY_S = 0.02


def remove(path: str) -> None:
    """With the files that SQLite keeps beside it."""
    for suffix in ("-wal", "-journal", ""):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path + suffix)


@contextmanager
def of_a_command(home: StateDirectory, folder: str, prefix: str) -> Iterator[str]:
    """An empty file. The caller holds the lifecycle lock.

    A link in the home points to it, so that it can be removed even if the command is killed.
    """
    name = os.urandom(6).hex()
    path, pointer = f"{folder}/{prefix}{name}", f"{home.server_priv}/{_POINTER}{name}"
    # A backup to another disk must work even when the home's is full.
    with suppress(OSError):
        os.symlink(path, pointer)
    try:
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise PbsError(1, f"cannot write in {folder}", str(error.strerror)) from None
        yield path
    finally:
        with suppress(OSError):
            remove(path)
        remove(pointer)


def remove_abandoned(home: StateDirectory) -> None:
    """Unless a command holds the lifecycle lock, and so may be writing one."""
    if not (pointers := _pointers(home)):
        return
    with suppress(OSError), open(home.lifecycle_lock, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _remove_targets(pointers)


def remove_all(home: StateDirectory) -> None:
    """For a command that has just taken the lifecycle lock."""
    _remove_targets(_pointers(home))


@contextmanager
def written_out_steadily(path: str) -> Iterator[None]:
    """Syncs the file as it grows, and at the end. One large sync would hold up commits."""
    done = Event()

    def keep_syncing() -> None:
        while not done.wait(_SYNC_EVERY_S):
            for suffix in ("", "-wal"):
                with suppress(OSError):
                    sync(path + suffix)

    # Only a descriptor that was open all along is sure to be told of a failed write.
    with open(path, "rb") as file:
        thread = Thread(target=keep_syncing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        os.fsync(file.fileno())


def _pointers(home: StateDirectory) -> list[str]:
    return glob.glob(f"{glob.escape(home.server_priv)}/{_POINTER}*")


def _remove_targets(pointers: list[str]) -> None:
    for pointer in pointers:
        with suppress(OSError):
            target = os.readlink(pointer)
            if target.endswith(pointer.rpartition(_POINTER)[2]):
                remove(target)
            os.unlink(pointer)
