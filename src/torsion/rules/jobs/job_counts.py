"""How many jobs each queue and user has."""

from torsion.model.resource_request import RequestGroup


class JobCounts:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], int] = {}

    def add(self, shape: RequestGroup, count: int) -> None:
        counts = self._counts
        for key in ((shape.queue, ""), (shape.queue, shape.user), ("", ""), ("", shape.user)):
            if total := counts.get(key, 0) + count:
                counts[key] = total
            else:
                counts.pop(key, None)

    def of(self, queue: str = "", user: str = "") -> int:
        """An empty queue is the whole server, and an empty user everyone."""
        return self._counts.get((queue, user), 0)
