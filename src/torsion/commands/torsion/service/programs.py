"""Runs the system's own programs, such as systemctl, loginctl and crontab."""

import os
import shlex
import subprocess

from torsion.pbs.errors import PbsError

_TIMEOUT_S = 30


def run(*words: str, input_text: str = "") -> subprocess.CompletedProcess[str]:
    """Runs a program in the C locale. It raises PbsError if the program is missing or hangs."""
    try:
        return subprocess.run(
            words,
            input=input_text,
            capture_output=True,
            errors="surrogateescape",
            env=os.environ | {"LC_ALL": "C"},
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PbsError(1, f"cannot run {words[0]}", str(error)) from None


def run_checked(*words: str, input_text: str = "") -> None:
    """Like `run`, but it also raises PbsError if the program fails."""
    result = run(*words, input_text=input_text)
    if result.returncode:
        raise PbsError(1, f"`{shlex.join(words)}` failed", result.stderr.strip())


def output_of(*words: str) -> str:
    """Returns what the program prints, or an empty string if the program cannot be run."""
    try:
        return run(*words).stdout.strip()
    except PbsError:
        return ""
