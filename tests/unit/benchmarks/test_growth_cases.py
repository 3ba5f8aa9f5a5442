"""The benchmark `growth` has a case for every command and REST route, or says why not."""

import re
import shlex

from benchmarks.growth.cases import CASES, EXCUSED
from torsion.commands.common import command_index
from torsion.commands.torsion import subcommands
from torsion.state_directory import StateDirectory
from torsion.web import app


def all_commands():
    parser = subcommands.build_parser()
    entries = (
        entry for name in command_index.NAMES for entry in command_index.entries(name, parser)
    )
    return {" ".join(entry.words) for entry in entries}


def all_routes():
    """Returns the REST routes, without those that Litestar adds by itself."""
    application = app._application(StateDirectory("/nowhere"), None, open_metrics=True)
    return {
        f"{method} {without_parameter_names(route.path)}"
        for route in application.routes
        for method in route.methods - {"OPTIONS", "HEAD"}
        if not route.path.startswith("/schema")
    }


def without_parameter_names(path):
    return re.sub(r"\{.*?\}", "{}", path)


def subject_of(case, commands):
    """Returns the route or command that a case measures, or None if it measures neither."""
    if case.is_request:
        return without_parameter_names(case.line.partition("?")[0])
    words = [word for word in shlex.split(case.line) if not re.match("[A-Z_]+=", word)]
    prefixes = (" ".join(words[:length]) for length in (3, 2, 1))
    return next((prefix for prefix in prefixes if prefix in commands), None)


def test_every_command_and_route_is_either_measured_or_excused():
    commands = all_commands()
    measured = {subject_of(case, commands) for case in CASES} - {None}
    assert measured | EXCUSED.keys() == commands | all_routes()
    assert measured.isdisjoint(EXCUSED)
