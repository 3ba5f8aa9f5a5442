"""Operations on files and directories that `os` and `shutil` lack."""

import ctypes
import os
import shutil
import stat
from contextlib import suppress
from types import TracebackType

_FALLOC_FL_KEEP_SIZE = 1
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate = getattr(_libc, "fallocate64", _libc.fallocate)
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def status_of(path: bytes) -> os.stat_result | None:
    """Returns the file's status, or None if there is none to be had."""
    try:
        return os.stat(path)
    except OSError:
        return None


def is_special(status: os.stat_result | None) -> bool:
    """Whether the file is a device, a FIFO or the like, which must not be replaced."""
    return status is not None and stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR)


def temporary_path(directory: bytes) -> bytes:
    """Returns an unused, hidden path in the directory."""
    return b"%s/.torsion-%s" % (directory, os.urandom(6).hex().encode())


def make_searchable_directories(path: bytes) -> None:
    """Makes the directory and any missing parents, such that every user can pass through them."""
    if not os.path.isdir(path):
        make_searchable_directories(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o711)


def allocate_blocks(descriptor: int, offset: int, size_bytes: int) -> bool:
    """Allocates disk space to a file, and returns whether that worked.

    Unlike `os.posix_fallocate`, it leaves the file's size as it is.
    """
    return bool(_fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, offset, size_bytes) == 0)


def sync_file(path: bytes) -> None:
    """Writes a regular file to its disk, even one that this user may only write to."""
    if not os.path.isfile(path):
        return
    flags = os.O_RDONLY if os.access(path, os.R_OK, effective_ids=True) else os.O_WRONLY
    _sync(os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY))


def sync_directory(path: bytes) -> None:
    _sync(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def remove_file(path: bytes) -> None:
    """Removes a file if that is possible."""
    with suppress(OSError):
        os.unlink(path)


def remove_tree(path: bytes) -> None:
    """Removes a file or a whole directory, even one that its owner has made read-only.

    Symbolic links are not followed. What is gone already is no error, because another node may be
    removing the same directory. A tree about a thousand levels deep can raise RecursionError.
    Each level takes a descriptor, so a tree deeper than the limit on open files raises OSError.
    """
    if not os.path.isdir(path) or os.path.islink(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)
        return
    with suppress(OSError):
        os.rmdir(path)  # Most directories are empty, and need only this one call.
        return
    try:
        shutil.rmtree(path, onerror=_raise_unless_gone)
    except PermissionError:
        _unlock_directories(path)
        shutil.rmtree(path, onerror=_raise_unless_gone)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _raise_unless_gone(
    _function: object, path: str, failure: tuple[type[BaseException], BaseException, TracebackType]
) -> None:
    error = failure[1]
    if isinstance(error, FileNotFoundError):
        return
    if isinstance(error, OSError):
        error.filename = path  # Otherwise it has only the last part of the path.
    raise error


def _unlock_directories(top: bytes) -> None:
    """Gives the owner full rights to each directory in a tree, before the walk enters it."""
    with suppress(OSError):
        os.chmod(top, 0o700)
    for parent, names, _ in os.walk(top):
        for name in names:
            path = os.path.join(parent, name)
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
