"""Converting SQLite's errors to the store's errors, and checking SQLite's version."""

import sqlite3

from torsion.store.interface import StoreDamaged, StoreError

# This version introduced INSERT ... ON CONFLICT DO UPDATE.
_MIN_VERSION = (3, 24, 0)
_PRIMARY_CODE_MASK = 0xFF
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# These errors also mean damage, but have no code of their own.
_DAMAGE_TEXTS = ("no such table", "Could not decode to UTF-8", "unsupported file format")


def store_error(action: str, error: sqlite3.Error) -> StoreError:
    """Returns the error to raise. `action` begins its message, as in "cannot read PATH"."""
    code = getattr(error, "sqlite_errorcode", 0)
    is_damage = (
        code & _PRIMARY_CODE_MASK in _DAMAGE_CODES
        or code == sqlite3.SQLITE_IOERR_SHORT_READ
        or str(error).startswith(_DAMAGE_TEXTS)
    )
    # The rest of SQLite's message may quote a piece of a user's record.
    cause = str(error).partition(" with text ")[0]
    text = f"{action}: {cause}"
    return StoreDamaged(text) if is_damage else StoreError(text)


def require_version() -> None:
    """Raises StoreError if this Python's SQLite is too old."""
    if sqlite3.sqlite_version_info < _MIN_VERSION:
        min_version = ".".join(map(str, _MIN_VERSION))
        raise StoreError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and Torsion needs"
            f" {min_version} or later; use a Python that brings its own,"
            " such as conda's or uv's"
        )
