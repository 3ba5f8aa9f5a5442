"""Finding out what a login shell does to a job's environment.

The shell reads its profiles, and then dumps its variables, umask and limits to a file. The script
is started with those, whichever interpreter it names.
"""

import os
import resource
from typing import NamedTuple

from torsion.pbs.environment import split_variables
from torsion.system.launch_process import Limit

SHELLS = b"sh ash dash ksh ksh93 mksh csh tcsh bash zsh fish".split()

DUMP_VARIABLE = b"TORSION_LOGIN_DUMP"  # It holds the path of the file.
# This command is valid in the Bourne shells, the C shells and fish.
DUMP_COMMAND = b'umask >> "$%s"; exec /bin/cat /proc/self/environ /proc/self/limits >> "$%s"\n' % (
    DUMP_VARIABLE,
    DUMP_VARIABLE,
)
_IGNORED_VARIABLES = {DUMP_VARIABLE, b"_", b"OLDPWD"}
_LIMIT_NAME_COLUMNS = 26  # In /proc/PID/limits.


class LoginChanges(NamedTuple):
    """What a login has changed."""

    variables: dict[bytes, bytes]
    unset: list[bytes]
    umask: int | None
    limits: tuple[Limit, ...]
    path_start: bytes = b""  # Directories that go ahead of the submitted PATH.


NO_CHANGES = LoginChanges({}, [], None, ())


def shell_arguments(shell: bytes) -> list[bytes]:
    """Returns the arguments that make a shell log in and then run the dump command."""
    name = os.path.basename(shell)
    # Some builds of bash read no profile for `-c` unless they are told to.
    options = [b"--login"] if name == b"bash" else []
    return [b"-" + name, *options, b"-c", DUMP_COMMAND]


def parse_dump(dump: bytes, given: dict[bytes, bytes], given_umask: int) -> LoginChanges | None:
    """Compares a dump with what the shell was given. Returns None if the dump is incomplete."""
    umask_line, _, rest = dump.partition(b"\n")
    variables_block, _, limit_table = rest.rpartition(b"\0")
    try:
        umask = int(umask_line, 8)
        limits = _changed_limits(limit_table.splitlines()[1:])
    except ValueError:
        return None
    if not limit_table.startswith(b"Limit"):
        return None
    found = split_variables(variables_block)
    changed = {
        name: value
        for name, value in found.items()
        if given.get(name) != value and name not in _IGNORED_VARIABLES
    }
    unset = sorted(name for name in given if name not in found and _can_be_unset(name))
    return LoginChanges(changed, unset, None if umask == given_umask else umask, limits)


def _can_be_unset(name: bytes) -> bool:
    """Whether the variable's absence after the login means that a profile has unset it.

    Some shells drop any name that is no identifier, such as those of bash's exported functions.
    """
    return name.isascii() and name.decode().isidentifier() and name not in _IGNORED_VARIABLES


def _changed_limits(rows: list[bytes]) -> tuple[Limit, ...]:
    """Returns the limits among the rows of /proc/PID/limits that differ from this process's."""
    changed = []
    for kind, row in enumerate(rows):  # The kernel lists the resources by their numbers.
        soft, hard = map(_parse_limit, row[_LIMIT_NAME_COLUMNS:].split()[:2])
        if (soft, hard) != resource.getrlimit(kind):
            changed.append((kind, soft, hard))
    return tuple(changed)


def _parse_limit(word: bytes) -> int:
    return resource.RLIM_INFINITY if word == b"unlimited" else int(word)
