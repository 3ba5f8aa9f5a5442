"""The tables in PostgreSQL, in a schema of their own. They are SQLite's, and the lease."""

import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from torsion.store.interface import StoreAway, StoreDamaged, StoreError
from torsion.store.migrations import migration
from torsion.store.postgres_connection import BULK_SILENCE_S, PostgresConnection
from torsion.store.schema import COLUMNS, FORMAT_VERSION, TABLES, too_new

_KEYS = {
    "objects": "kind, name",
    "jobs": "number",
    "specs": "number",
    "contents": "digest",
    "runs": "number, element, attempt",
    "history": "sequence",
    "answers": "requester, request_id",
}
_INDEXES = [*re.findall("CREATE INDEX ([^;]*)", TABLES), "answers_by_age ON answers (at)"]
# The lease has one row. `batch` and `sequence` are the last that were committed.
_LEASE = """
CREATE TABLE IF NOT EXISTS lease (
    format int4 NOT NULL, holder text NOT NULL, epoch int8 NOT NULL, batch int8 NOT NULL,
    sequence int8 NOT NULL, expires_at timestamptz NOT NULL
) WITH (fillfactor = 10);
INSERT INTO lease SELECT {format}, '', 0, 0, 0, '-infinity' WHERE NOT EXISTS (SELECT FROM lease);
CREATE TABLE IF NOT EXISTS servers (
    id text PRIMARY KEY, host text NOT NULL, addresses text[] NOT NULL, seen_at timestamptz NOT NULL
)
"""
# The format in a lease's row that was made again for a restore, until that has ended.
_LOST_FORMAT = 0
# The planner would keep samples of scripts and variables. Setting the type drops those it has.
_NO_SAMPLES = (
    "ALTER TABLE contents ALTER content TYPE bytea, ALTER content SET STATISTICS 0;"
    " ALTER TABLE specs ALTER record TYPE bytea, ALTER record SET STATISTICS 0"
)
_OWN_TABLES = frozenset((*COLUMNS, "lease", "servers"))
_TAKE_TURNS = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'torsion')})"


def set_up(link: PostgresConnection) -> None:
    """Makes the tables if there are none, and refuses what this version cannot use."""
    if not (tables := _tables_in(link)):
        with link.transaction():
            link.rows(_TAKE_TURNS)
            if not _tables_in(link):
                _create(link)
        tables = _tables_in(link)
    if "lease" in tables and (version := format_of(link)) > FORMAT_VERSION:
        raise StoreError(too_new(link.title, version))
    if missing := sorted(_OWN_TABLES - tables):
        raise StoreDamaged(f'{link.title} is damaged: the table "{missing[0]}" is gone')


def replace_lost_lease(link: PostgresConnection) -> None:
    """Lets a restore take the lease of a damaged store. Servers still refuse that store."""
    with link.transaction():
        link.rows(_TAKE_TURNS)
        link.rows(_LEASE.format(format=_LOST_FORMAT))


def make_empty_tables(link: PostgresConnection) -> None:
    """In the caller's transaction. Tables that are there are emptied, and keep their grants."""
    for table, columns in COLUMNS.items():
        typed = ", ".join(
            f'{name} text COLLATE "C"' if kind == "text" else f"{name} {kind}"
            for name, kind in columns.items()
        )
        link.rows(f"CREATE TABLE IF NOT EXISTS {table} ({typed}, PRIMARY KEY ({_KEYS[table]}))")
    link.rows(f"TRUNCATE {', '.join(COLUMNS)}")
    link.rows(";".join(f"CREATE INDEX IF NOT EXISTS {index}" for index in _INDEXES))
    link.rows(_NO_SAMPLES)


def format_of(link: PostgresConnection) -> int:
    if (version := lease_column(link, "format")) == _LOST_FORMAT:
        raise _lost_lease(link)
    return version


def lease_column(link: PostgresConnection, name: str) -> int:
    if not (rows := link.rows(f"SELECT {name} FROM lease")):
        raise _lost_lease(link)
    return int(rows[0][0])


def migrate(url: str, epoch: int) -> None:
    """Only for the holder of the lease: a leader of an older release may still be writing.

    It has its own connection, and takes the lease's row last, so that the lease can be renewed.
    """

    def query(statement: str, parameters: Sequence[object]) -> list[Any]:
        return link.rows(statement.replace("?", "%s"), parameters)

    with (
        closing(PostgresConnection(url, longest_silence_s=BULK_SILENCE_S)) as link,
        link.transaction(),
    ):
        if (version := format_of(link)) > FORMAT_VERSION:
            raise StoreError(too_new(link.title, version))
        if version == FORMAT_VERSION:
            return
        for statement, parameters in migration(link.title, version, query):
            query(statement, parameters)
        link.rows(_NO_SAMPLES)
        finish = "UPDATE lease SET format = ? WHERE epoch = ? RETURNING 1"
        if not query(finish, (FORMAT_VERSION, epoch)):
            raise StoreAway(f"another server has taken over {link.title}")


def _lost_lease(link: PostgresConnection) -> StoreDamaged:
    return StoreDamaged(f'{link.title} is damaged: the table "lease" has lost its row')


def _tables_in(link: PostgresConnection) -> frozenset[str]:
    rows = link.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'torsion'")
    return _OWN_TABLES.intersection(name for (name,) in rows)


def _create(link: PostgresConnection) -> None:
    if (encoding := link.rows("SHOW server_encoding")[0][0]) not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{link.title} has the encoding {encoding}, and Torsion needs UTF8")
    # Only then, for an admin may have made it for a role that could not.
    if not link.rows("SELECT FROM pg_namespace WHERE nspname = 'torsion'"):
        link.rows("CREATE SCHEMA torsion")
    make_empty_tables(link)
    link.rows(_LEASE.format(format=FORMAT_VERSION))
