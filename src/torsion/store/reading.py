"""The queries, which both databases take. They are written for SQLite."""

import re
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, TypeVar

from msgspec import msgpack

from torsion.model.delivery import Delivery
from torsion.model.job import Job, Spec
from torsion.model.policy import Configuration, Ledger, Reservation
from torsion.model.progress import Litter, Progress
from torsion.model.records import Entry, Happening, Snapshot, Tidying
from torsion.model.release import Release
from torsion.model.run import Run
from torsion.model.settings import ApiToken, Node, Queue, Server, Token
from torsion.store.interface import Listed, ListedState, Sieve, StoreError, Told
from torsion.store.rows import element_key
from torsion.store.schema import NO_ELEMENT
from torsion.store.tidying import EXPIRED

_LOAD_PAGE_JOBS = 10_000
_FROM = "(finished_at IS NULL OR finished_at > ?) AND jobs.number >= ? ORDER BY jobs.number"

Record = TypeVar("Record")
_decode_job = msgpack.Decoder(Job).decode
_decode_run = msgpack.Decoder(Run).decode
_decode_spec = msgpack.Decoder(Spec).decode
_HAPPENINGS = {happening.value: happening for happening in Happening}


class Reading:
    title: str  # For messages.

    def is_empty(self) -> bool:
        return not self._rows("SELECT name FROM objects WHERE kind = 'server'")

    def server(self) -> Server | None:
        return next(iter(self._objects("server", Server)), None)

    def load(self) -> Snapshot | None:
        if (server := self.server()) is None:
            return None
        runs = self._rows("SELECT record FROM runs INDEXED BY live_runs WHERE live")
        ledgers = self._rows("SELECT name, record FROM objects WHERE kind = 'ledger'")
        return Snapshot(
            server,
            self._objects("queue", Queue),
            self._objects("node", Node),
            self._objects("token", Token),
            self._live_jobs(),
            [_decode_run(record) for (record,) in runs],
            next(iter(self._objects("configuration", Configuration)), Configuration()),
            self._objects("reservation", Reservation),
            {name: msgpack.decode(record, type=Ledger) for name, record in ledgers},
            self._objects("progress", Progress),
            self._objects("litter", Litter),
            self._objects("api_token", ApiToken),
            self._objects("delivery", Delivery),
            self._objects("release", Release),
        )

    def job(self, number: int) -> Job | None:
        record = self._value("SELECT record FROM jobs WHERE number = ? AND presence >= 0", number)
        return None if record is None else _decode_job(record)

    def jobs(self, numbers: Collection[int]) -> dict[int, tuple[Job, Spec]]:
        if not numbers:
            return {}
        query = (
            "SELECT number, jobs.record, specs.record FROM jobs JOIN specs USING (number)"
            f" WHERE presence >= 0 AND number IN ({','.join('?' * len(numbers))})"
        )
        rows = self._rows(query, *numbers)
        return {number: (_decode_job(job), _decode_spec(spec)) for number, job, spec in rows}

    def are_arrays(self, numbers: Collection[int]) -> dict[int, bool]:
        among = ",".join("?" * len(numbers))
        query = f"SELECT number, is_array FROM jobs WHERE presence >= 0 AND number IN ({among})"
        return dict(self._rows(query, *numbers)) if numbers else {}

    def spec(self, number: int) -> Spec:
        return _decode_spec(self._required("SELECT record FROM specs WHERE number = ?", number))

    def content(self, digest: bytes) -> bytes:
        return self._required("SELECT content FROM contents WHERE digest = ?", digest)

    def last_run(self, number: int, element: int | None) -> Run | None:
        query = "SELECT record FROM runs WHERE number = ? AND element = ? ORDER BY attempt DESC"
        record = self._value(f"{query} LIMIT 1", number, element_key(element))
        return None if record is None else _decode_run(record)

    def run(self, number: int, element: int | None, attempt: int) -> Run | None:
        query = "SELECT record FROM runs WHERE number = ? AND element = ? AND attempt = ?"
        record = self._value(query, number, element_key(element), attempt)
        return None if record is None else _decode_run(record)

    def element_runs(self, number: int, lowest: int, highest: int) -> dict[int, Run]:
        query = (
            "SELECT element, record FROM runs WHERE number = ? AND element BETWEEN ? AND ?"
            " ORDER BY element, attempt"
        )
        rows = self._rows(query, number, lowest, highest)
        return {element: _decode_run(record) for element, record in rows}

    def last_runs(self, number: int, elements: list[int]) -> dict[int, Run]:
        if not elements:
            return {}
        query = (
            "SELECT element, record FROM runs WHERE number = ?"
            f" AND element IN ({','.join('?' * len(elements))}) ORDER BY element, attempt"
        )
        return {element: _decode_run(run) for element, run in self._rows(query, number, *elements)}

    def started_elements(self, number: int, lowest: int, limit: int, *, live: bool) -> list[int]:
        source = "runs INDEXED BY live_runs WHERE live AND" if live else "runs WHERE"
        query = f"SELECT DISTINCT element FROM {source} number = ? AND element >= ?"
        rows = self._rows(f"{query} ORDER BY element LIMIT ?", number, lowest, limit)
        return [element for (element,) in rows]

    def specs(self, numbers: list[int]) -> dict[int, Spec]:
        if not numbers:
            return {}
        query = f"SELECT number, record FROM specs WHERE number IN ({','.join('?' * len(numbers))})"
        return {number: _decode_spec(record) for number, record in self._rows(query, *numbers)}

    def listed_jobs(self, lowest: int, finished_after: float, limit: int) -> list[Listed]:
        return self._jobs(
            "INDEXED BY present_jobs", f"presence > 0 AND {_FROM}", finished_after, lowest, limit
        )

    def remembered_jobs(self, lowest: int, finished_after: float, limit: int) -> list[Listed]:
        return self._jobs("", f"presence >= 0 AND {_FROM}", finished_after, lowest, limit)

    def ended_jobs(
        self, lowest: int, highest: int, finished_after: float, limit: int
    ) -> list[Listed]:
        rest = f"presence >= 0 AND (is_array OR state = 'C') AND jobs.number <= ? AND {_FROM}"
        return self._jobs("", rest, highest, finished_after, lowest, limit)

    def search(self, sieve: Sieve, lowest: int, highest: int, limit: int) -> list[Listed]:
        tests = ["presence >= 0 AND jobs.number BETWEEN ? AND ?"]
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
        return self._jobs("", rest, *parameters, limit)

    def number_from(self, lowest: int) -> int | None:
        found = self._rows("SELECT min(number) FROM jobs WHERE number >= ?", lowest)[0][0]
        return None if found is None else int(found)

    def number_up_to(self, highest: int) -> int | None:
        found = self._rows("SELECT max(number) FROM jobs WHERE number <= ?", highest)[0][0]
        return None if found is None else int(found)

    def listed_states(self, lowest: int, limit: int) -> list[ListedState]:
        query = (
            "SELECT number, queue, state, finished_at, is_array FROM jobs INDEXED BY present_jobs"
            " WHERE presence > 0 AND number >= ? ORDER BY number LIMIT ?"
        )
        return self._rows(query, lowest, limit)

    def job_counts(self, finished_after: dict[str, float]) -> dict[tuple[str, str], int]:
        columns, rest = "queue, state, count(*)", "NOT is_array GROUP BY queue, state"
        rows = self._listed_by_queue(columns, rest, finished_after)
        return {(queue, state): count for queue, state, count in rows}

    def listed_arrays(self, finished_after: dict[str, float]) -> list[Job]:
        rows = self._listed_by_queue("record", "is_array", finished_after)
        return [_decode_job(record) for (record,) in rows]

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
        return self._history(f"WHERE happening = '{Happening.MAIL_DUE}' AND", after, limit)

    def is_untidy(self, tidying: Tidying) -> bool:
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
        return self._required("SELECT record FROM objects WHERE kind = ?", "authority")

    def _jobs(self, index: str, rest: str, *parameters: object) -> list[Listed]:
        query = (
            "SELECT jobs.record, name, CASE WHEN state IN ('R', 'S', 'E', 'C') THEN"
            " (SELECT record FROM runs WHERE runs.number = jobs.number"
            f" AND element = {NO_ELEMENT} ORDER BY attempt DESC LIMIT 1) END"
            f" FROM jobs {index} JOIN specs USING (number) WHERE {rest} LIMIT ?"
        )
        return [
            Listed(_decode_job(job), name, run and _decode_run(run))
            for job, name, run in self._rows(query, *parameters)
        ]

    def _listed_by_queue(
        self, columns: str, rest: str, finished_after: dict[str, float]
    ) -> list[Any]:
        cases = " WHEN ? THEN ?" * len(finished_after)
        query = (
            f"SELECT {columns} FROM jobs INDEXED BY present_jobs WHERE presence > 0 AND"
            f" (finished_at IS NULL OR finished_at > CASE queue{cases} ELSE ? END) AND {rest}"
        )
        return self._rows(query, *chain.from_iterable(finished_after.items()), finished_after[""])

    def _history(self, condition: str, *parameters: int) -> list[Told]:
        query = (
            "SELECT sequence, at, happening, number, element, attempt, detail,"
            # A note needs no run, and a wide job's run is large and may have a note for each node.
            f" CASE WHEN happening NOT IN ('{Happening.NOTED}', '{Happening.NODE_SAID}') THEN"
            " (SELECT record FROM runs WHERE runs.number = history.number"
            " AND runs.element = history.element AND runs.attempt = history.attempt) END"
            f" FROM history {condition} sequence > ? ORDER BY sequence LIMIT ?"
        )
        found = []
        rows = self._rows(query, *parameters)
        for sequence, at, letter, number, key, attempt, detail, run in rows:
            element = None if key == NO_ELEMENT else key
            entry = Entry(at, _HAPPENINGS[letter], number, element, attempt, detail)
            found.append((sequence, entry, run and _decode_run(run)))
        return found

    def _live_jobs(self) -> Iterator[Job]:
        query = (
            "SELECT number, record FROM jobs INDEXED BY present_jobs"
            " WHERE presence > 0 AND presence = 2 AND number > ? ORDER BY number LIMIT ?"
        )
        last = -1
        while rows := self._rows(query, last, _LOAD_PAGE_JOBS):
            yield from (_decode_job(record) for _, record in rows)
            last = rows[-1][0]

    def _objects(self, kind: str, record_type: type[Record]) -> list[Record]:
        rows = self._rows("SELECT record FROM objects WHERE kind = ? ORDER BY name", kind)
        return [msgpack.decode(record, type=record_type) for (record,) in rows]

    def _required(self, query: str, key: object) -> bytes:
        value = self._value(query, key)
        if value is None:
            raise StoreError(f"{self.title} is damaged: a record is missing")
        return value

    def _value(self, query: str, *parameters: object) -> bytes | None:
        rows = self._rows(query, *parameters)
        return rows[0][0] if rows else None

    def _contains(self, whole: str, part: str) -> str:
        raise NotImplementedError

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        raise NotImplementedError
