"""Checking and recording the files that a job's processes hold.

CRIU opens those files again by name, and as root. So these checks keep a restore from giving the
job's owner anything that they could not have opened themselves. The functions that take pids run
inside the job's namespaces, while those processes stand still.
"""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from torsion.pbs.escaping import one_line
from torsion.shepherd.checkpoint.worker import CheckpointFailure
from torsion.system import processes
from torsion.system.files import sync_file
from torsion.system.switch_user import ProcessOwner

_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")
_DELETED = b" (deleted)"  # /proc adds this to the path of a file that has no name any more.
_FINGERPRINT_BYTES = 1 << 16  # From each end of a file.
_READ_WRITE = os.R_OK | os.W_OK
_RIGHTS_BY_ACCESS_MODE = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK}


class OpenFile(NamedTuple):
    """A file that a process has open, has mapped, or uses as its program or directory."""

    path: bytes
    status: os.stat_result
    rights: int  # As for `os.access`.
    appends: bool = False


class RecordedFile(NamedTuple):
    """An open file as it was when an image was taken. Images store these by position."""

    path: bytes
    size_bytes: int
    is_written: bool
    fingerprint: bytes  # Empty unless it is written.


def process_tree_pids(leader: int) -> list[int]:
    descendants = processes.ProcessTable(processes.all_processes()).descendants(leader)
    return [leader, *(process.pid for process in descendants if not process.dead)]


def record(pids: list[int], tmpdir: bytes, owner: ProcessOwner) -> list[RecordedFile]:
    """Records the open files whose size CRIU checks at a restore, except those in TMPDIR.

    CRIU ignores the size of a file that was opened for appending.
    """
    skipped_prefixes = (tmpdir + b"/", b"/proc/", b"/sys/")
    found: dict[bytes, OpenFile] = {}
    for pid in pids:
        for file in _opened_by(pid):
            is_named_file = stat.S_ISREG(file.status.st_mode) and file.status.st_nlink > 0
            if is_named_file and not file.appends and not file.path.startswith(skipped_prefixes):
                earlier = found.get(file.path, file)
                found[file.path] = file._replace(rights=file.rights | earlier.rights)
    with owner.acting():
        return [_record_file(file) for file in found.values()]


def truncate_to_recorded_sizes(files: list[RecordedFile], owner: ProcessOwner) -> None:
    """Cuts off what the job has appended since the image, provided that every file is usable."""
    with owner.acting():
        grown = [file for file in files if _has_grown(file)]
        for file in grown:
            os.truncate(file.path, file.size_bytes)


def check_safe_to_dump(pids: list[int], tmpdir: bytes, owner: ProcessOwner) -> None:
    """Refuses a process that root must not copy for the owner, or must not make again for them."""
    if owner.uid == 0:
        return
    for pid in pids:
        status = processes.status(pid)
        process = f"its process {one_line(b' '.join(status[b'Name']))}"
        has_only_owners_uid = set(map(int, status[b"Uid"])) == {owner.uid}
        has_capabilities = int(status[b"CapPrm"][0], 16) != 0
        # /proc shows the files of a process that is not dumpable as root's.
        if not has_only_owners_uid or has_capabilities or _proc_owner(pid) != owner.uid:
            raise CheckpointFailure(f"{process} has privileges, or keeps its memory private")
        for kind in _NAMESPACES:
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/1/ns/{kind}"):
                    raise CheckpointFailure(f"{process} has a {kind} namespace of its own")
        for path in _paths_that_a_restore_creates(pid):
            if not _cannot_be_redirected(os.path.dirname(path), tmpdir):
                raise CheckpointFailure(
                    f"{process} holds the socket or deleted file {one_line(path)},"
                    " and such files must be in $TMPDIR, /tmp or /dev/shm"
                )


def check_owner_may_open(pids: list[int], criu_log_path: bytes, owner: ProcessOwner) -> None:
    """Refuses restored processes that hold a file which their owner could not open now.

    A path may have come to lead to another file, or the owner may have lost the right to it.
    """
    files = [file for pid in pids for file in _held_by(pid)]
    with owner.acting():
        for file in dict.fromkeys(files):
            # criu has yet to close its log, and its handle on a /proc of its own.
            is_crius = file.path == criu_log_path or (file.path, file.rights) == (b"/", os.F_OK)
            if not (is_crius or _may_open(file, owner)):
                path = one_line(file.path)
                raise CheckpointFailure(f"its owner may not open {path} as the job had it")


def _proc_owner(pid: int) -> int:
    return os.stat(f"/proc/{pid}/fd").st_uid


def _held_by(pid: int) -> Iterator[OpenFile]:
    yield from _opened_by(pid)
    yield from _mapped_by(pid)
    for link in ("cwd", "root", "exe"):
        if file := _file_at(f"/proc/{pid}/{link}", os.X_OK):
            yield file


def _opened_by(pid: int) -> Iterator[OpenFile]:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with open(f"/proc/{pid}/fdinfo/{number}", "rb") as info:
            flags = next(int(line.split()[1], 8) for line in info if line.startswith(b"flags:"))
        if flags & os.O_PATH:
            rights = os.F_OK
        else:
            rights = _RIGHTS_BY_ACCESS_MODE.get(flags & os.O_ACCMODE, _READ_WRITE)
        if file := _file_at(f"/proc/{pid}/fd/{number}", rights, appends=bool(flags & os.O_APPEND)):
            yield file


