"""Giving spooled output its final name, so that it appears there whole or not at all."""

import errno
import filecmp
import os
import shutil
import stat
from contextlib import suppress

from torsion.pbs.escaping import one_line
from torsion.pbs.spool import run_suffix
from torsion.shepherd.files.output_stream import ProgressCallback, copy_into, open_truncated
from torsion.system.files import is_special, remove_file, status_of, temporary_path


class PartialFile:
    """A file that is written under a temporary name, and takes its own name when it is complete.

    If a rename would harm the file that has that name, that file is written to directly instead.
    """

    def __init__(self, path: bytes, like: os.stat_result | None = None) -> None:
        """The new file gets the group and mode of the file that it replaces, or else of `like`."""
        self._given_path = path
        self._path = os.path.realpath(path) if os.path.islink(path) else path
        old = status_of(self._path)
        self._writes_directly = old is not None and not _is_replaceable(self._path, old)
        self._model = old or like
        self._temporary_path = b""

    def open(self) -> int:
        """Returns a descriptor to write to, which the caller closes."""
        try:
            return self._open()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._given_path) from None

    def commit(self, modified_at: float | None = None) -> None:
        """Gives the complete file its name."""
        if self._temporary_path:
            if modified_at is not None:
                os.utime(self._temporary_path, (modified_at, modified_at))
            self._rename_from(self._temporary_path)
            self._temporary_path = b""

    def discard(self) -> None:
        """Removes what was written, unless it has been committed."""
        if self._temporary_path:
            remove_file(self._temporary_path)

    def copy_from(self, source: bytes, progress: ProgressCallback) -> None:
        """Writes the whole file as a copy of another, and commits it."""
        try:
            descriptor = self.open()
            try:
                copy_into(descriptor, source, progress)
            finally:
                os.close(descriptor)
            self.commit()
        finally:
            self.discard()

    def move_from(self, source: bytes) -> bool:
        """Renames a file, if that has the same result as a copy. Returns whether it did."""
        directory = os.path.dirname(self._path)
        try:
            # Only a new file inherits a directory's group, default ACL and security label.
            would_inherit = os.stat(directory).st_mode & stat.S_ISGID or os.listxattr(directory)
            if self._writes_directly or would_inherit:
                return False
            self._rename_from(source)
        except OSError:
            return False
        return True

    def _open(self) -> int:
        if self._writes_directly:
            return open_truncated(self._path)
        path = temporary_path(os.path.dirname(self._path))
        # The old file may be more private than the umask would make the new one.
        mode = 0o600 if self._model else 0o666
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except OSError as error:
            if self._model and error.errno == errno.EACCES:
                # The old file may be writable although its directory is not.
                return open_truncated(self._path)
            raise
        self._temporary_path = path
        return descriptor

    def _rename_from(self, source: bytes) -> None:
        if self._model:
            with suppress(OSError):  # Some file systems have no owners or modes.
                os.chown(source, -1, self._model.st_gid)
                os.chmod(source, stat.S_IMODE(self._model.st_mode))
        os.rename(source, self._path)


class Destination:
    """The final path of one of a run's streams, in a directory that this node can reach.

    It remembers what was at that path when the run began, to see later what others have written.
    """

    def __init__(self, path: bytes, start_count: int, progress: ProgressCallback) -> None:
        self.path = path
        self._start_count = start_count
        self._progress = progress
        self._path_if_rerun = path + run_suffix(start_count)
        self._old = status_of(path)
        self._old_if_rerun = status_of(self._path_if_rerun)
        self._had_directory = self._old is not None or os.path.isdir(os.path.dirname(path))

    @property
    def is_special(self) -> bool:
        """Whether it is a device, a FIFO or the like."""
        return is_special(self._old)

    def take_over_from_earlier_run(self) -> None:
        """Sets an earlier run's output aside. That run may still be going on a silent node."""
        if self._start_count > 1 and not self.is_special:
            set_aside(self.path, self._start_count)
            # This file tells the earlier run to deliver there, and not over this run's output.
            with suppress(OSError):
                open(self.path + run_suffix(self._start_count - 1), "xb").close()
            self._old = status_of(self.path)

    def has_successor(self) -> bool:
        """Whether the job has been started again while this run went on."""
        return _has_changed(self._old_if_rerun, status_of(self._path_if_rerun))

    def deliver(
        self, spool_path: bytes, suffix: bytes, job_number: int, *, keep_spooled: bool
    ) -> bytes:
        """Moves or copies spooled output to the path, with the suffix added.

        If someone else wrote to the path during the run, their file is kept under another name.
        Returns what was added to that file's name, or b"" if there is no such file.
        """
        present = status_of(self.path)
        if self._had_directory and present is None:
            self._make_directory_again()
        file = PartialFile(self.path if is_special(present) else self.path + suffix)
        displaced_suffix = b""
        if not suffix and self._was_written_by_others(present):
            displaced_suffix = keep_copy(self.path, job_number, self._progress)
        if keep_spooled or not file.move_from(spool_path):
            file.copy_from(spool_path, self._progress)
            if not keep_spooled:
                remove_file(spool_path)
        # Some scripts copy their own output to the path, and one such file is enough.
        if displaced_suffix and remove_if_same(self.path + displaced_suffix, self.path):
            return b""
        return displaced_suffix

    def _make_directory_again(self) -> None:
        """Makes the directory if the script has removed it."""
        directory = os.path.dirname(self.path)
        if not os.path.isdir(directory):
            os.makedirs(directory, exist_ok=True)

    def _was_written_by_others(self, present: os.stat_result | None) -> bool:
        if present is None or not present.st_size or not stat.S_ISREG(present.st_mode):
            return False
        return _has_changed(self._old, present)


def set_aside(path: bytes, start_count: int) -> None:
    """Gives an earlier run's output a name of its own, before a rerun takes the path."""
    if start_count < 2:
        return
    earlier_path = path + run_suffix(start_count - 1)
    with suppress(OSError):
        status = os.stat(path)
        earlier = status_of(earlier_path)
        is_newer = not earlier or not earlier.st_size or earlier.st_mtime < status.st_mtime
        if stat.S_ISREG(status.st_mode) and is_newer:
            shutil.move(os.fsdecode(os.path.realpath(path)), os.fsdecode(earlier_path))


def keep_copy(path: bytes, job_number: int, progress: ProgressCallback) -> bytes:
    """Keeps a copy of a file that output is about to replace.

    Returns what the copy adds to the file's name, or b"" if no copy could be made.
    """
    suffix = b".before-job%d" % job_number
    remove_file(path + suffix)
    with suppress(OSError):  # Not every file system has hard links.
        # A file that will be written to directly would change under both names.
        if _is_replaceable(path, os.lstat(path)):
            os.link(path, path + suffix)
            return suffix
    try:
        PartialFile(path + suffix, like=status_of(path)).copy_from(path, progress)
    except OSError:
        return b""
    return suffix


def describe_displaced(path: bytes, suffix: bytes) -> str:
    """Returns the note that tells a user about a copy from `keep_copy`."""
    return f"what else was written to {one_line(path)} meanwhile is in {one_line(path + suffix)}"


def remove_if_same(duplicate: bytes, original: bytes) -> bool:
    """Removes the first file if the two have the same content, and returns whether it did."""
    with suppress(OSError):
        if filecmp.cmp(duplicate, original, shallow=False):
            os.unlink(duplicate)
            return True
    return False


def _is_replaceable(path: bytes, status: os.stat_result) -> bool:
    """Whether a rename may replace the file.

    A rename would part the file from its other links, lose its owner and ACL, and ignore its mode.
    """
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
