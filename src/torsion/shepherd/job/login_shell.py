"""What a login shell does to a job's environment.

The shell reads its profiles and then writes out its variables, umask and limits. The script is
started with those, whichever interpreter it names.
"""

import os
import resource
from typing import NamedTuple

from torsion.pbs.environment import split_variables
from torsion.system.launch_process import Limit

DUMP_VARIABLE = b"TORSION_LOGIN_DUMP"
# Valid in the Bourne shells, the C shells and fish.
DUMP_COMMAND = b'umask >> "$%s"; exec /bin/cat /proc/self/environ /proc/self/limits >> "$%s"\n' % (
    DUMP_VARIABLE,
    DUMP_VARIABLE,
)
_UNINTERESTING = {DUMP_VARIABLE, b"_", b"OLDPWD"}

SHELLS = b"sh ash dash ksh ksh93 mksh csh tcsh bash zsh fish".split()


class LoginChanges(NamedTuple):
    variables: dict[bytes, bytes]
    unset: list[bytes]
    umask: int | None
    limits: tuple[Limit, ...]
    path_start: bytes = b""  # Folders that go ahead of the submitted PATH.


NO_CHANGES = LoginChanges({}, [], None, ())


def shell_arguments(shell: bytes) -> list[bytes]:
    name = os.path.basename(shell)
    # Some builds of bash read no profile for `-c` unless they are told.
    return [b"-" + name, *([b"--login"] if name == b"bash" else []), b"-c", DUMP_COMMAND]


def parse_dump(dump: bytes, given: dict[bytes, bytes], umask: int) -> LoginChanges | None:
    """None if the shell did not get as far as writing it all."""
    umask_line, _, rest = dump.partition(b"\n")
    block, _, limit_table = rest.rpartition(b"\0")
    try:
        new_umask = int(umask_line, 8)
        limits = tuple(_changed_limits(limit_table.splitlines()[1:]))
    except ValueError:
        return None
    if not limit_table.startswith(b"Limit"):
        return None
    found = split_variables(block)
    return LoginChanges(
        {
            name: value
            for name, value in found.items()
            if given.get(name) != value and name not in _UNINTERESTING
        },
        sorted(name for name in given if name not in found and _is_identifier(name)),
        None if new_umask == umask else new_umask,
        limits,
    )


def _is_identifier(name: bytes) -> bool:
    """Some shells drop other names, such as bash's exported functions, without being asked to."""
    return name.isascii() and name.decode().isidentifier() and name not in _UNINTERESTING


def _changed_limits(rows: list[bytes]) -> list[Limit]:
    """The kernel lists limits in the order of their numbers, with names in 26 columns."""
    changed = []
    for kind, row in enumerate(rows):
        soft, hard = (
            resource.RLIM_INFINITY if field == b"unlimited" else int(field)
            for field in row[26:].split()[:2]
        )
        if (soft, hard) != resource.getrlimit(kind):
            changed.append((kind, soft, hard))
    return changed
