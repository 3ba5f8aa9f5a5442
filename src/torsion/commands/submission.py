"""qsub's options, gathered into a request. The server checks the values that it has rules for."""

from __future__ import annotations

import os

from torsion.home import host_name
from torsion.pbs import errors
from torsion.pbs.directives import split_words
from torsion.pbs.options import split_list

_PASSED_ON = ("HOME", "LOGNAME", "PATH", "MAIL", "SHELL", "TZ", "LANG")
_PLAIN_FIELDS = {"A": "account", "N": "name", "q": "destination", "t": "array"}
_SIZING = ("nodes", "ncpus", "procs", "select")
_JOINS = ("oe", "eo", "n")
_ANSWERS = {"true": True, "t": True, "yes": True, "y": True, "1": True}
_ANSWERS |= {"false": False, "f": False, "no": False, "n": False, "0": False}


class Submission:
    """A later option replaces an earlier one. Resources, variables and dependencies add up."""

    def __init__(self, name: str, warnings: list[str]) -> None:
        self.blocks = False
        self.quiet = False
        self.interactive = False
        self._runs_script = False
        self._size_from_script = False
        self._staged: dict[str, list[str]] = {"stagein": [], "stageout": []}
        self._warnings = warnings
        self._folder = _current_folder()
        self._fields: dict[str, object] = {"name": name}
        self._paths: dict[str, str] = {}
        self._resources: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._dependencies: list[str] = []

    def end_directives(self) -> None:
        self._size_from_script = True

    def take(self, letter: str, value: str) -> None:
        if letter in _PLAIN_FIELDS:
            self._fields[_PLAIN_FIELDS[letter]] = value
        elif letter in "oedw":
            if not value:
                raise _illegal(letter, "the path is empty")
            self._paths[letter] = value
        elif letter == "l":
            self._take_resources(value)
        elif letter == "v":
            self._take_variables(value)
        elif letter == "W":
            self._take_attributes(value)
        elif letter == "V":
            self._fields["exported"] = _environment()
        elif letter == "h":
            self._fields["held"] = True
        elif letter == "n":
            self._fields["exclusive"] = True
        elif letter == "I":
            self.interactive = self._fields["interactive"] = True
        elif letter == "x":
            self._runs_script = True
        elif letter == "z":
            self.quiet = True
        elif letter == "r":
            self._fields["rerunnable"] = _yes_or_no("r", value)
        elif letter == "S":
            self._fields["shell"] = os.fsencode(_shell(value))
        elif letter == "F":
            self._fields["arguments"] = _arguments(value)
        elif letter == "j":
            if value not in _JOINS:
                raise _illegal("j", f"{value!r} is not oe, eo or n")
            self._fields["join"] = value

    def request(self, script: bytes, words: list[str]) -> dict[str, object]:
        request: dict[str, object] = {"type": "submit", "script": script, **self._fields}
        if self._runs_script and not (self.interactive and script):
            raise errors.UsageError("-x goes with -I and a script")
        if self.interactive and not self._runs_script:
            request["script"] = b""
        work_dir = self._folder
        if "d" in self._paths:
            work_dir = self._existing_folder("d")
            request["start_dir"] = os.fsencode(work_dir)
        if "w" in self._paths:
            work_dir = self._existing_folder("w")
        for letter, stream in (("o", "output"), ("e", "error")):
            if letter in self._paths:
                request[f"{stream}_host"], path = self._stream_path(letter, work_dir)
                request[f"{stream}_path"] = os.fsencode(path)
        for field, items in zip(("stage_in", "stage_out"), self._staged.values(), strict=True):
            request[field] = [self._staging(item, work_dir) for item in items]
        origin = {f"PBS_O_{name}": os.environ[name] for name in _PASSED_ON if name in os.environ}
        if self.interactive and "TERM" in os.environ:
            origin["TERM"] = os.environ["TERM"]
        variables = (origin | self._variables).items()
        request["variables"] = {os.fsencode(name): os.fsencode(value) for name, value in variables}
        request["work_dir"] = os.fsencode(work_dir)
        request["resources"] = self._resources
        request["submit_args"] = " ".join(words)
        request["depend"] = ",".join(self._dependencies) if self._dependencies else None
        request["umask_given"] = "umask" in request
        request.setdefault("umask", os.umask(0o077))
        return request

    def _take_resources(self, text: str) -> None:
        if not text.strip(", "):
            raise _illegal("l", "it is empty")
        for item in filter(str.strip, split_list(text)):
            name, equals, value = item.partition("=")
            if not equals:
                complaint = f"Cannot find an attr=value pair in comma separated value '{item}'"
                raise errors.PbsError(1, complaint)
            if name.strip() in _SIZING and self._size_from_script:
                # The ways of giving a size exclude each other, so the command line's replaces all.
                self._size_from_script = False
                self._resources = {
                    it: old for it, old in self._resources.items() if it not in _SIZING
                }
            self._resources[name.strip()] = value.strip()

    def _take_variables(self, text: str) -> None:
        last = None
        for item, raw in zip(split_list(text), split_list(text, keep_quotes=True), strict=False):
            if not item:
                continue
            name, equals, value = item.partition("=")
            name = name.strip()
            if equals and name:
                self._variables[last := name] = value
            elif name in os.environ:
                self._variables[name], last = os.environ[name], None
            elif name.isidentifier():
                self._warnings.append(f"-v {name}: it is not set here, so the job will not have it")
            elif last:
                self._variables[last] += f",{raw}"
            else:
                raise _illegal("v", f"{item!r} is not NAME or NAME=VALUE")

    def _take_attributes(self, text: str) -> None:
        name = ""
        for item in split_list(text):
            if "=" in item:
                name, value = (part.strip() for part in item.split("=", 1))
            elif name in ("depend", *self._staged):
                value = item
            else:
                raise _illegal("W", f"{item!r} is not NAME=VALUE")
            if name == "depend":
                self._dependencies.append(value)
            elif name in self._staged:
                self._staged[name].append(value)
            elif name == "block":
                self.blocks = _yes_or_no("W block", value)
            elif name == "umask":
                self._fields["umask"] = _umask(value)
            else:
                cause = f"-W {name} is not one of depend, block, umask, stagein and stageout"
                raise submit_error(errors.refusal(errors.UNKNOWN_ATTRIBUTE, cause))

    def _existing_folder(self, letter: str) -> str:
        path = self._absolute(self._paths[letter], self._folder)
        if os.path.isdir(path):
            return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)
        if letter == "w":
            raise errors.PbsError(
                3, f"Requested working directory '{path}' is not a valid directory"
            )
        raise _illegal(letter, f"{path} is not a directory")

    def _staging(self, text: str, work_dir: str) -> tuple[bytes, str, bytes]:
        local, _, rest = text.partition("@")
        host, _, remote = rest.partition(":")
        if not (local and host and remote):
            raise _illegal("W", f"{text!r} is not PATH_ON_NODE@HOST:PATH")
        remote = self._absolute(remote, work_dir)
        return os.fsencode(local), "" if _is_this_host(host) else host, os.fsencode(remote)

    def _stream_path(self, letter: str, work_dir: str) -> tuple[str, str]:
        """The host, which is empty for this one, and the path."""
        given = self._paths[letter]
        host, colon, rest = given.partition(":")
        if colon and "/" not in host:
            if _is_this_host(host):
                given = rest
            elif rest.startswith("/"):
                return host, rest
        path = self._absolute(given, work_dir).replace("/./", "/")
        if os.path.isdir(path):
            return "", path.removesuffix("/.").rstrip("/") + "/"
        folder = os.path.dirname(path)
        if "$" not in folder and not os.path.isdir(folder):
            self._warnings.append(
                f"-{letter}: there is no directory {folder}; unless it is made by the time"
                " the job ends, qstat -f will say where the output is"
            )
        return "", path

    def _absolute(self, path: str, work_dir: str) -> str:
        """A leading variable decides whether the path is absolute, so the node is too late."""
        first, slash, rest = path.partition("/")
        if first.startswith("$"):
            known = {"PBS_O_WORKDIR": work_dir, "PBS_O_HOME": os.path.expanduser("~")}
            name = first[1:].removeprefix("{").removesuffix("}")
            value = known.get(name) or self._variables.get(name) or os.environ.get(name, "")
            if value.startswith("/"):
                path = value + slash + rest
        return os.path.join(self._folder, os.path.expanduser(path))


