"""The server, its queues and its nodes, as stored. Settings are named as in qmgr."""

from enum import StrEnum

from msgspec import Struct


class LoginShell(StrEnum):
    ALWAYS = "always"
    CACHED = "cached"
    NEVER = "never"


class Server(Struct):
    name: str
    incarnation: str
    next_job_number: int = 0
    scheduling: bool = True
    default_queue: str | None = None
    resources_default: dict[str, str] = {}
    keep_completed: int = 300
    kill_delay: int = 2
    login_shell: LoginShell = LoginShell.CACHED
    max_job_array_size: int = 10_000_000
    max_slot_limit: int | None = None
    job_start_timeout: int = 30
    node_lost_timeout: int = 600


class Queue(Struct):
    """A setting that is None follows the server's."""

    name: str
    queue_type: str = "Execution"
    resources_default: dict[str, str] = {}
    kill_delay: int | None = None
    login_shell: LoginShell | None = None
    enabled: bool = False
    started: bool = False


class Hardware(Struct, frozen=True):
    """What a node says of itself."""

    cores: int
    memory_bytes: int
    most_runs: int  # What its limit on open files allows.
    uname: str = ""
    version: str = ""


class Node(Struct):
    name: str
    np: int | None = None  # None: one slot for each core.
    properties: tuple[str, ...] = ()
    note: str | None = None
    offline: bool = False
    hardware: Hardware | None = None  # None until it first connects.

    @property
    def slots(self) -> int:
        if self.hardware is None:
            return self.np or 1
        return min(self.np or self.hardware.cores, self.hardware.most_runs)
