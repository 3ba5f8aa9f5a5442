"""Telling what each of a TORQUE site's files is, and translating it into qmgr commands."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torsion.model.settings import JOB_END, JOB_START
from torsion.pbs import attribute_types, host_ranges, qmgr_parser, unsupported_settings
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import is_number
from torsion.pbs.qmgr_parser import QmgrAssignment, QmgrCommand

# The kinds of file.
DUMP = "qmgr's output"
NODES = "a nodes file"
MOM_CONFIG = "mom_priv/config"

_MAX_HOSTS_IN_RANGE = 100_000
_DEFAULT_UPDATE_INTERVAL_S = 45  # TORQUE's `$status_update_time`.
_HOST = re.compile(r"([A-Za-z0-9][\w.-]*(?:\[[0-9][0-9,-]*\][\w.-]*)?)(:ts)?")
_ADDRESS = re.compile(r"[0-9.]+")
_COMMAND = r"(create|set|c|s)\s+(server|queue|node|s|q|n)\s"
_TYPICAL_LINES = {
    DUMP: re.compile(_COMMAND, re.IGNORECASE),
    MOM_CONFIG: re.compile(r"\$\w"),
    NODES: re.compile(r"\S+(\s.*)?\s(np|gpus)\s*=\s*[0-9]"),
}
_LISTING = re.compile(r"\s*\S+( \S+)?[ \t]*\r?\n[ \t]+(server_state|queue_type|state) = ")
# TORQUE prints these settings without quotes, even if they hold a `#` or a `;`.
_UNQUOTED_TEXT = re.compile(
    r"(set (?:server|queue \S+|node \S+) (?:note|comment|status|mail_\w+_fmt) \+?= )"
    r"([^\s\"'\u201c\u2018].*)"
)
# In a dump that was edited by hand, another setting or command may follow such a value.
_FURTHER_SETTING = re.compile(rf"(?i);\s*{_COMMAND}|^[^#;]*,\s*[\w.]+\s*[+-]?=|\\$")
_UPDATE_INTERVAL = re.compile(r"\$status_update_time\s+([1-9][0-9]{0,8})", re.IGNORECASE)
# These settings of a mom are settings of the server here, with the same name.
_SAME_ON_SERVER = (
    "tmpdir",
    "prologalarm",
    "node_check_script",
    "checkpoint_script",
    "restart_script",
    "spool_as_final_name",
)
_CHECK_MOMENTS = {"node_check_on_job_start": JOB_START, "node_check_on_job_end": JOB_END}
# Each explanation, with the names of the settings that it is for.
_UNSUPPORTED_MOM_SETTINGS = {
    "`torsion join` names the server, and hosts are trusted by certificate": "pbsserver clienthost"
    " pbsclient restricted alias_server_name",
    "logs are daily files of one level, kept for log_keep_days": "logevent loglevel log_directory"
    " log_file_suffix log_file_max_size log_file_roll_depth log_keep_days",
    "a node that fails its node_check_script is always withdrawn": "down_on_error",
    "nodes report at once, and every few seconds": "check_poll_time status_update_time",
    "output is copied directly where it can be, or else sent over TLS": "rcpcmd rcp_cmd",
    "output still appears only when it is whole, and `torsion logs -f` shows it meanwhile; to keep"
    " it off the nodes' own disks, set spool_dir to a shared directory": "nospool_dir_list",
    "an interactive job always gets a login shell": "source_login_interactive",
    "no program is put before a job's script; use a prologue": "job_starter preexec"
    " job_starter_run_privileged presetup_prologue",
    "the directory of a job's output must exist by the time that it ends": "attempt_to_make_dir",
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
_WHY_UNSUPPORTED = {
    name: why for why, names in _UNSUPPORTED_MOM_SETTINGS.items() for name in names.split()
}


class ImportStep(NamedTuple):
    """A command that a line of a file comes to, or else a remark about that line."""

    line: int
    command: QmgrCommand | None
    remark: str = ""


class _LeftOut(NamedTuple):
    """A part of a line that is not imported, and why."""

    description: str


_Translation = Iterator[QmgrCommand | _LeftOut]


def kind_of(text: str) -> str | None:
    """Returns the kind of file that the most lines are typical of. Bare names show no kind."""
    lines = [line for _, line in _lines(text)]
    counts = {
        kind: sum(1 for line in lines if pattern.match(line))
        for kind, pattern in _TYPICAL_LINES.items()
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def is_empty(text: str) -> bool:
    """Whether the text has nothing but comments."""
    return not any(_lines(text))


def is_listing(text: str) -> bool:
    """Whether the text is what `pbsnodes` or qmgr's `list` prints."""
    return bool(_LISTING.match(text))


