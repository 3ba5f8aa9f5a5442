"""Copies of the package with some lines changed, to stand for another release, or a broken one."""

import shutil
import sys
from pathlib import Path

import torsion

PACKAGE = Path(torsion.__file__).parent


def edited(name, old, new, package=PACKAGE):
    text = (package / name).read_text()
    assert text.count(old) == 1, f"{name} no longer has exactly one {old!r}"
    return text.replace(old, new)


def copy_package(directory, edits=()):
    """Copies the package with edits. Each edit is a file's name, its old text and the new."""
    package = directory / "torsion"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in edits:
        (package / name).write_text(edited(name, old, new, package))
    return package


def command_from(directory, name):
    """Returns the words that run a command from the copy of the package in that directory."""
    use_copy = f"import sys; sys.path.insert(0, {str(directory)!r})"
    return sys.executable, "-c", f"{use_copy}; from torsion.commands.{name} import run; run()"
