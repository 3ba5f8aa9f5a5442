"""Removing a directory tree, whatever its modes, links and depth."""

import os
import subprocess
import sys

import pytest

from torsion.system.files import remove_tree

NOBODY = 65534
# Root may enter any directory, so the removal runs as another user.
REMOVE_AS_USER = f"""
import os
from torsion.system.files import remove_tree
if os.geteuid() == 0:
    os.setresuid({NOBODY}, {NOBODY}, {NOBODY})
remove_tree(b"tree")
"""


def remove_as_user(directory):
    """Removes `tree` from the directory, with only the rights of the files' owner."""
    return subprocess.run(
        [sys.executable, "-c", REMOVE_AS_USER], cwd=directory, capture_output=True, text=True
    )


def give_to_user(directory):
    if os.geteuid() == 0:
        for path in (directory, *directory.rglob("*")):
            os.chown(path, NOBODY, -1, follow_symlinks=False)


@pytest.mark.parametrize("mode", [0o000, 0o100, 0o400, 0o500])
def test_locked_directories_are_removed_and_links_are_not_followed(tmp_path, mode):
    inner, outside = tmp_path / "tree/middle/inner", tmp_path / "outside"
    for directory in (inner, outside):
        directory.mkdir(parents=True)
        (directory / "file").touch()
    (inner / "link").symlink_to(outside)
    give_to_user(tmp_path)
    for directory in (inner, inner.parent, inner.parent.parent):
        directory.chmod(mode)
    outside.chmod(0o500)
    assert remove_as_user(tmp_path).stderr == ""
    assert os.listdir(tmp_path) == ["outside"] and os.listdir(outside) == ["file"]
    assert outside.stat().st_mode & 0o777 == 0o500


def test_a_link_a_file_and_a_missing_path_are_all_accepted(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "link").symlink_to("kept")
    (tmp_path / "file").touch()
    for name in ("link", "file/below", "file", "missing"):
        remove_tree(bytes(tmp_path / name))
    assert os.listdir(tmp_path) == ["kept"]


def test_a_tree_whose_paths_are_too_long_to_name_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["tree"] + ["x" * 100] * 100:
        os.mkdir(name)
        os.chdir(name)
    os.chdir(tmp_path)
    remove_tree(b"tree")
    assert os.listdir(tmp_path) == []


def test_a_failure_names_the_whole_path(tmp_path):
    if os.geteuid():
        pytest.skip("needs root, to make a directory of another user's")
    (tmp_path / "tree").mkdir()
    give_to_user(tmp_path)
    (tmp_path / "tree/roots").mkdir(0o755)
    (tmp_path / "tree/roots/file").touch()
    assert "Permission denied: 'tree/roots/file'" in remove_as_user(tmp_path).stderr
