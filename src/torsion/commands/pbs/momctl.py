"""momctl: inspect a node's pbs_mom, directly on this host or through the server."""

import os
import sys
from contextlib import closing
from typing import Literal, NamedTuple

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.commands.torsion.service import process_control
from torsion.daemon import pid_lock
from torsion.daemon.own_user import own_account
from torsion.pbs import errors
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.pbs.text_encoding import to_utf8
from torsion.protocol import unix_socket
from torsion.protocol.framing import FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.state_directory import StateDirectory, host_name

COMMAND = Command(
    "momctl",
    "",
    "Inspects a node's pbs_mom. On the node itself it needs root, and works without the server.",
    {
        "d": ("LEVEL", "show the trusted server, the connection, health and jobs; LEVEL is 0 to 3"),
        "q": ("ATTRIBUTE", "show a value such as loadave, physmem, ncpus, jobs or version"),
        "C": ("", "make the node check its health and report to the server now"),
        "c": ("JOB", "kill this job on the node; `all` kills every job there"),
        "s": ("", "stop this host's pbs_mom; its jobs keep running"),
        "h": ("HOSTS", "ask these hosts, or those that have a :PROPERTY (for operators)"),
        "f": ("FILE", "ask the hosts that this file lists"),
        "v": ("", "end with a count of the hosts that answered"),
        "p": ("PORT", "is refused, because pbs_mom has no port; use -h or TORSION_HOME"),
        "r": ("FILE", "is refused, because pbs_mom has no configuration file; use qmgr"),
    },
)
_REASON_BY_REFUSED_LETTER = {
    "p": "pbs_mom listens on no port; name the node with -h, or its state directory with"
    " TORSION_HOME",
    "r": "pbs_mom has no configuration file; settings made with qmgr apply at once",
}
_MAX_HOST_FILE_BYTES = 16 * MEGABYTE
_LOCALHOST = "localhost"
_REPLY_TIMEOUT_S = 10.0

_Action = Literal["diagnose", "query", "cycle", "clear", "stop"]
_ACTION_BY_LETTER: dict[str, _Action] = {"q": "query", "C": "cycle", "c": "clear", "s": "stop"}


class _Operation(NamedTuple):
    """One thing that momctl does on each host."""

    action: _Action
    level: int = 0  # How much detail "diagnose" shows.
    subject: str = ""  # The attribute for "query", or the job for "clear".


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    if operands:
        raise COMMAND.usage_error(f"'{operands[0]}' belongs to no option; name hosts with -h")
    operations = _operations(options)
    state_dir = StateDirectory.find()
    session = Session()
    names = _named_hosts(options) or [_LOCALHOST]
    own_names = {_LOCALHOST, host_name()}
    is_privileged = _is_privileged(state_dir)
    stops = _Operation("stop") in operations
    if stops and set(names) - own_names:
        raise COMMAND.usage_error("-s stops only this host's pbs_mom; run it on the node itself")
    if not is_privileged and (_LOCALHOST in names or stops):
        print("Must be run as root", file=sys.stderr)
        return 1

    hosts = _resolve_properties(session, names)
    failed_hosts = set()
    for host in hosts:
        for operation in operations:
            try:
                if is_privileged and host in own_names:
                    lines = _perform_locally(state_dir, operation)
                else:
                    lines = _perform_through_server(session, host, operation)
            except PbsError as error:
                if isinstance(error, Unreachable) or error.code == errors.UNAUTHORIZED[0]:
                    raise
                COMMAND.say(f"{host}: {error}")
                failed_hosts.add(host)
            else:
                _print_result(host, operation, [one_line(line) for line in lines])
    if ("v", "") in options:
        failures = len(failed_hosts)
        print(f"Node Summary:  {len(hosts) - failures} Successful  {failures} Failed")
    return 1 if failed_hosts else 0


def _operations(options: list[tuple[str, str]]) -> list[_Operation]:
    operations = []
    for letter, value in options:
        if letter in _REASON_BY_REFUSED_LETTER:
            reason = _REASON_BY_REFUSED_LETTER[letter]
            raise errors.UsageError(f"option -{letter} is not supported", reason)
        if letter == "d":
            if value not in ("0", "1", "2", "3"):
                raise COMMAND.usage_error(f"-d needs a level from 0 to 3, not {value!r}")
            operations.append(_Operation("diagnose", level=int(value)))
        elif letter in _ACTION_BY_LETTER:
            operations.append(_Operation(_ACTION_BY_LETTER[letter], subject=one_line(value)))
    if not operations:
        raise COMMAND.usage_error("no command specified")
    return operations


