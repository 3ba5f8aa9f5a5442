"""Erasing what was private in a purged job: its script, variables and arguments.

The rest of its records stay, for accounting and `tracejob`.
"""

import os
from collections.abc import Callable
from hashlib import sha256

from msgspec.structs import replace

from torsion.model.changes import Changes, HistoryKind
from torsion.model.job import JobSpec
from torsion.pbs.environment import join_variables, split_variables
from torsion.store.interface import Store, StoreDamaged

# It gets a new value with each erasure, by which a backup is known to be from before that.
ERASURE_CURSOR = "erasure"


def erase_purged(store: Store, changes: Changes) -> None:
    """Adds that to the batch that purges the job. No other batch may be committing."""

    def content(digest: bytes) -> bytes:
        try:
            return changes.contents[digest] if digest in changes.contents else store.content(digest)
        except StoreDamaged:
            return b""

    for job in changes.jobs.values():
        if job.purged:
            spec = changes.specs.get(job.number) or store.spec(job.number)
            bare, contents = erased(spec, content)
            if bare != spec:
                changes.specs[job.number] = bare
                changes.contents.update(contents)
    if changes.contents:
        # qalter -v too gives a job that was there already new contents.
        new = {entry.number for entry in changes.history if entry.happening is HistoryKind.QUEUED}
        if any(number not in new or _is_purged(changes, number) for number in changes.specs):
            changes.cursors[ERASURE_CURSOR] = os.urandom(8)


def _is_purged(changes: Changes, number: int) -> bool:
    return number in changes.jobs and changes.jobs[number].purged


def erased(spec: JobSpec, content: Callable[[bytes], bytes]) -> tuple[JobSpec, dict[bytes, bytes]]:
    """The new record, and the contents that it names."""
    staged = (file.remote for file in (*spec.stage_in, *spec.stage_out))
    paths = b"\0".join((spec.output_path, spec.error_path, *staged)).replace(b"${", b"$")
    kept = {}
    if b"$" in paths:
        # Its output may still be on its way, and these say where to.
        kept = {
            name: value
            for name, value in split_variables(content(spec.variables_digest)).items()
            if b"$" + name in paths or name == b"PBS_O_HOME"
        }
    contents = {sha256(each).digest(): each for each in (b"", join_variables(kept))}
    bare = replace(
        spec,
        script_digest=sha256(b"").digest(),
        variables_digest=sha256(join_variables(kept)).digest(),
        arguments=(),
        submit_args="",
    )
    return bare, contents
