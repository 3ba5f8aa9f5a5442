"""The stored records of the server, its queues, its hosts and its tokens.

A setting has the same name here as in qmgr. docs/reference/settings.md describes each one.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from torsion.model.bounds import Amount
from torsion.model.node_fault import NodeFault
from torsion.model.node_maxima import MAX_GPUS, MAX_SLOTS

NO_CRIU = "there is no criu on the PATH of pbs_mom"
# The values of `node_check_at`.
JOB_START = "jobstart"
JOB_END = "jobend"

# A hidden property of the nodes that can run a job that has no script. Release 0.1.0 cannot.
RUNS_COMMANDS = "(a release that can run commands)"


class LoginShell(StrEnum):
    """Whether a job's script runs in a login shell."""

    ALWAYS = "always"
    NEVER = "never"


class QueueType(StrEnum):
    """Whether a queue runs its jobs, or passes them on to other queues."""

    EXECUTION = "Execution"
    ROUTE = "Route"


class RetiredServer(Struct, frozen=True):
    """A standby server that was removed, and whose certificates hosts must refuse."""

    id: str
    host: str
    addresses: tuple[str, ...]


class Server(Struct):
    """The server's identity and its settings."""

    name: str
    incarnation: str  # The store's id, which changes when a backup is restored.
    shared: bool = False  # Whether other users and hosts may use it. If not, it is personal.
    next_job_number: int = 0
    scheduling: bool = True
    default_queue: str | None = None
    resources_default: dict[str, str] = {}
    resources_max: dict[str, str] = {}
    extra_resc: tuple[str, ...] = ()
    comment: str | None = None
    keep_completed: int = 300
    job_history_duration: int = 90 * 24 * 3600
    query_other_jobs: bool = True
    owner_purge: bool | None = None
    max_user_queuable: int | None = None
    max_running: int | None = None
    max_user_run: int | None = None
    max_group_run: int | None = None
    acl_user_enable: bool | None = None
    acl_users: tuple[str, ...] = ()
    acl_logic_or: bool | None = None
    acl_group_sloppy: bool | None = None
    submit_filter: str | None = None
    job_types: tuple[str, ...] = ()
    mail_from: str = "adm"
    mail_domain: str | None = None
    mail_subject_fmt: str | None = None
    mail_body_fmt: str | None = None
    sendmail_path: str | None = None
    kill_delay: int = 2
    login_shell: LoginShell = LoginShell.ALWAYS
    enforce_memory: bool = True
    pin_cores: bool = True
    max_job_array_size: int = 10_000_000
    max_slot_limit: int | None = None
    job_start_timeout: int = 30
    node_check_rate: int = 30
    node_lost_timeout: int = 600
    requeue_all_rerunnable: bool = False
    managers: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    acl_roots: tuple[str, ...] = ()
    certificate_lifetime: int = 365 * 24 * 3600
    checkpoint_defaults: str | None = None
    checkpoint_dir: str | None = None
    checkpoint_timeout: int = 600
    log_keep_days: int = 90
    backup_interval: int = 3600
    backup_keep_days: int = 7
    backup_max_size: str | None = None
    retired_servers: tuple[RetiredServer, ...] = ()
    # The rest are defaults for the nodes that have no such setting of their own.
    checkpoint_script: str | None = None
    restart_script: str | None = None
    tmpdir: str | None = None
    usecp: tuple[str, ...] = ()
    prologalarm: int = 300
    node_check_script: str | None = None
    node_check_interval: int = 30
    node_check_at: tuple[str, ...] = ()
    spool_dir: str | None = None
    spool_as_final_name: bool | None = None
    min_free_memory: str = "128mb"
    min_free_disk: str | None = None


class Queue(Struct):
    """A queue. A setting that is None follows the server's, or is off if the server has none."""

    name: str
    queue_type: QueueType = QueueType.EXECUTION
    modified_at: float = 0.0
    priority: int | None = None
    resources_default: dict[str, str] = {}
    resources_max: dict[str, str] = {}
    resources_min: dict[str, str] = {}
    features_required: tuple[str, ...] = ()
    max_queuable: int | None = None
    max_user_queuable: int | None = None
    max_running: int | None = None
    max_user_run: int | None = None
    max_group_run: int | None = None
    acl_host_enable: bool | None = None
    acl_hosts: tuple[str, ...] = ()
    acl_user_enable: bool | None = None
    acl_users: tuple[str, ...] = ()
    acl_group_enable: bool | None = None
    acl_groups: tuple[str, ...] = ()
    acl_logic_or: bool | None = None
    acl_group_sloppy: bool | None = None
    disallowed_types: tuple[str, ...] = ()
    from_route_only: bool | None = None
    route_destinations: tuple[str, ...] = ()
    keep_completed: int | None = None
    comment: str | None = None
    kill_delay: int | None = None
    login_shell: LoginShell | None = None
    enforce_memory: bool | None = None
    pin_cores: bool | None = None
    checkpoint_defaults: str | None = None
    checkpoint_dir: str | None = None
    checkpoint_min: int | None = None
    enabled: bool | None = None
    started: bool | None = None

    @property
    def routes(self) -> bool:
        return self.queue_type is QueueType.ROUTE


