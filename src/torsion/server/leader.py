"""The leading server: it puts the parts together, performs effects, and runs the periodic work."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, assert_never

from torsion.daemon import systemd
from torsion.daemon.daemonize import DaemonContext, release_memory
from torsion.daemon.transfer_launcher import TransferLauncher
from torsion.daemon.user_lookup import UserLookup
from torsion.model.changes import Pruning
from torsion.pbs.units import describe_duration
from torsion.protocol.api_types import Finding, ServerHost
from torsion.protocol.connection import UnixListener, serve_unix
from torsion.rules.events import (
    DisconnectNode,
    Effect,
    JobFinished,
    LogNotice,
    RunSettled,
    SendOrder,
    SendReply,
    ServersListed,
    Tick,
)
from torsion.server import store_fault
from torsion.server.accounting import Accounting
from torsion.server.backup import partial_files
from torsion.server.backup.automatic import AutomaticBackups, BackupSchedule, copy_function
from torsion.server.backup.revocation_record import RevocationRecorder
from torsion.server.commit.high_water import HighWaterWriter
from torsion.server.commit.pipeline import LeadershipLost, Pipeline
from torsion.server.mailer import Mailer
from torsion.server.net.authentication import Authenticator
from torsion.server.net.client_connections import ClientConnections
from torsion.server.net.fair_queue import FairQueue
from torsion.server.net.node_connections import NodeConnection, NodeConnections
from torsion.server.net.query_runner import QueryRunner
from torsion.server.net.request_dispatch import RequestDispatcher
from torsion.server.net.send_orders import OrderSender
from torsion.server.net.stream_broker import StreamBroker
from torsion.server.queries.cluster_summary import ClusterInfo
from torsion.server.queries.router import QueryRouter
from torsion.server.queries.wait import HISTORY, WaitKey
from torsion.server.utilisation_history import UtilisationHistory
from torsion.store import replaced_stores
from torsion.store.erasing import ERASURE_CURSOR
from torsion.store.interface import Store, StoreAway, StoreDamaged, StoreError
from torsion.store.location import PostgresLocation
from torsion.store.sqlite import SqliteStore

if TYPE_CHECKING:
    from torsion.server.net.tls_listener import TlsListener

log = logging.getLogger(__name__)
_TICK_INTERVAL_S = 0.2
_HOUSEKEEPING_INTERVAL_S = 1.0
_PRUNE_INTERVAL_S = 10.0
_PRUNE_BACKLOG_INTERVAL_S = 0.05
_ACCOUNTING_INTERVAL_S = 0.05
_NEW_MAIL_INTERVAL_S = 0.25
_DEFERRED_MAIL_INTERVAL_S = 1.0
# The server keeps this many file descriptors for its own files.
_RESERVED_DESCRIPTORS = 48
# A shorter jump of the clock is more likely a reboot than a wrong clock.
_MIN_REPORTED_JUMP_S = 24 * 3600
_REPORT_JUMP_FOR_S = 24 * 3600


class Leader:
    """The server for as long as it leads the cluster. A server on SQLite always leads."""

    def __init__(
        self,
        context: DaemonContext,
        store: Store,
        location: PostgresLocation | None,
        list_servers: Callable[[], list[ServerHost]],
    ) -> None:
        """`location` is None on SQLite. `list_servers` returns the servers that share the store."""
        state_dir = context.state_dir
        self._state_dir = state_dir
        self._log = context.log
        self._list_servers = list_servers

        pipeline = Pipeline(store, context.log.clock.jumps)
        revocations = RevocationRecorder(state_dir.revocations, pipeline.engine.cluster)
        pipeline.write_ahead = revocations.write_ahead
        pipeline.findings = self._findings
        self._pipeline = pipeline
        server = pipeline.engine.cluster.server

        # The parts that work from what has been committed.
        self._backups = AutomaticBackups(state_dir, copy_function(store, state_dir, location))
        self._last_erasure = store.cursor(ERASURE_CURSOR)
        self._commits_at_housekeeping = 0
        self._commits_at_memory_release = 0
        server_id = location.id if location else ""
        self._accounting = Accounting(pipeline, state_dir.accounting, context.log, server_id)
        self._mailer = Mailer(pipeline)
        self._history_grew = asyncio.Event()
        self._utilisation = UtilisationHistory(pipeline)

        # The parts that talk to nodes.
        user_lookup = UserLookup(server.name)
        self._nodes = NodeConnections(pipeline)
        self._orders = OrderSender(pipeline, user_lookup)
        self._transfers = TransferLauncher(state_dir)
        self._broker = StreamBroker(pipeline, self._nodes, self._transfers)

        # The parts that talk to clients.
        max_clients = context.open_files - _RESERVED_DESCRIPTORS
        if server.shared:
            max_clients //= 2  # The other half of the descriptors is for hosts.
        authenticator = Authenticator(pipeline, user_lookup)
        self._fair_queue = FairQueue()
        cluster_info = ClusterInfo(
            pipeline, self._utilisation, lambda: (self._clients.count, max_clients)
        )
        router = QueryRouter(pipeline, cluster_info, self._terminate)
        self._queries = QueryRunner(pipeline, router, self._accounting, self._fair_queue)
        dispatcher = RequestDispatcher(
            pipeline, authenticator, self._queries, self._broker, self._fair_queue
        )
        self._clients: ClientConnections = ClientConnections(
            pipeline,
            authenticator,
            max_clients,
            on_request=dispatcher.handle,
            on_close=self._queries.stop_waiting,
        )
        self._tls_listener = self._listen_for_hosts(location) if server.shared else None

        self._high_water = HighWaterWriter(
            state_dir, server.incarnation, server.next_job_number, store.last_sequence()
        )

    def _listen_for_hosts(self, location: PostgresLocation | None) -> "TlsListener":
        # Importing this here spares a personal cluster the memory that cryptography takes.
        from torsion.server.net.tls_listener import TlsListener

        store_url = location.url if location else ""
        listener = TlsListener(
            self._state_dir, self._pipeline, self._clients, self._nodes, store_url
        )
        self._queries.join_directions = listener.join_directions
        return listener

    async def serve(self) -> None:
        """Serves until it is cancelled. Returns if this server is no longer the leader."""
        self._note_servers()
        await self._pipeline.start()
        listeners = await self._listen_locally()
        with suppress(FileNotFoundError):
            os.unlink(self._state_dir.stopped_file)
        store_fault.clear(self._state_dir)
        systemd.notify("READY=1")
        still_leads = True
        damage = None
        try:
            await self._run_tasks()
        except* LeadershipLost:
            still_leads = False
        except* StoreDamaged as errors:
            damage = errors.exceptions[0]
        finally:
            self._backups.close()
            for listener in listeners:
                listener.close()
            if self._tls_listener:
                self._tls_listener.close()
            self._drop_connections()
            self._transfers.close()
            if still_leads:
                self._accounting.catch_up()
            self._high_water.note_sequence(self._accounting.written_through)
            self._high_water.close()
        if damage:
            raise damage

    async def _listen_locally(self) -> list[UnixListener]:
        """Opens the Unix sockets. On a shared cluster, every node connects over TLS instead."""
        state_dir = self._state_dir
        is_shared = self._tls_listener is not None
        listeners = []
        if not is_shared:
            listeners.append(await serve_unix(state_dir.node_socket, self._nodes.new_connection))
        listeners.append(
            await serve_unix(
                state_dir.client_socket, self._clients.new_connection, public=is_shared
            )
        )
        return listeners

    async def _run_tasks(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pipeline.run(self._perform_effects, self._drop_connections))
            tasks.create_task(self._fair_queue.serve(self._pipeline.yield_to_commits))
            tasks.create_task(_repeat(self._tick, _TICK_INTERVAL_S))
            tasks.create_task(_repeat(self._write_accounting, _ACCOUNTING_INTERVAL_S))
            tasks.create_task(
                _repeat(self._do_housekeeping, _HOUSEKEEPING_INTERVAL_S, pause_first=True)
            )
            tasks.create_task(_repeat(self._prune, _PRUNE_INTERVAL_S, pause_first=True))
            tasks.create_task(_repeat(self._mailer.send_new, _NEW_MAIL_INTERVAL_S))
            tasks.create_task(_repeat(self._mailer.send_deferred, _DEFERRED_MAIL_INTERVAL_S))
            if self._tls_listener:
                tasks.create_task(self._tls_listener.serve())

    def _perform_effects(self, effects: list[Effect]) -> None:
        """Performs the effects of a batch that has been committed."""
        # No reply leaves until the store's files are in place and the new ids are marked as used.
        store = self._pipeline.store
        if isinstance(store, SqliteStore):
            store.keep_files_in_place()
        self._high_water.note_number(self._pipeline.engine.committed_next_number)
        nodes = self._nodes.connected
        to_flush: set[NodeConnection] = set()
        changed: set[WaitKey] = set()
        first_error = None
        for effect in effects:
            try:
                match effect:
                    case SendOrder():
                        if connection := nodes.get(effect.connection_id):
                            self._orders.send(connection, effect.order)
                            to_flush.add(connection)
                    case SendReply():
                        self._clients.send_reply(effect.client, effect.reply)
                    case JobFinished():
                        changed.add((effect.number, effect.whole))
                    case RunSettled():
                        changed.add((effect.number, False))
                    case DisconnectNode():
                        if connection := nodes.get(effect.connection_id):
                            connection.flush()
                            connection.abort()
                    case LogNotice():
                        level = logging.WARNING if effect.warning else logging.INFO
                        log.log(level, "%s", effect.text)
                    case _:
                        assert_never(effect)
            except Exception as error:
                # The other effects are committed too, so they are performed before this is raised.
                first_error = first_error or error
        # Left to the event loop, these flushes would come only after the next batch is closed.
        for connection in to_flush:
            connection.flush()
        if changed:
            self._queries.wake(changed)
        if effects:
            self._history_grew.set()
        if first_error:
            raise first_error

    def _findings(self) -> Iterator[Finding]:
        """Yields the problems with the server's own files and clock, for `torsion doctor`."""
        yield from self._accounting.findings()
        yield from self._backups.findings()
        yield from self._mailer.findings()
        if failure := self._high_water.failure:
            remedy = "fix that; the file keeps ids from being given out again if the store is lost"
            yield Finding(True, "server", f"it {failure}", remedy)
        for jump in self._pipeline.now().jumps:
            if jump.size_s > _MIN_REPORTED_JUMP_S and jump.lasted_s < _REPORT_JUMP_FOR_S:
                size = describe_duration(jump.size_s)
                cause = f"its clock has jumped {size} ahead, or the cluster was down for that long"
                remedy = "check the clock; nothing is pruned because of the jump"
                yield Finding(False, "server", cause, remedy)

    def _terminate(self) -> None:
        """Stops the server for `qterm`, and leaves a file to show that this was on purpose."""
        with suppress(OSError), open(self._state_dir.stopped_file, "w"):
            pass
        signal.raise_signal(signal.SIGTERM)

    def _drop_connections(self) -> None:
        self._nodes.disconnect_all()
        self._clients.disconnect_all()

    # Periodic work

    async def _tick(self) -> None:
        self._pipeline.apply(Tick())
        self._broker.tick()
        # This is also done with each sample, but a new node should count from the start.
        self._utilisation.capacity.tick(time.time())
        self._orders.review_closed_accounts()

    async def _write_accounting(self) -> None:
        """Writes the new accounting records, and then waits until there may be more."""
        self._history_grew.clear()
        while self._accounting.catch_up():
            await asyncio.sleep(0)
        self._high_water.note_sequence(self._accounting.written_through)
        self._queries.wake({HISTORY})
        await self._history_grew.wait()

    async def _prune(self) -> None:
        """Deletes old records, a few in each batch, until none is left to delete."""
        partial_files.remove_abandoned(self._state_dir)
        while pruning := self._add_pruning_to_batch():
            for path in replaced_stores.remove_old(self._state_dir, pruning.forget_jobs_before):
                log.info("removed %s, which is older than job_history_duration", path)
            await asyncio.sleep(_PRUNE_BACKLOG_INTERVAL_S)
            if not self._pipeline.store.has_more_to_prune(pruning):
                return

    def _add_pruning_to_batch(self) -> Pruning | None:
        # No job is pruned while accounting or mail still needs it.
        unneeded_through = self._accounting.saved_through
        if (first_for_mail := self._mailer.first_needed()) is not None:
            unneeded_through = min(unneeded_through, first_for_mail - 1)
        if not self._pipeline.run_step(lambda engine, now: engine.prune(now, unneeded_through)):
            return None
        return self._pipeline.engine.cluster.changes.pruning

    async def _do_housekeeping(self) -> None:
        pipeline = self._pipeline
        self._queries.end_long_waits()
        self._clients.tick()
        self._note_servers()
        self._utilisation.tick(time.time())
        self._log.tidy(pipeline.engine.cluster.server.log_keep_days)
        if self._tls_listener:
            self._tls_listener.renew_certificates()
        self._history_grew.set()
        await self._accounting.save_cursor()
        await self._high_water.maintain()
        commit_count = pipeline.commit_count
        if commit_count != self._commits_at_housekeeping:
            self._last_erasure = pipeline.store.cursor(ERASURE_CURSOR)
        elif commit_count != self._commits_at_memory_release:
            # The server has just become idle.
            release_memory()
            self._commits_at_memory_release = commit_count
        self._commits_at_housekeeping = commit_count
        schedule = BackupSchedule.from_settings(pipeline.engine.cluster, self._last_erasure)
        self._backups.tick(schedule, pipeline.now())

    def _note_servers(self) -> None:
        if servers := self._list_servers():
            self._pipeline.run_step(lambda engine, _: engine.take_notice(ServersListed(servers)))


async def _repeat(
    step: Callable[[], Awaitable[None]], pause_s: float, *, pause_first: bool = False
) -> None:
    """Runs `step` for ever. A failure does not stop the server, and each kind is logged once."""
    logged_kinds: set[type] = set()
    if pause_first:
        await asyncio.sleep(pause_s)
    while True:
        try:
            await step()
        except StoreAway:
            pass  # The pipeline reports this.
        except Exception as error:
            if type(error) not in logged_kinds:
                logged_kinds.add(type(error))
                is_bug = not isinstance(error, StoreError)
                log.error("a background task failed: %s", error, exc_info=is_bug)
        await asyncio.sleep(pause_s)
