"""Standing reservations (SRCFG): which nodes they take, and when. Their times are local."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from math import inf

from torsion.model.scheduler_records import CredentialKind, Reservation
from torsion.scheduler.config.policy import Attributes
from torsion.scheduler.config.value_types import DAY_S, NO_SLOTS, AccessLimit
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.reservations.access import access_lists, tasks_per_node

# A time zone. It returns the seconds east of UTC at a given time.
Zone = Callable[[float], int]
_Interval = tuple[float, float]

_WEEK_S = 7 * DAY_S
# Weekdays count from Monday, which is 0. Day 0 of Unix time was a Thursday.
_WEEKDAY_OF_DAY_0 = 3
_SUNDAY = 6
_NO_LIMIT = AccessLimit(0, required=False)
_UNUSED_BY_PERIOD = {
    "DAY": ("WSTARTTIME", "WENDTIME"),
    "WEEK": ("DAYS",),
    "INFINITY": ("DAYS", "STARTTIME", "ENDTIME", "DEPTH", "WSTARTTIME", "WENDTIME"),
}


class StandingReservation:
    """One SRCFG section, from which the reservation's occurrences are worked out."""

    def __init__(
        self, name: str, attributes: Attributes, partition_of: Callable[[str], str] | None = None
    ) -> None:
        self.name = name
        self._attributes = attributes
        self._partition_of = partition_of
        self._selects_nodes = any(map(attributes.get, ("HOSTLIST", "TASKCOUNT", "NODEFEATURES")))
        self._period = attributes.get("PERIOD", "DAY")
        is_weekly = self._period == "WEEK"
        self._period_s = _WEEK_S if is_weekly else DAY_S
        # The weekdays on which a period begins, and the occurrence's times from that midnight.
        self._weekdays = (_SUNDAY,) if is_weekly else attributes.get("DAYS", range(7))
        self._start_s = min(attributes.get("STARTTIME", 0), _WEEK_S)
        self._end_s = min(attributes.get("ENDTIME") or self._period_s, 2 * _WEEK_S)
        while self._end_s <= self._start_s:
            self._end_s += self._period_s

    @property
    def depth(self) -> int:
        """How many occurrences are shown."""
        return int(self._attributes.get("DEPTH", 2))

    def why_no_effect(self, attribute: str) -> str:
        """Says why the attribute has no effect, or returns "" if it has one."""
        if not self._selects_nodes:
            return "it has no HOSTLIST, TASKCOUNT or NODEFEATURES"
        if self._attributes.get("RESOURCES") == NO_SLOTS:
            return "its RESOURCES have no PROCS"
        return f"PERIOD is {self._period}" if attribute in _UNUSED_BY_PERIOD[self._period] else ""

    def remark_on(self, attribute: str) -> str:
        """Returns a warning that can follow the attribute's name, or ""."""
        is_time = attribute in ("STARTTIME", "ENDTIME") and self._period != "INFINITY"
        if is_time and self._attributes[attribute] > self._period_s:
            period = self._period.lower()
            return f"is beyond the {period}, so it falls in a later {period}"
        return ""

    def task_count(self, node_names: NodeNames) -> int:
        """Returns how many tasks the reservation really gets on these nodes."""
        nodes, slots = self.nodes_and_slots(node_names)
        if slots_per_task := self._attributes.get("RESOURCES", 0):
            return int(sum(min(slots, node.slots) // slots_per_task for node in nodes))
        return len(nodes) * int(self._attributes.get("TPN") or 1)

    def nodes_and_slots(self, node_names: NodeNames) -> tuple[list[NodeResources], int]:
        """Returns the reserved nodes, and the slots on each, where 0 means all."""
        attributes = self._attributes
        if attributes.get("RESOURCES") == NO_SLOTS:
            return [], 0
        patterns = attributes.get("HOSTLIST") or ("ALL",)
        nodes = node_names.matching(patterns, attributes.get("NODEFEATURES", ()))
        partition = attributes.get("PARTITION", "ALL")
        if self._partition_of and partition not in ("", "ALL"):
            nodes = [node for node in nodes if self._partition_of(node.name) == partition]
        per_node = attributes.get("TPN")
        if tasks := attributes.get("TASKCOUNT"):
            if attributes.get("RESOURCES") and not per_node:
                per_node = tasks_per_node(tasks, len(nodes))
            # It takes the last nodes by name, which jobs are the least likely to be given.
            nodes = nodes[-tasks // (per_node or 1) :]
        return nodes, attributes.get("RESOURCES", 0) * (per_node or 1)

    def occurrences(self, now: float, zone: Zone, node_names: NodeNames) -> Iterator[Reservation]:
        """Yields the occurrences for more than a week ahead, so that plans see every gap."""
        nodes, slots = self.nodes_and_slots(node_names)
        if not nodes or not self._selects_nodes:
            return
        names = tuple(node.name for node in nodes)
        attributes = self._attributes
        lists = {kind: attributes.get(f"{kind.upper()}LIST", ()) for kind in CredentialKind}
        access = access_lists(lists)
        walltime_limit = attributes.get("MAXTIME", _NO_LIMIT)
        slot_limit = attributes.get("PROCLIMIT", _NO_LIMIT)
        intervals = [(0.0, inf)] if self._period == "INFINITY" else self._intervals(now, zone)
        gaps_s = (later[0] - earlier[1] for earlier, later in pairwise(intervals))
        longest_gap_s = max([0.0, *gaps_s])
        for number, (start, end) in enumerate(_merge_touching(intervals)):
            yield Reservation(
                f"{self.name}.{number}",
                start,
                end if longest_gap_s else inf,
                names,
                slots,
                **access,
                max_walltime_s=walltime_limit.maximum,
                walltime_required=walltime_limit.required or attributes.get("TIMELOGIC") == "AND",
                max_slots=slot_limit.maximum,
                slots_required=slot_limit.required,
                for_preemptees="JOBATTRLIST" in attributes,
                by_name="BYNAME" in attributes.get("FLAGS", ()),
                series=self.name,
                longest_gap_s=longest_gap_s,
            )

    def _intervals(self, now: float, zone: Zone) -> list[_Interval]:
        """Returns the start and end of each occurrence that is not over yet."""

        def from_local(local: int) -> float:
            return float(local - zone(local - zone(local)))

        today = int(now + zone(now)) // DAY_S
        # An occurrence lasts for at most this many days, counting one for a change of the zone.
        days_back = min(14, self._end_s // DAY_S + 1)
        days_ahead = max(15, self.depth * self._period_s // DAY_S)
        intervals = []
        for day in range(today - days_back, today + days_ahead):
            if (day + _WEEKDAY_OF_DAY_0) % 7 in self._weekdays:
                end = from_local(day * DAY_S + self._end_s)
                if end > now:
                    intervals.append((from_local(day * DAY_S + self._start_s), end))
        return intervals


def _merge_touching(intervals: list[_Interval]) -> list[_Interval]:
    merged = intervals[:1]
    for start, end in intervals[1:]:
        if start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged
