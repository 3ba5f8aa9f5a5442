"""What pbs_mom tells a shepherd about a run.

A LaunchSpec holds what all the runs of a job on this node have in common, and is sent once for a
whole array. A RunOrder holds the rest. `torsion.node.launch.launch_spec` builds both.

pbs_mom gives new runs only to shepherds that it started itself, so these two records may change
from one release to the next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torsion.model.user import UserAccount
from torsion.pbs.exit_status import calls_for_retry
from torsion.protocol.msgpack_lite import unpack
from torsion.shepherd.records import Image, Mechanism, RunEnd, RunPaths, Usage
from torsion.user_database import Group


class CheckpointMethod(NamedTuple):
    """How a job is checkpointed on this node."""

    mechanism: Mechanism
    signal: int
    depth: int
    base: bytes  # The directory for images that the job gave with `dir=`, or empty.
    default_base: bytes
    limit_s: int
    # criu and its action script, or the site's checkpoint script and restart script.
    programs: list[bytes]


class HookArguments(NamedTuple):
    """The facts about a job that only its prologues and epilogues need."""

    resources: bytes  # As in `-l`.
    queue: bytes
    account: bytes


class LaunchSpec(NamedTuple):
    """What all the runs of one job on this node have in common."""

    user: str
    uid: int
    account: UserAccount | None  # None if an executor must look the user up and become them.
    script: bytes
    interpreter: list[bytes]  # Empty for the user's shell.
    arguments: list[bytes]
    named_shell: bytes  # From `-S`.
    interactive: bool
    variables: dict[bytes, bytes]  # The login starts with these.
    final_variables: dict[bytes, bytes]  # The login cannot change these.
    named_variables: dict[bytes, bytes]  # HOME and TMPDIR, if the job gave its own.
    submitted_path: bytes
    start_dir: bytes  # From `-d`.
    umask: int
    rank: int  # This node's position among the run's nodes. Rank 0 runs the script.
    parallel: bool  # Whether the run has more than one node.
    limits: list[tuple[int, int, int]]  # For each process: the resource, soft and hard limit.
    memory_bytes: int  # The limit that a cgroup enforces, or 0.
    hook_arguments: HookArguments
    setup_limit_s: int  # For each step that could hang, such as a prologue or the login.
    state_directory: str
    spool_directory: bytes
    in_place_streams: list[str]  # The streams that are written under their final names.
    oom_score: int
    cgroup_layout: list[str]  # The fields of a CgroupLayout. Empty if the run gets no cgroup.
    # The first fields of a layout in which a shepherd can count out-of-memory kills, for a run
    # that gets no cgroup.
    oom_cgroup_layout: list[str]
    group: str  # Empty for the user's own group.
    niceness: int
    forwards_x11: bool
    caveat: str  # Tells the user what the job asked for and cannot have on this node.
    checkpoint_method: CheckpointMethod | None
    walltime_warning: tuple[int, int] | None  # A signal, and its seconds before the limit.
    warns_shell_only: bool
    logs_in: bool
    server_groups: list[Group]  # The user's groups on the server.
    is_array: bool  # An array's spec is worth keeping for its later elements.
    first_node: str
    collects_output: bool  # The paths of its streams are directories that its elements share.

    @property
    def needs_namespaces(self) -> bool:
        """Whether the job runs in namespaces of its own, so that CRIU can restore its pids."""
        method = self.checkpoint_method
        return method is not None and method.mechanism is Mechanism.CRIU


class RunOrder(NamedTuple):
    """What is particular to one run on this node."""

    journal_path: bytes
    expires_at: float  # On the boot clock. The run must not start later.
    needs_executor: bool
    attempt: int
    variables: dict[bytes, bytes]  # They replace those of the launch spec.
    script_path: bytes  # Empty for an interactive job without a script.
    # The contents of the node file and its relatives, by what each name adds to `node_file`.
    node_files: dict[bytes, bytes]
    cpus: list[int]  # Empty for all.
    # For each stream: the host, the path there, and the path here if it is known to be that file.
    streams: dict[str, tuple[str, bytes, bytes]]
    staged_files: dict[str, tuple[str, bytes]]  # For each file: the host, and the path here.
    spool_stem: bytes  # The start of the paths of the run's files in the spool.
    hooks: dict[str, bytes]  # The paths of prologues and epilogues, by role.
    walltime_s: int  # 0 for no limit.
    kill_delay_s: int
    start_count: int
    restart_image: Image | None
    scratch_directory: bytes  # Where a checkpoint worker assembles or unpacks an image.
    requeue_on_oom: bool
    job_id: str
    job_name: bytes
    node_file: bytes
    command: list[bytes]  # A program and its arguments, for a job that has no script.
    has_retry_left: bool

    @property
    def tmpdir(self) -> bytes:
        return self.variables[b"TMPDIR"]

    def runs_again_after(self, end: RunEnd) -> bool:
        """Whether the server will requeue the job because of the way in which this run ended."""
        if end.node_out_of_memory and self.requeue_on_oom:
            return True
        return self.has_retry_left and calls_for_retry(end.exit_status, end.note)

    @property
    def used_before_s(self) -> float:
        """The walltime that the job's earlier runs have used."""
        return self.restart_image.usage.walltime_s if self.restart_image else 0.0


def read_launch_spec(fields: list[Any]) -> LaunchSpec:
    """Makes a LaunchSpec, and the records within it, from its unpacked fields."""
    spec = LaunchSpec(*fields)
    account, method = spec.account, spec.checkpoint_method
    if account is not None:
        account = UserAccount(*account)
    if method is not None:
        method = CheckpointMethod(Mechanism(method[0]), *method[1:])
    return spec._replace(
        account=account,
        checkpoint_method=method,
        hook_arguments=HookArguments(*spec.hook_arguments),
    )


def unpack_run_order(packed: bytes) -> RunOrder:
    order = RunOrder(*unpack(packed))
    if order.restart_image is None:
        return order
    return order._replace(restart_image=read_image(order.restart_image))


def read_image(fields: Sequence[Any]) -> Image:
    """Makes an Image from its unpacked fields, ignoring any that a later release has added."""
    image = Image(*fields[: len(Image._fields)])
    usage: Sequence[Any] = image.usage
    return image._replace(
        mechanism=Mechanism(image.mechanism),
        usage=Usage(*usage[: len(Usage._fields)]),
        paths=RunPaths(*image.paths),
    )
