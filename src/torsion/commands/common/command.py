"""What every command shares: option parsing, `--help`, and turning errors into exit codes."""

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
# A shell reports these exit codes for SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_PIPE_CLOSED = 141


class Command:
    """The definition of a command with one-letter options, such as qstat or showq.

    The parser, `--help`, the man page and shell completion are all made from this definition.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        summary: str,
        options: Options,
        unsupported: dict[str, str] | str = "",
        *,
        options_first: bool = False,
        message_prefix: str = "",
    ) -> None:
        """`unsupported` holds the option letters that are refused, perhaps each with its reason.

        With `options_first`, the words after the first operand belong to another program.
        Messages start with `message_prefix`, which is the command's name by default.
        """
        self.name = name
        self.operands = operands
        self.summary = summary
        self.options = options
        self.unsupported = unsupported
        self.message_prefix = message_prefix or name
        self._options_first = options_first

    def parse(self, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
        """Returns the options, each as its letter and value, and the operands."""
        return parse_options(words, self.options, self.unsupported, self._options_first)

    def parse_flags(self, words: list[str]) -> tuple[dict[str, str], list[str]]:
        """Like `parse`, but returns the last value of each option, by its letter."""
        options, operands = self.parse(words)
        return dict(options), operands

    def help_rows(self) -> list[tuple[str, str, str]]:
        """Each flag, the placeholder of its value, and what the flag does."""
        rows = [(f"-{letter}", value, text) for letter, (value, text) in self.options.items()]
        return [*rows, ("--help", "", "show this help"), ("--version", "", "show the version")]

    def help(self) -> str:
        rows = [(f"{flag} {value}".rstrip(), text) for flag, value, text in self.help_rows()]
        width = max(len(flag) for flag, _ in rows)
        lines = [f"  {flag:{width}}  {text}" for flag, text in rows]
        usage = f"usage: {self.name} [OPTION...] {self.operands}".rstrip()
        return "\n".join([usage, "", self.summary, "", *lines])

    def usage_error(self, text: str) -> UsageError:
        return UsageError(text, f"see {self.name} --help")

    def say(self, text: object) -> None:
        """Prints one line on standard error, after the command's name."""
        say(self.message_prefix, text)

    def warn(self, text: object) -> None:
        self.say(f"warning: {text}")

    def run(self, main: Callable[[list[str]], int]) -> NoReturn:
        """Calls `main` with the command line, unless that asks for help, and exits."""
        run_guarded(self.message_prefix, lambda: self._help_or_main(main, sys.argv[1:]))

    def _help_or_main(self, main: Callable[[list[str]], int], words: list[str]) -> int:
        own_words = words[:1] if self._options_first else self._without_option_values(words)
        if "--help" in own_words:
            print(self.help())
        elif "--version" in own_words:
            print(VERSION_TEXT)
        elif "--about" in own_words:
            print(f"HomeDir:   {StateDirectory.find().path}\n{VERSION_TEXT}", file=sys.stderr)
        else:
            return main(words)
        return 0

    def _without_option_values(self, words: list[str]) -> list[str]:
        """Drops the options' values, so that `qsub -F --help` passes `--help` to the script."""
        take_a_value = {letter for letter, (value, _) in self.options.items() if value}
        kept = []
        remaining = iter(words)
        for word in remaining:
            if word == "--":
                break
            kept.append(word)
            is_short_option = word.startswith("-") and not word.startswith("--")
            if is_short_option and word[-1] in take_a_value and take_a_value.isdisjoint(word[1:-1]):
                next(remaining, None)
        return kept


def say(prefix: str, text: object) -> None:
    """Prints one line on standard error, after all the output that was printed before it."""
    sys.stdout.flush()
    print(f"{prefix}: {one_line(str(text))}", file=sys.stderr)


def run_guarded(prefix: str, main: Callable[[], int]) -> NoReturn:
    """Calls `main` and exits with its result.

    An error becomes one line and an exit code. There is no traceback unless TORSION_DEBUG is set.
    """
    _repair_standard_streams()
    message: object = None
    try:
        code = main()
        sys.stdout.flush()
    except PbsError as error:
        code, message = error.code, error
    except BrokenPipeError:
        code = _EXIT_PIPE_CLOSED
    except KeyboardInterrupt:
        code = _EXIT_INTERRUPTED
    except MemoryError:
        code, message = 1, "out of memory; see `ulimit -v`, or give the command less input"
    except OSError as error:
        code, message = 1, _describe_os_error(error)
    except Exception as error:
        if os.environ.get("TORSION_DEBUG"):
            raise
        code, message = 1, f"internal error: {error!r}; set TORSION_DEBUG=1 for details"
    # Either stream may be closed or full, and the exit code must survive that.
    try:
        try:
            sys.stdout.flush()
        finally:
            if message:
                print(f"{prefix}: {one_line(str(message))}", file=sys.stderr, flush=True)
    finally:
        # Tearing down the interpreter would add a tenth to qsub's time.
        os._exit(code)


def _describe_os_error(error: OSError) -> str:
    reason = str(error.strerror or error)
    if isinstance(error.filename, (str, bytes)):
        return f"{os.fsdecode(error.filename)}: {reason}"
    return reason


def _repair_standard_streams() -> None:
    """Lets a command work with a closed stream, or in a locale that cannot spell a job's name."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif name == "stdout":
            stream.reconfigure(errors="backslashreplace")
