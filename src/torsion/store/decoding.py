"""Turning rows into records. One that cannot be read is noted, and a substitute stands for it."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import MsgspecError

from torsion.model.changes import HistoryKind
from torsion.model.damage import Damage
from torsion.model.job import Job, JobSpec, JobState
from torsion.model.ranges import Bounds
from torsion.model.run import Run
from torsion.store import array_blocks, checksums, format_3_runs, substitutes
from torsion.store.interface import StoreDamaged
from torsion.store.schema import NO_ELEMENT

# A row may hold anything, also a value that is not bytes at all.
UNREADABLE = (MsgspecError, ValueError, TypeError, RecursionError)
_MOST_NOTED = 1000
_RUNS_PER_QUERY = 10_000
_decode_job = checksums.decoder(Job)
_decode_run = checksums.decoder(Run, format_3_runs.decode)
_decode_spec = checksums.decoder(JobSpec)
_decode_block = checksums.decoder(Bounds)


class Decoder:
    def __init__(self, rows: Callable[..., list[Any]], blocks: array_blocks.ArrayBlocks) -> None:
        self._rows, self._blocks = rows, blocks
        self._noted: dict[str, Damage] = {}

    def take_damage(self) -> list[Damage]:
        noted, self._noted = self._noted, {}
        return list(noted.values())

    def note(self, kind: str, name: object, cause: object, original: object = b"") -> Damage:
        damage = Damage(kind, str(name), str(cause), original if type(original) is bytes else b"")
        if len(self._noted) < _MOST_NOTED:
            self._noted[damage.key] = damage
        return damage

    def job(self, number: int, record: bytes) -> Job:
        try:
            job = _decode_job(record)
            if job.array and array_blocks.is_split(job.array):
                if known := self._blocks.committed(number):
                    job.array = array_blocks.joined(job.array, known)
                else:
                    job = self._whole_array(number)
            if job.number != number:
                raise ValueError(f"it says that it is job {job.number}")
        except UNREADABLE as error:
            self.note("job", number, error, record)
            return self._substitute_job(number, str(error))
        return job

    def missing_job(self, number: int) -> Job:
        """For one of which the submission is left, but not even the row."""
        self.note("job", number, "it is missing")
        spec, queue = self.read_spec(number), substitutes.UNKNOWN
        query = "SELECT detail FROM history WHERE number = ? AND happening = ? ORDER BY sequence"
        for (detail,) in self._rows(query, number, HistoryKind.QUEUED.value):
            queue = detail.removeprefix("queue=")
        is_array, created_at = bool(spec.array_request), self._first_event_at(number)
        row = substitutes.JobRow(number, queue, False, is_array, created_at, None)
        return substitutes.job_for(row, spec, self._runs_of(number), "it is missing")

    def spec(self, number: int, record: bytes) -> JobSpec:
        try:
            return _decode_spec(record)
        except UNREADABLE as error:
            return self._substitute_spec(number, str(error))

    def read_spec(self, number: int) -> JobSpec:
        """Also if its row is missing, or is on a damaged page."""
        try:
            rows = self._rows("SELECT record FROM specs WHERE number = ?", number)
        except StoreDamaged as error:
            return self._substitute_spec(number, str(error))
        if not rows:
            return self._substitute_spec(number, "it is missing")
        return self.spec(number, rows[0][0])

    def run(self, number: int, element_key: int, attempt: int, record: bytes) -> Run:
        element = None if element_key == NO_ELEMENT else element_key
        try:
            run = _decode_run(record)
            if (run.number, run.element, run.attempt) != (number, element, attempt):
                raise ValueError("it says that it is another run")
        except UNREADABLE as error:
            self.note("run", f"{number} attempt {attempt}", error, record)
            at = self._first_event_at(number, attempt)
            return substitutes.run_for(number, element, attempt, at, str(error))
        return run

    def _whole_array(self, number: int) -> Job:
        """One statement reads the record again with its blocks, so all are of the same commit."""
        query = (
            "SELECT '', record FROM jobs WHERE number = ?"
            " UNION ALL SELECT name, record FROM objects WHERE kind = ?"
        )
        rows = dict(self._rows(query, number, array_blocks.kind_for(number)))
        job = _decode_job(rows.pop("", b""))
        if job.array:
            blocks = {name: _decode_block(record) for name, record in rows.items()}
            job.array = array_blocks.joined(job.array, array_blocks.by_set(blocks))
        return job

    def _substitute_job(self, number: int, cause: str) -> Job:
        query = "SELECT queue, state, is_array, finished_at FROM jobs WHERE number = ?"
        rows = self._rows(query, number) or [("", JobState.COMPLETE, False, None)]
        queue, state, is_array, finished_at = rows[0]
        created_at = self._first_event_at(number)
        row = substitutes.JobRow(
            number, queue, state == JobState.COMPLETE, is_array, created_at, finished_at
        )
        return substitutes.job_for(row, self.read_spec(number), self._runs_of(number), cause)

    def _substitute_spec(self, number: int, cause: str) -> JobSpec:
        # The record is not kept, because it may hold secrets that a purge must erase.
        self.note("submission", number, cause)
        rows = self._rows("SELECT record FROM jobs WHERE number = ?", number)
        try:
            user = _decode_job(rows[0][0] if rows else b"").shape.user
        except UNREADABLE:
            user = "(unknown)"  # No user has this name, so only operators may change the job.
        return substitutes.spec_for(user, cause)

    def _runs_of(self, number: int) -> Iterator[Run]:
        query = (
            "SELECT element, attempt, record FROM runs WHERE number = ?"
            " AND (element, attempt) > (?, ?) ORDER BY element, attempt LIMIT ?"
        )
        last = (NO_ELEMENT, -1)
        while rows := self._rows(query, number, *last, _RUNS_PER_QUERY):
            yield from (self.run(number, *row) for row in rows)
            last = rows[-1][:2]

    def _first_event_at(self, number: int, attempt: int | None = None) -> float:
        of_run, parameters = ("", []) if attempt is None else ("AND attempt = ?", [attempt])
        query = f"SELECT at FROM history WHERE number = ? {of_run} ORDER BY sequence LIMIT 1"
        rows = self._rows(query, number, *parameters)
        return float(rows[0][0]) if rows else 0.0
