"""What a TORQUE site's accounting records give to `torsion import`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from torsion.simulator import workload_logs

_HOUR_S = 3600
_LONGEST_MEMORY_S = 400 * 24 * _HOUR_S


class PastUsage:
    def __init__(self) -> None:
        self.is_known = False
        self.next_job_number = 0
        self.dropped: Counter[str] = Counter()  # How many records, by reason.
        self._hours: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
        self._seen: set[int] = set()

    def take(self, lines: Iterable[str]) -> None:
        self.is_known = True
        trace = workload_logs.read_accounting(self._fresh(lines), as_they_ran=True)
        self.dropped += trace.dropped
        now = int(time.time())
        for began_at, run_s, shape in trace.jobs:
            since, until = max(began_at, now - _LONGEST_MEMORY_S), min(began_at + run_s, now)
            used = self._hours[shape.user, shape.group, shape.account, shape.queue]
            for hour in range(since - since % _HOUR_S, until if since < until else 0, _HOUR_S):
                used[hour] += shape.request.slots * (min(until, hour + _HOUR_S) - max(since, hour))

    def usage(self) -> list[tuple[tuple[str, ...], list[tuple[int, int]]]]:
        """Slot-seconds by credentials, then by the hour in which they were used."""
        return [(names, list(used.items())) for names, used in self._hours.items()]

    def _fresh(self, lines: Iterable[str]) -> Iterator[str]:
        """A site may have a day twice, as in a folder and its archive."""
        for line in lines:
            self.next_job_number = max(self.next_job_number, workload_logs.job_number(line) + 1)
            if " end=" in line:
                if (mark := hash(line.rstrip())) in self._seen:
                    self.dropped["already read from another place"] += 1
                    continue
                self._seen.add(mark)
            yield line
