"""The entry point of `torsion`, which parses the command line and runs one subcommand."""

import sys

from torsion.commands.common.command import run_guarded
from torsion.commands.common.hide_secrets import read_secret
from torsion.commands.torsion import subcommands


def run() -> None:
    run_guarded("torsion", lambda: main(sys.argv[1:]))


def main(words: list[str]) -> int:
    arguments = subcommands.build_parser().parse_args(words)
    for name, description in subcommands.SECRET_ARGUMENTS.items():
        if word := getattr(arguments, name, None):
            setattr(arguments, name, read_secret(word, description))
    return subcommands.load_main(arguments.command)(arguments)
