"""Draining nodes and returning them to service, with a note that lasts as long as the drain.

A node may have a note already, such as "rack 7". A drain then makes it "rack 7; drained: REASON",
and its end makes it "rack 7" again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torsion.pbs import errors
from torsion.protocol.api_types import Node

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import ManageDict

_MARK = "; drained"
# The server makes each request's changes in one go, so a request must stay small.
_NODES_PER_REQUEST = 250


def drain_requests(nodes: Iterable[Node], reason: str) -> list["ManageDict"]:
    """Raises PbsError if a note would be too long, before any node has been changed."""
    # This import is late because it would slow the start of every program that uses the API.
    from torsion.pbs import attribute_types

    notes = {node.name: _note_for_drain(node, reason) for node in nodes}
    try:
        for note in set(notes.values()):
            attribute_types.line(note)
    except ValueError as error:
        raise errors.UsageError("the note cannot be kept", str(error)) from None
    return list(_requests("offline", notes))


def undrain_requests(nodes: Iterable[Node]) -> list["ManageDict"]:
    return list(_requests("free", {node.name: _lasting_note(node) for node in nodes}))


def _note_for_drain(node: Node, reason: str) -> str:
    if node.state == "offline" and not reason:
        return node.note
    if lasting := _lasting_note(node):
        return f"{lasting}{_MARK}: {reason}" if reason else f"{lasting}{_MARK}"
    return reason


def _lasting_note(node: Node) -> str:
    """Returns the part of a node's note that is not about a drain."""
    lasting, mark, _ = node.note.partition(_MARK)
    return lasting if mark or node.state != "offline" else ""


def _requests(state: str, notes: dict[str, str]) -> Iterator["ManageDict"]:
    names_by_note = defaultdict(list)
    for name, note in notes.items():
        names_by_note[note].append(name)
    for note, names in names_by_note.items():
        for start in range(0, len(names), _NODES_PER_REQUEST):
            yield {
                "type": "manage",
                "verb": "set",
                "kind": "node",
                "names": names[start : start + _NODES_PER_REQUEST],
                "assignments": [("state", "=", state), ("note", "=", note)],
            }
