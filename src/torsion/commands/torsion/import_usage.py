"""Takes past usage and the next job number from accounting records, for `torsion import`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from torsion.simulator import workload_logs

_HOUR_S = 3600
_MAX_USAGE_AGE_S = 400 * 24 * _HOUR_S

_Credentials = tuple[str, str, str, str]  # User, group, account and queue.


class PastUsage:
    """Adds up the slot-seconds of a TORQUE site's finished jobs, by credentials and by hour."""

    def __init__(self) -> None:
        self.has_records = False
        self.next_job_number = 0
        self.dropped: Counter[str] = Counter()  # How many records were left out, by reason.
        self._slot_s_by_hour: dict[_Credentials, Counter[int]] = defaultdict(Counter)
        self._seen_hashes: set[int] = set()

    def add_records(self, lines: Iterable[str]) -> None:
        self.has_records = True
        log = workload_logs.read_accounting(self._without_duplicates(lines), as_they_ran=True)
        self.dropped += log.dropped
        now = int(time.time())
        for began_at, run_s, request_group in log.jobs:
            slot_s_by_hour = self._slot_s_by_hour[
                request_group.user, request_group.group, request_group.account, request_group.queue
            ]
            start = max(began_at, now - _MAX_USAGE_AGE_S)
            end = min(began_at + run_s, now)
            if start >= end:
                continue
            for hour in range(start - start % _HOUR_S, end, _HOUR_S):
                overlap_s = min(end, hour + _HOUR_S) - max(start, hour)
                slot_s_by_hour[hour] += request_group.request.slots * overlap_s

    def hourly_usage(self) -> list[tuple[_Credentials, list[tuple[int, int]]]]:
        """For each set of credentials, the start of each hour and the slot-seconds used in it."""
        return [
            (credentials, list(slot_s_by_hour.items()))
            for credentials, slot_s_by_hour in self._slot_s_by_hour.items()
        ]

    def _without_duplicates(self, lines: Iterable[str]) -> Iterator[str]:
        """Drops end records that were read before, and notes the highest job number.

        A site may have the same day twice, such as in a directory and in its archive.
        """
        for line in lines:
            self.next_job_number = max(self.next_job_number, workload_logs.job_number(line) + 1)
            if " end=" in line:
                line_hash = hash(line.rstrip())
                if line_hash in self._seen_hashes:
                    self.dropped["already read from another place"] += 1
                    continue
                self._seen_hashes.add(line_hash)
            yield line
