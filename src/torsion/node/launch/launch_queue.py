"""Runs that have been ordered, until a shepherd has them."""

import asyncio
from collections.abc import Callable, Iterable

from msgspec import Struct, msgpack, structs

from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, RunEnd, RunId
from torsion.node.host_info import HostInfo
from torsion.node.launch.launch_spec import LaunchSpecBuilder
from torsion.node.launch.shepherd_pool import ShepherdConnection, ShepherdPool
from torsion.node.monitor.journals import JournalClaim, JournalReader
from torsion.pbs import job_variables
from torsion.pbs.escaping import describe_error
from torsion.pbs.ids import format_id
from torsion.protocol.node_messages import SetSuspension, Start, TakeCheckpoint
from torsion.shepherd import messages
from torsion.system.clock import boot_clock

MOST_HELD_SIGNALS = 64


class _Pending(Struct):
    order: Start
    recipe: LaunchSpecBuilder
    signals: tuple[int, ...] = ()
    standing: dict[type, SetSuspension | TakeCheckpoint] = {}


class LaunchQueue:
    def __init__(
        self,
        site: HostInfo,
        claims: JournalReader,
        pool: ShepherdPool,
        handed_over: Callable[
            [RunId, JournalClaim, ShepherdConnection, Iterable[SetSuspension | TakeCheckpoint]],
            None,
        ],
        ended: Callable[[RunId, RunEnd], None],
        clearing_up: Callable[[], bool],
    ) -> None:
        self._site = site
        self._claims = claims
        self._pool = pool
        self._handed_over = handed_over
        self._ended = ended
        self._clearing_up = clearing_up
        self._recipes: dict[
            int, LaunchSpecBuilder
        ] = {}  # By the number of each body that the link holds.
        self._awaiting_check: dict[RunId, _Pending] = {}
        self._awaiting_cleanup: dict[RunId, _Pending] = {}
        self._awaiting_shepherd: dict[RunId, _Pending] = {}

    def launch(self, order: Start, check: asyncio.Future[str] | None) -> None:
        """It goes to a shepherd at the next `dispatch`, so a Stop that came with it is in time.

        With a health check, it first waits for that to find no trouble.
        """
        given, wanted = self._site.gpus.given_numbers, order.allotments[order.rank].gpus
        if given is not None and not set(wanted) <= set(given):
            note = "it was allotted a GPU that this pbs_mom was not given"
            self._ended(order.run, RunEnd(Ending.NEVER_BEGAN, note))
            return
        recipe = self._recipes.get(order.body_number)
        if recipe is None or not recipe.suits(order):
            recipe = self._recipes[order.body_number] = LaunchSpecBuilder(order, self._site)
        pending, asked_at = _Pending(order, recipe), boot_clock()
        if check:
            self._awaiting_check[order.run] = pending
            check.add_done_callback(lambda done: self._checked(order.run, done.result(), asked_at))
        else:
            self._route(pending)

    def drop_recipes(self, body_numbers: list[int]) -> None:
        for number in body_numbers:
            self._recipes.pop(number, None)

    def drop_all_recipes(self) -> None:
        self._recipes.clear()

    def cancel(self, run: RunId, note: str) -> bool:
        """False if a shepherd already has it."""
        if not self._pending(run):
            return False
        for waiting in (self._awaiting_check, self._awaiting_cleanup, self._awaiting_shepherd):
            waiting.pop(run, None)
        self._ended(run, RunEnd(Ending.NEVER_BEGAN, note))
        return True

    def amend(self, run: RunId, walltime_s: int) -> bool:
        """False if a shepherd already has it."""
        if pending := self._pending(run):
            pending.order = structs.replace(pending.order, walltime_s=walltime_s)
            pending.recipe = LaunchSpecBuilder(pending.order, self._site)
        return pending is not None

    def signal(self, run: RunId, number: int) -> None:
        if (pending := self._pending(run)) and len(pending.signals) < MOST_HELD_SIGNALS:
            pending.signals += (number,)

    def hold_back(self, order: SetSuspension | TakeCheckpoint) -> None:
        if pending := self._pending(order.run):
            pending.standing[type(order)] = order

    def intended_claim(self, run: RunId) -> JournalClaim | None:
        """As much of it as is known before there is a shepherd."""
        if not (pending := self._pending(run)):
            return None
        order = pending.order
        return JournalClaim(
            user=pending.recipe.spec.user,
            job_id=format_id(run.number, order.server, order.element),
            rank=order.rank,
            slots=len(order.allotments[order.rank].slots),
        )

    def dispatch(self) -> None:
        waiting = self._awaiting_shepherd
        while waiting:
            pending = next(iter(waiting.values()))
            own = pending.order.allotments[pending.order.rank]
            if not (shepherd := self._pool.take(pending.recipe.spec.user, own.slots)):
                break
            self._hand_over(waiting.pop(pending.order.run), shepherd)
        if waiting:
            self._pool.want(len(waiting))

    def tick(self) -> None:
        now = boot_clock()
        for run, pending in list(self._awaiting_shepherd.items()):
            if now > pending.order.expires_at:
                self.cancel(run, "no shepherd could be started in time")
        waiting, self._awaiting_cleanup = self._awaiting_cleanup, {}
        for pending in waiting.values():
            self._route(pending)
        self.dispatch()
        self._pool.tick(len(self._awaiting_shepherd))

    def _pending(self, run: RunId) -> _Pending | None:
        return (
            self._awaiting_check.get(run)
            or self._awaiting_cleanup.get(run)
            or self._awaiting_shepherd.get(run)
        )

    def _checked(self, run: RunId, trouble: str, asked_at: float) -> None:
        if trouble:
            self.cancel(run, trouble)
        elif pending := self._awaiting_check.pop(run, None):
            # Like a prologue, the check has a time limit of its own.
            waited_s = min(boot_clock() - asked_at, self._site.settings.setup_limit_s)
            expires_at = pending.order.expires_at + waited_s
            pending.order = structs.replace(pending.order, expires_at=expires_at)
            self._route(pending)
            self.dispatch()

    def _route(self, pending: _Pending) -> None:
        order = pending.order
        restored = order.origin and order.origin.mechanism is not Mechanism.SIGNAL
        if restored and self._clearing_up():
            # What is being removed may be the TMPDIR of its run before a reboot.
            self._awaiting_cleanup[order.run] = pending
        else:
            self._awaiting_shepherd[order.run] = pending

    def _hand_over(self, pending: _Pending, shepherd: ShepherdConnection) -> None:
        order, template = pending.order, pending.recipe.spec
        try:
            hooks = pending.recipe.hooks()
        except OSError as error:
            self._pool.put(shepherd)
            self._ended(order.run, RunEnd(Ending.NEVER_BEGAN, describe_error(error)))
            return
        task = pending.recipe.run_order(order, self._claims.path(order.run), hooks)
        claim = JournalClaim(
            shepherd_pid=shepherd.process.pid,
            shepherd_start_ticks=shepherd.process.start_ticks,
            cookie=task.variables[job_variables.COOKIE],
            limits=pending.recipe.limits,
            user=template.user,
            uid=template.uid,
            contained=bool(template.cgroup_layout),
            files=(task.script_path, *[task.node_file + it for it in task.node_files]),
            tmpdir=task.tmpdir,
            job_id=task.job_id,
            rank=order.rank,
            slots=len(shepherd.slots),
            pinned=bool(task.cpus),
            cpus=tuple(task.cpus),
            scratch=task.scratch_directory,
            saves_at_shutdown=bool(
                template.checkpoint_method
                and order.checkpointing
                and order.checkpointing.at_shutdown
            ),
        )
        try:
            self._claims.create(order.run, claim)
        except OSError as error:
            self._pool.put(shepherd)
            ending = Ending.LOST if isinstance(error, FileExistsError) else Ending.NEVER_BEGAN
            self._ended(order.run, RunEnd(ending, f"cannot write its journal: {error.strerror}"))
            return
        if message := shepherd.templates.message_for(template):
            shepherd.send_request(message)
        shepherd.send_request(messages.RunRequest(msgpack.encode(task)))
        for number in pending.signals:
            shepherd.send_request(messages.SignalRequest(number))
        shepherd.flush()
        self._handed_over(order.run, claim, shepherd, pending.standing.values())
