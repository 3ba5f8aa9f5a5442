"""qmgr: show and change the settings of the server, the queues and the nodes."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from typing import TYPE_CHECKING

from torsion.client.session import Session, Unreachable
from torsion.client.submit.option_values import as_typed
from torsion.commands.common.command import Command, say
from torsion.commands.pbs.fetch_nodes import fetch_nodes
from torsion.pbs import qmgr_parser
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.errors import NODE_EXISTS, QUEUE_EXISTS, PbsError, UsageError
from torsion.pbs.qmgr_parser import QmgrCommand
from torsion.pbs.text_encoding import to_utf8

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import AttributesPageDict, ObjectAttributesDict
    from torsion.protocol.request_dicts import ManageDict

COMMAND = Command(
    "qmgr",
    "[SERVER]",
    "Shows and changes settings, which apply at once. Commands come from -c or standard input:\n"
    "  list|print server|queue|node [NAME] [ATTRIBUTE...]\n"
    "  set|unset server|queue|node [NAME] ATTRIBUTE [= VALUE], ...\n"
    "  create|delete queue|node NAME [ATTRIBUTE = VALUE, ...]\n"
    "  active queue|node NAME,...  (the default for later commands that give no NAME)\n"
    "  help, quit",
    {
        "c": ("COMMANDS", "run these commands, and stop at the first error"),
        "a": ("", "stop at the first error in standard input too"),
        "e": ("", "print each command before running it"),
        "n": ("", "only check the commands' syntax"),
        "z": ("", "print no errors or warnings"),
    },
)
_EXIT_FAILED = 2
_MAX_INPUT_BYTES = 32 * MEGABYTE  # `print node` takes about 1 kB for each node.
# In NAME@SERVER, each of these stands for the cluster's own server.
_OWN_SERVER_ALIASES = ("", "default", "active")
_PRINT_HEADINGS = {
    "queue": "Create queues and set their attributes.",
    "node": "Create nodes and set their properties.",
    "server": "Set server attributes.",
}
# `print` leaves out this attribute, so that its output can be read back after more jobs have come.
_NEXT_JOB_NUMBER = "next_job_number"
# `print` leaves out this setting too. Reading it back would put nodes that have been drained since
# back in service.
_IN_SERVICE = ("state", "=", "free")
_OFFLINE = ("state", "=", "offline")


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, servers = COMMAND.parse(words)
    flags = dict(options)
    given_commands = [as_typed(value) for letter, value in options if letter == "c"]
    if isinstance(sys.stdout, TextIOWrapper):
        # The input is UTF-8 in any locale, so the output must be too, or what `print` wrote would
        # not be read back the same.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    from_file = not given_commands and not sys.stdin.isatty()
    interpreter = _Interpreter(flags, from_file=from_file)
    interpreter.check_servers(servers)
    code = 0
    for chunk in given_commands or _read_input():
        for line_number, text in qmgr_parser.split_commands(chunk):
            if "e" in flags:
                print(text)
            try:
                if not interpreter.execute(text, line_number):
                    return code
            except Unreachable:
                raise
            except PbsError:
                if given_commands:
                    return _EXIT_FAILED
                if "a" in flags:
                    return 1
                if from_file:
                    code = _EXIT_FAILED
    return code


def _read_input() -> Iterator[str]:
    """Yields all of standard input at once or, at a terminal, each line as it is typed."""
    if not sys.stdin.isatty():
        data = read_all(sys.stdin.buffer, _MAX_INPUT_BYTES, "standard input")
        yield to_utf8(data).decode(errors="surrogateescape")
        return
    with suppress(ImportError):
        import_module("readline")  # Importing it gives `input` line editing and history.
    while True:
        try:
            yield input("Qmgr: ")
        except EOFError:
            print()
            return


class _Interpreter:
    """Carries out qmgr's commands, one at a time."""

    def __init__(self, flags: dict[str, str], *, from_file: bool) -> None:
        self._check_only = "n" in flags
        self._quiet = "z" in flags
        self._from_file = from_file
        self._session = Session()
        self._active_names: dict[str, list[str]] = {}  # What `active` chose, by kind.
        self._line_number = 0
        # The kind and names of the last object that the input tried to create, but that existed.
        self._already_existing: tuple[str, list[str]] | None = None

    def check_servers(self, names: list[str]) -> None:
        """Refuses operands that do not name this server. They are usually an unquoted command."""
        if not names:
            return
        try:
            self._fetch_all("server", names)
        except Unreachable:
            raise
        except PbsError as error:
            advice = f"{error.cause}, and commands go in quotes after -c"
            raise UsageError(f"unexpected word '{names[0]}'", advice) from None

    def execute(self, text: str, line_number: int) -> bool:
        """Runs one command, and returns False if it is `quit`. An error is reported and raised."""
        self._line_number = line_number
        command = None
        try:
            command = qmgr_parser.parse_command(text)
            if command.verb != "quit" and not self._check_only:
                self._dispatch(command)
        except Unreachable:
            raise
        except PbsError as error:
            if command is None or error.code == _EXIT_FAILED:
                self._say("qmgr", error)
            else:
                self._say(f"qmgr obj={','.join(command.names)} svr=default", error)
            raise
        return command.verb != "quit"

    def _say(self, prefix: str, text: object) -> None:
        if not self._quiet:
            say(prefix, f"{text} (line {self._line_number})" if self._from_file else text)

    def _warn(self, text: str) -> None:
        self._say("qmgr", f"warning: {text}")

    def _dispatch(self, command: QmgrCommand) -> None:
        verb, kind, names, assignments = command
        if verb == "help":
            print(COMMAND.summary)
            return
        if kind != "server":
            names = self._without_server_names(kind, names)
        elif (
            verb in ("list", "print", "unset")
            and assignments
            and self._is_server_name(assignments[0].attribute)
        ):
            assignments = assignments[1:]
        attributes = [assignment.attribute for assignment in assignments]
        if verb == "active":
            self._activate(kind, names, servers=attributes)
            return
        if not names and verb != "create":
            names = self._active_names.get(kind, [])
        if verb == "list":
            _write_listing(kind, self._fetch(kind, names, attributes))
        elif verb == "print":
            self._print(kind, names, attributes)
        else:
            self._change(QmgrCommand(verb, kind, names, assignments))

    def _is_server_name(self, word: str) -> bool:
        """Tells `list server head` from `list server comment`, which the parser cannot do."""
        own_name = self._fetch_all("server", [])[0]["name"]
        return word.partition(".")[0] == own_name.partition(".")[0]

    def _without_server_names(self, kind: str, names: list[str]) -> list[str]:
        """Checks and removes each `@SERVER`. By itself, `@SERVER` means all objects of the kind."""
        bare_names = []
        servers = []
        for name in names:
            bare_name, _, server = name.partition("@")
            bare_names.append(bare_name)
            if server not in _OWN_SERVER_ALIASES:
                servers.append(server)
        if servers:
            self._fetch_all("server", servers)  # The server refuses a name that is not its own.
        if all(bare_names):
            return bare_names
        return [described["name"] for described in self._fetch(kind, [], [])]

    def _activate(self, kind: str, names: list[str], servers: list[str]) -> None:
        self._fetch_all(kind, names + servers)  # The server refuses an unknown name.
        if names:
            self._active_names[kind] = names
        elif not servers:
            print(f"Active {kind}s:", *self._active_names.get(kind, ()), sep="\n")

    def _change(self, command: QmgrCommand) -> None:
        verb, kind, names, assignments = command
        if (kind, names) == self._already_existing and (verb, assignments) == (
            "set",
            [_IN_SERVICE],
        ):
            # TORQUE's `print node` has this line for every node that was in service at the time.
            # It must not undo a later `pbsnodes -o`.
            settings = self._fetch_all(kind, names)[0]["settings"]
            if _OFFLINE in map(tuple, settings):
                self._warn(f"{names[0]} stays offline; `pbsnodes -c` puts it back in service")
            return
        request: ManageDict = {
            "type": "manage",
            "verb": verb,
            "kind": kind,
            "names": names,
            "assignments": assignments,
        }
        try:
            warnings = self._session.ask(request)["warnings"]
        except PbsError as error:
            # The output of `print` can be read back even where some of its objects exist already.
            exists = error.code in (QUEUE_EXISTS[0], NODE_EXISTS[0])
            if not (exists and self._from_file and len(names) == 1 and not assignments):
                raise
            self._already_existing = (kind, names)
            warnings = [f"{kind} {names[0]} exists already, and is kept"]
        for warning in warnings:
            self._warn(warning)

    def _print(self, kind: str, names: list[str], attributes: list[str]) -> None:
        objects = self._fetch(kind, names, attributes)
        if kind == "server" and not attributes:
            # As in TORQUE, `print server` includes the queues.
            objects = list(objects)
            server = objects[0]
            # The queues' defaults may be for a site's own resources, so those are declared first.
            declarations = [setting for setting in server["settings"] if setting[0] == "extra_resc"]
            if declarations:
                _write_commands(kind, [server | {"settings": declarations}], complete=False)
            _write_commands("queue", self._fetch_all("queue", []), complete=True)
        _write_commands(kind, objects, complete=not attributes)

    def _fetch_all(self, kind: str, names: list[str]) -> list[ObjectAttributesDict]:
        """Returns the named objects with all their attributes."""
        return list(self._fetch(kind, names, []))

    def _fetch(
        self, kind: str, names: list[str], attributes: list[str]
    ) -> Iterable[ObjectAttributesDict]:
        """Returns some attributes of the named objects. An empty list of either means all."""
        objects: Iterable[ObjectAttributesDict]
        if kind == "node":
            objects, warnings = fetch_nodes(self._session, names, attributes)
        else:
            reply: AttributesPageDict = self._session.ask(
                {"type": "describe", "kind": kind, "names": names, "attributes": attributes}
            )
            objects, warnings = reply["objects"], reply["warnings"]
        if attributes:
            for warning in warnings:
                self._warn(warning)
        return objects


def _write_listing(kind: str, objects: Iterable[ObjectAttributesDict]) -> None:
    """Writes the output of `list`."""
    for described in objects:
        lines = [
            f"\t{name} = {time.ctime(int(value)) if name == 'mtime' else value}"
            for name, value in described["attributes"]
        ]
        print(f"{kind.title()} {described['name']}", *lines, "", sep="\n")


def _write_commands(kind: str, objects: Iterable[ObjectAttributesDict], *, complete: bool) -> None:
    """Writes the output of `print`. With `complete`, the commands would recreate the objects."""
    print(f"#\n# {_PRINT_HEADINGS[kind]}\n#")
    for described in objects:
        subject = kind if kind == "server" else f"{kind} {described['name']}"
        if kind != "server" and complete:
            print(f"#\n# Create and define {subject}\n#\ncreate {subject}")
        for name, operator, value in described["settings"]:
            is_transient = name == _NEXT_JOB_NUMBER or (name, operator, value) == _IN_SERVICE
            if not (complete and is_transient):
                print(f"set {subject} {name} {operator} {qmgr_parser.quote(value)}")
