"""A simulated node: the real rules, over a make-believe journal, shepherds and processes."""

import math
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, OutputState, RunEnd, Usage
from torsion.model.settings import NO_CRIU, Hardware
from torsion.node import effects, events, state_machine
from torsion.node.monitor.job_limits import RunLimits, limits_of
from torsion.pbs import exit_status
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.protocol.node_messages import (
    Deliver,
    Delivered,
    Hello,
    Launch,
    NodeLoad,
    Purge,
    SetSuspension,
    SetWalltime,
    SignalRun,
    Start,
    TakeCheckpoint,
)


@dataclass
class Claimed:
    """A run's journal, and its shepherd."""

    order: Start
    boot: str
    began_at: float | None = None
    end: RunEnd | None = None
    shepherd_alive: bool = True
    finishes_at: float = 0.0
    status: int = 0
    prepared: bool = False
    go: Launch | None = None
    halted: bool = False
    # If no limit cut it short.
    duration: float = math.inf
    own_status: int = 0
    demand: tuple[int, bool] | None = None
    answer: tuple[int, str] = (0, "")
    image: Image | None = None
    images_taken: int = 0
    wanted_turn: int = 0
    turn: int = 0
    suspended_at: float | None = None
    damage: str = ""
    lost_claim: bool = False

    @property
    def stopped_at_image(self):
        return bool(self.image and self.image.final)

    @property
    def parallel(self):
        return len(self.order.allotments) > 1

    @property
    def leads(self):
        return self.parallel and self.order.rank == 0

    @property
    def limits(self):
        return RunLimits() if self.lost_claim else limits_of(self.order)

    def plan_end(self):
        limit_s = self.order.walltime_s or math.inf
        self.finishes_at = self.began_at + min(self.duration, limit_s)
        self.status = exit_status.OVER_WALLTIME if self.duration > limit_s else self.own_status


