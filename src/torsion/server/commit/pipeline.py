"""The commit pipeline: while one batch is being synced, the next one fills."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from torsion.model.changes import Changes
from torsion.model.clock import ClockJump
from torsion.model.damage import Damage
from torsion.pbs import errors
from torsion.protocol.api_types import Finding
from torsion.protocol.replies import Problem, Retry
from torsion.rules import dispatch
from torsion.rules.events import (
    DamageFound,
    DisconnectNode,
    Effect,
    Now,
    SchedulingKeepsFailing,
    SendReply,
)
from torsion.server.commit import rule_faults
from torsion.server.commit.commit_thread import CommitThread
from torsion.server.commit.engine import Engine
from torsion.store.interface import Store, StoreAway, StoreDamaged, StoreError

log = logging.getLogger(__name__)
_PROBE_EVERY_S = 0.5
# A probe is about as large as an ordinary commit, so that its success means something.
_PROBE_BYTES = 32 * 1024
_LONGEST_COUNTED_GAP_S = 1.0
_LONGEST_YIELD_S = 0.05
_MANY_ALLOTMENTS, _BUSY_COMMIT_EVERY_S = 32, 0.008
# For how long large requests are worked on before each commit.
_SLICE_S, _BETWEEN_SLICES_S = 0.02, 0.001
RELOADING = Retry("the server is reloading its state")
FindJumps = Callable[[float], tuple[ClockJump, ...]]
Step = Callable[[Engine, Now], None]
Perform = Callable[[list[Effect]], None]


class Deposed(Exception):
    """Another server may lead by now, so this one must do nothing more."""


class WriteMetDamage(Exception):
    """A batch could not be stored because of a damaged page. Others may not need that page."""

    def __init__(self, cause: StoreDamaged, changes: Changes) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.was_pruning = changes.tidying is not None
        self.users = {user for user, _ in changes.answers}


class Clock:
    """Uptime leaves out any spell for which the server was frozen, which is not nodes' silence."""

    def __init__(self, find_jumps: FindJumps) -> None:
        self._last = time.monotonic()
        self._uptime = 0.0
        self.find_jumps = find_jumps

    def __call__(self) -> Now:
        previous, self._last = self._last, time.monotonic()
        self._uptime += min(self._last - previous, _LONGEST_COUNTED_GAP_S)
        wall = time.time()
        return Now(wall, self._uptime, self.find_jumps(wall))


