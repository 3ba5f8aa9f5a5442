"""Copying files and directories over a line. Both ends are processes of the job's owner.

The sender's frames are FOLDER, LINK, and FILE followed by its DATA, and last of all END. Each names
a path that starts with the name of one of the sources.
"""

import glob
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torsion.pbs.escaping import describe_error
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.shepherd.files.output_delivery import is_special, status_of
from torsion.shepherd.files.output_stream import open_afresh
from torsion.system.descriptors import write_all

_FOLDER, _LINK, _FILE, _DATA, _END = range(5)
_PIECE_BYTES = 256 * 1024

Progress = Callable[[], object]


def matching(pattern: bytes) -> list[bytes]:
    return [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern)) or [pattern]


def send(
    line: BrokeredConnection, sources: list[bytes], progress: Progress, tmpdir: bytes = b""
) -> str:
    """Returns why not all could be read, which the receiver is told too.

    `tmpdir` is about to be removed, so a link that leads into it is sent as what it leads to.
    """
    frames = _frames_of_all(sources, os.path.realpath(tmpdir) if tmpdir else b"")
    line.send(len(sources))
    while True:
        try:
            message = next(frames, (_END, ""))
        except OSError as error:
            message = (_END, describe_error(error))
        line.send(message)
        progress()
        if message[0] == _END:
            return str(message[1])


def receive(
    line: BrokeredConnection,
    target: bytes,
    progress: Progress,
    open_target: Callable[[], int] | None = None,
    *,
    nests: bool = False,
) -> str:
    """Returns why not all was written. With `open_target`, there is one file, which that opens.

    A folder is merged into a target that exists, so that a second copy changes nothing. With
    `nests`, one of another name goes inside the target, as with scp.
    """
    into_folder = line.receive() > 1 or target.endswith(b"/") or None
    writer, failure = _Writer(target, into_folder, nests, open_target), ""
    try:
        while True:
            kind, *fields = line.receive()
            progress()
            try:
                if not failure and not (kind == _END and fields[0]):
                    writer.take(kind, fields)
            except OSError as error:
                failure = describe_error(error)
            if kind == _END:
                return failure or str(fields[0])
    finally:
        writer.abandon()


def _name_of(path: bytes) -> bytes:
    return os.path.basename(os.path.abspath(path))


def _frames_of_all(sources: list[bytes], tmpdir: bytes) -> Iterator[tuple[object, ...]]:
    names: set[bytes] = set()
    for path in sources:
        if _name_of(path) in names:
            raise OSError(0, "another of the files has the same name", path)
        names.add(_name_of(path))
    for path in sources:
        yield from _frames(path, _name_of(path), os.stat(path), tmpdir, (os.path.realpath(path),))


def _would_dangle(link: bytes, tmpdir: bytes, roots: tuple[bytes, ...]) -> bool:
    """`roots` are the folders that are being copied, of which the link is in the last."""
    target = os.path.realpath(link)
    if not (tmpdir and _is_within(target, tmpdir) and os.path.exists(target)):
        return False
    # To follow a link to a folder around it would never end.
    if any(_is_within(path, target) for path in (*roots, os.path.realpath(os.path.dirname(link)))):
        return False
    return os.path.isabs(os.readlink(link)) or not _is_within(target, roots[-1])


def _is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder + b"/")


def _frames(
    path: bytes, name: bytes, status: os.stat_result, tmpdir: bytes, roots: tuple[bytes, ...]
) -> Iterator[tuple[object, ...]]:
    mode = stat.S_IMODE(status.st_mode) & 0o777
    if stat.S_ISLNK(status.st_mode) and _would_dangle(path, tmpdir, roots):
        yield from _frames(path, name, os.stat(path), tmpdir, (*roots, os.path.realpath(path)))
    elif stat.S_ISLNK(status.st_mode):
        yield _LINK, name, os.readlink(path)
    elif stat.S_ISDIR(status.st_mode):
        yield _FOLDER, name, mode
        for entry in sorted(os.listdir(path)):
            inner = os.path.join(path, entry)
            yield from _frames(inner, os.path.join(name, entry), os.lstat(inner), tmpdir, roots)
    elif stat.S_ISREG(status.st_mode):
        with open(path, "rb", buffering=0) as file:
            yield _FILE, name, mode, status.st_mtime_ns
            while data := file.read(_PIECE_BYTES):
                yield _DATA, data
    else:
        raise OSError(0, "not a file or a directory", path)


class _Writer:
    """A file appears whole or not at all. That also makes it safe to copy one onto itself."""

    def __init__(
        self,
        target: bytes,
        into_folder: bool | None,
        nests: bool,
        open_target: Callable[[], int] | None,
    ) -> None:
        self._target, self._into_folder, self._open_target = target, into_folder, open_target
        self._nests = nests
        self._descriptor: int | None = None
        self._draft: tuple[bytes, bytes, int] | None = None  # Its path, final path and time.

    def take(self, kind: int, fields: list[Any]) -> None:
        if kind == _DATA and self._descriptor is not None:
            write_all(self._descriptor, fields[0])
            return
        self._finish()
        if self._into_folder is None and kind != _END:
            merges = kind == _FOLDER and (not self._nests or fields[0] == _name_of(self._target))
            self._into_folder = not merges and os.path.isdir(self._target)
        if self._open_target:
            self._descriptor = self._open_target() if kind == _FILE else None
        elif kind == _FOLDER:
            os.makedirs(self._path(fields[0]), fields[1] | 0o700, exist_ok=True)
        elif kind in (_LINK, _FILE):
            path = self._path(fields[0])
            if kind == _FILE and b"/" not in fields[0]:
                # What the user named may be a link or a device, which must stay.
                path = os.path.realpath(path)
                if is_special(status_of(path)):
                    self._descriptor = open_afresh(path)
                    return
            folder = os.path.dirname(path) or b"."
            os.makedirs(folder, exist_ok=True)
            draft = b"%s/.torsion-%s" % (folder, os.urandom(6).hex().encode())
            try:
                self._start(kind, draft, path, fields[1:])
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None

    def abandon(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
        if self._draft:
            with suppress(OSError):
                os.unlink(self._draft[0])

    def _start(self, kind: int, draft: bytes, path: bytes, fields: list[Any]) -> None:
        if kind == _LINK:
            os.symlink(fields[0], draft)
            os.replace(draft, path)
            return
        self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._draft = (draft, path, fields[1])
        os.fchmod(self._descriptor, fields[0] & 0o777)

    def _finish(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        if self._draft:
            draft, path, modified_ns = self._draft
            os.utime(draft, ns=(modified_ns, modified_ns))
            os.replace(draft, path)
            self._draft = None

    def _path(self, name: bytes) -> bytes:
        parts = name.split(b"/")
        if any(part in (b"", b".", b"..") for part in parts):
            raise OSError(0, "not a path within the target", name)
        return os.path.join(self._target, *parts[0 if self._into_folder else 1 :])
