"""Unix sockets at paths of any length. Standard library only, and not the slow `socket`."""

import _socket
import os
import sys

_LONGEST_ADDRESS = 100


def connect(path: str, timeout_s: float | None) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(timeout_s)
        _at_path(connection, path, bind=False)
    except OSError:
        connection.close()
        raise
    return connection


def listen(path: str, mode: int) -> int:
    """Returns the descriptor. The caller holds the lock that makes a leftover socket stale."""
    # Made aside, so that nobody finds it closed to them and gives up.
    draft = f"{path}.new"
    if os.path.lexists(draft):
        os.unlink(draft)
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    _at_path(listener, draft, bind=True)
    os.chmod(draft, mode)
    listener.listen(4096)
    os.rename(draft, path)
    return listener.detach()


def peer(connection: _socket.socket) -> tuple[int, int]:
    """The other end's pid and uid, on the kernel's word."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid = (int.from_bytes(credentials[at : at + 4], sys.byteorder) for at in (0, 4))
    return pid, uid


def _at_path(connection: _socket.socket, path: str, *, bind: bool) -> None:
    operation = connection.bind if bind else connection.connect
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        operation(path)
        return
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        operation(f"/proc/self/fd/{descriptor}/{name}")
    finally:
        os.close(descriptor)