class Pipeline:
    def __init__(self, store: Store, find_jumps: FindJumps = lambda wall: ()) -> None:
        self.store = store
        self.now = Clock(find_jumps)
        self.faults = rule_faults.RuleFaults()
        self._fault_records: list[Damage] = []  # For doctor, until the state is read again.
        self.engine = self._load()
        # Why changes are refused, or empty while they are accepted.
        self.refusing = ""
        self.store_is_away = False  # So the refusal should soon be over.
        self.commits, self._committed_at = 0, 0.0
        self._has_stopped = False
        self._fault: Exception | None = None  # The rules raised this, so memory is of no use.
        self._held_steps: list[Step] = []  # Those that came since.
        # About the server's own files, for doctor.
        self.findings: Callable[[], Iterable[Finding]] = tuple
        # Given each batch's changes. The call that it returns runs off the loop, before the commit.
        self.write_ahead: Callable[[Changes], Callable[[], None] | None] = lambda changes: None
        self._work = asyncio.Event()
        self._committer = CommitThread()
        self._between_commits = asyncio.Event()
        self._between_commits.set()

    @property
    def spoiled(self) -> bool:
        """Whether a request that came now could not be taken."""
        return self._has_stopped or self._fault is not None

    def feed(self, step: Step) -> bool:
        """Runs one step of the rules, now or after a reload. False if it is not taken, or fails."""
        if self.refusing or self._has_stopped:
            return False
        self._work.set()
        if self._fault:
            self._held_steps.append(step)
            return True
        try:
            step(self.engine, self.now())
        except Exception as error:
            self._take_error(error)
            return False
        return True

    async def run(self, perform: Perform, reset: Callable[[], None]) -> None:
        """`reset` must drop every connection that waits for an effect, for those are lost.

        Raises StoreDamaged if there is damage that cannot be contained.
        """
        try:
            while True:
                if isinstance(self._fault, StoreDamaged):
                    raise self._fault
                if self.refusing:
                    reset()
                    await self._reload()
                elif self._fault:
                    self._recover(self._fault, perform)
                    await asyncio.sleep(0)
                else:
                    await self._work.wait()
                    await self._linger()
                    self._work.clear()
                    await self._commit_one_batch(perform)
        finally:
            # A request that comes as the server stops is told to retry, for the store is closing.
            self._has_stopped = True
            self._committer.close()

    async def start(self) -> None:
        """Syncs whatever a killed server wrote last, before anyone is told of it."""
        try:
            await self._probe()
        except StoreDamaged:
            raise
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

    async def _commit_one_batch(self, perform: Perform) -> None:
        if self._fault or self.refusing:
            return
        changes = self.engine.cluster.changes
        try:
            try:
                await self._commit(changes)
            except StoreDamaged as error:
                raise WriteMetDamage(error, changes) from None
            self._check_lead()
            self.faults.note_commit()
            perform(self.engine.committed())
        except Deposed:
            raise
        except Exception as error:
            self._check_lead()
            self._take_error(error)
        if self.engine.has_work_left:
            # Connections get a turn first.
            asyncio.get_running_loop().call_later(_BETWEEN_SLICES_S, self._work.set)

    async def _commit(self, changes: Changes) -> None:
        ends_at = time.monotonic() + _SLICE_S
        commit = self.engine.close_batch(self.now(), lambda: time.monotonic() < ends_at)
        if commit is None:
            return
        self._between_commits.clear()
        try:
            if write := self.write_ahead(changes):
                await self._committer.run(write)
            await self._committer.run(commit)
        finally:
            self._between_commits.set()
        self.commits, self._committed_at = self.commits + 1, time.monotonic()

    def _take_error(self, error: Exception) -> None:
        if isinstance(error, StoreDamaged | WriteMetDamage):
            self._fault = error
        elif isinstance(error, StoreError):
            if not self.refusing:
                self._refuse(error)
        else:
            log.error("a fault in the server's rules", exc_info=error)
            self._fault = self._fault or error

    def _recover(self, error: Exception, perform: Perform) -> None:
        """Reads the state again after a fault in the rules. Nobody else loses a connection."""
        old, began_at = self.engine, time.monotonic()
        activity, lost = old.activity(), old.unperformed_effects()
        waiting = [effect.client for effect in lost if isinstance(effect, SendReply)]
        waiting += (client for bulk in old.cluster.bulk_requests for client in bulk.clients)
        replies: dict[int, Problem | Retry] = dict.fromkeys(waiting, RELOADING)
        users_to_pause: set[str] = set()
        if isinstance(error, WriteMetDamage):
            self._note_damaged_page(error)
            if not error.was_pruning:
                replies |= dict.fromkeys(old.clients_of_closed_batch(), _refusal_for_page(error))
                users_to_pause = error.users
        else:
            self._note_fault(error, activity, has_requests=bool(waiting))
            if isinstance(activity, rule_faults.RequestSource):
                replies |= dict.fromkeys(activity.clients, _refusal_of(activity))
                users_to_pause = {activity.user}
        try:
            self.engine = self._load()
            dispatch.keep_connections(old.cluster, self.engine.cluster)
            for user in users_to_pause:
                self.faults.pause_user(user, self.now().uptime, time.monotonic() - began_at)
            closings: list[Effect] = [
                effect for effect in lost if isinstance(effect, DisconnectNode)
            ]
            perform(closings + [SendReply(client, reply) for client, reply in replies.items()])
        except StoreDamaged:
            raise
        except Exception as further:
            self._refuse(further)
        self._fault, held, self._held_steps = None, self._held_steps, []
        self._work.set()
        for step in held:
            self.feed(step)

    def _note_damaged_page(self, error: WriteMetDamage) -> None:
        """The server can go on without pruning and without some requests, but not without more."""
        if not (error.was_pruning or error.users):
            raise error.cause
        log.error("%s", error)
        self.faults.stops_pruning |= error.was_pruning
        self._fault_records.append(Damage("page", "", str(error)))

    def _note_fault(
        self, error: Exception, activity: rule_faults.Activity, *, has_requests: bool
    ) -> None:
        record = self.faults.note(error, activity, self.now().uptime, has_requests=has_requests)
        self._fault_records.append(record)
        if self.faults.is_hopeless:
            cause = f"the server keeps hitting an internal fault ({record.cause}), as its log shows"
            raise StoreDamaged(f"{cause}; a record in {self.store.title} may be the cause")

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
            except StoreDamaged:
                raise
            except StoreError:
                await asyncio.sleep(_PROBE_EVERY_S)
            else:
                self.refusing, self._fault, self._held_steps = "", None, []
        log.info("the store can be written again")

    def _load(self) -> Engine:
        """A job on which even this fails is set aside, and it is tried again."""
        while (snapshot := self.store.load()) is not None:
            try:
                engine = Engine(self.store, snapshot, self.now(), _utc_offset_s, self.faults)
            except StoreError:
                raise
            except Exception as error:
                log.exception("a fault in the server's rules, as it read its state")
                self._note_fault(error, None, has_requests=False)
                continue
            engine.take_notice(DamageFound(self._fault_records))
            self._fault_records = []
            if self.faults.stops_scheduling:
                log.error("scheduling is turned off, because it keeps hitting an internal fault")
                engine.take_notice(SchedulingKeepsFailing())
            return engine
        raise StoreDamaged(f"{self.store.title} has lost the server's own record")


def _refusal_of(request: rule_faults.RequestSource) -> Problem:
    done = (
        "some of it was done, as qstat shows" if request.is_partly_done else "nothing was changed"
    )
    return Problem(*errors.SYSTEM, f"the server hit an internal fault, and {done}; see its log")


def _refusal_for_page(error: WriteMetDamage) -> Problem:
    cause = f"the store has a damaged page ({error}), so the request is not done, or not all of it"
    return Problem(*errors.SYSTEM, f"{cause}; an admin should run `torsion doctor`")


def _utc_offset_s(at: float) -> int:
    return time.localtime(at).tm_gmtoff
