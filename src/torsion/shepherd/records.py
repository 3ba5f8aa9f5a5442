"""The records of `torsion.model` that a shepherd reads and writes, without msgspec.

scripts/generate-shepherd-records makes this file, so do not edit it. Each class is defined and
documented in `torsion.model` under the same name, and both forms have the same encoding.
"""

from enum import IntEnum, StrEnum
from typing import NamedTuple


class Mechanism(StrEnum):
    CRIU = "criu"
    SIGNAL = "signal"
    SCRIPTS = "scripts"


class Ending(IntEnum):
    FINISHED = 0
    NEVER_BEGAN = 1
    LOST = 2
    REBOOTED = 3
    USER_NOT_VALID = 4
    CHECKPOINTED = 5
    UNRESTORED = 6
    IMAGE_UNSEEN = 7


class OutputState(IntEnum):
    UNKNOWN = 0
    DELIVERED = 1
    UNDELIVERED = 2
    PENDING = 3


class Usage(NamedTuple):
    walltime_s: float = 0.0
    cpu_s: float = 0.0
    memory_kb: int = 0
    virtual_kb: int = 0


class RunPaths(NamedTuple):
    script: bytes
    node_file: bytes
    tmpdir: bytes
    spool_stem: bytes


class Image(NamedTuple):
    mechanism: Mechanism
    user: str
    base: bytes
    directory: bytes
    name: str
    digest: bytes
    at: float
    usage: Usage
    node: str
    session: int
    start_count: int
    final: bool
    paths: RunPaths
    outputs: dict[str, tuple[bytes, int]]
    in_place: bool = False
    exit_status: int = 0


class RunEnd(NamedTuple):
    ending: Ending
    note: str = ""
    exit_status: int = 0
    at: float = 0.0
    session: int = 0
    usage: Usage | None = None
    node_out_of_memory: bool = False
    login_s: float = 0.0
    output: OutputState = OutputState.UNKNOWN
    output_note: str = ""
    output_loss: str = ""
    output_suffixes: dict[str, bytes] = {}


NEVER_BEGAN_ENDINGS = (
    Ending.NEVER_BEGAN,
    Ending.USER_NOT_VALID,
    Ending.UNRESTORED,
    Ending.IMAGE_UNSEEN,
)
