"""pbs_mom, put together."""

import asyncio
import logging
import os
from collections import deque

import msgspec
import psutil

from torsion import __version__
from torsion.daemon import homes, shims
from torsion.daemon.process import Surroundings, release_memory
from torsion.model.job import Body
from torsion.model.settings import Hardware
from torsion.node import rules
from torsion.node.pool import SPARE_SHEPHERDS, Shepherd
from torsion.node.supervision import Supervision
from torsion.shepherd.journal import boot_clock
from torsion.wire.connection import Connection, connect_unix, serve_unix
from torsion.wire.framing import PROTOCOL_VERSION
from torsion.wire.link import Hello, Load, Start, ToNode, Welcome

log = logging.getLogger(__name__)
_TICK_S = 0.25
_LOAD_EVERY_TICKS = 8
_RECONNECT_S = (0.02, 0.5)
_OWN_DESCRIPTORS = 32 + SPARE_SHEPHERDS
_decode = msgspec.msgpack.Decoder(ToNode).decode


async def serve(surroundings: Surroundings) -> None:
    await _Mom(surroundings).serve()


class _ServerLink(Connection):
    def __init__(self, mom: "_Mom") -> None:
        super().__init__()
        self._mom = mom
        self._last_body: Body | None = None
        self.welcomed = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._mom.link = self
        self._mom.apply(rules.LinkOpened())

    def connection_lost(self, error: Exception | None) -> None:
        self._mom.link = None
        self._mom.apply(rules.LinkClosed())
        self.closed.set()

    def received(self, payload: bytes) -> None:
        order = _decode(payload)
        if isinstance(order, Start):
            order.body = self._last_body = order.body or self._last_body
        elif isinstance(order, Welcome):
            self.welcomed = True
            self._mom.complaint = ""
            log.info("connected to the server")
        self._mom.apply(order)


class _Mom:
    def __init__(self, surroundings: Surroundings) -> None:
        self._home = home = surroundings.home
        for folder in (home.scripts, home.node_files):
            os.makedirs(folder, exist_ok=True)
        shims.install(home)
        self.link: _ServerLink | None = None
        self._events: deque[rules.Event] = deque()
        self._applying = False
        self._launches = 0
        self.complaint = ""
        self._supervision = supervision = Supervision(surroundings, self.apply)
        hardware = Hardware(
            cores=len(os.sched_getaffinity(0)),
            memory_bytes=psutil.virtual_memory().total,
            most_runs=max(1, surroundings.open_files - _OWN_DESCRIPTORS),
            uname=" ".join(os.uname()),
            version=__version__,
        )
        name = homes.node_name(home)
        hello = Hello(PROTOCOL_VERSION, name, supervision.claims.boot, os.getpid(), hardware)
        found = supervision.recover()
        if found:
            log.info("found %d runs in the journal", len(found))
        self._rules = rules.NodeRules(hello, found, boot_clock())

    async def serve(self) -> None:
        supervision = self._supervision
        listener = await serve_unix(self._home.shepherd_socket, lambda: Shepherd(supervision))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                tasks.create_task(self._stay_connected())
                tasks.create_task(supervision.sample_forever())
        finally:
            listener.close()
            if self.link:
                self.link.close()
            await supervision.pool.close(wait=not supervision.tended)

    def apply(self, event: rules.Event) -> None:
        """An event that an effect causes waits its turn, so effects keep their order."""
        self._events.append(event)
        if self._applying:
            return
        self._applying = True
        try:
            while self._events:
                for effect in self._rules.apply(self._events.popleft(), boot_clock()):
                    self._perform(effect)
        finally:
            self._applying = False

    def _perform(self, effect: rules.Effect) -> None:
        supervision = self._supervision
        if isinstance(effect, Start):
            self._launches += 1
            supervision.launching.launch(effect)
        elif isinstance(effect, rules.Discard):
            # After the starts that came with it, which are in more of a hurry.
            asyncio.get_running_loop().call_soon(supervision.claims.discard, effect.run)
        elif isinstance(effect, rules.Halt):
            log.info("job %s: %s", effect.run.number, effect.note or "stopping it, as ordered")
            supervision.halt(effect)
        elif isinstance(effect, rules.Sweep):
            supervision.sweep(effect)
        elif self.link and isinstance(effect, rules.DropLink):
            self._complain(effect.why)
            self.link.abort()
        elif self.link:
            self.link.send(effect)

    async def _tick(self) -> None:
        launches = released_at = 0
        while True:
            load = Load(os.getloadavg()[0], psutil.virtual_memory().available)
            for _ in range(_LOAD_EVERY_TICKS):
                self._supervision.tick()
                self.apply(rules.Tick(load))
                await asyncio.sleep(_TICK_S)
            if released_at != launches == self._launches and self._supervision.at_rest():
                release_memory()
                released_at = launches
            launches = self._launches

    async def _stay_connected(self) -> None:
        shortest_s, longest_s = _RECONNECT_S
        pause_s = shortest_s
        while True:
            link = _ServerLink(self)
            try:
                await connect_unix(self._home.node_socket, link)
            except OSError as error:
                self._complain(f"cannot reach the server: {error.strerror}")
            else:
                await link.closed.wait()
            if link.welcomed:
                self._complain("lost the server; jobs keep running")
                pause_s = shortest_s
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, longest_s)

    def _complain(self, text: str) -> None:
        if text != self.complaint:
            log.warning("%s", text)
        self.complaint = text
