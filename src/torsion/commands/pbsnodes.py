"""pbsnodes: show nodes, and take them in and out of service."""

from torsion.client.thin import Session
from torsion.commands.command import Command
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "pbsnodes",
    "[NODE | :PROPERTY]...",
    "Shows nodes, or takes them in and out of service.",
    {
        "a": ("", "show all nodes (the default)"),
        "l": ("", "list nodes that are down or offline, or in a given state, or all"),
        "n": ("", "with -l, show notes and reasons too"),
        "o": ("", "mark nodes offline: their jobs go on, and no new ones start"),
        "c": ("", "clear the offline mark"),
        "N": ("NOTE", "set the nodes' note; an empty one clears it"),
    },
    unsupported="AdmpqrsxF",
)
_OUT_OF_SERVICE = {"down", "offline"}
_STATES = ("all", "up", "free", "job-exclusive", *_OUT_OF_SERVICE)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    """Like TORQUE's, it exits 1 for every kind of failure."""
    try:
        options, names = COMMAND.parse(words)
        _act(dict(options), names)
    except PbsError as error:
        raise PbsError(1, error.text, error.cause) from None
    return 0


def _act(flags: dict[str, str], names: list[str]) -> None:
    changing = flags.keys() & set("ocN")
    if (changing and flags.keys() - changing) or {"o", "c"} <= changing:
        raise COMMAND.usage_error(f"-{' and -'.join(flags)} do not go together")
    if changing and not names:
        raise COMMAND.usage_error("name a node")
    if "n" in flags and "l" not in flags:
        raise COMMAND.usage_error("-n goes with -l")
    state = names.pop(0) if "l" in flags and names and names[0] in _STATES else None
    session = Session()
    reply = session.ask({"type": "describe", "kind": "node", "names": names})
    nodes = {node["name"]: dict(node["attributes"]) for node in reply["objects"]}
    for warning in () if changing else reply["warnings"]:
        COMMAND.say(f"warning: {warning}")
    if changing:
        _change(session, list(nodes), flags)
    elif "l" in flags:
        _list(nodes, state or ("all" if names else None), notes="n" in flags)
    elif not nodes:
        raise PbsError(1, "Server has no node list", "no pbs_mom has connected yet")
    else:
        for name, attributes in nodes.items():
            lines = [f"     {key} = {value}" for key, value in attributes.items()]
            print(name, *lines, "", sep="\n")


def _change(session: Session, names: list[str], flags: dict[str, str]) -> None:
    assignments = [("note", "=", flags["N"])] if "N" in flags else []
    if "o" in flags or "c" in flags:
        assignments.append(("state", "=", "offline" if "o" in flags else "free"))
    request = {"type": "manage", "verb": "set", "kind": "node", "names": names}
    session.ask({**request, "assignments": assignments})


def _list(nodes: dict[str, dict[str, str]], wanted: str | None, *, notes: bool) -> None:
    for name, attributes in nodes.items():
        state, note = (
            attributes["state"],
            "; ".join(attributes[it] for it in ("note", "comment") if it in attributes),
        )
        states = set(state.split(","))
        out = bool(states & _OUT_OF_SERVICE)
        if wanted in {"all", *states, None if out else "up"}:
            print(f"{name:20} {state:26} {note}" if notes and note else f"{name:20} {state}")
