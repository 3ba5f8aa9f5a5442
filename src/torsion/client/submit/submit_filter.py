"""A site's program that checks or rewrites each script before it is submitted."""

import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from torsion.pbs import input_limits
from torsion.pbs.bounded_input import read_all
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
        result = _run(program, words, script)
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
    return result.stdout


def _run(program: str, words: list[str], script: bytes) -> subprocess.CompletedProcess[bytes]:
    """As `subprocess.run`, but a filter that writes without end is killed."""
    process = subprocess.Popen([program, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin and process.stdout
    threading.Thread(target=_feed, args=(process.stdin, script), daemon=True).start()
    try:
        with process.stdout:
            source = f"the script that the submit filter {program} made"
            output = read_all(process.stdout, input_limits.SCRIPT_BYTES, source)
    except BaseException:
        process.kill()
        process.wait()
        raise
    return subprocess.CompletedProcess(process.args, process.wait(), output)


def _feed(pipe: IO[bytes], script: bytes) -> None:
    """A filter need not read the script."""
    with suppress(BrokenPipeError), pipe:
        pipe.write(script)
