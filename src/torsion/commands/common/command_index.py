"""Every command's words, in one form, from the definitions that its --help prints."""

import argparse
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

from torsion.commands.common.command import Command
from torsion.daemon.command_wrappers import FOR_JOBS

NAMES = tuple(sorted((*FOR_JOBS, "pbs_mom", "pbs_pam_check", "pbs_server")))


class OptionHelp(NamedTuple):
    flags: tuple[str, ...]  # Empty for an operand.
    value: str  # Its placeholder, if it takes one.
    text: str
    choices: tuple[str, ...] = ()


class CommandHelp(NamedTuple):
    words: tuple[str, ...]  # Such as ("torsion", "policy", "load").
    operands: str
    summary: str
    options: list[OptionHelp]


def entries(name: str, torsion: argparse.ArgumentParser) -> list[CommandHelp]:
    """The command's own first, and then those of its subcommands."""
    if name == "torsion":
        return list(_of_parser((name,), torsion, torsion.description or ""))
    command: Command = import_module(f"torsion.commands.{name}").COMMAND
    options = [OptionHelp((flag,), value, text) for flag, value, text in command.rows()]
    return [CommandHelp((name,), command.operands, command.summary, options)]


def _of_parser(
    words: tuple[str, ...], parser: argparse.ArgumentParser, summary: str
) -> Iterator[CommandHelp]:
    """argparse has no public way to read a parser back."""
    options, operands, below = [], [], list[CommandHelp]()
    for action in parser._actions:
        choices = tuple(map(str, action.choices or ()))
        value = str(action.metavar or "|".join(choices) or action.dest.upper())
        if isinstance(action, argparse._SubParsersAction):
            options.append(OptionHelp((), "COMMAND", "", choices))
            operands.append("COMMAND ...")
            for it in action._choices_actions:
                sentence = f"{it.help[0].upper()}{it.help[1:]}." if it.help else ""
                below += _of_parser((*words, it.dest), action.choices[it.dest], sentence)
            continue
        if not action.option_strings:
            many = action.nargs in ("+", argparse.REMAINDER)
            operands.append(f"[{value}]" if action.nargs == "?" else value + "..." * many)
        # Newer Pythons word these two differently.
        text = {"help": "show this help", "version": "show the version"}.get(
            action.dest, action.help
        )
        flags = tuple(action.option_strings)
        options.append(OptionHelp(flags, value * (action.nargs != 0), text or "", choices))
    yield CommandHelp(words, " ".join(operands), summary, options)
    yield from below
