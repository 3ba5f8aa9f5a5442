"""The first message on a TLS connection to the server, which says what the connection is for."""

from typing import Annotated

from msgspec import Meta

from torsion.model.node_maxima import MOST_SLOTS
from torsion.protocol.node_messages import Hello, NodeMessage

_Short = Annotated[str, Meta(max_length=256)]


class GetAuthority(NodeMessage, tag="introduce"):
    """Asks for the CA's certificate, for the host to check against its token."""


class WrongAuthority(NodeMessage, tag="distrust"):
    """From a host that belongs to another CA, so that the admin here learns of it too."""

    name: _Short


class Join(NodeMessage, tag="enrol"):
    secret: Annotated[bytes, Meta(max_length=64)]
    name: _Short
    public_key: bytes
    submit_only: bool = False
    slots: Annotated[int, Meta(ge=1, le=MOST_SLOTS)] | None = None
    standby: bool = False


class ProxiedClient(NodeMessage, tag="relay"):
    """What follows is from a command that this user runs on the host."""

    uid: Annotated[int, Meta(ge=0, lt=2**32)]
    user: _Short | None  # None if the host cannot tell.
    why_not: Annotated[str, Meta(max_length=1024)] = ""
    temporary: bool = False


Opening = GetAuthority | WrongAuthority | Join | ProxiedClient | Hello
