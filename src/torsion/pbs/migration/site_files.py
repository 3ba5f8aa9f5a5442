"""A TORQUE site's files, as the qmgr commands that have the same effect here."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torsion.model.settings import JOB_END, JOB_START
from torsion.pbs import attribute_types, host_ranges, qmgr_parser, unsupported_settings
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import is_number
from torsion.pbs.qmgr_parser import QmgrAssignment, QmgrCommand

DUMP, NODES, MOM_CONFIG = "qmgr's output", "a nodes file", "mom_priv/config"
_MOST_IN_A_RANGE = 100_000
_MOM_INTERVAL_S = 45  # Unless `$status_update_time` is set.
_NODE_LINE = re.compile(r"([A-Za-z0-9][\w.-]*(?:\[[0-9][0-9,-]*\][\w.-]*)?)(:ts)?")
_COMMAND = r"(create|set|c|s)\s+(server|queue|node|s|q|n)\s"
_SIGNS = {
    DUMP: re.compile(_COMMAND, re.IGNORECASE),
    MOM_CONFIG: re.compile(r"\$\w"),
    NODES: re.compile(r"\S+(\s.*)?\s(np|gpus)\s*=\s*[0-9]"),
}
_ADDRESS = re.compile(r"[0-9.]+")
# TORQUE prints these without quotes, even if they hold a `#` or a `;`.
_PROSE = re.compile(
    r"(set (?:server|queue \S+|node \S+) (?:note|comment|status|mail_\w+_fmt) \+?= )"
    r"([^\s\"'\u201c\u2018].*)"
)
# But a dump that was added to by hand may go on, after the value, in qmgr's own way.
_FURTHER_SETTING = re.compile(rf"(?i);\s*{_COMMAND}|^[^#;]*,\s*[\w.]+\s*[+-]?=|\\$")
_LISTING = re.compile(r"\s*\S+( \S+)?[ \t]*\r?\n[ \t]+(server_state|queue_type|state) = ")
_SAME_SETTING = (
    "tmpdir",
    "prologalarm",
    "node_check_script",
    "checkpoint_script",
    "restart_script",
    "spool_as_final_name",
)
_CHECK_MOMENTS = {"node_check_on_job_start": JOB_START, "node_check_on_job_end": JOB_END}
_MOM_ABSENCES = {
    "`torsion join` names the server, and hosts are trusted by certificate": "pbsserver clienthost"
    " pbsclient restricted alias_server_name",
    "logs are daily files of one level, kept for log_keep_days": "logevent loglevel log_directory"
    " log_file_suffix log_file_max_size log_file_roll_depth log_keep_days",
    "a node that fails its node_check_script is always withdrawn": "down_on_error",
    "nodes report at once, and every few seconds": "check_poll_time status_update_time",
    "output is copied directly where it can be, or else sent over TLS": "rcpcmd rcp_cmd",
    "output still appears only when it is whole, and `torsion logs -f` shows it meanwhile; to keep"
    " it off the nodes' own disks, set spool_dir to a shared folder": "nospool_dir_list",
    "an interactive job always gets a login shell": "source_login_interactive",
    "no program is put before a job's script; use a prologue": "job_starter preexec"
    " job_starter_run_privileged presetup_prologue",
    "the folder of a job's output must exist by the time that it ends": "attempt_to_make_dir",
    "the server's job_start_timeout and prologalarm limit a start": "jobstartblocktime timeout"
    " max_join_job_wait_time resend_join_job_wait_time job_exit_wait_time",
    "jobs that reserved no memory are always killed first": "job_oom_score_adjust mom_oom_immunize"
    " memory_pressure_threshold memory_pressure_duration",
    "a job always sees only its own GPUs": "cuda_visible_devices",
    "a node's np decides how many slots it has": "use_smt",
    "a node's file has the names that the nodes joined with": "nodefile_suffix",
    "use NODEMAXLOAD in maui.cfg": "ideal_load max_load auto_ideal_load auto_max_load",
    "time is counted as it passes, and walltime is always enforced": "cputmult wallmult"
    " ignwalltime",
    "the server's enforce_memory decides that for mem and vmem together": "ignvmem",
    "a job's cput is always enforced": "igncput",
    "users set that with `qsub -W umask=`": "job_output_file_umask",
    "`torsion join --name` names a node": "mom_host",
    "a node can be restarted at any time, and qmgr changes its settings": "enablemomrestart"
    " remote_reconfig",
}
_WHY_ABSENT = {name: why for why, names in _MOM_ABSENCES.items() for name in names.split()}


class ImportStep(NamedTuple):
    line: int
    command: QmgrCommand | None
    remark: str = ""  # In place of a command.


def kind_of(text: str) -> str | None:
    """The kind that most of its lines show. A list of bare names shows none."""
    lines = [line for _, line in _lines(text)]
    counts = {kind: sum(map(bool, map(sign.match, lines))) for kind, sign in _SIGNS.items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def is_empty(text: str) -> bool:
    return not any(_lines(text))


def is_listing(text: str) -> bool:
    """What `pbsnodes` or qmgr's `list` prints."""
    return bool(_LISTING.match(text))


