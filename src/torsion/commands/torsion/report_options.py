"""The words of the `torsion` commands that show what is going on. Each is imported when used."""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from importlib import import_module

from torsion.commands.torsion.argument_types import duration_s
from torsion.pbs.escaping import is_number

AddParser = Callable[..., argparse.ArgumentParser]


def add(add_parser: AddParser) -> None:
    def command(name: str, module: str, text: str) -> argparse.ArgumentParser:
        parser = add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        parser.set_defaults(
            run=lambda it: getattr(
                import_module(f"torsion.commands.torsion.{module}"), name.replace("-", "_")
            )(it)
        )
        return parser

    why = command("why", "why", "say why a job waits or has failed, and what to do")
    why.add_argument("jobs", nargs="+", metavar="JOB")
    doctor = command("doctor", "doctor", "check the whole cluster; exit 1 if there is trouble")
    for parser in (why, doctor):
        parser.add_argument("--json", action="store_true", help="print JSON")
    wait = command("wait", "wait_logs", "wait for jobs, and exit as the first that failed")
    wait.add_argument("jobs", nargs="+", metavar="JOB")
    wait.add_argument("--timeout", type=duration_s, metavar="TIME", help="then exit with 124")
    logs = command("logs", "wait_logs", "print a job's output, from whichever host has it")
    logs.add_argument("job", metavar="JOB")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    logs.add_argument("-e", "--error", action="store_true", help="its standard error instead")
    history = command("history", "history_usage", "list finished jobs, with their efficiency")
    history.add_argument(
        "--failed", action="store_true", help="only those that did not exit with 0"
    )
    history.add_argument(
        "--elements", action="store_true", help="list each deleted element of a huge array"
    )
    usage = command("usage", "history_usage", "add up core-hours and efficiency of finished jobs")
    usage.add_argument(
        "--by",
        choices=("user", "group", "account", "queue"),
        default="user",
        help="what to add up by (user)",
    )
    _add_filters(history, "7d")
    _add_filters(usage, "30d")
    top = command("top", "top", "watch nodes, jobs and problems; q quits")
    top.add_argument(
        "--interval", type=duration_s, default=2, metavar="TIME", help="between looks (2)"
    )
    top.add_argument("--once", action="store_true", help="print it once, as into a pipe")
    top.add_argument("-u", "--user", default="", help="only this user's jobs")
    _add_web(command("web", "web", "serve the dashboard, the REST API and metrics"))
    _add_api_token(command("api-token", "web", "print a token with your rights, for `torsion web`"))


def _add_filters(parser: argparse.ArgumentParser, since: str) -> None:
    for flags in (("-u", "--user"), ("-g", "--group"), ("-A", "--account")):
        parser.add_argument(
            *flags,
            type=_names,
            action="extend",
            default=[],
            metavar="NAME,...",
            help=f"only of such a {flags[1][2:]}".replace("a account", "an account"),
        )
    parser.add_argument("-q", "--queue", default="", help="only of this queue")
    parser.add_argument(
        "-N", "--name", default="", metavar="PATTERN", help="such as 'run-*', or an array's name"
    )
    parser.add_argument(
        "--node",
        type=_names,
        action="extend",
        default=[],
        metavar="NAME,...",
        help="only those that ran on such a node",
    )
    parser.add_argument(
        "--since",
        type=_moment,
        default=since,
        metavar="WHEN",
        help=f"that ended after a date such as 2027-01-31, a time ago, or all ({since})",
    )
    parser.add_argument("--until", type=_moment, default=0, metavar="WHEN", help="and before this")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument(
        "--format", choices=("table", "json", "csv"), default="table", help="(table)"
    )
    for form in ("json", "csv"):
        forms.add_argument(
            f"--{form}",
            dest="format",
            action="store_const",
            const=form,
            help=f"the same as --format {form}",
        )


def _add_web(web: argparse.ArgumentParser) -> None:
    web.add_argument("--port", type=_port, default=8015, metavar="N", help="0 takes any (8015)")
    web.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    web.add_argument("--cert", metavar="FILE", help="serve TLS, with this certificate chain")
    web.add_argument("--key", metavar="FILE", help="its key, unless that is in the same file")
    web.add_argument(
        "--plain-http", action="store_true", help="allow no TLS beyond loopback, as behind a proxy"
    )
    web.add_argument(
        "--metrics",
        choices=("open", "token"),
        help="whether /metrics needs a token (open on loopback alone)",
    )
    web.add_argument("--no-link", action="store_true", help="make no token, as for a service")


def _add_api_token(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--expires", type=duration_s, metavar="TIME", help="how soon (30d)")
    parser.add_argument("--label", help="what it is for")
    managing = parser.add_mutually_exclusive_group()
    managing.add_argument("--list", action="store_true", help="show yours, or all to a manager")
    managing.add_argument("--revoke", metavar="ID", help="withdraw one, at once")


def _names(text: str) -> list[str]:
    return text.split(",")


def _port(text: str) -> int:
    if not is_number(text) or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _moment(text: str) -> float:
    if text == "all":
        return 0
    with suppress(ValueError, OverflowError):
        return max(1.0, datetime.fromisoformat(text).timestamp())
    with suppress(argparse.ArgumentTypeError):
        return time.time() - duration_s(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not such as 2027-01-31, '2027-01-31 14:00' or 7d"
    )
