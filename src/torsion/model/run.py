"""A run: one attempt at a job, or at one element of an array, on a list of nodes.

The first half of this module has the values that the server and the nodes exchange about a run.
The second half has the server's own record, `Run`, and the states that it can be in.
All of them are encoded by position, so a new field goes last and has a default.
"""

from enum import IntEnum
from math import ceil
from typing import ClassVar, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from torsion.model.bounds import MAX_AMOUNT, MAX_SECONDS, Int32, Seconds
from torsion.model.job import Outcome
from torsion.model.ranges import Ranges
from torsion.model.resource_request import Checkpointing, Mechanism, RetryState


class RunId(NamedTuple):
    """The name of a run in every message about it."""

    incarnation: str  # The store's. A restored backup gets a new one, so it reuses no id.
    number: int
    attempt: int


class Allocation(Struct, frozen=True, array_like=True):
    """What a run is given on one node."""

    node: str
    slots: tuple[int, ...]
    memory_bytes: int = 0
    ranks: int = 1  # How many lines the node has in the job's node file.
    gpus: tuple[int, ...] = ()
    exclusive: bool = False


class Usage(Struct, frozen=True, array_like=True):
    """The time that a run has used, and the peaks of its memory."""

    walltime_s: float = 0.0
    cpu_s: float = 0.0
    memory_kb: int = 0
    virtual_kb: int = 0

    @property
    def is_plausible(self) -> bool:
        """Whether one node could truly report this usage.

        The fields have no bounds of their own, because sums over many nodes are stored too.
        """
        return (
            abs(self.walltime_s) + abs(self.cpu_s) <= MAX_SECONDS
            and abs(self.memory_kb) + abs(self.virtual_kb) <= MAX_AMOUNT
        )

    def with_peaks_of(self, earlier: "Usage | None") -> "Usage":
        """Returns this usage, with no figure but the walltime lower than in an earlier report."""
        if earlier is None:
            return self
        return Usage(
            self.walltime_s,
            max(self.cpu_s, earlier.cpu_s),
            max(self.memory_kb, earlier.memory_kb),
            max(self.virtual_kb, earlier.virtual_kb),
        )

    def after(self, earlier: "Usage") -> "Usage":
        """Adds what the job's earlier runs used. The node has already counted their walltime."""
        return Usage(
            max(self.walltime_s, earlier.walltime_s),
            self.cpu_s + earlier.cpu_s,
            max(self.memory_kb, earlier.memory_kb),
            max(self.virtual_kb, earlier.virtual_kb),
        )

    def plus(self, other: "Usage | None", times: int = 1) -> "Usage":
        """Adds what was used on another node in the same time. `times=-1` takes it away again."""
        if other is None:
            return self
        return Usage(
            self.walltime_s,
            self.cpu_s + times * other.cpu_s,
            self.memory_kb + times * other.memory_kb,
            self.virtual_kb + times * other.virtual_kb,
        )


class RunPaths(NamedTuple):
    """The paths of a run's files on its first node. Restored processes still use these paths."""

    script: bytes
    node_file: bytes
    tmpdir: bytes
    spool_stem: bytes


class Image(Struct, frozen=True, array_like=True):
    """A checkpoint that is complete and synced to disk.

    Shepherds send it as a tuple, so their definition must have the same fields in the same order.
    """

    mechanism: Mechanism
    user: str
    base: bytes  # The directory that the job named with `-c dir=`, or empty.
    directory: bytes
    name: str
    digest: bytes  # Empty if a restart needs nothing from a file.
    at: Seconds
    usage: Usage  # The total of all the job's runs so far.
    node: str
    session: Int32
    start_count: Int32
    final: bool  # Whether the run stopped at this checkpoint.
    paths: RunPaths
    # By stream: the path of its file, which is empty if it is spooled, and the file's size.
    outputs: dict[str, tuple[bytes, int]]
    # Whether TMPDIR and the spooled output stay on the node, because they could not be saved.
    in_place: bool = False
    exit_status: Int32 = 0  # The status of an application that exited after saving its own state.

    @property
    def is_local(self) -> bool:
        """Whether a restart needs files that another node may not see."""
        return bool(self.digest) or self.in_place or self.mechanism is not Mechanism.SIGNAL


