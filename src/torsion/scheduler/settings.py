"""The settings that the scheduler works from."""

from collections.abc import Mapping

from torsion.model.scheduler_records import Reservation
from torsion.model.settings import Queue, Server
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.reservations.standing import Zone


class SchedulerSettings:
    """The policy, the server's and the queues' settings, and the administrative reservations.

    Every change raises `version`, which is how the scheduler notices that its caches may be out
    of date. For that reason the values are read-only, and change only through the methods.
    """

    def __init__(
        self, policy: Policy, server: Server, queues: Mapping[str, Queue], zone: Zone
    ) -> None:
        self._policy = policy
        self._server = server
        self._queues = queues
        self._reservations: dict[str, Reservation] = {}
        self.zone = zone
        self.version = 0

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def server(self) -> Server:
        return self._server

    @property
    def queues(self) -> Mapping[str, Queue]:
        return self._queues

    @property
    def reservations(self) -> Mapping[str, Reservation]:
        """The administrative reservations, by name. The standing ones are part of the policy."""
        return self._reservations

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self.version += 1

    def set_server_and_queues(self, server: Server, queues: Mapping[str, Queue]) -> None:
        self._server = server
        self._queues = queues
        self.version += 1

    def add_reservation(self, reservation: Reservation) -> None:
        self._reservations[reservation.name] = reservation
        self.version += 1

    def remove_reservation(self, name: str) -> None:
        del self._reservations[name]
        self.version += 1

    def unexpired_reservations(self, now: float) -> list[Reservation]:
        return [reservation for reservation in self._reservations.values() if reservation.end > now]
