"""Giving Open MPI's ranks their own node's GPUs in spite of `-x CUDA_VISIBLE_DEVICES`.

That flag copies the first node's value to every rank. The other nodes' daemons are therefore told
to start their ranks through the wrapper of `torsion.pbs.hydra`.
"""

import shlex
from collections.abc import Mapping
from itertools import pairwise

from torsion.pbs.hydra import FIRST_PREFIX, OWN_PREFIX, WRAPPER_ON_NODE

_GPUS = "CUDA_VISIBLE_DEVICES"
_DAEMONS = ("orted", "prted")
# These settings name the program through which ranks are started, in versions 4 and 5.
_AGENTS = ("OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent")


def keeping_own_gpus(line: str, launcher: list[str], variables: Mapping[str, str]) -> str:
    """Returns the line for the other node's shell, with the wrapper added if it is needed.

    `launcher` and `variables` are the arguments and the environment of pbs_tmrsh's caller.
    """
    if not any(daemon in line for daemon in _DAEMONS):
        return line
    steps = [f'export {OWN_PREFIX}{_GPUS}="${{{_GPUS}-}}"']
    # In a large job the daemons start one another, and pass on the first node's saved value.
    if FIRST_PREFIX + _GPUS not in variables:
        has_own_agent = any(agent in variables for agent in _AGENTS)
        if _GPUS not in variables or has_own_agent or not _copies_gpus(launcher, variables):
            return line
        steps.append(f"export {FIRST_PREFIX}{_GPUS}={shlex.quote(variables[_GPUS])}")
    for agent in _AGENTS:
        # A node that has not been upgraded has no wrapper yet.
        steps.append(f"unset {agent}; [ -x {WRAPPER_ON_NODE} ] && export {agent}={WRAPPER_ON_NODE}")
    return "; ".join([*steps, line])


def _copies_gpus(launcher: list[str], variables: Mapping[str, str]) -> bool:
    """Whether the launcher copies the first node's GPUs to the ranks.

    A name with a value, as in `-x NAME=0`, does not count: it is the user's choice for every node.
    """
    names = variables.get("OMPI_MCA_mca_base_env_list", "").split(";")
    for flag, value in pairwise(launcher):
        if flag in ("-x", "--x", "mca_base_env_list"):
            names += value.split(";")
    return any(
        name == _GPUS or (name.endswith("*") and _GPUS.startswith(name[:-1])) for name in names
    )
