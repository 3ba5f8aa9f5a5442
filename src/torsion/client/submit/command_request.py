"""A command or a sweep as `torsion run` and the APIs take it, and its way to the server."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from torsion.client.api_session import Ask
from torsion.client.submit import command_template, resume, sweep_table
from torsion.client.submit.api_batches import BatchSubmission
from torsion.client.submit.api_request import CommandPart, JobRequest, as_word
from torsion.client.submit.run_options import RunFields, RunOptions, Value
from torsion.client.submit.submit_message import default_name
from torsion.client.submit.sweep_table import LINE_COLUMN, Table
from torsion.client.submit.user_context import UserContext
from torsion.model.sweep import Argument
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import one_line
from torsion.protocol.api_types import Accepted

# The server reads a whole block to get one row, and holds a whole message until it is committed.
_BLOCK_BYTES = 16 * 1024
_BLOCKS_PER_MESSAGE = 32


class CommandRequest(RunOptions):
    """A command. With `each`, `rows`, `csv` or `params`, it is a sweep of their combinations."""

    command: list[str]  # A program and its arguments.
    each: list[Value] | None = None  # Values for `{}`.
    rows: list[dict[str, Value]] | None = None  # Values for `{KEY}`.
    csv: str | None = None  # The text of a file whose first row names the columns, not its path.
    params: dict[str, list[Value]] = {}
    # These three are as in `JobRequest`.
    work_dir: str | None = None
    output: str | None = None
    error: str | None = None


class CommandFields(RunFields, total=False):
    """The fields of `CommandRequest`, as keyword arguments."""

    each: Iterable[object]
    rows: Iterable[Mapping[str, object]]
    csv: str
    params: Mapping[str, Iterable[object]]
    work_dir: str
    output: str
    error: str


class PreparedCommand:
    """A command whose table and placeholders have been read. Both raise UsageError if faulty."""

    def __init__(self, request: CommandRequest, tables: Sequence[Table] = ()) -> None:
        """`tables` come before those of the request itself."""
        if isinstance(request.command, str | bytes) or not request.command:
            raise UsageError("the command must be a list of words, such as ['ls', '-l']")
        self._request = request
        self.words = [as_word(word) for word in request.command]
        if not self.words[0] or any("\0" in word for word in self.words):
            raise UsageError("the program's name is empty, or the command holds a NUL")
        self.warnings: list[str] = []
        all_tables = [*tables, *self._tables_of_request()]
        self.table = sweep_table.combine(all_tables) if all_tables else None
        self.template: tuple[Argument, ...] = ()
        if self.table:
            self.template = command_template.parse_command(self.words, self.table.columns)
            if not command_template.uses_values(self.template):
                example = f"{{{self.table.columns[0]}}}"
                text = f"the command has no placeholder such as {example}"
                self.warnings.append(f"{text}, so it gets the values only in variables")
            self._check_options(self.table)
        elif request.resume or request.limit is not None:
            raise UsageError("only a sweep can be resumed, or have a limit on running elements")

    def skipped_rows(self, ask: Ask, user: UserContext) -> list[tuple[int, int]]:
        """Returns the spans of the indices that `resume` leaves out."""
        if not (self.table and self._request.resume):
            return []
        arguments = list(map(os.fsencode, self.words))
        earlier = resume.find_sweeps(ask, arguments, os.fsencode(self._directory(user)))
        columns, rows = self.table.columns, self.table.rows()
        return resume.rows_to_skip(ask, earlier, self.words, columns, rows, self.warnings)

    def submit(
        self, ask: Ask, user: UserContext, submit_filter: str | None, key: str | None
    ) -> Accepted:
        """Uploads the table, if there is one, and submits the job. Raises PbsError."""
        job = self._as_job(user)
        fields: dict[str, Any] = {
            "is_command": True,
            "arguments": list(map(os.fsencode, self.words)),
            "submit_args": one_line(shlex.join(self.words)),
        }
        digest = sha256(msgpack.encode(fields["arguments"]))
        skipped = self.skipped_rows(ask, user)
        if table := self.table:
            self._compare_with_followed(ask, table)
            name = os.urandom(16)
            for blocks in _messages(table):
                ask({"type": "uploadrows", "table": name, "blocks": blocks})
                digest.update(msgpack.encode(blocks))
            fields["skipped"] = skipped
            fields["sweep"] = {
                "table": name,
                "columns": table.columns,
                "row_count": table.row_count,
                "command": self.template,
            }
        batch = BatchSubmission(ask, user, submit_filter, key, CommandPart(fields, digest.digest()))
        batch.send([job])
        (submitted,) = batch.results
        if isinstance(submitted.result, PbsError):
            raise submitted.result
        warnings = [*self.warnings, *self._program_warnings(user), *submitted.warnings]
        return Accepted(submitted.result, warnings, resume.count_rows(skipped))

    def _check_options(self, table: Table) -> None:
        request = self._request
        options = [as_word(word) for word in request.options]
        if "-t" in options or "-J" in options:
            raise UsageError("a sweep's indices are the numbers of its rows, so it takes no -t")
        for word in map(as_word, (*options, request.output or "", request.error or "")):
            for name in (*table.columns, "#"):
                if f"{{{name}}}" in word.replace("${", ""):
                    text = f"{{{name}}} in {one_line(word)} would not be replaced"
                    raise UsageError(text, "placeholders work only in the command")

    def _compare_with_followed(self, ask: Ask, table: Table) -> None:
        """Warns if a sweep that this one follows with `aftercorr` has its rows in another order."""
        for number in re.findall(r"aftercorr:([0-9]+)", str(self._request.depend)):
            # The other array may be no sweep, or have other columns. Then there is no telling.
            with suppress(PbsError, ValueError):
                theirs = resume.stored_rows(ask, number, table.columns)
                pairs = enumerate(zip(table.rows(), theirs, strict=False), 1)
                index, row = next(((n, own) for n, (own, other) in pairs if own != other), (0, b""))
                if index and row in resume.stored_rows(ask, number, table.columns):
                    text = f"row {index} has another index in job {number}"
                    self.warnings.append(f"{text}, and aftercorr pairs elements by index")

    def _tables_of_request(self) -> Iterator[Table]:
        request = self._request
        if request.each is not None:
            yield sweep_table.from_values(LINE_COLUMN, request.each)
        if request.rows is not None:
            yield sweep_table.from_dicts(request.rows)
        if request.csv is not None:
            content = os.fsencode(as_word(request.csv))
            yield sweep_table.from_csv(content, "the text in `csv`", self.warnings)
        if not isinstance(request.params, Mapping):
            raise UsageError("params must be a dictionary of lists")
        for name, values in request.params.items():
            yield sweep_table.from_values(name, values)

    def _directory(self, user: UserContext) -> str:
        given = user.expand_home(as_word(self._request.work_dir or "."))
        return os.path.normpath(os.path.join(user.directory, given))

    def _as_job(self, user: UserContext) -> JobRequest:
        """Returns the job without its command. It gets the caller's environment, and no login."""
        request = self._request
        array = None
        if self.table:
            limit = "" if request.limit is None else f"%{request.limit}"
            array = f"1-{self.table.row_count}{limit}"
        has_fixed_program = not self.template or all(isinstance(p, bytes) for p in self.template[0])
        name = default_name(self.words[0].rstrip("/")) if has_fixed_program else "sweep"
        # A node would otherwise give the job the account's home directory.
        home = ["-v", "HOME"] if user.variable("HOME") else []
        return replace(
            request.as_job_request(),
            array=array,
            work_dir=self._directory(user),
            output=request.output,
            error=request.error,
            options=["-N", name, "-V", *home, "-l", "login_shell=never", *request.options],
        )

    def _program_warnings(self, user: UserContext) -> list[str]:
        """Warns of a program that this host lacks. It is no error, since a node may have it."""
        program = self.words[0]
        if not user.may_check_files or "{" in program or self._request.depend:
            return []
        path = os.path.join(self._directory(user), program)
        if shutil.which(path if "/" in program else program, path=user.variable("PATH")):
            return []
        if os.path.isfile(path):
            fix = (
                "chmod +x makes it so" if "/" in program else f"write ./{program} for the file here"
            )
            return [f"{one_line(program)} is not a command on this host; {fix}"]
        hint = "; for a shell's command line, write -- sh -c 'LINE'" if " " in program else ""
        return [f"there is no command {one_line(program)} on this host{hint}"]


def _messages(table: Table) -> Iterator[list[tuple[int, bytes]]]:
    """Yields the table's blocks, some at a time. Each block comes after its first row's number."""
    blocks: list[tuple[int, bytes]] = []
    block = bytearray()
    first_row = 1
    for number, row in enumerate(table.rows(), 1):
        block += row
        if len(block) >= _BLOCK_BYTES:
            blocks.append((first_row, bytes(block)))
            first_row = number + 1
            block.clear()
            if len(blocks) == _BLOCKS_PER_MESSAGE:
                yield blocks
                blocks = []
    if block:
        blocks.append((first_row, bytes(block)))
    if blocks:
        yield blocks
