"""The cards that this host's pbs_mom was given through CUDA_VISIBLE_DEVICES.

The value is kept in the home, because a restart from systemd, cron or another shell lacks the
variable, and must not take cards that belong to someone else.
"""

import os
from contextlib import suppress

from torsion.daemon import state_directory_setup
from torsion.state_directory import StateDirectory

VARIABLE = "CUDA_VISIBLE_DEVICES"
# This value takes an earlier restriction back.
ALL = "all"


def from_environment(home: StateDirectory) -> str | None:
    """None if the caller says nothing. A job of this very host has only its own share."""
    if os.environ.get("PBS_NODEFILE", "").startswith(f"{home.node_files}/"):
        return None
    return os.environ.get(VARIABLE)


def stored(home: StateDirectory) -> str:
    try:
        with open(_path(home), "rb") as file:
            return os.fsdecode(file.read()).removesuffix("\n")
    except FileNotFoundError:
        return ALL


def remember(home: StateDirectory) -> str:
    """Stores the caller's value, if it has one, and returns the value that holds from now on."""
    value, before = from_environment(home), stored(home)
    if value is None or value == before:
        return before
    if value == ALL:
        with suppress(FileNotFoundError):
            os.unlink(_path(home))
    else:
        state_directory_setup.write_whole(_path(home), os.fsencode(f"{value}\n"))
    return value


def _path(home: StateDirectory) -> str:
    return f"{home.mom_priv}/given_gpus"
