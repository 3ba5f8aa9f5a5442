"""Models one part of a run on a node: its shepherd, its journal and the job's script.

No real code of the shepherd runs here. A script is only a duration and an exit status. The object
stays after the shepherd has died, and then stands for what the journal holds.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, RunEnd
from torsion.node import effects, events, state_machine
from torsion.node.monitor.memory_and_cpu_limits import RunLimits, limits_of
from torsion.pbs import exit_status
from torsion.protocol.node_messages import Launch, SetSuspension, Start, TakeCheckpoint

if TYPE_CHECKING:
    from tests.simulation.node import SimulatedNode


class CheckpointRequest(NamedTuple):
    number: int  # 0 if the request is the node's own, and not the server's.
    stop: bool


class CheckpointAnswer(NamedTuple):
    number: int = 0
    failure: str = ""


class SimulatedShepherd:
    """A run that a shepherd has claimed. All its times are on the node's clock."""

    def __init__(self, node: SimulatedNode, order: Start):
        self.node = node
        self.world = node.world
        self.random = node.random
        self.order = order
        self.run = order.run
        self.rank = order.rank  # The script runs at rank 0. The other ranks are on sister nodes.
        self.is_parallel = len(order.allocations) > 1
        self.is_alive = True
        self.launch: Launch | None = None  # The order that lets a parallel run's script begin.

        # What the journal holds.
        self.boot = node.boot
        self.is_prepared = False
        self.began_at: float | None = None
        self.image: Image | None = None
        self.end: RunEnd | None = None
        self.journal_damage = ""
        self.has_lost_claim = False

        # What the script would do if nothing cut it short.
        self._script_duration_s = math.inf
        self._script_status = 0
        # What it will really do.
        self._finishes_at = 0.0
        self._exit_status = 0
        self._is_stopping = False

        self._checkpoint_request: CheckpointRequest | None = None
        self._checkpoint_answer = CheckpointAnswer()
        self._image_count = 0

        # A turn counts the suspensions and resumptions, so an odd turn means suspended.
        self._wanted_turn = 0
        self._turn = 0
        self._suspended_at: float | None = None

    @property
    def is_active(self):
        return self.is_alive and not self.end

    @property
    def stopped_at_image(self):
        return bool(self.image and self.image.final)

    @property
    def limits(self):
        return RunLimits() if self.has_lost_claim else limits_of(self.order)

    def advance(self, *, faults):
        """Takes the run's next step, if one is due."""
        clock = self.node.clock
        if self.is_parallel and not self.is_prepared:
            self._prepare()
        elif self.began_at is None:
            if not self.is_parallel or (self.launch and clock <= self.launch.expires_at):
                self._begin(faults=faults)
        elif self.stopped_at_image:
            self._finish(RunEnd(Ending.CHECKPOINTED))
        elif self._checkpoint_request and self._can_answer_checkpoint_request():
            self._take_checkpoint(faults=faults)
        elif self._wanted_turn > self._turn and not self._is_stopping:
            self._suspend_or_resume()
        elif self._suspended_at is None and clock >= self._finishes_at:
            if self.is_parallel and self.rank == 0 and self.random.random() < 0.5:
                self.world.truth.script_ended.add(self.run)
                self.node.tell_mom(events.ScriptEnded(self.run))
            else:
                self._finish(RunEnd(Ending.FINISHED, "", self._exit_status))

    def report_to_new_mom(self):
        tell_mom = self.node.tell_mom
        tell_mom(events.WalltimeChanged(self.run, self.order.walltime_s))
        if self.is_prepared:
            tell_mom(events.RunPrepared(self.run))
        if self.began_at is not None and self.rank == 0:
            self._report_began()
        if self._turn:
            tell_mom(events.SuspensionChanged(self.run, self._turn, self.began_at))
        if self.image or self._checkpoint_answer.number:
            self._report_checkpoint(self._checkpoint_answer)

    def shorten_script(self):
        """Makes a running script end within ten seconds."""
        if self.began_at is None or self.rank or self._is_stopping:
            return
        ran_s = (self._suspended_at or self.node.clock) - self.began_at
        if self._script_duration_s > ran_s + 10 and self.node.clock < self._finishes_at:
            self._script_duration_s = ran_s + 10
            self._plan_finish()

    # What pbs_mom asks for.

    def request_suspension(self, order: SetSuspension):
        self._wanted_turn = max(self._wanted_turn, order.suspension_serial)

    def request_checkpoint(self, order: TakeCheckpoint):
        if order.number == self._checkpoint_answer.number:
            self._report_checkpoint(self._checkpoint_answer)
        elif order.number > self._checkpoint_answer.number:
            earlier = self._checkpoint_request
            stop = order.stop or bool(earlier and earlier.stop)
            self._checkpoint_request = CheckpointRequest(order.number, stop)

    def note_mom_shutdown(self):
        options = self.order.checkpointing
        if options and options.at_shutdown and self.rank == 0:
            number = self._checkpoint_request.number if self._checkpoint_request else 0
            self._checkpoint_request = CheckpointRequest(number, stop=True)

    def set_walltime(self, walltime_s):
        self.order = replace(self.order, walltime_s=walltime_s)
        is_running = self.began_at is not None and self.node.clock < self._finishes_at
        if is_running and not self._is_stopping and self.rank == 0:
            self._plan_finish()

    def stop(self, effect: effects.StopRun):
        """Signals the script, which ends either at once or after the kill delay."""
        self.world.run_checks.on_stop(self.run)
        self._is_stopping = True
        self._resume()
        if self.began_at is None and self.is_active:
            if self.is_parallel:
                self._finish(RunEnd(Ending.NEVER_BEGAN, "stopped"))
                return
            self._begin(faults=False)
        if self._finishes_at > self.node.clock:
            self._finishes_at = self.node.clock + self.random.choice((0, effect.kill_delay_s))
            self._exit_status = effect.exit_status

    def kill(self, effect: effects.KillRun):
        """Kills the shepherd and its processes, and concludes from the journal how they ended."""
        end_at_image = RunEnd(Ending.CHECKPOINTED) if self.stopped_at_image else None
        if self.image:
            self._report_checkpoint(CheckpointAnswer())
        end = state_machine.end_after_kill(
            self.end or end_at_image, self.began_at is not None, effect.end, self.journal_damage
        )
        if self.is_alive:
            self.world.run_checks.on_kill(self.run, self.rank, end)
        self.is_alive = False
        self.end = end
        self.node.tell_mom(events.RunEnded(self.run, end))

    # The steps of a run.

    def _prepare(self):
        self.is_prepared = True
        self.world.truth.note_part_prepared(self.run, self.rank)
        if self.rank:
            self.began_at = self.node.clock
            self._finishes_at = math.inf
        self.node.tell_mom(events.RunPrepared(self.run))

    def _begin(self, *, faults):
        order = self.order
        if self.node.clock > (self.launch or order).expires_at:
            self._finish(RunEnd(Ending.NEVER_BEGAN, "the order came too late"))
            return
        if order.origin:
            failure = self.world.disks.restore_failure(self.node.name, order)
            self.world.run_checks.on_restore(order, failure)
            if failure or (faults and self.random.random() < 0.1):
                self._finish(failure or RunEnd(Ending.UNRESTORED, "a file has changed"))
                return
        self.world.run_checks.on_begin(order, self.node.boot)
        self.node.spool.add(self.run)
        # Long scripts give faults something to hit. Without faults, they would only cost time.
        if faults:
            durations_s = (0, 60 if order.checkpointing else 0, 1, 5, 60, 900)
        else:
            durations_s = (0, 0, 1, 5)
        used_s = order.origin.usage.walltime_s if order.origin else 0
        self._script_duration_s = used_s + self.random.choice(durations_s)
        self._script_status = self.random.choice((0, 0, 0, 1, 7))
        self.began_at = self.node.clock - used_s
        self._plan_finish()
        if self._script_duration_s:
            self._report_began()

    def _plan_finish(self):
        """Works out when and how the script will end, given its walltime."""
        limit_s = self.order.walltime_s or math.inf
        self._finishes_at = self.began_at + min(self._script_duration_s, limit_s)
        is_too_long = self._script_duration_s > limit_s
        self._exit_status = exit_status.OVER_WALLTIME if is_too_long else self._script_status

    def _can_answer_checkpoint_request(self):
        if self._suspended_at is not None:
            return self._wanted_turn <= self._turn  # A resumption that is due comes first.
        return self.node.clock < self._finishes_at and not self._is_stopping

    def _take_checkpoint(self, *, faults):
        request = self._checkpoint_request
        self._checkpoint_request = None
        fails = self._suspended_at is not None or (faults and self.random.random() < 0.2)
        if not fails:
            self._image_count += 1
            name = f"{self.run.attempt}-{self._image_count}"
            used_s = self.node.clock - self.began_at
            final = request.stop or self.order.checkpointing.mechanism is Mechanism.SIGNAL
            disks = self.world.disks
            self.image = disks.write(self.node.name, self.order, name, used_s, final=final)
            self.world.truth.note_image_written(self.run, self.image)
        answer = CheckpointAnswer(request.number, "the disk is full" if fails else "")
        if request.number:
            self._checkpoint_answer = answer
        self._report_checkpoint(answer)

    def _suspend_or_resume(self):
        self._turn = self._wanted_turn
        if self.rank == 0:
            self._report_began()
        if self._turn % 2 == 0:
            self._resume()
        elif self._suspended_at is None:
            self._suspended_at = self.node.clock
        self.node.tell_mom(events.SuspensionChanged(self.run, self._turn, self.began_at))

    def _resume(self):
        # Damage to the journal may have lost the beginning.
        if self._suspended_at is not None and self.began_at is not None:
            suspended_s = self.node.clock - self._suspended_at
            self._suspended_at = None
            self.began_at += suspended_s
            self._finishes_at += suspended_s

    def _finish(self, end: RunEnd):
        state, note = self.node.deliver_output(self.run)
        self.end = replace(end, output=state, output_note=note)
        self.world.truth.note_part_ended(self.run, self.rank, self.end)
        self.node.tell_mom(events.RunEnded(self.run, self.end))

    def _report_began(self):
        session_id = 1000 + self.run.attempt
        self.node.tell_mom(events.RunBegan(self.run, session_id, self.began_at))

    def _report_checkpoint(self, answer: CheckpointAnswer):
        event = events.CheckpointAnswered(self.run, answer.number, answer.failure, self.image)
        self.node.tell_mom(event)
