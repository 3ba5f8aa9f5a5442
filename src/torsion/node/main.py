"""pbs_mom, put together. On a login host it runs no jobs, and only relays and receives files."""

import asyncio
import logging
import os
import random
import time
from collections import deque

import msgspec

from torsion.daemon import state_directory_setup, systemd
from torsion.daemon.client_proxy import ClientProxy
from torsion.daemon.daemonize import DaemonContext, file_view, release_memory
from torsion.daemon.transfer_launcher import TransferLauncher
from torsion.model.run import Ending
from torsion.node import state_machine
from torsion.node.health.health_check import HealthChecker
from torsion.node.host_info import HostInfo
from torsion.node.launch.shepherd_pool import SPARE_SHEPHERDS, ShepherdConnection
from torsion.node.launch.unpack_start_order import StartUnpacker
from torsion.node.momctl.handler import MomctlHandler
from torsion.node.monitor import find_survivors
from torsion.node.monitor.image_cleanup import ImageCleaner
from torsion.node.monitor.output_delivery import OutputDeliverer
from torsion.node.monitor.supervisor import Supervisor
from torsion.node.server_dialer import ServerDialer
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.protocol import node_messages
from torsion.protocol.connection import Connection, connect_unix, serve_unix
from torsion.protocol.framing import OLDEST_PROTOCOL, PROTOCOL_VERSION
from torsion.system.clock import boot_clock

log = logging.getLogger(__name__)

_TICK_S = 0.25
_MOST_COMPLAINTS = 50  # That wait for the server.
_RELEASE_EVERY_TICKS = 8
_RECONNECT_S = (0.02, 0.5)
# Longer over a network, where thousands of nodes may be trying together.
_LONGEST_REMOTE_PAUSE_S = 3.0
_OWN_DESCRIPTORS = 32 + SPARE_SHEPHERDS
_decode = msgspec.msgpack.Decoder(node_messages.ToNode | node_messages.Aside).decode


async def serve(surroundings: DaemonContext) -> None:
    if surroundings.home.roles() == ["server"]:
        remedy = "to run jobs here too, `torsion join` this home"
        raise PbsError(1, f"{surroundings.home.path} holds only a server", remedy)
    await find_survivors.await_journals(surroundings.home)
    await _Mom(surroundings).serve()


class _ServerLink(Connection):
    def __init__(self, mom: "_Mom") -> None:
        super().__init__()
        self._mom = mom
        self._state = mom.inspection.link
        self._starts = StartUnpacker()
        self.welcomed = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._mom.link = self
        if isinstance(own := transport.get_extra_info("sockname"), tuple):
            self._mom.site.address = own[0]
        self._mom.apply(state_machine.ServerConnected())

    def connection_lost(self, error: Exception | None) -> None:
        self._mom.link = None
        self._mom.supervision.launching.drop_all_recipes()
        self._mom.apply(state_machine.ServerDisconnected())
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        self._state.heard_at = boot_clock()
        super().data_received(data)
        self._mom.supervision.launching.dispatch()

    def flush(self) -> None:
        self._state.sent_at = boot_clock()
        super().flush()

    def received(self, payload: bytes) -> None:
        message: node_messages.ToNode | node_messages.Aside = _decode(payload)
        self._state.heard = type(message)
        if not isinstance(message, node_messages.Order):
            self._mom.take_aside(message)
            return
        if isinstance(message, node_messages.Start):
            self._starts.unpack(message)
            self._mom.supervision.launching.drop_recipes(message.dropped_bodies)
            if message.allotments[message.rank].memory_bytes:
                self._mom.look_around()  # To know how much memory is free just now.
        elif isinstance(message, node_messages.Welcome) and not self._mom.is_stale(message):
            self._state.server = message.server
            self._mom.configure(message, news=not self.welcomed)
            self.welcomed = True
        self._mom.apply(message)


