"""What a job has saved between its runs, and the files that are left to delete afterwards."""

from msgspec import Struct

from torsion.model.run import Image


class CheckpointProgress(Struct, array_like=True):
    """The images of a job or of one element. It exists from the first checkpoint to the end."""

    number: int
    element: int | None
    images: tuple[Image, ...] = ()  # The job restarts from the last one.
    # Each node and `-c dir=` directory in which a run may have written an image.
    places: tuple[tuple[str, bytes], ...] = ()
    restart_status: str = ""  # How the last restart went, for qstat.
    failure: str = ""  # Why the job is held, or why it is tied.
    tied: bool = False  # Whether a failed restart has tied the job to the node of its image.

    @property
    def key(self) -> str:
        return f"{self.number} {self.element}"


class PendingDeletion(Struct, frozen=True, array_like=True):
    """Files that a node must delete, as their owner. It is kept until the node confirms that."""

    node: str
    user: str
    job_id: str
    directory: bytes  # The job's `-c dir=`, or empty for the node's own directory.
    name: str = ""  # The name of one image, or empty for all that the job has in that directory.
    others: tuple[bytes, ...] = ()  # The paths of a TMPDIR and spool files that were left in place.

    @property
    def key(self) -> str:
        return f"{self.node} {self.job_id} {self.name} {self.directory!r}"
