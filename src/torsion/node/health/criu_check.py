"""Finding out whether this node can use CRIU, and for whose jobs."""

import os
import shutil
import subprocess
from typing import NamedTuple

from torsion.model.settings import NO_CRIU
from torsion.pbs.escaping import describe_error
from torsion.shepherd.checkpoint.criu import summarize_errors
from torsion.system import processes

_CHECK_WITHIN_S = 60
_CAP_SYS_RESOURCE = 24


class CriuSupport(NamedTuple):
    """How far CRIU works on this node."""

    program: str = ""  # The path of criu. Empty unless it works at least for root's jobs.
    limitation: str = NO_CRIU  # Why it does not work for every user's jobs. Empty if it does.


def detect() -> CriuSupport:
    program = shutil.which("criu")
    if program is None:
        return CriuSupport()
    if os.geteuid() != 0:
        return CriuSupport(limitation="CRIU needs a pbs_mom that runs as root")
    try:
        check = subprocess.run([program, "check"], capture_output=True, timeout=_CHECK_WITHIN_S)
    except subprocess.TimeoutExpired:
        return CriuSupport(limitation=f"`criu check` did not finish within {_CHECK_WITHIN_S} s")
    except OSError as error:
        return CriuSupport(limitation=f"cannot run {describe_error(error)}")
    if check.returncode:
        errors = summarize_errors(check.stdout + check.stderr)
        return CriuSupport(limitation=f"`criu check` fails: {errors}")
    limitation = ""
    if not _has_capability(_CAP_SYS_RESOURCE):
        limitation = "pbs_mom lacks CAP_SYS_RESOURCE, which criu needs for other users' jobs"
    return CriuSupport(os.path.abspath(program), limitation)


def _has_capability(number: int) -> bool:
    effective = int(processes.status(os.getpid())[b"CapEff"][0], 16)
    return bool(effective & (1 << number))
