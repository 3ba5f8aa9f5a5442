"""Standing reservations: which nodes they take, and when. Their times are local."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from math import inf

from torsion.model.policy import Kind, Reservation
from torsion.scheduler.capacity import Room
from torsion.scheduler.config.policy import Attributes
from torsion.scheduler.config.values import DAY_S
from torsion.scheduler.reservations import access_lists, matching, tasks_per_node

# Seconds east of UTC, at a given time.
Zone = Callable[[float], int]
_WEEK_S = 7 * DAY_S
_FIRST_DAY = 3  # Day 0 was a Thursday, and Monday is 0.
_SUNDAY = 6


class Standing:
    def __init__(self, name: str, attributes: Attributes) -> None:
        self.name, self._attributes = name, attributes
        self._names_nodes = any(map(attributes.get, ("HOSTLIST", "TASKCOUNT", "NODEFEATURES")))
        self._period = attributes.get("PERIOD", "DAY")
        weekly = self._period == "WEEK"
        self._length_s = _WEEK_S if weekly else DAY_S
        self._days = (_SUNDAY,) if weekly else attributes.get("DAYS", range(7))
        self._from_s = attributes.get("STARTTIME", 0)
        self._until_s = attributes.get("ENDTIME") or self._length_s
        beyond = self._from_s >= self._length_s or self._until_s > self._length_s
        if beyond and self._period != "INFINITY":
            raise ValueError(f"STARTTIME or ENDTIME is beyond the {self._period.lower()}")
        if self._until_s <= self._from_s:
            self._until_s += self._length_s

    @property
    def depth(self) -> int:
        """How many occurrences are shown."""
        return int(self._attributes.get("DEPTH", 2))

    def why_unused(self, attribute: str) -> str:
        if not self._names_nodes:
            return "it has no HOSTLIST, TASKCOUNT or NODEFEATURES"
        unused = {"WEEK": ("DAYS",), "INFINITY": ("DAYS", "STARTTIME", "ENDTIME", "DEPTH")}
        return f"PERIOD is {self._period}" * (attribute in unused.get(self._period, ()))

    def tasks_on(self, rooms: Iterable[Room]) -> int:
        """How many it really has."""
        chosen, slots = self._share(rooms)
        if each := self._attributes.get("RESOURCES", 0):
            return int(sum(min(slots, room.slots) // each for room in chosen))
        return len(chosen) * int(self._attributes.get("TPN") or 1)

    def occurrences(self, now: float, zone: Zone, rooms: Iterable[Room]) -> Iterator[Reservation]:
        """For more than a week ahead, so that plans see every gap between them."""
        attributes = self._attributes
        chosen, slots = self._share(rooms)
        nodes = tuple(room.name for room in chosen) if self._names_nodes else ()
        access, last_resort = access_lists(
            {it: attributes.get(f"{it.upper()}LIST", ()) for it in Kind}
        )
        spans = [(0.0, inf)] if self._period == "INFINITY" else list(self._spans(now, zone))
        gap_s = max((later[0] - earlier[1] for earlier, later in pairwise(spans)), default=0.0)
        for number, (start, end) in enumerate(_joined(spans) if nodes else ()):
            yield Reservation(
                f"{self.name}.{number}",
                start,
                end if gap_s else inf,
                nodes,
                slots,
                access,
                last_resort,
                attributes.get("MAXTIME", 0),
                "BYNAME" in attributes.get("FLAGS", ()),
                series=self.name,
                longest_gap_s=gap_s,
            )

    def _share(self, rooms: Iterable[Room]) -> tuple[list[Room], int]:
        """Its nodes, and the slots of each, or 0 for all."""
        attributes, per_node = self._attributes, self._attributes.get("TPN")
        found = matching(
            rooms, attributes.get("HOSTLIST") or ("ALL",), attributes.get("NODEFEATURES", ())
        )
        if tasks := attributes.get("TASKCOUNT"):
            if attributes.get("RESOURCES") and not per_node:
                per_node = tasks_per_node(tasks, len(found))
            # The last by name, which jobs are the least likely to be given.
            found = found[-tasks // (per_node or 1) :]
        return found, attributes.get("RESOURCES", 0) * (per_node or 1)

    def _spans(self, now: float, zone: Zone) -> Iterator[tuple[float, float]]:
        def moment(local: int) -> float:
            return float(local - zone(local - zone(local)))

        today = int(now + zone(now)) // DAY_S
        days_ahead = max(15, self.depth * self._length_s // DAY_S)
        for day in range(today - 14, today + days_ahead):
            if (day + _FIRST_DAY) % 7 in self._days and (
                end := moment(day * DAY_S + self._until_s)
            ) > now:
                yield moment(day * DAY_S + self._from_s), end


def _joined(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    joined = spans[:1]
    for start, end in spans[1:]:
        if start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((start, end))
    return joined
