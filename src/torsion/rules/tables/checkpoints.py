"""The tables of jobs' checkpoint images, and of the files that nodes have yet to remove."""

from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.rules.tables.base import GroupedTable


class CheckpointTable(GroupedTable[int, int | None, CheckpointProgress]):
    """What unfinished jobs have saved, by job number and then by element."""

    def add(self, progress: CheckpointProgress) -> None:
        self._put(progress.number, progress.element, progress)

    def remove(self, progress: CheckpointProgress) -> None:
        self._discard(progress.number, progress.element)


class PendingDeletionTable(GroupedTable[str, str, PendingDeletion]):
    """The deletions that nodes have not confirmed yet, by node and then by key."""

    def add(self, deletion: PendingDeletion) -> None:
        self._put(deletion.node, deletion.key, deletion)

    def remove(self, deletion: PendingDeletion) -> None:
        self._discard(deletion.node, deletion.key)
