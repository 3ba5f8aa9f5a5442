"""What pbs_mom and a shepherd say to each other. A message is a list, with its kind first."""

from typing import NamedTuple

# From pbs_mom. A template, and a login's changes, hold until the next ones.
TEMPLATE = "template"
LOGIN = "login"  # Also from the shepherd, after a real login.
RUN = "run"
STOP = "stop"
# From the shepherd.
ATTACH = "attach"
BEGAN = "began"
ENDED = "ended"

NO_LOGIN, REAL_LOGIN, CACHED_LOGIN = range(3)
# As in torsion.model.run.Ending.
FINISHED, NEVER_BEGAN = range(2)


class Template(NamedTuple):
    """What all the runs of one job have in common."""

    script: bytes
    interpreter: list[bytes]
    arguments: list[bytes]
    login_shell: bytes
    named_shell: bytes  # From -S.
    variables: dict[bytes, bytes]  # What the login starts with.
    final_variables: dict[bytes, bytes]  # What the login cannot change.
    submitted_path: bytes
    commands_folder: bytes
    start_dir: bytes  # From -d.
    umask: int
    undelivered_folder: bytes


class Task(NamedTuple):
    journal: bytes
    expires_at: float
    variables: dict[bytes, bytes]
    script_path: bytes
    node_file: bytes
    node_lines: bytes
    output_path: bytes
    error_path: bytes
    login: int
    walltime_s: int
    kill_delay_s: int
    start_count: int


class Verdict(NamedTuple):
    """Why a run is being ended from outside."""

    exit_status: int
    note: str
    kill_delay_s: int


class End(NamedTuple):
    """Laid out as torsion.model.run.RunEnd."""

    ending: int
    note: str
    exit_status: int = 0
    at: float = 0.0
    session: int = 0
    usage: tuple[float, float, int, int] | None = None
