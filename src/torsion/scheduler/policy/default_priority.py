"""The default order: by what starting a job now would save, without starving anyone.

A job's slowdown grows by 1 / runtime for each second that it waits, and it takes slots x runtime
from the others. Runtimes are guessed from its owner's recent jobs. The guess only orders the
queue: plans use walltimes, so a wrong guess delays no reservation.
"""

from math import log2

from torsion.model.resource_request import ResourceRequest
from torsion.scheduler.policy.job_policy import EffectivePolicy

# Urgency comes in bands. Below the first are the jobs of a flood that is giving way.
_FRESH, _SCORED, _TYPICAL, OVERDUE = 1, 100, 700, 1000
# Until a job has waited this long, it overtakes none but by backfill.
FRESH_FOR_S = 300
_SHORTEST_S = 10  # Nobody minds whether a job took one second or ten.
_DEFAULT_HORIZON_S = 2 * 24 * 3600
# A flood is at least so many waiting jobs, which would fill the cluster more than so many times.
_FLOOD_JOBS, _FLOOD_FILLS = 8, 2
_MOST_REMEMBERED, _KEPT_PER_USER = 10_000, 8


class _Runtimes:
    """Moving means of a runtime and its inverse. The last job counts as much as all before it."""

    __slots__ = ("inverse", "mean")

    def __init__(self, seconds: float) -> None:
        self.mean, self.inverse = seconds, 1 / seconds

    def add(self, seconds: float) -> None:
        self.mean, self.inverse = (self.mean + seconds) / 2, (self.inverse + 1 / seconds) / 2


class Owner:
    __slots__ = (
        "by_request",
        "running_slots",
        "runtimes",
        "waiting_jobs",
        "waiting_slots",
        "worth",
    )

    def __init__(self) -> None:
        self.waiting_jobs = self.waiting_slots = self.running_slots = 0
        self.runtimes: _Runtimes | None = None
        self.by_request: dict[ResourceRequest, _Runtimes] = {}
        self.worth: dict[EffectivePolicy, float] = {}


class DefaultPriority:
    def __init__(self) -> None:
        self.owners: dict[str, Owner] = {}
        self.slots = 0
        self.horizon_s = _DEFAULT_HORIZON_S
        # By how many slots floods have lately started more than everyone else.
        self._lead = 0
        self._flooding = 0  # How many users are.
        self._remembered = 0

    def configure(self, slots: int, starvation_s: int) -> None:
        self.slots, self.horizon_s = slots, starvation_s or _DEFAULT_HORIZON_S
        self._flooding = sum(map(self.floods, self.owners.values()))
        for owner in self.owners.values():
            owner.worth.clear()

    def owner(self, user: str) -> Owner:
        return self.owners.get(user) or self.owners.setdefault(user, Owner())

    @property
    def floods_give_way(self) -> bool:
        return self._lead > 0

    def floods(self, owner: Owner) -> bool:
        return owner.waiting_slots > _FLOOD_FILLS * self.slots and owner.waiting_jobs >= _FLOOD_JOBS

    def gives_way(self, terms: EffectivePolicy) -> bool:
        return self._lead > 0 and self.floods(self.owner(terms.user))

    def users_giving_way(self) -> set[str]:
        if self._lead <= 0:
            return set()
        return {user for user, owner in self.owners.items() if self.floods(owner)}

    def note_start(self, terms: EffectivePolicy) -> None:
        """While the job still counts as waiting."""
        lead = self._lead + (terms.slots if self.floods(self.owner(terms.user)) else -terms.slots)
        self._lead = max(-self.slots, min(self.slots, lead)) if self._flooding else 0

    def note_waiting(self, terms: EffectivePolicy, more: int) -> None:
        owner = self.owner(terms.user)
        self._flooding -= self.floods(owner)
        owner.waiting_jobs += more
        owner.waiting_slots += more * terms.slots
        self._flooding += self.floods(owner)

    def note_runtime(self, terms: EffectivePolicy, seconds: float) -> None:
        if self._remembered > _MOST_REMEMBERED:
            self._remembered = 0
            for each in self.owners.values():
                each.by_request = dict(list(each.by_request.items())[-_KEPT_PER_USER:])
        owner, seconds = self.owner(terms.user), max(seconds, _SHORTEST_S)
        owner.runtimes = owner.runtimes or _Runtimes(seconds)
        owner.runtimes.add(seconds)
        alike = owner.by_request.pop(terms.shape.request, None)
        self._remembered += alike is None
        owner.by_request[terms.shape.request] = alike = alike or _Runtimes(seconds)
        alike.add(seconds)
        owner.worth.clear()

    def value(self, terms: EffectivePolicy, wait_s: float) -> float:
        owner = self.owners.get(terms.user) or self.owner(terms.user)
        if wait_s < FRESH_FOR_S:
            urgency = _FRESH + (_SCORED - _FRESH) * wait_s / FRESH_FOR_S
        elif wait_s > self.horizon_s:
            urgency = OVERDUE + wait_s / 3600
        else:
            if (worth := owner.worth.get(terms)) is None:
                worth = owner.worth[terms] = self._worth(terms, owner)
            urgency = _TYPICAL + 10 * (log2(wait_s) + worth)
            urgency = urgency if urgency > _SCORED else _SCORED
        if self._lead > 0 and owner.waiting_slots > self.slots and self.floods(owner):
            # Among floods, the one that holds the least goes first.
            return (1 - owner.running_slots / (self.slots + 1)) / 2 + urgency * 1e-10
        return urgency

    def _worth(self, terms: EffectivePolicy, owner: Owner) -> float:
        """The logarithm of Smith's ratio, with the walltime and the guess sharing its weight."""
        asked_s = max(terms.shape.request.walltime_s or self.horizon_s, _SHORTEST_S)
        anyhow = owner.runtimes or _Runtimes(asked_s / 2)
        alike = owner.by_request.get(terms.shape.request, anyhow)
        mean = min((anyhow.mean + alike.mean) / 2, asked_s)
        inverse = max((anyhow.inverse + alike.inverse) / 2, 1 / asked_s)
        return log2(inverse / mean / asked_s) / 2 - log2(terms.equivalents)
