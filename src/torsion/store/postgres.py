"""The store on PostgreSQL, which several servers can share.

Only the server that holds the lease can change the store. Every write is *fenced*: it takes effect
only if the lease's row still has this server's epoch. A batch of changes must also find the number
of the previous batch in that row, so it takes effect once even if it is sent several times.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NoReturn

from torsion.model.changes import Changes, Snapshot
from torsion.store.interface import RowSource, StoreAway
from torsion.store.leader_lease import LeaderLease
from torsion.store.postgres_connection import BULK_SILENCE_S, PostgresConnection
from torsion.store.postgres_schema import format_of, lease_column, make_empty_tables
from torsion.store.prune import pruning_statements
from torsion.store.queries import StoreQueries
from torsion.store.replaced_contents import ReplacedContents
from torsion.store.rows import Row, Statement, deleted_objects, rows_of
from torsion.store.schema import COLUMNS, FORMAT_VERSION, ON_CONFLICT, tables_of_format

_DUMP_PAGE_ROWS = 256
_RETRY_INTERVAL_S = 0.1
_DELETE_OLD_ANSWERS = (
    "DELETE FROM answers WHERE ctid = ANY (ARRAY (SELECT ctid FROM"
    " (SELECT ctid, at FROM answers ORDER BY at LIMIT ?) AS oldest WHERE at < ?))"
)

# A batch sends what it deletes as if it were the rows of two more tables. One has the kinds and
# names of objects, and the other has the digests of contents that may have become unused.
_DELETED_OBJECTS = "deleted"
_RELEASED_CONTENTS = "released"
# The first part of a batch's statement. It has no row if the batch must not take effect. Otherwise
# `last` is the history's last sequence number before the batch.
_FENCE = (
    "fence AS (UPDATE lease SET batch = batch + 1, sequence = sequence + n.count"
    " FROM (SELECT %s::int8 AS count) AS n WHERE epoch = %s AND batch = %s"
    " RETURNING sequence - n.count AS last)"
)
# A statement still sees the old versions of the specs that it replaces, so those must not count.
_CONTENT_IS_UNUSED = (
    "NOT EXISTS (SELECT FROM specs WHERE script = digest"
    " AND number NOT IN (SELECT number FROM of_specs))"
    " AND NOT EXISTS (SELECT FROM specs WHERE variables = digest"
    " AND number NOT IN (SELECT number FROM of_specs))"
)


class PostgresStore(StoreQueries):
    """A store in PostgreSQL. `interface.Store` describes the methods that all stores have."""

    def __init__(self, url: str, lease: LeaderLease | None = None) -> None:
        """The tables must have been set up. Unless `lease` is held, the store is read-only."""
        self._url = url
        self._reader = PostgresConnection(url, idle_timeout_s=0, why_give_up=self._why_give_up)
        self._writer = PostgresConnection(url, why_give_up=self._why_give_up)
        self._lease = lease
        self.title = self._reader.title
        self.epoch = lease.epoch if lease else -1
        # The batch number that the lease's row should have. It is None until it has been read.
        self._last_batch: int | None = None
        self._has_lost_commits = False
        self._replaced_contents = ReplacedContents(self._rows)

    def leads(self) -> bool:
        return self._lease is not None and self._lease.holds() and not self._has_lost_commits

    def shortage(self) -> str:
        return ""

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _why_give_up(self) -> str:
        """Returns a reason to stop waiting for a slow statement, or an empty string."""
        if self._lease and not self._lease.holds():
            return "it has not answered, and the lease has run out"
        return ""

    # Reading.

    def load(self) -> Snapshot | None:
        self._refuse_in_outage()
        self._fence_off_earlier_commits()
        return super().load()

    def one_moment(self) -> AbstractContextManager[None]:
        self._refuse_in_outage()
        return self._reader.transaction("ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def last_sequence(self) -> int:
        self._refuse_in_outage()
        return lease_column(self._reader, "sequence")

    def format(self) -> int:
        """Returns the store's format version."""
        return format_of(self._reader)

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        self._refuse_in_outage()
        return self._reader.rows(_translate(query), list(map(_storable, parameters)))

    def _contains(self, whole: str, part: str) -> str:
        return f"position({part} IN {whole}) > 0"

    def _refuse_in_outage(self) -> None:
        """Fails at once during a known outage, so that the event loop does not wait again.

        The thread that renews the lease finds out when the outage is over.
        """
        if self._lease and (outage := self._reader.outage):
            raise StoreAway(outage)

    # Writing.

    def prepare(self, changes: Changes) -> Callable[[], None]:
        rows_by_table = rows_of(changes)
        if deleted := deleted_objects(changes):
            rows_by_table[_DELETED_OBJECTS] = deleted
        if released := self._replaced_contents.released_by(changes):
            rows_by_table[_RELEASED_CONTENTS] = released
        pruning: list[Statement] = []
        if changes.pruning:
            pruning += pruning_statements(changes.pruning, _DELETE_OLD_ANSWERS)
        return partial(self._commit, rows_by_table, pruning)

    def _commit(self, rows_by_table: dict[str, Sequence[Row]], pruning: list[Statement]) -> None:
        if self._last_batch is None:
            self._fence_off_earlier_commits()
        assert self._last_batch is not None
        if rows_by_table:
            event_count = len(rows_by_table.get("history", ()))
            parameters: list[object] = [event_count, self.epoch, self._last_batch]
            for rows in rows_by_table.values():
                parameters += map(_storable_column, zip(*rows, strict=True))
            self._write_batch(_batch_statement(*rows_by_table), parameters, self._last_batch + 1)
            self._last_batch += 1
        if pruning:
            self._prune(pruning)

    def _write_batch(self, statement: str, parameters: list[object], batch: int) -> None:
        """Sends a batch until its outcome is known. Repeating it after a lost answer is safe."""
        # This is a write, because only a write waits until a synchronous standby has the batch too.
        confirm = "UPDATE lease SET batch = batch WHERE epoch = %s RETURNING batch"
        while True:
            try:
                if self._writer.rows(statement, parameters):
                    return
                # The fence stopped the batch, possibly because an earlier attempt took effect.
                lease_rows = self._writer.rows(confirm, (self.epoch,))
                break
            except StoreAway:
                if not self.leads():
                    raise
                time.sleep(_RETRY_INTERVAL_S)
        self._require_own_epoch(lease_rows)
        if lease_rows[0][0] != batch:
            self._step_down_after_lost_commits()

    def _prune(self, statements: list[Statement]) -> None:
        with self._writer.transaction():
            for query, parameters in statements:
                self._writer.rows(_translate(query), parameters)
            lock_lease = "SELECT FROM lease WHERE epoch = %s FOR SHARE"
            self._require_own_epoch(self._writer.rows(lock_lease, (self.epoch,)))

    def _fence_off_earlier_commits(self) -> None:
        """Skips a batch number, so that no commit whose outcome is unknown can take effect later.

        The update waits for such a commit if it is running, and shuts it out if it has yet to
        arrive.
        """
        stored_batch = lease_column(self._writer, "batch")
        if self._last_batch is not None and stored_batch < self._last_batch:
            self._step_down_after_lost_commits()
        # A frozen backend may run this update long after the server has given up on it. If the
        # update simply added one, a later batch would then seem to have been committed.
        query = "UPDATE lease SET batch = greatest(batch, %s) WHERE epoch = %s RETURNING batch"
        lease_rows = self._writer.rows(query, (stored_batch + 1, self.epoch))
        self._require_own_epoch(lease_rows)
        self._last_batch = lease_rows[0][0]

    def _step_down_after_lost_commits(self) -> NoReturn:
        """Makes the server stand by. When it leads again, it skips the job numbers it gave out."""
        self._has_lost_commits = True
        cause = "as after a failover to a standby that was not synchronous"
        raise StoreAway(f"{self.title} has lost its last commits, {cause}")

    def _require_own_epoch(self, lease_rows: list[Any]) -> None:
        """Checks that a statement with the condition `WHERE epoch = ...` found the lease's row."""
        if not lease_rows:
            # This error makes the server stand by, and makes its clients ask again.
            raise StoreAway(f"another server has taken over {self.title}")

    # Backups and restores.

    def dump(self, table: str) -> Iterator[Sequence[Row]]:
        if table not in tables_of_format(format_of(self._reader)):
            return
        select = f"SELECT * FROM {table}"
        if table == "answers":
            select += " ORDER BY at"  # SQLite's pruning relies on the oldest answers coming first.
        query = f"COPY ({select}) TO STDOUT (FORMAT BINARY)"
        with self._reader.cursor() as cursor, cursor.copy(query) as copy:
            copy.set_types(list(COLUMNS[table].values()))
            rows = copy.rows()
            while page := list(islice(rows, _DUMP_PAGE_ROWS)):
                yield page

    def fill(self, source: RowSource) -> None:
        self._replaced_contents = ReplacedContents(self._rows)
        writer = PostgresConnection(
            self._url,
            idle_timeout_s=0,
            max_silence_s=BULK_SILENCE_S,
            why_give_up=self._why_give_up,
        )
        with closing(writer), writer.transaction():
            make_empty_tables(writer)
            for table in COLUMNS:
                _copy_table(source, table, writer)
            writer.rows(f"ANALYZE {', '.join(COLUMNS)}")
            # The lease's row is locked last, so that the lease can be renewed until now.
            query = "UPDATE lease SET format = %s, sequence = %s WHERE epoch = %s RETURNING 1"
            lease_rows = writer.rows(query, (FORMAT_VERSION, source.last_sequence(), self.epoch))
            self._require_own_epoch(lease_rows)


