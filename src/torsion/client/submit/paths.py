"""The paths in a job's options, made absolute on the host where they were typed."""

import os

from torsion.client.submit.user_context import UserContext
from torsion.pbs import errors
from torsion.state_directory import host_name

# The variables that a node expands in a path, besides the job's own.
_SET_BY_NODES = (
    "HOME",
    "HOSTNAME",
    "LOGNAME",
    "USER",
    "PBS_ARRAYID",
    "PBS_ARRAY_ID",
    "PBS_ARRAY_INDEX",
    "PBS_JOBID",
    "PBS_JOBNAME",
    "PBS_QUEUE",
)
_BAD_WORK_DIR = 3  # TORQUE's exit code.


class PathResolver:
    """Resolves one job's paths. `variables` is the job's own dictionary, which may still grow."""

    def __init__(self, user: UserContext, variables: dict[str, str], warnings: list[str]) -> None:
        self.work_dir = user.directory
        self._user = user
        self._variables = variables
        self._warnings = warnings

    def absolute(self, path: str) -> str:
        """Returns the absolute path.

        Nodes expand most variables, but one at the start decides whether the path is absolute, so
        it is expanded here.
        """
        user = self._user
        first, slash, rest = path.partition("/")
        if first.startswith("$"):
            known = {"PBS_O_WORKDIR": self.work_dir, "PBS_O_HOME": user.expand_home("~")}
            name = first[1:].removeprefix("{").removesuffix("}")
            value = known.get(name) or self._variables.get(name) or user.variable(name)
            if value and value.startswith("/"):
                path = value + slash + rest
        return os.path.join(user.directory, user.expand_home(path))

    def existing_directory(self, field: str, given: str) -> str:
        """Resolves the job's `start_dir` or `work_dir`."""
        path = self.absolute(given)
        if not self._user.may_check_files:
            return os.path.normpath(path)
        if os.path.isdir(path):
            return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)
        if field == "work_dir":
            error_text = f"Requested working directory '{path}' is not a valid directory"
            raise errors.PbsError(_BAD_WORK_DIR, error_text)
        raise errors.illegal("d", f"{path} is not a directory", field)

    def staged_file(self, field: str, text: str) -> tuple[bytes, str, bytes]:
        """Reads `PATH_ON_NODE@HOST:PATH` into its three parts."""
        on_node, _, rest = text.partition("@")
        host, _, on_host = rest.partition(":")
        if not (on_node and host and on_host):
            raise errors.illegal("W", f"{text!r} is not PATH_ON_NODE@HOST:PATH", field)
        return os.fsencode(on_node), _host_known_as(host), os.fsencode(self.absolute(on_host))

    def stream(self, letter: str, given: str) -> tuple[str, str]:
        """Reads `[HOST:]PATH`. Returns the host, which is empty for this one, and the path."""
        host, colon, rest = given.partition(":")
        if colon and "/" not in host:
            host = _host_known_as(host)
            if not host:
                given = rest
            elif rest.startswith("/"):
                return host, rest
        path = self.absolute(given).replace("/./", "/")
        if not self._user.may_check_files:
            return "", path
        if os.path.isdir(path):
            return "", path.removesuffix("/.").rstrip("/") + "/"
        directory = os.path.dirname(path)
        if "$" not in directory and "^" not in directory and not os.path.isdir(directory):
            self._warnings.append(
                f"-{letter}: there is no directory {directory}; unless it is made by the time"
                " the job ends, qstat -f will say where the output is"
            )
        return "", path

    def warn_of_unknown_variables(self, letter: str, path: str, *, exported: bool) -> None:
        """Warns of each `$` that a node will not expand. `exported` says that -V was given."""
        for after_dollar in path.removeprefix(self.work_dir).split("$")[1:]:
            name = _leading_name(after_dollar.removeprefix("{"))
            if name in _SET_BY_NODES or name.startswith("PBS_O_") or name in self._variables:
                continue
            if exported and self._user.variable(name) is not None:
                continue
            cause = f"${name} is not passed to the job" if name else "commands are not run"
            self._warnings.append(f"-{letter}: {cause}, so that stays in the file's name")

    def shell(self, text: str) -> str:
        """Returns the shell for this host, from `PATH[@HOST],...`."""
        choices = (choice.partition("@") for choice in text.split(","))
        by_host = {host.partition(".")[0]: path for path, _, host in choices}
        shell = by_host.get(host_name().partition(".")[0]) or by_host.get("")
        if not shell:
            raise errors.illegal("S", f"{text!r} names no shell for this host")
        if "/" in shell:
            return os.path.normpath(os.path.join(self._user.directory, shell))
        for directory in (self._user.variable("PATH") or os.defpath).split(":"):
            path = os.path.normpath(os.path.join(self._user.directory, directory, shell))
            if os.access(path, os.X_OK):
                return path
        raise errors.illegal("S", f"{shell} is not on PATH")


def _host_known_as(name: str) -> str:
    # Few jobs name a host, and each module costs qsub start-up time.
    from torsion.client.submit.host_names import known_as

    return known_as(name)


def _leading_name(text: str) -> str:
    """Returns the variable's name with which the text starts."""
    for position, char in enumerate(text):
        if not (char.isalnum() or char == "_"):
            return text[:position]
    return text
