"""qmgr: show and change settings."""

import sys
from collections.abc import Iterator
from typing import Any

from torsion.client.thin import Session, Unreachable
from torsion.commands.command import Command, say
from torsion.pbs import qmgr
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "qmgr",
    "",
    "Shows and changes settings, which apply at once. Commands come from -c or standard input:\n"
    "  list|print server|queue|node [NAME] [ATTRIBUTE...]\n"
    "  set|unset server|queue|node [NAME] ATTRIBUTE [= VALUE], ...\n"
    "  create|delete queue|node NAME [ATTRIBUTE = VALUE, ...]",
    {
        "c": ("COMMANDS", "run these, and stop at the first error"),
        "a": ("", "stop at the first error in standard input too"),
        "e": ("", "print each command before running it"),
    },
    unsupported="nz",
)
_FAILED = 2
_HEADINGS = {
    "queue": "Create queues and set their attributes.",
    "node": "Create nodes and set their properties.",
    "server": "Set server attributes.",
}
# `print` leaves this out, so that its output can be read back after more jobs have come.
_NOT_PRINTED = "next_job_number"


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    if operands:
        raise COMMAND.usage_error(f"unexpected word '{operands[0]}'; quote the command after -c")
    flags = dict(options)
    given = [value for letter, value in options if letter == "c"]
    session = Session()
    code = 0
    for chunk in given or _input():
        for text in qmgr.split_commands(chunk):
            if "e" in flags:
                print(text)
            command = None
            try:
                command = qmgr.parse_command(text)
                if command.verb == "quit":
                    return code
                _carry_out(session, command)
            except Unreachable:
                raise
            except PbsError as error:
                syntax = command is None or error.code == _FAILED
                names = ",".join(command.names) if command else ""
                say("qmgr" if syntax else f"qmgr obj={names} svr=default", error)
                code = _FAILED
                if given or "a" in flags:
                    return code if given else 1
    return code


def _input() -> Iterator[str]:
    if not sys.stdin.isatty():
        data = sys.stdin.buffer.read()
        wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        yield data.decode("utf-16" if wide else "utf-8", "replace")
        return
    while True:
        try:
            yield input("Qmgr: ")
        except EOFError:
            return


def _carry_out(session: Session, command: qmgr.Command) -> None:
    verb, kind, names, assignments = command
    if verb not in ("list", "print"):
        request = {"type": "manage", "verb": verb, "kind": kind, "names": names}
        for warning in session.ask({**request, "assignments": assignments})["warnings"]:
            COMMAND.say(f"warning: {warning}")
        return
    wanted = [assignment.attribute for assignment in assignments]
    if verb == "print" and kind == "server" and not wanted:
        _carry_out(session, qmgr.Command("print", "queue", [], []))
    request = {"type": "describe", "kind": kind, "names": names}
    objects = session.ask({**request, "attributes": wanted})["objects"]
    if verb == "print":
        _print(kind, objects, whole=not wanted)
        return
    for described in objects:
        lines = [f"\t{name} = {value}" for name, value in described["attributes"]]
        print(f"{kind.title()} {described['name']}", *lines, "", sep="\n")


def _print(kind: str, objects: list[dict[str, Any]], *, whole: bool) -> None:
    print(f"#\n# {_HEADINGS[kind]}\n#")
    for described in objects:
        subject = kind if kind == "server" else f"{kind} {described['name']}"
        if kind != "server" and whole:
            print(f"#\n# Create and define {subject}\n#\ncreate {subject}")
        for name, value in described["settings"]:
            if name != _NOT_PRINTED or not whole:
                print(f"set {subject} {name} = {qmgr.quote(value)}")
