"""What every command shares: its options, its help, and how it fails."""

from __future__ import annotations

import os
import sys

from torsion import __version__
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import one_line
from torsion.pbs.getopt import Options, parse_options
from torsion.state_directory import StateDirectory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

VERSION_TEXT = f"Version: {__version__}\nCommit: "
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class Command:
    def __init__(
        self,
        name: str,
        operands: str,
        summary: str,
        options: Options,
        unsupported: dict[str, str] | str = "",
        *,
        options_first: bool = False,
        speaker: str = "",
    ) -> None:
        """`unsupported` holds the letters that are refused, perhaps each with its reason.

        With `options_first`, the words after the first operand are another program's.
        """
        self.name = name
        self.speaker = speaker or name
        self._options_first = options_first
        self.operands = operands
        self.summary = summary
        self.options = options
        self.unsupported = unsupported

    def parse(self, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
        return parse_options(words, self.options, self.unsupported, self._options_first)

    def rows(self) -> list[tuple[str, str, str]]:
        """Each flag, the placeholder of its value, and what it does."""
        rows = [(f"-{letter}", value, text) for letter, (value, text) in self.options.items()]
        return [*rows, ("--help", "", "show this help"), ("--version", "", "show the version")]

    def help(self) -> str:
        rows = [(f"{flag} {value}".rstrip(), text) for flag, value, text in self.rows()]
        width = max(len(flag) for flag, _ in rows)
        lines = [f"  {flag:{width}}  {text}" for flag, text in rows]
        usage = f"usage: {self.name} [OPTION...] {self.operands}".rstrip()
        return "\n".join([usage, "", self.summary, "", *lines])

    def usage_error(self, text: str) -> UsageError:
        return UsageError(text, f"see {self.name} --help")

    def say(self, text: object) -> None:
        say(self.speaker, text)

    def _without_values(self, words: list[str]) -> list[str]:
        """In `qsub -F --help`, the help that is wanted is the script's."""
        takers = {letter for letter, (value, _) in self.options.items() if value}
        own, remaining = [], iter(words)
        for word in remaining:
            if word == "--":
                break
            own.append(word)
            short = word.startswith("-") and not word.startswith("--")
            if short and word[-1] in takers and takers.isdisjoint(word[1:-1]):
                next(remaining, None)
        return own

    def run(self, main: Callable[[list[str]], int]) -> NoReturn:
        words = sys.argv[1:]

        def with_help() -> int:
            own = words[:1] if self._options_first else self._without_values(words)
            if "--help" in own or "--version" in own:
                print(self.help() if "--help" in own else VERSION_TEXT)
                return 0
            if "--about" in own:
                print(f"HomeDir:   {StateDirectory.find().path}\n{VERSION_TEXT}", file=sys.stderr)
                return 0
            return main(words)

        run_guarded(self.speaker, with_help)


def say(name: str, text: object) -> None:
    """One line on stderr, after all that was printed before it."""
    sys.stdout.flush()
    print(f"{name}: {one_line(str(text))}", file=sys.stderr)


def run_guarded(name: str, main: Callable[[], int]) -> NoReturn:
    """Exits with main's result. No error becomes a traceback, unless TORSION_DEBUG is set."""
    _mend_streams()
    complaint: object = None
    try:
        code = main()
        sys.stdout.flush()
    except PbsError as error:
        code, complaint = error.code, error
    except BrokenPipeError:
        code = _PIPE_CLOSED
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except MemoryError:
        code, complaint = 1, "out of memory; see `ulimit -v`, or give it less input"
    except OSError as error:
        subject = (
            f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, (str, bytes)) else ""
        )
        code, complaint = 1, f"{subject}{error.strerror or error}"
    except Exception as error:
        if os.environ.get("TORSION_DEBUG"):
            raise
        code, complaint = 1, f"internal error: {error!r}; set TORSION_DEBUG=1 for details"
    try:
        try:
            sys.stdout.flush()
        finally:
            if complaint:
                print(f"{name}: {one_line(str(complaint))}", file=sys.stderr, flush=True)
    finally:
        # Tearing down the interpreter would add a tenth to qsub's time.
        os._exit(code)


def _mend_streams() -> None:
    """Closed streams, and locales that cannot spell a job's name, must not stop a command."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif name == "stdout":
            stream.reconfigure(errors="backslashreplace")
