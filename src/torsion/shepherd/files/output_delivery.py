"""Giving spooled output its final name, so that it appears there whole or not at all."""

import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress

from torsion.pbs.escaping import one_line
from torsion.pbs.spool import run_suffix
from torsion.shepherd.files.inode_cache import remove_file
from torsion.shepherd.files.output_stream import copy_into, open_afresh, temporary_path


def status_of(path: bytes) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def is_special(status: os.stat_result | None) -> bool:
    """Whether it is a device, a FIFO or the like, which can only be written to."""
    return status is not None and stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR)


def set_aside(path: bytes, start_count: int) -> None:
    """Before a rerun takes the name, an earlier run's output gets a name of its own."""
    if start_count < 2:
        return
    earlier_path = path + run_suffix(start_count - 1)
    with suppress(OSError):
        status, earlier = os.stat(path), status_of(earlier_path)
        is_newer = not earlier or not earlier.st_size or earlier.st_mtime < status.st_mtime
        if stat.S_ISREG(status.st_mode) and is_newer:
            shutil.move(os.fsdecode(os.path.realpath(path)), os.fsdecode(earlier_path))


def keep_copy(path: bytes, job_number: int, progress: Callable[[], object]) -> bytes:
    """Of a file that output is about to replace. Returns what the copy adds to its name."""
    suffix = b".before-job%d" % job_number
    remove_file(path + suffix)
    try:
        # A file that is written through would change under both names.
        if _is_replaceable(path, os.lstat(path)):
            os.link(path, path + suffix)
            return suffix
    except OSError:
        pass  # Not every file system has links.
    try:
        copy_through(path, PartialFile(path + suffix, like=status_of(path)), progress)
    except OSError:
        return b""
    return suffix


def describe_displaced(path: bytes, suffix: bytes) -> str:
    return f"what else was written to {one_line(path)} meanwhile is in {one_line(path + suffix)}"


def remove_if_same(spare: bytes, other: bytes) -> bool:
    with suppress(OSError):
        if filecmp.cmp(spare, other, shallow=False):
            os.unlink(spare)
            return True
    return False


class PartialFile:
    """A file that takes its name when it is complete. What a rename would harm is written to."""

    def __init__(self, path: bytes, like: os.stat_result | None = None) -> None:
        """It gets the group and mode of the file that it replaces, or else those of `like`."""
        self._name = path
        self._path = os.path.realpath(path) if os.path.islink(path) else path
        self._old = status_of(self._path)
        self._writes_through = self._old is not None and not _is_replaceable(self._path, self._old)
        self._old = self._old or like
        self._draft_path = b""

    def open(self) -> int:
        """The caller closes the descriptor."""
        try:
            return self._open()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None

    def _open(self) -> int:
        if self._writes_through:
            return open_afresh(self._path)
        path = temporary_path(os.path.dirname(self._path))
        try:
            # An old file may be more private than the umask would make this one.
            mode = 0o600 if self._old else 0o666
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except OSError as error:
            if self._old and error.errno == errno.EACCES:
                return open_afresh(self._path)
            raise
        self._draft_path = path
        return descriptor

    def commit(self, modified_at: float | None = None) -> None:
        if self._draft_path:
            if modified_at is not None:
                os.utime(self._draft_path, (modified_at, modified_at))
            self._rename(self._draft_path)
            self._draft_path = b""

    def discard(self) -> None:
        if self._draft_path:
            remove_file(self._draft_path)

    def adopt(self, path: bytes) -> bool:
        """Moves a whole file to the name, if that gives the same result as a copy would."""
        folder = os.path.dirname(self._path)
        try:
            # A new file inherits a folder's group, default ACL and security label.
            inherits = os.stat(folder).st_mode & stat.S_ISGID or os.listxattr(folder)
            if self._writes_through or inherits:
                return False
            self._rename(path)
        except OSError:
            return False
        return True

    def _rename(self, path: bytes) -> None:
        if self._old:
            with suppress(OSError):  # Some file systems have no owners or modes.
                os.chown(path, -1, self._old.st_gid)
                os.chmod(path, stat.S_IMODE(self._old.st_mode))
        os.rename(path, self._path)


class Destination:
    """The final name of one of a run's streams, in a folder that this node can reach."""

    def __init__(self, path: bytes, start_count: int, progress: Callable[[], object]) -> None:
        """Notes what is there as the run begins. `progress` is called throughout a long copy."""
        self.path = path
        self._progress = progress
        self._own_suffix = run_suffix(start_count)
        self._old = status_of(path)
        self._old_own = status_of(path + self._own_suffix)
        self._had_folder = self._old is not None or os.path.isdir(os.path.dirname(path))

    @property
    def is_special(self) -> bool:
        return is_special(self._old)

    def make_way(self, start_count: int) -> None:
        """For a rerun. The earlier run may still be going on a node that has fallen silent."""
        if start_count > 1 and not self.is_special:
            set_aside(self.path, start_count)
            # This file tells that run to deliver there, and not over this run's output.
            with suppress(OSError):
                open(self.path + run_suffix(start_count - 1), "xb").close()
            self._old = status_of(self.path)

    def has_successor(self) -> bool:
        """Whether the job has been started again while this run went on."""
        return _has_changed(self._old_own, status_of(self.path + self._own_suffix))

    def deliver(
        self, spool_path: bytes, suffix: bytes, job_number: int, *, keep_spool: bool
    ) -> bytes:
        """Returns what was added to the name of a file that was written there meanwhile."""
        present = status_of(self.path)
        if self._had_folder and present is None:
            self.make_folder()
        draft, displaced = (
            PartialFile(self.path if is_special(present) else self.path + suffix),
            b"",
        )
        if not suffix and self._would_lose(present):
            displaced = keep_copy(self.path, job_number, self._progress)
        if keep_spool or not draft.adopt(spool_path):
            copy_through(spool_path, draft, self._progress)
            if not keep_spool:
                remove_file(spool_path)
        # Some scripts copy their own output there.
        return b"" if displaced and remove_if_same(self.path + displaced, self.path) else displaced

    def make_folder(self) -> None:
        """The script may have removed it."""
        if not os.path.isdir(folder := os.path.dirname(self.path)):
            os.makedirs(folder, exist_ok=True)

    def _would_lose(self, present: os.stat_result | None) -> bool:
        if present is None or not present.st_size or not stat.S_ISREG(present.st_mode):
            return False
        return _has_changed(self._old, present)


def copy_through(source: bytes, draft: PartialFile, progress: Callable[[], object]) -> None:
    try:
        descriptor = draft.open()
        try:
            copy_into(descriptor, source, progress)
        finally:
            os.close(descriptor)
        draft.commit()
    finally:
        draft.discard()


def _is_replaceable(path: bytes, status: os.stat_result) -> bool:
    """A rename would part a file from its other links, change its owner, or ignore its mode."""
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or status.st_uid != os.geteuid():
        return False
    with suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(path):
            return False
    return os.access(path, os.W_OK)


def _has_changed(old: os.stat_result | None, new: os.stat_result | None) -> bool:
    if old is None or new is None:
        return new is not None
    return (old.st_ino, old.st_size, old.st_mtime_ns) != (new.st_ino, new.st_size, new.st_mtime_ns)
