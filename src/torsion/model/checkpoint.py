"""What a job has saved between its runs, and what is left to remove afterwards."""

from msgspec import Struct

from torsion.model.run import Image


class CheckpointProgress(Struct, array_like=True):
    """Of a job, or of one element, from its first checkpoint to its end."""

    number: int
    element: int | None
    images: tuple[Image, ...] = ()  # It restarts from the last.
    places: tuple[tuple[str, bytes], ...] = ()  # Each node and `dir=` that may have been written.
    restart_status: str = ""
    failure: str = ""  # Why it is held, or is tied to the node of its image.
    tied: bool = False

    @property
    def key(self) -> str:
        return f"{self.number} {self.element}"


class PendingDeletion(Struct, frozen=True, array_like=True):
    """Files that a node must remove, as their owner. It is kept until the node says that it has."""

    node: str
    user: str
    job_id: str
    folder: bytes  # The job's `dir=`.
    name: str = ""  # Of one image. Empty for all that the job has there.
    others: tuple[bytes, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.node} {self.job_id} {self.name} {self.folder!r}"
