"""Taking in the table of a sweep, and checking the sweep that uses it.

A client uploads the rows first, in many small requests, and then submits the sweep. The server
writes each part to the store and forgets it, so a table never needs to fit into its memory.
"""

from hashlib import sha256

from msgspec import msgpack
from msgspec.structs import replace

from torsion.model.job import Job, JobSpec
from torsion.model.job_array import JobArray
from torsion.model.job_refusal import JobRefused, Reason, invalid_value
from torsion.model.job_request import SubmitRequest
from torsion.model.sweep import FOR_EVER, INDEX_PART, NO_JOB, RowBlock, Sweep, TableClaim
from torsion.pbs import input_limits
from torsion.pbs.array_spec import format_indices_and_limit
from torsion.rules.events import StoredRecords
from torsion.rules.state import Cluster

_MAX_RANGES_IN_SPEC = 1000


def table_key(user: str, name: bytes) -> bytes:
    """Returns the key of an uploaded table. No user can get at the key of another's table."""
    return sha256(msgpack.encode((user, name))).digest()[:16]


def fingerprint(user: str, arguments: tuple[bytes, ...], start_dir: bytes) -> bytes:
    """Returns what `--resume` finds a user's earlier sweeps by."""
    return sha256(msgpack.encode((user, arguments, start_dir))).digest()[:16]


def store_rows(cluster: Cluster, user: str, name: bytes, blocks: list[tuple[int, bytes]]) -> None:
    limit = cluster.server.max_job_array_size
    if any(first_row > limit for first_row, _ in blocks):
        cause = f"the server's max_job_array_size is {limit}"
        raise JobRefused(Reason.ARRAY_TOO_LARGE, "array", cause, limit=limit)
    table = table_key(user, name)
    for first_row, values in blocks:
        cluster.changes.row_blocks[table, first_row] = RowBlock(table, first_row, values)
    cluster.changes.claim(TableClaim(table, NO_JOB, needed_until=cluster.now.wall))


def with_sweep(
    spec: JobSpec, request: SubmitRequest, sweep: Sweep, stored: StoredRecords
) -> JobSpec:
    """Checks a new sweep, and returns its spec. Raises JobRefused."""
    one_for_each_row = (range(1, sweep.row_count + 1),)
    if not (request.is_command and request.array and request.array.indices == one_for_each_row):
        raise _invalid("a sweep is a command with an element for each row, from 1 on")
    if not 0 < len(sweep.columns) <= input_limits.SWEEP_COLUMNS:
        raise _invalid(f"a sweep has from 1 to {input_limits.SWEEP_COLUMNS} columns")
    parts = (part for argument in sweep.command for part in argument)
    if not sweep.command or not all(_is_valid_part(part, sweep) for part in parts):
        raise _invalid("the sweep's command is empty, holds a NUL, or names an unknown column")
    table = table_key(spec.user, sweep.table)
    if stored.uploaded_values.get(table) != sweep.row_count * len(sweep.columns):
        raise _invalid("the server does not have all the sweep's rows; submit it again")
    return replace(spec, sweep=replace(sweep, table=table), collects_output=True)


def check_options(spec: JobSpec) -> None:
    """Refuses the options that a command or a sweep could not honour."""
    if spec.collects_output and spec.keep != "n":
        raise invalid_value("keep", "a sweep's output is collected, and cannot be written in place")
    if spec.is_command and spec.shell and spec.resources.get("login_shell") == "never":
        raise invalid_value("shell", "a command runs without a shell")


def claim_table(cluster: Cluster, job: Job, spec: JobSpec, sweep: Sweep) -> None:
    """Keeps a sweep's table for as long as the job, and no longer for the upload's sake."""
    key = fingerprint(spec.user, spec.arguments, spec.start_dir)
    cluster.changes.claim(TableClaim(sweep.table, job.number, FOR_EVER, key))
    cluster.changes.claim(TableClaim(sweep.table, NO_JOB, needed_until=0.0))


def describe_indices(array: JobArray) -> str:
    """Returns the `array_request` of an array whose elements the server has chosen."""
    return format_indices_and_limit(array, _MAX_RANGES_IN_SPEC)


def _is_valid_part(part: bytes | int, sweep: Sweep) -> bool:
    return INDEX_PART <= part < len(sweep.columns) if isinstance(part, int) else b"\0" not in part


def _invalid(cause: str) -> JobRefused:
    return JobRefused(Reason.INVALID_SWEEP, "", cause)
