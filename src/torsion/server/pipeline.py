"""The commit pipeline: while one batch is being synced, the next one fills."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from torsion.cluster.events import Effect, Now
from torsion.model.clock import Jump
from torsion.model.records import Changes
from torsion.server.committer import Committer
from torsion.server.engine import Engine
from torsion.store.erasing import erase_purged
from torsion.store.interface import Store, StoreAway, StoreError
from torsion.wire.facts import Finding

log = logging.getLogger(__name__)
_PROBE_EVERY_S = 0.5
# A probe is about as large as an ordinary commit, so that its success means something.
_PROBE_BYTES = 32 * 1024
_LONGEST_COUNTED_GAP_S = 1.0
_LONGEST_YIELD_S = 0.05
_MANY_ALLOTMENTS, _BUSY_COMMIT_EVERY_S = 32, 0.008


class Deposed(Exception):
    """Another server may lead by now, so this one must do nothing more."""


class Clock:
    """Uptime leaves out any spell for which the server was frozen, which is not nodes' silence."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._uptime = 0.0
        self.find_jumps: Callable[[float], tuple[Jump, ...]] = lambda wall: ()

    def __call__(self) -> Now:
        previous, self._last = self._last, time.monotonic()
        self._uptime += min(self._last - previous, _LONGEST_COUNTED_GAP_S)
        wall = time.time()
        return Now(wall, self._uptime, self.find_jumps(wall))


class Pipeline:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.now = Clock()
        self.engine = self._load()
        # Why changes are refused, or empty while they are accepted.
        self.refusing = ""
        self.store_is_away = False  # So the refusal should soon be over.
        self.commits, self._committed_at = 0, 0.0
        self.spoiled = False  # The rules raised, or commits have ended, so memory is of no use.
        # About the server's own files, for doctor.
        self.findings: Callable[[], Iterable[Finding]] = tuple
        # Given each batch's changes. The call that it returns runs off the loop, before the commit.
        self.write_ahead: Callable[[Changes], Callable[[], None] | None] = lambda changes: None
        self._work = asyncio.Event()
        self._committer = Committer()
        self._between_commits = asyncio.Event()
        self._between_commits.set()

    def feed(self, step: Callable[[Engine, Now], None]) -> bool:
        """Runs one step of the rules. False if it was not taken."""
        if self.refusing or self.spoiled:
            return False
        self._work.set()
        try:
            step(self.engine, self.now())
        except StoreAway as error:
            self._refuse(error)
            self.spoiled = True
        except Exception:
            log.exception("a fault in the server's rules")
            self.spoiled = True
        return not self.spoiled

    async def run(self, perform: Callable[[list[Effect]], None], reset: Callable[[], None]) -> None:
        """`reset` must drop every connection that waits for an effect, for those are lost."""
        try:
            while True:
                if self.refusing:
                    reset()
                    await self._reload()
                await self._work.wait()
                await self._linger()
                self._work.clear()
                try:
                    await self._commit_one_batch(perform)
                except Exception as error:
                    self._check_lead()
                    if not self.refusing:
                        self._refuse(error)
        finally:
            # A request that comes as the server stops is told to retry, for the store is closing.
            self.spoiled = True
            self._committer.close()

    async def start(self) -> None:
        """Syncs whatever a killed server wrote last, before anyone is told of it."""
        try:
            await self._probe()
        except StoreError as error:
            self._refuse(error)

    async def lull(self) -> None:
        """Waits until bulk work would hold up no commit, but never for long."""
        await asyncio.sleep(0)
        if not self._between_commits.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_YIELD_S):
                    await self._between_commits.wait()

    async def _linger(self) -> None:
        """While many slots are busy, a fuller batch saves more than the wait costs any one."""
        due_in_s = self._committed_at + _BUSY_COMMIT_EVERY_S - time.monotonic()
        if due_in_s > 0 and self.engine.cluster.capacity.allotments >= _MANY_ALLOTMENTS:
            await asyncio.sleep(due_in_s)

    async def _probe(self) -> None:
        filler = str(time.time_ns()).encode() * (_PROBE_BYTES // 19)
        await self._committer.run(self.store.prepare(Changes(cursors={"probe": filler})))

    async def _commit_one_batch(self, perform: Callable[[list[Effect]], None]) -> None:
        if self.spoiled:
            raise StoreError("the server hit an internal fault; its log has the details")
        changes = self.engine.cluster.changes
        erase_purged(self.store, changes)
        if commit := self.engine.close_batch(self.now()):
            self._between_commits.clear()
            try:
                if write := self.write_ahead(changes):
                    await self._committer.run(write)
                await self._committer.run(commit)
            finally:
                self._between_commits.set()
            self.commits, self._committed_at = self.commits + 1, time.monotonic()
        self._check_lead()
        perform(self.engine.committed())
        cluster = self.engine.cluster
        if cluster.needs_scheduling and cluster.scheduler.preemption_unfinished:
            asyncio.get_running_loop().call_soon(self._work.set)  # Connections get a turn first.

    def _check_lead(self) -> None:
        if not self.store.leads():
            raise Deposed

    def _refuse(self, error: Exception) -> None:
        self.store_is_away = isinstance(error, StoreAway)
        self.refusing = f"changes are refused until the store can be written: {error}"
        log.error("%s", self.refusing, exc_info=not isinstance(error, StoreError))

    async def _reload(self) -> None:
        """Memory may hold what the store does not, so it is read again."""
        reloaded = False
        while self.refusing:
            self._check_lead()
            try:
                if not reloaded:
                    self.engine, reloaded = self._load(), True
                await asyncio.sleep(_PROBE_EVERY_S)
                await self._probe()
            except StoreError:
                await asyncio.sleep(_PROBE_EVERY_S)
            else:
                self.refusing, self.spoiled = "", False
        log.info("the store can be written again")

    def _load(self) -> Engine:
        snapshot = self.store.load()
        if snapshot is None:
            raise StoreError("the store is empty")
        return Engine(self.store, snapshot, self.now(), lambda at: time.localtime(at).tm_gmtoff)
