"""Urgency: the priority factor that orders jobs when the site has set no policy of its own.

The aim is the least mean slowdown, without starving any job. A job's slowdown grows by 1 / runtime
for each second that it waits, and running it takes slots x runtime from the other jobs. So jobs
that are short and narrow, and have waited long, go first. Runtimes are estimated from the owner's
recent jobs. The estimate only orders the queue. Plans use walltimes, so a wrong estimate delays no
backfill reservation.

A *bulk submitter* is a user whose waiting jobs would fill the cluster more than twice. Whenever
bulk submitters have lately started more slots than everyone else, their jobs give way to others.

Urgency comes in bands:

    below 1       jobs of bulk submitters who are giving way
    1 to 100      jobs that have waited less than five minutes, oldest first
    100 to 1000   other jobs, by their score
    over 1000     jobs that have waited longer than STARVATIONTIME, oldest first
"""

from math import log2

from torsion.model.resource_request import ResourceRequest
from torsion.scheduler.policy.job_policy import EffectivePolicy

_MIN_FRESH_URGENCY = 1
_MIN_SCORED_URGENCY = 100
_TYPICAL_URGENCY = 700
OVERDUE_URGENCY = 1000
# Until a job has waited this long, it overtakes other jobs only by backfill.
FRESH_FOR_S = 300
_MIN_RUNTIME_S = 10  # Nobody minds whether a job took one second or ten.
_DEFAULT_HORIZON_S = 2 * 24 * 3600
# A bulk submitter has at least so many waiting jobs, which would fill the cluster more than so
# many times.
_BULK_JOBS = 8
_BULK_FILLS = 2
# When the runtimes of this many requests are remembered, each user keeps only the latest few.
_MAX_REMEMBERED = 10_000
_KEPT_PER_USER = 8


class _Runtimes:
    """Moving means of a runtime and its inverse. The last job counts as much as all before it."""

    __slots__ = ("mean", "mean_inverse")

    def __init__(self, seconds: float) -> None:
        self.mean = seconds
        self.mean_inverse = 1 / seconds

    def add(self, seconds: float) -> None:
        self.mean = (self.mean + seconds) / 2
        self.mean_inverse = (self.mean_inverse + 1 / seconds) / 2


class Owner:
    """What is known about one user's waiting, running and recent jobs."""

    __slots__ = (
        "running_slots",
        "runtimes",
        "runtimes_by_request",
        "scores",
        "waiting_jobs",
        "waiting_slots",
    )

    def __init__(self) -> None:
        self.waiting_jobs = self.waiting_slots = self.running_slots = 0
        self.runtimes: _Runtimes | None = None
        self.runtimes_by_request: dict[ResourceRequest, _Runtimes] = {}  # The latest is last.
        self.scores: dict[EffectivePolicy, float] = {}  # A cache, which new runtimes clear.


