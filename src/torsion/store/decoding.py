"""Decoding the stored records of jobs, specs and runs, any of which may be damaged."""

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

# The errors that decoding can raise. A damaged row may hold anything, even a value of another type.
UNREADABLE = (MsgspecError, ValueError, TypeError, RecursionError)
_MAX_NOTED_DAMAGE = 1000
_RUNS_PER_QUERY = 10_000
_COLUMNS_OF_DELETED_JOB = ("", JobState.COMPLETE, False, None)
_decode_job = checksums.decoder(Job)
_decode_run = checksums.decoder(Run, format_3_runs.decode)
_decode_spec = checksums.decoder(JobSpec)
_decode_block = checksums.decoder(Bounds)


class Decoder:
    """Decodes records. If a record is unreadable, it notes the damage and returns a substitute."""

    def __init__(
        self, run_query: Callable[..., list[Any]], blocks: array_blocks.ArrayBlocks
    ) -> None:
        self._run_query = run_query
        self._blocks = blocks
        self._damage: dict[str, Damage] = {}

    def take_damage(self) -> list[Damage]:
        """Returns the damage that has been noted since the last call."""
        damage = self._damage
        self._damage = {}
        return list(damage.values())

    def note_damage(self, kind: str, name: object, cause: object, record: object = b"") -> Damage:
        """Notes that a record is unreadable, and keeps whatever bytes its row held."""
        original = record if type(record) is bytes else b""
        damage = Damage(kind, str(name), str(cause), original)
        if len(self._damage) < _MAX_NOTED_DAMAGE:
            self._damage[damage.key] = damage
        return damage

    def job(self, number: int, record: bytes) -> Job:
        try:
            job = _decode_job(record)
            if job.array and array_blocks.is_split(job.array):
                if later_blocks := self._blocks.committed(number):
                    job.array = array_blocks.joined(job.array, later_blocks)
                else:
                    job = self._read_array_with_blocks(number)
            if job.number != number:
                raise ValueError(f"it says that it is job {job.number}")
        except UNREADABLE as error:
            self.note_damage("job", number, error, record)
            return self._substitute_job(number, str(error))
        return job

    def missing_job(self, number: int) -> Job:
        """Returns a substitute for a job that has a row in `specs`, but none in `jobs`."""
        self.note_damage("job", number, "it is missing")
        spec = self.read_spec(number)
        queue = substitutes.UNKNOWN
        query = "SELECT detail FROM history WHERE number = ? AND happening = ? ORDER BY sequence"
        for (detail,) in self._run_query(query, number, HistoryKind.QUEUED.value):
            queue = detail.removeprefix("queue=")
        row = substitutes.JobRow(
            number,
            queue,
            is_complete=False,
            is_array=bool(spec.array_request),
            created_at=self._first_event_at(number),
            finished_at=None,
        )
        return substitutes.job_for(row, spec, self._runs_of(number), "it is missing")

    def spec(self, number: int, record: bytes) -> JobSpec:
        try:
            return _decode_spec(record)
        except UNREADABLE as error:
            return self._substitute_spec(number, str(error))

    def read_spec(self, number: int) -> JobSpec:
        """Reads and decodes a spec, or returns a substitute if its row is missing or unreadable."""
        try:
            rows = self._run_query("SELECT record FROM specs WHERE number = ?", number)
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
            self.note_damage("run", f"{number} attempt {attempt}", error, record)
            started_at = self._first_event_at(number, attempt)
            return substitutes.run_for(number, element, attempt, started_at, str(error))
        return run

    def _read_array_with_blocks(self, number: int) -> Job:
        """Reads an array's record again, together with its later blocks.

        A single statement reads them all, so that they come from the same commit.
        """
        query = (
            "SELECT '', record FROM jobs WHERE number = ?"
            " UNION ALL SELECT name, record FROM objects WHERE kind = ?"
        )
        records = dict(self._run_query(query, number, array_blocks.kind_for(number)))
        job = _decode_job(records.pop("", b""))
        if job.array:
            blocks = {name: _decode_block(record) for name, record in records.items()}
            job.array = array_blocks.joined(job.array, array_blocks.group_by_set(blocks))
        return job

    def _substitute_job(self, number: int, cause: str) -> Job:
        query = "SELECT queue, state, is_array, finished_at FROM jobs WHERE number = ?"
        rows = self._run_query(query, number)
        queue, state, is_array, finished_at = rows[0] if rows else _COLUMNS_OF_DELETED_JOB
        created_at = self._first_event_at(number)
        is_complete = state == JobState.COMPLETE
        row = substitutes.JobRow(number, queue, is_complete, is_array, created_at, finished_at)
        return substitutes.job_for(row, self.read_spec(number), self._runs_of(number), cause)

    def _substitute_spec(self, number: int, cause: str) -> JobSpec:
        # The record is not kept, because it may hold secrets that a purge must erase.
        self.note_damage("submission", number, cause)
        rows = self._run_query("SELECT record FROM jobs WHERE number = ?", number)
        try:
            user = _decode_job(rows[0][0] if rows else b"").request_group.user
        except UNREADABLE:
            user = "(unknown)"  # No user has this name, so only operators may change the job.
        return substitutes.spec_for(user, cause)

    def _runs_of(self, number: int) -> Iterator[Run]:
        """Yields all of a job's runs, in order of element and attempt."""
        query = (
            "SELECT element, attempt, record FROM runs WHERE number = ?"
            " AND (element, attempt) > (?, ?) ORDER BY element, attempt LIMIT ?"
        )
        last_key = (NO_ELEMENT, -1)
        while rows := self._run_query(query, number, *last_key, _RUNS_PER_QUERY):
            for element_key, attempt, record in rows:
                yield self.run(number, element_key, attempt, record)
            last_key = rows[-1][:2]

    def _first_event_at(self, number: int, attempt: int | None = None) -> float:
        """Returns the time of the first event of a job or of one of its runs, or else 0."""
        condition = "number = ?"
        parameters = [number]
        if attempt is not None:
            condition += " AND attempt = ?"
            parameters.append(attempt)
        query = f"SELECT at FROM history WHERE {condition} ORDER BY sequence LIMIT 1"
        rows = self._run_query(query, *parameters)
        return float(rows[0][0]) if rows else 0.0
