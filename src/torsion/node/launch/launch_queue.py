"""Holding the runs that the server has ordered until a shepherd takes them.

A run waits for up to three things, in this order: the node's health script, the clean-up after an
earlier run, and an idle shepherd. Most runs wait for none of them.
"""

import asyncio
from collections.abc import Callable, Iterable

from msgspec import Struct, msgpack, structs

from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, RunEnd, RunId
from torsion.node.host_info import HostInfo
from torsion.node.launch.launch_spec import LaunchSpecBuilder
from torsion.node.launch.shepherd_pool import ShepherdConnection, ShepherdPool
from torsion.node.monitor.journals import JournalClaim, JournalDirectory
from torsion.pbs import job_variables
from torsion.pbs.escaping import describe_error
from torsion.pbs.ids import format_id
from torsion.protocol.node_messages import SetSuspension, Start, TakeCheckpoint
from torsion.shepherd import messages
from torsion.shepherd.run_order import RunOrder
from torsion.system.clock import boot_clock

MAX_HELD_SIGNALS = 64

# The latest order of each of these types is kept, and is sent to a shepherd whenever it connects.
StandingOrder = SetSuspension | TakeCheckpoint


class _PendingRun(Struct):
    order: Start
    builder: LaunchSpecBuilder
    # These have arrived while the run was waiting, and go to its shepherd with the run.
    held_signals: tuple[int, ...] = ()
    standing_orders: dict[type, StandingOrder] = {}


