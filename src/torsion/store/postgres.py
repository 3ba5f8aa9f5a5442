"""The store on PostgreSQL. Only the holder of the lease can change it."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from torsion.model.records import Changes, Snapshot
from torsion.store.interface import Source, StoreAway
from torsion.store.lease import Lease
from torsion.store.postgres_link import Link
from torsion.store.postgres_schema import format_of
from torsion.store.reading import Reading
from torsion.store.replacing import Replacements
from torsion.store.rows import Row, Statement, deleted_objects, rows_of
from torsion.store.schema import COLUMNS, REPLACED
from torsion.store.tidying import tidying_statements

_DUMP_PAGE_ROWS = 256
_RETRY_EVERY_S = 0.1
_OLD_ANSWERS = (
    "DELETE FROM answers WHERE ctid = ANY (ARRAY (SELECT ctid FROM"
    " (SELECT ctid, at FROM answers ORDER BY at LIMIT ?) AS oldest WHERE at < ?))"
)
# What a batch deletes is sent like a table's rows: objects, and contents that may now be unused.
_DELETED, _RELEASED = "deleted", "released"
_DELETED_KINDS = {_DELETED: ["text", "text"], _RELEASED: ["bytea"]}
# The statement sees the old records of the jobs whose records it replaces.
_UNUSED = " AND ".join(
    f"NOT EXISTS (SELECT FROM specs WHERE {column} = digest"
    " AND number NOT IN (SELECT number FROM of_specs))"
    for column in ("script", "variables")
)


class PostgresStore(Reading):
    def __init__(self, url: str, lease: Lease | None = None) -> None:
        """The tables must be set up. Without a lease that is held, it can only be read."""
        self._reader, self._writer = Link(url, idle_s=0), Link(url)
        self._lease, self.title = lease, self._reader.title
        self.epoch = lease.epoch if lease else -1
        self._batch: int | None = None
        self._replacements = Replacements(self._rows)

    def leads(self) -> bool:
        return self._lease is not None and self._lease.holds()

    def load(self) -> Snapshot | None:
        self._raise_the_fence()
        return super().load()

    def prepare(self, changes: Changes) -> Callable[[], None]:
        tables = rows_of(changes)
        if deleted := deleted_objects(changes):
            tables[_DELETED] = deleted
        if released := self._replacements.released_by(changes):
            tables[_RELEASED] = released
        tidying = tidying_statements(changes.tidying, _OLD_ANSWERS) if changes.tidying else ()
        return partial(self._commit, tables, list(tidying))

    def one_moment(self) -> AbstractContextManager[None]:
        return self._reader.transaction("ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def last_sequence(self) -> int:
        return int(self._rows("SELECT sequence FROM lease")[0][0])

    def format(self) -> int:
        return format_of(self._reader)

    def dump(self, table: str) -> Iterator[Sequence[Row]]:
        order = " ORDER BY at" * (table == "answers")
        query = f"COPY (SELECT * FROM {table}{order}) TO STDOUT (FORMAT BINARY)"
        with self._reader.cursor() as cursor, cursor.copy(query) as copy:
            copy.set_types([*COLUMNS[table].values()])
            rows = copy.rows()
            while page := list(islice(rows, _DUMP_PAGE_ROWS)):
                yield page

    def fill(self, source: Source) -> None:
        self._replacements = Replacements(self._rows)
        # The lease's row is taken last, or it could not be renewed meanwhile.
        with (writer := self._reader).transaction():
            writer.rows(f"TRUNCATE {', '.join(COLUMNS)}")
            for table, columns in COLUMNS.items():
                query = f"COPY {table} ({', '.join(columns)}) FROM STDIN (FORMAT BINARY)"
                with writer.cursor() as cursor, cursor.copy(query) as copy:
                    copy.set_types([*columns.values()])
                    for rows in source.dump(table):
                        for row in rows:
                            copy.write_row([*map(_storable, row)])
            writer.rows(f"ANALYZE {', '.join(COLUMNS)}")
            query = "UPDATE lease SET sequence = %s WHERE epoch = %s RETURNING 1"
            self._fenced(writer.rows(query, (source.last_sequence(), self.epoch)))

    def shortage(self) -> str:
        return ""

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _raise_the_fence(self) -> None:
        """It waits for a commit that is in doubt, and shuts out one that is still on its way."""
        query = "UPDATE lease SET batch = batch + 1 WHERE epoch = %s RETURNING batch"
        self._batch = self._fenced(self._writer.rows(query, (self.epoch,)))[0][0]

    def _commit(self, tables: dict[str, Sequence[Row]], tidying: list[Statement]) -> None:
        if self._batch is None:
            self._raise_the_fence()
        assert self._batch is not None
        if tables:
            columns = (_column(it) for rows in tables.values() for it in zip(*rows, strict=True))
            counted = len(tables.get("history", ()))
            self._write(
                _statement(*tables), [counted, self.epoch, self._batch, *columns], self._batch + 1
            )
            self._batch += 1
        if tidying:
            with self._writer.transaction():
                for query, parameters in tidying:
                    self._writer.rows(_translated(query), parameters)
                query = "SELECT FROM lease WHERE epoch = %s FOR SHARE"
                self._fenced(self._writer.rows(query, (self.epoch,)))

    def _write(self, statement: str, parameters: list[object], batch: int) -> None:
        """However often it is sent, it takes effect once, so a lost answer does no harm."""
        while True:
            try:
                written = self._writer.rows(statement, parameters) or self._writer.rows(
                    "SELECT FROM lease WHERE epoch = %s AND batch = %s", (self.epoch, batch)
                )
            except StoreAway:
                if not self.leads():
                    raise
                time.sleep(_RETRY_EVERY_S)
            else:
                self._fenced(written)
                return

    def _fenced(self, rows: list[Any]) -> list[Any]:
        if not rows:
            # So this server stands by, and its commands ask again.
            raise StoreAway(f"another server has taken over {self.title}")
        return rows

    def _contains(self, whole: str, part: str) -> str:
        return f"position({part} IN {whole}) > 0"

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        return self._reader.rows(_translated(query), [*map(_storable, parameters)])


@lru_cache(maxsize=512)
def _translated(query: str) -> str:
    return re.sub(r"INDEXED BY \w+", "", query).replace("?", "%s")


@lru_cache(maxsize=256)
def _statement(*tables: str) -> str:
    """A batch is one statement, so no server can freeze in the middle of it."""
    parts = [
        "fence AS (UPDATE lease SET batch = batch + 1, sequence = sequence + n.count"
        " FROM (SELECT %s::int8 AS count) AS n WHERE epoch = %s AND batch = %s"
        " RETURNING sequence - n.count AS last)"
    ]
    for table in tables:
        kinds = _DELETED_KINDS.get(table) or [*COLUMNS[table].values()][table == "history" :]
        names = ", ".join(f"c{position}" for position in range(len(kinds)))
        arrays = ", ".join(f"%b::{kind}[]" for kind in kinds)
        given = f"fence, unnest({arrays}) WITH ORDINALITY AS given ({names}, place)"
        if table == _DELETED:
            change = f"DELETE FROM objects USING {given} WHERE (kind, name) = ({names})"
        elif table == _RELEASED:
            change = f"DELETE FROM contents USING {given} WHERE digest = {names} AND {_UNUSED}"
        else:
            numbered = "last + place, " * (table == "history")
            change = f"INSERT INTO {table} SELECT {numbered}{names} FROM {given}"
        returning = " RETURNING number" if table == "specs" else ""
        parts.append(f"of_{table} AS ({change} {REPLACED.get(table, '')}{returning})")
    return f"WITH {', '.join(parts)} SELECT FROM fence"


def _column(values: tuple[Any, ...]) -> list[Any]:
    return [*map(_storable, values)] if isinstance(values[0], str) else list(values)


def _storable(value: object) -> object:
    """PostgreSQL's text has no NUL."""
    return value.replace("\0", "\\x00") if isinstance(value, str) else value