def lists_hosts(text: str, file_name: str) -> bool:
    """Any few words could be a host and its properties, so it takes a further sign."""
    lines = [line.split() for _, line in _lines(text)]
    names = [words[0] for words in lines]
    plain = all(_NODE_LINE.fullmatch(it) or it.count("=") == 1 for words in lines for it in words)
    if not (names and plain and all(map(_NODE_LINE.fullmatch, names))):
        return False
    numbered = all(re.search("[0-9]", it) and not _ADDRESS.fullmatch(it) for it in names)
    return "nodes" in file_name or (numbered and len(names) > 1)


def default_slots(dumps: Iterable[str]) -> str | None:
    """The `np` of a node whose line has none. None if TORQUE's server counted its cores."""
    settings: dict[str, str] = {}
    for _, line in (pair for dump in dumps for pair in qmgr_parser.split_commands(_quoted(dump))):
        with suppress(UsageError):
            if (command := qmgr_parser.parse_command(line))[:2] == ("set", "server"):
                settings |= {each.attribute.lower(): each.value for each in command.assignments}
    with suppress(ValueError):
        if "np_default" not in settings and attribute_types.flag(
            settings.get("auto_node_np", "False")
        ):
            return None
    return settings.get("np_default", "1")


def steps(kind: str, text: str, slots: str | None = "1") -> Iterator[ImportStep]:
    """`slots` is for the nodes that have no `np`."""
    update_s = _update_interval_s(text) if kind == MOM_CONFIG else _MOM_INTERVAL_S
    readers: dict[str, Callable[[str], Iterator[QmgrCommand | str]]] = {
        DUMP: _of_dump,
        NODES: lambda line: _of_node(line, slots),
        MOM_CONFIG: lambda line: _of_mom(line, update_s),
    }
    for number, line in qmgr_parser.split_commands(_quoted(text)) if kind == DUMP else _lines(text):
        try:
            found = list(readers[kind](line))
        except (UsageError, ValueError) as error:
            found = [f"{line[:80]}: {error}"]
        for it in found:
            if isinstance(it, str):
                yield ImportStep(number, None, f"left out {it}")
            elif it.assignments and (
                notice := unsupported_settings.notice(it.kind, it.assignments[0][0])
            ):
                yield ImportStep(number, None, notice)
            else:
                yield ImportStep(number, it)


def on_server(attribute: str, value: str, operator: str = "=") -> QmgrCommand:
    return QmgrCommand("set", "server", [], [QmgrAssignment(attribute, operator, value)])


