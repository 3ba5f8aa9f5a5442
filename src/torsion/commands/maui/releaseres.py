"""releaseres: end reservations."""

from torsion.client.session import Session, Unreachable
from torsion.client.submit.option_values import as_typed
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "releaseres",
    "RESERVATION...",
    "Ends reservations that setres made. A name without its number is all of that name.",
    {},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    if not (names := COMMAND.parse(words)[1]):
        raise COMMAND.usage_error("name a reservation")
    session, code = Session(), 0
    for name in names:
        try:
            for released in session.ask({"type": "unreserve", "name": as_typed(name)})["results"]:
                print(f"\n\nreleased User reservation '{released}'\n\n")
        except Unreachable:
            raise
        except PbsError as error:
            code = common.fail(COMMAND, error)
    return code