class Hardware(Struct, frozen=True):
    """What a node reports about itself when it connects."""

    cores: Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
    memory_bytes: Amount
    max_runs: Amount = field(name="most_runs")  # How many runs its limit on open files allows.
    uname: str = ""
    version: str = ""
    gpus: Annotated[int, Meta(ge=0, le=MAX_GPUS)] = 0
    containment: str = ""  # A description of how it holds jobs to their limits.
    no_criu: str = NO_CRIU  # Why it cannot use CRIU for every user's jobs. Empty if it can.
    criu_for_root: bool = False
    spool_dir: str = ""  # Where it spools output unless the setting `spool_dir` says otherwise.
    # nvidia-smi's numbers of the only GPUs that jobs may have, or None if they may have any.
    given_gpus: Annotated[tuple[Amount, ...], Meta(max_length=MAX_GPUS)] | None = None
    # The groups in its own /etc/group that have members, apart from system groups.
    groups: frozenset[str] = frozenset()


class Node(Struct):
    """A node or a login host. A setting that is None follows the hardware, or the server's."""

    name: str
    key: bytes | None = None  # The digest of its public key, once it has joined.
    joined_with: str = ""  # The name of the token with which it joined.
    submit_only: bool = False  # Whether it is a login host, which runs no jobs.
    np: int | None = None
    gpus: int | None = None
    properties: tuple[str, ...] = ()
    note: str | None = None
    offline: bool = False
    tmpdir: str | None = None
    usecp: tuple[str, ...] = ()
    prologalarm: int | None = None
    node_check_script: str | None = None
    node_check_interval: int | None = None
    node_check_at: tuple[str, ...] = ()
    spool_dir: str | None = None
    spool_as_final_name: bool | None = None
    min_free_memory: str | None = None
    min_free_disk: str | None = None
    checkpoint_script: str | None = None
    restart_script: str | None = None
    hardware: Hardware | None = None  # None until it first connects.
    faults: dict[str, NodeFault] = {}  # By user: how their jobs have failed here in the last day.
    must_rejoin: bool = False  # Whether its certificate is from a CA that has been replaced.
    # While the node is silent: for how many seconds of the servers' uptime it has been so, and for
    # how many of those its timer was paused.
    silence_s: tuple[float, float] | None = None

    @property
    def slots(self) -> int:
        if self.hardware is None:
            return self.np or 1
        return min(self.np or self.hardware.cores, self.hardware.max_runs)

    @property
    def gpu_numbers(self) -> tuple[int, ...]:
        """The GPUs that jobs may have. The setting `gpus` cannot add to `hardware.given_gpus`."""
        found = self.hardware.gpus if self.hardware else 0
        count = found if self.gpus is None else self.gpus
        if self.hardware and self.hardware.given_gpus is not None:
            return tuple(sorted(set(self.hardware.given_gpus)))[:count]
        return tuple(range(count))

    @property
    def gpu_count(self) -> int:
        return len(self.gpu_numbers)


class Role(StrEnum):
    """What a host may become by joining with a token."""

    ANY = "any"  # A node or a login host, but not a standby server.
    NODE = "node"
    LOGIN = "login"
    STANDBY = "standby"


class Token(Struct, frozen=True):
    """A token that lets hosts join the cluster. Only the digest of its secret is stored."""

    name: str
    digest: bytes
    role: Role = Role.ANY
    names: str = "*"  # A pattern for the names that those hosts may take.
    rejoin: bool = False  # Whether a host may take the name of one that has joined before.
    uses: int | None = 1  # How many uses are left, or None for no limit.
    expires_at: float | None = None
    made_by: str = ""


class ApiToken(Struct, frozen=True):
    """A token that lets its bearer act as a user on the host `via`, where the token was made.

    Only the digest of its secret is stored.
    """

    name: str
    digest: bytes
    user: str
    uid: int
    via: str
    host_key: bytes | None
    label: str
    expires_at: float
