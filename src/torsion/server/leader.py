"""The server that leads, put together."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from torsion.daemon import systemd
from torsion.daemon.daemonize import DaemonContext, release_memory
from torsion.daemon.transfer_launcher import TransferLauncher
from torsion.daemon.user_lookup import UserLookup
from torsion.model.changes import Pruning
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Finding, ServerHost
from torsion.protocol.connection import serve_unix
from torsion.rules.events import (
    DisconnectNode,
    Effect,
    JobFinished,
    RunSettled,
    SendOrder,
    SendReply,
    ServersListed,
    Tick,
)
from torsion.server import store_fault
from torsion.server.accounting import Accounting
from torsion.server.backup import partial_files
from torsion.server.backup.automatic import AutomaticBackups, BackupSchedule, copier_of
from torsion.server.backup.revocation_record import RevocationRecorder
from torsion.server.commit.high_water import HighWater
from torsion.server.commit.pipeline import Deposed, Pipeline
from torsion.server.mailer import Mailer
from torsion.server.net.client_connections import ClientConnections
from torsion.server.net.node_connections import NodeConnections
from torsion.server.net.send_orders import OrderSender
from torsion.server.net.stream_broker import StreamBroker
from torsion.server.utilisation_history import UtilisationHistory
from torsion.store import replaced_stores
from torsion.store.erasing import ERASURE_CURSOR
from torsion.store.interface import Store, StoreAway, StoreDamaged, StoreError
from torsion.store.location import PostgresLocation
from torsion.store.sqlite import SqliteStore

log = logging.getLogger(__name__)
_TICK_S = 0.2
_HOUSEKEEPING_S = 1.0
_TIDY_EVERY_S, _TIDY_BACKLOG_EVERY_S = 10.0, 0.05
_ACCOUNTING_DELAY_S = 0.05
_MAIL_EVERY_S = 0.25
_OWN_DESCRIPTORS = 48
# A shorter jump is more likely a reboot than a wrong clock.
_NOTABLE_JUMP_S = _JUMP_IS_NEWS_FOR_S = 24 * 3600


class Leader:
    def __init__(
        self,
        surroundings: DaemonContext,
        store: Store,
        location: PostgresLocation | None,
        servers: Callable[[], list[ServerHost]],
    ) -> None:
        self._servers, pipeline = servers, Pipeline(store, surroundings.log.clock.jumps)
        self._home, self._log = surroundings.home, surroundings.log
        self._pipeline = pipeline
        pipeline.write_ahead = RevocationRecorder(
            self._home.revocations, pipeline.engine.cluster
        ).write_ahead
        pipeline.findings = self._findings
        self._backups = AutomaticBackups(self._home, copier_of(store, self._home, location))
        self._last_erasure = store.cursor(ERASURE_CURSOR)
        self._commits_seen = self._commits_at_release = 0
        self._accounting = Accounting(
            pipeline, self._home.accounting, surroundings.log, location.id if location else ""
        )
        self._mailer = Mailer(pipeline)
        self._history_grew = asyncio.Event()
        self._trend = UtilisationHistory(pipeline)
        self._links = NodeConnections(pipeline)
        directory = UserLookup(pipeline.engine.cluster.server.name)
        self._dispatch = OrderSender(pipeline, directory)
        self._couriers = TransferLauncher(self._home)
        self._switchboard = StreamBroker(pipeline, self._links, self._couriers)
        shared = pipeline.engine.cluster.server.shared
        # On a shared cluster, the other half is for hosts.
        most_clients = (surroundings.open_files - _OWN_DESCRIPTORS) // (2 if shared else 1)
        self._clients = ClientConnections(
            pipeline,
            directory,
            self._accounting,
            self._switchboard,
            self._trend,
            most_clients,
            self._terminate,
        )
        self._gate = None
        if shared:
            # Only here, to spare a personal cluster the memory that cryptography takes.
            from torsion.server.net.tls_listener import TlsListener

            self._gate = TlsListener(
                self._home, pipeline, self._clients, self._links, location.url if location else ""
            )
        server = pipeline.engine.cluster.server
        self._high_water = HighWater(
            self._home, server.incarnation, server.next_job_number, store.last_sequence()
        )

    async def serve(self) -> None:
        """Returns if it is deposed."""
        self._note_servers()
        await self._pipeline.start()
        home, gate = self._home, self._gate
        listeners = [] if gate else [await serve_unix(home.node_socket, self._links.connection)]
        listeners += [
            await serve_unix(home.client_socket, self._clients.connection, public=bool(gate))
        ]
        with suppress(FileNotFoundError):
            os.unlink(self._home.stopped_file)
        store_fault.clear(home)
        systemd.notify("READY=1")
        deposed, damage = False, None
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pipeline.run(self._perform, self._drop_connections))
                tasks.create_task(self._clients.serve_turns())
                tasks.create_task(_repeat(self._tick, _TICK_S))
                tasks.create_task(_repeat(self._write_accounting, _ACCOUNTING_DELAY_S))
                tasks.create_task(
                    _repeat(self._keep_house, _HOUSEKEEPING_S, begins_with_pause=True)
                )
                tasks.create_task(_repeat(self._tidy, _TIDY_EVERY_S, begins_with_pause=True))
                tasks.create_task(_repeat(self._mailer.send_new, _MAIL_EVERY_S))
                tasks.create_task(_repeat(self._mailer.send_deferred, _HOUSEKEEPING_S))
                if gate:
                    tasks.create_task(gate.serve())
        except* Deposed:
            deposed = True
        except* StoreDamaged as errors:
            damage = errors.exceptions[0]
        finally:
            self._backups.close()
            for listener in listeners:
                listener.close()
            if gate:
                gate.close()
            self._drop_connections()
            self._couriers.close()
            if not deposed:
                self._accounting.catch_up()
            self._high_water.note_sequence(self._accounting.written_through)
            self._high_water.close()
        if damage:
            raise damage

    def _findings(self) -> Iterator[Finding]:
        yield from self._accounting.findings()
        yield from self._backups.findings()
        yield from self._mailer.findings()
        if failure := self._high_water.failure:
            remedy = "mend that; the file keeps ids from being given out again if the store is lost"
            yield Finding(True, "server", f"it {failure}", remedy)
        for jump in self._pipeline.now().jumps:
            if jump.size_s > _NOTABLE_JUMP_S and jump.lasted_s < _JUMP_IS_NEWS_FOR_S:
                size = format_duration(jump.size_s)
                cause = f"its clock has jumped {size} ahead, or the cluster stood still that long"
                yield Finding(False, "server", cause, "check the clock; nothing is pruned by that")

    def _note_servers(self) -> None:
        if servers := self._servers():
            self._pipeline.feed(lambda engine, _: engine.take_notice(ServersListed(servers)))

    def _perform(self, effects: list[Effect]) -> None:
        """No reply leaves until the store's files are in place, and its ids are marked as used."""
        if isinstance(store := self._pipeline.store, SqliteStore):
            store.keep_files_in_place()
        self._high_water.note_number(self._pipeline.engine.committed_next_number)
        links = self._links.connected
        finished, told, fault = set(), set(), None
        for effect in effects:
            try:
                if isinstance(effect, SendOrder):
                    if link := links.get(effect.link):
                        self._dispatch.send(link, effect.order)
                        told.add(link)
                elif isinstance(effect, SendReply):
                    self._clients.answer(effect.client, effect.reply)
                elif isinstance(effect, JobFinished):
                    finished.add((effect.number, effect.whole))
                elif isinstance(effect, RunSettled):
                    finished.add((effect.number, False))
                elif isinstance(effect, DisconnectNode):
                    if link := links.get(effect.link):
                        link.flush()
                        link.abort()
                else:
                    log.log(logging.WARNING if effect.warning else logging.INFO, "%s", effect.text)
            except Exception as error:
                # The other effects are committed too, so they are performed first.
                fault = fault or error
        # Now, not on the loop's next turn: closing the next batch would come first.
        for link in told:
            link.flush()
        if finished:
            self._clients.finished(finished)
        if effects:
            self._history_grew.set()
        if fault:
            raise fault

    def _terminate(self) -> None:
        with suppress(OSError), open(self._home.stopped_file, "w"):
            pass
        signal.raise_signal(signal.SIGTERM)

    def _drop_connections(self) -> None:
        self._links.drop_all()
        self._clients.drop_all()

    async def _tick(self) -> None:
        self._pipeline.feed(lambda engine, now: engine.apply(Tick(), now))
        self._switchboard.tick()
        self._dispatch.review()

    async def _write_accounting(self) -> None:
        self._history_grew.clear()
        while self._accounting.catch_up():
            await asyncio.sleep(0)
        self._high_water.note_sequence(self._accounting.written_through)
        self._clients.finished(set(), history_grew=True)
        await self._history_grew.wait()

    async def _tidy(self) -> None:
        partial_files.remove_abandoned(self._home)
        while tidying := self._tidy_a_little():
            for path in replaced_stores.remove_old(self._home, tidying.forget_jobs_before):
                log.info("removed %s, which is older than job_history_duration", path)
            await asyncio.sleep(_TIDY_BACKLOG_EVERY_S)
            if not self._pipeline.store.is_untidy(tidying):
                return

    def _tidy_a_little(self) -> Pruning | None:
        """No job is pruned that accounting or mail still needs."""
        unneeded_through = self._accounting.secured_through
        if (first_for_mail := self._mailer.first_needed()) is not None:
            unneeded_through = min(unneeded_through, first_for_mail - 1)
        if not self._pipeline.feed(lambda engine, now: engine.tidy(now, unneeded_through)):
            return None
        return self._pipeline.engine.cluster.changes.tidying

    async def _keep_house(self) -> None:
        pipeline = self._pipeline
        self._clients.tick()
        self._note_servers()
        self._trend.tick(time.time())
        self._log.tidy(pipeline.engine.cluster.server.log_keep_days)
        if self._gate:
            self._gate.renew_certificates()
        self._history_grew.set()
        await self._accounting.save_cursor()
        await self._high_water.maintain()
        commits = pipeline.commits
        if commits != self._commits_seen:
            self._last_erasure = pipeline.store.cursor(ERASURE_CURSOR)
        elif commits != self._commits_at_release:
            release_memory()
            self._commits_at_release = commits
        self._commits_seen = commits
        self._backups.tick(
            BackupSchedule.of(pipeline.engine.cluster, self._last_erasure), pipeline.now()
        )


async def _repeat(
    step: Callable[[], Awaitable[None]], pause_s: float, *, begins_with_pause: bool = False
) -> None:
    """A step that fails costs that turn, not the server. Each kind of failure is logged once."""
    logged: set[type] = set()
    if begins_with_pause:
        await asyncio.sleep(pause_s)
    while True:
        try:
            await step()
        except StoreAway:
            pass  # The pipeline says so.
        except Exception as error:
            if type(error) not in logged:
                logged.add(type(error))
                is_fault = not isinstance(error, StoreError)
                log.error("a background task failed: %s", error, exc_info=is_fault)
        await asyncio.sleep(pause_s)
