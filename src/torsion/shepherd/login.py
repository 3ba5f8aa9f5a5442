"""What a login shell does to a job's environment.

The shell reads its profiles and then writes out its variables, umask and limits. The script is
started with those. So a fresh login and a cached one take the same path.
"""

import os
import resource
from contextlib import suppress
from typing import NamedTuple

from torsion.pbs.variables import split_variables
from torsion.shepherd.launchers import Limit
from torsion.wire.packing import pack, unpack

DUMP_VARIABLE = b"TORSION_LOGIN_DUMP"
# Valid in the Bourne shells, the C shells and fish.
DUMP_COMMAND = b'umask >> "$%s"; exec /bin/cat /proc/self/environ /proc/self/limits >> "$%s"\n' % (
    DUMP_VARIABLE,
    DUMP_VARIABLE,
)
_UNINTERESTING = {DUMP_VARIABLE, b"_", b"OLDPWD"}

_BOURNE = b"/etc/profile /etc/profile.d ~/.profile"
_BASH = _BOURNE + b" /etc/bash.bashrc /etc/bashrc ~/.bash_profile ~/.bash_login ~/.bashrc"
_ZSH = b"/etc/zsh /etc/zshenv /etc/zprofile /etc/zlogin ~/.zshenv ~/.zprofile ~/.zlogin " + _BOURNE
_CSH = b"/etc/csh.cshrc /etc/csh.login /etc/profile.d ~/.tcshrc ~/.cshrc ~/.login"
PROFILES = {
    **dict.fromkeys((b"sh", b"ash", b"dash", b"ksh", b"ksh93", b"mksh"), _BOURNE),
    **dict.fromkeys((b"csh", b"tcsh"), _CSH),
    b"bash": _BASH,
    b"zsh": _ZSH,
    b"fish": b"/etc/fish /etc/fish/conf.d ~/.config/fish ~/.config/fish/conf.d",
}
_PROFILE_FOLDERS = (b".d", b"/zsh", b"/fish")


class Changes(NamedTuple):
    stamp: bytes  # Of the profile files, from before they were read.
    variables: dict[bytes, bytes]
    unset: list[bytes]
    umask: int | None
    limits: tuple[Limit, ...]

    def encode(self) -> bytes:
        """Equal changes give equal bytes, which is all that pbs_mom looks at."""
        return pack(self)

    @classmethod
    def decode(cls, data: bytes) -> "Changes":
        return cls(*unpack(data))


NO_CHANGES = Changes(b"", {}, [], None, ())


def shell_arguments(shell: bytes) -> list[bytes]:
    name = os.path.basename(shell)
    # Some builds of bash read no profile for `-c` unless they are told.
    return [b"-" + name, *([b"--login"] if name == b"bash" else []), b"-c", DUMP_COMMAND]


def profile_stamp(shell: bytes, home: bytes) -> bytes:
    """Changes whenever one of the shell's usual profile files does."""
    paths = [
        home + path[1:] if path.startswith(b"~") else path
        for path in PROFILES.get(os.path.basename(shell), _BOURNE).split()
    ]
    facts = []
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            facts.append(b"%d %d %d" % (status.st_ino, status.st_size, status.st_ctime_ns))
            if path.endswith(_PROFILE_FOLDERS):
                paths += (b"%s/%s" % (path, name) for name in sorted(os.listdir(path)))
    return b" ".join(facts)


def parse_dump(dump: bytes, stamp: bytes, given: dict[bytes, bytes], umask: int) -> Changes | None:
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
    return Changes(
        stamp,
        {
            name: value
            for name, value in sorted(found.items())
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
