"""Making Hydra, the launcher of MPICH and Intel MPI, work through pbs_tmrsh.

Intel's Hydra lays the first node's variables over those of every other node, and no setting stops
that. So pbs_tmrsh saves each node's own under other names, and each rank is started through a
wrapper that puts them back.
"""

import shlex
from collections.abc import Mapping

MPICH_PROXY, INTEL_PROXY = "hydra_pmi_proxy", "hydra_bstrap_proxy"
RANK_WRAPPER = "torsion-rank"
BASH, WITHOUT_STARTUP_FILES = "/bin/bash", ("--norc", "-p")
# The variables whose values differ between the nodes of a job.
_OF_EACH_NODE = (
    *("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "HOSTNAME", "PBS_GPUFILE", "PBS_JOBCOOKIE"),
    *("PBS_MICFILE", "PBS_NODEFILE", "PBS_NODENUM", "PBS_VNODENUM", "TMPDIR", "TORSION_HOME"),
    *("TORSION_NODE_ADDRESS", "TORSION_SET_CUDA_VISIBLE_DEVICES"),
)
OWN, FIRST = "TORSION_OWN_", "TORSION_FIRST_"


def gtool_setting(commands_folder: str) -> str:
    """The value of I_MPI_GTOOL that starts every rank through the wrapper."""
    path = f"{commands_folder}/{RANK_WRAPPER}"
    # The setting cannot quote, so a path with unusual characters is left to PATH.
    is_plain = shlex.quote(path) == path and ":" not in path
    return f"{path if is_plain else RANK_WRAPPER}:all"


def rank_wrapper(*, has_bash: bool) -> str:
    """The wrapper's text. It keeps a value that is not the first node's, as from `-genv`."""
    lines = [
        f"#!{BASH} -p" if has_bash else "#!/bin/sh",
        "# Gives an MPI rank its own node's variables in place of the first node's.",
    ]
    for name in _OF_EACH_NODE:
        own, first = OWN + name, FIRST + name
        lines += [
            f'if [ -n "${{{own}+set}}" ] && [ "${{{name}-}}" = "${{{first}-}}" ]; then',
            f'    export {name}="${own}"',
            "fi",
            f"unset {own} {first}",
        ]
    # Open MPI also looks for the program in the current folder.
    lines.append('command -v "$1" > /dev/null || [ ! -x "./$1" ] || set -- "./$@"')
    return "\n".join([*lines, 'exec "$@"', ""])


def shell_line(command: list[str], variables: Mapping[str, str]) -> str:
    """What the other node's shell is to run. `variables` are those of pbs_tmrsh's caller."""
    program = command[0].strip('"').rpartition("/")[2]
    if program not in (MPICH_PROXY, INTEL_PROXY):
        return " ".join(command)
    words = _with_way_back(command, variables.get("TORSION_NODE_ADDRESS", ""))
    steps = _keeping_users_tmpdir(variables)
    if program == INTEL_PROXY:
        steps += _saving_own_variables(variables)
        # The other node's home may be at another path.
        own_wrapper = f'"$TORSION_HOME"/bin/{RANK_WRAPPER}'
        words = [_or_own(word, own_wrapper) for word in words]
    return "; ".join([*steps, " ".join(words)])


def _or_own(word: str, own_wrapper: str) -> str:
    if word.rpartition("/")[2] != RANK_WRAPPER:
        return word
    # A node that has not been upgraded has no wrapper yet.
    return f'"$([ -x {own_wrapper} ] && echo {own_wrapper} || echo env)"'


def _with_way_back(command: list[str], address: str) -> list[str]:
    """The proxy calls this node back by name, which on a cluster without DNS means nothing."""
    words = list(command)
    for position, flag in enumerate(command[:-1], 1):
        if address and flag in ("--control-port", "--upstream-host"):
            name, port = command[position], ""
            if flag == "--control-port":
                name, _, number = name.rpartition(":")
                port = f":{number}"
            name, fallback = shlex.quote(name), shlex.quote(address)
            choice = f"getent hosts {name} > /dev/null && echo {name} || echo {fallback}"
            words[position] = f"$({choice}){port}"
    return words


def _keeping_users_tmpdir(variables: Mapping[str, str]) -> list[str]:
    """A TMPDIR that the script chose is one of its exports, on each node that has that folder."""
    folder, number = variables.get("TMPDIR"), variables.get("PBS_JOBID", "").partition(".")[0]
    if not folder or f"/torsion.{number.partition('[')[0]}" in folder:
        return []
    return [f"[ -d {shlex.quote(folder)} ] && export TMPDIR={shlex.quote(folder)}"]


def _saving_own_variables(variables: Mapping[str, str]) -> list[str]:
    """In a large job the proxies start one another, and pass on what the first node had."""
    from_proxy = FIRST + "PBS_NODENUM" in variables
    steps = []
    for name in _OF_EACH_NODE:
        steps.append(f'[ -n "${{{name}+set}}" ] && export {OWN}{name}="${name}"')
        if not from_proxy:
            steps.append(f"export {FIRST}{name}={shlex.quote(variables.get(name, ''))}")
    return steps
