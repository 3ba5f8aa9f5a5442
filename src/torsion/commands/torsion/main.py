"""The entry point of `torsion`, which parses the command line and runs one subcommand."""

import sys
from argparse import ArgumentParser, Namespace

from torsion.commands.common.command import run_guarded
from torsion.commands.common.hide_secrets import read_secret
from torsion.commands.torsion import subcommands
from torsion.pbs.errors import UsageError

_RUN_OPTIONS = frozenset(("--wait", "--dry-run", "--each", "--csv", "--param", "--resume"))


def run() -> None:
    run_guarded("torsion", lambda: main(sys.argv[1:]))


def main(words: list[str]) -> int:
    arguments = _parse(words)
    for name, description in subcommands.SECRET_ARGUMENTS.items():
        if word := getattr(arguments, name, None):
            setattr(arguments, name, read_secret(word, description))
    return subcommands.load_main(arguments.command)(arguments)


def _parse(words: list[str]) -> Namespace:
    parser = subcommands.build_parser()
    if words[:1] not in (["attach"], ["run"]) or "--" not in words:
        arguments = _parse_all(parser, words)
        # Such an option would go to the command, and `--dry-run` would then submit it.
        if arguments.command == "run" and (late := _RUN_OPTIONS.intersection(arguments.program)):
            cause = "put options before the command, and -- between the two"
            raise UsageError(f"{min(late)} comes after the command", cause)
        return arguments
    # argparse would refuse `JOB --node NODE -- COMMAND`, and drop a `--` of the command's own.
    position = words.index("--")
    arguments = _parse_all(parser, words[:position])
    command_has_begun = bool(arguments.program)
    arguments.program += words[position:] if command_has_begun else words[position + 1 :]
    return arguments


def _parse_all(parser: ArgumentParser, words: list[str]) -> Namespace:
    """Like `parse_args`, but a stray word is answered with the subcommand's own help."""
    arguments, stray = parser.parse_known_args(words)
    if stray:
        text = f"unrecognized arguments: {' '.join(stray)}"
        raise UsageError(text, f"see torsion {arguments.command} --help")
    return arguments