class _Mom:
    def __init__(self, surroundings: DaemonContext) -> None:
        self._home = home = surroundings.home
        self._log = surroundings.log
        self._complaints: deque[node_messages.NodeWarning] = deque(maxlen=_MOST_COMPLAINTS)
        self._log.on_warning = self._pass_on_warning
        self.link: _ServerLink | None = None
        roles = home.roles()
        self._runs_jobs = "login" not in roles
        self.site = site = HostInfo(home, runs_jobs=self._runs_jobs)
        self._health = HealthChecker(site, self.look_around, self._announce_hardware)
        self._couriers = TransferLauncher(home)
        self._janitor = ImageCleaner(
            site, lambda litter: self.apply(state_machine.FilesDeleted(litter))
        )
        self._uplink = ServerDialer(home) if roles else None
        descriptors = max(2, surroundings.open_files - _OWN_DESCRIPTORS)
        self._relay = None
        if self._uplink and "server" not in roles:
            # Half of the descriptors, at two for each command.
            self._relay = ClientProxy(
                self._uplink.membership.name, self._uplink.dial, descriptors // 4
            )
            descriptors //= 2
        self._events: deque[state_machine.Event] = deque()
        self._applying = False
        self._launches = 0
        self.supervision = supervision = Supervisor(surroundings, site, self.apply)
        name = (
            self._uplink.membership.name if self._uplink else state_directory_setup.node_name(home)
        )
        self._deliveries = OutputDeliverer(site, name, self._send)
        hardware, boot = site.hardware(descriptors), supervision.claims.boot
        self._hello = hello = node_messages.Hello(
            PROTOCOL_VERSION, name, boot, os.getpid(), hardware, file_view(), OLDEST_PROTOCOL
        )
        found = supervision.recover()
        surroundings.file_restorer.add(supervision.claims.repair)
        surroundings.file_restorer.add(self._repair_site)
        if found:
            log.info("found %s in the journal", counted(len(found), "run"))
        membership = self._uplink.membership if self._uplink else None
        self._rules = state_machine.NodeStateMachine(
            hello, found, boot_clock(), membership.term if membership else ("", 0)
        )
        health = self._health if self._runs_jobs else None
        self.inspection = MomctlHandler(
            site, hello, membership, health, supervision, self._rules, self.apply
        )

    async def serve(self) -> None:
        home, supervision = self._home, self.supervision
        listeners = [
            await serve_unix(home.shepherd_socket, lambda: ShepherdConnection(supervision))
        ]
        listeners += [await serve_unix(home.control_socket, self.inspection.connection)]
        if self._relay:
            listeners += [await serve_unix(home.client_socket, self._relay.connection, public=True)]
        systemd.notify("READY=1")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                tasks.create_task(self._stay_connected())
                if self._runs_jobs:
                    tasks.create_task(supervision.sample_forever())
                    tasks.create_task(self._health.watch_files())
                    tasks.create_task(self._health.watch_script())
                    tasks.create_task(self._health.watch_gpus())
        finally:
            if self.link:
                self.link.close()
            await supervision.save_for_shutdown()
            for listener in listeners:
                listener.close()
            self._couriers.close()
            await supervision.pool.close(wait=not supervision.tended)

    def is_stale(self, welcome: node_messages.Welcome) -> bool:
        return self._rules.is_stale(welcome)

    def configure(self, welcome: node_messages.Welcome, *, news: bool) -> None:
        self.site.settings = welcome.settings
        if self._uplink and self._uplink.learn(welcome) and self._relay:
            self._relay.drop_all()
        if self._runs_jobs:
            self._health.reconfigure()
        self.look_around()
        if news:
            self.inspection.link.why_down, self.inspection.link.since = "", boot_clock()
            log.info("connected to the server, in protocol %d", welcome.protocol)
            asyncio.get_running_loop().call_soon(self._send_complaints)
        if self._relay:
            self._relay.open()

    def take_aside(self, message: node_messages.Aside) -> None:
        if isinstance(message, node_messages.AttachRun):
            self.supervision.call(message)
        elif isinstance(message, node_messages.StartTransferServer):
            self._couriers.call(message)
        elif isinstance(message, node_messages.MomctlQuestion):
            finding = self.inspection.answer(message)
            if self.link:
                self.link.send(finding)
        elif self._uplink:
            self._uplink.renew(message.certificate)

    def apply(self, event: state_machine.Event) -> None:
        """An event that an effect causes waits its turn, so effects keep their order."""
        if isinstance(event, state_machine.RunEnded) and event.end.ending is Ending.NEVER_BEGAN:
            self._health.doubt()
        elif isinstance(event, state_machine.RunEnded):
            self._health.check_after_job()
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

    def _perform(self, effect: state_machine.Effect) -> None:
        supervision = self.supervision
        if isinstance(effect, node_messages.Update):
            if self.link:
                self.link.send(effect)
        elif isinstance(effect, node_messages.Start):
            self._launches += 1
            supervision.launching.launch(effect, self._health.check_before_job())
        elif isinstance(effect, state_machine.DiscardRun):
            # After the starts that came with it, which are in more of a hurry.
            asyncio.get_running_loop().call_soon(supervision.claims.discard, effect.run)
        elif isinstance(effect, node_messages.Launch):
            supervision.go(effect)
        elif isinstance(effect, node_messages.SetWalltime):
            supervision.amend(effect)
        elif isinstance(effect, node_messages.SignalRun):
            supervision.signal(effect)
        elif isinstance(effect, node_messages.SetSuspension | node_messages.TakeCheckpoint):
            supervision.insist(effect)
        elif isinstance(effect, node_messages.Purge):
            self._janitor.remove(effect.litter)
        elif isinstance(effect, node_messages.Deliver):
            self._deliveries.deliver(effect)
        elif isinstance(effect, state_machine.StopRun):
            log.info("job %s: %s", effect.run.number, effect.note or "stopping it, as ordered")
            supervision.halt(effect)
        elif isinstance(effect, state_machine.KillRun):
            supervision.sweep(effect)
        elif isinstance(effect, state_machine.TryStandbys):
            if self._uplink and self.link:
                self._uplink.look_for_a_successor(self.link)
        elif self.link and isinstance(effect, state_machine.DropConnection):
            self._complain(effect.why, refused=effect.refused)
            self.link.abort()
        elif self.link:
            if isinstance(effect, node_messages.Report):
                effect.wall_clock = time.time()
            self.link.send(effect)

    def _send(self, message: node_messages.Delivered) -> None:
        if self.link and self.link.welcomed:
            self.link.send(message)

    def _pass_on_warning(self, record: logging.LogRecord, text: str) -> None:
        """Of the link, the server has its own account."""
        if not getattr(record, "about_link", False):
            self._complaints.append(
                node_messages.NodeWarning(time.time(), text, getattr(record, "run", None))
            )
            self._send_complaints()

    def _send_complaints(self) -> None:
        while self._complaints and self.link and self.link.welcomed:
            self.link.send(self._complaints.popleft())

    def _announce_hardware(self) -> None:
        """Only a Hello describes the hardware, so a change needs a new connection."""
        hardware = self.site.hardware(self._hello.hardware.most_runs)
        if hardware != self._hello.hardware:
            self._hello.hardware = hardware
            if self.link:
                self.link.abort()

    def look_around(self) -> None:
        self.apply(
            state_machine.NodeTick(
                self._health.load() if self._runs_jobs else node_messages.NodeLoad()
            )
        )

    async def _tick(self) -> None:
        launches = released_at = 0
        while True:
            for _ in range(_RELEASE_EVERY_TICKS):
                if self._runs_jobs:
                    self.supervision.tick()
                self.look_around()
                self._couriers.reap()
                await asyncio.sleep(_TICK_S)
            self._log.tidy(self.site.settings.keep_logs_days)
            if self._uplink:
                self._uplink.store_renewal()
            if released_at != launches == self._launches and self.supervision.at_rest():
                release_memory()
                released_at = launches
            launches = self._launches

    def _repair_site(self) -> None:
        if self.site.repair():
            self._health.check_now()

    async def _stay_connected(self) -> None:
        shortest_s, longest_s = _RECONNECT_S
        longest_s = _LONGEST_REMOTE_PAUSE_S if self._uplink else longest_s
        pause_s = shortest_s
        if self._runs_jobs:
            await self._health.await_first_gpu_count()
        while True:
            try:
                connection = await self._connect()
            except OSError as error:
                self._complain(f"cannot reach the server: {error.strerror or error}")
            else:
                await connection.closed.wait()
                if connection.welcomed:
                    self._complain("lost the server; jobs keep running")
                    pause_s = shortest_s
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(pause_s * 2, longest_s)

    async def _connect(self) -> _ServerLink:
        connection = _ServerLink(self)
        if self._uplink:
            await self._uplink.find_server(connection)
        else:
            await connect_unix(self._home.node_socket, connection)
        return connection

    def _complain(self, text: str, *, refused: bool = False) -> None:
        state = self.inspection.link
        if text != state.why_down:
            log.warning("%s", text, extra={"about_link": True})
        if not state.why_down:
            state.since = boot_clock()
        state.why_down = text
        if self._relay:
            self._relay.close(text, refused=refused)
