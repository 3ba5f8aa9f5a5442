"""Copying files and directories over a brokered connection, between two processes of one user.

The sender first says how many sources there are. It then sends a message for each directory, link
and file, with each file followed by its data, and last of all an end message. Each path in these
messages starts with the name of one of the sources.
"""

import glob
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.pbs.escaping import describe_error
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.shepherd.files.output_stream import ProgressCallback, open_truncated
from torsion.system.descriptors import write_all
from torsion.system.files import is_special, remove_file, status_of, temporary_path

# The kinds of message, and their fields.
_DIRECTORY = 0  # Path and mode.
_LINK = 1  # Path and target.
_FILE = 2  # Path, mode and modification time.
_DATA = 3  # Bytes.
_END = 4  # Why the sender could not read everything, or "".

_CHUNK_BYTES = 256 * 1024

_Message = tuple[object, ...]


class CopyFailed(Exception):
    """A file could not be read or written. The connection is still good for the next copy."""


def expand_glob(pattern: bytes) -> list[bytes]:
    """Returns the paths that match, or the pattern itself if it is a path or nothing matches."""
    if os.path.lexists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern)) or [pattern]


def is_within(path: bytes, directory: bytes) -> bool:
    """Whether the path is the directory or is beneath it, judging by the names alone."""
    return (path + b"/").startswith(directory + b"/")


def send(
    connection: BrokeredConnection,
    sources: list[bytes],
    progress: ProgressCallback,
    tmpdir: bytes = b"",
) -> None:
    """Sends files and directories. If one cannot be read, the receiver's `receive` says so.

    `tmpdir` is about to be removed, so a link that leads into it is sent as what it leads to.
    """
    messages = _messages_for_sources(sources, os.path.realpath(tmpdir) if tmpdir else b"")
    connection.send(len(sources))
    while True:
        try:
            message = next(messages, (_END, ""))
        except OSError as error:
            message = (_END, describe_error(error))
        connection.send(message)
        progress()
        if message[0] == _END:
            return


def receive(
    connection: BrokeredConnection,
    target: bytes,
    progress: ProgressCallback,
    open_target: Callable[[], int] | None = None,
    *,
    nests: bool = False,
) -> None:
    """Writes what `send` sends. Raises CopyFailed, after the end message, if anything is missing.

    A directory is merged into a target that exists, so that a second copy changes nothing. With
    `nests`, a directory with another name than the target goes inside it, as with scp.
    With `open_target`, there is a single file, and it is written to the descriptor from that call.
    """
    source_count = connection.receive()
    must_be_directory = source_count > 1 or target.endswith(b"/")
    writer = _Writer(target, open_target, must_be_directory=must_be_directory, nests=nests)
    failure = ""
    try:
        kind = None
        while kind != _END:
            kind, *fields = connection.receive()
            progress()
            if kind == _END and not failure:
                failure = str(fields[0])
            # After a failure, the remaining messages are only read and dropped.
            if not failure:
                try:
                    writer.take(kind, fields)
                except OSError as error:
                    failure = describe_error(error)
    finally:
        writer.abandon()
    if failure:
        raise CopyFailed(failure)


def _source_name(path: bytes) -> bytes:
    return os.path.basename(os.path.abspath(path))


def _messages_for_sources(sources: list[bytes], tmpdir: bytes) -> Iterator[_Message]:
    names: set[bytes] = set()
    for path in sources:
        if _source_name(path) in names:
            raise OSError(0, "another of the files has the same name", path)
        names.add(_source_name(path))
    for path in sources:
        name, status = _source_name(path), os.stat(path)
        yield from _messages_for(path, name, status, tmpdir, (os.path.realpath(path),))


def _messages_for(
    path: bytes, name: bytes, status: os.stat_result, tmpdir: bytes, roots: tuple[bytes, ...]
) -> Iterator[_Message]:
    """Yields the messages that copy `path` as `name`.

    `roots` are the real paths of the source, and of each link that was followed on the way here.
    """
    mode = stat.S_IMODE(status.st_mode) & 0o777
    if stat.S_ISLNK(status.st_mode) and _would_dangle(path, tmpdir, roots):
        yield from _messages_for(
            path, name, os.stat(path), tmpdir, (*roots, os.path.realpath(path))
        )
    elif stat.S_ISLNK(status.st_mode):
        yield _LINK, name, os.readlink(path)
    elif stat.S_ISDIR(status.st_mode):
        yield _DIRECTORY, name, mode
        for entry in sorted(os.listdir(path)):
            entry_path, entry_name = os.path.join(path, entry), os.path.join(name, entry)
            yield from _messages_for(entry_path, entry_name, os.lstat(entry_path), tmpdir, roots)
    elif stat.S_ISREG(status.st_mode):
        with open(path, "rb", buffering=0) as file:
            yield _FILE, name, mode, status.st_mtime_ns
            while data := file.read(_CHUNK_BYTES):
                yield _DATA, data
    else:
        raise OSError(0, "not a file or a directory", path)


