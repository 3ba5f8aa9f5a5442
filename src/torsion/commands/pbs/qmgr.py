"""qmgr: show and change settings."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from typing import Any

from torsion.client.session import Session, Unreachable
from torsion.client.submit.option_values import as_typed
from torsion.commands.common.command import Command, say
from torsion.commands.pbs.node_listing import described_nodes
from torsion.pbs import qmgr_parser
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.errors import NODE_EXISTS, QUEUE_EXISTS, PbsError, UsageError
from torsion.pbs.text_encoding import to_utf8

COMMAND = Command(
    "qmgr",
    "[SERVER]",
    "Shows and changes settings, which apply at once. Commands come from -c or standard input:\n"
    "  list|print server|queue|node [NAME] [ATTRIBUTE...]\n"
    "  set|unset server|queue|node [NAME] ATTRIBUTE [= VALUE], ...\n"
    "  create|delete queue|node NAME [ATTRIBUTE = VALUE, ...]\n"
    "  active queue|node NAME,...  (for the commands that name none)\n"
    "  help, quit",
    {
        "c": ("COMMANDS", "run these, and stop at the first error"),
        "a": ("", "stop at the first error in standard input too"),
        "e": ("", "print each command before running it"),
        "n": ("", "only check the commands' grammar"),
        "z": ("", "print no errors or warnings"),
    },
)
_FAILED = 2
_LARGEST_INPUT_BYTES = 32 * MEGABYTE  # `print node` takes about 1 kB for each node.
_THIS_SERVER = ("", "default", "active")
_HEADINGS = {
    "queue": "Create queues and set their attributes.",
    "node": "Create nodes and set their properties.",
    "server": "Set server attributes.",
}
# `print` leaves this out, so that its output can be read back after more jobs have come.
_NOT_PRINTED = "next_job_number"
# It leaves this out too, or reading it back would return the nodes that were drained since.
_IN_SERVICE = ("state", "=", "free")


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, servers = COMMAND.parse(words)
    flags = dict(options)
    given = [as_typed(value) for letter, value in options if letter == "c"]
    if isinstance(sys.stdout, TextIOWrapper):
        # As its input is, in any locale, or what `print` wrote would not be read back the same.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    from_file = not given and not sys.stdin.isatty()
    interpreter, code = _Interpreter(flags, from_file=from_file), 0
    interpreter.check_servers(servers)
    for chunk in given or _input():
        for line, text in qmgr_parser.split_commands(chunk):
            if "e" in flags:
                print(text)
            try:
                if not interpreter.obey(text, line):
                    return code
            except Unreachable:
                raise
            except PbsError:
                if given or "a" in flags:
                    return _FAILED if given else 1
                code = _FAILED * from_file
    return code


def _input() -> Iterator[str]:
    if not sys.stdin.isatty():
        data = read_all(sys.stdin.buffer, _LARGEST_INPUT_BYTES, "standard input")
        yield to_utf8(data).decode(errors="surrogateescape")
        return
    with suppress(ImportError):
        import_module("readline")  # Which gives `input` its line editing and history.
    while True:
        try:
            yield input("Qmgr: ")
        except EOFError:
            print()
            return


class _Interpreter:
    def __init__(self, flags: dict[str, str], *, from_file: bool) -> None:
        self._flags = flags
        self._from_file = from_file
        self._session = Session()
        self._active: dict[str, list[str]] = {}
        self._place = ""
        self._kept: tuple[str, list[str]] | None = None  # What the input last tried to create.

    def check_servers(self, names: list[str]) -> None:
        try:
            if names:
                self._describe("server", names, [])
        except Unreachable:
            raise
        except PbsError as error:
            advice = f"{error.cause}, and commands go in quotes after -c"
            raise UsageError(f"unexpected word '{names[0]}'", advice) from None

    def obey(self, text: str, line: int) -> bool:
        """False at `quit`. An error is reported, and raised again."""
        self._place, command = f" (line {line})" * self._from_file, None
        try:
            command = qmgr_parser.parse_command(text)
            if command.verb != "quit" and "n" not in self._flags:
                self._carry_out(command)
        except Unreachable:
            raise
        except PbsError as error:
            if command is None or error.code == _FAILED:
                self._say("qmgr", error)
            else:
                self._say(f"qmgr obj={','.join(command.names)} svr=default", error)
            raise
        return command.verb != "quit"

    def _say(self, speaker: str, text: object) -> None:
        if "z" not in self._flags:
            say(speaker, f"{text}{self._place}")

    def _carry_out(self, command: qmgr_parser.QmgrCommand) -> None:
        verb, kind, names, assignments = command
        if verb == "help":
            print(COMMAND.summary)
            return
        if kind != "server":
            names = self._on_this_server(kind, names)
        elif verb in ("list", "print", "unset") and assignments:
            # Only the server's name tells `list server head` from `list server comment`.
            own = self._describe(kind, [], [])[0]["name"]
            named = assignments[0].attribute.partition(".")[0] == own.partition(".")[0]
            assignments = assignments[named:]
        if verb == "active":
            self._activate(kind, names, [each.attribute for each in assignments])
            return
        names = names or ([] if verb == "create" else self._active.get(kind, []))
        if verb in ("list", "print"):
            self._show(verb, kind, names, [each.attribute for each in assignments])
        else:
            self._change(qmgr_parser.QmgrCommand(verb, kind, names, assignments))

    def _on_this_server(self, kind: str, names: list[str]) -> list[str]:
        parts = [name.partition("@") for name in names]
        if servers := [server for _, _, server in parts if server not in _THIS_SERVER]:
            self._describe("server", servers, [])
        if all(name for name, _, _ in parts):
            return [name for name, _, _ in parts]
        return [each["name"] for each in self._described(kind, [], [])]

    def _activate(self, kind: str, names: list[str], servers: list[str]) -> None:
        self._describe(kind, names + servers, [])
        if names:
            self._active[kind] = names
        elif not servers:
            print(f"Active {kind}s:", *self._active.get(kind, ()), sep="\n")

    def _change(self, command: qmgr_parser.QmgrCommand) -> None:
        verb, kind, names, assignments = command
        if (kind, names) == self._kept and verb == "set" and assignments == [_IN_SERVICE]:
            # TORQUE's `print node` has this line for every node that was then in service.
            if ["state", "=", "offline"] in map(
                list, self._describe(kind, names, [])[0]["settings"]
            ):
                self._say("qmgr", f"warning: {names[0]} stays offline; `pbsnodes -c` returns it")
            return
        request = {"type": "manage", "verb": verb, "kind": kind, "names": names}
        try:
            warnings = self._session.ask({**request, "assignments": assignments})["warnings"]
        except PbsError as error:
            # So that what `print` wrote can be read back where some of it is there already.
            exists = error.code in (QUEUE_EXISTS[0], NODE_EXISTS[0])
            if not (exists and self._from_file and len(names) == 1 and not assignments):
                raise
            self._kept = (kind, names)
            warnings = [f"{kind} {names[0]} exists already, and is kept"]
        for warning in warnings:
            self._say("qmgr", f"warning: {warning}")

    def _describe(self, kind: str, names: list[str], wanted: list[str]) -> list[dict[str, Any]]:
        return list(self._described(kind, names, wanted))

    def _described(
        self, kind: str, names: list[str], wanted: list[str]
    ) -> Iterable[dict[str, Any]]:
        if kind == "node":
            objects, warnings = described_nodes(self._session, names, wanted)
        else:
            request = {"type": "describe", "kind": kind, "names": names}
            reply = self._session.ask({**request, "attributes": wanted})
            objects, warnings = reply["objects"], reply["warnings"]
        if wanted:
            for warning in warnings:
                self._say("qmgr", f"warning: {warning}")
        return objects

    def _show(self, verb: str, kind: str, names: list[str], wanted: list[str]) -> None:
        objects = self._described(kind, names, wanted)
        if verb == "list":
            _list(kind, objects)
            return
        if kind == "server" and not wanted:
            objects = list(objects)
            # Queues' defaults may be for these resources, so they must be declared first.
            if declared := [it for it in objects[0]["settings"] if it[0] == "extra_resc"]:
                _print(kind, [objects[0] | {"settings": declared}], whole=False)
            _print("queue", self._describe("queue", [], []), whole=True)
        _print(kind, objects, whole=not wanted)


def _list(kind: str, objects: Iterable[dict[str, Any]]) -> None:
    for described in objects:
        lines = [
            f"\t{name} = {time.ctime(int(value)) if name == 'mtime' else value}"
            for name, value in described["attributes"]
        ]
        print(f"{kind.title()} {described['name']}", *lines, "", sep="\n")


def _print(kind: str, objects: Iterable[dict[str, Any]], *, whole: bool) -> None:
    print(f"#\n# {_HEADINGS[kind]}\n#")
    for described in objects:
        subject = kind if kind == "server" else f"{kind} {described['name']}"
        if kind != "server" and whole:
            print(f"#\n# Create and define {subject}\n#\ncreate {subject}")
        for name, operator, value in described["settings"]:
            if not whole or (name != _NOT_PRINTED and (name, operator, value) != _IN_SERVICE):
                print(f"set {subject} {name} {operator} {qmgr_parser.quote(value)}")
