"""SQLite's errors, as the store's."""

import sqlite3

from torsion.store.interface import StoreDamaged, StoreError

# It brought INSERT ... ON CONFLICT DO UPDATE.
_OLDEST_VERSION = (3, 24, 0)
_PRIMARY_CODE = 0xFF
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# These have no code of their own.
_DAMAGE_TEXTS = ("no such table", "Could not decode to UTF-8", "unsupported file format")


def store_error(action: str, error: sqlite3.Error) -> StoreError:
    code = getattr(error, "sqlite_errorcode", 0)
    is_damage = (
        code & _PRIMARY_CODE in _DAMAGE_CODES
        or code == sqlite3.SQLITE_IOERR_SHORT_READ
        or str(error).startswith(_DAMAGE_TEXTS)
    )
    # What follows may be a piece of a user's record.
    text = f"{action}: {str(error).partition(' with text ')[0]}"
    return StoreDamaged(text) if is_damage else StoreError(text)


def require_version() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_VERSION:
        raise StoreError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and Torsion needs"
            f" {'.'.join(map(str, _OLDEST_VERSION))} or later; use a Python that brings its own,"
            " such as conda's or uv's"
        )
