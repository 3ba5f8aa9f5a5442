"""pbsnodes: show nodes, and take them in and out of service."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torsion.client.session import Session
from torsion.client.submit.option_values import plain_text
from torsion.commands.common.command import Command
from torsion.commands.pbs.formats import qstat_xml_json
from torsion.commands.pbs.node_listing import described_nodes
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "pbsnodes",
    "[NODE | :PROPERTY]...",
    "Shows nodes, or takes them in and out of service.",
    {
        "a": ("", "show all nodes (the default)"),
        "l": ("", "list nodes that are down or offline, or in a given state, or all"),
        "n": ("", "list nodes with their notes and reasons"),
        "o": ("", "mark nodes offline: their jobs go on, and no new ones start"),
        "c": ("", "clear the offline mark"),
        "r": ("", "the same as -c: a node says by itself whether it is down"),
        "N": ("NOTE", "set the nodes' note; an empty one clears it"),
        "A": ("NOTE", "add to the nodes' note"),
        "x": ("", "show the nodes as XML"),
        "F": ("json", "show the nodes as JSON"),
        "d": ("", "the same as -n"),
        "q": ("", "print no errors or warnings"),
        "s": ("SERVER", "check that this is the cluster's server"),
    },
    {"m": "nodes' power is not managed", "p": "use `qmgr -c 'delete node NAME'`"},
)
_OUT_OF_SERVICE = {"down", "offline"}
_LONGEST_LISTED_COMMENT = 140
_STATES = (
    *("all", "up", "active", "free", "job-exclusive", *_OUT_OF_SERVICE),
    *("busy", "job-sharing", "reserve", "state-unknown", "time-shared", "unknown"),
)

_Node = tuple[str, dict[str, str]]  # Its name and its attributes.


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    """Like TORQUE's, it exits 1 for every kind of failure."""
    flags: dict[str, str] = {}
    try:
        options, names = COMMAND.parse(words)
        flags = dict(options)
        _act(flags, names)
    except PbsError as error:
        if "q" in flags:
            return 1
        raise PbsError(1, error.text, error.cause) from None
    return 0


def _act(flags: dict[str, str], names: list[str]) -> None:
    changing = _check_together(flags, names)
    state = names.pop(0) if "l" in flags and names and names[0] in _STATES else None
    session = Session()
    server = ""
    if "s" in flags or "F" in flags:
        request = {"type": "describe", "kind": "server", "names": [flags.get("s", "")]}
        # To name an attribute spares the server from counting all jobs.
        server = session.ask({**request, "attributes": ["scheduling"]})["objects"][0]["name"]
    described, warnings = described_nodes(session, names, [])
    nodes = _once_each(described) if names else map(_as_node, described)
    for warning in () if changing or "q" in flags else warnings:
        COMMAND.say(f"warning: {warning}")
    if changing:
        _change(session, [name for name, _ in nodes], flags)
    elif flags.keys() & set("ldn"):
        everything = names or "l" not in flags
        _list(
            nodes, state or ("all" if everything else None), notes=bool(flags.keys() & {"n", "d"})
        )
    elif first := next(nodes, None):
        _show(chain([first], nodes), flags, server)
    else:
        raise PbsError(1, "Server has no node list", "no pbs_mom has connected yet")


def _as_node(described: dict[str, Any]) -> _Node:
    return described["name"], dict(described["attributes"])


def _once_each(described: Iterable[dict[str, Any]]) -> Iterator[_Node]:
    """A node may have been named twice, as by its name and by a property."""
    return iter(dict(map(_as_node, described)).items())


def _show(nodes: Iterable[_Node], flags: dict[str, str], server: str) -> None:
    if "x" in flags:
        print("<Data>", end="")
        for name, attributes in nodes:
            print(qstat_xml_json.xml_element("Node", {"name": name, **attributes}), end="")
        print("</Data>")
    elif "F" in flags:
        before = qstat_xml_json.json_start(server, "nodes")
        for name, attributes in nodes:
            print(before, qstat_xml_json.json_member(name, attributes.items()), sep="", end="")
            before = ","
        print(end=qstat_xml_json.JSON_END)
    else:
        for name, attributes in nodes:
            lines = [f"     {key} = {value}" for key, value in attributes.items()]
            print(name, *lines, "", sep="\n")


def _check_together(flags: dict[str, str], names: list[str]) -> bool:
    """Returns whether the flags change nodes."""
    actions, notes = flags.keys() & set("ocr"), flags.keys() & set("NA")
    listings = flags.keys() & set("ldxF")
    changing = bool(actions or notes)
    if max(map(len, (actions, notes, listings))) > 1 or (changing and (listings or "a" in flags)):
        raise COMMAND.usage_error(f"-{' and -'.join(flags)} do not go together")
    if changing and not names:
        raise COMMAND.usage_error("name a node")
    if "n" in flags and (changing or listings - {"l", "d"}):
        raise COMMAND.usage_error("-n goes with -l")
    if flags.get("F", "json") != "json":
        raise COMMAND.usage_error(f"-F takes json, not {flags['F']!r}")
    return changing


def _change(session: Session, names: list[str], flags: dict[str, str]) -> None:
    operators = {"N": "=", "A": "+="}
    notes = flags.keys() & operators
    assignments = [("note", operators[it], plain_text(it, flags[it])) for it in notes]
    if flags.keys() & set("ocr"):
        assignments.append(("state", "=", "offline" if "o" in flags else "free"))
    request = {"type": "manage", "verb": "set", "kind": "node", "names": names}
    session.ask({**request, "assignments": assignments})


def _list(nodes: Iterable[_Node], wanted: str | None, *, notes: bool) -> None:
    for name, attributes in nodes:
        state = attributes["state"]
        comment = attributes.get("comment", "")
        if len(comment) > _LONGEST_LISTED_COMMENT:
            beginning = comment[:_LONGEST_LISTED_COMMENT].rsplit(" ", 1)[0]
            comment = f"{beginning} ... (see `pbsnodes {name}`)"
        note = "; ".join(filter(None, (attributes.get("note"), comment)))
        states = {"all", *state.split(","), *["active"] * ("jobs" in attributes)}
        if wanted in {*states, None if states & _OUT_OF_SERVICE else "up"}:
            print(f"{name:20} {state:26} {note}" if notes and note else f"{name:20} {state}")