def _mapped_by(pid: int) -> Iterator[OpenFile]:
    file_ranges = set(os.listdir(f"/proc/{pid}/map_files"))
    with open(f"/proc/{pid}/smaps", "rb") as smaps:
        # Each mapping has a line that starts with its addresses, and then lines of `Name: value`.
        for words in map(bytes.split, smaps):
            if not words[0].endswith(b":"):
                # The names in map_files have no leading zeros.
                address_range = "-".join(f"{int(edge, 16):x}" for edge in words[0].split(b"-"))
            elif words[0] == b"VmFlags:" and address_range in file_ranges:
                # `sh` marks a shared mapping of a file that was opened for writing.
                rights = _READ_WRITE if b"sh" in words else os.R_OK
                if file := _file_at(f"/proc/{pid}/map_files/{address_range}", rights):
                    yield file


def _file_at(link: str, rights: int, *, appends: bool = False) -> OpenFile | None:
    """Returns the file behind a link in /proc, or None for a pipe, shared memory or the like."""
    path = os.readlink(os.fsencode(link))
    if not path.startswith(b"/"):
        return None
    status = os.stat(link)
    if status.st_dev == _shared_memory_device():
        return None
    return OpenFile(path, status, rights, appends)


@cache
def _shared_memory_device() -> int:
    """Returns the device of anonymous shared memory, which has paths but is in no directory."""
    with mmap.mmap(-1, 1), open("/proc/self/maps", "rb") as maps:
        line = next(line for line in maps if line.endswith(b" /dev/zero (deleted)\n"))
    major, minor = line.split()[3].split(b":")
    return os.makedev(int(major, 16), int(minor, 16))


def _may_open(file: OpenFile, owner: ProcessOwner) -> bool:
    # criu keeps a link to a deleted file until the restore is over.
    if file.path.endswith(_DELETED) and owner.uid in (0, file.status.st_uid):
        return True
    try:
        descriptor = os.open(file.path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        if not os.path.samestat(os.fstat(descriptor), file.status):
            return False
        return os.access(f"/proc/self/fd/{descriptor}", file.rights, effective_ids=True)
    finally:
        os.close(descriptor)


def _paths_that_a_restore_creates(pid: int) -> Iterator[bytes]:
    """Yields the paths of a process's deleted files, and of its Unix sockets that have one."""
    for file in _held_by(pid):
        if file.path.endswith(_DELETED):
            yield file.path.removesuffix(_DELETED)
    directory = b"/proc/%d/fd" % pid
    targets = {os.readlink(os.path.join(directory, number)) for number in os.listdir(directory)}
    with open("/proc/net/unix", "rb") as sockets:
        for line in sockets:
            words = line.rstrip(b"\n").split(None, 7)
            if len(words) == 8:
                inode, path = words[6:]
                is_abstract = path.startswith(b"@")
                if b"socket:[%s]" % inode in targets and not is_abstract:
                    yield path


def _cannot_be_redirected(directory: bytes, tmpdir: bytes) -> bool:
    """Whether no user could make this path lead to another directory."""
    if not directory.startswith(b"/"):
        return False
    if directory == tmpdir:  # TMPDIR itself is root's during a restore.
        directory = os.path.dirname(directory)
    while True:
        status = os.lstat(directory)
        others_may_rename = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
        if status.st_uid != 0 or others_may_rename or not stat.S_ISDIR(status.st_mode):
            return False
        parent = os.path.dirname(directory)
        if parent == directory:
            return True
        directory = parent


def _record_file(file: OpenFile) -> RecordedFile:
    size_bytes = file.status.st_size
    if not file.rights & os.W_OK:
        return RecordedFile(file.path, size_bytes, False, b"")
    with suppress(OSError):
        sync_file(file.path)
    return RecordedFile(file.path, size_bytes, True, _fingerprint(file.path, size_bytes))


def _fingerprint(path: bytes, size_bytes: int) -> bytes:
    """Returns a hash of both ends of the file's first `size_bytes`, or b"" if it is unreadable."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        length = min(size_bytes, _FINGERPRINT_BYTES)
        start = os.pread(file.fileno(), length, 0)
        end = os.pread(file.fileno(), length, size_bytes - length)
        return sha256(start + end).digest()
    return b""


def _has_grown(file: RecordedFile) -> bool:
    """Whether the job has appended to the file. Any other change of its size is a failure."""
    name = one_line(file.path)
    try:
        status = os.lstat(file.path)
    except OSError as error:
        raise CheckpointFailure(f"it had {name} open: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointFailure(f"it had {name} open, which is not a plain file any more")
    if status.st_size == file.size_bytes:
        return False
    change = f"it had {name} open, which had {file.size_bytes} bytes and now has {status.st_size}"
    if status.st_size < file.size_bytes or not file.is_written:
        raise CheckpointFailure(change)
    if _fingerprint(file.path, file.size_bytes) != file.fingerprint:
        raise CheckpointFailure(f"{change}, and has been rewritten")
    return True
