"""Making Hydra, the launcher of MPICH and Intel MPI, work through pbs_tmrsh.

Intel's Hydra lays the first node's variables over those of every other node, and no setting stops
that. So pbs_tmrsh saves each node's own values under other names, and each rank is started through
a wrapper that puts them back.
"""

import shlex
from collections.abc import Mapping

MPICH_PROXY = "hydra_pmi_proxy"
INTEL_PROXY = "hydra_bstrap_proxy"
RANK_WRAPPER = "torsion-rank"
# The wrapper's path as another node's shell finds it, since its state directory may be elsewhere.
WRAPPER_ON_NODE = f'"$TORSION_HOME"/bin/{RANK_WRAPPER}'
BASH = "/bin/bash"
WITHOUT_STARTUP_FILES = ("--norc", "-p")
# These prefixes name the saved values of a variable: this node's own, and the first node's.
OWN_PREFIX = "TORSION_OWN_"
FIRST_PREFIX = "TORSION_FIRST_"
# The variables whose values differ between the nodes of a job.
_PER_NODE_VARIABLES = (
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HOSTNAME",
    "PBS_GPUFILE",
    "PBS_JOBCOOKIE",
    "PBS_MICFILE",
    "PBS_NODEFILE",
    "PBS_NODENUM",
    "PBS_VNODENUM",
    "TMPDIR",
    "TORSION_HOME",
    "TORSION_NODE_ADDRESS",
    "TORSION_SET_CUDA_VISIBLE_DEVICES",
)


def gtool_setting(commands_directory: str) -> str:
    """Returns the value of I_MPI_GTOOL that starts every rank through the wrapper."""
    path = f"{commands_directory}/{RANK_WRAPPER}"
    # The setting has no quoting, so a path with unusual characters is left to PATH.
    is_plain = shlex.quote(path) == path and ":" not in path
    return f"{path if is_plain else RANK_WRAPPER}:all"


def rank_wrapper(*, has_bash: bool) -> str:
    """Returns the wrapper's script.

    It leaves alone a value that is not the first node's, because the user set that, as by `-genv`.
    """
    lines = [
        f"#!{BASH} -p" if has_bash else "#!/bin/sh",
        "# Gives an MPI rank its own node's variables in place of the first node's.",
    ]
    for name in _PER_NODE_VARIABLES:
        own, first = OWN_PREFIX + name, FIRST_PREFIX + name
        lines += [
            f'if [ -n "${{{own}+set}}" ] && [ "${{{name}-}}" = "${{{first}-}}" ]; then',
            f'    export {name}="${own}"',
            "fi",
            f"unset {own} {first}",
        ]
    # Open MPI also looks for the program in the current directory.
    lines.append('command -v "$1" > /dev/null || [ ! -x "./$1" ] || set -- "./$@"')
    return "\n".join([*lines, 'exec "$@"', ""])


def shell_line(command: list[str], variables: Mapping[str, str]) -> str:
    """Returns the line for the other node's shell. `variables` are those of pbs_tmrsh's caller."""
    program = command[0].strip('"').rpartition("/")[2]
    if program not in (MPICH_PROXY, INTEL_PROXY):
        return " ".join(command)
    words = _with_fallback_address(command, variables.get("TORSION_NODE_ADDRESS", ""))
    steps = _steps_to_keep_tmpdir(variables)
    if program == INTEL_PROXY:
        steps += _steps_to_save_variables(variables)
        words = [_with_wrapper_on_node(word) for word in words]
    return "; ".join([*steps, " ".join(words)])


def _with_wrapper_on_node(word: str) -> str:
    if word.rpartition("/")[2] != RANK_WRAPPER:
        return word
    # A node that has not been upgraded has no wrapper yet.
    return f'"$([ -x {WRAPPER_ON_NODE} ] && echo {WRAPPER_ON_NODE} || echo env)"'


def _with_fallback_address(command: list[str], address: str) -> list[str]:
    """Makes the proxy connect back to this node's address if it cannot resolve the node's name."""
    words = list(command)
    for value_position, flag in enumerate(command[:-1], 1):
        if address and flag in ("--control-port", "--upstream-host"):
            name, port = command[value_position], ""
            if flag == "--control-port":
                name, _, number = name.rpartition(":")
                port = f":{number}"
            name, fallback = shlex.quote(name), shlex.quote(address)
            choice = f"getent hosts {name} > /dev/null && echo {name} || echo {fallback}"
            words[value_position] = f"$({choice}){port}"
    return words


def _steps_to_keep_tmpdir(variables: Mapping[str, str]) -> list[str]:
    """A TMPDIR that the job's script chose is exported on each node that has that directory."""
    directory = variables.get("TMPDIR")
    job_number = variables.get("PBS_JOBID", "").partition(".")[0].partition("[")[0]
    if not directory or f"/torsion.{job_number}" in directory:
        return []
    return [f"[ -d {shlex.quote(directory)} ] && export TMPDIR={shlex.quote(directory)}"]


def _steps_to_save_variables(variables: Mapping[str, str]) -> list[str]:
    # In a large job the proxies start one another, and pass on the first node's saved values.
    called_by_proxy = FIRST_PREFIX + "PBS_NODENUM" in variables
    steps = []
    for name in _PER_NODE_VARIABLES:
        steps.append(f'[ -n "${{{name}+set}}" ] && export {OWN_PREFIX}{name}="${name}"')
        if not called_by_proxy:
            steps.append(f"export {FIRST_PREFIX}{name}={shlex.quote(variables.get(name, ''))}")
    return steps
