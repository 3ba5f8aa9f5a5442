"""qsub's options, gathered into a request."""

from __future__ import annotations

import os

from torsion.client.submit import option_reader
from torsion.client.submit import option_values as values
from torsion.client.submit.option_reader import JobOptions
from torsion.client.submit.user_context import Submitter
from torsion.pbs import errors
from torsion.pbs.directives import DASHES, split_words
from torsion.pbs.getopt import Options

_OWN_OPTIONS: Options = {
    "b": ("SECONDS", "how long to go on trying to reach the server"),
    "C": ("PREFIX", "what marks a directive, instead of #PBS"),
    "d": ("DIR", "start the job in DIR, not in your home"),
    "E": ("", "the same as -n"),
    "f": ("", "go on if a node other than the first is lost"),
    "F": ("ARGUMENTS", "arguments for the script"),
    "h": ("", "hold the job until qrls"),
    "i": ("COUNT", "draws a warning: an array's waiting elements need no limit"),
    "I": ("", "run interactively: a shell on the node, joined to this terminal"),
    "J": ("INDICES", "the same as -t"),
    "L": ("TASKS", "such as tasks=2:lprocs=4:memory=1gb"),
    "q": ("QUEUE", "the queue"),
    "t": ("INDICES", "an array, such as 1-100, 1,3,5-9 or 1-100%10 (ten at a time)"),
    "T": ("TYPE", "use the site's prologue.TYPE and epilogue.TYPE"),
    "V": ("", "pass your whole environment"),
    "w": ("DIR", "set PBS_O_WORKDIR, where output goes by default"),
    "x": ("", "with -I, run the script on the terminal, and not a shell"),
    "X": ("", "with -I, forward X11 to your display"),
    "z": ("", "do not print the id"),
}
OPTIONS = option_reader.OPTIONS | _OWN_OPTIONS
OPTIONS = {it: OPTIONS[it] for it in sorted(OPTIONS, key=lambda it: (it.lower(), it.isupper()))}
UNSUPPORTED = {"D": "a root directory of a user's choosing is unsafe; use a container in the job"}

_PASSED_ON = ("HOME", "LOGNAME", "PATH", "MAIL", "SHELL", "TZ", "LANG")
_SWITCHES = {"h": "held", "I": "interactive", "X": "forwards_x11", "f": "fault_tolerant"}
_OWN_FLAGS_BY_ATTRIBUTE = {"job_array_request": "t", "init_work_dir": "w", "job_arguments": "F"}
_HYPHENS = dict.fromkeys(map(ord, DASHES), "-")
# The option that each of the server's refusals is about, by its code.
_BLAMED = {
    **dict.fromkeys((errors.UNKNOWN_QUEUE[0], errors.QUEUE_DISABLED[0]), "q"),
    errors.BAD_ARRAY[0]: "t",
    errors.BAD_DEPENDENCY[0]: "depend",
    errors.BAD_GROUP[0]: "group_list",
    errors.UNKNOWN_ATTRIBUTE[0]: "x",
}


