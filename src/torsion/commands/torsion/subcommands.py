"""Every subcommand of `torsion`, with its help and its options.

To add the subcommand `my-thing`:

1. Write a function here that adds its options. Decorate it with `@_subcommand("my-thing", ...)`.
2. Write `main(arguments)`, which returns the exit code, in the module `my_thing` of this package.
3. Run scripts/generate, to update the man page.

A subcommand's module is imported only when that subcommand runs, so it may import slow libraries.
This module must not, because every subcommand and the shell's completion load it.
"""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from torsion.commands.common.command import VERSION_TEXT
from torsion.commands.torsion import argument_types, job_options
from torsion.pbs.errors import UsageError
from torsion.protocol.addresses import DEFAULT_PORT

# For an argument with one of these names, `-` means a line of standard input, which keeps the
# secret off the command line. The lines are read in this order.
SECRET_ARGUMENTS = {
    "token": "the token",
    "revoke": "the token",
    "store": "the store's URL",
    "url": "the store's URL",
}
# The modules of these have a trailing underscore. `import` is a keyword, and a module `run` would
# replace the package's function of that name.
_RESERVED_NAMES = ("import", "run")
_STORE_URL_HELP = "postgresql://USER:PASSWORD@HOST/DATABASE, or - to read it from standard input"

_AddOptions = Callable[[ArgumentParser], None]


class Subcommand(NamedTuple):
    """The part of a subcommand that is needed to parse its command line."""

    summary: str
    add_options: _AddOptions


# By name, in the order in which `torsion --help` lists them.
SUBCOMMANDS: dict[str, Subcommand] = {}


class _Parser(ArgumentParser):
    """A parser that reports a mistake in one line, as the other commands do."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="torsion",
        description="Sets up, runs and inspects the cluster whose state is in TORSION_HOME.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION_TEXT)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (summary, add_options) in SUBCOMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        add_options(subparsers.add_parser(name, help=summary, description=sentence))
    return parser


def load_main(name: str) -> Callable[[Namespace], int]:
    """Imports a subcommand's module, and returns the module's `main`."""
    module_name = name.replace("-", "_")
    if module_name in _RESERVED_NAMES:
        module_name += "_"
    module = import_module(f"torsion.commands.torsion.{module_name}")
    main: Callable[[Namespace], int] = module.main
    return main


def _subcommand(name: str, summary: str) -> Callable[[_AddOptions], _AddOptions]:
    """Registers a subcommand. The decorated function adds the subcommand's options."""

    def register(add_options: _AddOptions) -> _AddOptions:
        SUBCOMMANDS[name] = Subcommand(summary, add_options)
        return add_options

    return register


# Running this host's daemons.


@_subcommand("up", "start the daemons that are not running, and wait until they are ready")
def _up(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--slots",
        type=argument_types.slot_count,
        metavar="N",
        help="how many one-core jobs run at once; it is remembered (at first: one for each CPU)",
    )
    parser.add_argument(
        "--at-boot",
        action=argparse.BooleanOptionalAction,
        help="also start at every boot, and keep running after you log out; or stop doing so",
    )


@_subcommand("down", "stop the daemons; running jobs continue")
def _down(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--kill-jobs",
        action="store_true",
        help="first delete every job or, on a node, kill the jobs that run there",
    )


@_subcommand("status", "show the daemons; exit with 0 if all are up, and with 3 if not")
def _status(parser: ArgumentParser) -> None:
    """It has no options."""


# Setting up a shared cluster, and looking after its store.


@_subcommand("init", "make this host the server of a shared cluster, and start the server")
def _init(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        type=argument_types.address,
        default=f":{DEFAULT_PORT}",
        metavar="HOST:PORT",
        help=f"where other hosts reach the server (default: every address, port {DEFAULT_PORT})",
    )
    parser.add_argument(
        "--store",
        metavar="URL",
        help=f"{_STORE_URL_HELP} (default: SQLite, in the state directory)",
    )
    _add_no_start(parser)