class Ending(IntEnum):
    """How a part of a run ended, as far as its node knows."""

    FINISHED = 0  # It has an exit status, which may be a failure.
    NEVER_BEGAN = 1
    LOST = 2  # Its shepherd was killed or stopped.
    REBOOTED = 3
    USER_NOT_VALID = 4  # It never began, because its user is not valid on the node.
    CHECKPOINTED = 5  # It stopped at a checkpoint.
    UNRESTORED = 6  # Its restart from an image failed.
    IMAGE_UNSEEN = 7  # The node cannot see the image that it was to restart from.


_NEVER_BEGAN = {Ending.NEVER_BEGAN, Ending.USER_NOT_VALID, Ending.UNRESTORED, Ending.IMAGE_UNSEEN}


class OutputState(IntEnum):
    """What became of a run's output."""

    UNKNOWN = 0  # No shepherd has dealt with the output, so it may still be in the spool.
    DELIVERED = 1
    UNDELIVERED = 2  # It stays in the spool.
    PENDING = 3  # It is in the spool until its node and its destination host are both up.

    @property
    def is_in_spool(self) -> bool:
        return self > OutputState.DELIVERED


class RunEnd(Struct, frozen=True, array_like=True):
    """A node's report of how its part of a run ended."""

    ending: Ending
    note: str = ""
    exit_status: Int32 = 0
    at: Seconds = 0.0  # On the node's wall clock, or 0 if the time is unknown.
    session: Int32 = 0
    usage: Usage | None = None
    # Whether it was killed, or never began, because the node ran short of memory through no fault
    # of the job.
    node_out_of_memory: bool = False
    login_s: Seconds = 0.0  # The time spent in the user's login scripts.
    # These four are as in `RunOutput`.
    output: OutputState = OutputState.UNKNOWN
    output_note: str = ""
    output_loss: str = ""
    output_suffixes: dict[str, bytes] = {}

    @property
    def never_began(self) -> bool:
        return self.ending in _NEVER_BEGAN

    @property
    def failed_to_restore(self) -> bool:
        return self.ending is Ending.UNRESTORED or self.ending is Ending.IMAGE_UNSEEN


# The states of a run. `model.states` has the legal transitions between them.


class RunPhase(IntEnum):
    """How far a run has got, as a value that can be compared. Each state belongs to one phase."""

    ACTIVE = 0  # Preparing, Running or Suspended.
    STOPPING = 1
    UNCONFIRMED = 2
    DISOWNED = 3
    ENDED = 4


class _Active(Struct, frozen=True, array_like=True, gc=False):
    phase: ClassVar[RunPhase] = RunPhase.ACTIVE
    termination: ClassVar[None] = None
    outcome: ClassVar[None] = None


class Preparing(_Active, frozen=True, tag=0):
    """The nodes of a parallel run are getting ready. The script cannot have begun."""


class Running(_Active, frozen=True, tag=1):
    """The first node has been told to run the script."""


class Suspended(_Active, frozen=True, tag=2):
    """The run's processes are frozen, and it has given up its slots."""

    reason: str
    resumable: bool  # Whether it resumes as soon as its slots are free.


ActiveState = Preparing | Running | Suspended


class Deletion(Struct, frozen=True, array_like=True, gc=False):
    """A request to delete the job of a run."""

    reason: str
    kill_delay_s: int | None = None  # From `qdel -W`.


class Termination(Struct, array_like=True, omit_defaults=True, gc=False):
    """Why a run is no longer active. It may gain more causes while the run is stopping."""

    last_active_state: ActiveState
    result: RunEnd | None = None  # The report that decides what becomes of the job.
    deletion: Deletion | None = None
    rerun_reason: str | None = None  # Why the run was stopped so that its job can run again.


class _Inactive(Struct, array_like=True, gc=False):
    termination: Termination


class Stopping(_Inactive, tag=3):
    """The run is deleted, interrupted or over on one node. Its nodes have been told to stop."""

    phase: ClassVar[RunPhase] = RunPhase.STOPPING
    outcome: ClassVar[None] = None


class Unconfirmed(_Inactive, tag=4):
    """The outcome is recorded, but dependent jobs wait until the nodes confirm the kill."""

    phase: ClassVar[RunPhase] = RunPhase.UNCONFIRMED
    outcome: Outcome


class Disowned(_Inactive, tag=5):
    """The job has moved on. The run keeps its slots until its nodes confirm that it is gone."""

    phase: ClassVar[RunPhase] = RunPhase.DISOWNED
    outcome: Outcome | None = None  # None if the job was requeued.


