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


def copy_package(folder, edits=()):
    """Each edit is a file's name, its old text and the new."""
    package = folder / "torsion"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in edits:
        (package / name).write_text(edited(name, old, new, package))
    return package


def command_from(folder, name):
    program = (
        f"import sys; sys.path.insert(0, {str(folder)!r}); import torsion.commands.{name} as it"
    )
    return sys.executable, "-c", f"{program}; it.run()"
