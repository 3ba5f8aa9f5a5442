"""Ways to run this very installation's commands, whatever PATH and PYTHONPATH say."""

import os
import shlex
import sys

import torsion
from torsion.state_directory import StateDirectory

PACKAGES = os.path.dirname(os.path.dirname(torsion.__file__))
FOR_JOBS = (
    *("canceljob", "changeparam", "checkjob", "checknode", "diagnose", "momctl", "msub"),
    *("pbs_tmrsh", "pbsdsh", "pbsnodes", "qalter", "qchkpt", "qdel", "qdisable", "qenable"),
    *("qhold", "qmgr", "qmove", "qorder", "qrerun", "qrls", "qrun", "qselect", "qsig", "qstart"),
    *("qstat", "qstop", "qsub", "qterm", "releasehold", "releaseres", "sethold", "setres"),
    *("setspri", "showbf", "showconfig", "showq", "showres", "showstart", "torsion", "tracejob"),
)
# A job that loads another Python's module sets variables that would break ours.
_ISOLATION = "-EP"
_LONGEST_SHEBANG = 120


def command_line(name: str) -> list[str]:
    return [sys.executable, _ISOLATION, "-c", _program(name)]


def helper_line(module: str, *arguments: str) -> list[str]:
    """For a module that needs the standard library alone. -I and -S keep it small and apart."""
    program = (
        f"import sys; sys.path.append({PACKAGES!a}); from torsion.{module} import main;"
        " main(*sys.argv[1:])"
    )
    return [sys.executable, "-IS", "-c", program, *arguments]


def install(home: StateDirectory) -> None:
    """Fills the folder that ends every job's PATH. It holds nothing else, such as a `python`."""
    os.makedirs(home.commands, exist_ok=True)
    os.chmod(home.commands, 0o755)
    for name in FOR_JOBS:
        path, content = f"{home.commands}/{name}", os.fsencode(_shim(name))
        if os.path.exists(path):
            with open(path, "rb") as file:
                if file.read() == content:
                    continue
        with open(f"{path}.new", "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o755)
        os.replace(f"{path}.new", path)


def _program(name: str) -> str:
    return (
        f"import sys; sys.path.append({PACKAGES!a}); from torsion.commands.{name} import run; run()"
    )


def _shim(name: str) -> str:
    python = sys.executable
    if len(os.fsencode(python)) < _LONGEST_SHEBANG and python.split() == [python]:
        return f"#!{python} {_ISOLATION}\n{_program(name)}\n"
    return f'#!/bin/sh\nexec {shlex.join(command_line(name))} "$@"\n'