def _split(text: str) -> list[str]:
    return re.split("\r\n?|\n", text)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments. A backslash at the end joins the next."""
    parts: list[str] = []
    for number, line in enumerate([*_split(text), ""], 1):
        parts.append(line.partition("#")[0].strip())
        if not parts[-1].endswith("\\"):
            if whole := " ".join(it.removesuffix("\\") for it in parts).strip():
                yield number - len(parts) + 1, whole
            parts = []


def _quoted(dump: str) -> str:
    lines = _split(dump)
    for index, line in enumerate(lines):
        if (match := _PROSE.fullmatch(line)) and not _FURTHER_SETTING.search(match[2]):
            lines[index] = match[1] + qmgr_parser.quote(match[2].rstrip())
    return "\n".join(lines)


def _of_dump(line: str) -> Iterator[QmgrCommand | str]:
    verb, kind, names, assignments = qmgr_parser.parse_command(line)
    if verb not in ("create", "set"):
        raise ValueError("only create and set are imported")
    if verb == "create":
        yield from (QmgrCommand(verb, kind, [name], []) for name in names)
    for each in assignments:
        attribute = each.attribute.lower()
        if attribute == "scheduling" and not attribute_types.flag(each.value):
            yield "scheduling = False: Maui starts jobs in spite of it, but here none would start"
        elif attribute == "state" and "offline" not in each.value:
            if each.value != "free":
                yield f"state = {each.value}: a node reports that itself"
        elif attribute == "state":
            yield QmgrCommand("set", kind, names, [QmgrAssignment("state", "=", "offline")])
        elif attribute == "extra_resc" and each.operator == "=":
            # At a second import, the rest of the list is in use and cannot be dropped.
            yield on_server(attribute, each.value, "+=")
        else:
            yield QmgrCommand("set", kind, names * (kind != "server"), [each])


def _of_node(line: str, slots: str | None) -> Iterator[QmgrCommand | str]:
    host, *words = re.sub(r"\s*=\s*", "=", line).split()
    if not (match := _NODE_LINE.fullmatch(host)):
        raise ValueError("it does not start with a host's name")
    hosts, shared = match.groups()
    names = [attribute_types.name(name) for name in host_ranges.expand(hosts, _MOST_IN_A_RANGE)]
    if shared:
        yield f"{host}: no node is time-shared; it has as many slots as its np"
    yield from (QmgrCommand("create", "node", [name], []) for name in names)
    pairs = (word.partition("=") for word in words if "=" in word)
    settings = ({"np": slots} if slots else {}) | {name.lower(): text for name, _, text in pairs}
    properties = []
    listed = settings.pop("properties", "").replace(",", " ").split()
    for word in (*listed, *(word for word in words if "=" not in word)):
        try:
            properties.append(attribute_types.name(word))
        except ValueError as error:
            yield f"a property: {error}"
    if properties:
        settings["properties"] = ",".join(properties)
    for attribute, value in settings.items():
        yield QmgrCommand("set", "node", names, [QmgrAssignment(attribute, "=", value)])


def _update_interval_s(config: str) -> int:
    pattern = re.compile(r"\$status_update_time\s+([1-9][0-9]{0,8})", re.IGNORECASE)
    found = [int(match[1]) for _, line in _lines(config) if (match := pattern.fullmatch(line))]
    return found[-1] if found else _MOM_INTERVAL_S


def _of_check_interval(value: str, update_s: int) -> Iterator[QmgrCommand | str]:
    """Reads `5,jobstart,jobend`, in which the number counts the node's updates."""
    for part in value.lower().replace(",", " ").split() or [""]:
        if part in (JOB_START, JOB_END):
            yield on_server("node_check_at", part, "+=")
        elif not is_number(part):
            yield f"$node_check_interval {part}: it is not a number, jobstart or jobend"
        elif int(part):
            yield on_server("node_check_interval", str(int(part) * update_s))
        else:
            yield "$node_check_interval 0: checks also run every node_check_interval seconds"


def _of_mom(line: str, update_s: int) -> Iterator[QmgrCommand | str]:
    word, value, *_ = [*line.split(None, 1), ""]
    name = word.removeprefix("$").lower()
    if not word.startswith("$"):
        yield f"{word}: a node has no resources of its own making; use properties"
    elif name in _SAME_SETTING:
        yield on_server(name, value)
    elif name == "usecp":
        yield on_server(name, value, "+=")
    elif name == "source_login_batch":
        yield on_server("login_shell", "always" if attribute_types.flag(value) else "never")
    elif name == "ignmem":
        yield on_server("enforce_memory", str(not attribute_types.flag(value)))
    elif name == "node_check_interval":
        yield from _of_check_interval(value, update_s)
    elif name in _CHECK_MOMENTS:
        if attribute_types.flag(value):
            yield on_server("node_check_at", _CHECK_MOMENTS[name], "+=")
    else:
        yield f"{word}: {_WHY_ABSENT.get(name, 'there is no such setting')}"
