"""Fetches the nodes' attributes for pbsnodes and qmgr, one page at a time.

The server makes the attributes, in `torsion.server.queries.server_queue_node_attributes`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torsion.client.session import Session

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import AttributesPageDict, ObjectAttributesDict
    from torsion.protocol.request_dicts import GetAttributesDict


def fetch_nodes(
    session: Session, names: list[str], attributes: list[str]
) -> tuple[Iterator[ObjectAttributesDict], list[str]]:
    """Returns the nodes and the server's warnings. An empty list of names means all the nodes."""
    request: GetAttributesDict = {
        "type": "describe",
        "kind": "node",
        "names": names,
        "attributes": attributes,
        "resume": None if names else "",
    }
    first_page: AttributesPageDict = session.ask(request)

    def nodes() -> Iterator[ObjectAttributesDict]:
        yield from first_page["objects"]
        if first_page["resume"] is not None:
            for page in session.pages(request | {"resume": first_page["resume"]}):
                yield from page["objects"]

    return nodes(), first_page["warnings"]
