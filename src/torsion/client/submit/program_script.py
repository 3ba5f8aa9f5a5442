"""The script of a job that is given as a program and its arguments."""

import os
import shlex
import shutil

from torsion.pbs import errors, input_limits


def script_for(words: list[str]) -> bytes:
    """The job starts in another folder, so a program that is here gets its absolute path."""
    program, *arguments = words
    if not program:
        raise errors.UsageError("the program's name after -- is empty")
    if "/" in program or (os.path.isfile(program) and not shutil.which(program)):
        program = os.path.join(os.getcwd(), program.removeprefix("./"))
    return os.fsencode(f'#!/bin/sh\nexec {shlex.join([program, *arguments])} "$@"\n')


def as_arguments(words: list[str], from_option: str) -> str:
    """The value of -F that gives a script these words, and then those of the user's own -F."""
    return f"{shlex.join(words)} {from_option}".rstrip()


def is_script_to_read(program: str) -> bool:
    """A file in this folder that merely has a command's name does not replace that command."""
    if not is_job_script(program):
        return False
    return "/" in program or not shutil.which(program) or _has_directives(_text_of(program))


def is_job_script(path: str) -> bool:
    """Whether it is a file that cannot run by itself, or has directives that must not be lost."""
    if not os.path.isfile(path):
        return False
    if not os.access(path, os.X_OK):
        return True
    text = _text_of(path)
    return bool(text) and ("/" not in path or _has_directives(text))


def _text_of(path: str) -> bytes:
    """Empty for a binary file, and for one that cannot be read."""
    try:
        with open(path, "rb") as file:
            text = file.read(input_limits.SCRIPT_BYTES)
    except OSError:
        return b""
    return b"" if b"\0" in text.partition(b"\n")[0] else text


def _has_directives(text: bytes) -> bool:
    return b"#PBS" in text or b"#MSUB" in text
