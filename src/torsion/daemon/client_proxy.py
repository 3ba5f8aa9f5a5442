"""Commands on this host. Each gets a connection to the server, which is told whose it is."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from torsion.daemon.user_lookup import UserInfo, UserLookup
from torsion.pbs import errors
from torsion.protocol import handshake
from torsion.protocol.connection import Connection
from torsion.protocol.replies import Problem, Retry


class _Command(Connection):
    faces_command = True

    def __init__(self, relay: "ClientProxy") -> None:
        super().__init__()
        self._relay = relay
        self.early: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.uid = self.peer()[1]
        self._relay.admit(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._relay.forget(self)

    def received(self, payload: bytes) -> None:
        if self.early:
            self.garbled("a request came before the last one's reply")
        self.early.append(payload)

    def dismiss(self, reply: Problem | Retry) -> None:
        self.send(reply)
        self.close()


class ClientProxy:
    def __init__(self, host: str, dial: Callable[[], Awaitable[Connection]], most: int) -> None:
        """`dial` makes an `Unprompted` connection to the server, or raises ConnectionError."""
        self._dial = dial
        self._commands: set[_Command] = set()
        self._most = most
        self._directory = UserLookup(host)
        self._per_user: Counter[int] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._obstacle: Problem | Retry | None = Retry(f"{host} has not reached the server yet")

    def connection(self) -> Connection:
        return _Command(self)

    def open(self) -> None:
        self._obstacle = None

    def close(self, why: str, *, refused: bool) -> None:
        """Connections that are through already stay."""
        self._obstacle = Problem(*errors.UNAUTHORIZED, why) if refused else Retry(why)

    def drop_all(self) -> None:
        """When another server leads. They would wait for the old one, and now ask again."""
        for command in list(self._commands):
            if command.partner:
                command.partner.abort()
            command.abort()

    def admit(self, command: _Command) -> None:
        self._commands.add(command)
        self._per_user[command.uid] += 1
        if self._per_user.total() > self._most or self._per_user[command.uid] > self._most // 2:
            command.dismiss(Retry("this host relays too many connections"))
        elif self._obstacle:
            command.dismiss(self._obstacle)
        else:
            task = asyncio.create_task(self._put_through(command))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def forget(self, command: _Command) -> None:
        self._commands.discard(command)
        self._per_user[command.uid] -= 1
        if not self._per_user[command.uid]:
            del self._per_user[command.uid]

    async def _put_through(self, command: _Command) -> None:
        person = await self._directory.find(command.uid)
        try:
            upstream = await self._dial()
        except ConnectionError as error:
            command.dismiss(Retry(f"cannot reach the server at {error}"))
            return
        if command.transport.is_closing() or upstream.transport.is_closing():
            upstream.abort()
            command.abort()
            return
        if isinstance(person, UserInfo):
            upstream.send(handshake.ProxiedClient(command.uid, person.user))
        else:
            upstream.send(handshake.ProxiedClient(command.uid, None, *person))
        for payload in command.early:
            upstream.send_payload(payload)
        command.splice(upstream)
