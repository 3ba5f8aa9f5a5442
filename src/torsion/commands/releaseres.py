"""releaseres: end reservations."""

from torsion.client.option_values import as_typed
from torsion.client.thin import Session, Unreachable
from torsion.commands import maui
from torsion.commands.command import Command
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "releaseres",
    "RESERVATION...",
    "Ends reservations that setres made. A name without its number is all of that name.",
    {},
)


def run() -> None:
    maui.run(COMMAND, main)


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
            code = maui.fail(COMMAND, error)
    return code
