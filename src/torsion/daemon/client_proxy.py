"""Forwarding commands such as qsub to the server, from a host where no server leads.

A command connects to this host's Unix socket as if the server were there. The proxy opens a
connection to the server for each command, and tells the server which user runs that command.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from torsion.daemon.user_lookup import UserInfo, UserLookup
from torsion.pbs import errors
from torsion.protocol import handshake
from torsion.protocol.connection import Connection
from torsion.protocol.replies import Problem, Retry


class _CommandConnection(Connection):
    """A connection from a command on this host."""

    peer_is_command = True

    def __init__(self, proxy: "ClientProxy") -> None:
        super().__init__()
        self._proxy = proxy
        # The request that arrived before there was a connection to the server.
        self.early_requests: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        _, self.uid = self.peer()
        self._proxy.admit(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._proxy.forget(self)

    def received(self, payload: bytes) -> None:
        if self.early_requests:
            self.garbled("a request came before the last one's reply")
        self.early_requests.append(payload)

    def reject(self, reply: Problem | Retry) -> None:
        self.send(reply)
        self.close()


class ClientProxy:
    """Connects each command on this host to the server."""

    def __init__(
        self, host: str, dial: Callable[[], Awaitable[Connection]], max_connections: int
    ) -> None:
        """`dial` returns an IdleConnection to the server, or raises ConnectionError."""
        self._dial = dial
        self._max_connections = max_connections
        self._users = UserLookup(host)
        self._commands: set[_CommandConnection] = set()
        self._count_by_uid: Counter[int] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        # The reply that new commands get while the server cannot be reached.
        self._rejection: Problem | Retry | None = Retry(f"{host} has not reached the server yet")

    def connection(self) -> Connection:
        """Makes the connection object for a command that has just connected."""
        return _CommandConnection(self)

    def open(self) -> None:
        """Starts forwarding new commands."""
        self._rejection = None

    def close(self, why: str, *, refused: bool) -> None:
        """Rejects new commands: with an error if the server `refused` this host, else with Retry.

        Commands that are already connected to the server stay connected.
        """
        self._rejection = Problem(*errors.UNAUTHORIZED, why) if refused else Retry(why)

    def drop_all(self) -> None:
        """Disconnects all commands, so that they ask a new leader and stop waiting for the old."""
        for command in list(self._commands):
            if command.partner:
                command.partner.abort()
            command.abort()

    def admit(self, command: _CommandConnection) -> None:
        """Forwards or rejects a new command. One user may have half of the connections."""
        self._commands.add(command)
        self._count_by_uid[command.uid] += 1
        if (
            self._count_by_uid.total() > self._max_connections
            or self._count_by_uid[command.uid] > self._max_connections // 2
        ):
            command.reject(Retry("this host relays too many connections"))
        elif self._rejection:
            command.reject(self._rejection)
        else:
            task = asyncio.create_task(self._forward(command))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def forget(self, command: _CommandConnection) -> None:
        self._commands.discard(command)
        self._count_by_uid[command.uid] -= 1
        if not self._count_by_uid[command.uid]:
            del self._count_by_uid[command.uid]

    async def _forward(self, command: _CommandConnection) -> None:
        user = await self._users.find(command.uid)
        try:
            server = await self._dial()
        except ConnectionError as error:
            command.reject(Retry(f"cannot reach the server at {error}"))
            return
        if command.transport.is_closing() or server.transport.is_closing():
            server.abort()
            command.abort()
            return
        if isinstance(user, UserInfo):
            server.send(handshake.ProxiedClient(command.uid, user.user))
        else:
            server.send(handshake.ProxiedClient(command.uid, None, user.cause, user.temporary))
        for payload in command.early_requests:
            server.send_payload(payload)
        command.splice(server)
