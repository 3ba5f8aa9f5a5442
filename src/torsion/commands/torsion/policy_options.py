"""The words of `torsion policy` and `torsion simulate`."""

import argparse
import os
import re
from collections.abc import Callable

from torsion.client.session import Session
from torsion.commands.torsion import policy
from torsion.model.node_maxima import MOST_SLOTS
from torsion.state_directory import StateDirectory

_PRESETS = ("default", "easy", "fcfs")
_MOST_NODES = 100_000


def add(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    verbs = add_parser(
        "policy", help="change the scheduler's settings, at once and for good"
    ).add_subparsers(dest="verb", required=True)
    load = verbs.add_parser("load", help="replace them all with a maui.cfg")
    load.add_argument("file", metavar="FILE", help="- reads standard input")
    load.add_argument("--dry-run", action="store_true", help="only say what it would do")
    setting = verbs.add_parser("set", help="set what one line of a maui.cfg would")
    setting.add_argument(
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
    reset = verbs.add_parser("reset", help="drop them all, and use a built-in policy")
    reset.add_argument("preset", nargs="?", choices=_PRESETS, default="default")
    verbs.add_parser("show", help="show every value and its origin, as showconfig does")

    simulate = add_parser(
        "simulate", help="try policies on a log of past jobs; it needs no cluster"
    )
    simulate.add_argument(
        "trace",
        metavar="TRACE",
        help="a Standard Workload Format file, plain or compressed, or a TORQUE accounting folder",
    )
    simulate.add_argument(
        "--policy",
        action="append",
        metavar="POLICY",
        help="default, easy, fcfs or a maui.cfg; repeat it to compare"
        " (easy and default; with --json, default alone)",
    )
    size = simulate.add_mutually_exclusive_group()
    size.add_argument("--procs", type=_pool, metavar="N", help="on one pool of so many processors")
    size.add_argument(
        "--nodes", type=_nodes, metavar="N:ppn=N", help="on so many nodes of so many slots"
    )
    simulate.add_argument(
        "--json",
        action="store_true",
        help="print the figures as JSON, by policy if there are several",
    )
    simulate.add_argument(
        "--plot", metavar="FILE", help="also draw them, into a .png, .svg or .pdf"
    )


def run_policy(home: StateDirectory, arguments: argparse.Namespace) -> int:
    session, verb = Session(home), arguments.verb
    if verb == "show":
        from torsion.commands.maui import showconfig

        return showconfig.show(session)
    if verb == "load":
        text, source = policy.read_file(arguments.file)
        return policy.change(session, "torsion", verb, text, source=source, trial=arguments.dry_run)
    text = arguments.preset if verb == "reset" else policy.as_line(arguments.line)
    return policy.change(session, "torsion", verb, text)


def run_simulate(arguments: argparse.Namespace) -> int:
    from torsion.commands.torsion.simulate import simulate

    policies = [
        name
        for text in arguments.policy or ["default" if arguments.json else "easy,default"]
        for name in ([text] if os.path.exists(text) else text.split(","))
    ]
    fields = (arguments.procs, arguments.nodes, arguments.plot)
    return simulate(arguments.trace, policies, *fields, as_json=arguments.json)


def _pool(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 9999999")
    return int(text)


def _nodes(text: str) -> tuple[int, int]:
    match = re.fullmatch("([1-9][0-9]{0,5})(?:(?::ppn=|x)([1-9][0-9]{0,5}))?", text)
    if not match or int(match[1]) > _MOST_NODES or int(match[2] or 1) > MOST_SLOTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not such as 100:ppn=32")
    return int(match[1]), int(match[2] or 1)