class QsubOptions(JobOptions):
    def __init__(
        self, name: str, warnings: list[str], *, from_msub: bool, submitter: Submitter | None = None
    ) -> None:
        super().__init__(warnings, submitter)
        self.fields |= {"name": name, "from_msub": from_msub}
        self.blocks = False
        self.quiet = False
        self.patience_s: int | None = None
        self.line: int | None = None  # Of the directive that is being taken.
        self._lines: dict[str, int | None] = {}  # By option, attribute and resource.
        self._runs_script = False
        self._folders: dict[str, str] = {"d": "."} if from_msub else {}
        self._tasks: list[str] = []

    def take(self, letter: str, value: str) -> None:
        letter = {"J": "t", "E": "" if self.fields["from_msub"] else "n"}.get(letter, letter)
        self._lines[letter] = self.line
        if letter in ("p", "t"):
            value = values.as_typed(value).translate(_HYPHENS)
        if letter in option_reader.OPTIONS:
            super().take(letter, value)
        elif letter in _SWITCHES:
            self.fields[_SWITCHES[letter]] = True
        elif letter in ("d", "w"):
            if not value:
                raise errors.illegal(letter, "the path is empty")
            self._folders[letter] = value
        elif letter in ("q", "T"):
            self.fields["job_type" if letter == "T" else "destination"] = value
        elif letter == "t":
            self._take_array(value)
        elif letter == "V":
            self.fields["exported"] = self.submitter.environment()
        elif letter == "F":
            self.fields["arguments"] = _arguments(value)
        elif letter == "L":
            self._tasks.append(value)
        elif letter == "b":
            self.patience_s = values.whole_number("b", value)
        elif letter == "i":
            self.warnings.append("-i has no effect: an array's waiting elements cost nothing")
        self._runs_script |= letter == "x"
        self.quiet |= letter == "z"

    def take_resource(self, name: str, value: str | None) -> None:
        self._lines[f"-l {name}"] = self.line
        if name == "wd" and (value is None or values.yes_or_no("l wd", value)):
            self._folders.setdefault("d", ".")
        elif name != "wd":
            super().take_resource(name, value)

    def take_attribute(self, name: str, value: str) -> None:
        self._lines[name] = self.line
        if name == "block":
            self.blocks = values.yes_or_no("W block", value)
        elif name in _OWN_FLAGS_BY_ATTRIBUTE:
            self.take(_OWN_FLAGS_BY_ATTRIBUTE[name], value)
        elif name == "interactive":
            self.fields[name] = values.yes_or_no("W interactive", value)
        else:
            try:
                super().take_attribute(name, value)
            except errors.PbsError as error:
                raise submit_error(error) from None

    def whole_request(self, script: bytes, words: list[str]) -> dict[str, object]:
        interactive, paths = self.fields.get("interactive"), self.paths
        if self._runs_script and not (interactive and script):
            raise errors.UsageError("-x goes with -I and a script")
        if "forwards_x11" in self.fields and not interactive:
            del self.fields["forwards_x11"]
            self.warnings.append("-X has no effect without -I")
        folders = {it: paths.existing_folder(it, given) for it, given in self._folders.items()}
        paths.work_dir = folders.get("w") or folders.get("d") or paths.folder
        if self._tasks:
            self._take_tasks()
        request = self.request()
        names = {f"PBS_O_{name}": name for name in _PASSED_ON} | (
            {"TERM": "TERM"} if interactive else {}
        )
        own = ((name, self.submitter.variable(source)) for name, source in names.items())
        origin = {name: value for name, value in own if value is not None}
        pairs = (origin | self.variables).items()
        return request | {
            "type": "submit",
            "script": b"" if interactive and not self._runs_script else script,
            "variables": {os.fsencode(name): os.fsencode(value) for name, value in pairs},
            "work_dir": os.fsencode(paths.work_dir),
            "start_dir": os.fsencode(folders.get("d", "")),
            "submit_args": values.as_typed(" ".join(words)),
            "inherited_umask": self.submitter.umask(),
        }

    def line_of(self, error: errors.PbsError) -> int | None:
        """Of the directive that a refusal is about, if that can be told."""
        text = f"{error.text} {error.cause}"
        for name, line in self._lines.items():
            resource = name.removeprefix("-l ")
            signs = (f"Resource_List.{resource} ", f" in {resource}=", f" {resource} requirement")
            if name.startswith("-l ") and any(sign in text for sign in signs):
                return line
        if text.startswith("illegal -"):
            return self._lines.get("depend" if "dependency" in error.text else text[9])
        return self._lines.get(_BLAMED.get(error.code, "none"))

    def _take_array(self, text: str) -> None:
        name, bracket, rest = text.partition("[")
        if name and bracket:  # Moab's form.
            self.fields["name"] = values.plain_text("t", name)
        self.fields["array"] = bracket + rest if bracket else text

    def _take_tasks(self) -> None:
        from torsion.pbs.moab_extensions import task_resources

        for name, value in task_resources(self._tasks, self.warnings).items():
            self.take_resource(name, value)


def submit_error(error: errors.PbsError) -> errors.PbsError:
    """TORQUE's qsub finds the faults that have small codes by itself, and words them so."""
    if error.code < 10:
        return error
    return errors.PbsError(error.code, f"submit error ({error.text})", error.cause)


def _arguments(text: str) -> list[bytes]:
    try:
        return [os.fsencode(word) for word in split_words(text, directive=False)]
    except ValueError as error:
        raise errors.illegal("F", str(error)) from None