@_subcommand("join", "make this host a node, a login host or a standby server of a cluster")
def _join(parser: ArgumentParser) -> None:
    parser.add_argument(
        "token",
        metavar="TOKEN",
        help="a token from `torsion token`, or - to read it from standard input",
    )
    parser.add_argument("--name", help="this host's name in the cluster (default: its host name)")
    parser.add_argument(
        "--slots",
        type=argument_types.slot_count,
        metavar="N",
        help="how many slots the node has (default: one for each CPU)",
    )
    parser.add_argument(
        "--submit-only", action="store_true", help="join as a login host, which runs no jobs"
    )
    parser.add_argument(
        "--listen",
        type=argument_types.address,
        metavar="HOST:PORT",
        help="join as a standby server, which listens there when it leads",
    )
    parser.add_argument(
        "--store",
        metavar="URL",
        help="the store's URL for a standby, if the leader's URL does not work from this host;"
        " - reads it from standard input",
    )
    _add_no_start(parser)


@_subcommand("backup", "copy the store to a file while the cluster runs, and print the file's path")
def _backup(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="the file to write (default: torsion-DATE-TIME.db)"
    )


@_subcommand("restore", "replace the store with a backup, and start the server")
def _restore(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a backup from `torsion backup`, or one in server_priv/backups",
    )
    parser.add_argument(
        "--empty",
        action="store_true",
        help="give up a lost or damaged store, and start a new cluster",
    )
    parser.add_argument(
        "--revocations",
        action="append",
        default=[],
        metavar="FILE",
        help="also apply this copy of a server's server_priv/revocations; it can be repeated",
    )
    _add_no_start(parser)


@_subcommand("repair", "rebuild a store that has damaged pages from all that can still be read")
def _repair(parser: ArgumentParser) -> None:
    _add_no_start(parser)


@_subcommand("migrate-store", "move the store from SQLite to PostgreSQL")
def _migrate_store(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help=_STORE_URL_HELP)