def lists_hosts(text: str, file_name: str) -> bool:
    """Whether a file that shows no kind is a nodes file.

    Any few words could be a host and its properties, so the file must also be called `nodes`, or
    have several numbered hosts.
    """
    hosts = []
    for _, line in _lines(text):
        host, *words = line.split()
        is_plain = all(_HOST.fullmatch(word) or word.count("=") == 1 for word in words)
        if not (is_plain and _HOST.fullmatch(host)):
            return False
        hosts.append(host)
    if not hosts:
        return False
    numbered = all(re.search("[0-9]", host) and not _ADDRESS.fullmatch(host) for host in hosts)
    return "nodes" in file_name or (numbered and len(hosts) > 1)


def default_slots(dumps: Iterable[str]) -> str | None:
    """Returns the `np` of a node whose line has none, or None if TORQUE counted its cores."""
    settings: dict[str, str] = {}
    for dump in dumps:
        for _, line in _commands_in_dump(dump):
            with suppress(UsageError):
                verb, kind, _names, assignments = qmgr_parser.parse_command(line)
                if (verb, kind) == ("set", "server"):
                    settings |= {name.lower(): value for name, _, value in assignments}
    if "np_default" in settings:
        return settings["np_default"]
    with suppress(ValueError):
        if attribute_types.flag(settings.get("auto_node_np", "False")):
            return None
    return "1"


def steps(kind: str, text: str, slots: str | None = "1") -> Iterator[ImportStep]:
    """Translates a file. `slots` is for the nodes that have no `np`."""
    update_s = _update_interval_s(text) if kind == MOM_CONFIG else _DEFAULT_UPDATE_INTERVAL_S
    lines = _commands_in_dump(text) if kind == DUMP else _lines(text)
    for number, line in lines:
        try:
            if kind == DUMP:
                results = list(_translate_dump_line(line))
            elif kind == NODES:
                results = list(_translate_node_line(line, slots))
            else:
                results = list(_translate_mom_line(line, update_s))
        except (UsageError, ValueError) as error:
            results = [_LeftOut(f"{line[:80]}: {error}")]
        for result in results:
            yield _as_step(number, result)


def set_on_server(attribute: str, value: str, operator: str = "=") -> QmgrCommand:
    return QmgrCommand("set", "server", [], [QmgrAssignment(attribute, operator, value)])


def _as_step(line: int, result: QmgrCommand | _LeftOut) -> ImportStep:
    if isinstance(result, _LeftOut):
        return ImportStep(line, None, f"left out {result.description}")
    if result.assignments:
        notice = unsupported_settings.notice(result.kind, result.assignments[0].attribute)
        if notice:
            return ImportStep(line, None, notice)
    return ImportStep(line, result)


