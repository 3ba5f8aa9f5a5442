"""pbsnodes: show nodes, and take them in and out of service."""

from collections.abc import Iterable, Iterator
from itertools import chain

from torsion.client.session import Session
from torsion.client.submit.option_values import plain_text
from torsion.commands.common.command import Command
from torsion.commands.pbs.fetch_nodes import fetch_nodes
from torsion.commands.pbs.formats import qstat_xml_json
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "pbsnodes",
    "[NODE | :PROPERTY]...",
    "Shows nodes, or takes them in and out of service.",
    {
        "a": ("", "show all nodes (the default)"),
        "l": ("", "list the nodes that are down or offline, or those in a given state, or `all`"),
        "n": ("", "list nodes with their notes, and the reasons for their states"),
        "o": ("", "mark nodes offline: their jobs keep running, and no new ones start"),
        "c": ("", "clear the offline mark"),
        "r": ("", "the same as -c, because a node itself reports whether it is down"),
        "N": ("NOTE", "set the nodes' note; an empty NOTE clears it"),
        "A": ("NOTE", "add to the nodes' note"),
        "x": ("", "show the nodes as XML"),
        "F": ("json", "show the nodes as JSON"),
        "d": ("", "the same as -n"),
        "q": ("", "print no errors or warnings"),
        "s": ("SERVER", "check that SERVER is the cluster's server"),
    },
    {"m": "nodes' power is not managed", "p": "use `qmgr -c 'delete node NAME'`"},
)
_OUT_OF_SERVICE = {"down", "offline"}
_MAX_LISTED_COMMENT_LENGTH = 140
# The words that -l takes for a state, and not for a node's name.
_STATE_WORDS = (
    "active",
    "all",
    "busy",
    "down",
    "free",
    "job-exclusive",
    "job-sharing",
    "offline",
    "reserve",
    "state-unknown",
    "time-shared",
    "unknown",
    "up",
)
_STATE_FLAGS = set("ocr")
_NOTE_FLAGS = set("NA")
_LAYOUT_FLAGS = set("ldxF")

_Node = tuple[str, dict[str, str]]  # A node's name and its attributes.


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    """Like TORQUE's pbsnodes, it exits 1 for every kind of failure."""
    flags: dict[str, str] = {}
    try:
        flags, names = COMMAND.parse_flags(words)
        _check_flags(flags, names)
        _show_or_change(flags, names)
    except PbsError as error:
        if "q" in flags:
            return 1
        raise PbsError(1, error.text, error.cause) from None
    return 0


def _changes_nodes(flags: dict[str, str]) -> bool:
    return bool(flags.keys() & (_STATE_FLAGS | _NOTE_FLAGS))


def _check_flags(flags: dict[str, str], names: list[str]) -> None:
    changing = _changes_nodes(flags)
    layouts = flags.keys() & _LAYOUT_FLAGS
    two_of_a_kind = any(
        len(flags.keys() & kind) > 1 for kind in (_STATE_FLAGS, _NOTE_FLAGS, _LAYOUT_FLAGS)
    )
    if two_of_a_kind or (changing and (layouts or "a" in flags)):
        raise COMMAND.usage_error(f"-{' and -'.join(flags)} do not go together")
    if changing and not names:
        raise COMMAND.usage_error("name a node")
    if "n" in flags and (changing or layouts - {"l", "d"}):
        raise COMMAND.usage_error("-n goes with -l")
    if flags.get("F", "json") != "json":
        raise COMMAND.usage_error(f"-F takes json, not {flags['F']!r}")