def submit_error(error: errors.PbsError) -> errors.PbsError:
    return errors.PbsError(error.code, f"submit error ({error.text})", error.cause)


def _is_this_host(name: str) -> bool:
    return name.partition(".")[0] in ("localhost", host_name().partition(".")[0])


def _illegal(flag: str, cause: str) -> errors.UsageError:
    return errors.UsageError(f"illegal -{flag} value", cause)


def _yes_or_no(flag: str, text: str) -> bool:
    if text.lower() not in _ANSWERS:
        raise _illegal(flag, f"{text!r} is not y, n, true or false")
    return _ANSWERS[text.lower()]


def _umask(text: str) -> int:
    try:
        umask = int(text, 8 if text.startswith("0") else 10)
    except ValueError:
        umask = -1
    if not 0 <= umask <= 0o777:
        raise _illegal("W umask", f"{text!r} is not a mask such as 022")
    return umask


def _arguments(text: str) -> list[bytes]:
    try:
        return [os.fsencode(word) for word in split_words(text, comments=False)]
    except ValueError as error:
        raise _illegal("F", str(error)) from None


def _shell(text: str) -> str:
    """From `path[@host],...`, the one for this host."""
    pairs = (choice.partition("@") for choice in text.split(","))
    choices = {host.partition(".")[0]: path for path, _, host in pairs}
    shell = choices.get(host_name().partition(".")[0]) or choices.get("")
    if not shell:
        raise _illegal("S", f"{text!r} names no shell for this host")
    if "/" in shell:
        return os.path.abspath(shell)
    for folder in os.get_exec_path():
        if os.access(path := os.path.abspath(os.path.join(folder, shell)), os.X_OK):
            return path
    raise _illegal("S", f"{shell} is not on PATH")


def _current_folder() -> str:
    """As the user's shell spells it, through symbolic links."""
    spelled = os.environ.get("PWD", "")
    if spelled.startswith("/") and os.path.isdir(spelled) and os.path.samefile(spelled, "."):
        return spelled
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise errors.PbsError(1, "the current directory has been deleted") from None


def _environment() -> dict[bytes, bytes]:
    """As this process was given it: Python adds LC_CTYPE to its own copy in the C locale."""
    from torsion.pbs.variables import split_variables

    with open("/proc/self/environ", "rb") as file:
        return split_variables(file.read())
