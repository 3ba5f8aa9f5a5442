"""releaseres: end reservations."""

from torsion.client.session import Session, Unreachable
from torsion.client.submit.option_values import as_typed
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "releaseres",
    "RESERVATION...",
    "Ends reservations that setres made. A name without its number ends all that have that name.",
    {},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    _, names = COMMAND.parse(words)
    if not names:
        raise COMMAND.usage_error("name a reservation")
    session = Session()
    code = 0
    for name in names:
        try:
            reply = session.ask({"type": "unreserve", "name": as_typed(name)})
        except Unreachable:
            raise
        except PbsError as error:
            code = common.report_failure(COMMAND, error)
        else:
            for released in reply["results"]:
                print(f"\n\nreleased User reservation '{released}'\n\n")
    return code