class Ended(_Inactive, tag=6):
    """Nothing is left of the run on any node."""

    phase: ClassVar[RunPhase] = RunPhase.ENDED
    outcome: Outcome | None = None  # None if the job was requeued.


RunState = Preparing | Running | Suspended | Stopping | Unconfirmed | Disowned | Ended


# The other parts of a run's record.


class CheckpointAnswer(Struct, frozen=True, array_like=True):
    """A node's answer to the checkpoint request that has this number."""

    number: int
    failure: str | None


class OpenCheckpointRequest(Struct, frozen=True, array_like=True, tag=0):
    """A request for a checkpoint that the run's first node has not answered yet."""

    number: int  # A run's requests are numbered from 1.
    stop: bool  # Whether the run is to stop at the checkpoint.
    reason: str
    holds: str = ""  # The holds that are taken back if the checkpoint fails.
    last_answer: CheckpointAnswer | None = None  # The latest answer to an earlier request.


class AnsweredCheckpointRequest(Struct, frozen=True, array_like=True, tag=1):
    """A request for a checkpoint that has succeeded or failed."""

    number: int
    stop: bool
    reason: str
    failure: str | None

    @property
    def last_answer(self) -> CheckpointAnswer:
        return CheckpointAnswer(self.number, self.failure)


CheckpointRequest = OpenCheckpointRequest | AnsweredCheckpointRequest


class RunCheckpoints(Struct, array_like=True, gc=False):
    """The checkpoint data of a run that can take checkpoints, or that restarts from an image."""

    settings: Checkpointing  # Its mechanism is the one that this run uses.
    origin: Image | None = None  # The image that the run restarts from.
    restart_status: str = ""  # What the site's restart script has reported.
    last_image: Image | None = None
    last_request: CheckpointRequest | None = None

    @property
    def open_request(self) -> OpenCheckpointRequest | None:
        request = self.last_request
        return request if isinstance(request, OpenCheckpointRequest) else None

    @property
    def last_answer(self) -> CheckpointAnswer | None:
        return self.last_request.last_answer if self.last_request else None

    @property
    def last_failure(self) -> str | None:
        """Why the checkpoint that was last answered failed, if it did."""
        answer = self.last_answer
        return answer.failure if answer else None


class RunOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """Where a run writes its output, and what became of that output."""

    in_place: bool = True  # Whether all of it is written under its final name, and not spooled.
    state: OutputState = OutputState.UNKNOWN
    spool_dir: str = ""  # Empty for the first node's own spool.
    note: str = ""  # Where the output is, if that is not where it was meant to go.
    loss: str = ""  # What is missing from the output or from the staged files.
    # By stream: what was added to the name of its file. For collected output, that is its place
    # within the directory; see `torsion.pbs.collected_output`.
    suffixes: dict[str, bytes] = {}

    @property
    def trouble(self) -> str:
        """What is missing or undelivered, or an empty string if all is well."""
        undelivered = self.note if self.state.is_in_spool else ""
        return "; ".join(filter(None, (self.loss, undelivered)))


