"""Fairshare: how much each credential has used lately.

Each credential has a *ledger* of its usage in windows of FSINTERVAL, and a window counts for less
as it ages. A running job's usage accrues at a constant rate, so a ledger has to be written only
when a run begins or ends. Usage since the last write is worked out from the rate when it is needed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torsion.model.scheduler_records import Credential, CredentialKind, FairshareUsage
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.value_types import FairshareTarget

EVERYONE = "all"  # The name of the ledger that counts all usage.
# The bounds on how long the shares are used before they are worked out again.
_MIN_FRESH_S = 0.1
_MAX_FRESH_S = 60.0
_ROUNDING = 1e-6

# Another system's usage: the ledgers that it counts toward, when it took place, and its seconds.
ImportedUsage = tuple[tuple[str, ...], int, int]


class FairshareStanding(NamedTuple):
    """One credential's usage, as it is shown to users."""

    credential: Credential | None  # None for everyone together.
    usage: float  # The sum of the windows, after decay.
    windows: list[float]  # Newest first.


class Fairshare:
    """The ledgers of all credentials, and the rates at which they grow."""

    def __init__(self, policy: Policy, ledgers: dict[str, FairshareUsage]) -> None:
        self.ledgers = ledgers
        self.version = 0  # Raised whenever the shares may have changed.
        # By how much the clock may be ahead. No usage is dropped because of that part of its age.
        self.doubted_s = 0.0

        self._policy = policy
        self._rates: dict[str, float] = {}
        self._changed = set[str]()  # The ledgers that have to be stored.
        # Changes of rate within one window are added up here until someone needs the ledgers.
        # For each tuple of ledger names: the sum of the changes, and the sum of each change times
        # how far into the window it came.
        self._pending: dict[tuple[str, ...], tuple[float, float]] = {}
        self._pending_window = 0
        self._pending_until = 0.0
        # A cache of each ledger's decayed usage.
        self._usages: dict[str, float] = {}
        self._usages_at = 0.0
        self._fresh_until = 0.0

    def configure(self, policy: Policy, now: float) -> None:
        """Takes a new policy, and sets every rate to 0. The caller then resumes each run."""
        self._apply_pending()
        for name in self._rates:
            self._accrue(name, now)
        self._policy = policy
        self._rates.clear()
        self._fresh_until = 0.0

    def refresh(self, now: float, cluster_slots: int) -> None:
        """Works the shares out again, if they may have moved by a thousandth."""
        if not self._policy.fairshare or self._usages_at <= now < self._fresh_until:
            return
        self._usages_at = now
        self.version += 1
        self._apply_pending()
        self._usages.clear()
        steady_s = self._usage(EVERYONE) / max(1, cluster_slots) / 1000
        fresh_s = min(max(_MIN_FRESH_S, steady_s), _MAX_FRESH_S)
        next_window = self._window_of(now) + self._policy.window_s
        self._fresh_until = min(now + fresh_s, next_window)

    def change_rate(self, names: tuple[str, ...], change: float, since: float, now: float) -> None:
        """Changes the rate of these ledgers. `since` is before `now` if the news came late."""
        window = self._window_of(now)
        if window != self._pending_window:
            self._apply_pending()
            self._pending_window = window
        if since >= window:
            rate, weighted = self._pending.get(names, (0, 0))
            self._pending[names] = rate + change, weighted + change * (since - window)
            self._pending_until = now
            return
        self._apply_pending()
        for name in names:
            ledger = self._accrue(name, now)
            if since < now:
                self._spread(ledger, change, since, now)
            self._add_rate(name, change)

    def resume(self, names: Iterable[str], rate: float) -> None:
        """Adds the rate of a run that the ledgers have counted up to their last write."""
        for name in names:
            self._add_rate(name, rate)

    def charge(self, names: Iterable[str], seconds: float, now: float) -> None:
        """Adds usage to the present window."""
        self._apply_pending()
        window = self._window_of(now)
        for name in names:
            ledger = self._accrue(name, now)
            self._drop_expired(ledger, now)
            ledger.windows[window] = ledger.windows.get(window, 0) + seconds

    def seed(self, usage: Iterable[ImportedUsage], now: float) -> float:
        """Adds another system's usage, and returns how much of it is recent enough to count.

        A window is only raised to the imported total, so importing twice counts the usage once.
        """
        self._apply_pending()
        totals: Counter[tuple[str, int]] = Counter()
        for names, moment, seconds in usage:
            if self._oldest_window(now) <= moment <= now:
                totals.update({(name, self._window_of(moment)): seconds for name in names})
        for (name, window), total in totals.items():
            windows = self._accrue(name, now).windows
            windows[window] = max(windows.get(window, 0), total)
        self._fresh_until = 0.0
        return sum(total for (name, _), total in totals.items() if name == EVERYONE)

    def share_percent(self, credential: Credential) -> float:
        total = self._usage(EVERYONE)
        return 100 * self._usage(_ledger_name(credential)) / total if total > 0 else 0

    def distance(self, credential: Credential, target: FairshareTarget) -> float:
        """Returns how far the credential's share is below its target."""
        below = target.amount - self.share_percent(credential)
        if self._policy.fairshare.endswith("%"):
            below = below / target.amount if target.amount else 0
        if target.mode == "+":
            return max(0, below)
        if target.mode == "-":
            return min(0, below)
        return below

    def exceeds_cap(self, credential: Credential, target: FairshareTarget) -> bool:
        if target.mode == "%":
            return self.share_percent(credential) > target.amount
        return self._usage(_ledger_name(credential)) > target.amount

    def standings(self, now: float) -> Iterator[FairshareStanding]:
        self._apply_pending()
        for ledger_name in sorted({*self.ledgers, *self._rates}):
            kind, _, name = ledger_name.partition(":")
            credential = Credential(CredentialKind(kind), name) if name else None
            windows = self._windows(ledger_name, now)
            yield FairshareStanding(credential, self._decayed(windows), windows)

    def take_changes(self) -> dict[str, FairshareUsage | None]:
        """Returns the ledgers that have changed since the last call. A deleted one is None."""
        self._apply_pending()
        changed, self._changed = self._changed, set()
        return {name: self.ledgers.get(name) for name in changed}

    def purge(self, now: float) -> None:
        """Deletes the ledgers that have no run, and no usage that still counts."""
        self._apply_pending()
        oldest = self._oldest_window(now - self.doubted_s)
        for name, ledger in list(self.ledgers.items()):
            if ledger.accrued_at < oldest and name not in self._rates:
                del self.ledgers[name]
                self._changed.add(name)

    def _apply_pending(self) -> None:
        window = self._pending_window
        until = self._pending_until
        for names, (rate, weighted) in self._pending.items():
            for name in names:
                ledger = self._accrue(name, until)
                if window not in ledger.windows:
                    self._drop_expired(ledger, until)
                usage = rate * (until - window) - weighted
                ledger.windows[window] = ledger.windows.get(window, 0) + usage
                self._add_rate(name, rate)
        self._pending.clear()

    def _add_rate(self, name: str, change: float) -> None:
        self._rates[name] = rate = self._rates.get(name, 0) + change
        if rate < _ROUNDING:
            del self._rates[name]

    def _usage(self, name: str) -> float:
        if name not in self._usages:
            self._usages[name] = self._decayed(self._windows(name, self._usages_at))
        return self._usages[name]

    def _decayed(self, windows: list[float]) -> float:
        return sum(usage * self._policy.decay**age for age, usage in enumerate(windows))

    def _windows(self, name: str, now: float) -> list[float]:
        """Returns the usage in each window, newest first.

        It works on a copy of the ledger, so that looking needs no commit.
        """
        stored = self.ledgers.get(name) or FairshareUsage(now)
        ledger = FairshareUsage(now, dict(stored.windows))
        self._spread(ledger, self._rates.get(name, 0), stored.accrued_at, now)
        window_s = self._policy.window_s
        windows = [0.0] * self._policy.window_count
        for start, usage in ledger.windows.items():
            if start > now:
                continue  # This usage was counted while the clock was wrong.
            # The start may not be a multiple of the length, if FSINTERVAL has changed since.
            age = max(0, int(now // window_s) - start // window_s)
            if age < len(windows):
                windows[age] += max(0, usage)
        return windows

    def _accrue(self, name: str, now: float) -> FairshareUsage:
        """Writes the usage up to `now` into the ledger, which is created if need be."""
        ledger = self.ledgers.get(name) or self.ledgers.setdefault(name, FairshareUsage(now))
        if now > ledger.accrued_at:
            self._spread(ledger, self._rates.get(name, 0), ledger.accrued_at, now)
            ledger.accrued_at = now
        elif ledger.accrued_at > now + self._policy.window_s:
            ledger.accrued_at = now  # The clock was ahead, and has been put right.
        self._changed.add(name)
        return ledger

    def _spread(self, ledger: FairshareUsage, rate: float, since: float, until: float) -> None:
        """Adds usage at this rate to each window that overlaps the interval."""
        if since >= until or not rate:
            return
        windows = ledger.windows
        window_s = self._policy.window_s
        first = int(since // window_s) * window_s
        if until <= first + window_s and first in windows:
            windows[first] += rate * (until - since)
            return
        for start in range(max(first, self._oldest_window(until)), int(until) + 1, window_s):
            overlap_s = min(until, start + window_s) - max(since, start)
            windows[start] = windows.get(start, 0) + rate * overlap_s
        self._drop_expired(ledger, until)

    def _drop_expired(self, ledger: FairshareUsage, now: float) -> None:
        oldest = self._oldest_window(now - self.doubted_s)
        for expired in [start for start in ledger.windows if start < oldest]:
            del ledger.windows[expired]

    def _window_of(self, moment: float) -> int:
        """Returns the start of the window that contains the moment."""
        return int(moment // self._policy.window_s) * self._policy.window_s

    def _oldest_window(self, now: float) -> int:
        return self._window_of(now) - (self._policy.window_count - 1) * self._policy.window_s


def ledger_names(credentials: Iterable[Credential]) -> tuple[str, ...]:
    """Returns the names of the ledgers that a job with these credentials counts toward."""
    return EVERYONE, *map(_ledger_name, credentials)


def _ledger_name(credential: Credential) -> str:
    return f"{credential.kind._value_}:{credential.name}"