class LaunchQueue:
    """The runs that have no shepherd yet. Each leaves through `on_handed_over` or `on_ended`."""

    def __init__(
        self,
        host: HostInfo,
        journals: JournalDirectory,
        pool: ShepherdPool,
        *,
        on_handed_over: Callable[
            [RunId, JournalClaim, ShepherdConnection, Iterable[StandingOrder]], None
        ],
        on_ended: Callable[[RunId, RunEnd], None],
        is_cleaning_up: Callable[[], bool],
    ) -> None:
        self._host = host
        self._journals = journals
        self._pool = pool
        self._on_handed_over = on_handed_over
        self._on_ended = on_ended
        self._is_cleaning_up = is_cleaning_up
        # An array's elements share a builder. The key is the number of the job's body on the
        # present connection to the server.
        self._builders: dict[int, LaunchSpecBuilder] = {}
        self._awaiting_health_check: dict[RunId, _PendingRun] = {}
        self._awaiting_cleanup: dict[RunId, _PendingRun] = {}
        self._awaiting_shepherd: dict[RunId, _PendingRun] = {}

    # A run's way through the queue.

    def add(self, order: Start, health_check: asyncio.Future[str] | None) -> None:
        """Queues a run. With a `health_check`, the run waits for that to find no trouble.

        No shepherd gets the run before the next `dispatch`, so a Stop that arrived together with
        the start order is still in time.
        """
        given_gpus = self._host.gpus.given_numbers
        wanted_gpus = order.allocations[order.rank].gpus
        if given_gpus is not None and not set(wanted_gpus) <= set(given_gpus):
            note = "it was allocated a GPU that this pbs_mom was not given"
            self._on_ended(order.run, RunEnd(Ending.NEVER_BEGAN, note))
            return
        builder = self._builders.get(order.body_number)
        if builder is None or not builder.suits(order):
            builder = LaunchSpecBuilder(order, self._host)
            self._builders[order.body_number] = builder
        pending = _PendingRun(order, builder)
        if health_check:
            self._awaiting_health_check[order.run] = pending
            queued_at = boot_clock()
            health_check.add_done_callback(
                lambda check: self._on_health_checked(order.run, check.result(), queued_at)
            )
        else:
            self._await_cleanup_or_shepherd(pending)

    def _on_health_checked(self, run: RunId, trouble: str, queued_at: float) -> None:
        if trouble:
            self.cancel(run, trouble)
        elif pending := self._awaiting_health_check.pop(run, None):
            # Like a prologue, the check has its own time limit, so the order expires later.
            waited_s = min(boot_clock() - queued_at, self._host.settings.setup_limit_s)
            expires_at = pending.order.expires_at + waited_s
            pending.order = structs.replace(pending.order, expires_at=expires_at)
            self._await_cleanup_or_shepherd(pending)
            self.dispatch()

    def _await_cleanup_or_shepherd(self, pending: _PendingRun) -> None:
        order = pending.order
        restores_image = order.origin and order.origin.mechanism is not Mechanism.SIGNAL
        if restores_image and self._is_cleaning_up():
            # The restored run reuses its TMPDIR, which may be being removed after a reboot.
            self._awaiting_cleanup[order.run] = pending
        else:
            self._awaiting_shepherd[order.run] = pending

    def dispatch(self) -> None:
        """Hands waiting runs to idle shepherds, and asks for more shepherds if some still wait."""
        waiting = self._awaiting_shepherd
        while waiting:
            pending = next(iter(waiting.values()))
            order = pending.order
            slots = order.allocations[order.rank].slots
            shepherd = self._pool.take(pending.builder.spec.user, slots)
            if shepherd is None:
                self._pool.ensure_available(len(waiting))
                return
            del waiting[order.run]
            self._hand_over(pending, shepherd)

    def _hand_over(self, pending: _PendingRun, shepherd: ShepherdConnection) -> None:
        """Claims the run in a journal, and only then sends it to the shepherd."""
        run, builder = pending.order.run, pending.builder
        try:
            hooks = builder.hooks()
        except OSError as error:
            self._pool.put(shepherd)
            self._on_ended(run, RunEnd(Ending.NEVER_BEGAN, describe_error(error)))
            return
        run_order = builder.run_order(pending.order, self._journals.path(run), hooks)
        claim = _make_claim(pending, run_order, shepherd)
        try:
            self._journals.create(run, claim)
        except OSError as error:
            self._pool.put(shepherd)
            # A run that already has a journal may have begun.
            ending = Ending.LOST if isinstance(error, FileExistsError) else Ending.NEVER_BEGAN
            self._on_ended(run, RunEnd(ending, f"cannot write its journal: {error.strerror}"))
            return
        if spec_update := shepherd.launch_specs.message_for(builder.spec):
            shepherd.send_request(spec_update)
        shepherd.send_request(messages.RunRequest(msgpack.encode(run_order)))
        for number in pending.held_signals:
            shepherd.send_request(messages.SignalRequest(number))
        shepherd.flush()
        self._on_handed_over(run, claim, shepherd, pending.standing_orders.values())

    def tick(self) -> None:
        """Cancels the runs whose orders have expired, and moves the others along."""
        now = boot_clock()
        for run, pending in list(self._awaiting_shepherd.items()):
            if now > pending.order.expires_at:
                self.cancel(run, "no shepherd could be started in time")
        awaited_cleanup = list(self._awaiting_cleanup.values())
        self._awaiting_cleanup.clear()
        for pending in awaited_cleanup:
            self._await_cleanup_or_shepherd(pending)
        self.dispatch()
        self._pool.tick(len(self._awaiting_shepherd))

    # Orders for a waiting run. They do nothing if the run is not in the queue.

    def cancel(self, run: RunId, note: str) -> None:
        """Ends the run as never begun."""
        if self._find(run):
            self._awaiting_health_check.pop(run, None)
            self._awaiting_cleanup.pop(run, None)
            self._awaiting_shepherd.pop(run, None)
            self._on_ended(run, RunEnd(Ending.NEVER_BEGAN, note))

    def set_walltime(self, run: RunId, walltime_s: int) -> bool:
        """Changes the run's walltime, and returns whether the run is in the queue."""
        pending = self._find(run)
        if pending is None:
            return False
        pending.order = structs.replace(pending.order, walltime_s=walltime_s)
        pending.builder = LaunchSpecBuilder(pending.order, self._host)
        return True

    def hold_signal(self, run: RunId, number: int) -> None:
        pending = self._find(run)
        if pending and len(pending.held_signals) < MAX_HELD_SIGNALS:
            pending.held_signals += (number,)

    def hold_standing_order(self, order: StandingOrder) -> None:
        if pending := self._find(order.run):
            pending.standing_orders[type(order)] = order

    def intended_claim(self, run: RunId) -> JournalClaim | None:
        """Returns as much of a waiting run's claim as is known before it has a shepherd."""
        pending = self._find(run)
        if pending is None:
            return None
        order = pending.order
        return JournalClaim(
            user=pending.builder.spec.user,
            job_id=format_id(run.number, order.server, order.element),
            rank=order.rank,
            slots=len(order.allocations[order.rank].slots),
        )

    def _find(self, run: RunId) -> _PendingRun | None:
        return (
            self._awaiting_health_check.get(run)
            or self._awaiting_cleanup.get(run)
            or self._awaiting_shepherd.get(run)
        )

    # A builder is kept for as long as the connection to the server keeps the job's body.

    def drop_builders(self, body_numbers: list[int]) -> None:
        for number in body_numbers:
            self._builders.pop(number, None)

    def drop_all_builders(self) -> None:
        self._builders.clear()


def _make_claim(
    pending: _PendingRun, run_order: RunOrder, shepherd: ShepherdConnection
) -> JournalClaim:
    spec = pending.builder.spec
    checkpointing = pending.order.checkpointing
    node_files = [run_order.node_file + suffix for suffix in run_order.node_files]
    return JournalClaim(
        shepherd_pid=shepherd.process.pid,
        shepherd_start_ticks=shepherd.process.start_ticks,
        cookie=run_order.variables[job_variables.COOKIE],
        limits=pending.builder.limits,
        user=spec.user,
        uid=spec.uid,
        contained=bool(spec.cgroup_layout),
        files=(run_order.script_path, *node_files),
        tmpdir=run_order.tmpdir,
        job_id=run_order.job_id,
        rank=pending.order.rank,
        slots=len(shepherd.slots),
        pinned=bool(run_order.cpus),
        cpus=tuple(run_order.cpus),
        scratch=run_order.scratch_directory,
        saves_at_shutdown=bool(
            spec.checkpoint_method and checkpointing and checkpointing.at_shutdown
        ),
    )
