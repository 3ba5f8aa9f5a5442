"""The commit pipeline: while one batch is being synced to the store, the next one fills.

The pipeline also handles three kinds of failure:

- If the store cannot be written, changes are refused until a probe commits.
- If the rules raise an exception, the state is loaded again, and `rule_faults` decides the rest.
- If a commit hits a damaged page, the requests or the pruning in that batch are given up.
"""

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
    Event,
    Now,
    SchedulingKeepsFailing,
    SendReply,
)
from torsion.server.commit import rule_faults
from torsion.server.commit.commit_thread import CommitThread
from torsion.server.commit.engine import Engine
from torsion.store.interface import Store, StoreAway, StoreDamaged, StoreError

log = logging.getLogger(__name__)
_PROBE_INTERVAL_S = 0.5
# A probe is about as large as an ordinary commit, so that its success means something.
_PROBE_BYTES = 32 * 1024
_MAX_COUNTED_GAP_S = 1.0
_MAX_WAIT_FOR_COMMIT_S = 0.05
# With this many allocations the cluster counts as busy, and commits are spaced out.
_BUSY_ALLOCATIONS = 32
_BUSY_COMMIT_INTERVAL_S = 0.008
# Bulk requests are worked on for one slice of time before each commit.
_SLICE_S = 0.02
_PAUSE_BETWEEN_SLICES_S = 0.001

RELOADING = Retry("the server is reloading its state")

FindJumps = Callable[[float], tuple[ClockJump, ...]]
Step = Callable[[Engine, Now], None]
PerformEffects = Callable[[list[Effect]], None]


class LeadershipLost(Exception):
    """Another server may be the leader by now, so this one must do nothing more."""


class _CommitHitDamage(Exception):
    """A batch could not be stored because of a damaged page, which other batches may not need."""

    def __init__(self, cause: StoreDamaged, changes: Changes) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.was_pruning = changes.pruning is not None
        self.users = {user for user, _ in changes.answers}  # Whose requests were in the batch.


class Clock:
    """Tells the time for the rules.

    Its uptime leaves out any time for which the server was frozen, so that such a gap is not taken
    for the nodes' silence.
    """

    def __init__(self, find_jumps: FindJumps) -> None:
        self._last_read_at = time.monotonic()
        self._uptime = 0.0
        self._find_jumps = find_jumps

    def __call__(self) -> Now:
        read_at = time.monotonic()
        self._uptime += min(read_at - self._last_read_at, _MAX_COUNTED_GAP_S)
        self._last_read_at = read_at
        wall = time.time()
        return Now(wall, self._uptime, self._find_jumps(wall))


