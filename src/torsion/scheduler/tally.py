"""How many jobs each queue, user and group has."""

from torsion.model.request import Shape


class Tally:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, str], int] = {}

    def add(self, shape: Shape, count: int) -> None:
        counts = self._counts
        for queue in (shape.queue, ""):
            for key in ((queue, "", ""), (queue, shape.user, ""), (queue, "", shape.group)):
                if total := counts.get(key, 0) + count:
                    counts[key] = total
                else:
                    counts.pop(key, None)

    def of(self, queue: str = "", user: str = "", group: str = "") -> int:
        """An empty queue is the whole server. Name a user or a group, not both."""
        return self._counts.get((queue, user, group), 0)
