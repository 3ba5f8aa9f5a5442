"""torsion: run the cluster."""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torsion.client.session import Session
from torsion.commands.common.command import VERSION_TEXT, run_guarded
from torsion.commands.common.hide_secrets import given
from torsion.commands.torsion import join_token, policy_options, report_options
from torsion.model.node_maxima import MOST_SLOTS
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import is_number
from torsion.pbs.units import parse_duration
from torsion.protocol.addresses import DEFAULT_PORT, format_address, parse_address
from torsion.state_directory import StateDirectory

_TOKEN_LIMITS = ("role", "names", "rejoin", "uses", "lifetime_s")
# The arguments for which `-` means a line of standard input, in the order of those lines.
_SECRETS = {
    "token": "the token",
    "revoke": "the token",
    "store": "the store's URL",
    "url": "the store's URL",
}
_URL_HELP = "postgresql://USER:PASSWORD@HOST/DATABASE; - reads it from stdin"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


def run() -> None:
    run_guarded("torsion", lambda: main(sys.argv[1:]))


def main(words: list[str]) -> int:
    arguments = parser().parse_args(words)
    for name, what in _SECRETS.items():
        if word := getattr(arguments, name, None):
            setattr(arguments, name, given(word, what))
    if "run" in arguments:
        return int(arguments.run(arguments))
    if arguments.command == "simulate":
        return policy_options.run_simulate(arguments)
    if arguments.command == "completion":
        from torsion.commands.torsion import completion

        print(completion.script(arguments.shell, parser()), end="")
        return 0
    home = StateDirectory.find()
    if arguments.command == "policy":
        return policy_options.run_policy(home, arguments)
    if arguments.command == "import":
        from torsion.commands.torsion import import_site

        return import_site.take_over(Session(home), arguments.files, trial=arguments.dry_run)
    if arguments.command == "up":
        from torsion.commands.torsion import up

        return up.up(home, arguments.slots, at_boot=arguments.at_boot)
    if arguments.command == "down":
        from torsion.commands.torsion import down

        return down.down(home, kill_jobs=arguments.kill_jobs)
    if arguments.command == "status":
        from torsion.commands.torsion import status

        return status.status(home)
    if arguments.command == "token":
        return _token(home, arguments)
    if arguments.command in ("retire-standby", "replace-authority"):
        return _withdraw_trust(home, arguments)
    if arguments.command in ("init", "join"):
        return _join(arguments)
    return _keep_store(home, arguments)


def _keep_store(home: StateDirectory, arguments: argparse.Namespace) -> int:
    # Only here, because the store and the server's rules are slow to import.
    from torsion.commands.torsion import backup_restore, repair

    if arguments.command == "backup":
        return backup_restore.backup(home, arguments.file)
    if arguments.command == "restore":
        if arguments.empty == bool(arguments.file):
            raise UsageError("give either a backup's FILE or --empty")
        if arguments.empty and arguments.revocations:
            raise UsageError("--revocations goes with a backup, and not with --empty")
        return backup_restore.restore(
            home, arguments.file, start=not arguments.no_start, records=arguments.revocations
        )
    if arguments.command == "repair":
        return repair.repair(home, start=not arguments.no_start)
    return backup_restore.migrate(home, arguments.url)


def _join(arguments: argparse.Namespace) -> int:
    # Only here, because cryptography is slow to import.
    from torsion.commands.torsion import init_join

    home, start = init_join.shared_home(), not arguments.no_start
    if arguments.command == "init":
        return init_join.init(home, arguments.listen, arguments.store, start=start)
    if arguments.listen or arguments.store:
        if arguments.slots or arguments.submit_only:
            raise UsageError("a standby takes neither --slots nor --submit-only")
        standby = (arguments.name, arguments.listen or f":{DEFAULT_PORT}", arguments.store)
        return init_join.join_as_standby(home, arguments.token, *standby, start=start)
    fields = (arguments.token, arguments.name, arguments.slots)
    return init_join.join(home, *fields, submit_only=arguments.submit_only, start=start)


def _token(home: StateDirectory, arguments: argparse.Namespace) -> int:
    limits = {it: value for it, value in vars(arguments).items() if it in _TOKEN_LIMITS}
    if limits and (arguments.list or arguments.revoke is not None):
        raise UsageError("--list and --revoke go with no other option")
    if arguments.list:
        return join_token.show(home)
    if arguments.revoke is not None:
        return join_token.revoke(home, arguments.revoke)
    if "rejoin" in limits:
        if "names" in limits:
            raise UsageError("--rejoin takes the names itself, so it does not go with --names")
        limits |= {"names": limits["rejoin"], "rejoin": True}
    return join_token.make(home, **limits)


