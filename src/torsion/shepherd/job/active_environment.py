"""Keeping the conda or virtual environment that was active at submission whole through a login.

The profile may activate another, such as conda's `base`. So the login is not told that one is
active, and afterwards whatever belongs to either of the two is put back as it was submitted.
"""

import glob
import json
import re
from contextlib import suppress

from torsion.shepherd.job.login_shell import LoginChanges

# Each holds the folder of the active environment.
_FOLDER_VARIABLES = (b"VIRTUAL_ENV", b"CONDA_PREFIX")
# The starts of the names in which the tools record what is active, and how to undo it.
_ACTIVATION_VARIABLES = (
    *_FOLDER_VARIABLES,
    b"CONDA_BACKUP_",
    b"CONDA_DEFAULT_ENV",
    b"CONDA_PROMPT_MODIFIER",
    b"CONDA_SHLVL",
    b"CONDA_STACKED_",
    b"__CONDA_SHLVL_",
    b"_OLD_VIRTUAL_",
)
_MOST_READ_BYTES = 1 << 20
_EXPORT = re.compile(rb"\b(?:export|setenv)\s+([A-Za-z_]\w*)")


class ActiveEnvironment:
    def __init__(self, submitted: dict[bytes, bytes]) -> None:
        self._submitted = submitted
        self._folders = _folders_in(submitted)

    def hidden(self) -> dict[bytes, bytes]:
        """The variables to start the login with."""
        if not self._folders:
            return self._submitted
        return {
            name: value
            for name, value in self._submitted.items()
            if not name.startswith(_ACTIVATION_VARIABLES)
        }

    def kept_in(self, changes: LoginChanges) -> LoginChanges:
        """The login's changes, less those that would spoil the environment."""
        others = [
            folder for folder in _folders_in(changes.variables) if folder not in self._folders
        ]
        if not self._folders:
            # The profile's environment is the job's, so no submitted PATH may hide its programs.
            return changes._replace(path_start=b":".join(folder + b"/bin" for folder in others))
        names = {name for folder in self._folders + others for name in _set_by_activating(folder)}

        def is_owned(name: bytes) -> bool:
            if name in names or name.startswith(_ACTIVATION_VARIABLES):
                return True
            return _mentions(self._submitted.get(name, b""), self._folders)

        variables = {}
        for name, value in changes.variables.items():
            if name.endswith(b"PATH") and (is_owned(name) or _mentions(value, others)):
                if merged := self._merged(name, value, others):
                    variables[name] = merged
            elif not (is_owned(name) or _mentions(value, others)):
                variables[name] = value
        unset = [name for name in changes.unset if not is_owned(name)]
        return changes._replace(variables=variables, unset=unset)

    def _merged(self, name: bytes, value: bytes, others: list[bytes]) -> bytes:
        """A list of folders keeps the profile's additions, behind what was submitted."""
        added = [entry for entry in value.split(b":") if not _mentions(entry, others)]
        entries = [*self._submitted.get(name, b"").split(b":"), *added]
        return b":".join(dict.fromkeys(filter(None, entries)))


def _folders_in(variables: dict[bytes, bytes]) -> list[bytes]:
    folders = (variables.get(name, b"").rstrip(b"/") for name in _FOLDER_VARIABLES)
    return [folder for folder in folders if folder]


def _set_by_activating(folder: bytes) -> set[bytes]:
    """The names in a conda environment's activation scripts, and of `conda env config vars`."""
    names: set[bytes] = set()
    for path in glob.glob(glob.escape(folder) + b"/etc/conda/activate.d/*"):
        with suppress(OSError), open(path, "rb") as file:
            names.update(_EXPORT.findall(file.read(_MOST_READ_BYTES)))
    malformed = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with suppress(OSError, *malformed), open(folder + b"/conda-meta/state", "rb") as state:
        names.update(name.encode() for name in json.loads(state.read(_MOST_READ_BYTES))["env_vars"])
    return names


def _mentions(value: bytes, folders: list[bytes]) -> bool:
    return any(folder + end in value + b":" for folder in folders for end in (b"/", b":", b" "))
