"""Whether this node can use CRIU, and for whose jobs."""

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
    program: str = ""  # Empty unless it works at least for root's jobs.
    lack: str = NO_CRIU  # Empty if it works for everyone's.


def detect() -> CriuSupport:
    if (program := shutil.which("criu")) is None:
        return CriuSupport()
    if os.geteuid() != 0:
        return CriuSupport(lack="CRIU needs a pbs_mom that runs as root")
    try:
        check = subprocess.run([program, "check"], capture_output=True, timeout=_CHECK_WITHIN_S)
    except subprocess.TimeoutExpired:
        return CriuSupport(lack=f"`criu check` did not finish within {_CHECK_WITHIN_S} s")
    except OSError as error:
        return CriuSupport(lack=f"cannot run {describe_error(error)}")
    if check.returncode:
        return CriuSupport(
            lack=f"`criu check` fails: {summarize_errors(check.stdout + check.stderr)}"
        )
    capable = int(processes.status(os.getpid())[b"CapEff"][0], 16) >> _CAP_SYS_RESOURCE & 1
    lack = "pbs_mom lacks CAP_SYS_RESOURCE, which criu needs for other users' jobs"
    return CriuSupport(os.path.abspath(program), "" if capable else lack)
