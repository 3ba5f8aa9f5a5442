"""The entry point of `torsion`, which parses the command line and runs one subcommand."""

import sys
from argparse import Namespace

from torsion.commands.common.command import run_guarded
from torsion.commands.common.hide_secrets import read_secret
from torsion.commands.torsion import subcommands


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
        return parser.parse_args(words)
    # argparse would refuse `JOB --node NODE -- COMMAND`, and drop a `--` of the command's own.
    position = words.index("--")
    arguments = parser.parse_args(words[:position])
    command_has_begun = bool(arguments.program)
    arguments.program += words[position:] if command_has_begun else words[position + 1 :]
    return arguments
