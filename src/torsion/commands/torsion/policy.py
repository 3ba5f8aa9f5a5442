"""`torsion policy`: change and show the scheduler's settings."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from torsion.client.session import Session
from torsion.client.submit.option_values import as_typed
from torsion.commands.common import policy_files
from torsion.commands.common.command import say

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import DoneDict
    from torsion.protocol.request_dicts import ConfigureDict


def main(arguments: Namespace) -> int:
    session = Session()
    if arguments.verb == "show":
        # This import is late because the other verbs have no need of msgspec, which is slow.
        from torsion.commands.maui import showconfig

        showconfig.print_settings(session)
    else:
        configure(session, "torsion", _request(arguments))
    return 0


def configure(session: Session, command_name: str, request: ConfigureDict) -> None:
    """Sends a change of the policy, and prints the server's warnings and results."""
    reply: DoneDict = session.ask(request)
    for warning in reply["warnings"]:
        say(command_name, f"warning: {warning}")
    print("\n".join(reply["results"]))


def as_config_line(words: list[str]) -> str:
    """Joins a command's words into a line of a maui.cfg.

    It puts back the quotes that the shell removed from a word such as `PRIORITYF='APROCS - LOAD'`.
    """
    line_words = []
    for position, word in enumerate(map(as_typed, words)):
        attribute, _, value = word.partition("=")
        lost_its_quotes = position > 0 and " " in value and set(value).isdisjoint("=\"'")
        line_words.append(f'{attribute}="{value}"' if lost_its_quotes else word)
    return " ".join(line_words)


def _request(arguments: Namespace) -> ConfigureDict:
    if arguments.verb == "load":
        text, source = policy_files.read_file(arguments.file)
        return {
            "type": "configure",
            "verb": "load",
            "text": text,
            "source": source,
            "trial": arguments.dry_run,
        }
    text = arguments.preset if arguments.verb == "reset" else as_config_line(arguments.line)
    return {"type": "configure", "verb": arguments.verb, "text": text}