class ReleasedParts(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The parts of a parallel run whose nodes have confirmed that nothing is left of them."""

    ranks: Ranges = Ranges()
    sisters_usage: Usage | None = None  # The sum over the sister nodes among them.
    # Says which node the run first went on without, for the job's comment.
    loss_note: str | None = None

    def with_ranks(self, ranks: Ranges) -> "ReleasedParts":
        return replace(self, ranks=self.ranks | ranks)

    def with_usage(self, usage: Usage) -> "ReleasedParts":
        return replace(self, sisters_usage=(self.sisters_usage or Usage()).plus(usage))


class Resumptions(Struct, frozen=True, array_like=True):
    """How often a run has been resumed after a suspension, and when that last happened."""

    count: int
    last_at: float


class Run(Struct, array_like=True, omit_defaults=True, gc=False):
    """The server's record of a run. Its fields apply in every state, and `state` has the rest."""

    number: int
    attempt: int
    element: int | None
    # The first node runs the script. The rest are sister nodes.
    allocations: tuple[Allocation, ...]
    boots: tuple[str, ...]  # The boot ids that those nodes had when the run was ordered.
    eligible_at: float
    started_at: float
    start_count: int  # How often the job or element has been started, including this run.
    state: RunState
    walltime_s: int = 0  # The limit, or 0 if there is none.
    output: RunOutput = field(default_factory=RunOutput)
    session: int = 0  # The script's session id, once it has begun.
    # The usage on the first node. Once the run has an outcome, it is the total of all nodes.
    usage: Usage | None = None
    login_s: float = 0.0  # How much of the walltime went to the user's login scripts.
    begin_mail_sent: bool = False  # Whether mail has said that the job began.
    script_ended: bool = False  # Whether the first node is wrapping up, and needs no sister node.
    released: ReleasedParts = ReleasedParts()
    checkpoints: RunCheckpoints | None = None
    preempted: bool = False  # Whether it is being stopped or checkpointed to make room for a job.
    used_before_s: float = 0.0  # The walltime used before the run last started or resumed.
    resumptions: Resumptions | None = None
    # The incarnation of the store that ordered the run, if a backup has been restored since.
    incarnation: str | None = None
    retry: RetryState | None = None  # It is set if the run is a retry.
    was_retried: bool = False  # Whether it failed, and its job was requeued for a retry.
    usage_series: bytes = b""  # Its CPU time and memory over time; see `model.usage_series`.

    # These properties read the state. They are used very often, so for speed none calls another.

    @property
    def phase(self) -> RunPhase:
        return self.state.phase

    @property
    def launched(self) -> bool:
        """Whether the first node was ever told to run the script."""
        termination = self.state.termination
        state = termination.last_active_state if termination else self.state
        return not isinstance(state, Preparing)

    @property
    def suspension(self) -> Suspended | None:
        """The suspension that the run is in, or that it was in when it was told to stop."""
        termination = self.state.termination
        state = termination.last_active_state if termination else self.state
        return state if isinstance(state, Suspended) else None

    @property
    def result(self) -> RunEnd | None:
        termination = self.state.termination
        return termination.result if termination else None

    @property
    def deletion(self) -> Deletion | None:
        termination = self.state.termination
        return termination.deletion if termination else None

    @property
    def rerun_reason(self) -> str | None:
        termination = self.state.termination
        return termination.rerun_reason if termination else None

    @property
    def outcome(self) -> Outcome | None:
        """The outcome that the run gave its job. A run whose job was requeued never has one."""
        return self.state.outcome

    @property
    def own_end(self) -> Outcome | None:
        """How the run itself ended. Unlike `outcome`, a run that was retried has one too."""
        result = self.result
        if not (self.was_retried and result):
            return self.outcome
        ended_at = max(result.at, self.started_at)
        return Outcome(ended_at, result.exit_status, result.note)

    def termination_or_blank(self) -> Termination:
        """Returns the run's termination. An active run gets a blank one, for its next state."""
        state = self.state
        return Termination(state) if isinstance(state, _Active) else state.termination

    def set_outcome(self, outcome: Outcome) -> None:
        assert not isinstance(self.state, (_Active, Stopping)), "this state has no outcome"
        self.state.outcome = outcome

    # Checkpoints.

    @property
    def origin(self) -> Image | None:
        """The image that the run restarts from."""
        return self.checkpoints.origin if self.checkpoints else None

    @property
    def last_image(self) -> Image | None:
        """The image that the run itself took last."""
        return self.checkpoints.last_image if self.checkpoints else None

    @property
    def open_checkpoint_request(self) -> OpenCheckpointRequest | None:
        return self.checkpoints.open_request if self.checkpoints else None

    # Suspensions and walltime.

    @property
    def was_ever_suspended(self) -> bool:
        return self.resumptions is not None or self.suspension is not None

    @property
    def times_resumed(self) -> int:
        return self.resumptions.count if self.resumptions else 0

    @property
    def suspension_serial(self) -> int:
        """How often the run has been suspended or resumed, so it is odd during a suspension.

        Messages carry this number and not a flag, so that a repeated order can do no harm.
        """
        return 2 * self.times_resumed + (self.suspension is not None)

    @property
    def running_since(self) -> float:
        return self.resumptions.last_at if self.resumptions else self.started_at

    def used_s(self, now: float) -> float:
        """Returns how much of its walltime the job has used by the time `now`."""
        if self.suspension:
            return self.used_before_s
        return self.used_before_s + max(0, now - self.running_since)


def left_of(walltime_s: int, used_s: float) -> int:
    """Returns the walltime that remains. It is at least 1, because 0 means no limit."""
    return max(1, ceil(walltime_s - used_s)) if walltime_s else 0
