"""The wide table of `qstat -a`, `-u`, `-n` and others, which TORQUE calls the alternate layout."""

from torsion.commands.pbs.formats.qstat_default import shortened_id

_HEADING = (
    "                                                                                  "
    "Req'd       Req'd       Elap\n"
    "Job ID                  Username    Queue    Jobname          SessID  NDS   TSK   "
    "Memory      Time    S   Time\n"
    "----------------------- ----------- -------- ---------------- ------ ----- ------ "
    "--------- --------- - ---------\n"
)
_HEADING_WITH_DISKS = (
    "                                                          Req'd     Req'd       Elap\n"
    "Job ID                  Username    Queue    NDS   TSK    Memory    Time      S Time     "
    "  BIG  FAST   PFS\n"
    "----   ---------------- ----------- -------- ----- ------ --------- --------- - ---------"
    " ----- ----- -----\n"
)
_NO_VALUE = " -- "
_EMPTY_DISK_COLUMNS = f"{_NO_VALUE:>6}" * 3
_ID_COLUMNS = 23
_HOST_COLUMNS = 75


def alternate_heading(server: str, flags: dict[str, str]) -> str:
    return f"\n{server}: \n{_HEADING_WITH_DISKS if 'R' in flags else _HEADING}"


def alternate_text(row: str, flags: dict[str, str]) -> str:
    """Formats one job, with its nodes for -n and its comment for -s."""
    job_id, name, user, _cpu_time, state, queue, *rest = row.split("\0")
    session, nodes, slots, memory, memory_bytes, walltime, elapsed, hosts, comment, _position = (
        field or _NO_VALUE for field in rest
    )
    if not flags.keys() & {"l", "w"}:
        job_id = shortened_id(job_id, _ID_COLUMNS)
        user = user[:11]
        queue = queue[:8]
        name = name[:16]
    if int(memory_bytes):
        memory = size_in_chosen_unit(int(memory_bytes), flags) or memory
    identity = f"{job_id:23} {user.replace(' ', '_'):11} {queue:8}"
    figures = f"{nodes:>5} {slots:>6} {memory:>9} {walltime:>9} {state} {elapsed:>9}"
    if "R" in flags:
        text = f"{identity} {figures}{_EMPTY_DISK_COLUMNS}"
    else:
        text = f"{identity} {name:16} {session:>6} {figures}"
    separator = "   " if "1" in flags else "\n   "
    if "n" in flags:
        text += separator + (hosts if "1" in flags else _wrapped_hosts(hosts))
    if "s" in flags:
        text += separator + comment
    return f"{text}\n"


def size_in_chosen_unit(size_bytes: int, flags: dict[str, str]) -> str:
    """Rounds a size up to gigabytes for -G, or to megawords for -M. With neither it is empty."""
    if "G" in flags:
        return f"{_divide_rounding_up(size_bytes, 2**30)}gb"
    if "M" in flags:
        return f"{_divide_rounding_up(size_bytes, 2**23)}mw"  # A word is 8 bytes.
    return ""


def _divide_rounding_up(amount: int, unit: int) -> int:
    return (amount + unit - 1) // unit


def _wrapped_hosts(hosts: str) -> str:
    first, *others = hosts.split("+")
    lines = [first]
    for host in others:
        if len(lines[-1]) + len(host) >= _HOST_COLUMNS:
            lines.append("")
        lines[-1] += f"+{host}"
    return "\n   ".join(lines)
