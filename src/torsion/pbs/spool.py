"""Where a job's output is until it is whole, and the names that unfinished output gets."""

from typing import TYPE_CHECKING

from torsion.pbs.output_paths import ERROR, OUTPUT

if TYPE_CHECKING:
    from torsion.model.job import JobSpec

# This is added to the name of what a job has written so far, when it stops at a checkpoint.
PARTIAL_SUFFIX = b".partial"


def run_suffix(start_count: int) -> bytes:
    """Returns what is added to the name of a run's output if its job runs again."""
    return b".run%d" % start_count


def user_spool_directory(spool_dir: str, own_dir: str, user: str, *, shared: bool) -> str:
    """Returns the directory for a user's unfinished output.

    `spool_dir` is the setting, and `own_dir` is the spool in the node's state directory.
    """
    if spool_dir or shared:
        return f"{(spool_dir or own_dir).rstrip('/')}/{user}"
    return own_dir


def streams_in_place(spec: "JobSpec", *, everything: bool) -> list[str]:
    """Returns the streams that are written under their final names, if the node can reach those."""
    if spec.collects_output:
        return []
    kept = set(spec.keep) & {OUTPUT, ERROR}
    # Joined streams are one file, and `-k d` alone names no stream.
    if everything or spec.keep == "d" or (kept and spec.join != "n"):
        return [OUTPUT, ERROR]
    return sorted(kept)