def _withdraw_trust(home: StateDirectory, arguments: argparse.Namespace) -> int:
    from torsion.commands.torsion import trust

    if arguments.command == "retire-standby":
        return trust.retire_standby(home, arguments.name)
    return trust.replace_authority(home, start=not arguments.no_start)


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="torsion",
        description="Sets up, runs and inspects the cluster whose state is in TORSION_HOME.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=VERSION_TEXT)
    commands = top.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="start what is not running, and wait until it is ready")
    up.add_argument(
        "--slots",
        type=_slots,
        metavar="N",
        help="how many one-core jobs run at once (at first, one for each CPU); it is remembered",
    )
    up.add_argument(
        "--at-boot",
        action=argparse.BooleanOptionalAction,
        help="also start at every boot, and outlast your logout; or no longer",
    )
    down = commands.add_parser("down", help="stop the daemons; running jobs go on")
    down.add_argument(
        "--kill-jobs",
        action="store_true",
        help="first delete every job or, on a node, kill those that run here",
    )
    commands.add_parser("status", help="show the daemons; exit 0 if all is up, and 3 if not")
    _add_setting_up(commands.add_parser)
    _add_token(commands.add_parser("token", help="print a token with which a host can join"))
    report_options.add(commands.add_parser)
    policy_options.add(commands.add_parser)
    completion = commands.add_parser("completion", help="print a script for your shell to source")
    completion.add_argument("shell", choices=("bash", "zsh"))
    return top


def _add_setting_up(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    init = add_parser("init", help="make this home the server of a shared cluster, and start it")
    init.add_argument(
        "--listen",
        type=_address,
        default=f":{DEFAULT_PORT}",
        metavar="HOST:PORT",
        help=f"where hosts reach the server (every address, port {DEFAULT_PORT})",
    )
    join = add_parser("join", help="make this home a node, a login host or a standby server")
    join.add_argument("token", metavar="TOKEN", help="from `torsion token`; - reads it from stdin")
    join.add_argument("--name", help="its name in the cluster (its host name)")
    join.add_argument("--slots", type=_slots, metavar="N", help="its slots (one for each CPU)")
    join.add_argument("--submit-only", action="store_true", help="a login host, which runs no jobs")
    join.add_argument(
        "--listen",
        type=_address,
        metavar="HOST:PORT",
        help="a standby server, which listens there when it leads",
    )
    init.add_argument(
        "--store",
        metavar="URL",
        help=f"{_URL_HELP} (SQLite, in the home)",
    )
    join.add_argument(
        "--store", metavar="URL", help="for a standby, if the leader's URL will not do; or -"
    )
    backup = add_parser("backup", help="copy the store, while the cluster runs, and print where")
    backup.add_argument("file", nargs="?", metavar="FILE", help="(torsion-DATE-TIME.db)")
    restore = add_parser("restore", help="replace the store with a backup, and start the server")
    restore.add_argument(
        "file", nargs="?", metavar="FILE", help="from `torsion backup`, or in server_priv/backups"
    )
    restore.add_argument(
        "--empty",
        action="store_true",
        help="give up a lost or damaged store, and start a new cluster",
    )
    restore.add_argument(
        "--revocations",
        action="append",
        default=[],
        metavar="FILE",
        help="a copy of a server's server_priv/revocations, to apply as well; it can be repeated",
    )
    repair = add_parser("repair", help="keep all that can be read of a store with damaged pages")
    migrate = add_parser("migrate-store", help="move the store from SQLite to PostgreSQL")
    migrate.add_argument("url", metavar="URL", help=_URL_HELP)
    moving = add_parser("import", help="take over a TORQUE site's settings, numbers and usage")
    moving.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="the output of qmgr's print server, nodes, mom_priv/config, maui.cfg or accounting",
    )
    moving.add_argument("--dry-run", action="store_true", help="only say what would happen")
    retire = add_parser("retire-standby", help="stop trusting a standby server, for good")
    retire.add_argument("name", metavar="NAME", help="its host name, its address or its id")
    replace = add_parser(
        "replace-authority", help="make a new certificate authority; every host must join again"
    )
    for starter in (init, join, restore, repair, replace):
        starter.add_argument("--no-start", action="store_true", help="leave the daemon to systemd")


def _add_token(token: argparse.ArgumentParser) -> None:
    def limit(flag: str, text: str, **options: Any) -> None:
        token.add_argument(flag, help=text, default=argparse.SUPPRESS, **options)

    limit("--role", "what may join with it (any)", choices=("any", "node", "login"))
    limit(
        "--standby",
        "for a standby server, which gets the store's password",
        dest="role",
        action="store_const",
        const="standby",
    )
    limit("--names", "the names that may join, such as 'rack1-*,gpu?' (any)", metavar="PATTERN")
    limit("--rejoin", "for reinstalled hosts, to take these names back", metavar="PATTERN")
    limit("--uses", "how many hosts may join, or unlimited (1)", type=_uses, metavar="N")
    lifetime = {"type": _lifetime, "dest": "lifetime_s", "metavar": "TIME"}
    limit("--expires", "how soon, such as 30m or 7d, or never (1h)", **lifetime)
    managing = token.add_mutually_exclusive_group()
    managing.add_argument("--list", action="store_true", help="show the tokens that are still good")
    managing.add_argument("--revoke", metavar="ID", help="withdraw one; hosts that used it stay")


def _address(text: str) -> str:
    try:
        return format_address(*parse_address(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _uses(text: str) -> int | None:
    if text != "unlimited" and not (is_number(text) and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, or unlimited")
    return None if text == "unlimited" else int(text)


def _lifetime(text: str) -> int | None:
    if text == "never":
        return None
    with suppress(ValueError):
        if 0 < (seconds := parse_duration(text)) < 10**10:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 30m or 7d, or never")


def _slots(text: str) -> int:
    if not is_number(text) or not 1 <= int(text) <= MOST_SLOTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MOST_SLOTS}")
    return int(text)
