"""pbs_mom's main loop, which feeds events to the state machine and performs its effects.

On a login host, pbs_mom runs no jobs. It only forwards commands to the server and receives files.
"""

import asyncio
import logging
import os
import random
import time
from collections import deque
from typing import assert_never

import msgspec

from torsion.daemon import state_directory_setup, systemd
from torsion.daemon.client_proxy import ClientProxy
from torsion.daemon.daemonize import DaemonContext, filesystem_view, release_memory
from torsion.daemon.transfer_launcher import TransferLauncher
from torsion.model.run import Ending
from torsion.node import effects, events
from torsion.node.health.health_check import HealthChecker
from torsion.node.host_info import HostInfo
from torsion.node.launch.shepherd_pool import SPARE_SHEPHERDS, ShepherdConnection
from torsion.node.launch.unpack_start_order import StartUnpacker
from torsion.node.momctl.handler import MomctlHandler
from torsion.node.momctl.report import ConnectionState
from torsion.node.monitor import find_survivors
from torsion.node.monitor.deliver_spooled_output import OutputDeliverer
from torsion.node.monitor.image_cleanup import ImageCleaner
from torsion.node.monitor.process_usage import UsageSampler
from torsion.node.monitor.supervisor import Supervisor
from torsion.node.server_dialer import ServerDialer
from torsion.node.state_machine import NodeStateMachine
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.protocol import node_messages
from torsion.protocol.connection import Connection, connect_unix, serve_unix
from torsion.protocol.framing import OLDEST_PROTOCOL, PROTOCOL_VERSION
from torsion.system.clock import boot_clock

log = logging.getLogger(__name__)

_TICK_S = 0.25
_HOUSEKEEPING_EVERY_TICKS = 8
_MAX_UNSENT_WARNINGS = 50
_MIN_RECONNECT_PAUSE_S = 0.02
_MAX_LOCAL_RECONNECT_PAUSE_S = 0.5
# The pause is longer over a network, where thousands of nodes may be reconnecting together.
_MAX_REMOTE_RECONNECT_PAUSE_S = 3.0
# The file descriptors that are not available to runs and forwarded commands.
_RESERVED_DESCRIPTORS = 32 + SPARE_SHEPHERDS

_FromServer = node_messages.ToNode | node_messages.AuxiliaryOrder
_decode = msgspec.msgpack.Decoder(_FromServer).decode


async def serve(context: DaemonContext) -> None:
    """Runs pbs_mom until this coroutine is cancelled."""
    state_dir = context.state_dir
    if state_dir.roles() == ["server"]:
        remedy = "to run jobs here too, run `torsion join` with this state directory"
        raise PbsError(1, f"{state_dir.path} holds only a server", remedy)
    await find_survivors.wait_for_journals(state_dir)
    await _Mom(context).serve()