def _split_lines(text: str) -> list[str]:
    return re.split("\r\n?|\n", text)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line and its number, without comments. A final backslash joins the next line."""
    parts: list[str] = []
    for number, line in enumerate([*_split_lines(text), ""], 1):
        parts.append(line.partition("#")[0].strip())
        if not parts[-1].endswith("\\"):
            if joined := " ".join(part.removesuffix("\\") for part in parts).strip():
                yield number - len(parts) + 1, joined
            parts = []


def _commands_in_dump(dump: str) -> list[tuple[int, str]]:
    lines = _split_lines(dump)
    for index, line in enumerate(lines):
        match = _UNQUOTED_TEXT.fullmatch(line)
        if match and not _FURTHER_SETTING.search(match[2]):
            lines[index] = match[1] + qmgr_parser.quote(match[2].rstrip())
    return qmgr_parser.split_commands("\n".join(lines))


def _translate_dump_line(line: str) -> _Translation:
    verb, kind, names, assignments = qmgr_parser.parse_command(line)
    if verb not in ("create", "set"):
        raise ValueError("only create and set are imported")
    if verb == "create":
        yield from (QmgrCommand(verb, kind, [name], []) for name in names)
    for assignment in assignments:
        attribute, value = assignment.attribute.lower(), assignment.value
        if attribute == "scheduling" and not attribute_types.flag(value):
            yield _LeftOut(
                "scheduling = False: Maui starts jobs in spite of it, but here none would start"
            )
        elif attribute == "state":
            if "offline" in value:
                yield QmgrCommand("set", kind, names, [QmgrAssignment("state", "=", "offline")])
            elif value != "free":
                yield _LeftOut(f"state = {value}: a node reports that itself")
        elif attribute == "extra_resc" and assignment.operator == "=":
            # At a second import, the rest of the list is in use and cannot be dropped.
            yield set_on_server(attribute, value, "+=")
        else:
            yield QmgrCommand("set", kind, [] if kind == "server" else names, [assignment])


def _translate_node_line(line: str, slots: str | None) -> _Translation:
    host, *words = re.sub(r"\s*=\s*", "=", line).split()
    match = _HOST.fullmatch(host)
    if not match:
        raise ValueError("it does not start with a host's name")
    hosts, time_shared = match.groups()
    names = [attribute_types.name(name) for name in host_ranges.expand(hosts, _MAX_HOSTS_IN_RANGE)]
    if time_shared:
        yield _LeftOut(f"{host}: no node is time-shared; it has as many slots as its np")
    yield from (QmgrCommand("create", "node", [name], []) for name in names)

    settings = {"np": slots} if slots else {}
    bare_words = []
    for word in words:
        attribute, equals, value = word.partition("=")
        if equals:
            settings[attribute.lower()] = value
        else:
            bare_words.append(word)
    properties = []
    for word in settings.pop("properties", "").replace(",", " ").split() + bare_words:
        try:
            properties.append(attribute_types.name(word))
        except ValueError as error:
            yield _LeftOut(f"a property: {error}")
    if properties:
        settings["properties"] = ",".join(properties)
    for attribute, value in settings.items():
        yield QmgrCommand("set", "node", names, [QmgrAssignment(attribute, "=", value)])


def _translate_mom_line(line: str, update_s: int) -> _Translation:
    word, value, *_ = [*line.split(None, 1), ""]
    name = word.removeprefix("$").lower()
    if not word.startswith("$"):
        yield _LeftOut(f"{word}: a node has no resources of its own making; use properties")
    elif name in _SAME_ON_SERVER:
        yield set_on_server(name, value)
    elif name == "usecp":
        yield set_on_server(name, value, "+=")
    elif name == "source_login_batch":
        yield set_on_server("login_shell", "always" if attribute_types.flag(value) else "never")
    elif name == "ignmem":
        yield set_on_server("enforce_memory", str(not attribute_types.flag(value)))
    elif name == "node_check_interval":
        yield from _translate_check_interval(value, update_s)
    elif name in _CHECK_MOMENTS:
        if attribute_types.flag(value):
            yield set_on_server("node_check_at", _CHECK_MOMENTS[name], "+=")
    else:
        yield _LeftOut(f"{word}: {_WHY_UNSUPPORTED.get(name, 'there is no such setting')}")


def _translate_check_interval(value: str, update_s: int) -> _Translation:
    """Reads `5,jobstart,jobend`, in which the number counts the node's status updates."""
    for part in value.lower().replace(",", " ").split() or [""]:
        if part in (JOB_START, JOB_END):
            yield set_on_server("node_check_at", part, "+=")
        elif not is_number(part):
            yield _LeftOut(f"$node_check_interval {part}: it is not a number, jobstart or jobend")
        elif int(part):
            yield set_on_server("node_check_interval", str(int(part) * update_s))
        else:
            yield _LeftOut(
                "$node_check_interval 0: checks also run every node_check_interval seconds"
            )


def _update_interval_s(config: str) -> int:
    """Returns the time between a node's status updates. The last line that sets it counts."""
    interval_s = _DEFAULT_UPDATE_INTERVAL_S
    for _, line in _lines(config):
        if match := _UPDATE_INTERVAL.fullmatch(line):
            interval_s = int(match[1])
    return interval_s
