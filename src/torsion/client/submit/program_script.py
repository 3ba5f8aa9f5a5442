"""The script of a job that is given as `qsub -- PROGRAM ARGUMENT...`."""

import os
import shlex
import shutil

from torsion.pbs import errors, input_limits


def script_for(words: list[str]) -> bytes:
    """Returns a script that runs the program with its arguments."""
    program, *arguments = words
    if not program:
        raise errors.UsageError("the program's name after -- is empty")
    # The job starts in another directory, so a program in this one needs its absolute path.
    if "/" in program or (os.path.isfile(program) and not shutil.which(program)):
        program = os.path.join(os.getcwd(), program.removeprefix("./"))
    return os.fsencode(f'#!/bin/sh\nexec {shlex.join([program, *arguments])} "$@"\n')


def as_arguments(words: list[str], from_option: str) -> str:
    """Returns a value for -F that has these words, and then those of the user's own -F."""
    return f"{shlex.join(words)} {from_option}".rstrip()


def is_script_to_read(program: str) -> bool:
    """Whether the program is to be submitted as the job's script.

    A file in this directory that merely has a command's name does not replace that command.
    """
    if not is_job_script(program):
        return False
    return "/" in program or not shutil.which(program) or _has_directives(_read_text(program))


def is_job_script(path: str) -> bool:
    """Whether it is a file that cannot run by itself, or has directives that must not be lost."""
    if not os.path.isfile(path):
        return False
    if not os.access(path, os.X_OK):
        return True
    text = _read_text(path)
    return bool(text) and ("/" not in path or _has_directives(text))


def _read_text(path: str) -> bytes:
    """Returns the file's content, or nothing if it is binary or cannot be read."""
    try:
        with open(path, "rb") as file:
            text = file.read(input_limits.SCRIPT_BYTES)
    except OSError:
        return b""
    return b"" if b"\0" in text.partition(b"\n")[0] else text


def _has_directives(text: bytes) -> bool:
    return b"#PBS" in text or b"#MSUB" in text
