"""Standing reservations: which nodes they take, and when. Their times are local."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from math import inf

from torsion.model.scheduler_records import CredentialKind, Reservation
from torsion.scheduler.config.policy import Attributes
from torsion.scheduler.config.value_types import DAY_S, NO_SLOTS, AccessLimit
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.reservations.access import access_lists, tasks_per_node

# Seconds east of UTC, at a given time.
Zone = Callable[[float], int]
_WEEK_S = 7 * DAY_S
_FIRST_DAY = 3  # Day 0 was a Thursday, and Monday is 0.
_SUNDAY = 6
_NO_LIMIT = AccessLimit(0, required=False)


class StandingReservation:
    def __init__(
        self, name: str, attributes: Attributes, partition_of: Callable[[str], str] | None = None
    ) -> None:
        self.name, self._attributes, self._partition_of = name, attributes, partition_of
        self._names_nodes = any(map(attributes.get, ("HOSTLIST", "TASKCOUNT", "NODEFEATURES")))
        self._period = attributes.get("PERIOD", "DAY")
        weekly = self._period == "WEEK"
        self._length_s = _WEEK_S if weekly else DAY_S
        self._days = (_SUNDAY,) if weekly else attributes.get("DAYS", range(7))
        self._from_s = min(attributes.get("STARTTIME", 0), _WEEK_S)
        self._until_s = min(attributes.get("ENDTIME") or self._length_s, 2 * _WEEK_S)
        while self._until_s <= self._from_s:
            self._until_s += self._length_s

    @property
    def depth(self) -> int:
        """How many occurrences are shown."""
        return int(self._attributes.get("DEPTH", 2))

    def why_unused(self, attribute: str) -> str:
        if not self._names_nodes:
            return "it has no HOSTLIST, TASKCOUNT or NODEFEATURES"
        if self._attributes.get("RESOURCES") == NO_SLOTS:
            return "its RESOURCES have no PROCS"
        weekly = ("WSTARTTIME", "WENDTIME")
        unused = {
            "DAY": weekly,
            "WEEK": ("DAYS",),
            "INFINITY": ("DAYS", "STARTTIME", "ENDTIME", "DEPTH", *weekly),
        }
        return f"PERIOD is {self._period}" if attribute in unused[self._period] else ""

    def remark_on(self, attribute: str) -> str:
        is_time = attribute in ("STARTTIME", "ENDTIME") and self._period != "INFINITY"
        if is_time and self._attributes[attribute] > self._length_s:
            period = self._period.lower()
            return f"is beyond the {period}, so it falls in a later {period}"
        return ""

    def tasks_on(self, rooms: NodeNames) -> int:
        """How many it really has."""
        chosen, slots = self.share(rooms)
        if each := self._attributes.get("RESOURCES", 0):
            return int(sum(min(slots, room.slots) // each for room in chosen))
        return len(chosen) * int(self._attributes.get("TPN") or 1)

    def occurrences(self, now: float, zone: Zone, rooms: NodeNames) -> Iterator[Reservation]:
        """For more than a week ahead, so that plans see every gap between them."""
        attributes = self._attributes
        chosen, slots = self.share(rooms)
        nodes = tuple(room.name for room in chosen) if self._names_nodes else ()
        access = access_lists(
            {kind: attributes.get(f"{kind.upper()}LIST", ()) for kind in CredentialKind}
        )
        walltime = attributes.get("MAXTIME", _NO_LIMIT)
        size = attributes.get("PROCLIMIT", _NO_LIMIT)
        spans = [(0.0, inf)] if self._period == "INFINITY" else list(self._spans(now, zone))
        gap_s = max([0.0, *(later[0] - earlier[1] for earlier, later in pairwise(spans))])
        for number, (start, end) in enumerate(_joined(spans) if nodes else ()):
            yield Reservation(
                f"{self.name}.{number}",
                start,
                end if gap_s else inf,
                nodes,
                slots,
                **access,
                longest_walltime_s=walltime.most,
                walltime_required=walltime.required or attributes.get("TIMELOGIC") == "AND",
                most_slots=size.most,
                slots_required=size.required,
                for_preemptees="JOBATTRLIST" in attributes,
                by_name="BYNAME" in attributes.get("FLAGS", ()),
                series=self.name,
                longest_gap_s=gap_s,
            )

    def share(self, rooms: NodeNames) -> tuple[list[NodeResources], int]:
        """Its nodes, and the slots of each, or 0 for all."""
        attributes, per_node = self._attributes, self._attributes.get("TPN")
        if attributes.get("RESOURCES") == NO_SLOTS:
            return [], 0
        found = rooms.matching(
            attributes.get("HOSTLIST") or ("ALL",), attributes.get("NODEFEATURES", ())
        )
        partition = attributes.get("PARTITION", "ALL")
        if self._partition_of and partition not in ("", "ALL"):
            found = [room for room in found if self._partition_of(room.name) == partition]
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
        # An occurrence lasts for at most so many days, counting one for a change of the zone.
        days_back = min(14, self._until_s // DAY_S + 1)
        days_ahead = max(15, self.depth * self._length_s // DAY_S)
        for day in range(today - days_back, today + days_ahead):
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
