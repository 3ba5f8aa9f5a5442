"""Bringing an older store up to this format, in one transaction."""

import sqlite3
from collections.abc import Callable

from msgspec import msgpack

from torsion.model.job import Job, Spec
from torsion.model.run import Run
from torsion.store.schema import FORMAT_VERSION, TABLES


def migrate(database: sqlite3.Connection, version: int) -> None:
    """Version 0 is an empty file. A failure leaves the transaction open, to be rolled back."""
    database.execute("BEGIN IMMEDIATE")
    if version == 0:
        _create(database)
    else:
        for step in _STEPS[version - 1 :]:
            step(database)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    database.execute("COMMIT")


def _create(database: sqlite3.Connection) -> None:
    for statement in TABLES.split(";\n"):
        database.execute(statement)


def _from_1(database: sqlite3.Connection) -> None:
    """Adds what pruning and counting need, and gives each live run its own walltime."""

    def with_walltime(run: bytes, job: bytes) -> bytes:
        record = msgpack.decode(run, type=Run)
        record.walltime_s = msgpack.decode(job, type=Job).shape.request.walltime_s
        return msgpack.encode(record)

    def from_spec(record: bytes, field: str) -> bytes:
        digest: bytes = getattr(msgpack.decode(record, type=Spec), field)
        return digest

    database.create_function("with_walltime", 2, with_walltime)
    database.create_function("from_spec", 2, from_spec)
    database.create_function("is_array", 1, lambda it: bool(msgpack.decode(it, type=Job).array))
    added = {
        **dict.fromkeys(("objects", "contents", "runs", "history", "answers"), ""),
        "jobs": ", is_array(record)",
        "specs": ", from_spec(record, 'script_digest'), from_spec(record, 'variables_digest')",
    }
    for index in ("present_jobs", "lingering_jobs", "live_runs"):
        database.execute(f"DROP INDEX {index}")
    for table in added:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    _create(database)
    for table, columns in added.items():
        database.execute(f"INSERT INTO {table} SELECT *{columns} FROM old_{table}")
        database.execute(f"DROP TABLE old_{table}")
    database.execute(
        "UPDATE runs SET record = with_walltime(record,"
        " (SELECT record FROM jobs WHERE jobs.number = runs.number)) WHERE live"
    )


def _from_2(database: sqlite3.Connection) -> None:
    """The tables stay. An older server must not open the store, for it would overlook images."""


_STEPS: tuple[Callable[[sqlite3.Connection], None], ...] = (_from_1, _from_2)
