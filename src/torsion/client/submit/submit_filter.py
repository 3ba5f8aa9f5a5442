"""Running the submit filter: a site's program that checks or rewrites each job's script."""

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
_NEVER_DIRECTIVES = "Cb"  # These flags are about reading the script and reaching the server.


def as_directives(flags: list[tuple[str, str]]) -> bytes:
    """Returns `#PBS` lines for the flags. They are all that a filter sees of an interactive job."""
    lines = []
    for letter, value in flags:
        if letter not in _NEVER_DIRECTIVES:
            lines.append(f"#PBS -{letter} {shlex.quote(value) if value else ''}\n")
    return "".join(lines).encode("utf-8", "surrogateescape")


def run_filter(program: str, script: bytes, words: list[str], *, for_change: bool = False) -> bytes:
    """Returns the script as the filter leaves it, or raises PbsError if the filter refuses it.

    The filter runs as the user, with qsub's arguments, and may write to standard error. With
    `for_change`, an error's text is meant to be followed by the job's id.
    """
    sys.stderr.flush()
    try:
        exit_code, output = _run(program, words, script)
    except OSError as error:
        error_text = f"the submit filter {program} cannot be run"
        raise PbsError(1, error_text, error.strerror or "") from None
    if exit_code == _REJECTED:
        if for_change:
            raise PbsError(1, "the submit filter rejects this change to")
        raise PbsError(1, "Your job has been administratively rejected by the queueing system")
    if exit_code:
        error_text = "submit filter returned an error code, aborting job submission"
        if for_change:
            error_text = "the submit filter returned an error code, so no change is made to"
        raise PbsError(1, error_text, f"{program} ended with {exit_code}")
    return output


def _run(program: str, words: list[str], script: bytes) -> tuple[int, bytes]:
    """Returns the exit code and the output. Unlike `subprocess.run`, it limits the output."""
    process = subprocess.Popen([program, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin and process.stdout
    threading.Thread(target=_write_script, args=(process.stdin, script), daemon=True).start()
    try:
        with process.stdout:
            source = f"the script that the submit filter {program} made"
            output = read_all(process.stdout, input_limits.SCRIPT_BYTES, source)
    except BaseException:
        process.kill()
        process.wait()
        raise
    return process.wait(), output


def _write_script(pipe: IO[bytes], script: bytes) -> None:
    # A filter need not read the script.
    with suppress(BrokenPipeError), pipe:
        pipe.write(script)
