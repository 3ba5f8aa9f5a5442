"""Erasing the private parts of a purged job: its script, its variables, its arguments and rows.

The rest of the job's records stay, for accounting and `tracejob`.
"""

import os
from collections.abc import Callable
from hashlib import sha256

from msgspec.structs import replace

from torsion.model.changes import Changes, HistoryKind, Pruning
from torsion.model.job import JobSpec
from torsion.model.sweep import TableClaim
from torsion.pbs.environment import join_variables, split_variables
from torsion.store.interface import Store, StoreDamaged

# This cursor gets a new random value at each erasure. A backup that has another value was taken
# before the last erasure.
ERASURE_CURSOR = "erasure"
_ONLY_UNCLAIMED_TABLES = Pruning(
    0, forget_answers_before=1, forget_jobs_before=0, accounted_through=0
)


def erase_purged(store: Store, changes: Changes) -> None:
    """Adds to a batch the changes that erase the private parts of each job that it purges.

    No other batch may be committing at the time.
    """

    def read_content(digest: bytes) -> bytes:
        if digest in changes.contents:
            return changes.contents[digest]
        try:
            return store.content(digest)
        except StoreDamaged:
            return b""

    for job in changes.jobs.values():
        if job.purged:
            spec = changes.specs.get(job.number) or store.spec(job.number)
            erased_spec, contents = without_private_parts(spec, read_content)
            if erased_spec != spec:
                changes.specs[job.number] = erased_spec
                changes.contents.update(contents)
            if spec.sweep:
                changes.claim(TableClaim(spec.sweep.table, job.number, needed_until=0.0))
                changes.pruning = changes.pruning or _ONLY_UNCLAIMED_TABLES
    if changes.contents and _replaces_contents(changes):
        changes.cursors[ERASURE_CURSOR] = os.urandom(8)


def _replaces_contents(changes: Changes) -> bool:
    """Returns whether the batch has a spec of a job that is purged or is not new.

    A job that is not new counts because `qalter -v` erases the variables that it replaces.
    """
    new_numbers = {event.number for event in changes.history if event.kind is HistoryKind.QUEUED}
    return any(number not in new_numbers or _is_purged(changes, number) for number in changes.specs)


def _is_purged(changes: Changes, number: int) -> bool:
    return number in changes.jobs and changes.jobs[number].purged


def without_private_parts(
    spec: JobSpec, read_content: Callable[[bytes], bytes]
) -> tuple[JobSpec, dict[bytes, bytes]]:
    """Returns the spec as it is after erasure, and the contents that it refers to, by digest."""
    script = b""
    variables = join_variables(_variables_in_paths(spec, read_content))
    script_digest = sha256(script).digest()
    variables_digest = sha256(variables).digest()
    erased_spec = replace(
        spec,
        script_digest=script_digest,
        variables_digest=variables_digest,
        arguments=(),
        submit_args="",
        sweep=None,
    )
    return erased_spec, {script_digest: script, variables_digest: variables}


def _variables_in_paths(
    spec: JobSpec, read_content: Callable[[bytes], bytes]
) -> dict[bytes, bytes]:
    """Returns the variables that are needed to expand the paths of the job's files.

    These variables must be kept, because the job's output may not have been delivered yet.
    """
    staged_paths = [file.remote for file in (*spec.stage_in, *spec.stage_out)]
    paths = b"\0".join((spec.output_path, spec.error_path, *staged_paths)).replace(b"${", b"$")
    if b"$" not in paths:
        return {}
    variables = split_variables(read_content(spec.variables_digest))
    return {
        name: value
        for name, value in variables.items()
        if b"$" + name in paths or name == b"PBS_O_HOME"
    }
