"""What qstart, qstop, qenable and qdisable share."""

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.pbs import errors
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
    session = Session()
    (server,), queues = _names(session, "server"), dict.fromkeys(_names(session, "queue"))
    # One request for all, because the scheduler looks at the waiting jobs again after each.
    names: list[str] = []
    accepted, refused = [], []
    for destination in destinations:
        try:
            name = parse_destination(destination, server)
            if name and name not in queues:
                raise errors.refusal(errors.UNKNOWN_QUEUE)
        except PbsError as error:
            refused.append((destination, error))
        else:
            names += [name] if name else queues
            accepted.append(destination)
    try:
        if accepted:
            request = {"type": "manage", "verb": "set", "kind": "queue", "names": names}
            session.ask({**request, "assignments": [assignment]})
    except Unreachable:
        raise
    except PbsError as error:
        refused += [(destination, error) for destination in accepted]
    for destination, problem in refused:
        command.say(PbsError(problem.code, f"{problem.text} {destination}", problem.cause))
    return refused[-1][1].code if refused else 0


def _names(session: Session, kind: str) -> list[str]:
    """Asking for one setting spares the server from counting the jobs."""
    reply = session.ask({"type": "describe", "kind": kind, "attributes": ["max_running"]})
    return [each["name"] for each in reply["objects"]]
