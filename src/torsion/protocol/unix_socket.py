"""Connecting to Unix sockets and listening on them, at paths of any length.

This module uses only the standard library, and avoids `socket`, which is slow to import.
"""

import _socket
import os
import sys

_MAX_ADDRESS_BYTES = 100  # The kernel's limit is a little higher.
_PEER_CREDENTIALS_BYTES = 12  # A `struct ucred` holds a pid, a uid and a gid of four bytes each.


def connect(path: str, timeout_s: float | None) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(timeout_s)
        _bind_or_connect(connection, path, bind=False)
    except OSError:
        connection.close()
        raise
    return connection


def listen(path: str, mode: int) -> int:
    """Listens at the path, and returns the listening descriptor.

    Any socket that is already there is replaced, so the caller must hold the daemon's lock.
    """
    # The socket gets its name only when it is ready, so that no client is refused and gives up.
    temporary_path = f"{path}.new"
    if os.path.lexists(temporary_path):
        os.unlink(temporary_path)
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    _bind_or_connect(listener, temporary_path, bind=True)
    os.chmod(temporary_path, mode)
    listener.listen(4096)
    os.rename(temporary_path, path)
    return listener.detach()


def peer(connection: _socket.socket) -> tuple[int, int]:
    """Returns the pid and uid of the process at the other end, as the kernel reports them."""
    credentials = connection.getsockopt(
        _socket.SOL_SOCKET, _socket.SO_PEERCRED, _PEER_CREDENTIALS_BYTES
    )
    pid = int.from_bytes(credentials[0:4], sys.byteorder)
    uid = int.from_bytes(credentials[4:8], sys.byteorder)
    return pid, uid


def _bind_or_connect(connection: _socket.socket, path: str, *, bind: bool) -> None:
    operation = connection.bind if bind else connection.connect
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        operation(path)
        return
    # The path is too long for a socket address, but an open directory has a short name in /proc.
    directory, name = os.path.split(path)
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        operation(f"/proc/self/fd/{descriptor}/{name}")
    finally:
        os.close(descriptor)
