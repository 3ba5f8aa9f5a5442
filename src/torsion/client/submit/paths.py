"""The paths in a job's options, made absolute on the host where they were typed."""

import os

from torsion.client.submit.host_names import known_as
from torsion.client.submit.user_context import Submitter
from torsion.pbs import errors
from torsion.state_directory import host_name

# What a node fills in, besides the job's own variables.
_GIVEN_TO_JOBS = (
    *("HOME", "HOSTNAME", "LOGNAME", "USER", "PBS_ARRAYID", "PBS_ARRAY_ID", "PBS_ARRAY_INDEX"),
    *("PBS_JOBID", "PBS_JOBNAME", "PBS_QUEUE"),
)


class PathResolver:
    def __init__(
        self, submitter: Submitter, variables: dict[str, str], warnings: list[str]
    ) -> None:
        self.folder = self.work_dir = submitter.folder
        self._submitter = submitter
        self._variables = variables
        self._warnings = warnings

    def existing_folder(self, letter: str, given: str) -> str:
        path = self.absolute(given)
        if not self._submitter.sees_files:
            return os.path.normpath(path)
        if os.path.isdir(path):
            return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)
        if letter == "w":
            complaint = f"Requested working directory '{path}' is not a valid directory"
            raise errors.PbsError(3, complaint)
        raise errors.illegal(letter, f"{path} is not a directory")

    def staging(self, text: str) -> tuple[bytes, str, bytes]:
        local, _, rest = text.partition("@")
        host, _, remote = rest.partition(":")
        if not (local and host and remote):
            raise errors.illegal("W", f"{text!r} is not PATH_ON_NODE@HOST:PATH")
        remote = self.absolute(remote)
        return os.fsencode(local), known_as(host), os.fsencode(remote)

    def stream(self, letter: str, given: str) -> tuple[str, str]:
        """The host, which is empty for this one, and the path."""
        host, colon, rest = given.partition(":")
        if colon and "/" not in host:
            if not (host := known_as(host)):
                given = rest
            elif rest.startswith("/"):
                return host, rest
        path = self.absolute(given).replace("/./", "/")
        if not self._submitter.sees_files:
            return "", path
        if os.path.isdir(path):
            return "", path.removesuffix("/.").rstrip("/") + "/"
        folder = os.path.dirname(path)
        if "$" not in folder and "^" not in folder and not os.path.isdir(folder):
            self._warnings.append(
                f"-{letter}: there is no directory {folder}; unless it is made by the time"
                " the job ends, qstat -f will say where the output is"
            )
        return "", path

    def warn_of_unknown_variables(self, letter: str, path: str, *, exported: bool) -> None:
        for part in path.removeprefix(self.work_dir).split("$")[1:]:
            part = part.removeprefix("{")
            ends = (at for at, each in enumerate(part) if not (each.isalnum() or each == "_"))
            name = part[: next(ends, None)]
            known = name in _GIVEN_TO_JOBS or name.startswith("PBS_O_") or name in self._variables
            if not known and not (exported and self._submitter.variable(name) is not None):
                what = f"${name} is not passed to the job" if name else "commands are not run"
                self._warnings.append(f"-{letter}: {what}, so that stays in the file's name")

    def absolute(self, path: str) -> str:
        """A leading variable decides whether the path is absolute, so the node is too late."""
        submitter, (first, slash, rest) = self._submitter, path.partition("/")
        if first.startswith("$"):
            known = {"PBS_O_WORKDIR": self.work_dir, "PBS_O_HOME": submitter.expand_home("~")}
            name = first[1:].removeprefix("{").removesuffix("}")
            value = known.get(name) or self._variables.get(name) or submitter.variable(name)
            if value and value.startswith("/"):
                path = value + slash + rest
        return os.path.join(self.folder, submitter.expand_home(path))

    def shell(self, text: str) -> str:
        """From `path[@host],...`, the one for this host."""
        pairs = (choice.partition("@") for choice in text.split(","))
        choices = {host.partition(".")[0]: path for path, _, host in pairs}
        shell = choices.get(host_name().partition(".")[0]) or choices.get("")
        if not shell:
            raise errors.illegal("S", f"{text!r} names no shell for this host")
        if "/" in shell:
            return os.path.normpath(os.path.join(self.folder, shell))
        for folder in (self._submitter.variable("PATH") or os.defpath).split(":"):
            if os.access(
                path := os.path.normpath(os.path.join(self.folder, folder, shell)), os.X_OK
            ):
                return path
        raise errors.illegal("S", f"{shell} is not on PATH")
