"""What is known of a record that could not be read, or of a fault in the server's own code."""

from msgspec import Struct


class Damage(Struct, frozen=True):
    kind: str  # Of the record, such as "job", "run", "script" or "queue".
    name: str  # For a job and all that belongs to it, the job's number comes first.
    cause: str
    original: bytes = b""  # The unreadable record, if a substitute takes its place in the store.
    found_at: float = 0.0

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def job_number(self) -> int | None:
        first_word = self.name.partition(" ")[0]
        is_of_job = self.kind in ("job", "submission", "script", "run", "progress")
        return int(first_word) if is_of_job and first_word.isdecimal() else None
