"""The nodes as pbsnodes and qmgr show them, a page at a time."""

from collections.abc import Iterator
from typing import Any

from torsion.client.session import Session


def described_nodes(
    session: Session, names: list[str], attributes: list[str]
) -> tuple[Iterator[dict[str, Any]], list[str]]:
    """Returns the nodes and the server's warnings. With no names, it is all the nodes."""
    request = {"type": "describe", "kind": "node", "names": names, "attributes": attributes}
    first_page = session.ask({**request, "resume": None if names else ""})

    def nodes() -> Iterator[dict[str, Any]]:
        yield from first_page["objects"]
        if first_page["resume"] is not None:
            for page in session.pages({**request, "resume": first_page["resume"]}):
                yield from page["objects"]

    return nodes(), first_page["warnings"]
