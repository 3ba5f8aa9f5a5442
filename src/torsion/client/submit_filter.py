"""A site's program that checks or rewrites each script before it is submitted."""

import shlex
import subprocess
import sys

from torsion.pbs import limits
from torsion.pbs.errors import PbsError

_REJECTED = 255


def as_directives(options: list[tuple[str, str]]) -> bytes:
    """What the filter reads for an interactive job, which has no script."""
    wanted = ((letter, value) for letter, value in options if letter not in "Cb")
    lines = (f"#PBS -{letter} {shlex.quote(value) if value else ''}\n" for letter, value in wanted)
    return "".join(lines).encode("utf-8", "surrogateescape")


def filtered(program: str, script: bytes, words: list[str], *, for_change: bool = False) -> bytes:
    """It runs as the user, with qsub's arguments, and may speak to them on standard error."""
    sys.stderr.flush()
    try:
        result = subprocess.run([program, *words], input=script, stdout=subprocess.PIPE)
    except OSError as error:
        raise PbsError(
            1, f"the submit filter {program} cannot be run", error.strerror or ""
        ) from None
    if result.returncode == _REJECTED:
        complaint = "Your job has been administratively rejected by the queueing system"
        raise PbsError(1, "the submit filter rejects this change to" if for_change else complaint)
    if result.returncode:
        complaint = "submit filter returned an error code, aborting job submission"
        if for_change:
            complaint = "the submit filter returned an error code, so no change is made to"
        raise PbsError(1, complaint, f"{program} ended with {result.returncode}")
    if len(result.stdout) > limits.SCRIPT_BYTES:
        raise PbsError(1, f"the submit filter {program} made the script too large")
    return result.stdout