class _ServerConnection(Connection):
    """One connection to the server, which passes everything that happens on to the mom."""

    def __init__(self, mom: "_Mom", state: ConnectionState) -> None:
        super().__init__()
        self._mom = mom
        self._state = state
        self._unpacker = StartUnpacker()
        self.welcomed = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._mom.on_connected(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._mom.on_disconnected()
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        self._state.received_at = boot_clock()
        super().data_received(data)
        self._mom.on_messages_read()

    def received(self, payload: bytes) -> None:
        message: _FromServer = _decode(payload)
        self._state.received_type = type(message)
        if isinstance(message, node_messages.Start):
            self._unpacker.unpack(message)
        self._mom.on_message(self, message)

    def flush(self) -> None:
        self._state.sent_at = boot_clock()
        super().flush()


class _Mom:
    """Owns the parts of pbs_mom, and connects them to the state machine."""

    def __init__(self, context: DaemonContext) -> None:
        state_dir = context.state_dir
        roles = state_dir.roles()
        self._state_dir = state_dir
        self._runs_jobs = "login" not in roles
        self._server: _ServerConnection | None = None
        self._events: deque[events.Event] = deque()
        self._is_applying = False
        self._start_count = 0

        # This comes first, so that the server also gets the warnings from the rest of the set-up.
        self._unsent_warnings: deque[node_messages.NodeWarning] = deque(maxlen=_MAX_UNSENT_WARNINGS)
        self._log = context.log
        self._log.on_warning = self._forward_warning

        host = HostInfo(state_dir, runs_jobs=self._runs_jobs)
        self._host = host
        self._health = HealthChecker(host, self._update_load, self._announce_hardware)
        self._transfers = TransferLauncher(state_dir)
        self._image_cleaner = ImageCleaner(host, self._apply)

        # A personal cluster needs no dialer, because its server is on a Unix socket.
        self._dialer = ServerDialer(state_dir) if roles else None
        membership = self._dialer.membership if self._dialer else None
        name = membership.name if membership else state_directory_setup.node_name(state_dir)
        max_runs = max(2, context.open_files - _RESERVED_DESCRIPTORS)
        self._proxy = None
        if self._dialer and "server" not in roles:
            # The proxy gets half of the descriptors, and needs two for each command.
            self._proxy = ClientProxy(name, self._dialer.dial, max_runs // 4)
            max_runs //= 2

        self._supervisor = Supervisor(context, host, self._apply)
        self._launch_queue = self._supervisor.launch_queue
        self._deliverer = OutputDeliverer(host, name, self._send_if_welcomed)
        self._hello = node_messages.Hello(
            PROTOCOL_VERSION,
            name,
            self._supervisor.journals.boot,
            os.getpid(),
            host.hardware(max_runs),
            filesystem_view(),
            OLDEST_PROTOCOL,
        )

        found = self._supervisor.recover()
        context.file_restorer.add(self._supervisor.journals.repair)
        context.file_restorer.add(self._repair_job_files)
        if found:
            log.info("found %s in the journal", counted(len(found), "run"))
        term = membership.term if membership else ("", 0)
        self._state_machine = NodeStateMachine(self._hello, found, boot_clock(), term)
        self._connection_state = ConnectionState(since=boot_clock())
        self._momctl = MomctlHandler(
            host=host,
            hello=self._hello,
            membership=membership,
            connection_state=self._connection_state,
            health=self._health if self._runs_jobs else None,
            supervisor=self._supervisor,
            state_machine=self._state_machine,
            emit=self._apply,
        )

    async def serve(self) -> None:
        state_dir, supervisor = self._state_dir, self._supervisor
        listeners = [
            await serve_unix(state_dir.shepherd_socket, lambda: ShepherdConnection(supervisor)),
            await serve_unix(state_dir.control_socket, self._momctl.new_connection),
        ]
        if self._proxy:
            listeners.append(
                await serve_unix(state_dir.client_socket, self._proxy.connection, public=True)
            )
        systemd.notify("READY=1")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick_forever())
                tasks.create_task(self._stay_connected())
                if self._runs_jobs:
                    sampler = UsageSampler(self._host, supervisor.runs, self._apply)
                    tasks.create_task(sampler.sample_forever())
                    tasks.create_task(self._health.watch_files())
                    tasks.create_task(self._health.watch_script())
                    tasks.create_task(self._health.watch_gpus())
        finally:
            if self._server:
                self._server.close()
            await supervisor.checkpoint_for_shutdown()
            for listener in listeners:
                listener.close()
            self._transfers.close()
            await supervisor.pool.close(wait=not supervisor.runs)

    # What arrives from the server.

    def on_connected(self, server: _ServerConnection) -> None:
        self._server = server
        local_address = server.transport.get_extra_info("sockname")
        if isinstance(local_address, tuple):  # A Unix socket has a path instead.
            self._host.address = local_address[0]
        self._apply(events.ServerConnected())

    def on_disconnected(self) -> None:
        self._server = None
        self._launch_queue.drop_all_builders()
        self._apply(events.ServerDisconnected())

    def on_message(self, server: _ServerConnection, message: _FromServer) -> None:
        """Gives an order to the state machine. The other messages bypass the state machine."""
        match message:
            case node_messages.Start():
                self._launch_queue.drop_builders(message.dropped_bodies)
                if message.allocations[message.rank].memory_bytes:
                    self._update_load()  # The state machine must know how much memory is free.
                self._apply(message)
            case node_messages.Welcome():
                if not self._state_machine.is_stale(message):
                    self._accept_welcome(server, message)
                self._apply(message)
            case node_messages.Order():
                self._apply(message)
            case node_messages.AttachRun():
                self._supervisor.attach_client(message)
            case node_messages.StartTransferServer():
                self._transfers.start(message)
            case node_messages.MomctlQuestion():
                self._send(self._momctl.answer(message))
            case node_messages.Renewal():
                if self._dialer:
                    self._dialer.renew_certificate(message.certificate)
            case _:
                assert_never(message)

    def on_messages_read(self) -> None:
        """Hands new runs to shepherds, once all the orders that came together have been applied."""
        self._launch_queue.dispatch()

    def _accept_welcome(self, server: _ServerConnection, welcome: node_messages.Welcome) -> None:
        """Takes on the settings in a Welcome, which the server repeats whenever they change."""
        state = self._connection_state
        state.server_name = welcome.server
        self._host.settings = welcome.settings
        if self._dialer:
            has_new_leader = self._dialer.update_membership(welcome)
            if has_new_leader and self._proxy:
                self._proxy.drop_all()
        if self._runs_jobs:
            self._health.reconfigure()
        self._update_load()
        if not server.welcomed:
            state.why_down = ""
            state.since = boot_clock()
            log.info("connected to the server, in protocol %d", welcome.protocol)
            asyncio.get_running_loop().call_soon(self._send_warnings)
        if self._proxy:
            self._proxy.open()
        server.welcomed = True

    # Events and effects.

    def _apply(self, event: events.Event) -> None:
        """Gives an event to the state machine, and performs the effects.

        An event that an effect causes waits in a queue, so that effects keep their order.
        """
        if isinstance(event, events.RunEnded):
            if event.end.ending is Ending.NEVER_BEGAN:
                self._health.check_after_start_failure()
            else:
                self._health.check_after_job()
        self._events.append(event)
        if self._is_applying:
            return
        self._is_applying = True
        try:
            while self._events:
                for effect in self._state_machine.apply(self._events.popleft(), boot_clock()):
                    self._perform(effect)
        finally:
            self._is_applying = False

    def _perform(self, effect: effects.Effect) -> None:
        supervisor = self._supervisor
        # The first three cases occur for every job.
        match effect:
            case node_messages.Update():
                self._send(effect)
            case node_messages.Start():
                self._start_count += 1
                self._launch_queue.add(effect, self._health.check_before_job())
            case effects.DiscardRun():
                # This waits for the start orders that came with it, which are more urgent.
                asyncio.get_running_loop().call_soon(supervisor.journals.discard, effect.run)
            case node_messages.Launch():
                supervisor.permit_launch(effect)
            case node_messages.SetWalltime():
                supervisor.set_walltime(effect)
            case node_messages.SignalRun():
                supervisor.signal(effect)
            case node_messages.SetSuspension() | node_messages.TakeCheckpoint():
                supervisor.add_standing_order(effect)
            case effects.StopRun():
                log.info("job %s: %s", effect.run.number, effect.note or "stopping it, as ordered")
                supervisor.stop(effect)
            case effects.KillRun():
                supervisor.kill(effect)
            case node_messages.Purge():
                self._image_cleaner.remove(effect.pending_deletions)
            case node_messages.Deliver():
                self._deliverer.deliver(effect)
            case node_messages.Report():
                effect.wall_clock = time.time()
                self._send(effect)
            case node_messages.Hello() | node_messages.Purged() | node_messages.NodeWarning():
                self._send(effect)
            case effects.TryStandbys():
                if self._dialer and self._server:
                    self._dialer.look_for_new_leader(self._server)
            case effects.DropConnection():
                if self._server:
                    self._note_disconnected(effect.why, refused=effect.refused)
                    self._server.abort()
            case _:
                assert_never(effect)

    # What is sent to the server.

    def _send(self, message: node_messages.NodeMessage) -> None:
        if self._server:
            self._server.send(message)

    def _send_if_welcomed(self, message: node_messages.Delivered) -> None:
        if self._server and self._server.welcomed:
            self._server.send(message)

    def _forward_warning(self, record: logging.LogRecord, text: str) -> None:
        """Sends a logged warning to the server, now or at the next connection."""
        # The server keeps its own record of what happens to the connection.
        if getattr(record, "about_connection", False):
            return
        run = getattr(record, "run", None)
        self._unsent_warnings.append(node_messages.NodeWarning(time.time(), text, run))
        self._send_warnings()

    def _send_warnings(self) -> None:
        while self._unsent_warnings and self._server and self._server.welcomed:
            self._server.send(self._unsent_warnings.popleft())

    def _announce_hardware(self) -> None:
        """Reconnects if the hardware has changed, because only a Hello describes the hardware."""
        hardware = self._host.hardware(self._hello.hardware.max_runs)
        if hardware != self._hello.hardware:
            self._hello.hardware = hardware
            if self._server:
                self._server.abort()

    # Periodic work.

    async def _tick_forever(self) -> None:
        count_at_last_release = 0
        count_at_last_housekeeping = 0
        while True:
            for _ in range(_HOUSEKEEPING_EVERY_TICKS):
                if self._runs_jobs:
                    self._supervisor.tick()
                self._update_load()
                self._transfers.reap()
                await asyncio.sleep(_TICK_S)
            self._log.tidy(self._host.settings.keep_logs_days)
            if self._dialer:
                self._dialer.store_renewed_certificate()
            # Memory is released once after each burst of jobs, when the node is idle again.
            count = self._start_count
            burst_is_over = count != count_at_last_release and count == count_at_last_housekeeping
            if burst_is_over and self._supervisor.is_idle():
                release_memory()
                count_at_last_release = count
            count_at_last_housekeeping = count

    def _update_load(self) -> None:
        """Gives the state machine a tick, with the node's present load and health."""
        load = self._health.load() if self._runs_jobs else node_messages.NodeLoad()
        self._apply(events.NodeTick(load))

    def _repair_job_files(self) -> None:
        if self._host.repair():
            self._health.check_now()

    # Staying connected.

    async def _stay_connected(self) -> None:
        """Connects to the server, and reconnects with a growing pause whenever that fails."""
        pause_s = _MIN_RECONNECT_PAUSE_S
        max_pause_s = (
            _MAX_REMOTE_RECONNECT_PAUSE_S if self._dialer else _MAX_LOCAL_RECONNECT_PAUSE_S
        )
        if self._runs_jobs:
            await self._health.wait_for_first_gpu_count()
        while True:
            try:
                connection = await self._connect()
            except OSError as error:
                self._note_disconnected(f"cannot reach the server: {error.strerror or error}")
            else:
                await connection.closed.wait()
                if connection.welcomed:
                    self._note_disconnected("lost the server; jobs keep running")
                    pause_s = _MIN_RECONNECT_PAUSE_S
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(pause_s * 2, max_pause_s)

    async def _connect(self) -> _ServerConnection:
        connection = _ServerConnection(self, self._connection_state)
        if self._dialer:
            await self._dialer.connect(connection)
        else:
            await connect_unix(self._state_dir.node_socket, connection)
        return connection

    def _note_disconnected(self, why: str, *, refused: bool = False) -> None:
        """Records why there is no connection, for the log, momctl and forwarded commands."""
        state = self._connection_state
        if why != state.why_down:
            log.warning("%s", why, extra={"about_connection": True})
        if not state.why_down:
            state.since = boot_clock()
        state.why_down = why
        if self._proxy:
            self._proxy.close(why, refused=refused)
