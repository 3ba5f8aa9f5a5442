"""The server, its queues and its hosts, as stored. Settings are named as in qmgr."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from torsion.model.bounds import Amount
from torsion.model.node_fault import NodeFault
from torsion.model.node_maxima import MOST_GPUS, MOST_SLOTS

NO_CRIU = "there is no criu on the PATH of pbs_mom"
# The values of `node_check_at`.
JOB_START, JOB_END = "jobstart", "jobend"


class LoginShell(StrEnum):
    ALWAYS = "always"
    NEVER = "never"


class QueueType(StrEnum):
    EXECUTION = "Execution"
    ROUTE = "Route"


class RetiredServer(Struct, frozen=True):
    """A standby server whose certificates no longer count."""

    id: str
    host: str
    addresses: tuple[str, ...]


class Server(Struct):
    name: str
    incarnation: str
    shared: bool = False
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
    # For the nodes that have none of their own.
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
    """A setting that is None follows the server's, or else is off."""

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
    """What a node says of itself."""

    cores: Annotated[int, Meta(ge=1, le=MOST_SLOTS)]
    memory_bytes: Amount
    most_runs: Amount  # What its limit on open files allows.
    uname: str = ""
    version: str = ""
    gpus: Annotated[int, Meta(ge=0, le=MOST_GPUS)] = 0
    containment: str = ""  # How it holds jobs to their limits, in words.
    no_criu: str = NO_CRIU  # Why it cannot use CRIU for every user's jobs.
    criu_for_root: bool = False
    spool_dir: str = ""  # Where it spools output unless that setting says otherwise.
    # nvidia-smi's numbers of the only cards that it may hand out. None if it may hand out any.
    given_gpus: Annotated[tuple[Amount, ...], Meta(max_length=MOST_GPUS)] | None = None
    # The groups in its own /etc/group that have members, apart from the system's.
    groups: frozenset[str] = frozenset()


class Node(Struct):
    """A node or a login host. A setting that is None follows the hardware, or the server's."""

    name: str
    key: bytes | None = None  # The digest of its public key, once it has enrolled.
    joined_with: str = ""  # The name of its token.
    submit_only: bool = False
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
    must_rejoin: bool = False  # Its certificate is from an authority that was replaced.
    # While it is silent: for how much of the servers' uptime, and for how much its timer paused.
    silence_s: tuple[float, float] | None = None

    @property
    def slots(self) -> int:
        if self.hardware is None:
            return self.np or 1
        return min(self.np or self.hardware.cores, self.hardware.most_runs)

    @property
    def gpu_numbers(self) -> tuple[int, ...]:
        """The cards that jobs may have. The setting `gpus` cannot add to those that were given."""
        found = self.hardware.gpus if self.hardware else 0
        count = found if self.gpus is None else self.gpus
        if self.hardware and self.hardware.given_gpus is not None:
            return tuple(sorted(set(self.hardware.given_gpus)))[:count]
        return tuple(range(count))

    @property
    def gpu_count(self) -> int:
        return len(self.gpu_numbers)


class Role(StrEnum):
    ANY = "any"
    NODE = "node"
    LOGIN = "login"
    STANDBY = "standby"  # Which ANY does not include.


class Token(Struct, frozen=True):
    """Leave to enrol. Its secret is never stored."""

    name: str
    digest: bytes
    role: Role = Role.ANY
    names: str = "*"
    rejoin: bool = False
    uses: int | None = 1  # How many are left.
    expires_at: float | None = None
    made_by: str = ""


class ApiToken(Struct, frozen=True):
    """Its holder acts as that user on the host where it was made. Its secret is not stored."""

    name: str
    digest: bytes
    user: str
    uid: int
    via: str
    host_key: bytes | None
    label: str
    expires_at: float
