"""qstat's default table, and the list of attributes that `qstat -f` prints."""

import time

TABLE_HEADING = (
    "Job ID                    Name             User            Time Use S Queue\n"
    "------------------------- ---------------- --------------- -------- - -----\n"
)
# The server sends these attributes as seconds since the epoch, and qstat shows them as dates.
TIME_ATTRIBUTES = frozenset(
    (
        "ctime",
        "mtime",
        "qtime",
        "etime",
        "stime",
        "start_time",
        "comp_time",
        "Execution_Time",
        "checkpoint_time",
    )
)
_ID_COLUMNS = 25
_NAME_COLUMNS = 16
_LINE_COLUMNS = 78
_TAB_COLUMNS = 8
# Programs read a job's state from a line that starts with one of these, even after a tab. A long
# value is never wrapped so that a line starts this way, or the value could pass for that state.
_MISLEADING_LINE_STARTS = ("job id:", "job_state", "exit_status", "failed", "unknown job")
_MAX_CACHED_LINES = 10_000
_MAX_CACHED_CHARACTERS = 4_000_000


def table_line(row: str, *, shorten: bool = True) -> str:
    """Formats one job for the default table."""
    job_id, name, user, cpu_time, state, queue = row.split("\0")
    if shorten:
        if len(job_id) > _ID_COLUMNS:
            job_id = shortened_id(job_id, _ID_COLUMNS)
        if len(name) > _NAME_COLUMNS:
            name = "..." + name[3 - _NAME_COLUMNS :]
        user = user[:15]
    return f"{job_id:26} {name:16} {user.replace(' ', '_'):15} {cpu_time:>8} {state} {queue:15}\n"


def shortened_id(job_id: str, columns: int) -> str:
    """Cuts the server's name but never the job's number, so commands still accept the id."""
    return job_id[: max(columns, job_id.index("."))]


class FullFormatter(dict[tuple[str, str], str]):
    """Formats jobs for `qstat -f`.

    Most lines are the same from one job to the next, so it caches them by attribute and value. It
    is itself the cache, so that looking up a known line runs no Python code.
    """

    def __init__(self, *, wrap: bool) -> None:
        self._wrap = wrap
        self._cached_characters = 0

    def __missing__(self, attribute: tuple[str, str]) -> str:
        if len(self) > _MAX_CACHED_LINES or self._cached_characters > _MAX_CACHED_CHARACTERS:
            self.clear()
            self._cached_characters = 0
        name, value = attribute
        if name in TIME_ATTRIBUTES:
            value = time.ctime(int(value))
        line = attribute_line(name, value, self._wrap)
        self[attribute] = line
        self._cached_characters += len(line)
        return line

    def format_row(self, row: str) -> str:
        fields = iter(row.split("\0"))
        job_id = next(fields)
        # Zipping an iterator with itself pairs each name with the value that follows it.
        lines = "".join(map(self.__getitem__, zip(fields, fields, strict=True)))
        return f"Job Id: {job_id}\n{lines}\n"


def attribute_line(name: str, value: str, wrap: bool) -> str:
    line = f"    {name} = {value}"
    return f"{_wrapped(line)}\n" if wrap and len(line) >= _LINE_COLUMNS else f"{line}\n"


def _wrapped(line: str) -> str:
    """Breaks a line after commas, and within any item that is too long for one line.

    Like TORQUE, it does not count the commas toward a line's width.
    """
    lines = [""]
    column = 0
    for position, item in enumerate(line.split(",")):
        if position:
            lines[-1] += ","
            if column + len(item) >= _LINE_COLUMNS:
                lines.append("")
                column = _TAB_COLUMNS + 1
        while column + len(item) > _LINE_COLUMNS:
            free_columns = _LINE_COLUMNS - column
            lines[-1] += item[:free_columns]
            lines.append("")
            item = item[free_columns:]
            column = _TAB_COLUMNS
        lines[-1] += item
        column += len(item)
    pieces = lines[:1]
    for continuation in lines[1:]:
        if not continuation.lstrip().lower().startswith(_MISLEADING_LINE_STARTS):
            pieces.append("\n\t")
        pieces.append(continuation)
    return "".join(pieces)
