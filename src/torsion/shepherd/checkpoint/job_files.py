"""Saving a job's TMPDIR and output with an image, and putting them back for a restart.

The files in the scratch directory are opened as the daemon, and all others as the job's owner.
"""

import os
import stat
import tarfile
from contextlib import suppress
from typing import BinaryIO

from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import SPOOL_SUFFIXES
from torsion.pbs.spool import PARTIAL_SUFFIX, run_suffix
from torsion.shepherd.checkpoint.worker import CheckpointFailure
from torsion.shepherd.messages import ExecutorState
from torsion.shepherd.records import Image
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.system.files import sync_file
from torsion.system.switch_user import ProcessOwner

UNKNOWN_SIZE = -1  # Of output that is no regular file, or could not be measured.
_TMPDIR_ARCHIVE = b"tmpdir.tar"
_CHUNK_BYTES = 1 << 20


def measure_output(
    state: ExecutorState, order: RunOrder, owner: ProcessOwner
) -> dict[str, tuple[bytes, int]]:
    """Returns the path and size of each stream, for `Image.outputs`.

    A stream that is written in place is also synced, or a power loss could leave a gap in it.
    """
    outputs = {}
    with owner.acting():
        for key, path in state.outputs.items():
            if path and not os.path.lexists(path):
                outputs[key] = (path, 0)  # Its owner has removed it.
                continue
            status = os.stat(path or _spool_path(order, key))
            size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else UNKNOWN_SIZE
            outputs[key] = (path, size_bytes)
            if path and size_bytes > 0:
                sync_file(path)
    return outputs


def gather(state: ExecutorState, order: RunOrder, owner: ProcessOwner) -> bool:
    """Copies TMPDIR and spooled output to the scratch directory. Returns whether there was any."""
    with owner.acting():
        names = sorted(os.listdir(state.tmpdir)) if os.path.isdir(state.tmpdir) else []
    if names:
        with open(_archive_path(order), "wb") as archive, owner.acting():
            _archive_entries(archive, state.tmpdir, names)
    spooled_keys = [key for key, path in state.outputs.items() if not path]
    for key in spooled_keys:
        with (
            open(_saved_output_path(order, key), "wb") as target,
            owner.acting(),
            open(_spool_path(order, key), "rb") as source,
        ):
            _copy(source, target, os.fstat(source.fileno()).st_size)
    return bool(names or spooled_keys)


def put_back(
    image: Image, spec: LaunchSpec, order: RunOrder, tmpdir: bytes, owner: ProcessOwner
) -> None:
    """Makes TMPDIR and the output what they were when the image was taken."""
    if image.in_place:
        with owner.acting():
            os.stat(tmpdir)  # This fails the restore if the directory has been removed.
    elif os.path.exists(_archive_path(order)):
        _extract_archive(_archive_path(order), tmpdir, owner)
    # Whether the job has run beyond the image, in the image's own run or in a later one.
    ran_beyond = not image.final or order.start_count > image.start_count + 1
    for key, (path, size_bytes) in image.outputs.items():
        if path and (size_bytes != UNKNOWN_SIZE or image.in_place):
            with owner.acting():
                if not os.path.exists(path):
                    _replace_missing_output(path, on_same_node=spec.first_node == image.node)
                # A partial copy cannot have grown, because a later run wrote to the spool.
                elif ran_beyond and not path.endswith(PARTIAL_SUFFIX):
                    _rewind_output(path, size_bytes, order.start_count)
        elif not path and not image.in_place:
            with open(_saved_output_path(order, key), "rb") as saved, owner.acting():
                os.makedirs(os.path.dirname(order.spool_stem), 0o700, exist_ok=True)
                spool_path = _spool_path(order, key)
                if ran_beyond:
                    _set_aside_spooled_output(spool_path, order.start_count)
                with open(spool_path, "wb") as target:
                    os.fchmod(target.fileno(), 0o666 & ~spec.umask)  # CRIU needs the old mode.
                    _copy(saved, target, size_bytes)


def _archive_entries(archive: BinaryIO, directory: bytes, names: list[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w", copybufsize=_CHUNK_BYTES) as tar:  # type: ignore[call-overload]
        for name in names:
            tar.add(os.fsdecode(os.path.join(directory, name)), os.fsdecode(name))


def _extract_archive(path: bytes, directory: bytes, owner: ProcessOwner) -> None:
    with open(path, "rb") as archive, owner.acting(), tarfile.open(fileobj=archive) as tar:
        # No filter is needed, because these are the user's files, written with the user's rights.
        tar.extraction_filter = lambda member, _: member
        tar.extractall(os.fsdecode(directory), numeric_owner=True)


def _replace_missing_output(path: bytes, *, on_same_node: bool) -> None:
    """Makes an empty file if the owner removed the output. Another node may just not see it."""
    if not on_same_node:
        raise CheckpointFailure(f"its output {one_line(path)} is not visible on this node")
    open(path, "ab").close()


def _rewind_output(path: bytes, size_bytes: int, start_count: int) -> None:
    """Replaces output that has grown since the image by a copy of its first `size_bytes`.

    The run that went beyond the image keeps its whole file, because it may still be writing.
    """
    earlier_path = path + run_suffix(start_count - 1)
    is_rewound_already = os.path.lexists(earlier_path) and os.path.getsize(path) <= size_bytes
    if size_bytes == UNKNOWN_SIZE or is_rewound_already:
        return
    if os.path.islink(path):
        os.truncate(path, min(size_bytes, os.path.getsize(path)))
        return
    copy_path = earlier_path + b"~"
    with open(path, "rb") as source, open(copy_path, "wb") as target:
        os.fchmod(target.fileno(), stat.S_IMODE(os.fstat(source.fileno()).st_mode))
        _copy(source, target, size_bytes)
    os.rename(path, earlier_path)
    os.rename(copy_path, path)


def _set_aside_spooled_output(spool_path: bytes, start_count: int) -> None:
    """Renames a lost run's output. The server has it delivered later, from its new name."""
    with suppress(FileNotFoundError):
        os.rename(spool_path, spool_path + run_suffix(start_count - 1))


def _copy(source: BinaryIO, target: BinaryIO, size_bytes: int) -> None:
    while size_bytes > 0 and (chunk := source.read(min(size_bytes, _CHUNK_BYTES))):
        size_bytes -= target.write(chunk)
    target.flush()


def _spool_path(order: RunOrder, key: str) -> bytes:
    return order.spool_stem + SPOOL_SUFFIXES[key]


def _archive_path(order: RunOrder) -> bytes:
    return os.path.join(order.scratch_directory, _TMPDIR_ARCHIVE)


def _saved_output_path(order: RunOrder, key: str) -> bytes:
    return os.path.join(order.scratch_directory, b"spool" + SPOOL_SUFFIXES[key])
