"""Runs that have been ordered, until a shepherd has them."""

from collections.abc import Callable

from msgspec import Struct

from torsion.daemon.account import own_account
from torsion.home import Home
from torsion.model.run import Ending, RunEnd, RunId
from torsion.model.settings import LoginShell
from torsion.node.claims import Claim, Claims
from torsion.node.logins import Applicant, LoginCache, Plan
from torsion.node.pool import Pool, Shepherd
from torsion.node.recipes import Recipe
from torsion.node.rules import limits_of
from torsion.shepherd import login, orders
from torsion.shepherd.journal import boot_clock
from torsion.wire.link import Start


class _Pending(Struct):
    order: Start
    recipe: Recipe
    since: float
    login: int = orders.REAL_LOGIN
    changes: bytes | None = None


class Launching:
    def __init__(
        self,
        home: Home,
        claims: Claims,
        pool: Pool,
        handed_over: Callable[[RunId, Claim, Shepherd], None],
        ended: Callable[[RunId, RunEnd], None],
    ) -> None:
        self._home = home
        self._account = own_account()
        self._claims = claims
        self._pool = pool
        self._handed_over = handed_over
        self._ended = ended
        self._recipe: Recipe | None = None
        self._logins = LoginCache()
        self._awaiting_login: dict[RunId, _Pending] = {}
        self._awaiting_shepherd: dict[RunId, _Pending] = {}
        # Runs whose login the cache can learn from, and whether others may be waiting for it.
        self._witnesses: dict[RunId, tuple[Applicant, bool]] = {}

    def launch(self, order: Start) -> None:
        assert order.body is not None
        if order.body.spec.uid != self._account.uid:
            note = f"this node runs only {self._account.user}'s jobs"
            self._ended(order.run, RunEnd(Ending.NEVER_BEGAN, note))
            return
        if self._recipe is None or not self._recipe.suits(order):
            self._recipe = Recipe(order, self._account, self._home)
        self._route(_Pending(order, self._recipe, boot_clock()))
        self.dispatch()

    def cancel(self, run: RunId, note: str) -> bool:
        """False if a shepherd already has it."""
        if not (self._awaiting_login.pop(run, None) or self._awaiting_shepherd.pop(run, None)):
            return False
        self._ended(run, RunEnd(Ending.NEVER_BEGAN, note))
        return True

    def logged_in(self, run: RunId, changes: bytes | None) -> None:
        if run in self._witnesses:
            self._logins.learn(self._witnesses[run][0], changes, boot_clock())
            self.forget(run)

    def forget(self, run: RunId) -> None:
        """The run will tell nothing more about its login."""
        applicant, awaited = self._witnesses.pop(run, (None, False))
        if applicant and awaited:
            self._logins.finished(applicant)
            self._reconsider_logins()

    def dispatch(self) -> None:
        waiting = self._awaiting_shepherd
        while waiting and (shepherd := self._pool.take()):
            self._hand_over(waiting.pop(next(iter(waiting))), shepherd)
        if waiting:
            self._pool.want(len(waiting))

    def tick(self) -> None:
        now = boot_clock()
        for run, pending in list(self._awaiting_shepherd.items()):
            if now > pending.order.expires_at:
                self.cancel(run, "no shepherd could be started in time")
        self._logins.expire(now)
        self._reconsider_logins()
        self._pool.tick(len(self._awaiting_shepherd))

    def _reconsider_logins(self) -> None:
        waiting, self._awaiting_login = self._awaiting_login, {}
        for pending in waiting.values():
            self._route(pending)
        self.dispatch()

    def _route(self, pending: _Pending) -> None:
        order, applicant = pending.order, pending.recipe.applicant
        if order.login_shell is LoginShell.NEVER:
            pending.login = orders.NO_LOGIN
        elif order.login_shell is LoginShell.CACHED:
            now = boot_clock()
            plan = self._logins.plan(applicant, now - pending.since, now)
            if plan is Plan.WAIT:
                self._awaiting_login[order.run] = pending
                return
            if isinstance(plan, bytes):
                pending.login, pending.changes = orders.CACHED_LOGIN, plan
            self._witnesses[order.run] = (applicant, plan is Plan.LOG_IN)
        self._awaiting_shepherd[order.run] = pending

    def _hand_over(self, pending: _Pending, shepherd: Shepherd) -> None:
        order, template = pending.order, pending.recipe.template
        task = pending.recipe.task(order, self._claims.path(order.run), pending.login)
        claim = Claim(
            shepherd_pid=shepherd.process.pid,
            shepherd_start_ticks=shepherd.process.start_ticks,
            cookie=task.variables[b"PBS_JOBCOOKIE"],
            limits=limits_of(order),
            files=(task.script_path, task.script_path + login.DUMP_SUFFIX, task.node_file),
        )
        try:
            self._claims.create(order.run, claim)
        except OSError as error:
            self._pool.put(shepherd)
            ending = Ending.LOST if isinstance(error, FileExistsError) else Ending.NEVER_BEGAN
            self._ended(order.run, RunEnd(ending, f"cannot write its journal: {error.strerror}"))
            return
        if shepherd.template is not template:
            shepherd.template = template
            shepherd.send((orders.TEMPLATE, *template))
        if pending.changes is not None and shepherd.login_changes != pending.changes:
            shepherd.login_changes = pending.changes
            shepherd.send((orders.LOGIN, pending.changes))
        shepherd.send((orders.RUN, *task))
        shepherd.flush()
        self._handed_over(order.run, claim, shepherd)
