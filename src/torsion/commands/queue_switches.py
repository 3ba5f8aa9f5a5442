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
    server = session.ask({"type": "describe", "kind": "server"})["objects"][0]["name"]
    for destination in destinations:
        try:
            names = [parse_destination(destination, server)]
            if names == [""]:
                queues = session.ask({"type": "describe", "kind": "queue"})["objects"]
                names = [queue["name"] for queue in queues]
            request = {"type": "manage", "verb": "set", "kind": "queue", "names": names}
            session.ask({**request, "assignments": [assignment]})
        except Unreachable:
            raise
        except PbsError as error:
            command.say(PbsError(error.code, f"{error.text} {destination}", error.cause))
            code = error.code
    return code
