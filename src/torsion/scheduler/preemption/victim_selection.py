"""Chooses which runs to preempt for one job, so that the least work is lost.

The search is a heuristic. It sorts the nodes by what their offers say one piece would cost, and
takes as many of the cheapest as the job needs, and a few more to compare. On those nodes it
pretends that every possible victim has ended, and checks that the job fits. It then spares the
victims one by one, from the most costly down, as long as the job still fits. So every victim that
is left is needed. If the job does not fit, the search is repeated with twice as many nodes.
"""

from collections.abc import Callable, Collection
from math import inf
from operator import attrgetter
from typing import NamedTuple

from torsion.scheduler.backfill.availability import keeps_out
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy, Shares
from torsion.scheduler.policy.credential_policy import PreemptionLevel
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.preemption.candidates import Offer, Victim, VictimsOn
from torsion.scheduler.running_job import RunningJob

# More nodes than a job needs are compared, up to this many nodes or this many extra runs.
_FEW_NODES = 16
_FEW_RUNS = 48
_EFFORT_PER_TRIAL = 3
_LOSS = attrgetter("loss")
_LOSS_PER_SLOT = attrgetter("loss_per_slot")


class VictimChoice(NamedTuple):
    """Runs to preempt, and what the job can have once they are gone."""

    victims: list[Victim]
    shares: Shares


