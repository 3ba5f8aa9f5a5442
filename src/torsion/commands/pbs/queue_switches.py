"""What qstart, qstop, qenable and qdisable share: each turns one setting of queues on or off."""

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.ids import parse_destination


def switch_command(name: str, summary: str) -> Command:
    return Command(name, "QUEUE... | @SERVER", f"{summary} It is for operators.", {})


def run_switch(command: Command, setting: str, value: bool) -> None:
    """Runs a command that gives the setting this value in each queue that the user names."""
    command.run(lambda words: _set_in_queues(command, words, (setting, "=", str(value))))


def _set_in_queues(command: Command, words: list[str], assignment: tuple[str, str, str]) -> int:
    _, destinations = command.parse(words)
    if not destinations:
        raise command.usage_error("name a queue")
    session = Session()
    (server,) = _object_names(session, "server")
    all_queues = dict.fromkeys(_object_names(session, "queue"))
    chosen_queues: list[str] = []
    accepted = []
    refused = []
    for destination in destinations:
        try:
            queue = parse_destination(destination, server)
            if queue and queue not in all_queues:
                raise errors.refusal(errors.UNKNOWN_QUEUE)
        except PbsError as error:
            refused.append((destination, error))
        else:
            chosen_queues += [queue] if queue else all_queues  # @SERVER means all its queues.
            accepted.append(destination)
    # One request changes all the queues, because the scheduler looks at the waiting jobs again
    # after each request.
    try:
        if accepted:
            session.ask(
                {
                    "type": "manage",
                    "verb": "set",
                    "kind": "queue",
                    "names": chosen_queues,
                    "assignments": [assignment],
                }
            )
    except Unreachable:
        raise
    except PbsError as error:
        refused += [(destination, error) for destination in accepted]
    code = 0
    for destination, refusal in refused:
        code = refusal.code
        command.say(PbsError(code, f"{refusal.text} {destination}", refusal.cause))
    return code


def _object_names(session: Session, kind: str) -> list[str]:
    # Asking for one attribute spares the server from counting the jobs.
    reply = session.ask({"type": "describe", "kind": kind, "attributes": ["max_running"]})
    return [described["name"] for described in reply["objects"]]