class DefaultPriority:
    """Follows each user's jobs, and works out their urgency."""

    def __init__(self) -> None:
        self.horizon_s = _DEFAULT_HORIZON_S  # STARVATIONTIME, or this default if that is off.
        self._owners: dict[str, Owner] = {}
        self._cluster_slots = 0
        # By how many slots bulk submitters have lately started more than everyone else.
        self._bulk_lead = 0
        self._bulk_submitter_count = 0
        self._remembered = 0

    def configure(self, cluster_slots: int, starvation_s: int) -> None:
        self._cluster_slots = cluster_slots
        self.horizon_s = starvation_s or _DEFAULT_HORIZON_S
        self._bulk_submitter_count = sum(map(self._is_bulk_submitter, self._owners.values()))
        for owner in self._owners.values():
            owner.scores.clear()

    def owner(self, user: str) -> Owner:
        return self._owners.get(user) or self._owners.setdefault(user, Owner())

    @property
    def bulk_submitters_give_way(self) -> bool:
        return self._bulk_lead > 0

    def gives_way(self, user: str) -> bool:
        return self._bulk_lead > 0 and self._is_bulk_submitter(self.owner(user))

    def users_giving_way(self) -> set[str]:
        if self._bulk_lead <= 0:
            return set()
        return {user for user, owner in self._owners.items() if self._is_bulk_submitter(owner)}

    def note_start(self, job_policy: EffectivePolicy) -> None:
        """Counts a start. It must be called while the job still counts as waiting."""
        if not self._bulk_submitter_count:
            self._bulk_lead = 0
            return
        if self._is_bulk_submitter(self.owner(job_policy.user)):
            lead = self._bulk_lead + job_policy.slots
        else:
            lead = self._bulk_lead - job_policy.slots
        self._bulk_lead = max(-self._cluster_slots, min(self._cluster_slots, lead))

    def note_waiting(self, job_policy: EffectivePolicy, change: int) -> None:
        """Counts a change in the number of such jobs that wait."""
        owner = self.owner(job_policy.user)
        if self._is_bulk_submitter(owner):
            self._bulk_submitter_count -= 1
        owner.waiting_jobs += change
        owner.waiting_slots += change * job_policy.slots
        if self._is_bulk_submitter(owner):
            self._bulk_submitter_count += 1

    def note_runtime(self, job_policy: EffectivePolicy, seconds: float) -> None:
        if self._remembered > _MAX_REMEMBERED:
            self._forget_old_runtimes()
        seconds = max(seconds, _MIN_RUNTIME_S)
        owner = self.owner(job_policy.user)
        if owner.runtimes is None:
            owner.runtimes = _Runtimes(seconds)
        owner.runtimes.add(seconds)
        request = job_policy.request_group.request
        of_request = owner.runtimes_by_request.pop(request, None)
        if of_request is None:
            of_request = _Runtimes(seconds)
            self._remembered += 1
        owner.runtimes_by_request[request] = of_request
        of_request.add(seconds)
        owner.scores.clear()

    def urgency(self, job_policy: EffectivePolicy, wait_s: float) -> float:
        # This is called for every pending queue in every pass, so it avoids function calls.
        owner = self._owners.get(job_policy.user) or self.owner(job_policy.user)
        if wait_s < FRESH_FOR_S:
            band = _MIN_SCORED_URGENCY - _MIN_FRESH_URGENCY
            urgency = _MIN_FRESH_URGENCY + band * wait_s / FRESH_FOR_S
        elif wait_s > self.horizon_s:
            urgency = OVERDUE_URGENCY + wait_s / 3600
        else:
            score = owner.scores.get(job_policy)
            if score is None:
                score = owner.scores[job_policy] = self._score(job_policy, owner)
            urgency = _TYPICAL_URGENCY + 10 * (log2(wait_s) + score)
            urgency = urgency if urgency > _MIN_SCORED_URGENCY else _MIN_SCORED_URGENCY
        could_give_way = self._bulk_lead > 0 and owner.waiting_slots > self._cluster_slots
        if could_give_way and self._is_bulk_submitter(owner):
            # Among bulk submitters, the one who holds the fewest slots goes first.
            return (1 - owner.running_slots / (self._cluster_slots + 1)) / 2 + urgency * 1e-10
        return urgency

    def _is_bulk_submitter(self, owner: Owner) -> bool:
        return (
            owner.waiting_slots > _BULK_FILLS * self._cluster_slots
            and owner.waiting_jobs >= _BULK_JOBS
        )

    def _forget_old_runtimes(self) -> None:
        self._remembered = 0
        for owner in self._owners.values():
            latest = list(owner.runtimes_by_request.items())[-_KEPT_PER_USER:]
            owner.runtimes_by_request = dict(latest)

    def _score(self, job_policy: EffectivePolicy, owner: Owner) -> float:
        """Returns the logarithm of Smith's ratio: the cost of a wait, over the resources taken.

        The walltime and the estimated runtime share the role of the job's length.
        """
        request = job_policy.request_group.request
        asked_s = max(request.walltime_s or self.horizon_s, _MIN_RUNTIME_S)
        of_owner = owner.runtimes or _Runtimes(asked_s / 2)
        of_request = owner.runtimes_by_request.get(request, of_owner)
        mean = min((of_owner.mean + of_request.mean) / 2, asked_s)
        mean_inverse = max((of_owner.mean_inverse + of_request.mean_inverse) / 2, 1 / asked_s)
        return log2(mean_inverse / mean / asked_s) / 2 - log2(job_policy.equivalents)
