"""posix_spawn into a new session, also for Pythons whose own cannot do that.

Portable builds, such as conda's and uv's, are compiled against a C library that is too old for it.
"""

import ctypes
import os
from functools import cache

_NEW_SESSION = 0x80  # POSIX_SPAWN_SETSID, from glibc 2.26.
_ROOM_BYTES = 1024  # More than any C library's attributes or actions take.
_libc = ctypes.CDLL(None)


def is_possible() -> bool:
    return _attributes() is not None


def spawn(
    program: bytes, words: list[bytes], variables: dict[bytes, bytes], moves: list[tuple[int, int]]
) -> int:
    """`moves` are the descriptors to copy, each with its number in the child."""
    actions = [(os.POSIX_SPAWN_DUP2, *it) for it in moves]
    try:
        return os.posix_spawn(program, words, variables, file_actions=actions, setsid=True)
    except NotImplementedError:
        return _spawn_by_libc(program, words, [b"=".join(it) for it in variables.items()], moves)


def _spawn_by_libc(
    program: bytes, words: list[bytes], variables: list[bytes], moves: list[tuple[int, int]]
) -> int:
    pid, actions = ctypes.c_int(), ctypes.create_string_buffer(_ROOM_BYTES)
    lists = [(ctypes.c_char_p * (len(it) + 1))(*it) for it in (words, variables)]
    _check(_libc.posix_spawn_file_actions_init(actions))
    try:
        for move in moves:
            _check(_libc.posix_spawn_file_actions_adddup2(actions, *move))
        _check(_libc.posix_spawn(ctypes.byref(pid), program, actions, _attributes(), *lists))
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


@cache
def _attributes() -> object:
    attributes = ctypes.create_string_buffer(_ROOM_BYTES)
    _libc.posix_spawnattr_init(attributes)
    return None if _libc.posix_spawnattr_setflags(attributes, _NEW_SESSION) else attributes


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))
