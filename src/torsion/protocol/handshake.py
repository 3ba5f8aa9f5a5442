"""The messages with which a host opens a TLS connection to the server.

The first message on a connection tells the server what the connection is for.
"""

from typing import Annotated

from msgspec import Meta

from torsion.model.node_maxima import MAX_SLOTS
from torsion.protocol.node_messages import Hello, NodeMessage

_Name = Annotated[str, Meta(max_length=256)]


class GetAuthority(NodeMessage, tag="introduce"):
    """A joining host asks for the CA's certificate, which it checks against its join token."""


class WrongAuthority(NodeMessage, tag="distrust"):
    """A host reports that it belongs to another CA, so that this server's admin learns of it."""

    name: _Name  # The host's own name.


class Join(NodeMessage, tag="enrol"):
    """`torsion join` asks the server to admit this host to the cluster. The reply is `Joined`."""

    secret: Annotated[bytes, Meta(max_length=64)]  # From the join token.
    name: _Name
    public_key: bytes  # The key for the server to certify, as PEM.
    submit_only: bool = False  # The host is a login host, and runs no jobs.
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] | None = None
    standby: bool = False  # The host is to be a standby server.


class ProxiedClient(NodeMessage, tag="relay"):
    """A host's daemon says that the rest of the connection comes from a local user's command."""

    uid: Annotated[int, Meta(ge=0, lt=2**32)]
    user: _Name | None  # None if the host could not find the user's name.
    why_not: Annotated[str, Meta(max_length=1024)] = ""  # Why the host could not find the name.
    temporary: bool = False  # A later look-up of the name may succeed.


Opening = GetAuthority | WrongAuthority | Join | ProxiedClient | Hello
