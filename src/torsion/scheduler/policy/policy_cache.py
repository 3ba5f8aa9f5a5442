"""Caches each request group's effective policy and priority formula."""

from collections.abc import Collection, Iterator, Sequence

from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import Credential
from torsion.scheduler.pending_queue import PendingJobs
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.fairshare import Fairshare
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.policy_context import PolicyContext
from torsion.scheduler.policy.priority import Formula, Weighting

# The cache may hold this many entries beyond twice the number of pending queues.
_MAX_UNUSED = 2000


class PolicyCache:
    """Works out a request group's effective policy and priority formula once for each context."""

    def __init__(
        self,
        context: PolicyContext,
        fairshare: Fairshare,
        default_priority: DefaultPriority,
        waiting: Sequence[PendingJobs],
    ) -> None:
        """The entries of the request groups in `waiting` are never dropped to save memory."""
        self.context = context
        self._fairshare = fairshare
        self._default_priority = default_priority
        self._waiting = waiting
        self._formulas: dict[RequestGroup, Formula] = {}
        self._weightings: dict[tuple[Credential, ...], Weighting] = {}

    def __contains__(self, request_group: RequestGroup) -> bool:
        return request_group in self._formulas

    def formula(self, request_group: RequestGroup) -> Formula:
        """Returns the group's priority formula, whose `job_policy` is its effective policy."""
        return self._formulas.get(request_group) or self._add(request_group)

    def job_policies(self) -> Iterator[EffectivePolicy]:
        return (formula.job_policy for formula in self._formulas.values())

    def replace_context(self, context: PolicyContext) -> None:
        self.context = context
        self._formulas = {}
        self._forget_shared_parts()

    def forget_queues(self, queue_names: Collection[str]) -> None:
        """Drops the entries of the jobs in these PBS queues."""
        for request_group in [each for each in self._formulas if each.queue in queue_names]:
            del self._formulas[request_group]
        self._forget_shared_parts()

    def _add(self, request_group: RequestGroup) -> Formula:
        queue_count = sum([len(jobs.queues) for jobs in self._waiting])
        if len(self._formulas) > _MAX_UNUSED + 2 * queue_count:
            self._drop_unused()
        job_policy = EffectivePolicy(request_group, self.context)
        credentials = job_policy.credentials
        weighting = self._weightings.get(credentials)
        if weighting is None:
            weighting = self._weightings[credentials] = Weighting(
                credentials, self.context, self._fairshare, self._default_priority
            )
        formula = self._formulas[request_group] = Formula(job_policy, weighting)
        return formula

    def _drop_unused(self) -> None:
        in_use = set[RequestGroup]().union(*[jobs.queues for jobs in self._waiting])
        self._formulas = {
            request_group: formula
            for request_group, formula in self._formulas.items()
            if request_group in in_use
        }
        self.context.forget_credential_policies()
        self._forget_shared_parts()

    def _forget_shared_parts(self) -> None:
        self._weightings = {}
        # This also clears the scores that the default priority has cached by effective policy.
        self._default_priority.configure(self.context.slots, self.context.policy.starvation_s)
