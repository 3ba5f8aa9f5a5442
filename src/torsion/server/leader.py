"""The server that leads, put together."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from torsion.cluster import service
from torsion.cluster.events import Answer, CloseLink, Effect, Finished, Settled, Tell, Tick
from torsion.daemon import systemd
from torsion.daemon.couriers import Couriers
from torsion.daemon.directory import Directory
from torsion.daemon.process import Surroundings, release_memory
from torsion.server.accounting import Accounting
from torsion.server.clients import Clients
from torsion.server.dispatch import Dispatch
from torsion.server.links import Links
from torsion.server.mailing import Mailer
from torsion.server.pipeline import Deposed, Pipeline
from torsion.server.switchboard import Switchboard
from torsion.server.trend import Trend
from torsion.store import leftovers
from torsion.store.interface import Store, StoreError
from torsion.store.location import Location
from torsion.wire.connection import serve_unix
from torsion.wire.facts import ServerHost

log = logging.getLogger(__name__)
_TICK_S = 0.2
_HOUSEKEEPING_S = 1.0
_TIDY_EVERY_S, _TIDY_BACKLOG_EVERY_S = 10.0, 0.05
_ACCOUNTING_DELAY_S = 0.05
_OWN_DESCRIPTORS = 48


class Leader:
    def __init__(
        self,
        surroundings: Surroundings,
        store: Store,
        location: Location | None,
        servers: Callable[[], list[ServerHost]],
    ) -> None:
        self._servers, pipeline = servers, Pipeline(store)
        self._home, self._log = surroundings.home, surroundings.log
        self._pipeline = pipeline
        self._accounting = Accounting(
            pipeline, self._home.accounting, surroundings.log, location.id if location else ""
        )
        self._mailer = Mailer(pipeline)
        self._history_grew = asyncio.Event()
        self._trend = Trend(pipeline)
        self._links = Links(pipeline)
        directory = Directory(pipeline.engine.cluster.server.name)
        self._dispatch = Dispatch(pipeline, directory)
        self._couriers = Couriers(self._home)
        self._switchboard = Switchboard(pipeline, self._links, self._couriers)
        shared = pipeline.engine.cluster.server.shared
        # On a shared cluster, the other half is for hosts.
        most_clients = (surroundings.open_files - _OWN_DESCRIPTORS) // (2 if shared else 1)
        self._clients = Clients(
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
            from torsion.server.gate import Gate

            self._gate = Gate(
                self._home, pipeline, self._clients, self._links, location.url if location else ""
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
        systemd.notify("READY=1")
        deposed = False
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pipeline.run(self._perform, self._drop_connections))
                tasks.create_task(self._tick())
                tasks.create_task(self._clients.serve_turns())
                tasks.create_task(self._write_accounting())
                tasks.create_task(self._keep_house())
                tasks.create_task(self._tidy())
                tasks.create_task(self._mailer.run())
                if gate:
                    tasks.create_task(gate.serve())
        except* Deposed:
            deposed = True
        finally:
            for listener in listeners:
                listener.close()
            if gate:
                gate.close()
            self._drop_connections()
            self._couriers.close()
            if not deposed:
                self._accounting.catch_up()

    def _note_servers(self) -> None:
        if servers := self._servers():
            self._pipeline.feed(lambda engine, _: service.note_servers(engine.cluster, servers))

    def _perform(self, effects: list[Effect]) -> None:
        links = self._links.connected
        finished, told = set(), set()
        for effect in effects:
            if isinstance(effect, Tell):
                if link := links.get(effect.link):
                    self._dispatch.send(link, effect.order)
                    told.add(link)
            elif isinstance(effect, Answer):
                self._clients.answer(effect.client, effect.reply)
            elif isinstance(effect, Finished):
                finished.add((effect.number, effect.whole))
            elif isinstance(effect, Settled):
                finished.add((effect.number, False))
            elif isinstance(effect, CloseLink):
                if link := links.get(effect.link):
                    link.flush()
                    link.abort()
            else:
                log.log(logging.WARNING if effect.warning else logging.INFO, "%s", effect.text)
        # Now, not on the loop's next turn: closing the next batch would come first.
        for link in told:
            link.flush()
        if finished:
            self._clients.finished(finished)
        if effects:
            self._history_grew.set()

    def _terminate(self) -> None:
        with suppress(OSError), open(self._home.stopped_file, "w"):
            pass
        signal.raise_signal(signal.SIGTERM)

    def _drop_connections(self) -> None:
        self._links.drop_all()
        self._clients.drop_all()

    async def _tick(self) -> None:
        while True:
            self._pipeline.feed(lambda engine, now: engine.apply(Tick(), now))
            self._switchboard.tick()
            self._dispatch.review()
            await asyncio.sleep(_TICK_S)

    async def _write_accounting(self) -> None:
        while True:
            while self._accounting.catch_up():
                await asyncio.sleep(0)
            self._clients.finished(set(), history_grew=True)
            await self._history_grew.wait()
            await asyncio.sleep(_ACCOUNTING_DELAY_S)
            self._history_grew.clear()

    async def _tidy(self) -> None:
        pipeline, accounting, behind = self._pipeline, self._accounting, False
        while True:
            await asyncio.sleep(0 if behind else _TIDY_EVERY_S)
            behind = pipeline.feed(lambda engine, now: engine.tidy(now, accounting.secured_through))
            tidying = pipeline.engine.cluster.changes.tidying
            if tidying:
                for path in leftovers.remove_old(self._home, tidying.forget_jobs_before):
                    log.info("removed %s, which is older than job_history_duration", path)
            await asyncio.sleep(_TIDY_BACKLOG_EVERY_S)
            with suppress(StoreError):
                behind = behind and tidying is not None and pipeline.store.is_untidy(tidying)

    async def _keep_house(self) -> None:
        pipeline = self._pipeline
        commits = released_at = 0
        while True:
            await asyncio.sleep(_HOUSEKEEPING_S)
            self._clients.tick()
            self._note_servers()
            self._trend.tick(time.time())
            self._log.tidy(pipeline.engine.cluster.server.log_keep_days)
            if self._gate:
                self._gate.renew_certificates()
            self._history_grew.set()
            await self._accounting.save_cursor()
            if released_at != commits == pipeline.commits:
                release_memory()
                released_at = commits
            commits = pipeline.commits
