"""qstat's layouts, which are TORQUE's to the column."""

import time

TABLE_HEADING = (
    "Job ID                    Name             User            Time Use S Queue\n"
    "------------------------- ---------------- --------------- -------- - -----\n"
)
_ID_COLUMNS = 25
_NAME_COLUMNS = 16
_TIMES = frozenset(("ctime", "mtime", "qtime", "etime", "start_time", "comp_time"))
_LINE_COLUMNS = 78
_TAB_COLUMNS = 8


def table_line(row: str) -> str:
    job_id, name, user, used, state, queue = row.split("\0")
    if len(job_id) > _ID_COLUMNS:
        # Still a prefix of the id, and still accepted as one.
        job_id = job_id[: max(_ID_COLUMNS, job_id.index("."))]
    if len(name) > _NAME_COLUMNS:
        name = "..." + name[3 - _NAME_COLUMNS :]
    return f"{job_id:26} {name:16} {user:15.15} {used:>8} {state} {queue:15}\n"


def full_text(row: str, *, wrap: bool) -> str:
    job_id, *fields = row.split("\0")
    lines = [f"Job Id: {job_id}"]
    for name, value in zip(fields[::2], fields[1::2], strict=True):
        line = f"    {name} = {time.ctime(int(value)) if name in _TIMES else value}"
        lines.append(_wrapped(line) if wrap and len(line) >= _LINE_COLUMNS else line)
    return "\n".join(lines) + "\n\n"


def _wrapped(line: str) -> str:
    """Breaks after commas, and within an item that is too long. TORQUE does not count commas."""
    lines = [""]
    column = 0
    for position, item in enumerate(line.split(",")):
        if position:
            lines[-1] += ","
            if column + len(item) >= _LINE_COLUMNS:
                lines.append("")
                column = _TAB_COLUMNS + 1
        while column + len(item) > _LINE_COLUMNS:
            room = _LINE_COLUMNS - column
            lines[-1] += item[:room]
            lines.append("")
            item, column = item[room:], _TAB_COLUMNS
        lines[-1] += item
        column += len(item)
    return "\n\t".join(lines)
