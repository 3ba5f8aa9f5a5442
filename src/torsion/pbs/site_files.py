"""A TORQUE site's files, as the qmgr commands that have the same effect here."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torsion.pbs import qmgr, values
from torsion.pbs.errors import UsageError
from torsion.pbs.qmgr import Assignment, Command

DUMP, NODES, MOM_CONFIG = "qmgr's output", "a nodes file", "mom_priv/config"
# Where TORQUE's defaults differ from Torsion's. The site's own lines come later, and so prevail.
TORQUES_DEFAULTS = {"login_shell": "always", "query_other_jobs": "False"}
_MOST_IN_A_RANGE = 100_000
_MOM_INTERVAL_S = 45
_NODE_LINE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\[([0-9]{1,9})-([0-9]{1,9})\]([\w.-]*))?(:ts)?")
_SIGNS = {
    DUMP: re.compile(r"(?i)(create|set|c|s)\s+(server|queue|node|s|q|n)\s"),
    MOM_CONFIG: re.compile(r"\$\w"),
    NODES: re.compile(r"\S+(\s.*)?\s(np|gpus)\s*=\s*[0-9]"),
}
_SAME_SETTING = (
    "tmpdir",
    "prologalarm",
    "node_check_script",
    "checkpoint_script",
    "restart_script",
)
_MOM_ABSENCES = {
    "`torsion join` names the server, and hosts are trusted by certificate": "pbsserver clienthost"
    " pbsclient restricted alias_server_name",
    "logs are daily files of one level, kept for log_keep_days": "logevent loglevel log_directory"
    " log_file_suffix log_file_max_size log_file_roll_depth log_keep_days",
    "a node that fails its node_check_script is always withdrawn": "down_on_error",
    "nodes report at once, and every few seconds": "check_poll_time status_update_time",
    "output is written in place where it can be, or else sent over TLS": "rcpcmd"
    " spool_as_final_name nospool_dir_list",
    "use NODEMAXLOAD in maui.cfg": "ideal_load max_load auto_ideal_load auto_max_load",
    "time is counted as it passes, and walltime is always enforced": "cputmult wallmult"
    " ignwalltime",
}
_WHY_ABSENT = {name: why for why, names in _MOM_ABSENCES.items() for name in names.split()}


class Step(NamedTuple):
    line: int
    command: Command | None
    why_not: str = ""


def kind_of(text: str) -> str | None:
    """The kind that most of its lines show. A list of bare names shows none."""
    lines = [line for _, line in _lines(text)]
    counts = {kind: sum(map(bool, map(sign.match, lines))) for kind, sign in _SIGNS.items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def lists_hosts(text: str) -> bool:
    """Any few words could be a host and its properties, so each name must have a digit."""
    names = [line.split()[0] for _, line in _lines(text)]
    return bool(names) and all(_NODE_LINE.fullmatch(it) and re.search("[0-9]", it) for it in names)


def steps(kind: str, text: str) -> Iterator[Step]:
    readers: dict[str, Callable[[str], Iterator[Command | str]]] = {
        DUMP: _of_dump,
        NODES: _of_node,
        MOM_CONFIG: _of_mom,
    }
    for number, line in qmgr.split_commands(text) if kind == DUMP else _lines(text):
        try:
            found = list(readers[kind](line))
        except (UsageError, ValueError) as error:
            found = [f"{line[:80]}: {error}"]
        yield from (
            Step(number, None, it) if isinstance(it, str) else Step(number, it) for it in found
        )


def on_server(attribute: str, value: str, operator: str = "=") -> Command:
    return Command("set", "server", [], [Assignment(attribute, operator, value)])


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(re.split("\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if line := line.partition("#")[0].strip():
            yield number, line


def _of_dump(line: str) -> Iterator[Command | str]:
    verb, kind, names, assignments = qmgr.parse_command(line)
    if verb not in ("create", "set"):
        raise ValueError("only create and set are imported")
    if verb == "create":
        yield from (Command(verb, kind, [name], []) for name in names)
    for each in assignments:
        attribute = each.attribute.lower()
        if attribute == "scheduling" and not values.flag(each.value):
            yield "scheduling = False: Maui starts jobs in spite of it, but here none would start"
        elif attribute == "state" and "offline" not in each.value:
            if each.value != "free":
                yield f"state = {each.value}: a node reports that itself"
        elif attribute == "state":
            yield Command("set", kind, names, [Assignment("state", "=", "offline")])
        else:
            yield Command("set", kind, names * (kind != "server"), [each])


def _of_node(line: str) -> Iterator[Command | str]:
    host, *words = re.sub(r"\s*=\s*", "=", line).split()
    if not (match := _NODE_LINE.fullmatch(host)):
        raise ValueError("it does not start with a host's name")
    stem, first, last, tail, shared = match.groups()
    names = [stem]
    if first:
        if not 0 <= int(last) - int(first) < _MOST_IN_A_RANGE:
            raise ValueError(f"a range goes upwards, over at most {_MOST_IN_A_RANGE} nodes")
        names = [f"{stem}{it:0{len(first)}}{tail}" for it in range(int(first), int(last) + 1)]
    if shared:
        yield f"{host}: no node is time-shared; it has as many slots as its np"
    yield from (Command("create", "node", [name], []) for name in names)
    # A TORQUE node has one slot unless it is given more.
    settings = {"np": "1"} | dict(word.partition("=")[::2] for word in words if "=" in word)
    if properties := [word for word in words if "=" not in word]:
        settings["properties"] = ",".join(properties)
    for attribute, value in settings.items():
        yield Command("set", "node", names, [Assignment(attribute, "=", value)])


def _of_mom(line: str) -> Iterator[Command | str]:
    word, value, *_ = [*line.split(None, 1), ""]
    name = word.removeprefix("$").lower()
    if not word.startswith("$"):
        yield f"{word}: a node has no resources of its own making; use properties"
    elif name in _SAME_SETTING:
        yield on_server(name, value)
    elif name == "usecp":
        yield on_server(name, value, "+=")
    elif name == "source_login_batch":
        yield on_server("login_shell", "always" if values.flag(value) else "never")
    elif name == "ignmem":
        yield on_server("enforce_memory", str(not values.flag(value)))
    elif name == "node_check_interval":
        for part in map(str.strip, value.split(",")):
            if part.isdecimal() and int(part):
                yield on_server(name, str(int(part) * _MOM_INTERVAL_S))
            else:
                yield f"{word} {part}: checks run every so many seconds, and at no other time"
    else:
        yield f"{word}: {_WHY_ABSENT.get(name, 'there is no such setting')}"
