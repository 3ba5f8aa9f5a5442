"""Trying a shape only on the nodes where something has changed since it last did not fit."""

from torsion.model.run import Allocation
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.state import SchedulerState


class NoFitCache:
    """For one pass. A shape that did not fit can do so only with a node that has gained."""

    def __init__(self, scheduler: SchedulerState, plan: BackfillPlan) -> None:
        self._scheduler, self._plan = scheduler, plan
        self._bookings_seen = -1
        self._gained: dict[
            int, list[NodeResources]
        ] = {}  # The open nodes that have, since so many gains.

    def allot_now(self, terms: EffectivePolicy) -> tuple[Allocation, ...] | None:
        capacity, memo, plan = self._scheduler.capacity, terms.memo, self._plan
        if self._bookings_seen != plan.changes:
            self._note_what_bookings_let_go()
        if (gained := self._gained.get(memo.checked_at)) is None:
            gained = [room for room in capacity.open if room.gained_at > memo.checked_at]
            self._gained[memo.checked_at] = gained
        if restricted := self._scheduler.exclusions.by_user.get(terms.user):
            # These open to a job without any gain, when the other nodes that suit it go away.
            gained = [*gained, *restricted]
        memo.checked_at = capacity.gains
        fitting = [room for room in gained if room.is_open and plan.takes_a_piece(room, terms)]
        if fitting and (fitting := list(fit.allowed(terms.request, fitting))):
            candidates = {
                *fitting,
                *(it for it in memo.candidates if it.is_open and plan.takes_a_piece(it, terms)),
            }
            memo.candidates = sorted(candidates, key=lambda room: room.name)
        elif memo.stuck:
            return None
        allotments = plan.allot_now(terms, [room for room in memo.candidates if room.is_open])
        memo.stuck = allotments is None
        return allotments

    def _note_what_bookings_let_go(self) -> None:
        scheduler, booked = self._scheduler, self._plan.booked
        for room, before in scheduler.booked.items():
            after = booked.get(room, ())
            if room.is_open and before != after and not _is_as_tight(room, before, after):
                scheduler.capacity.note_gain(room)
        scheduler.booked, self._bookings_seen = dict(booked), self._plan.changes
        self._gained.clear()


def _is_as_tight(room: NodeResources, before: tuple[Span, ...], after: tuple[Span, ...]) -> bool:
    """The usual change to a booking, that it has come forward, frees nothing for a start now."""
    if all(span in after for span in before):
        return True
    old = before[0]
    return (
        len(before) == 1
        and not room.reserved
        and any(new.start <= old.start and new[2:8] == old[2:8] for new in after)
    )
