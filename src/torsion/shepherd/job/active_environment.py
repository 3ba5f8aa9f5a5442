"""Keeping the conda or virtual environment that was active at submission intact through a login.

The user's profile may activate another environment, such as conda's `base`. So the login is not
told that an environment is active. Afterwards, whatever belongs to either of the two environments
is put back as it was submitted.
"""

import glob
import json
import re
from contextlib import suppress

from torsion.shepherd.job.login_shell import LoginChanges

# Each of these holds the directory of the active environment.
_DIRECTORY_VARIABLES = (b"VIRTUAL_ENV", b"CONDA_PREFIX")
# The tools record what is active, and how to undo it, in variables whose names start like this.
_ACTIVATION_PREFIXES = (
    *_DIRECTORY_VARIABLES,
    b"CONDA_BACKUP_",
    b"CONDA_DEFAULT_ENV",
    b"CONDA_PROMPT_MODIFIER",
    b"CONDA_SHLVL",
    b"CONDA_STACKED_",
    b"__CONDA_SHLVL_",
    b"_OLD_VIRTUAL_",
)
_MAX_READ_BYTES = 1 << 20
_EXPORT = re.compile(rb"\b(?:export|setenv)\s+([A-Za-z_]\w*)")
_MALFORMED_JSON_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ActiveEnvironment:
    """The environment that a job's submitted variables show to be active, if any."""

    def __init__(self, submitted: dict[bytes, bytes]) -> None:
        self._submitted = submitted
        self._directories = _environment_directories(submitted)

    def login_variables(self) -> dict[bytes, bytes]:
        """Returns the submitted variables, without those that show an environment to be active."""
        if not self._directories:
            return self._submitted
        return {
            name: value
            for name, value in self._submitted.items()
            if not name.startswith(_ACTIVATION_PREFIXES)
        }

    def filter_changes(self, changes: LoginChanges) -> LoginChanges:
        """Returns the login's changes, without those that would spoil the environment."""
        activated_by_profile = [
            directory
            for directory in _environment_directories(changes.variables)
            if directory not in self._directories
        ]
        if not self._directories:
            # The job uses the profile's environment, so no submitted PATH may hide its programs.
            bin_directories = [directory + b"/bin" for directory in activated_by_profile]
            return changes._replace(path_start=b":".join(bin_directories))
        activation_names: set[bytes] = set()
        for directory in self._directories + activated_by_profile:
            activation_names |= _names_set_by_activation(directory)

        def belongs_to_environment(name: bytes) -> bool:
            if name in activation_names or name.startswith(_ACTIVATION_PREFIXES):
                return True
            return _mentions(self._submitted.get(name, b""), self._directories)

        variables = {}
        for name, value in changes.variables.items():
            if not (belongs_to_environment(name) or _mentions(value, activated_by_profile)):
                variables[name] = value
            elif name.endswith(b"PATH"):
                merged = self._merged_path(name, value, activated_by_profile)
                if merged:
                    variables[name] = merged
        unset = [name for name in changes.unset if not belongs_to_environment(name)]
        return changes._replace(variables=variables, unset=unset)

    def _merged_path(self, name: bytes, after_login: bytes, excluded: list[bytes]) -> bytes:
        """Returns a search path as it was submitted, followed by the profile's own additions."""
        added = [entry for entry in after_login.split(b":") if not _mentions(entry, excluded)]
        entries = self._submitted.get(name, b"").split(b":") + added
        return b":".join(dict.fromkeys(filter(None, entries)))


def _environment_directories(variables: dict[bytes, bytes]) -> list[bytes]:
    directories = (variables.get(name, b"").rstrip(b"/") for name in _DIRECTORY_VARIABLES)
    return [directory for directory in directories if directory]


def _names_set_by_activation(directory: bytes) -> set[bytes]:
    """Returns the variables of a conda environment's activation scripts and `env config vars`."""
    names: set[bytes] = set()
    for path in glob.glob(glob.escape(directory) + b"/etc/conda/activate.d/*"):
        with suppress(OSError), open(path, "rb") as file:
            names.update(_EXPORT.findall(file.read(_MAX_READ_BYTES)))
    state_path = directory + b"/conda-meta/state"
    with suppress(OSError, *_MALFORMED_JSON_ERRORS), open(state_path, "rb") as file:
        state = json.loads(file.read(_MAX_READ_BYTES))
        names.update(name.encode() for name in state["env_vars"])
    return names


def _mentions(value: bytes, directories: list[bytes]) -> bool:
    """Whether the value names one of the directories, or a path within one."""
    terminated = value + b":"
    return any(
        directory + separator in terminated
        for directory in directories
        for separator in (b"/", b":", b" ")
    )
