"""Keeps a user's jobs away from the nodes on which the user's earlier jobs have failed."""

from collections.abc import Collection, Iterator
from enum import IntEnum

from torsion.scheduler.placement.fit import fits_when_idle
from torsion.scheduler.placement.node_resources import ClusterResources, NodeResources
from torsion.scheduler.policy.job_policy import EffectivePolicy

_NO_NODES = frozenset[NodeResources]()
# If nearly every node is a last choice, a placement must not search them all for a better one.
_MAX_PASSED_OVER = 64
_MAX_CACHED = 10_000


class NodeAccess(IntEnum):
    """How freely a user's jobs go to a node. See also `NodeResources.excluded_users`."""

    OPEN = 0
    LAST_CHOICE = 1  # Jobs go there only when no other node has enough free.
    IF_NEEDED = 2  # Only jobs that could never start without the node go there.
    PAUSED = 3  # No job goes there, for the few seconds until a run there has a result.


class Exclusions:
    """Each user's access to the nodes that are not simply open to that user."""

    def __init__(self, resources: ClusterResources) -> None:
        self._resources = resources
        self.by_user: dict[str, dict[NodeResources, NodeAccess]] = {}
        # The answers of `closed_to`, which hold for one epoch.
        self._closed: dict[EffectivePolicy, frozenset[NodeResources]] = {}
        self._closed_epoch = -1

    def set(self, node: NodeResources, user: str, access: NodeAccess) -> None:
        restricted = self.by_user.setdefault(user, {})
        old_access = restricted.pop(node, NodeAccess.OPEN)
        if access is not NodeAccess.OPEN:
            restricted[node] = access
        elif not restricted:
            del self.by_user[user]
        if access is not old_access and max(access, old_access) >= NodeAccess.IF_NEEDED:
            self._resources.note_gain(node, lasting=True)

    def closed_to(self, job_policy: EffectivePolicy) -> frozenset[NodeResources]:
        """Returns the nodes that the job may not have at present."""
        if job_policy.user not in self.by_user:
            return _NO_NODES
        if self._closed_epoch != self._resources.epoch or len(self._closed) > _MAX_CACHED:
            self._closed = {}
            self._closed_epoch = self._resources.epoch
        if job_policy not in self._closed:
            self._closed[job_policy] = self._find_closed(job_policy)
        return self._closed[job_policy]

    def offered(
        self, job_policy: EffectivePolicy, nodes: Collection[NodeResources]
    ) -> Collection[NodeResources]:
        """Returns those of `nodes` that the job may have, with its last choices at the end."""
        if restricted := self.by_user.get(job_policy.user):
            return _OfferedNodes(nodes, restricted, self.closed_to(job_policy))
        return nodes

    def reservable(self, job_policy: EffectivePolicy) -> list[NodeResources]:
        """Returns the nodes on which the job can be given a backfill reservation."""
        nodes = self._resources.reservable(job_policy.user)
        if closed := self.closed_to(job_policy):
            return [node for node in nodes if node not in closed]
        return nodes

    def _find_closed(self, job_policy: EffectivePolicy) -> frozenset[NodeResources]:
        restricted = self.by_user[job_policy.user].items()
        paused = frozenset(node for node, access in restricted if access is NodeAccess.PAUSED)
        avoided = frozenset(node for node, access in restricted if access is NodeAccess.IF_NEEDED)
        if not avoided:
            return paused
        reservable = self._resources.reservable(job_policy.user)
        others = [node for node in reservable if node not in avoided]
        if job_policy.reservation:
            others = [node for node in others if _has_required_reservation(node, job_policy)]
        return avoided | paused if fits_when_idle(job_policy.request, others) else paused


class _OfferedNodes(Collection[NodeResources]):
    """A lazy view, because a placement on a large cluster seldom looks beyond the first nodes."""

    def __init__(
        self,
        nodes: Collection[NodeResources],
        restricted: Collection[NodeResources],
        closed: frozenset[NodeResources],
    ) -> None:
        self._nodes = nodes
        self._restricted = restricted
        self._closed = closed

    def __iter__(self) -> Iterator[NodeResources]:
        last_choices = []
        for node in self._nodes:
            if node not in self._restricted:
                yield node
            elif node not in self._closed:
                last_choices.append(node)
                if len(last_choices) == _MAX_PASSED_OVER:
                    yield from last_choices
                    last_choices = []
        yield from last_choices

    def __len__(self) -> int:
        return sum(node not in self._closed for node in self._nodes)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes and node not in self._closed


def _has_required_reservation(node: NodeResources, job_policy: EffectivePolicy) -> bool:
    reservations = (occupancy.reservation for occupancy in node.reserved if occupancy.reservation)
    return any(
        reservation.name in job_policy.reservations
        and reservation.answers_to(job_policy.reservation)
        for reservation in reservations
    )
