"""The layout of `qstat -a` and its kin."""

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
_NONE = " -- "
_ID_COLUMNS = 23
_HOST_COLUMNS = 75


def heading(server: str, flags: dict[str, str]) -> str:
    return f"\n{server}: \n{_HEADING_WITH_DISKS if 'R' in flags else _HEADING}"


def alternate_text(row: str, flags: dict[str, str]) -> str:
    job_id, name, user, _, state, queue, *rest = row.split("\0")
    session, nodes, slots, memory, size, walltime, elapsed, hosts, comment, _ = (
        field or _NONE for field in rest
    )
    if not flags.keys() & {"l", "w"}:
        job_id = shortened_id(job_id, _ID_COLUMNS)
        user, queue, name = user[:11], queue[:8], name[:16]
    if int(size):
        memory = size_text(int(size), flags) or memory
    start = f"{job_id:23} {user.replace(' ', '_'):11} {queue:8}"
    figures = f"{nodes:>5} {slots:>6} {memory:>9} {walltime:>9} {state} {elapsed:>9}"
    if "R" in flags:
        text = f"{start} {figures}{f'{_NONE:>6}' * 3}"
    else:
        text = f"{start} {name:16} {session:>6} {figures}"
    before = "   " if "1" in flags else "\n   "
    if "n" in flags:
        text += before + (hosts if "1" in flags else _wrapped_hosts(hosts))
    return f"{text}{before}{comment}\n" if "s" in flags else f"{text}\n"


def size_text(size: int, flags: dict[str, str]) -> str:
    """Rounded up to the unit of -G or -M. Empty with neither."""
    if "G" in flags:
        return f"{-(-size >> 30)}gb"
    return f"{-(-size >> 23)}mw" if "M" in flags else ""


def _wrapped_hosts(hosts: str) -> str:
    first, *others = hosts.split("+")
    lines = [first]
    for host in others:
        if len(lines[-1]) + len(host) >= _HOST_COLUMNS:
            lines.append("")
        lines[-1] += f"+{host}"
    return "\n   ".join(lines)
