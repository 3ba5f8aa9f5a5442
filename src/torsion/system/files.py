"""Removing files that may be gone already."""

import os
from contextlib import suppress


def remove_tree(path: bytes) -> None:
    """Even what the job has made read-only. Links are not followed."""
    if not os.path.isdir(path) or os.path.islink(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)
        return
    # Another node may be removing it too.
    with suppress(FileNotFoundError):
        with suppress(OSError):
            os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove_tree(os.path.join(path, name))
        os.rmdir(path)