class VictimSearch:
    """One search. It tries victims out on the nodes' own timelines, and then restores them."""

    def __init__(
        self,
        plan: BackfillPlan,
        job_policy: EffectivePolicy,
        offers: dict[NodeResources, Offer],
        victims_on: VictimsOn,
    ) -> None:
        self.effort = 0
        self._plan = plan
        self._job_policy = job_policy
        self._offers = offers
        self._victims_on = victims_on
        self._victims_by_node: dict[NodeResources, list[Victim]] = {}
        self._victims_in_pools: list[Victim] = []
        # The runs that are pretended to have ended, with the occupancies that replace theirs.
        self._ended: dict[RunningJob, dict[NodeResources, Occupancy]] = {}
        self._original_versions: dict[NodeResources, int] = {}

    def cheapest(
        self, nodes: Collection[NodeResources], pools: dict[NodeResources, int]
    ) -> VictimChoice | None:
        """Returns the cheapest choice that it finds, or None if no victims would be enough.

        `pools` says how much of each generic resource the job needs.
        """
        if not all(self._collect_pool_victims(pool, count) for pool, count in pools.items()):
            return None
        self.effort += len(nodes)
        losses = {node: loss for node in nodes if (loss := self._loss_for_a_piece(node)) < inf}
        cheapest_first = sorted(losses, key=losses.__getitem__)
        likely = fit.amounts(self._job_policy.request, cheapest_first, self._could_free)
        if likely is None:
            return None
        count = max(position for position, node in enumerate(cheapest_first, 1) if node in likely)
        try:
            choices = self._choices(cheapest_first, count)
            while not choices and count < len(cheapest_first):
                count = max(2 * count, _FEW_NODES)
                choices = self._choices(cheapest_first, count)
            return min(choices, key=_cost, default=None)
        finally:
            self._end_exactly([])
            # The timelines are as they were, so all that is cached about them still holds.
            for node, version in self._original_versions.items():
                node.version = version

    def _collect_pool_victims(self, pool: NodeResources, count: int) -> bool:
        """Notes the pool's users that are worth trying. False if they cannot free enough."""
        lacking = count - self._plan.free_in_pool(pool, self._job_policy, self._plan.now)
        if lacking <= 0:
            return True
        self.effort += len(pool.running)
        # A suspended run keeps its generic resources.
        victims = [each for each in self._victims_on(pool) if each.preempt_policy != "SUSPEND"]
        victims.sort(key=_LOSS)
        self._victims_in_pools += victims[: lacking + _FEW_RUNS]
        return sum(victim.running_job.occupancies[pool].slots for victim in victims) >= lacking

    def _loss_for_a_piece(self, node: NodeResources) -> float:
        min_loss = inf
        for chunk, piece_bytes in self._job_policy.pieces:
            if chunk.suits(node.names):
                min_loss = min(
                    min_loss, self._estimate_loss(node, chunk.slots, piece_bytes, chunk.gpus)
                )
        return min_loss

    def _could_free(self, node: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        return self._estimate_loss(node, slots, memory_bytes, gpus) < inf

    def _estimate_loss(
        self, node: NodeResources, slots: int, memory_bytes: int, gpus: int
    ) -> float:
        """Returns a quick and optimistic estimate of the loss for freeing so much on the node."""
        job_policy = self._job_policy
        now = self._plan.now
        planned = self._plan.reserved_by_node.get(node, ())
        if job_policy.request.exclusive or node.policy.single_job:
            slots = max(slots, node.slots)
        if job_policy.reservation and not any(
            each.start <= now and not keeps_out(each, job_policy) for each in node.reserved
        ):
            return inf
        if planned or node.reserved:
            end = now + job_policy.duration_s
            closed = [each for each in node.reserved if keeps_out(each, job_policy)]
            for occupancy in (*planned, *closed):
                overlaps = occupancy.start < end and occupancy.end > now
                if overlaps and (occupancy.exclusive or occupancy.slots + slots > node.slots):
                    return inf
            slots += sum(occupancy.slots for occupancy in planned if occupancy.start <= now)
        if node.policy.max_load and node.overloaded:
            return inf  # The load would fall too late for the job.
        return self._offers[node].loss((slots, memory_bytes, gpus), now)

    def _choices(self, cheapest_first: list[NodeResources], count: int) -> list[VictimChoice]:
        """Returns choices on the first `count` nodes, and on a few more in case they cost less."""
        self._end_exactly([])
        nodes = cheapest_first[:count]
        extra_runs = 0
        for node in cheapest_first[count:_FEW_NODES]:
            extra_runs += len(node.running)
            if extra_runs <= _FEW_RUNS:
                nodes.append(node)
        for node in nodes:
            if node not in self._victims_by_node:
                self._victims_by_node[node] = self._victims_on(node)
                self.effort += len(node.running)

        if sum(chunk.count for chunk, _ in self._job_policy.pieces) == 1:
            node_sets = [[node] for node in nodes]
        elif len(nodes) > count:
            node_sets = [nodes, nodes[:count]]
        else:
            node_sets = [nodes]
        choices = []
        for node_set in node_sets:
            victims = self._possible_victims(node_set)
            sizes_differ = len({victim.slots for victim in victims}) > 1
            measures = (_LOSS, _LOSS_PER_SLOT) if sizes_differ else (_LOSS,)
            for measure in measures:
                if choice := self._spare_all_but_needed(node_set, victims, measure):
                    choices.append(choice)
        return choices

    def _possible_victims(self, nodes: list[NodeResources]) -> list[Victim]:
        """Returns the victims on these nodes and in the pools, with each run once."""
        by_run = {victim.running_job: victim for victim in self._victims_in_pools}
        for node in nodes:
            for victim in self._victims_by_node[node]:
                by_run[victim.running_job] = victim
        return list(by_run.values())

    def _spare_all_but_needed(
        self, nodes: list[NodeResources], victims: list[Victim], measure: Callable[[Victim], float]
    ) -> VictimChoice | None:
        """Spares each victim that can be spared, from the most costly by `measure` down."""
        self._end_exactly(victims)
        plan = self._plan
        job_policy = self._job_policy
        shares = plan.fit_at(job_policy, nodes, plan.now)
        if shares is None:
            return None

        def sparing_order(victim: Victim) -> tuple[float, PreemptionLevel, float]:
            # Among equally costly runs, that of the higher level and then the older one is spared.
            return measure(victim), _level(victim), -victim.running_job.start

        needed = []
        for victim in sorted(victims, key=sparing_order, reverse=True):
            self._restore(victim.running_job)
            if plan.still_fits(job_policy, shares, victim.running_job.occupancies):
                continue
            if 1 < len(nodes) <= _FEW_NODES and (other := plan.fit_at(job_policy, nodes, plan.now)):
                shares = other
                continue
            self._end(victim)
            needed.append(victim)
        # Several chunks are sure to fit again only if the nodes come in the same order.
        return VictimChoice(needed, {node: shares[node] for node in nodes if node in shares})

    def _end_exactly(self, victims: list[Victim]) -> None:
        """Pretends that these runs have ended, and restores all others."""
        wanted = {victim.running_job for victim in victims}
        for run in [run for run in self._ended if run not in wanted]:
            self._restore(run)
        for victim in victims:
            if victim.running_job not in self._ended:
                self._end(victim)

    def _end(self, victim: Victim) -> None:
        self._ended[victim.running_job] = replacements = {}
        for node, occupancy in victim.running_job.occupancies.items():
            self.effort += _EFFORT_PER_TRIAL + len(node.running) // 4
            self._original_versions.setdefault(node, node.version)
            freed = occupancy._replace(end=self._plan.now)
            if victim.preempt_policy == "SUSPEND":
                # A suspended run gives up nothing but its slots on nodes.
                freed = freed._replace(
                    slots=occupancy.slots if node.names else 0, memory_bytes=0, gpus=0
                )
            replacements[node] = freed
            node.remove_run(occupancy)
            node.add_run(freed)
            node.running_slots += occupancy.slots - freed.slots

    def _restore(self, run: RunningJob) -> None:
        for node, freed in self._ended.pop(run).items():
            node.running_slots -= run.occupancies[node].slots - freed.slots
            node.remove_run(freed)
            node.add_run(run.occupancies[node])


def _cost(choice: VictimChoice) -> tuple[float, int, list[PreemptionLevel]]:
    """Returns the work lost, then the number of victims, then their levels from the highest."""
    victims = [victim for victim in choice.victims if victim.preempt_policy]
    return sum(map(_LOSS, victims)), len(victims), sorted(map(_level, victims), reverse=True)


def _level(victim: Victim) -> PreemptionLevel:
    job_policy = victim.running_job.job_policy
    return job_policy.preemption_level if job_policy and victim.preempt_policy else (-inf, -inf)
