"""What is known about a record that could not be read, or about a fault in the server's code."""

from msgspec import Struct

_KINDS_OF_A_JOB = ("job", "submission", "script", "run", "progress")


class Damage(Struct, frozen=True):
    """One damaged record or one fault. It is stored so that `torsion doctor` can report it."""

    kind: str  # The kind of record, such as "job", "run", "script" or "queue".
    name: str  # For a job and for all that belongs to a job, it starts with the job's number.
    cause: str
    original: bytes = b""  # The unreadable record, if a substitute takes its place in the store.
    found_at: float = 0.0

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def job_number(self) -> int | None:
        """The number of the job that the record belongs to, if it belongs to one."""
        first_word = self.name.partition(" ")[0]
        if self.kind in _KINDS_OF_A_JOB and first_word.isdecimal():
            return int(first_word)
        return None
