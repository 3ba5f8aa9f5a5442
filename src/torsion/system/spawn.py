"""Calling posix_spawn with a new session, even in a Python whose `os.posix_spawn` cannot.

Portable builds of Python, such as conda's and uv's, are compiled against a C library that is too
old for that option. With those, the machine's own C library is called directly.
"""

import ctypes
import os
from functools import cache

_POSIX_SPAWN_SETSID = 0x80  # Since glibc 2.26.
_STRUCT_BYTES = 1024  # More than any C library needs for its attributes or its file actions.
_libc = ctypes.CDLL(None)


def is_possible() -> bool:
    """Whether the machine's C library can spawn a process into a new session."""
    return _attributes() is not None


def spawn(
    program: bytes,
    arguments: list[bytes],
    variables: dict[bytes, bytes],
    redirections: list[tuple[int, int]],
) -> int:
    """Starts a program in a new session, and returns its pid.

    Each redirection is a descriptor of this process, and the number that it gets in the child.
    """
    actions = [(os.POSIX_SPAWN_DUP2, source, target) for source, target in redirections]
    try:
        return os.posix_spawn(program, arguments, variables, file_actions=actions, setsid=True)
    except NotImplementedError:
        assignments = [name + b"=" + value for name, value in variables.items()]
        return _spawn_by_libc(program, arguments, assignments, redirections)


def _spawn_by_libc(
    program: bytes,
    arguments: list[bytes],
    assignments: list[bytes],
    redirections: list[tuple[int, int]],
) -> int:
    pid = ctypes.c_int()
    actions = ctypes.create_string_buffer(_STRUCT_BYTES)
    argv, envp = _null_terminated(arguments), _null_terminated(assignments)
    _check(_libc.posix_spawn_file_actions_init(actions))
    try:
        for source, target in redirections:
            _check(_libc.posix_spawn_file_actions_adddup2(actions, source, target))
        _check(_libc.posix_spawn(ctypes.byref(pid), program, actions, _attributes(), argv, envp))
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _null_terminated(strings: list[bytes]) -> object:
    return (ctypes.c_char_p * (len(strings) + 1))(*strings)


@cache
def _attributes() -> object:
    """Returns the attributes that ask for a new session, or None if the C library refuses them."""
    attributes = ctypes.create_string_buffer(_STRUCT_BYTES)
    _libc.posix_spawnattr_init(attributes)
    return None if _libc.posix_spawnattr_setflags(attributes, _POSIX_SPAWN_SETSID) else attributes


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))
