"""momctl: look into a node's pbs_mom, on this host or through the server."""

import os
import sys
from contextlib import closing
from typing import NamedTuple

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
    "Looks into a node's pbs_mom. On the node itself it needs root, and works without the server.",
    {
        "d": ("LEVEL", "show the trusted server, the link, health and jobs; 0 to 3"),
        "q": ("ATTRIBUTE", "show a value such as loadave, physmem, ncpus, jobs or version"),
        "C": ("", "check its health, and report to the server now"),
        "c": ("JOB", "kill this job on the node, or all"),
        "s": ("", "stop this host's pbs_mom; its jobs go on"),
        "h": ("HOSTS", "ask these hosts, or those with a :PROPERTY, as an operator"),
        "f": ("FILE", "ask the hosts that this file lists"),
        "v": ("", "end with a count of the hosts that answered"),
        "p": ("PORT", "refused: pbs_mom has no port; use -h or TORSION_HOME"),
        "r": ("FILE", "refused: pbs_mom has no configuration file; use qmgr"),
    },
)
_REPLACED = {
    "p": "pbs_mom listens on no port; name the node with -h, or its home with TORSION_HOME",
    "r": "pbs_mom has no configuration file; settings made with qmgr apply at once",
}
_LARGEST_HOST_FILE_BYTES = 16 * MEGABYTE
_ACTIONS = {"d": "diagnose", "q": "query", "C": "cycle", "c": "clear", "s": "stop"}
_HERE = "localhost"
_ANSWER_WITHIN_S = 10.0


class _Errand(NamedTuple):
    action: str
    level: int = 0
    subject: str = ""


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    if operands:
        raise COMMAND.usage_error(f"'{operands[0]}' belongs to no option; name hosts with -h")
    errands, home, session = _errands(options), StateDirectory.find(), Session()
    names = _named_hosts(options) or [_HERE]
    here = {_HERE, host_name()} if _is_privileged(home) else set()
    if _Errand("stop") in errands and set(names) - {_HERE, host_name()}:
        raise COMMAND.usage_error("-s stops only this host's pbs_mom; run it on the node itself")
    if not here and (_HERE in names or _Errand("stop") in errands):
        print("Must be run as root", file=sys.stderr)
        return 1
    hosts, failed = _with_properties_resolved(session, names), set()
    for host in hosts:
        for errand in errands:
            try:
                lines = _do_here(home, errand) if host in here else _ask(session, host, errand)
            except PbsError as error:
                if isinstance(error, Unreachable) or error.code == errors.UNAUTHORIZED[0]:
                    raise
                COMMAND.say(f"{host}: {error}")
                failed.add(host)
            else:
                _show(host, errand, [one_line(line) for line in lines])
    if ("v", "") in options:
        print(f"Node Summary:  {len(hosts) - len(failed)} Successful  {len(failed)} Failed")
    return 1 if failed else 0


def _errands(options: list[tuple[str, str]]) -> list[_Errand]:
    errands = []
    for letter, value in options:
        if letter in _REPLACED:
            raise errors.UsageError(f"option -{letter} is not supported", _REPLACED[letter])
        if letter == "d":
            if value not in ("0", "1", "2", "3"):
                raise COMMAND.usage_error(f"-d needs a level from 0 to 3, not {value!r}")
            errands.append(_Errand("diagnose", int(value)))
        elif letter in _ACTIONS:
            errands.append(_Errand(_ACTIONS[letter], 0, one_line(value)))
    if not errands:
        raise COMMAND.usage_error("no command specified")
    return errands


def _named_hosts(options: list[tuple[str, str]]) -> list[str]:
    names: list[str] = []
    for letter, text in options:
        if letter not in "hf":
            continue
        listing = text
        if letter == "f":
            with open(text, "rb") as file:
                content = read_all(file, _LARGEST_HOST_FILE_BYTES, text)
            lines = to_utf8(content).decode(errors="replace").splitlines()
            listing = " ".join(line.partition("#")[0] for line in lines)
        if not (found := listing.replace(",", " ").split()):
            raise COMMAND.usage_error(f"-{letter} '{text}' names no host")
        names += map(one_line, found)
    return names


def _with_properties_resolved(session: Session, names: list[str]) -> list[str]:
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


def _is_privileged(home: StateDirectory) -> bool:
    try:
        return os.geteuid() in (0, os.stat(home.path).st_uid)
    except OSError as error:
        return not isinstance(error, PermissionError)


def _ask(session: Session, host: str, errand: _Errand) -> list[str]:
    lines: list[str] = session.ask({"type": "inspect", "host": host, **errand._asdict()})["lines"]
    return lines


def _do_here(home: StateDirectory, errand: _Errand) -> list[str]:
    owner = home.owning_host()
    if owner is None:
        raise PbsError(1, f"there is no cluster in {home.path}", "start one with `torsion up`")
    if owner != host_name():
        raise PbsError(1, f"the cluster in {home.path} belongs to the host {owner}")
    if home.roles() == ["server"]:
        raise PbsError(1, "this host has only a server", "name a node with -h")
    pid = pid_lock.holder(home.mom_lock)
    if pid and errand.action == "stop":
        process_control.stop(process_control.mom_of(home))
        return []
    try:
        return ask_own_mom(home, *errand)
    except OSError:
        if errand.action == "diagnose":
            # Only now, because it brings in all of pbs_mom.
            from torsion.node.momctl.handler import diagnose_from_files

            print(*map(one_line, diagnose_from_files(home, errand.level, pid)), sep="\n")
        if pid:
            complaint = f"pbs_mom (pid {pid}) does not answer"
            raise PbsError(1, complaint, f"see its log in {home.mom_logs}") from None
        advice = f"start it with `torsion up`; its log is in {home.mom_logs}"
        raise PbsError(1, "pbs_mom is not running", advice) from None


def ask_own_mom(home: StateDirectory, action: str, level: int = 0, subject: str = "") -> list[str]:
    """The messages are torsion.protocol.node_messages's Question and Finding."""
    with closing(unix_socket.connect(home.control_socket, _ANSWER_WITHIN_S)) as connection:
        connection.sendall(
            frame(pack(("question", b"", action, level, subject, own_account().user)))
        )
        reader = FrameReader()
        while data := connection.recv(1 << 18):
            for payload in reader.feed(data):
                _, _, lines, failure, *_ = unpack(payload)
                if failure:
                    raise PbsError(1, failure)
                return list(lines)
    raise ConnectionResetError


def _show(host: str, errand: _Errand, lines: list[str]) -> None:
    if errand.action == "diagnose":
        print(*lines, sep="\n")
    elif errand.action == "query":
        print(f"{host:>12}: {errand.subject:>12} = '{' '.join(lines)}'")
    elif errand.action == "cycle":
        print(f"mom {host} successfully cycled cycle forced")
    else:
        what = "job clear" if errand.action == "clear" else "shutdown"
        print(f"{what} request successful on {host}")
