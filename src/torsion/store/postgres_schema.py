"""Creating, checking and migrating the tables in PostgreSQL.

They are in the schema `torsion`. Besides the tables that SQLite has, there are `lease` and
`servers`, which `leader_lease` uses.
"""

import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from torsion.store.interface import StoreAway, StoreDamaged, StoreError
from torsion.store.migrations import migration_statements
from torsion.store.postgres_connection import BULK_SILENCE_S, PostgresConnection
from torsion.store.schema import (
    COLUMNS,
    FORMAT_VERSION,
    SQLITE_TABLES,
    describe_newer_format,
    tables_of_format,
)

_PRIMARY_KEYS = {
    "objects": "kind, name",
    "jobs": "number",
    "specs": "number",
    "contents": "digest",
    "sweep_rows": "table_key, first_row",
    "sweep_claims": "table_key, number",
    "runs": "number, element, attempt",
    "history": "sequence",
    "totals": "period, number",
    "answers": "requester, request_id",
}
_INDEXES = [
    *re.findall("CREATE INDEX (?:IF NOT EXISTS )?([^;]*)", SQLITE_TABLES),
    "answers_by_age ON answers (at)",
]
# The table `lease` has one row. Its `batch` is the number of the last batch that was committed,
# and its `sequence` is the history's last sequence number.
_CREATE_LEASE_TABLES = """
CREATE TABLE IF NOT EXISTS lease (
    format int4 NOT NULL, holder text NOT NULL, epoch int8 NOT NULL, batch int8 NOT NULL,
    sequence int8 NOT NULL, expires_at timestamptz NOT NULL
) WITH (fillfactor = 10);
INSERT INTO lease SELECT {format}, '', 0, 0, 0, '-infinity' WHERE NOT EXISTS (SELECT FROM lease);
CREATE TABLE IF NOT EXISTS servers (
    id text PRIMARY KEY, host text NOT NULL, addresses text[] NOT NULL, seen_at timestamptz NOT NULL
)
"""
# If a restore has to recreate the lease's row, the row has this format until the restore is done.
_LOST_FORMAT = 0
# The query planner's statistics would otherwise keep samples of scripts and variables, even after
# they are erased. Setting a column's type drops the samples that the planner already has.
_DISABLE_STATISTICS = (
    "ALTER TABLE contents ALTER content TYPE bytea, ALTER content SET STATISTICS 0;"
    " ALTER TABLE specs ALTER record TYPE bytea, ALTER record SET STATISTICS 0;"
    " ALTER TABLE sweep_rows ALTER record TYPE bytea, ALTER record SET STATISTICS 0"
)
_OWN_TABLES = frozenset((*COLUMNS, "lease", "servers"))
# Servers that start together take this lock, so that only one at a time creates tables.
_LOCK_SCHEMA = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'torsion')})"


def set_up(connection: PostgresConnection) -> None:
    """Creates the tables if there are none. Refuses a store that is too new or lacks a table."""
    tables = _existing_tables(connection)
    if not tables:
        with connection.transaction():
            connection.rows(_LOCK_SCHEMA)
            if not _existing_tables(connection):
                _create_schema(connection)
        tables = _existing_tables(connection)
    version = _supported_format(connection) if "lease" in tables else FORMAT_VERSION
    needed = {*tables_of_format(version), "lease", "servers"}
    if missing := sorted(needed - tables, key=lambda table: (table != "lease", table)):
        raise StoreDamaged(f'{connection.title} is damaged: the table "{missing[0]}" is gone')


def replace_lost_lease(connection: PostgresConnection) -> None:
    """Recreates the lease if it is missing, so that a restore can take it.

    Servers go on refusing the store until the restore is done.
    """
    with connection.transaction():
        connection.rows(_LOCK_SCHEMA)
        connection.rows(_CREATE_LEASE_TABLES.format(format=_LOST_FORMAT))


