"""The files that go with an image: TMPDIR and the job's output. All is done as their owner."""

import os
import stat
import tarfile
from contextlib import suppress
from typing import BinaryIO

from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import SPOOL_SUFFIXES
from torsion.pbs.spool import PARTIAL_SUFFIX, run_suffix
from torsion.shepherd.checkpoint.worker import CheckpointFailure, JobOwner
from torsion.shepherd.records import Image
from torsion.shepherd.run_order import RunOrder
from torsion.shepherd.untyped_messages import ExecutorState

_TMPDIR = b"tmpdir.tar"
_PIECE_BYTES = 1 << 20
UNKNOWN = -1  # The size of what is not a file, or could not be measured.


def measure(
    holdings: ExecutorState, task: RunOrder, owner: JobOwner
) -> dict[str, tuple[bytes, int]]:
    """Of the output. What is written in place is synced, or a power loss could leave a gap."""
    sizes = {}
    with owner.acting():
        for key, path in holdings.outputs.items():
            if path and not os.path.lexists(path):
                sizes[key] = (path, 0)  # Its owner has removed it.
                continue
            status = os.stat(path or _spool(task, key))
            sizes[key] = (path, status.st_size if stat.S_ISREG(status.st_mode) else UNKNOWN)
            if path and sizes[key][1] > 0:
                sync(path)
    return sizes


def gather(holdings: ExecutorState, task: RunOrder, owner: JobOwner) -> bool:
    """Into the scratch folder. Returns whether there was anything."""
    with owner.acting():
        names = sorted(os.listdir(holdings.tmpdir)) if os.path.isdir(holdings.tmpdir) else []
    if names:
        with open(os.path.join(task.scratch_directory, _TMPDIR), "wb") as file, owner.acting():  # noqa: SIM117
            with tarfile.open(fileobj=file, mode="w", copybufsize=_PIECE_BYTES) as tar:  # type: ignore[call-overload]
                for name in map(os.fsdecode, names):
                    tar.add(os.path.join(os.fsdecode(holdings.tmpdir), name), name)
    spooled = [key for key, path in holdings.outputs.items() if not path]
    for key in spooled:
        with open(_member(task, key), "wb") as target, owner.acting():  # noqa: SIM117
            with open(_spool(task, key), "rb") as source:
                _copy(source, target, os.fstat(source.fileno()).st_size)
    return bool(names or spooled)


def put_back(
    image: Image, task: RunOrder, tmpdir: bytes, node: str, owner: JobOwner, umask: int
) -> None:
    if image.in_place:
        with owner.acting():
            os.stat(tmpdir)
    elif os.path.exists(path := os.path.join(task.scratch_directory, _TMPDIR)):
        with open(path, "rb") as file, owner.acting(), tarfile.open(fileobj=file) as tar:
            tar.extraction_filter = lambda member, _: member  # It is the user's own.
            tar.extractall(os.fsdecode(tmpdir), numeric_owner=True)
    ran_on = not image.final or task.start_count > image.start_count + 1
    for key, (path, size) in image.outputs.items():
        if path and (size != UNKNOWN or image.in_place):
            with owner.acting():
                # A later run wrote to the spool, and not to this copy.
                grown = ran_on and not path.endswith(PARTIAL_SUFFIX)
                _rewind(path, size, task.start_count, ran_on=grown, at_home=node == image.node)
        elif not path and not image.in_place:
            with open(_member(task, key), "rb") as source, owner.acting():
                os.makedirs(os.path.dirname(task.spool_stem), 0o700, exist_ok=True)
                if ran_on:
                    # The server has the lost run's output delivered from there.
                    with suppress(FileNotFoundError):
                        spool_path = _spool(task, key)
                        os.rename(spool_path, spool_path + run_suffix(task.start_count - 1))
                with open(_spool(task, key), "wb") as target:
                    os.fchmod(target.fileno(), 0o666 & ~umask)  # CRIU insists on its old mode.
                    _copy(source, target, size)


def sync(path: bytes) -> None:
    if not os.path.isfile(path):
        return
    flags = os.O_RDONLY if os.access(path, os.R_OK, effective_ids=True) else os.O_WRONLY
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rewind(path: bytes, size: int, start_count: int, *, ran_on: bool, at_home: bool) -> None:
    """A run that went beyond the image keeps its whole file, to which it may be writing still."""
    if not os.path.exists(path):
        if not at_home:
            raise CheckpointFailure(f"its output {one_line(path)} is not to be seen here")
        open(path, "ab").close()
        return
    earlier = path + run_suffix(start_count - 1)
    cut_already = os.path.lexists(earlier) and os.path.getsize(path) <= size
    if not ran_on or size == UNKNOWN or cut_already:
        return
    if os.path.islink(path):
        os.truncate(path, min(size, os.path.getsize(path)))
        return
    draft = earlier + b"~"
    with open(path, "rb") as source, open(draft, "wb") as target:
        os.fchmod(target.fileno(), stat.S_IMODE(os.fstat(source.fileno()).st_mode))
        _copy(source, target, size)
    os.rename(path, earlier)
    os.rename(draft, path)


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> None:
    while size > 0 and (piece := source.read(min(size, _PIECE_BYTES))):
        size -= target.write(piece)
    target.flush()


def _spool(task: RunOrder, key: str) -> bytes:
    return task.spool_stem + SPOOL_SUFFIXES[key]


def _member(task: RunOrder, key: str) -> bytes:
    return os.path.join(task.scratch_directory, b"spool" + SPOOL_SUFFIXES[key])
