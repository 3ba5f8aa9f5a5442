"""The store on PostgreSQL. Only the holder of the lease can change it."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NoReturn

from torsion.model.changes import Changes, Snapshot
from torsion.store.interface import Source, StoreAway
from torsion.store.leader_lease import LeaderLease
from torsion.store.postgres_connection import BULK_SILENCE_S, PostgresConnection
from torsion.store.postgres_schema import format_of, lease_column, make_empty_tables
from torsion.store.prune import tidying_statements
from torsion.store.queries import StoreQueries
from torsion.store.replaced_contents import Replacements
from torsion.store.rows import Row, Statement, deleted_objects, rows_of
from torsion.store.schema import COLUMNS, FORMAT_VERSION, REPLACED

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


class PostgresStore(StoreQueries):
    def __init__(self, url: str, lease: LeaderLease | None = None) -> None:
        """The tables must be set up. Without a lease that is held, it can only be read."""
        self._url = url
        self._reader = PostgresConnection(url, idle_s=0, why_give_up=self._why_give_up)
        self._writer = PostgresConnection(url, why_give_up=self._why_give_up)
        self._lease, self.title = lease, self._reader.title
        self.epoch = lease.epoch if lease else -1
        self._batch: int | None = None
        self._lost_commits = False
        self._replacements = Replacements(self._rows)

    def leads(self) -> bool:
        return self._lease is not None and self._lease.holds() and not self._lost_commits

    def load(self) -> Snapshot | None:
        self._refuse_in_outage()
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
        self._refuse_in_outage()
        return self._reader.transaction("ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def last_sequence(self) -> int:
        self._refuse_in_outage()
        return lease_column(self._reader, "sequence")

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
        writer = PostgresConnection(self._url, 0, BULK_SILENCE_S, self._why_give_up)
        # The lease's row is taken last, or it could not be renewed meanwhile.
        with closing(writer), writer.transaction():
            make_empty_tables(writer)
            for table, columns in COLUMNS.items():
                query = f"COPY {table} ({', '.join(columns)}) FROM STDIN (FORMAT BINARY)"
                with writer.cursor() as cursor, cursor.copy(query) as copy:
                    copy.set_types([*columns.values()])
                    for rows in source.dump(table):
                        for row in rows:
                            copy.write_row([*map(_storable, row)])
            writer.rows(f"ANALYZE {', '.join(COLUMNS)}")
            query = "UPDATE lease SET format = %s, sequence = %s WHERE epoch = %s RETURNING 1"
            self._fenced(writer.rows(query, (FORMAT_VERSION, source.last_sequence(), self.epoch)))

    def shortage(self) -> str:
        return ""

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _why_give_up(self) -> str:
        if self._lease and not self._lease.holds():
            return "it has not answered, and the lease has run out"
        return ""

    def _refuse_in_outage(self) -> None:
        """Spares the event loop a second wait. The lease's thread finds out when that is over."""
        if self._lease and (outage := self._reader.outage):
            raise StoreAway(outage)

    def _raise_the_fence(self) -> None:
        """It waits for a commit that is in doubt, and shuts out one that is still on its way."""
        last = lease_column(self._writer, "batch")
        if self._batch is not None and last < self._batch:
            self._give_up_after_loss()
        # A frozen backend may run this long after it was given up. Adding one then would make
        # the next batch seem to have been committed.
        query = "UPDATE lease SET batch = greatest(batch, %s) WHERE epoch = %s RETURNING batch"
        self._batch = self._fenced(self._writer.rows(query, (last + 1, self.epoch)))[0][0]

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
        # This writes, because only a write waits until a synchronous standby has the batch too.
        confirm = "UPDATE lease SET batch = batch WHERE epoch = %s RETURNING batch"
        while True:
            try:
                if self._writer.rows(statement, parameters):
                    return
                stored = self._writer.rows(confirm, (self.epoch,))
                break
            except StoreAway:
                if not self.leads():
                    raise
                time.sleep(_RETRY_EVERY_S)
        if self._fenced(stored)[0][0] != batch:
            self._give_up_after_loss()

    def _give_up_after_loss(self) -> NoReturn:
        """The server stands by. As it leads again, it skips the job numbers that it gave out."""
        self._lost_commits = True
        cause = "as after a failover to a standby that was not synchronous"
        raise StoreAway(f"{self.title} has lost its last commits, {cause}")

    def _fenced(self, rows: list[Any]) -> list[Any]:
        if not rows:
            # So this server stands by, and its commands ask again.
            raise StoreAway(f"another server has taken over {self.title}")
        return rows

    def _contains(self, whole: str, part: str) -> str:
        return f"position({part} IN {whole}) > 0"

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        self._refuse_in_outage()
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
