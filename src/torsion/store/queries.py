"""The queries, which both databases take. They are written for SQLite."""

import re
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
from torsion.store import substitutes
from torsion.store.array_blocks import KIND_PREFIX, ArrayBlocks
from torsion.store.decoding import UNREADABLE, Decoder
from torsion.store.interface import ListedJob, ListedState, SearchFilter, StoreDamaged, Told
from torsion.store.prune import EXPIRED
from torsion.store.rows import element_key
from torsion.store.schema import NO_ELEMENT

_LOAD_PAGE_JOBS = 10_000
_CHECKED_SUBMISSIONS = 100_000
_RUN = "number, element, attempt, record"
_FROM = "(finished_at IS NULL OR finished_at > ?) AND jobs.number >= ? ORDER BY jobs.number"

Record = TypeVar("Record")
_HAPPENINGS = {happening.value: happening for happening in HistoryKind}


class StoreQueries:
    title: str  # For messages.

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._rows, self.array_blocks)

    @cached_property
    def array_blocks(self) -> ArrayBlocks:
        return ArrayBlocks()

    def take_damage(self) -> list[Damage]:
        return self._decoder.take_damage()

    def is_empty(self) -> bool:
        return not self._rows("SELECT name FROM objects WHERE kind = 'server'")

    def server(self) -> Server | None:
        unreadable: list[Damage] = []
        found = self._objects("server", Server, unreadable)
        if unreadable:
            cause = f"the server's own record cannot be read ({unreadable[0].cause})"
            raise StoreDamaged(f"{self.title} is damaged: {cause}")
        return next(iter(found.values()), None)

    def load(self) -> Snapshot | None:
        if (server := self.server()) is None:
            return None
        self.array_blocks.reset(self.array_block_names())
        unreadable: list[Damage] = []

        def all_of(kind: str, record_type: type[Record]) -> list[Record]:
            return list(self._objects(kind, record_type, unreadable).values())

        runs = self._rows(f"SELECT {_RUN} FROM runs INDEXED BY live_runs WHERE live")
        return Snapshot(
            server,
            all_of("queue", Queue),
            all_of("node", Node),
            all_of("token", Token),
            self._live_jobs(),
            [self._decoder.run(*row) for row in runs],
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
        prefix = KIND_PREFIX
        query = f"SELECT kind, name FROM objects WHERE substr(kind, 1, {len(prefix)}) = ?"
        return self._rows(query, prefix)

    def job(self, number: int) -> Job | None:
        rows = self._rows("SELECT record FROM jobs WHERE number = ? AND presence >= 0", number)
        return self._decoder.job(number, rows[0][0]) if rows else None

    def jobs(self, numbers: Collection[int]) -> dict[int, tuple[Job, JobSpec]]:
        if not numbers:
            return {}
        among = ",".join("?" * len(numbers))
        query = f"SELECT number, record FROM jobs WHERE presence >= 0 AND number IN ({among})"
        rows = self._rows(query, *numbers)
        specs = self.specs([number for number, _ in rows])
        return {number: (self._decoder.job(number, job), specs[number]) for number, job in rows}

    def are_arrays(self, numbers: Collection[int]) -> dict[int, bool]:
        among = ",".join("?" * len(numbers))
        query = f"SELECT number, is_array FROM jobs WHERE presence >= 0 AND number IN ({among})"
        return dict(self._rows(query, *numbers)) if numbers else {}

    def spec(self, number: int) -> JobSpec:
        return self._decoder.read_spec(number)

    def content(self, digest: bytes) -> bytes:
        content = self._value("SELECT content FROM contents WHERE digest = ?", digest)
        if content is None:
            raise StoreDamaged("it is missing")
        # A database does not notice when bytes within a long value are overwritten.
        if not isinstance(content, bytes) or sha256(content).digest() != digest:
            raise StoreDamaged("it does not match its checksum")
        return content

    def last_run(self, number: int, element: int | None) -> Run | None:
        query = f"SELECT {_RUN} FROM runs WHERE number = ? AND element = ? ORDER BY attempt DESC"
        rows = self._rows(f"{query} LIMIT 1", number, element_key(element))
        return self._decoder.run(*rows[0]) if rows else None

    def run(self, number: int, element: int | None, attempt: int) -> Run | None:
        query = f"SELECT {_RUN} FROM runs WHERE number = ? AND element = ? AND attempt = ?"
        rows = self._rows(query, number, element_key(element), attempt)
        return self._decoder.run(*rows[0]) if rows else None

    def element_runs(self, number: int, lowest: int, highest: int) -> dict[int, Run]:
        return self._last_runs("BETWEEN ? AND ?", number, lowest, highest)

    def last_runs(self, number: int, elements: list[int]) -> dict[int, Run]:
        if not elements:
            return {}
        return self._last_runs(f"IN ({','.join('?' * len(elements))})", number, *elements)

    def started_elements(self, number: int, lowest: int, limit: int, *, live: bool) -> list[int]:
        source = "runs INDEXED BY live_runs WHERE live AND" if live else "runs WHERE"
        query = f"SELECT DISTINCT element FROM {source} number = ? AND element >= ?"
        rows = self._rows(f"{query} ORDER BY element LIMIT ?", number, lowest, limit)
        return [element for (element,) in rows]

    def specs(self, numbers: list[int]) -> dict[int, JobSpec]:
        if not numbers:
            return {}
        query = f"SELECT number, record FROM specs WHERE number IN ({','.join('?' * len(numbers))})"
        try:
            records = dict(self._rows(query, *numbers))
        except StoreDamaged:
            records = {}  # One by one, only those on the damaged page are lost.
        decoder = self._decoder
        return {
            number: decoder.spec(number, records[number])
            if number in records
            else decoder.read_spec(number)
            for number in numbers
        }

    def listed_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        return self._jobs(
            "INDEXED BY present_jobs", f"presence > 0 AND {_FROM}", finished_after, lowest, limit
        )

    def remembered_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        return self._jobs("", f"presence >= 0 AND {_FROM}", finished_after, lowest, limit)

    def ended_jobs(
        self, lowest: int, highest: int, finished_after: float, limit: int
    ) -> list[ListedJob]:
        rest = f"presence >= 0 AND (is_array OR state = 'C') AND jobs.number <= ? AND {_FROM}"
        return self._jobs("", rest, highest, finished_after, lowest, limit)

    def search(self, sieve: SearchFilter, lowest: int, highest: int, limit: int) -> list[ListedJob]:
        is_unfinished = bool(sieve.states) and "C" not in sieve.states
        tests = [
            "presence > 0" if is_unfinished else "presence >= 0",
            "jobs.number BETWEEN ? AND ?",
        ]
        parameters: list[object] = [lowest, highest]
        if sieve.states:
            tests.append(self._contains("?", "state"))
            parameters.append(sieve.states)
        if sieve.queue:
            tests.append("queue = ?")
            parameters.append(sieve.queue)
        if sieve.user:
            tests.append(self._contains("jobs.record", "?"))
            parameters.append(msgpack.encode(sieve.user))
        if sieve.text:
            # The databases know the case of ASCII alone, so the caller must look at the rest.
            in_name = self._contains("lower(name)", "lower(?)")
            tests.append(f"({in_name} OR {self._contains('jobs.record', '?')})")
            parameters += (
                max(re.findall("[ -~]*", sieve.text), key=len),
                msgpack.encode(sieve.text),
            )
        rest = f"{' AND '.join(tests)} ORDER BY jobs.number DESC"
        return self._jobs(
            "INDEXED BY present_jobs" if is_unfinished else "", rest, *parameters, limit
        )

    def number_from(self, lowest: int) -> int | None:
        found = self._rows("SELECT min(number) FROM jobs WHERE number >= ?", lowest)[0][0]
        return None if found is None else int(found)

    def number_up_to(self, highest: int, *, listed: bool = False) -> int | None:
        source = "jobs INDEXED BY present_jobs WHERE presence > 0 AND" if listed else "jobs WHERE"
        found = self._rows(f"SELECT max(number) FROM {source} number <= ?", highest)[0][0]
        return None if found is None else int(found)

    def listed_states(self, lowest: int, limit: int) -> list[ListedState]:
        query = (
            "SELECT number, queue, state, finished_at, is_array FROM jobs INDEXED BY present_jobs"
            " WHERE presence > 0 AND number >= ? ORDER BY number LIMIT ?"
        )
        return self._rows(query, lowest, limit)

    def history(self, after: int, limit: int) -> list[Told]:
        return self._history("WHERE", after, limit)

    def history_of(self, number: int, element: int | None, after: int, limit: int) -> list[Told]:
        if element is None:
            return self._history("WHERE number = ? AND", number, after, limit)
        condition = (
            f"INDEXED BY history_by_element WHERE number = ? AND element IN (?, {NO_ELEMENT}) AND"
        )
        return self._history(condition, number, element, after, limit)

    def mail_due(self, after: int, limit: int) -> list[Told]:
        return self._history(f"WHERE happening = '{HistoryKind.MAIL_DUE}' AND", after, limit)

    def is_untidy(self, tidying: Pruning) -> bool:
        query = (
            f"SELECT EXISTS ({EXPIRED}) OR EXISTS (SELECT 1 FROM jobs WHERE presence = -1)"
            " OR EXISTS (SELECT 1 FROM jobs WHERE presence = 1 AND finished_at < ?)"
        )
        cutoffs = (tidying.forget_jobs_before, tidying.accounted_through, tidying.unlist_before)
        return bool(self._rows(query, *cutoffs)[0][0])

    def answer(self, user: str, request_id: bytes) -> bytes | None:
        query = "SELECT answer FROM answers WHERE requester = ? AND request_id = ?"
        return self._value(query, user, request_id)

    def cursor(self, name: str) -> bytes | None:
        return self._value("SELECT record FROM objects WHERE kind = 'cursor' AND name = ?", name)

    def authority(self) -> bytes:
        authority = self._value("SELECT record FROM objects WHERE kind = 'authority'")
        if authority is None:
            raise StoreDamaged(f"{self.title} is damaged: the cluster's authority is missing")
        return authority

    def _last_runs(self, which: str, number: int, *parameters: int) -> dict[int, Run]:
        query = f"SELECT {_RUN} FROM runs WHERE number = ? AND element {which}"
        rows = self._rows(f"{query} ORDER BY element, attempt", number, *parameters)
        return {row[1]: self._decoder.run(*row) for row in rows}

    def _jobs(self, index: str, rest: str, *parameters: object) -> list[ListedJob]:
        """The last of the parameters is the most jobs to return."""
        last_attempt = (
            "CASE WHEN state IN ('R', 'S', 'E', 'C') THEN (SELECT max(attempt) FROM runs"
            f" WHERE runs.number = jobs.number AND element = {NO_ELEMENT}) END"
        )
        query = (
            f"SELECT jobs.number, jobs.record, name, attempt, runs.record FROM jobs {index}"
            " LEFT JOIN specs ON specs.number = jobs.number LEFT JOIN runs ON"
            f" runs.number = jobs.number AND element = {NO_ELEMENT} AND attempt = {last_attempt}"
            f" WHERE {rest} LIMIT ?"
        )
        try:
            rows = self._rows(query, *parameters)
        except StoreDamaged:
            return self._jobs_one_by_one(index, rest, *parameters)
        decode_job, decode_run = self._decoder.job, self._decoder.run
        return [
            ListedJob(
                decode_job(number, job),
                substitutes.UNKNOWN if name is None else name,
                None if attempt is None else decode_run(number, NO_ELEMENT, attempt, run),
            )
            for number, job, name, attempt, run in rows
        ]

    def _jobs_one_by_one(self, index: str, rest: str, *parameters: object) -> list[ListedJob]:
        """So that a damaged page of another table costs only the jobs that have rows on it."""
        query = (
            f"SELECT jobs.number, jobs.record FROM jobs {index},"
            f" (SELECT '' AS name) AS unnamed WHERE {rest} LIMIT ?"
        )
        found = []
        for number, record in self._rows(query, *parameters):
            job, run = self._decoder.job(number, record), None
            try:
                run = self.last_run(number, None) if job.state in "RSEC" else None
            except StoreDamaged as error:
                self._decoder.note("run", number, error)
            found.append(ListedJob(job, self.spec(number).name, run))
        return found

    def _history(self, condition: str, *parameters: int) -> list[Told]:
        query = (
            "SELECT sequence, at, happening, number, element, attempt, detail,"
            # A note needs no run, and a wide job's run is large and may have a note for each node.
            f" CASE WHEN happening NOT IN ('{HistoryKind.NOTED}', '{HistoryKind.NODE_SAID}') THEN"
            " (SELECT record FROM runs WHERE runs.number = history.number"
            " AND runs.element = history.element AND runs.attempt = history.attempt) END"
            f" FROM history {condition} sequence > ? ORDER BY sequence LIMIT ?"
        )
        found = []
        rows = self._rows(query, *parameters)
        for sequence, at, letter, number, key, attempt, detail, record in rows:
            element = None if key == NO_ELEMENT else key
            entry = HistoryEvent(
                at, _HAPPENINGS.get(letter, HistoryKind.NOTED), number, element, attempt, detail
            )
            run = None if record is None else self._decoder.run(number, key, attempt, record)
            found.append((sequence, entry, run))
        return found

    def _live_jobs(self) -> Iterator[Job]:
        query = (
            "SELECT number, record FROM jobs INDEXED BY present_jobs"
            " WHERE presence > 0 AND presence = 2 AND number > ? ORDER BY number LIMIT ?"
        )
        last = -1
        while rows := self._rows(query, last, _LOAD_PAGE_JOBS):
            for job in starmap(self._decoder.job, rows):
                if job.array:
                    self.array_blocks.note_loaded(job)
                yield job
            last = rows[-1][0]
        yield from map(self._decoder.missing_job, self._numbers_without_jobs())

    def _missing_runs(self, number: int) -> list[Run]:
        """Of an array's elements, oldest first. It reads all of the array's history."""
        same_or_later = (
            "other.number = started.number AND other.element = started.element"
            " AND other.attempt >= started.attempt"
        )
        query = (
            "SELECT element, max(attempt), max(at) FROM history AS started"
            f" WHERE number = ? AND happening = '{HistoryKind.STARTED}'"
            f" AND NOT EXISTS (SELECT 1 FROM runs AS other WHERE {same_or_later})"
            " AND NOT EXISTS (SELECT 1 FROM history AS other INDEXED BY history_by_element"
            f" WHERE {same_or_later} AND other.happening = '{HistoryKind.ENDED}')"
            " GROUP BY element ORDER BY 2"
        )
        try:
            rows = self._rows(query, number)
        except StoreDamaged:
            return []  # The array still counts them as lost, but cannot tell which they were.
        return [
            substitutes.run_for(number, element, attempt, at, "it is missing")
            for element, attempt, at in rows
        ]

    def _numbers_without_jobs(self) -> list[int]:
        """Of the latest submissions only, so that a long history does not slow every start."""
        query = (
            "SELECT number FROM specs WHERE number > (SELECT max(number) FROM specs) - ?"
            " AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.number = specs.number) ORDER BY number"
        )
        try:
            return [number for (number,) in self._rows(query, _CHECKED_SUBMISSIONS)]
        except StoreDamaged:
            return []  # The jobs on that page are set aside when their submissions are read.

    def _objects(
        self, kind: str, record_type: type[Record], unreadable: list[Damage]
    ) -> dict[str, Record]:
        """By name. Those that cannot be read are added to `unreadable` instead."""
        rows = self._rows("SELECT name, record FROM objects WHERE kind = ? ORDER BY name", kind)
        found = {}
        for name, record in rows:
            try:
                found[name] = msgpack.decode(record, type=record_type)
            except UNREADABLE as error:
                unreadable.append(self._decoder.note(kind, name, error, record))
        return found

    def _value(self, query: str, *parameters: object) -> bytes | None:
        rows = self._rows(query, *parameters)
        return rows[0][0] if rows else None

    def _contains(self, whole: str, part: str) -> str:
        raise NotImplementedError

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        raise NotImplementedError
