"""Running this installation's own commands and helpers, whatever PATH and PYTHONPATH say."""

import os
import shlex
import sys

import torsion
from torsion.state_directory import StateDirectory

_IMPORT_ROOT = os.path.dirname(os.path.dirname(torsion.__file__))
# The commands that are on every job's PATH.
FOR_JOBS = (
    "canceljob",
    "changeparam",
    "checkjob",
    "checknode",
    "diagnose",
    "momctl",
    "msub",
    "pbs_tmrsh",
    "pbsdsh",
    "pbsnodes",
    "qalter",
    "qchkpt",
    "qdel",
    "qdisable",
    "qenable",
    "qhold",
    "qmgr",
    "qmove",
    "qorder",
    "qrerun",
    "qrls",
    "qrun",
    "qselect",
    "qsig",
    "qstart",
    "qstat",
    "qstop",
    "qsub",
    "qterm",
    "releasehold",
    "releaseres",
    "sethold",
    "setres",
    "setspri",
    "showbf",
    "showconfig",
    "showq",
    "showres",
    "showstart",
    "torsion",
    "tracejob",
)
# A job that loads the environment module of another Python sets variables that would break ours.
_ISOLATION_FLAGS = "-EP"
_MAX_SHEBANG_BYTES = 120


def command_line(name: str) -> list[str]:
    """Returns the command line that runs one of Torsion's commands, such as "pbs_mom"."""
    return [sys.executable, _ISOLATION_FLAGS, "-c", _python_source(name)]


def helper_command(module: str, *arguments: str) -> list[str]:
    """Returns the command line that calls `main` in a module of Torsion, with these arguments.

    The module may use only the standard library, because -I and -S keep the process small and
    isolated.
    """
    source = (
        f"import sys; sys.path.append({_IMPORT_ROOT!a}); from torsion.{module} import main;"
        " main(*sys.argv[1:])"
    )
    return [sys.executable, "-IS", "-c", source, *arguments]


def install(state_dir: StateDirectory) -> None:
    """Writes a wrapper for each command into the directory that ends every job's PATH.

    Jobs get this directory rather than the installation's own, which also holds a `python`.
    """
    os.makedirs(state_dir.commands, exist_ok=True)
    os.chmod(state_dir.commands, 0o755)
    for name in FOR_JOBS:
        path = f"{state_dir.commands}/{name}"
        content = os.fsencode(_wrapper_script(name))
        if os.path.exists(path):
            with open(path, "rb") as file:
                if file.read() == content:
                    continue
        with open(f"{path}.new", "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o755)
        os.replace(f"{path}.new", path)


def _python_source(name: str) -> str:
    return (
        f"import sys; sys.path.append({_IMPORT_ROOT!a});"
        f" from torsion.commands.{name} import run; run()"
    )


def _wrapper_script(name: str) -> str:
    python = sys.executable
    fits_shebang = len(os.fsencode(python)) < _MAX_SHEBANG_BYTES and python.split() == [python]
    if fits_shebang:
        return f"#!{python} {_ISOLATION_FLAGS}\n{_python_source(name)}\n"
    return f'#!/bin/sh\nexec {shlex.join(command_line(name))} "$@"\n'