def _named_hosts(options: list[tuple[str, str]]) -> list[str]:
    """The hosts and :PROPERTY names that -h and -f give."""
    names: list[str] = []
    for letter, value in options:
        if letter not in "hf":
            continue
        listing = _read_host_file(value) if letter == "f" else value
        listed_names = listing.replace(",", " ").split()
        if not listed_names:
            raise COMMAND.usage_error(f"-{letter} '{value}' names no host")
        names += map(one_line, listed_names)
    return names


def _read_host_file(path: str) -> str:
    """Returns the file's text without its comments."""
    with open(path, "rb") as file:
        content = read_all(file, _MAX_HOST_FILE_BYTES, path)
    lines = to_utf8(content).decode(errors="replace").splitlines()
    return " ".join(line.partition("#")[0] for line in lines)


def _resolve_properties(session: Session, names: list[str]) -> list[str]:
    """Replaces each :PROPERTY with the nodes that have the property, and drops repeats."""
    hosts = []
    for name in names:
        if not name.startswith(":"):
            hosts.append(name)
            continue
        try:
            reply = session.ask({"type": "describe", "kind": "node", "names": [name]})
        except PbsError as error:
            if error.code != errors.UNKNOWN_NODE[0]:
                raise
            raise PbsError(1, f"no node has the property {name[1:]}") from None
        hosts += [node["name"] for node in reply["objects"]]
    return list(dict.fromkeys(hosts))


def _is_privileged(state_dir: StateDirectory) -> bool:
    """Whether this user is root or owns the state directory, and so may ask pbs_mom directly."""
    try:
        return os.geteuid() in (0, os.stat(state_dir.path).st_uid)
    except OSError as error:
        return not isinstance(error, PermissionError)


def _perform_through_server(session: Session, host: str, operation: _Operation) -> list[str]:
    action, level, subject = operation
    assert action != "stop"  # `main` allows that only on this host.
    reply = session.ask(
        {"type": "inspect", "host": host, "action": action, "level": level, "subject": subject}
    )
    lines: list[str] = reply["lines"]
    return lines


def _perform_locally(state_dir: StateDirectory, operation: _Operation) -> list[str]:
    _require_local_node(state_dir)
    pid = pid_lock.holder(state_dir.mom_lock)
    if pid and operation.action == "stop":
        process_control.stop(process_control.mom_of(state_dir))
        return []
    try:
        return ask_local_mom(state_dir, *operation)
    except OSError:
        if operation.action == "diagnose":
            # This import is late because it brings in all of pbs_mom.
            from torsion.node.momctl.handler import diagnose_from_files

            print(*map(one_line, diagnose_from_files(state_dir, operation.level, pid)), sep="\n")
        if pid:
            advice = f"see its log in {state_dir.mom_logs}"
            raise PbsError(1, f"pbs_mom (pid {pid}) does not answer", advice) from None
        advice = f"start it with `torsion up`; its log is in {state_dir.mom_logs}"
        raise PbsError(1, "pbs_mom is not running", advice) from None


def _require_local_node(state_dir: StateDirectory) -> None:
    owner = state_dir.owning_host()
    if owner is None:
        raise PbsError(1, f"there is no cluster in {state_dir.path}", "start one with `torsion up`")
    if owner != host_name():
        raise PbsError(1, f"the cluster in {state_dir.path} belongs to the host {owner}")
    if state_dir.roles() == ["server"]:
        raise PbsError(1, "this host has only a server", "name a node with -h")


def ask_local_mom(
    state_dir: StateDirectory, action: str, level: int = 0, subject: str = ""
) -> list[str]:
    """Asks this host's pbs_mom over its control socket, and returns the lines of the answer.

    The messages are `MomctlQuestion` and `MomctlAnswer` of `torsion.protocol.node_messages`.
    """
    with closing(unix_socket.connect(state_dir.control_socket, _REPLY_TIMEOUT_S)) as connection:
        question = ("question", b"", action, level, subject, own_account().user)
        connection.sendall(frame(pack(question)))
        reader = FrameReader()
        while data := connection.recv(1 << 18):
            for payload in reader.feed(data):
                _tag, _ticket, lines, failure, *_ = unpack(payload)
                if failure:
                    raise PbsError(1, failure)
                return list(lines)
    raise ConnectionResetError


def _print_result(host: str, operation: _Operation, lines: list[str]) -> None:
    """Prints one host's result in TORQUE's words."""
    match operation.action:
        case "diagnose":
            print(*lines, sep="\n")
        case "query":
            print(f"{host:>12}: {operation.subject:>12} = '{' '.join(lines)}'")
        case "cycle":
            print(f"mom {host} successfully cycled cycle forced")
        case "clear":
            print(f"job clear request successful on {host}")
        case "stop":
            print(f"shutdown request successful on {host}")
