"""The script of a job that is given as a program and its arguments."""

import os
import shlex
import shutil

from torsion.pbs import errors, limits


def script_for(words: list[str]) -> bytes:
    """The job starts in another folder, so a program that is here gets its absolute path."""
    program, *arguments = words
    if not program:
        raise errors.UsageError("the program's name after -- is empty")
    if "/" in program or (os.path.isfile(program) and not shutil.which(program)):
        program = os.path.join(os.getcwd(), program.removeprefix("./"))
    return os.fsencode(f'#!/bin/sh\nexec {shlex.join([program, *arguments])} "$@"\n')


def is_job_script(path: str) -> bool:
    """Whether it is a file that cannot run by itself, or has directives that must not be lost."""
    if not os.path.isfile(path):
        return False
    if not os.access(path, os.X_OK):
        return True
    try:
        with open(path, "rb") as file:
            text = file.read(limits.SCRIPT_BYTES)
    except OSError:
        return False
    is_binary = b"\0" in text.partition(b"\n")[0]
    return not is_binary and ("/" not in path or b"#PBS" in text or b"#MSUB" in text)
