"""The help of every command in one form, for the man pages and for shell completion."""

import argparse
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

from torsion.commands.common.command import Command
from torsion.daemon.command_wrappers import FOR_JOBS

NAMES = tuple(sorted((*FOR_JOBS, "pbs_mom", "pbs_pam_check", "pbs_server")))
# argparse's own texts for these two options differ between versions of Python.
_FIXED_TEXTS = {"help": "show this help", "version": "show the version"}


class OptionHelp(NamedTuple):
    """The help for one option or operand."""

    flags: tuple[str, ...]  # Empty for an operand.
    value: str  # The placeholder of the value. Empty if the option takes none.
    text: str
    choices: tuple[str, ...] = ()


class CommandHelp(NamedTuple):
    """The help for one command or subcommand."""

    words: tuple[str, ...]  # Such as ("torsion", "policy", "load").
    operands: str
    summary: str
    options: list[OptionHelp]


def entries(name: str, torsion_parser: argparse.ArgumentParser) -> list[CommandHelp]:
    """Returns the help of the named command, followed by the help of its subcommands."""
    if name == "torsion":
        return list(_parser_entries((name,), torsion_parser, torsion_parser.description or ""))
    command: Command = import_module(f"torsion.commands.{name}").COMMAND
    options = [OptionHelp((flag,), value, text) for flag, value, text in command.help_rows()]
    return [CommandHelp((name,), command.operands, command.summary, options)]


def _parser_entries(
    words: tuple[str, ...], parser: argparse.ArgumentParser, summary: str
) -> Iterator[CommandHelp]:
    """Reads a parser's private attributes, because argparse has no public way to read one back."""
    options = []
    operands = []
    subcommands: list[CommandHelp] = []
    for action in parser._actions:
        choices = tuple(map(str, action.choices or ()))
        if isinstance(action, argparse._SubParsersAction):
            options.append(OptionHelp((), "COMMAND", "", choices))
            operands.append("COMMAND ...")
            for choice in action._choices_actions:
                subcommands += _parser_entries(
                    (*words, choice.dest), action.choices[choice.dest], _as_sentence(choice.help)
                )
            continue
        placeholder = str(action.metavar or "|".join(choices) or action.dest.upper())
        if not action.option_strings:
            operands.append(_operand_synopsis(action, placeholder))
        value = "" if action.nargs == 0 else placeholder
        text = _FIXED_TEXTS.get(action.dest, action.help or "")
        options.append(OptionHelp(tuple(action.option_strings), value, text, choices))
    yield CommandHelp(words, " ".join(operands), summary, options)
    yield from subcommands


def _operand_synopsis(action: argparse.Action, placeholder: str) -> str:
    if action.nargs == "?":
        return f"[{placeholder}]"
    if action.nargs in ("+", argparse.REMAINDER):
        return f"{placeholder}..."
    return placeholder


def _as_sentence(phrase: str | None) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}." if phrase else ""