class Pipeline:
    """Gives events to the engine, commits its batches, and replaces the engine after a failure.

    Because the engine can be replaced, callers should read `engine` anew each time they need it.
    """

    def __init__(self, store: Store, find_jumps: FindJumps = lambda wall: ()) -> None:
        self.store = store
        self.now = Clock(find_jumps)
        self.faults = rule_faults.RuleFaults()
        # Faults wait here until the next engine can record them for `torsion doctor`.
        self._fault_records: list[Damage] = []
        self.engine = self._load_engine()
        self.refusal_reason = ""  # Why changes are refused. It is empty while they are accepted.
        self.store_is_unavailable = False  # If that is the reason, the refusal should end soon.
        self.commit_count = 0
        # Returns the problems with the server's own files, for `torsion doctor`.
        self.findings: Callable[[], Iterable[Finding]] = tuple
        # Gets each batch's changes. A function that it returns runs just before the commit.
        self.write_ahead: Callable[[Changes], Callable[[], None] | None] = lambda changes: None
        self._last_commit_at = 0.0
        self._has_stopped = False
        # An exception that has left the engine unusable, and the steps that came after it.
        self._fault: Exception | None = None
        self._postponed_steps: list[Step] = []
        self._has_work = asyncio.Event()
        self._commit_thread = CommitThread()
        self._between_commits = asyncio.Event()
        self._between_commits.set()

    @property
    def is_stopped_or_reloading(self) -> bool:
        return self._has_stopped or self._fault is not None

    def run_step(self, step: Step) -> bool:
        """Calls `step` with the engine, and sees to it that what the step changes is committed.

        Returns False if the step is refused or fails. After a fault, the step is postponed until
        the state has been loaded again.
        """
        if self.refusal_reason or self._has_stopped:
            return False
        self._has_work.set()
        if self._fault:
            self._postponed_steps.append(step)
            return True
        try:
            step(self.engine, self.now())
        except Exception as error:
            self._note_error(error)
            return False
        return True

    def apply(self, event: Event) -> bool:
        """Gives an event to the rules, as one step."""
        return self.run_step(lambda engine, now: engine.apply(event, now))

    def save_cursor(self, name: str, cursor: bytes) -> bool:
        """Stores a cursor with the next commit, as one step."""
        return self.run_step(lambda engine, _: engine.save_cursor(name, cursor))

    async def start(self) -> None:
        """Syncs whatever a killed server wrote last, before anyone is told of it."""
        try:
            await self._commit_probe()
        except StoreDamaged:
            raise
        except StoreError as error:
            self._refuse_changes(error)

    async def run(self, perform: PerformEffects, drop_connections: Callable[[], None]) -> None:
        """Commits one batch after another, and calls `perform` with the effects of each.

        When the store cannot be written, the batches' effects are lost, so `drop_connections` must
        drop every connection that waits for one. Raises LeadershipLost, or StoreDamaged if there
        is damage that cannot be contained.
        """
        try:
            while True:
                if isinstance(self._fault, StoreDamaged):
                    raise self._fault
                if self.refusal_reason:
                    drop_connections()
                    await self._wait_until_writable()
                elif self._fault:
                    self._recover_from_fault(self._fault, perform)
                    await asyncio.sleep(0)
                else:
                    await self._has_work.wait()
                    await self._let_batch_fill()
                    self._has_work.clear()
                    await self._commit_and_perform(perform)
        finally:
            # The store is closing, so a request that comes from here on is told to retry.
            self._has_stopped = True
            self._commit_thread.close()

    async def yield_to_commits(self) -> None:
        """Waits a short time at most, until background work would not slow a commit down."""
        await asyncio.sleep(0)
        if not self._between_commits.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_WAIT_FOR_COMMIT_S):
                    await self._between_commits.wait()

    # Committing

    async def _let_batch_fill(self) -> None:
        """Delays the commit on a busy cluster, where a fuller batch saves more than it costs."""
        due_in_s = self._last_commit_at + _BUSY_COMMIT_INTERVAL_S - time.monotonic()
        if due_in_s > 0 and self.engine.cluster.resources.allocation_count >= _BUSY_ALLOCATIONS:
            await asyncio.sleep(due_in_s)

    async def _commit_and_perform(self, perform: PerformEffects) -> None:
        if self._fault or self.refusal_reason:
            return
        changes = self.engine.cluster.changes
        try:
            try:
                await self._commit(changes)
            except StoreDamaged as error:
                raise _CommitHitDamage(error, changes) from None
            self._check_leadership()
            self.faults.note_commit()
            perform(self.engine.finish_commit())
        except LeadershipLost:
            raise
        except Exception as error:
            self._check_leadership()
            self._note_error(error)
        if self.engine.has_work_left:
            # The pause lets the connections be served first.
            asyncio.get_running_loop().call_later(_PAUSE_BETWEEN_SLICES_S, self._has_work.set)

    async def _commit(self, changes: Changes) -> None:
        slice_ends_at = time.monotonic() + _SLICE_S
        commit = self.engine.close_batch(self.now(), lambda: time.monotonic() < slice_ends_at)
        if commit is None:
            return
        self._between_commits.clear()
        try:
            if write := self.write_ahead(changes):
                await self._commit_thread.run(write)
            await self._commit_thread.run(commit)
        finally:
            self._between_commits.set()
        self.commit_count += 1
        self._last_commit_at = time.monotonic()

    def _check_leadership(self) -> None:
        if not self.store.leads():
            raise LeadershipLost

    def _note_error(self, error: Exception) -> None:
        """Records an error from a step or a commit, for `run` to deal with."""
        if isinstance(error, StoreDamaged | _CommitHitDamage):
            self._fault = error
        elif isinstance(error, StoreError):
            if not self.refusal_reason:
                self._refuse_changes(error)
        else:
            log.error("a fault in the server's rules", exc_info=error)
            self._fault = self._fault or error

    # When the store cannot be written

    def _refuse_changes(self, error: Exception) -> None:
        self.store_is_unavailable = isinstance(error, StoreAway)
        self.refusal_reason = f"changes are refused until the store can be written: {error}"
        log.error("%s", self.refusal_reason, exc_info=not isinstance(error, StoreError))

    async def _wait_until_writable(self) -> None:
        """Loads the state again, since memory may hold what the store lacks, and then probes."""
        has_reloaded = False
        while self.refusal_reason:
            self._check_leadership()
            try:
                if not has_reloaded:
                    self.engine = self._load_engine()
                    has_reloaded = True
                await asyncio.sleep(_PROBE_INTERVAL_S)
                await self._commit_probe()
            except StoreDamaged:
                raise
            except StoreError:
                await asyncio.sleep(_PROBE_INTERVAL_S)
            else:
                self.refusal_reason = ""
                self._fault = None
                self._postponed_steps = []
        log.info("the store can be written again")

    async def _commit_probe(self) -> None:
        stamp = str(time.time_ns()).encode()
        filler = stamp * (_PROBE_BYTES // len(stamp))
        await self._commit_thread.run(self.store.prepare(Changes(cursors={"probe": filler})))

    # After a fault in the rules, or a damaged page

    def _recover_from_fault(self, error: Exception, perform: PerformEffects) -> None:
        """Loads the state again, and answers the clients that wait. No connection is dropped."""
        began_at = time.monotonic()
        old_engine = self.engine
        lost_effects = old_engine.unperformed_effects()
        replies, users_to_pause = self._assign_blame(
            error, old_engine.waiting_clients(lost_effects)
        )
        try:
            self.engine = self._load_engine()
            dispatch.keep_connections(old_engine.cluster, self.engine.cluster)
            for user in users_to_pause:
                self.faults.pause_user(user, self.now().uptime, time.monotonic() - began_at)
            effects: list[Effect] = [
                effect for effect in lost_effects if isinstance(effect, DisconnectNode)
            ]
            effects += (SendReply(client, reply) for client, reply in replies.items())
            perform(effects)
        except StoreDamaged:
            raise
        except Exception as second_error:
            self._refuse_changes(second_error)
        postponed_steps = self._postponed_steps
        self._postponed_steps = []
        self._fault = None
        self._has_work.set()
        for step in postponed_steps:
            self.run_step(step)

    def _assign_blame(
        self, error: Exception, waiting_clients: list[int]
    ) -> tuple[dict[int, Problem | Retry], set[str]]:
        """Records a fault. Returns each waiting client's reply, and the users who are to be paused.

        A client whose request is blamed is refused, and the others are told to retry.
        """
        replies: dict[int, Problem | Retry] = dict.fromkeys(waiting_clients, RELOADING)
        if isinstance(error, _CommitHitDamage):
            self._note_damaged_page(error)
            if error.was_pruning:
                return replies, set()
            blamed_clients = self.engine.clients_of_closed_batch()
            return replies | dict.fromkeys(blamed_clients, _refusal_for_damage(error)), error.users
        source = self.engine.fault_source()
        self._note_fault(error, source, has_requests=bool(waiting_clients))
        if isinstance(source, rule_faults.RequestSource):
            refusals = dict.fromkeys(source.clients, _refusal_for_fault(source))
            return replies | refusals, {source.user}
        return replies, set()

    def _note_damaged_page(self, error: _CommitHitDamage) -> None:
        # The server can do without pruning and without some requests, but not without other work.
        if not (error.was_pruning or error.users):
            raise error.cause
        log.error("%s", error)
        if error.was_pruning:
            self.faults.stops_pruning = True
        self._fault_records.append(Damage("page", "", str(error)))

    def _note_fault(
        self, error: Exception, source: rule_faults.FaultSource, *, has_requests: bool
    ) -> None:
        record = self.faults.note(error, source, self.now().uptime, has_requests=has_requests)
        self._fault_records.append(record)
        if self.faults.stops_server:
            cause = f"the server keeps hitting an internal fault ({record.cause}), as its log shows"
            raise StoreDamaged(f"{cause}; a record in {self.store.title} may be the cause")

    def _load_engine(self) -> Engine:
        """Builds an engine from the store. If that fails on a job, the job is set aside."""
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


def _refusal_for_fault(request: rule_faults.RequestSource) -> Problem:
    if request.is_partly_done:
        result = "some of it was done, as qstat shows"
    else:
        result = "nothing was changed"
    return Problem(*errors.SYSTEM, f"the server hit an internal fault, and {result}; see its log")


def _refusal_for_damage(error: _CommitHitDamage) -> Problem:
    cause = f"the store has a damaged page ({error}), so the request is not done, or not all of it"
    return Problem(*errors.SYSTEM, f"{cause}; an admin should run `torsion doctor`")


def _utc_offset_s(at: float) -> int:
    return time.localtime(at).tm_gmtoff
