"""qstat's layouts for jobs, which are TORQUE's to the column."""

import time

TABLE_HEADING = (
    "Job ID                    Name             User            Time Use S Queue\n"
    "------------------------- ---------------- --------------- -------- - -----\n"
)
TIMES = frozenset(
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
# Programs take a line that starts so for a verdict, even after a tab.
_TELLING_STARTS = ("job id:", "job_state", "exit_status", "failed", "unknown job")
_MOST_REMEMBERED_LINES = 10_000
_MOST_REMEMBERED_CHARACTERS = 4_000_000


def table_line(row: str, *, whole: bool = False) -> str:
    job_id, name, user, used, state, queue = row.split("\0")
    if not whole:
        if len(job_id) > _ID_COLUMNS:
            job_id = shortened_id(job_id, _ID_COLUMNS)
        if len(name) > _NAME_COLUMNS:
            name = "..." + name[3 - _NAME_COLUMNS :]
        user = user[:15]
    return f"{job_id:26} {name:16} {user.replace(' ', '_'):15} {used:>8} {state} {queue:15}\n"


def shortened_id(job_id: str, columns: int) -> str:
    """Still a prefix of the id, and still accepted as one."""
    return job_id[: max(columns, job_id.index("."))]


class FullTexts(dict[tuple[str, str], str]):
    """Lines by attribute and value. Most are the same from one job to the next."""

    def __init__(self, *, wrap: bool) -> None:
        self._wrap = wrap
        self._characters = 0

    def __missing__(self, pair: tuple[str, str]) -> str:
        if len(self) > _MOST_REMEMBERED_LINES or self._characters > _MOST_REMEMBERED_CHARACTERS:
            self.clear()
            self._characters = 0
        name, value = pair
        line = attribute_line(name, time.ctime(int(value)) if name in TIMES else value, self._wrap)
        self[pair] = line
        self._characters += len(line)
        return line

    def text(self, row: str) -> str:
        fields = iter(row.split("\0"))
        job_id = next(fields)
        lines = "".join(map(self.__getitem__, zip(fields, fields, strict=True)))
        return f"Job Id: {job_id}\n{lines}\n"


def attribute_line(name: str, value: str, wrap: bool) -> str:
    line = f"    {name} = {value}"
    return f"{_wrapped(line)}\n" if wrap and len(line) >= _LINE_COLUMNS else f"{line}\n"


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
    starts = (it.lstrip().lower().startswith(_TELLING_STARTS) for it in lines[1:])
    breaks = ("" if telling else "\n\t" for telling in starts)
    return lines[0] + "".join(map(str.__add__, breaks, lines[1:]))