def make_empty_tables(connection: PostgresConnection) -> None:
    """Creates or empties the tables, within the caller's transaction.

    A table that exists is emptied and not dropped, so that it keeps its grants.
    """
    _create_missing_tables(connection)
    connection.rows(f"TRUNCATE {', '.join(COLUMNS)}")
    _create_missing_indexes(connection)
    connection.rows(_DISABLE_STATISTICS)


def _create_missing_tables(connection: PostgresConnection) -> None:
    for table, columns in COLUMNS.items():
        definitions = [_column_definition(name, sql_type) for name, sql_type in columns.items()]
        definitions.append(f"PRIMARY KEY ({_PRIMARY_KEYS[table]})")
        connection.rows(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(definitions)})")


def _create_missing_indexes(connection: PostgresConnection) -> None:
    connection.rows(";".join(f"CREATE INDEX IF NOT EXISTS {index}" for index in _INDEXES))


def _column_definition(name: str, sql_type: str) -> str:
    if sql_type == "text":
        return f'{name} text COLLATE "C"'  # This sorts by bytes, as SQLite does.
    return f"{name} {sql_type}"


def format_of(connection: PostgresConnection) -> int:
    """Returns the store's format version."""
    version = lease_column(connection, "format")
    if version == _LOST_FORMAT:
        raise _lost_lease_error(connection)
    return version


def _supported_format(connection: PostgresConnection) -> int:
    """Returns the store's format version, and raises StoreError if it is from a later release."""
    version = format_of(connection)
    if version > FORMAT_VERSION:
        raise StoreError(describe_newer_format(connection.title, version))
    return version


def lease_column(connection: PostgresConnection, name: str) -> int:
    """Returns one of the numbers in the lease's row."""
    rows = connection.rows(f"SELECT {name} FROM lease")
    if not rows:
        raise _lost_lease_error(connection)
    return int(rows[0][0])


def migrate(url: str, epoch: int) -> None:
    """Brings the store up to this release's format, in one transaction.

    The caller must hold the lease, or a leader from an older release might still be writing. The
    migration has its own connection and locks the lease's row last, so that the lease can be
    renewed meanwhile.
    """

    def query(statement: str, parameters: Sequence[object]) -> list[Any]:
        return connection.rows(statement.replace("?", "%s"), parameters)

    with (
        closing(PostgresConnection(url, max_silence_s=BULK_SILENCE_S)) as connection,
        connection.transaction(),
    ):
        version = _supported_format(connection)
        if version == FORMAT_VERSION:
            return
        _create_missing_tables(connection)
        _create_missing_indexes(connection)
        for statement, parameters in migration_statements(connection.title, version, query):
            query(statement, parameters)
        connection.rows(_DISABLE_STATISTICS)
        set_format = "UPDATE lease SET format = ? WHERE epoch = ? RETURNING 1"
        if not query(set_format, (FORMAT_VERSION, epoch)):
            raise StoreAway(f"another server has taken over {connection.title}")


def _lost_lease_error(connection: PostgresConnection) -> StoreDamaged:
    return StoreDamaged(f'{connection.title} is damaged: the table "lease" has lost its row')


def _existing_tables(connection: PostgresConnection) -> frozenset[str]:
    rows = connection.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'torsion'")
    return _OWN_TABLES.intersection(name for (name,) in rows)


def _create_schema(connection: PostgresConnection) -> None:
    encoding = connection.rows("SHOW server_encoding")[0][0]
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"{connection.title} has the encoding {encoding}, and Torsion needs UTF8")
    # An admin may have created the schema already, for a role that has no right to create it.
    if not connection.rows("SELECT FROM pg_namespace WHERE nspname = 'torsion'"):
        connection.rows("CREATE SCHEMA torsion")
    make_empty_tables(connection)
    connection.rows(_CREATE_LEASE_TABLES.format(format=FORMAT_VERSION))
