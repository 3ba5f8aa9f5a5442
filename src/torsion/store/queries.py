"""The store's reads, which are the same for both databases.

The queries are written for SQLite, and `postgres` translates them. `interface.Store` says what each
public method returns.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from hashlib import sha256
from itertools import starmap
from typing import Any, TypeVar

from msgspec import msgpack

from torsion.model.changes import HistoryEvent, HistoryKind, Pruning, Snapshot
from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobSpec
from torsion.model.run import Run
from torsion.model.scheduler_records import FairshareUsage, Reservation, SchedulerConfig
from torsion.model.settings import ApiToken, Node, Queue, Server, Token
from torsion.model.sister_release import SisterRelease
from torsion.model.sweep import RowBlock
from torsion.model.totals import Credentials, Totals
from torsion.pbs.ids import number_in
from torsion.store import checksums, substitutes
from torsion.store.array_blocks import KIND_PREFIX, ArrayBlocks
from torsion.store.decoding import UNREADABLE, Decoder
from torsion.store.interface import (
    HistoryRow,
    ListedJob,
    SearchFilter,
    StateCount,
    StoreDamaged,
    TotalsKey,
)
from torsion.store.prune import EXPIRED_CLAIMS, EXPIRED_JOBS
from torsion.store.rows import element_key
from torsion.store.schema import (
    BEING_DELETED,
    COLUMNS,
    IS_LIVE_OR_LISTED,
    IS_REMEMBERED,
    LISTED,
    LIVE,
    NO_ELEMENT,
    placeholders,
)
from torsion.store.search_conditions import search_conditions

_LOAD_PAGE_JOBS = 10_000
# At start-up, this many of the latest specs are checked for a missing row in `jobs`.
_CHECKED_SPECS = 100_000
_SELECT_JOB = f"SELECT record FROM jobs WHERE number = ? AND {IS_REMEMBERED}"
# These columns are the arguments of `Decoder.run`.
_SELECT_RUNS = "SELECT number, element, attempt, record FROM runs"
_BY_PRESENT_JOBS = "INDEXED BY present_jobs"
# The end of a listing's WHERE clause. Its parameters are `finished_after` and `lowest`.
_RECENT_IN_ORDER = (
    "(finished_at IS NULL OR finished_at > ?) AND jobs.number >= ? ORDER BY jobs.number"
)
# Without the cast, PostgreSQL would return a sum of integers as a Decimal.
_SUMS_OF_TOTALS = ", ".join(
    f"CAST(sum({name}) AS {COLUMNS['totals'][name]})" for name in Totals._fields
)
_HISTORY_KIND_BY_LETTER = {kind.value: kind for kind in HistoryKind}
_decode_values = checksums.decoder(bytes)

Record = TypeVar("Record")


class StoreQueries:
    """The base class of both stores. A subclass supplies `_rows` and `_contains`."""

    title: str

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        """Runs a query, and returns all its rows."""
        raise NotImplementedError

    def _contains(self, whole: str, part: str) -> str:
        """Returns an SQL condition that holds if the value `part` occurs within `whole`."""
        raise NotImplementedError

    def _value(self, query: str, *parameters: object) -> bytes | None:
        """Runs a query, and returns the first value in its first row, or None if it has no rows."""
        rows = self._rows(query, *parameters)
        return rows[0][0] if rows else None

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._rows, self.array_blocks)

    @cached_property
    def array_blocks(self) -> ArrayBlocks:
        return ArrayBlocks()

    def take_damage(self) -> list[Damage]:
        return self._decoder.take_damage()

    # Loading the store when a server starts.

    def is_empty(self) -> bool:
        return not self._rows("SELECT name FROM objects WHERE kind = 'server'")

    def server(self) -> Server | None:
        unreadable: list[Damage] = []
        servers = self._objects("server", Server, unreadable)
        if unreadable:
            cause = f"the server's own record cannot be read ({unreadable[0].cause})"
            raise StoreDamaged(f"{self.title} is damaged: {cause}")
        return next(iter(servers.values()), None)

    def load(self) -> Snapshot | None:
        server = self.server()
        if server is None:
            return None
        self.array_blocks.reset(self.array_block_names())
        unreadable: list[Damage] = []

        def all_of(kind: str, record_type: type[Record]) -> list[Record]:
            return list(self._objects(kind, record_type, unreadable).values())

        run_rows = self._rows(f"{_SELECT_RUNS} INDEXED BY live_runs WHERE live")
        return Snapshot(
            server,
            all_of("queue", Queue),
            all_of("node", Node),
            all_of("token", Token),
            self._live_jobs(),
            [self._decoder.run(*row) for row in run_rows],
            next(iter(all_of("configuration", SchedulerConfig)), SchedulerConfig()),
            all_of("reservation", Reservation),
            self._objects("ledger", FairshareUsage, unreadable),
            all_of("progress", CheckpointProgress),
            all_of("litter", PendingDeletion),
            all_of("api_token", ApiToken),
            all_of("delivery", Delivery),
            all_of("release", SisterRelease),
            sorted(all_of("damage", Damage), key=lambda damage: damage.found_at),
            unreadable,
            self._missing_runs,
        )

    def array_block_names(self) -> list[tuple[str, str]]:
        """Returns the kind and name of each row that holds a block of an array's ranges."""
        query = f"SELECT kind, name FROM objects WHERE substr(kind, 1, {len(KIND_PREFIX)}) = ?"
        return self._rows(query, KIND_PREFIX)

    def _objects(
        self, kind: str, record_type: type[Record], unreadable: list[Damage]
    ) -> dict[str, Record]:
        """Returns the records of one kind, by name. A damaged one goes to `unreadable` instead."""
        rows = self._rows("SELECT name, record FROM objects WHERE kind = ? ORDER BY name", kind)
        records = {}
        for name, encoded in rows:
            try:
                records[name] = msgpack.decode(encoded, type=record_type)
            except UNREADABLE as error:
                unreadable.append(self._decoder.note_damage(kind, name, error, encoded))
        return records

    def _live_jobs(self) -> Iterator[Job]:
        """Yields the unfinished jobs, and then a substitute for each job whose row is missing."""
        query = (
            f"SELECT number, record FROM jobs {_BY_PRESENT_JOBS} WHERE {IS_LIVE_OR_LISTED}"
            f" AND presence = {LIVE} AND number > ? ORDER BY number LIMIT ?"
        )
        last_number = -1
        while rows := self._rows(query, last_number, _LOAD_PAGE_JOBS):
            for job in starmap(self._decoder.job, rows):
                if job.array:
                    self.array_blocks.note_loaded(job)
                yield job
            last_number = rows[-1][0]
        for number in self._numbers_without_jobs():
            yield self._decoder.missing_job(number)

    def _numbers_without_jobs(self) -> list[int]:
        """Returns the numbers that have a row in `specs` but none in `jobs`.

        Only the latest specs are checked, so that a long history does not slow every start.
        """
        query = (
            "SELECT number FROM specs WHERE number > (SELECT max(number) FROM specs) - ?"
            " AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.number = specs.number) ORDER BY number"
        )
        try:
            return [number for (number,) in self._rows(query, _CHECKED_SPECS)]
        except StoreDamaged:
            return []  # The jobs on the damaged page are set aside when their specs are read.

    def _missing_runs(self, number: int) -> list[Run]:
        """Returns substitutes for an array's unfinished runs whose rows are missing, oldest first.

        It finds those runs by reading the array's whole history.
        """
        same_or_later_run = (
            "other.number = started.number AND other.element = started.element"
            " AND other.attempt >= started.attempt"
        )
        query = (
            "SELECT element, max(attempt), max(at) FROM history AS started"
            f" WHERE number = ? AND happening = '{HistoryKind.STARTED}'"
            f" AND NOT EXISTS (SELECT 1 FROM runs AS other WHERE {same_or_later_run})"
            " AND NOT EXISTS (SELECT 1 FROM history AS other INDEXED BY history_by_element"
            f" WHERE {same_or_later_run} AND other.happening = '{HistoryKind.ENDED}')"
            " GROUP BY element ORDER BY 2"
        )
        try:
            rows = self._rows(query, number)
        except StoreDamaged:
            return []  # The array still counts those runs as lost, but cannot say which they were.
        return [
            substitutes.run_for(number, element, attempt, started_at, "it is missing")
            for element, attempt, started_at in rows
        ]

    # Jobs, by number.

    def job(self, number: int) -> Job | None:
        rows = self._rows(_SELECT_JOB, number)
        return self._decoder.job(number, rows[0][0]) if rows else None

    def jobs(self, numbers: Collection[int]) -> dict[int, tuple[Job, JobSpec]]:
        rows = self._job_column("record", numbers)
        specs = self.specs([number for number, _ in rows])
        return {
            number: (self._decoder.job(number, record), specs[number]) for number, record in rows
        }

    def are_arrays(self, numbers: Collection[int]) -> dict[int, bool]:
        return dict(self._job_column("is_array", numbers))

    def _job_column(self, column: str, numbers: Collection[int]) -> list[tuple[int, Any]]:
        """Returns the number and one other column of each of these jobs that exists."""
        if not numbers:
            return []
        query = (
            f"SELECT number, {column} FROM jobs"
            f" WHERE {IS_REMEMBERED} AND number IN ({placeholders(len(numbers))})"
        )
        return self._rows(query, *numbers)

    def spec(self, number: int) -> JobSpec:
        return self._decoder.read_spec(number)

    def specs(self, numbers: list[int]) -> dict[int, JobSpec]:
        if not numbers:
            return {}
        query = f"SELECT number, record FROM specs WHERE number IN ({placeholders(len(numbers))})"
        try:
            records = dict(self._rows(query, *numbers))
        except StoreDamaged:
            records = {}  # Reading the specs one by one loses only those on the damaged page.
        decoder = self._decoder
        specs = {}
        for number in numbers:
            if number in records:
                specs[number] = decoder.spec(number, records[number])
            else:
                specs[number] = decoder.read_spec(number)
        return specs

    def content(self, digest: bytes) -> bytes:
        content = self._value("SELECT content FROM contents WHERE digest = ?", digest)
        if content is None:
            raise StoreDamaged("it is missing")
        # A database does not notice when bytes within a long value are overwritten.
        if not isinstance(content, bytes) or sha256(content).digest() != digest:
            raise StoreDamaged("it does not match its checksum")
        return content

    def related_jobs(self, number: int, kind: HistoryKind, limit: int) -> list[int]:
        query = (
            "SELECT detail FROM history INDEXED BY history_by_element WHERE number = ?"
            f" AND element = {NO_ELEMENT} AND happening = ? ORDER BY sequence DESC LIMIT ?"
        )
        rows = self._rows(query, number, kind.value, limit)
        return list(dict.fromkeys(number_in(job_id) for (job_id,) in reversed(rows)))

    # The tables of sweeps.

    def row_block(self, table: bytes, row: int) -> RowBlock:
        query = (
            "SELECT first_row, record FROM sweep_rows WHERE table_key = ? AND first_row <= ?"
            " ORDER BY first_row DESC LIMIT 1"
        )
        rows = self._rows(query, table, row)
        if not rows:
            raise StoreDamaged("it is missing")
        first_row, record = rows[0]
        try:
            return RowBlock(table, first_row, _decode_values(record))
        except UNREADABLE as error:
            raise StoreDamaged(str(error)) from None

    def value_count(self, table: bytes) -> int:
        query = "SELECT coalesce(sum(value_count), 0) FROM sweep_rows WHERE table_key = ?"
        return int(self._rows(query, table)[0][0])

    def similar_sweeps(self, fingerprint: bytes, lowest: int, limit: int) -> list[int]:
        query = (
            "SELECT number FROM sweep_claims WHERE fingerprint = ? AND number >= ?"
            " ORDER BY number LIMIT ?"
        )
        return [number for (number,) in self._rows(query, fingerprint, lowest, limit)]

    # Runs.

    def last_run(self, number: int, element: int | None) -> Run | None:
        query = f"{_SELECT_RUNS} WHERE number = ? AND element = ? ORDER BY attempt DESC LIMIT 1"
        rows = self._rows(query, number, element_key(element))
        return self._decoder.run(*rows[0]) if rows else None

    def run(self, number: int, element: int | None, attempt: int) -> Run | None:
        query = f"{_SELECT_RUNS} WHERE number = ? AND element = ? AND attempt = ?"
        rows = self._rows(query, number, element_key(element), attempt)
        return self._decoder.run(*rows[0]) if rows else None

    def attempts(self, number: int, element: int | None, limit: int) -> list[Run]:
        query = f"{_SELECT_RUNS} WHERE number = ? AND element = ? ORDER BY attempt DESC LIMIT ?"
        rows = self._rows(query, number, element_key(element), limit)
        return [self._decoder.run(*row) for row in reversed(rows)]

    def element_runs(self, number: int, lowest: int, highest: int) -> dict[int, Run]:
        return self._last_runs(number, "element BETWEEN ? AND ?", lowest, highest)

    def last_runs(self, number: int, elements: list[int]) -> dict[int, Run]:
        if not elements:
            return {}
        return self._last_runs(number, f"element IN ({placeholders(len(elements))})", *elements)

    def _last_runs(self, number: int, condition: str, *parameters: int) -> dict[int, Run]:
        """Returns the last run of each element that meets the condition."""
        query = f"{_SELECT_RUNS} WHERE number = ? AND {condition} ORDER BY element, attempt"
        # An element's later runs overwrite its earlier runs in the dictionary.
        return {
            element: self._decoder.run(row_number, element, attempt, record)
            for row_number, element, attempt, record in self._rows(query, number, *parameters)
        }

    def elements_maybe_on(self, number: int, lowest: int, highest: int, node: str) -> list[int]:
        query = (
            "SELECT DISTINCT element FROM runs WHERE number = ? AND element BETWEEN ? AND ?"
            f" AND {self._contains('record', '?')} ORDER BY element"
        )
        return [element for (element,) in self._rows(query, number, lowest, highest, node.encode())]

    def started_elements(self, number: int, lowest: int, limit: int, *, live: bool) -> list[int]:
        source = "runs INDEXED BY live_runs WHERE live AND" if live else "runs WHERE"
        query = (
            f"SELECT DISTINCT element FROM {source} number = ? AND element >= ?"
            " ORDER BY element LIMIT ?"
        )
        return [element for (element,) in self._rows(query, number, lowest, limit)]

    # Listings.

    def listed_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        clauses = f"{IS_LIVE_OR_LISTED} AND {_RECENT_IN_ORDER}"
        return self._list_jobs(clauses, [finished_after, lowest], limit, _BY_PRESENT_JOBS)

    def remembered_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        clauses = f"{IS_REMEMBERED} AND {_RECENT_IN_ORDER}"
        return self._list_jobs(clauses, [finished_after, lowest], limit)

    def ended_jobs(
        self, lowest: int, highest: int, finished_after: float, limit: int
    ) -> list[ListedJob]:
        clauses = (
            f"{IS_REMEMBERED} AND (is_array OR state = 'C') AND jobs.number <= ?"
            f" AND {_RECENT_IN_ORDER}"
        )
        return self._list_jobs(clauses, [highest, finished_after, lowest], limit)

    def count_states(self, lowest: int, limit: int) -> list[StateCount]:
        query = (
            "SELECT queue, state, finished_at, array_number, count(*), max(number) FROM"
            " (SELECT queue, state, finished_at, number,"
            " CASE WHEN is_array THEN number END AS array_number"
            f" FROM jobs {_BY_PRESENT_JOBS} WHERE {IS_LIVE_OR_LISTED} AND number >= ?"
            " ORDER BY number LIMIT ?) AS page GROUP BY 1, 2, 3, 4"
        )
        return list(starmap(StateCount, self._rows(query, lowest, limit)))

    def search(
        self, search_filter: SearchFilter, lowest: int, highest: int, limit: int
    ) -> list[ListedJob]:
        only_unfinished = search_filter.states and "C" not in search_filter.states
        conditions = [IS_LIVE_OR_LISTED if only_unfinished else IS_REMEMBERED]
        conditions.append("jobs.number BETWEEN ? AND ?")
        parameters: list[object] = [lowest, highest]
        for condition, values in search_conditions(search_filter, self._contains):
            conditions.append(condition)
            parameters += values
        clauses = f"{' AND '.join(conditions)} ORDER BY jobs.number DESC"
        return self._list_jobs(
            clauses, parameters, limit, _BY_PRESENT_JOBS if only_unfinished else ""
        )

    def number_from(self, lowest: int) -> int | None:
        number = self._rows("SELECT min(number) FROM jobs WHERE number >= ?", lowest)[0][0]
        return None if number is None else int(number)

    def number_up_to(self, highest: int, *, listed: bool = False) -> int | None:
        if listed:
            source = f"jobs {_BY_PRESENT_JOBS} WHERE {IS_LIVE_OR_LISTED} AND"
        else:
            source = "jobs WHERE"
        number = self._rows(f"SELECT max(number) FROM {source} number <= ?", highest)[0][0]
        return None if number is None else int(number)

    def _list_jobs(
        self, clauses: str, parameters: list[object], limit: int, index_hint: str = ""
    ) -> list[ListedJob]:
        """Returns jobs with their names and last runs.

        `clauses` is the part of the query that follows WHERE, including its ORDER BY.
        """
        last_attempt = (
            "CASE WHEN state IN ('R', 'S', 'E', 'C') THEN (SELECT max(attempt) FROM runs"
            f" WHERE runs.number = jobs.number AND element = {NO_ELEMENT}) END"
        )
        query = (
            f"SELECT jobs.number, jobs.record, name, attempt, runs.record FROM jobs {index_hint}"
            " LEFT JOIN specs ON specs.number = jobs.number LEFT JOIN runs ON"
            f" runs.number = jobs.number AND element = {NO_ELEMENT} AND attempt = {last_attempt}"
            f" WHERE {clauses} LIMIT ?"
        )
        try:
            rows = self._rows(query, *parameters, limit)
        except StoreDamaged:
            return self._list_jobs_without_joins(clauses, parameters, limit, index_hint)
        decode_job = self._decoder.job
        decode_run = self._decoder.run
        return [
            ListedJob(
                decode_job(number, job_record),
                substitutes.UNKNOWN if name is None else name,
                None if attempt is None else decode_run(number, NO_ELEMENT, attempt, run_record),
            )
            for number, job_record, name, attempt, run_record in rows
        ]

    def _list_jobs_without_joins(
        self, clauses: str, parameters: list[object], limit: int, index_hint: str
    ) -> list[ListedJob]:
        """Does the work of `_list_jobs`, but reads each job's spec and run separately.

        A damaged page in `specs` or `runs` then affects only the jobs that have rows on that page.
        """
        # The clauses may refer to the column `name`, which `specs` would have supplied.
        query = (
            f"SELECT jobs.number, jobs.record FROM jobs {index_hint},"
            f" (SELECT '' AS name) AS unnamed WHERE {clauses} LIMIT ?"
        )
        listed = []
        for number, record in self._rows(query, *parameters, limit):
            job = self._decoder.job(number, record)
            run = None
            if job.state in "RSEC":
                try:
                    run = self.last_run(number, None)
                except StoreDamaged as error:
                    self._decoder.note_damage("run", number, error)
            listed.append(ListedJob(job, self.spec(number).name, run))
        return listed

    # The history.

    def history(self, after: int, limit: int) -> list[HistoryRow]:
        return self._history("WHERE", after, limit)

    def history_of(
        self, number: int, element: int | None, after: int, limit: int
    ) -> list[HistoryRow]:
        if element is None:
            return self._history("WHERE number = ? AND", number, after, limit)
        where_prefix = (
            f"INDEXED BY history_by_element WHERE number = ? AND element IN (?, {NO_ELEMENT}) AND"
        )
        return self._history(where_prefix, number, element, after, limit)

    def mail_due(self, after: int, limit: int) -> list[HistoryRow]:
        return self._history(f"WHERE happening = '{HistoryKind.MAIL_DUE}' AND", after, limit)

    def _history(self, where_prefix: str, *parameters: int) -> list[HistoryRow]:
        """Returns events with their runs.

        `where_prefix` ends in WHERE or AND. Its parameters are followed by `after` and `limit`.
        """
        # A note does not need its run. Leaving the run out matters for a job on many nodes, whose
        # run is large and which may have a note from each node.
        query = (
            "SELECT sequence, at, happening, number, element, attempt, detail,"
            f" CASE WHEN happening NOT IN ('{HistoryKind.NOTED}', '{HistoryKind.NODE_WARNING}')"
            " THEN (SELECT record FROM runs WHERE runs.number = history.number"
            " AND runs.element = history.element AND runs.attempt = history.attempt) END"
            f" FROM history {where_prefix} sequence > ? ORDER BY sequence LIMIT ?"
        )
        entries = []
        rows = self._rows(query, *parameters)
        for sequence, at, letter, number, stored_element, attempt, detail, run_record in rows:
            kind = _HISTORY_KIND_BY_LETTER.get(letter, HistoryKind.NOTED)
            element = None if stored_element == NO_ELEMENT else stored_element
            event = HistoryEvent(at, kind, number, element, attempt, detail)
            run = None
            if run_record is not None:
                run = self._decoder.run(number, stored_element, attempt, run_record)
            entries.append((sequence, event, run))
        return entries

    # The totals.

    def totals_from(
        self, first: TotalsKey, until: float, limit: int
    ) -> tuple[dict[Credentials, Totals], TotalsKey | None]:
        page = "FROM totals WHERE (period, number) >= (?, ?) AND period < ? ORDER BY period, number"
        parameters = (*first, int(until), limit)
        query = (
            f"SELECT user_name, group_name, account, queue, {_SUMS_OF_TOTALS}"
            f" FROM (SELECT * {page} LIMIT ?) AS page WHERE NOT is_purged GROUP BY 1, 2, 3, 4"
        )
        sums = {Credentials(*row[:4]): Totals(*row[4:]) for row in self._rows(query, *parameters)}
        next_keys = self._rows(f"SELECT period, number {page} LIMIT 1 OFFSET ?", *parameters)
        return sums, next_keys[0] if next_keys else None

    def totals_by_period(self, number: int) -> dict[int, Totals]:
        query = f"SELECT period, {', '.join(Totals._fields)} FROM totals WHERE number = ?"
        return {period: Totals(*sums) for period, *sums in self._rows(query, number)}

    def first_totals_key(self, since: float) -> TotalsKey | None:
        query = "SELECT period, number FROM totals WHERE period >= ? ORDER BY 1, 2 LIMIT 1"
        return next(iter(self._rows(query, int(since))), None)

    # Everything else.

    def has_more_to_prune(self, pruning: Pruning) -> bool:
        query = (
            f"SELECT EXISTS ({EXPIRED_JOBS})"
            f" OR EXISTS (SELECT 1 FROM jobs WHERE presence = {BEING_DELETED})"
            f" OR EXISTS (SELECT 1 FROM jobs WHERE presence = {LISTED} AND finished_at < ?)"
            f" OR EXISTS ({EXPIRED_CLAIMS})"
        )
        cutoffs = (
            pruning.forget_jobs_before,
            pruning.accounted_through,
            pruning.unlist_before,
            pruning.forget_answers_before,
        )
        return bool(self._rows(query, *cutoffs)[0][0])

    def answer(self, user: str, request_id: bytes) -> bytes | None:
        query = "SELECT answer FROM answers WHERE requester = ? AND request_id = ?"
        return self._value(query, user, request_id)

    def cursor(self, name: str) -> bytes | None:
        return self._value("SELECT record FROM objects WHERE kind = 'cursor' AND name = ?", name)

    def authority(self) -> bytes:
        authority = self._value("SELECT record FROM objects WHERE kind = 'authority'")
        if authority is None:
            raise StoreDamaged(f"{self.title} is damaged: the cluster's CA is missing")
        return authority