def _would_dangle(link: bytes, tmpdir: bytes, roots: tuple[bytes, ...]) -> bool:
    """Whether a copy of the link would lead nowhere once `tmpdir` has been removed."""
    target = os.path.realpath(link)
    if not (tmpdir and is_within(target, tmpdir) and os.path.exists(target)):
        return False
    # Following a link to a directory that contains the link would never end.
    containing = (*roots, os.path.realpath(os.path.dirname(link)))
    if any(is_within(path, target) for path in containing):
        return False
    return os.path.isabs(os.readlink(link)) or not is_within(target, roots[-1])


class _UnfinishedFile(NamedTuple):
    temporary_path: bytes
    final_path: bytes
    modified_ns: int


class _Writer:
    """Writes what one copy brings.

    Each file appears whole or not at all, which also makes it safe to copy a file onto itself.
    """

    def __init__(
        self,
        target: bytes,
        open_target: Callable[[], int] | None,
        *,
        must_be_directory: bool,
        nests: bool,
    ) -> None:
        self._target = target
        self._open_target = open_target
        self._nests = nests
        # Whether the sources go inside the target. If this is None, the first message decides.
        self._goes_inside = True if must_be_directory else None
        self._descriptor: int | None = None
        self._unfinished: _UnfinishedFile | None = None

    def take(self, kind: int, fields: list[Any]) -> None:
        if kind == _DATA and self._descriptor is not None:
            write_all(self._descriptor, fields[0])
            return
        self._finish_file()
        if self._goes_inside is None and kind != _END:
            merges = kind == _DIRECTORY and self._merges_with_target(fields[0])
            self._goes_inside = not merges and os.path.isdir(self._target)
        if self._open_target:
            self._descriptor = self._open_target() if kind == _FILE else None
        elif kind == _DIRECTORY:
            os.makedirs(self._path_for(fields[0]), fields[1] | 0o700, exist_ok=True)
        elif kind == _LINK:
            self._make_link(fields[0], fields[1])
        elif kind == _FILE:
            self._begin_file(fields[0], fields[1], fields[2])

    def abandon(self) -> None:
        """Removes a file that is only partly written."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
        if self._unfinished:
            remove_file(self._unfinished.temporary_path)

    def _merges_with_target(self, directory_name: bytes) -> bool:
        return not self._nests or directory_name == _source_name(self._target)

    def _make_link(self, name: bytes, link_target: bytes) -> None:
        path = self._path_for(name)
        temporary = _temporary_path_beside(path)
        try:
            os.symlink(link_target, temporary)
            os.replace(temporary, path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def _begin_file(self, name: bytes, mode: int, modified_ns: int) -> None:
        path = self._path_for(name)
        if b"/" not in name:
            # The path that the user named may be a link or a device, which must stay.
            path = os.path.realpath(path)
            if is_special(status_of(path)):
                self._descriptor = open_truncated(path)
                return
        temporary = _temporary_path_beside(path)
        try:
            self._descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self._unfinished = _UnfinishedFile(temporary, path, modified_ns)
            os.fchmod(self._descriptor, mode & 0o777)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def _finish_file(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)
        if file := self._unfinished:
            os.utime(file.temporary_path, ns=(file.modified_ns, file.modified_ns))
            os.replace(file.temporary_path, file.final_path)
            self._unfinished = None

    def _path_for(self, name: bytes) -> bytes:
        parts = name.split(b"/")
        if any(part in (b"", b".", b"..") for part in parts):
            raise OSError(0, "not a path within the target", name)
        if not self._goes_inside:
            parts = parts[1:]  # The target takes the place of the source's own name.
        return os.path.join(self._target, *parts)


def _temporary_path_beside(path: bytes) -> bytes:
    """Makes the directory of `path` if it is missing, and returns an unused path in it."""
    directory = os.path.dirname(path) or b"."
    os.makedirs(directory, exist_ok=True)
    return temporary_path(directory)
