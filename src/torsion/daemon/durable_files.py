"""Writing files so that they survive a crash or a power loss."""

import os


def write_whole(path: str, content: bytes, mode: int = 0o600) -> None:
    """Replaces a file so that, after any crash, it has its old content or all of the new."""
    temporary = f"{path}.new"
    with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
    os.replace(temporary, path)
    sync(os.path.dirname(path))


def sync(path: str) -> None:
    """Makes a file's content, or a directory's entries, survive a power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