def _copy_table(source: RowSource, table: str, writer: PostgresConnection) -> None:
    columns = COLUMNS[table]
    query = f"COPY {table} ({', '.join(columns)}) FROM STDIN (FORMAT BINARY)"
    with writer.cursor() as cursor, cursor.copy(query) as copy:
        copy.set_types(list(columns.values()))
        for page in source.dump(table):
            for row in page:
                copy.write_row(list(map(_storable, row)))


@lru_cache(maxsize=512)
def _translate(query: str) -> str:
    """Converts a query that was written for SQLite."""
    return re.sub(r"INDEXED BY \w+", "", query).replace("?", "%s")


@lru_cache(maxsize=256)
def _batch_statement(*tables: str) -> str:
    """Returns the statement that commits a batch that has rows for these tables.

    A batch is a single statement, so that a server cannot freeze in the middle of a transaction.
    The parameters are those of `_FENCE`, followed by an array for each column of each table. The
    statement returns a row only if it took effect.
    """
    parts = [_FENCE]
    for table in tables:
        parts.append(f"of_{table} AS ({_change_to(table)})")
    return f"WITH {', '.join(parts)} SELECT FROM fence"


def _change_to(table: str) -> str:
    """Returns the part of a batch's statement that changes one table."""
    column_types = _sent_column_types(table)
    columns = ", ".join(f"c{index}" for index in range(len(column_types)))
    arrays = ", ".join(f"%b::{column_type}[]" for column_type in column_types)
    # The join with the fence leaves no rows if the fence has none.
    given_rows = f"fence, unnest({arrays}) WITH ORDINALITY AS given ({columns}, place)"
    if table == _DELETED_OBJECTS:
        return f"DELETE FROM objects USING {given_rows} WHERE (kind, name) = ({columns})"
    if table == _RELEASED_CONTENTS:
        condition = f"digest = {columns} AND {_CONTENT_IS_UNUSED}"
        return f"DELETE FROM contents USING {given_rows} WHERE {condition}"
    values = columns
    if table == "history":
        values = f"last + place, {columns}"  # The sum is the event's sequence number.
    insert = f"INSERT INTO {table} SELECT {values} FROM {given_rows} {ON_CONFLICT.get(table, '')}"
    if table == "specs":
        insert += " RETURNING number"  # `_CONTENT_IS_UNUSED` needs these numbers.
    return insert


def _sent_column_types(table: str) -> list[str]:
    """Returns the types of the columns that a batch sends for one table."""
    if table == _DELETED_OBJECTS:
        return ["text", "text"]
    if table == _RELEASED_CONTENTS:
        return ["bytea"]
    column_types = list(COLUMNS[table].values())
    if table == "history":
        return column_types[1:]  # The statement supplies the sequence number.
    return column_types


def _storable_column(values: tuple[Any, ...]) -> list[Any]:
    if isinstance(values[0], str):
        return list(map(_storable, values))
    return list(values)


def _storable(value: object) -> object:
    """Escapes any NUL in a string, because PostgreSQL's text cannot hold one."""
    return value.replace("\0", "\\x00") if isinstance(value, str) else value
