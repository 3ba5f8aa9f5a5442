"""torsion: run the cluster."""

import argparse
import sys
from typing import NoReturn

from torsion.commands import lifecycle
from torsion.commands.command import VERSION_TEXT, run_guarded
from torsion.home import Home
from torsion.pbs.errors import UsageError
from torsion.pbs.text import is_number

_MOST_SLOTS = 100_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


def run() -> None:
    run_guarded("torsion", lambda: main(sys.argv[1:]))


def main(words: list[str]) -> int:
    arguments = _parser().parse_args(words)
    home = Home.find()
    if arguments.command == "up":
        return lifecycle.up(home, arguments.slots)
    if arguments.command == "down":
        return lifecycle.down(home, kill_jobs=arguments.kill_jobs)
    return lifecycle.status(home)


def _parser() -> _Parser:
    parser = _Parser(
        prog="torsion",
        description="Runs the cluster whose state is in the folder TORSION_HOME.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION_TEXT)
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="start what is not running, and wait until it is ready")
    up.add_argument(
        "--slots",
        type=_slots,
        metavar="N",
        help="how many one-core jobs run at once (at first, one for each core); it is remembered",
    )
    down = commands.add_parser("down", help="stop the daemons; running jobs go on")
    down.add_argument("--kill-jobs", action="store_true", help="delete every job first")
    commands.add_parser("status", help="show the daemons; exit 0 if all is up, and 3 if not")
    return parser


def _slots(text: str) -> int:
    if not is_number(text) or not 1 <= int(text) <= _MOST_SLOTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_SLOTS}")
    return int(text)