def _show_or_change(flags: dict[str, str], names: list[str]) -> None:
    wanted_state = None
    if "l" in flags and names and names[0] in _STATE_WORDS:
        wanted_state, *names = names
    session = Session()
    server = _server_name(session, flags.get("s", "")) if "s" in flags or "F" in flags else ""
    nodes, warnings = _fetch(session, names)
    if _changes_nodes(flags):
        _change(session, [name for name, _ in nodes], flags)
        return
    if "q" not in flags:
        for warning in warnings:
            COMMAND.warn(warning)
    if flags.keys() & set("ldn"):
        if wanted_state is None and (names or "l" not in flags):
            wanted_state = "all"
        _print_list(nodes, wanted_state, with_notes="n" in flags or "d" in flags)
    elif first := next(nodes, None):
        _print_attributes(chain([first], nodes), flags, server)
    else:
        raise PbsError(1, "Server has no node list", "no pbs_mom has connected yet")


def _server_name(session: Session, given_name: str) -> str:
    """Returns the server's name. The server refuses a given name that is not its own."""
    # Asking for one attribute spares the server from counting all the jobs.
    reply = session.ask(
        {"type": "describe", "kind": "server", "names": [given_name], "attributes": ["scheduling"]}
    )
    name: str = reply["objects"][0]["name"]
    return name


def _fetch(session: Session, names: list[str]) -> tuple[Iterator[_Node], list[str]]:
    """Returns the nodes and the server's warnings."""
    objects, warnings = fetch_nodes(session, names, [])
    nodes = ((node["name"], dict(node["attributes"])) for node in objects)
    if names:
        # A node may have been named twice, such as by its name and by a property.
        return iter(dict(nodes).items()), warnings
    return nodes, warnings


def _change(session: Session, names: list[str], flags: dict[str, str]) -> None:
    assignments = []
    if "N" in flags:
        assignments.append(("note", "=", plain_text("N", flags["N"])))
    if "A" in flags:
        assignments.append(("note", "+=", plain_text("A", flags["A"])))
    if flags.keys() & _STATE_FLAGS:
        assignments.append(("state", "=", "offline" if "o" in flags else "free"))
    session.ask(
        {
            "type": "manage",
            "verb": "set",
            "kind": "node",
            "names": names,
            "assignments": assignments,
        }
    )


def _print_attributes(nodes: Iterable[_Node], flags: dict[str, str], server: str) -> None:
    if "x" in flags:
        print("<Data>", end="")
        for name, attributes in nodes:
            print(qstat_xml_json.xml_element("Node", {"name": name, **attributes}), end="")
        print("</Data>")
    elif "F" in flags:
        before_node = qstat_xml_json.json_start(server, "nodes")
        for name, attributes in nodes:
            print(before_node + qstat_xml_json.json_member(name, attributes.items()), end="")
            before_node = ","
        print(qstat_xml_json.JSON_END, end="")
    else:
        for name, attributes in nodes:
            lines = [f"     {key} = {value}" for key, value in attributes.items()]
            print(name, *lines, "", sep="\n")


def _print_list(nodes: Iterable[_Node], wanted_state: str | None, *, with_notes: bool) -> None:
    """Prints a line for each node in the wanted state. None means out of service."""
    for name, attributes in nodes:
        if not _is_in_state(attributes, wanted_state):
            continue
        state = attributes["state"]
        note = _listed_note(name, attributes) if with_notes else ""
        print(f"{name:20} {state:26} {note}" if note else f"{name:20} {state}")


def _is_in_state(attributes: dict[str, str], wanted_state: str | None) -> bool:
    states = set(attributes["state"].split(","))
    match wanted_state:
        case "all":
            return True
        case "active":
            return "jobs" in attributes
        case "up":
            return states.isdisjoint(_OUT_OF_SERVICE)
        case None:
            return not states.isdisjoint(_OUT_OF_SERVICE)
    return wanted_state in states


def _listed_note(name: str, attributes: dict[str, str]) -> str:
    """The admin's note on a node, followed by the server's comment, which may be shortened."""
    comment = attributes.get("comment", "")
    if len(comment) > _MAX_LISTED_COMMENT_LENGTH:
        beginning = comment[:_MAX_LISTED_COMMENT_LENGTH].rsplit(" ", 1)[0]
        comment = f"{beginning} ... (see `pbsnodes {name}`)"
    return "; ".join(filter(None, (attributes.get("note"), comment)))
