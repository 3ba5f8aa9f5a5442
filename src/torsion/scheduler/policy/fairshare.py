"""How much each credential has used lately, in windows that count for less as they age."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torsion.model.scheduler_records import Credential, CredentialKind, FairshareUsage
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.value_types import FairshareTarget

EVERYONE = "all"
_FRESH_FOR_S = (0.1, 60.0)


class FairshareStanding(NamedTuple):
    holder: Credential | None  # None for everyone together.
    usage: float  # With its decay.
    windows: list[float]  # Newest first.


class Fairshare:
    """Usage accrues at a rate, so that a ledger changes only when a run begins or ends."""

    def __init__(self, policy: Policy, ledgers: dict[str, FairshareUsage]) -> None:
        self.ledgers = ledgers
        self._changed = set[str]()
        # Changes of rate within one window, added up until someone needs the ledgers: by their
        # names, the sum of the changes, and that of each times how far into the window it came.
        self._pending: dict[tuple[str, ...], tuple[float, float]] = {}
        self._pending_window, self._pending_until = 0, 0.0
        self._rates: dict[str, float] = {}
        self._usages: dict[str, float] = {}
        self._policy, self._now, self._fresh_until = policy, 0.0, 0.0
        self.edition = 0  # Raised whenever shares may have changed.
        # By how much the clock's reading is in doubt. No usage is forgotten because of that part.
        self.doubted_s = 0.0

    def configure(self, policy: Policy, now: float) -> None:
        """Every rate is 0 again."""
        self._settle()
        for name in self._rates:
            self._accrue(name, now)
        self._policy = policy
        self._rates.clear()
        self._fresh_until = 0.0

    def catch_up(self, now: float, slots: int) -> None:
        """Shares are worked out again once they may have moved by a thousandth."""
        if self._policy.fairshare and not self._now <= now < self._fresh_until:
            self._now, self.edition = now, self.edition + 1
            self._settle()
            self._usages.clear()
            steady_s = self._usage(EVERYONE) / max(1, slots) / 1000
            next_window = self._window_of(now) + self._policy.window_s
            self._fresh_until = min(
                now + min(max(_FRESH_FOR_S[0], steady_s), _FRESH_FOR_S[1]), next_window
            )

    def change_rate(self, names: tuple[str, ...], change: float, since: float, now: float) -> None:
        """`since` is before `now` when the news came late."""
        if (window := self._window_of(now)) != self._pending_window:
            self._settle()
            self._pending_window = window
        if since >= window:
            rate, weighted = self._pending.get(names, (0, 0))
            self._pending[names] = rate + change, weighted + change * (since - window)
            self._pending_until = now
            return
        self._settle()
        for name in names:
            ledger = self._accrue(name, now)
            if since < now:
                self._spread(ledger, change, since, now)
            self._add_rate(name, change)

    def resume(self, names: Iterable[str], rate: float) -> None:
        """For a run that its ledgers have counted up to when they were last written."""
        for name in names:
            self._add_rate(name, rate)

    def charge(self, names: Iterable[str], seconds: float, now: float) -> None:
        self._settle()
        for name in names:
            ledger, start = self._accrue(name, now), self._window_of(now)
            self._drop_expired(ledger, now)
            ledger.windows[start] = ledger.windows.get(start, 0) + seconds

    def seed(self, usage: Iterable[tuple[tuple[str, ...], int, int]], now: float) -> float:
        """Another system's usage, each as names, a time and seconds. Returns how much is recent.

        A window is only raised to its total, so that the same usage twice counts once.
        """
        self._settle()
        totals: Counter[tuple[str, int]] = Counter()
        for names, moment, seconds in usage:
            if self._oldest(now) <= moment <= now:
                totals.update({(name, self._window_of(moment)): seconds for name in names})
        for (name, start), total in totals.items():
            windows = self._accrue(name, now).windows
            windows[start] = max(windows.get(start, 0), total)
        self._fresh_until = 0.0
        return sum(total for (name, _), total in totals.items() if name == EVERYONE)

    def share(self, holder: Credential) -> float:
        """In per cent."""
        total = self._usage(EVERYONE)
        return 100 * self._usage(_name(holder)) / total if total > 0 else 0

    def distance(self, holder: Credential, target: FairshareTarget) -> float:
        """How far it is below its target."""
        below = target.amount - self.share(holder)
        if self._policy.fairshare.endswith("%"):
            below = below / target.amount if target.amount else 0
        return (
            max(0, below) if target.mode == "+" else min(0, below) if target.mode == "-" else below
        )

    def passes_cap(self, holder: Credential, target: FairshareTarget) -> bool:
        used = self.share(holder) if target.mode == "%" else self._usage(_name(holder))
        return used > target.amount

    def standings(self, now: float) -> Iterator[FairshareStanding]:
        self._settle()
        for name in sorted({*self.ledgers, *self._rates}):
            kind, _, rest = name.partition(":")
            windows = self._windows(name, now)
            yield FairshareStanding(
                Credential(CredentialKind(kind), rest) if rest else None,
                self._decayed(windows),
                windows,
            )

    def take_changes(self) -> dict[str, FairshareUsage | None]:
        self._settle()
        changed, self._changed = self._changed, set()
        return {name: self.ledgers.get(name) for name in changed}

    def forget_idle(self, now: float) -> None:
        self._settle()
        oldest = self._oldest(now - self.doubted_s)
        for name, ledger in list(self.ledgers.items()):
            if ledger.accrued_at < oldest and name not in self._rates:
                del self.ledgers[name]
                self._changed.add(name)

    def _settle(self) -> None:
        window, until = self._pending_window, self._pending_until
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
        if rate < 1e-6:
            del self._rates[name]

    def _usage(self, name: str) -> float:
        if name not in self._usages:
            self._usages[name] = self._decayed(self._windows(name, self._now))
        return self._usages[name]

    def _decayed(self, windows: list[float]) -> float:
        return sum(usage * self._policy.decay**age for age, usage in enumerate(windows))

    def _windows(self, name: str, now: float) -> list[float]:
        """Changes nothing, so that looking needs no commit."""
        policy, stored = self._policy, self.ledgers.get(name) or FairshareUsage(now)
        ledger = FairshareUsage(now, dict(stored.windows))
        self._spread(ledger, self._rates.get(name, 0), stored.accrued_at, now)
        windows = [0.0] * policy.windows
        for start, usage in ledger.windows.items():
            if start > now:
                continue  # It was counted while the clock was wrong.
            # Its start may be off the grid, if FSINTERVAL has changed since.
            if (age := max(0, int(now // policy.window_s) - start // policy.window_s)) < len(
                windows
            ):
                windows[age] += max(0, usage)
        return windows

    def _accrue(self, name: str, now: float) -> FairshareUsage:
        ledger = self.ledgers.get(name) or self.ledgers.setdefault(name, FairshareUsage(now))
        if now > ledger.accrued_at:
            self._spread(ledger, self._rates.get(name, 0), ledger.accrued_at, now)
            ledger.accrued_at = now
        elif ledger.accrued_at > now + self._policy.window_s:
            ledger.accrued_at = now  # The clock has been put right.
        self._changed.add(name)
        return ledger

    def _spread(self, ledger: FairshareUsage, rate: float, since: float, until: float) -> None:
        windows, length_s = ledger.windows, self._policy.window_s
        if since < until and rate:
            start = int(since // length_s) * length_s
            if until <= start + length_s and start in windows:
                windows[start] += rate * (until - since)
                return
            oldest = self._oldest(until)
            for each in range(max(start, oldest), int(until) + 1, length_s):
                overlap_s = min(until, each + length_s) - max(since, each)
                windows[each] = windows.get(each, 0) + rate * overlap_s
            self._drop_expired(ledger, until)

    def _drop_expired(self, ledger: FairshareUsage, now: float) -> None:
        oldest = self._oldest(now - self.doubted_s)
        for expired in [start for start in ledger.windows if start < oldest]:
            del ledger.windows[expired]

    def _window_of(self, moment: float) -> int:
        return int(moment // self._policy.window_s) * self._policy.window_s

    def _oldest(self, now: float) -> int:
        return self._window_of(now) - (self._policy.windows - 1) * self._policy.window_s


def _name(holder: Credential) -> str:
    return f"{holder.kind._value_}:{holder.name}"


def ledger_names(holders: Iterable[Credential]) -> tuple[str, ...]:
    return EVERYONE, *map(_name, holders)