@_subcommand("import", "take over a TORQUE site's settings, job numbers and past usage")
def _import(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="the output of qmgr's `print server`, a nodes file, mom_priv/config, maui.cfg or"
        " accounting records",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would happen")


# Deciding which hosts the cluster trusts.


@_subcommand("retire-standby", "stop trusting a standby server, permanently")
def _retire_standby(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the standby's host name, address or id")


@_subcommand("replace-authority", "make a new certificate authority; every host must join again")
def _replace_authority(parser: ArgumentParser) -> None:
    _add_no_start(parser)


@_subcommand("token", "print a token with which a host can join the cluster")
def _token(parser: ArgumentParser) -> None:
    def add_limit(flag: str, text: str, **options: Any) -> None:
        # A limit that is not given is left out of the arguments, and the server's default applies.
        parser.add_argument(flag, help=text, default=argparse.SUPPRESS, **options)

    add_limit(
        "--role", "which kind of host may join (default: any)", choices=("any", "node", "login")
    )
    add_limit(
        "--standby",
        "make the token for a standby server, which gets the store's password",
        dest="role",
        action="store_const",
        const="standby",
    )
    add_limit(
        "--names",
        "the names that may join, such as 'rack1-*,gpu?' (default: any)",
        metavar="PATTERN",
    )
    add_limit("--rejoin", "let reinstalled hosts take back these names", metavar="PATTERN")
    add_limit(
        "--uses",
        "how many hosts may join, or `unlimited` (default: 1)",
        type=argument_types.token_uses,
        metavar="N",
    )
    add_limit(
        "--expires",
        "how long the token is valid, such as 30m or 7d, or `never` (default: 1h)",
        type=argument_types.token_lifetime_s,
        dest="lifetime_s",
        metavar="TIME",
    )
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--list", action="store_true", help="show the tokens that are still valid")
    actions.add_argument(
        "--revoke", metavar="ID", help="withdraw a token; hosts that have joined with it stay"
    )


# Running jobs, and looking into them. These have so many options that `job_options` has them.

_subcommand("run", "submit a command, or a sweep of it over lines, rows or a grid")(
    job_options.add_run
)
_subcommand("rerun", "make a new job from an old one, or from only its failures")(
    job_options.add_rerun
)
_subcommand("wait", "wait for jobs to end, and exit with the status of the first that failed")(
    job_options.add_wait
)
_subcommand("why", "say why a job waits or has failed, and what to do")(job_options.add_why)
_subcommand("show", "show what a job asked for and used, and suggest a better request")(
    job_options.add_show
)
_subcommand("logs", "print the output of a job or a whole array, from whichever host has it")(
    job_options.add_logs
)
_subcommand("attach", "open a shell, or run a command, inside your own running job")(
    job_options.add_attach
)
_subcommand("history", "list finished jobs, with their efficiency")(job_options.add_history)
_subcommand("usage", "add up the core-hours and the efficiency of finished jobs")(
    job_options.add_usage
)


# Watching the cluster.


@_subcommand("doctor", "check the whole cluster; exit with 1 if there is a problem")
def _doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


@_subcommand("top", "watch nodes, jobs and problems; the key q quits")
def _top(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--interval",
        type=argument_types.duration_s,
        default=2,
        metavar="TIME",
        help="the time between updates (default: 2 seconds)",
    )
    parser.add_argument(
        "--once", action="store_true", help="print the view once, as it does into a pipe"
    )
    parser.add_argument("-u", "--user", default="", help="show only this user's jobs")


@_subcommand("web", "serve the dashboard, the REST API and metrics")
def _web(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=argument_types.port,
        default=8015,
        metavar="N",
        help="the port to listen on; 0 takes any free port (default: 8015)",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)"
    )
    parser.add_argument("--cert", metavar="FILE", help="serve TLS, with this certificate chain")
    parser.add_argument(
        "--key", metavar="FILE", help="the certificate's key, unless it is in the same file"
    )
    parser.add_argument(
        "--plain-http",
        action="store_true",
        help="allow plain HTTP on an address other than loopback, as behind a proxy",
    )
    parser.add_argument(
        "--metrics",
        choices=("open", "token"),
        help="whether /metrics needs a token (default: open on loopback, and otherwise token)",
    )
    parser.add_argument(
        "--no-link",
        action="store_true",
        help="make no sign-in link and no token for it, as when running as a service",
    )


@_subcommand("api-token", "print a token that has your rights, for `torsion web`")
def _api_token(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--expires",
        type=argument_types.duration_s,
        metavar="TIME",
        help="how long the token is valid (default: 30d)",
    )
    parser.add_argument("--label", help="a note of what the token is for")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument(
        "--list", action="store_true", help="show your tokens or, for a manager, everyone's"
    )
    actions.add_argument("--revoke", metavar="ID", help="withdraw a token, with immediate effect")


# The scheduler's policy.


@_subcommand("policy", "change the scheduler's settings; changes apply at once and are kept")
def _policy(parser: ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)

    load = verbs.add_parser("load", help="replace all the settings with those of a maui.cfg")
    load.add_argument("file", metavar="FILE", help="the maui.cfg, or - to read standard input")
    load.add_argument("--dry-run", action="store_true", help="only say what would happen")

    set_verb = verbs.add_parser("set", help="change a setting, written as one line of a maui.cfg")
    set_verb.add_argument(
        "line",
        nargs=argparse.REMAINDER,
        metavar="NAME VALUE",
        help="such as FSDEPTH 7, or 'USERCFG[ada]' MAXJOB=4",
    )

    unset = verbs.add_parser("unset", help="return a setting to its default")
    unset.add_argument(
        "line",
        nargs="+",
        metavar="NAME",
        help="such as FSDEPTH, 'USERCFG[ada]', or 'USERCFG[ada]' MAXJOB",
    )

    reset = verbs.add_parser("reset", help="drop all the settings, and use a built-in policy")
    reset.add_argument("preset", nargs="?", choices=("default", "easy", "fcfs"), default="default")

    verbs.add_parser("show", help="show every setting and its origin, as showconfig does")


@_subcommand("simulate", "try policies on a log of past jobs; this needs no cluster")
def _simulate(parser: ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        metavar="TRACE",
        help="a Standard Workload Format file, plain or compressed, or a directory of TORQUE's"
        " accounting files",
    )
    parser.add_argument(
        "--policy",
        action="append",
        metavar="POLICY",
        help="default, easy, fcfs or a maui.cfg; repeat the option to compare policies"
        " (default: easy and default, or with --json only default)",
    )
    machine = parser.add_mutually_exclusive_group()
    machine.add_argument(
        "--procs",
        type=argument_types.processor_count,
        metavar="N",
        help="simulate one pool of this many processors",
    )
    machine.add_argument(
        "--nodes",
        type=argument_types.nodes_and_slots,
        metavar="N:ppn=N",
        help="simulate this many nodes with this many slots each",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the figures as JSON, by policy if there are several",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="also plot the results, into a .png, .svg or .pdf file"
    )


# The shell.


@_subcommand("completion", "print a script that makes your shell complete Torsion's commands")
def _completion(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"))


# Options that several subcommands have.


def _add_no_start(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-start", action="store_true", help="do not start the daemon; leave that to systemd"
    )
