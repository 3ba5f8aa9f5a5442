"""The routes that list, show and drain nodes."""

from typing import Annotated

from litestar import get, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter
from msgspec import Meta, Struct

from torsion.protocol import api_types
from torsion.web.routes.parameters import BLOCKING, WITH_BODY, Client, Cursor


class NodePage(Struct):
    """One page of nodes. Its cursor is a position in the list of all nodes."""

    items: list[api_types.Node]
    next: int | None


class NodeChoice(Struct, forbid_unknown_fields=True):
    """The nodes to change together."""

    nodes: Annotated[list[str], Meta(min_length=1)]


class DrainRequest(NodeChoice, forbid_unknown_fields=True):
    """The nodes to drain, and why."""

    note: str = ""


@get("/nodes", **BLOCKING)
def list_nodes(
    client: Client,
    limit: Annotated[int, QueryParameter(ge=1, le=10_000)] = 1000,
    cursor: Cursor = None,
) -> NodePage:
    """Lists the nodes in order of name."""
    first = cursor or 0
    nodes = client.nodes(first=first, limit=limit + 1)
    return NodePage(nodes[:limit], first + limit if len(nodes) > limit else None)


@get("/nodes/{name:str}", **BLOCKING)
def get_node(client: Client, name: FromPath[str]) -> api_types.NodeDetails:
    """Returns a node with its jobs, their ends and its health."""
    return client.node(name)


@post("/nodes/{name:str}/drain", status_code=204, **BLOCKING)
def drain_node(client: Client, name: FromPath[str], note: FromQuery[str] = "") -> None:
    """Keeps new jobs off a node, and lets its running jobs go on. Only operators may do this."""
    client.drain(name, note)


@post("/nodes/{name:str}/undrain", status_code=204, **BLOCKING)
def undrain_node(client: Client, name: FromPath[str]) -> None:
    """Returns a drained node to service. Only operators may do this."""
    client.undrain(name)


@post("/drain", status_code=204, **WITH_BODY)
def drain_nodes(client: Client, data: JSONBody[DrainRequest]) -> None:
    """Drains several nodes. If a name is unknown, none is drained."""
    client.drain(data.nodes, data.note)


@post("/undrain", status_code=204, **WITH_BODY)
def undrain_nodes(client: Client, data: JSONBody[NodeChoice]) -> None:
    """Returns several nodes to service."""
    client.undrain(data.nodes)


HANDLERS = [list_nodes, get_node, drain_node, undrain_node, drain_nodes, undrain_nodes]
