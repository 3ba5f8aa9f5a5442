"""What qstart, qstop, qenable and qdisable share."""

from torsion.client.thin import Session, Unreachable
from torsion.commands.command import Command
from torsion.pbs.errors import PbsError
from torsion.pbs.ids import parse_destination


def switch_command(name: str, summary: str) -> Command:
    return Command(name, "QUEUE... | @SERVER", f"{summary} It is for operators.", {})


def run_switch(command: Command, setting: str, value: bool) -> None:
    command.run(lambda words: _switch(command, words, (setting, "=", str(value))))


def _switch(command: Command, words: list[str], assignment: tuple[str, str, str]) -> int:
    _, destinations = command.parse(words)
    if not destinations:
        raise command.usage_error("name a queue")
    session, code = Session(), 0
    (server,) = _names(session, "server")
    for destination in destinations:
        try:
            names = [parse_destination(destination, server)]
            if names == [""]:
                names = _names(session, "queue")
            request = {"type": "manage", "verb": "set", "kind": "queue", "names": names}
            session.ask({**request, "assignments": [assignment]})
        except Unreachable:
            raise
        except PbsError as error:
            command.say(PbsError(error.code, f"{error.text} {destination}", error.cause))
            code = error.code
    return code


def _names(session: Session, kind: str) -> list[str]:
    """Asking for one setting spares the server from counting the jobs."""
    reply = session.ask({"type": "describe", "kind": kind, "attributes": ["max_running"]})
    return [each["name"] for each in reply["objects"]]
