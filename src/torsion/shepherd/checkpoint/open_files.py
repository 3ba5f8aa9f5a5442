"""The files that a job's processes hold, which CRIU will open again by name, and as root.

Functions that take pids run inside the job's namespaces, while those processes stand still.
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
from torsion.shepherd.checkpoint import job_files
from torsion.shepherd.checkpoint.worker import CheckpointFailure, JobOwner
from torsion.system import processes

_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")
_DELETED = b" (deleted)"
_ENDS_BYTES = 1 << 16


class OpenFile(NamedTuple):
    path: bytes
    status: os.stat_result
    rights: int  # As for os.access.
    appends: bool = False


class RecordedFile(NamedTuple):
    path: bytes
    size: int
    written: bool
    fingerprint: bytes


def family(leader: int) -> list[int]:
    found = processes.ProcessTable(processes.all_processes()).descendants(leader)
    return [leader, *(process.pid for process in found if not process.dead)]


def record(pids: list[int], skipped: tuple[bytes, ...], owner: JobOwner) -> list[RecordedFile]:
    """The open files whose size CRIU insists on. It ignores that of one opened to append."""
    found: dict[bytes, OpenFile] = {}
    for held in (it for pid in pids for it in _opened_by(pid)):
        plain = stat.S_ISREG(held.status.st_mode) and held.status.st_nlink and not held.appends
        if plain and not held.path.startswith((*skipped, b"/proc/", b"/sys/")):
            earlier = found.get(held.path, held)
            found[held.path] = held._replace(rights=held.rights | earlier.rights)
    with owner.acting():
        return [_record(held) for held in found.values()]


def rewind(files: list[RecordedFile], owner: JobOwner) -> None:
    """Cuts back what the job has added since. Nothing is cut unless all can be put right."""
    with owner.acting():
        grown = [file for file in files if _has_grown(file)]
        for file in grown:
            os.truncate(file.path, file.size)


def check_harmless(pids: list[int], tmpdir: bytes, owner: JobOwner) -> None:
    """Refuses what root must not give the owner a copy of, or make again on their behalf."""
    if not owner.uid:
        return
    for pid in pids:
        status = processes.status(pid)
        name = one_line(b" ".join(status[b"Name"]))
        own = set(map(int, status[b"Uid"])) == {owner.uid} and not int(status[b"CapPrm"][0], 16)
        if not own or os.stat(f"/proc/{pid}/fd").st_uid != owner.uid:
            raise CheckpointFailure(
                f"its process {name} has privileges, or keeps its memory private"
            )
        for kind in _NAMESPACES:
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/1/ns/{kind}"):
                    raise CheckpointFailure(f"its process {name} has a {kind} namespace of its own")
        for path in _made_again(pid):
            if not _is_fixed(os.path.dirname(path), tmpdir):
                what = f"its process {name} holds the socket or deleted file {one_line(path)}"
                raise CheckpointFailure(
                    f"{what}, and such files must be in $TMPDIR, /tmp or /dev/shm"
                )


def check_rights(pids: list[int], log: bytes, owner: JobOwner) -> None:
    """A name may have come to mean another file, or its owner may have lost the right to it."""
    every = [held for pid in pids for held in _held_by(pid)]
    with owner.acting():
        for held in dict.fromkeys(every):
            # criu has yet to close its log, and its handle on a /proc of its own.
            crius = held.path == log or (held.path, held.rights) == (b"/", os.F_OK)
            if not (crius or _may_open(held, owner)):
                raise CheckpointFailure(
                    f"its owner may not open {one_line(held.path)} as the job had it"
                )


def _opened_by(pid: int) -> Iterator[OpenFile]:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with open(f"/proc/{pid}/fdinfo/{number}", "rb") as file:
            flags = next(int(line.split()[1], 8) for line in file if line.startswith(b"flags:"))
        rights = (os.R_OK, os.W_OK, os.R_OK | os.W_OK, os.R_OK | os.W_OK)[flags & os.O_ACCMODE]
        rights = os.F_OK if flags & os.O_PATH else rights
        yield from _at(f"/proc/{pid}/fd/{number}", rights, bool(flags & os.O_APPEND))


def _held_by(pid: int) -> Iterator[OpenFile]:
    yield from _opened_by(pid)
    mapped = set(os.listdir(f"/proc/{pid}/map_files"))
    with open(f"/proc/{pid}/smaps", "rb") as file:
        for words in map(bytes.split, file):
            if not words[0].endswith(b":"):
                span = "-".join(f"{int(edge, 16):x}" for edge in words[0].split(b"-"))
            elif words[0] == b"VmFlags:" and span in mapped:
                # `sh` is a shared mapping of a file that was opened for writing.
                rights = os.R_OK | os.W_OK * (b"sh" in words)
                yield from _at(f"/proc/{pid}/map_files/{span}", rights)
    for link in ("cwd", "root", "exe"):
        yield from _at(f"/proc/{pid}/{link}", os.X_OK)


def _at(link: str, rights: int, appends: bool = False) -> Iterator[OpenFile]:
    if (path := os.readlink(os.fsencode(link))).startswith(b"/"):
        status = os.stat(link)
        if status.st_dev != _device_of_shared_memory():
            yield OpenFile(path, status, rights, appends)


@cache
def _device_of_shared_memory() -> int:
    """What is on it has a name, but is in no folder."""
    with mmap.mmap(-1, 1), open("/proc/self/maps", "rb") as maps:
        device = next(it.split()[3] for it in maps if it.endswith(b" /dev/zero (deleted)\n"))
    return os.makedev(*(int(it, 16) for it in device.split(b":")))


def _may_open(held: OpenFile, owner: JobOwner) -> bool:
    # criu keeps a link to a deleted file until the restore is over.
    if held.path.endswith(_DELETED) and owner.uid in (0, held.status.st_uid):
        return True
    try:
        descriptor = os.open(held.path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        same = os.path.samestat(os.fstat(descriptor), held.status)
        return same and os.access(f"/proc/self/fd/{descriptor}", held.rights, effective_ids=True)
    finally:
        os.close(descriptor)


def _made_again(pid: int) -> Iterator[bytes]:
    """The paths at which a restore would create a file."""
    for held in _held_by(pid):
        if held.path.endswith(_DELETED):
            yield held.path.removesuffix(_DELETED)
    links = {os.readlink(b"/proc/%d/fd/%s" % (pid, it)) for it in os.listdir(b"/proc/%d/fd" % pid)}
    with open("/proc/net/unix", "rb") as file:
        for words in (line.rstrip(b"\n").split(None, 7) for line in file):
            if len(words) == 8 and b"socket:[%s]" % words[6] in links and words[7][:1] != b"@":
                yield words[7]


def _is_fixed(folder: bytes, tmpdir: bytes) -> bool:
    """Whether no user could make this path lead elsewhere. TMPDIR is root's during a restore."""
    if not folder.startswith(b"/"):
        return False
    folder = os.path.dirname(folder) if folder == tmpdir else folder
    while True:
        status = os.lstat(folder)
        open_to_all = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
        if status.st_uid or open_to_all or not stat.S_ISDIR(status.st_mode):
            return False
        if folder == (folder := os.path.dirname(folder)):
            return True


def _record(held: OpenFile) -> RecordedFile:
    size, written = held.status.st_size, bool(held.rights & os.W_OK)
    if written:
        with suppress(OSError):
            job_files.sync(held.path)
    return RecordedFile(held.path, size, written, _fingerprint(held.path, size) if written else b"")


def _fingerprint(path: bytes, size: int) -> bytes:
    """Of both ends of its first `size` bytes."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        length = min(size, _ENDS_BYTES)
        ends = (os.pread(file.fileno(), length, at) for at in (0, size - length))
        return sha256(b"".join(ends)).digest()
    return b""


def _has_grown(file: RecordedFile) -> bool:
    """Raises Failure for any other change of its size."""
    name = one_line(file.path)
    try:
        status = os.lstat(file.path)
    except OSError as error:
        raise CheckpointFailure(f"it had {name} open: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointFailure(f"it had {name} open, which is not a plain file any more")
    if status.st_size == file.size:
        return False
    change = f"it had {name} open, which had {file.size} bytes and now has {status.st_size}"
    if status.st_size < file.size or not file.written:
        raise CheckpointFailure(change)
    if _fingerprint(file.path, file.size) != file.fingerprint:
        raise CheckpointFailure(f"{change}, and has been rewritten")
    return True
