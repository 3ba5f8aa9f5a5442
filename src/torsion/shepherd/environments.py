"""Keeping the conda or virtual environment that was active at submission whole through a login.

The profile may activate another, such as conda's `base`. So the login is not told that one is
active, and afterwards whatever belongs to either of the two is put back as it was submitted.
"""

from torsion.shepherd.login import Changes

# Each holds the folder of the active environment.
_FOLDER_VARIABLES = (b"CONDA_PREFIX", b"VIRTUAL_ENV")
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

    def kept_in(self, changes: Changes) -> Changes:
        """The login's changes, less those that would spoil the environment."""
        if not self._folders:
            return changes
        others = _folders_in(changes.variables) - self._folders
        variables = {}
        for name, value in changes.variables.items():
            if name == b"PATH":
                unwanted = {folder + b"/bin" for folder in others}
                variables[name] = b":".join(it for it in value.split(b":") if it not in unwanted)
            elif not (self._owns(name) or _mentions(value, others)):
                variables[name] = value
        unset = [name for name in changes.unset if not self._owns(name)]
        return changes._replace(variables=variables, unset=unset)

    def _owns(self, name: bytes) -> bool:
        submitted = self._submitted.get(name, b"")
        return name.startswith(_ACTIVATION_VARIABLES) or _mentions(submitted, self._folders)


def _folders_in(variables: dict[bytes, bytes]) -> set[bytes]:
    return {variables.get(name, b"").rstrip(b"/") for name in _FOLDER_VARIABLES} - {b""}


def _mentions(value: bytes, folders: set[bytes]) -> bool:
    return any(folder + end in value + b":" for folder in folders for end in (b"/", b":", b" "))
