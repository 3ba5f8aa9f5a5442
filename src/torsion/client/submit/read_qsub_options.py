"""Reading qsub's options, and gathering them into a `submit` message.

The options themselves are defined in `torsion.pbs.qsub_option_table`, so a new flag goes there.
"""

from __future__ import annotations

import os

from torsion.client.submit import option_values as values
from torsion.client.submit.option_reader import OptionReader, encode_variables
from torsion.client.submit.user_context import UserContext
from torsion.pbs import errors, qsub_option_table
from torsion.pbs.directives import DASHES, split_words
from torsion.pbs.qsub_option_table import Option

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNSUPPORTED = qsub_option_table.UNSUPPORTED[qsub_option_table.QSUB]
_W_NAMES = qsub_option_table.w_names_of(qsub_option_table.QSUB)
# A job gets each of these as PBS_O_NAME.
_ORIGIN_VARIABLES = ("HOME", "LOGNAME", "PATH", "MAIL", "SHELL", "TZ", "LANG")
_DASHES_TO_HYPHENS = dict.fromkeys(map(ord, DASHES), "-")
# TORQUE's qsub finds the faults that have smaller exit codes itself, without asking the server.
_MIN_SERVER_CODE = 10


class QsubVariant:
    """What sets a command that submits jobs, such as msub, apart from qsub."""

    def __init__(
        self,
        flags: dict[str, Option],
        prefixes: tuple[str, ...],
        implied: tuple[tuple[str, str], ...] = (),
    ) -> None:
        """`prefixes` mark directives. The `implied` flags and values come before all others."""
        self.flags = flags
        self.prefixes = prefixes
        self.implied = implied
        self.getopt = qsub_option_table.for_getopt(flags)


QSUB = QsubVariant(qsub_option_table.flags_of(qsub_option_table.QSUB), ("#PBS",))


class QsubOptions(OptionReader):
    """One job's options, and the line of its script that each came from."""

    def __init__(
        self,
        name: str,
        warnings: list[str],
        variant: QsubVariant = QSUB,
        user: UserContext | None = None,
    ) -> None:
        super().__init__(variant.flags, _W_NAMES, warnings, user)
        self.sent["name"] = name
        self.line: int | None = None  # Of the directive that is being read.
        self.lines: dict[str, int | None] = {}  # By the field that a refusal would name.
        self._tasks: list[str] = []
        for letter, text in variant.implied:
            self.take(letter, text)

    @property
    def interactive(self) -> bool:
        return bool(self.sent.get("interactive"))

    @property
    def forwards_x11(self) -> bool:
        return "forwards_x11" in self.sent

    @property
    def blocks(self) -> bool:
        return bool(self.local.get("blocks"))

    def take_option(self, option: Option, text: str) -> None:
        # Each resource has its own line, and the list as a whole has none.
        if option.field != "resources":
            self.lines[option.field] = self.line
        super().take_option(option, text)

    def take_resource(self, name: str, text: str | None) -> None:
        self.lines[f"resources.{name}"] = self.line
        if name != "wd":
            super().take_resource(name, text)
        elif text is None or values.yes_or_no("l wd", text):
            self.sent.setdefault("start_dir", ".")

    def message(self, script: bytes, words: list[str]) -> dict[str, Any]:
        """Returns the `submit` message. `words` are the command's arguments, for listings."""
        runs_script = self.local.get("runs_script")
        if runs_script and not (self.interactive and script):
            raise errors.UsageError("-x goes with -I and a script")
        if self.forwards_x11 and not self.interactive:
            del self.sent["forwards_x11"]
            self.warnings.append("-X has no effect without -I")
        directories = {
            field: self.paths.existing_directory(field, given)
            for field, given in self.sent.items()
            if field in ("start_dir", "work_dir")
        }
        start_dir = directories.get("start_dir", "")
        self.paths.work_dir = directories.get("work_dir") or start_dir or self.user.directory
        if self._tasks:
            self._take_tasks()
        return self.shared_fields() | {
            "type": "submit",
            "script": b"" if self.interactive and not runs_script else script,
            "variables": encode_variables(self._origin_variables() | self.variables),
            "work_dir": os.fsencode(self.paths.work_dir),
            "start_dir": os.fsencode(start_dir),
            "submit_args": values.as_typed(" ".join(words)),
            "inherited_umask": self.user.umask(),
        }

    def unknown_attribute(self, name: str) -> errors.PbsError:
        return as_submit_error(super().unknown_attribute(name))

    def read_priority(self, option: Option, text: str) -> int:
        return super().read_priority(option, _with_hyphens(text))

    def read_array(self, option: Option, text: str) -> str:
        """Also takes the job's name from Moab's form, `NAME[1-10]`."""
        text = _with_hyphens(text)
        name, bracket, rest = text.partition("[")
        if not bracket:
            return text
        if name:
            self.sent["name"] = values.plain_text("t", name)
        return bracket + rest

    def read_environment(self, option: Option, text: str) -> dict[bytes, bytes]:
        return self.user.environment()

    def read_arguments(self, option: Option, text: str) -> list[bytes]:
        try:
            return [os.fsencode(word) for word in split_words(text, directive=False)]
        except ValueError as error:
            raise errors.illegal(option.flag, str(error)) from None

    def read_tasks(self, option: Option, text: str) -> None:
        self._tasks.append(text)

    def read_idle_limit(self, option: Option, text: str) -> None:
        self.warnings.append("-i has no effect: an array's waiting elements cost nothing")

    def _take_tasks(self) -> None:
        from torsion.pbs.moab_extensions import task_resources

        for name, text in task_resources(self._tasks, self.warnings).items():
            self.take_resource(name, text)

    def _origin_variables(self) -> dict[str, str]:
        sources = {f"PBS_O_{name}": name for name in _ORIGIN_VARIABLES}
        if self.interactive:
            sources["TERM"] = "TERM"
        variables = {name: self.user.variable(source) for name, source in sources.items()}
        return {name: value for name, value in variables.items() if value is not None}


def as_submit_error(error: errors.PbsError) -> errors.PbsError:
    """Returns the error as TORQUE's qsub words a refusal from the server."""
    if error.code < _MIN_SERVER_CODE:
        return error
    return errors.PbsError(error.code, f"submit error ({error.text})", error.cause, error.field)


def _with_hyphens(text: str) -> str:
    """Replaces the dashes that word processors put into numbers and ranges."""
    return values.as_typed(text).translate(_DASHES_TO_HYPHENS)
