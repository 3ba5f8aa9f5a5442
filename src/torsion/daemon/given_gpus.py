"""The GPUs that this host's pbs_mom was given through CUDA_VISIBLE_DEVICES.

The value is kept in the state directory. A restart from systemd, cron or another shell lacks the
variable, and must not take GPUs that belong to someone else.
"""

import os
from contextlib import suppress

from torsion.daemon import durable_files
from torsion.state_directory import StateDirectory

VARIABLE = "CUDA_VISIBLE_DEVICES"
# This value lifts an earlier restriction.
ALL = "all"


def from_environment(state_dir: StateDirectory) -> str | None:
    """Returns this process's value of the variable, or None if it has no value that counts.

    The value is ignored within a job of this same host, because it names only that job's GPUs.
    """
    if os.environ.get("PBS_NODEFILE", "").startswith(f"{state_dir.node_files}/"):
        return None
    return os.environ.get(VARIABLE)


def stored(state_dir: StateDirectory) -> str:
    try:
        with open(_path(state_dir), "rb") as file:
            return os.fsdecode(file.read()).removesuffix("\n")
    except FileNotFoundError:
        return ALL


def remember(state_dir: StateDirectory) -> str:
    """Stores this process's value, if it has one, and returns the value that is then in force."""
    value = from_environment(state_dir)
    previous = stored(state_dir)
    if value is None or value == previous:
        return previous
    if value == ALL:
        with suppress(FileNotFoundError):
            os.unlink(_path(state_dir))
    else:
        durable_files.write_whole(_path(state_dir), os.fsencode(f"{value}\n"))
    return value


def _path(state_dir: StateDirectory) -> str:
    return f"{state_dir.mom_priv}/given_gpus"