class Machine:
    def __init__(self, world, name, cores):
        self.world, self.name, self.cores = world, name, cores
        self.boots = 0
        self.identities = 0  # How often its journal has lost its identity.
        self.booted_at = -world.random.uniform(0, 1000)
        self.journal = {}
        self.spool = set()  # The runs whose output is there.
        self.mom = None
        self.link = None
        self.trouble = ""
        self.no_criu = world.random.choice(("", "", NO_CRIU))
        self._unclaimed = {}
        self._events = deque()

    @property
    def boot(self):
        return f"{self.name}-boot{self.boots}/{self.identities}"

    @property
    def clock(self):
        return self.world.time - self.booted_at

    def start_mom(self):
        if self.mom:
            return
        hardware = Hardware(self.cores, 8 << 30, 1000, no_criu=self.no_criu, spool_dir="/spool")
        found = [
            events.RunFound(run, claimed.boot, claimed.limits, claimed.end, claimed.image)
            for run, claimed in self.journal.items()
        ]
        hello = Hello(PROTOCOL_VERSION, self.name, self.boot, 1, hardware)
        self.mom = state_machine.NodeStateMachine(hello, found, self.clock)
        for run, claimed in list(self.journal.items()):
            if not claimed.shepherd_alive or claimed.end:
                continue
            self.tell(events.WalltimeChanged(run, claimed.order.walltime_s))
            if claimed.prepared:
                self.tell(events.RunPrepared(run))
            if claimed.began_at is not None and claimed.order.rank == 0:
                self.tell(events.RunBegan(run, 1000 + run.attempt, claimed.began_at))
            if claimed.turn:
                self.tell(events.SuspensionChanged(run, claimed.turn, claimed.began_at))
            if claimed.image or claimed.answer[0]:
                self.tell(events.CheckpointAnswered(run, *claimed.answer, claimed.image))

    def stop_mom(self):
        for claimed in self.journal.values() if self.mom else ():
            wanted = claimed.order.checkpointing
            if wanted and wanted.at_shutdown and not claimed.order.rank:
                claimed.demand = (claimed.demand[0] if claimed.demand else 0, True)
        self.kill_mom()

    def kill_mom(self):
        self.mom, self.link = None, None
        self._unclaimed.clear()

    def lose_power(self):
        """The journal is not synced, so any part of it may be missing afterwards."""
        self.kill_mom()
        for run, claimed in list(self.journal.items()):
            self.world.truth.died(run, claimed.order.rank)
            claimed.shepherd_alive = False
            damage = self.world.random.choice(("none", "end", "began", "file"))
            if claimed.stopped_at_image:  # That was synced.
                claimed.end = claimed.end or RunEnd(Ending.CHECKPOINTED)
                continue
            if damage != "none":
                claimed.end = claimed.image = None
            if damage == "began":
                claimed.began_at = None
            if damage == "file":
                del self.journal[run]
        self.boots += 1
        self.booted_at = self.world.time

    def kill_a_shepherd(self):
        tended = [run for run, it in self.journal.items() if it.shepherd_alive and not it.end]
        if tended:
            run = self.world.random.choice(tended)
            self.journal[run].shepherd_alive = False
            self.world.truth.shepherd_killed(run, self.journal[run].order.rank)

    def damage_a_journal(self):
        """Any of its records may be lost. A living shepherd would rewrite it, so that dies too."""
        if not self.journal:
            return
        random = self.world.random
        run, claimed = random.choice(list(self.journal.items()))
        self.kill_mom()
        claimed.shepherd_alive, claimed.damage = False, "garbled"
        self.world.truth.journal_damaged(run, claimed.order.rank)
        lost = random.sample(("claim", "began", "image", "end"), random.randint(1, 4))
        if "claim" in lost:
            claimed.lost_claim = True
        if "began" in lost:
            claimed.began_at = None
        if "image" in lost:
            claimed.image = None
        lacks_image = claimed.end and claimed.end.ending is Ending.CHECKPOINTED and "image" in lost
        if "end" in lost or lacks_image:
            claimed.end = None

    def remove_journal_folder(self):
        """The journals survive under their second names, but the node has a new identity."""
        self.kill_mom()
        old_boot = self.boot
        self.identities += 1
        for claimed in self.journal.values():
            if claimed.boot == old_boot and claimed.shepherd_alive and not claimed.end:
                claimed.boot = self.boot
            elif claimed.stopped_at_image:
                claimed.end = claimed.end or RunEnd(Ending.CHECKPOINTED)

    def end_scripts_soon(self):
        for claimed in self.journal.values():
            if claimed.began_at is not None and not (claimed.order.rank or claimed.halted):
                ran_s = (claimed.suspended_at or self.clock) - claimed.began_at
                if claimed.duration > ran_s + 10 and self.clock < claimed.finishes_at:
                    claimed.duration = ran_s + 10
                    claimed.plan_end()

    def hang_up(self):
        if self.link:
            self.link = None
            self.tell(events.ServerDisconnected())

    def tick(self):
        for run, claimed in list(self.journal.items()):
            if not claimed.shepherd_alive and claimed.boot == self.boot and not claimed.end:
                self.tell(events.ShepherdFailed(run, "killed"))
            elif claimed.prepared and claimed.shepherd_alive and not claimed.end:
                self.tell(events.UsageSampled(run, Usage(), from_shepherd=True))
        self.tell(events.NodeTick(NodeLoad(trouble=self.trouble)))

    def work(self, *, faults):
        """Moves some runs on by a step. Shepherds do so with or without pbs_mom."""
        chance = self.world.random.random
        for run in [run for run in self._unclaimed if chance() < 0.7]:
            order = self._unclaimed.pop(run)
            if faults and chance() < 0.03:
                ending = self.world.random.choice((Ending.NEVER_BEGAN, Ending.UNWELCOME))
                self.tell(events.RunEnded(run, RunEnd(ending, "something is wrong here")))
            else:
                assert run not in self.journal, f"{run} was claimed twice"
                self.journal[run] = Claimed(order, self.boot)
        for run, claimed in list(self.journal.items()):
            if not claimed.shepherd_alive or claimed.end or chance() < 0.3:
                continue
            if claimed.parallel and not claimed.prepared:
                self._prepare(run, claimed)
            elif claimed.began_at is None:
                if not claimed.parallel or (claimed.go and self.clock <= claimed.go.expires_at):
                    self._begin(run, claimed, faults=faults)
            elif claimed.stopped_at_image:
                self._end(run, RunEnd(Ending.CHECKPOINTED))
            elif claimed.demand and self._can_answer_demand(claimed):
                self._checkpoint(run, claimed, faults=faults)
            elif claimed.wanted_turn > claimed.turn and not claimed.halted:
                self._turn(run, claimed)
            elif claimed.suspended_at is not None:
                continue
            elif self.clock >= claimed.finishes_at and claimed.leads and chance() < 0.5:
                self.world.truth.script_ended(run)
                self.tell(events.ScriptEnded(run))
            elif self.clock >= claimed.finishes_at:
                self._end(run, RunEnd(Ending.FINISHED, "", claimed.status))

    def tell(self, event):
        if not self.mom:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            for effect in self.mom.apply(self._events[0], self.clock):
                self._perform(effect)
            self._events.popleft()

    def _can_answer_demand(self, claimed):
        if claimed.suspended_at is not None:
            return claimed.wanted_turn <= claimed.turn  # It resumes first, if it is to.
        return self.clock < claimed.finishes_at and not claimed.halted

    def _prepare(self, run, claimed):
        claimed.prepared = True
        self.world.truth.prepared(run, claimed.order.rank)
        if claimed.order.rank:
            claimed.began_at, claimed.finishes_at = self.clock, math.inf
        self.tell(events.RunPrepared(run))

    def _begin(self, run, claimed, *, faults=False):
        order, random = claimed.order, self.world.random
        if self.clock > (claimed.go or order).expires_at:
            self._end(run, RunEnd(Ending.NEVER_BEGAN, "the order came too late"))
            return
        if order.origin:
            failure = self.world.disks.why_unusable(self.name, order)
            self.world.truth.restoring(order, failure)
            if failure or (faults and random.random() < 0.1):
                self._end(run, failure or RunEnd(Ending.UNRESTORED, "a file has changed"))
                return
        self.world.truth.began(order, self)
        self.spool.add(run)
        used_s = order.origin.usage.walltime_s if order.origin else 0
        # Long ones are for faults to hit. After those, they would only make the run slow.
        lengths = (0, 60 * bool(order.checkpointing), 1, 5, 60, 900) if faults else (0, 0, 1, 5)
        claimed.duration = used_s + random.choice(lengths)
        claimed.began_at, claimed.own_status = self.clock - used_s, random.choice((0, 0, 0, 1, 7))
        claimed.plan_end()
        if claimed.duration:
            self.tell(events.RunBegan(run, 1000 + run.attempt, claimed.began_at))

    def _checkpoint(self, run, claimed, *, faults):
        (number, stop), claimed.demand, order = claimed.demand, None, claimed.order
        failed = claimed.suspended_at is not None or (faults and self.world.random.random() < 0.2)
        if not failed:
            claimed.images_taken += 1
            name, used_s = f"{run.attempt}-{claimed.images_taken}", self.clock - claimed.began_at
            final = stop or order.checkpointing.mechanism is Mechanism.SIGNAL
            claimed.image = self.world.disks.write(self.name, order, name, used_s, final=final)
            self.world.truth.saved(run, claimed.image)
        answer = (number, "the disk is full" * failed)
        claimed.answer = answer if number else claimed.answer
        self.tell(events.CheckpointAnswered(run, *answer, claimed.image))

    def _turn(self, run, claimed):
        claimed.turn = claimed.wanted_turn
        if not claimed.order.rank:
            self.tell(events.RunBegan(run, 1000 + run.attempt, claimed.began_at))
        if not claimed.turn % 2:
            self._thaw(claimed)
        elif claimed.suspended_at is None:
            claimed.suspended_at = self.clock
        self.tell(events.SuspensionChanged(run, claimed.turn, claimed.began_at))

    def _thaw(self, claimed):
        if claimed.suspended_at is not None:
            paused_s, claimed.suspended_at = self.clock - claimed.suspended_at, None
            claimed.began_at += paused_s
            claimed.finishes_at += paused_s

    def _insist(self, order):
        """One that comes before the run is claimed is dropped. The server repeats it."""
        if (claimed := self.journal.get(order.run)) is None:
            return
        if isinstance(order, SetSuspension):
            claimed.wanted_turn = max(claimed.wanted_turn, order.turn)
        elif order.number == claimed.answer[0]:
            self.tell(events.CheckpointAnswered(order.run, *claimed.answer, claimed.image))
        elif order.number > claimed.answer[0]:
            claimed.demand = (
                order.number,
                order.stop or bool(claimed.demand and claimed.demand[1]),
            )

    def _amend(self, order):
        run, claimed = order.run, self.journal.get(order.run)
        if run in self._unclaimed:
            self._unclaimed[run] = replace(self._unclaimed[run], walltime_s=order.walltime_s)
        elif claimed and claimed.shepherd_alive and not claimed.end:
            claimed.order = replace(claimed.order, walltime_s=order.walltime_s)
            running = claimed.began_at is not None and self.clock < claimed.finishes_at
            if running and not claimed.halted and claimed.order.rank == 0:
                claimed.plan_end()
        else:
            return
        self.tell(events.WalltimeChanged(run, order.walltime_s))

    def _deliver(self, run):
        """Returns what became of its output."""
        if run not in self.spool:
            return OutputState.UNKNOWN, ""
        if not self.world.healing and self.world.random.random() < 0.2:
            return OutputState.PENDING, "its host is down"
        self.spool.remove(run)
        return OutputState.DELIVERED, ""

    def _end(self, run, end):
        state, note = self._deliver(run)
        end = replace(end, output=state, output_note=note)
        self.journal[run].end = end
        self.world.truth.ended(run, self.journal[run].order.rank, end)
        self.tell(events.RunEnded(run, end))

    def _perform(self, effect):
        if isinstance(effect, Start):
            self._unclaimed[effect.run] = effect
        elif isinstance(effect, Launch):
            if effect.run in self.journal:
                self.journal[effect.run].go = effect
        elif isinstance(effect, SetWalltime):
            self._amend(effect)
        elif isinstance(effect, SetSuspension | TakeCheckpoint):
            self._insist(effect)
        elif isinstance(effect, Purge):
            for litter in effect.litter:
                self.world.disks.purge(litter)
            self.tell(events.FilesDeleted(effect.litter))
        elif isinstance(effect, Deliver):
            answer = Delivered(effect.run, *self._deliver(effect.run))
            if self.link:
                self.link.send_to_server(answer)
        elif isinstance(effect, SignalRun):
            pass  # These jobs ignore every signal.
        elif isinstance(effect, effects.DiscardRun):
            self.journal.pop(effect.run, None)
        elif isinstance(effect, effects.DropConnection):
            self.hang_up()
        elif isinstance(effect, effects.StopRun | effects.KillRun):
            if self._unclaimed.pop(effect.run, None):
                self.tell(events.RunEnded(effect.run, RunEnd(Ending.NEVER_BEGAN, "stopped")))
            elif isinstance(effect, effects.StopRun):
                self._halt(effect)
            else:
                self._sweep(effect)
        # There is one server here, so a doubt finds no successor.
        elif self.link and not isinstance(effect, effects.TryStandbys):
            self.link.send_to_server(effect)

    def _halt(self, halt):
        self.world.truth.halted(halt.run)
        claimed = self.journal[halt.run]
        claimed.halted = True
        self._thaw(claimed)
        if claimed.began_at is None and claimed.shepherd_alive and not claimed.end:
            if claimed.parallel:
                self._end(halt.run, RunEnd(Ending.NEVER_BEGAN, "stopped"))
                return
            self._begin(halt.run, claimed)
        if claimed.finishes_at > self.clock:
            claimed.finishes_at = self.clock + self.world.random.choice((0, halt.kill_delay_s))
            claimed.status = halt.exit_status

    def _sweep(self, sweep):
        claimed = self.journal[sweep.run]
        concluded = RunEnd(Ending.CHECKPOINTED) if claimed.stopped_at_image else None
        if claimed.image:
            self.tell(events.CheckpointAnswered(sweep.run, 0, "", claimed.image))
        end = state_machine.end_after_kill(
            claimed.end or concluded, claimed.began_at is not None, sweep.end, claimed.damage
        )
        if claimed.shepherd_alive:
            self.world.truth.swept(sweep.run, claimed.order.rank, end)
        claimed.shepherd_alive, claimed.end = False, end
        self.tell(events.RunEnded(sweep.run, end))
