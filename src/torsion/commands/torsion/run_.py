"""`torsion run`: submit a command, or a sweep of it over lines, rows or a grid."""

import os
import shlex
import sys
from argparse import Namespace
from itertools import chain, islice

from torsion.client.api import Client
from torsion.client.submit import sweep_table
from torsion.client.submit.command_request import CommandRequest, PreparedCommand
from torsion.client.submit.sweep_table import Table
from torsion.commands.torsion.support import job_request
from torsion.commands.torsion.support.messages import say, warn
from torsion.model.sweep import Sweep, split_rows, variable_names
from torsion.pbs import input_limits
from torsion.pbs.bounded_input import read_all
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import counted, one_line

_DRY_RUN_COMMANDS = 10


def main(arguments: Namespace) -> int:
    if not arguments.program:
        raise UsageError("name a command after --", "see torsion run --help")
    client = Client()
    warnings: list[str] = []
    tables = _read_tables(arguments, warnings)
    request = CommandRequest(arguments.program, **job_request.request_fields(client, arguments))
    command = PreparedCommand(request, tables)
    command.warnings += warnings
    if arguments.dry_run:
        _show_first_commands(client, command, says_skipped=arguments.resume)
        return 0
    return job_request.report(client, client.submit_command(command), arguments)


def _read_tables(arguments: Namespace, warnings: list[str]) -> list[Table]:
    tables = []
    if arguments.each is not None:
        tables.append(sweep_table.from_lines(*_read_file(arguments.each), warnings))
    if arguments.csv is not None:
        tables.append(sweep_table.from_csv(*_read_file(arguments.csv), warnings))
    return tables + [sweep_table.from_values(name, values) for name, values in arguments.param]


def _read_file(path: str) -> tuple[bytes, str]:
    """Returns the content of a file, or for `-` of standard input, and its name for messages."""
    source = "standard input" if path == "-" else one_line(path)
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            return read_all(file, input_limits.SWEEP_BYTES, source), source
    except OSError as error:
        raise PbsError(1, f"cannot read {source}", error.strerror or "") from None


def _show_first_commands(client: Client, command: PreparedCommand, *, says_skipped: bool) -> None:
    """Prints the commands as a shell would read them. Without --resume, it needs no server."""
    table = command.table
    skipped = client.skipped_rows(command)
    for warning in command.warnings:
        warn(warning)
    if table is None:
        print(_as_line(command.words))
        return
    skipped_indices = set(chain.from_iterable(skipped))
    count = table.row_count - len(skipped_indices)
    if says_skipped:
        job_request.say_skipped(len(skipped_indices), count)
    sweep = Sweep(b"", table.columns, table.row_count, command.template)
    rows = (each for each in enumerate(table.rows(), 1) if each[0] not in skipped_indices)
    for index, row in islice(rows, _DRY_RUN_COMMANDS):
        (values,) = split_rows(row, len(table.columns))
        arguments = sweep.command_for(index, values)
        print(
            _as_line(
                [*_used_variables(sweep, index, values, arguments), *map(os.fsdecode, arguments)]
            )
        )
    shown = f"the first {_DRY_RUN_COMMANDS} of " if count > _DRY_RUN_COMMANDS else ""
    say(f"{shown}{counted(count, 'command')}; nothing was submitted")


def _used_variables(
    sweep: Sweep, index: int, values: tuple[bytes, ...], arguments: list[bytes]
) -> list[str]:
    """Returns the words that set those of an element's variables that its command mentions."""
    variables = dict(zip(variable_names(sweep.columns), values, strict=True))
    variables[b"PBS_ARRAYID"] = b"%d" % index
    text = b" ".join(arguments)
    words = [os.fsdecode(b"%s=%s" % pair) for pair in variables.items() if pair[0] in text]
    return ["env", *words] if words else []


def _as_line(words: list[str]) -> str:
    return one_line(shlex.join(words))
