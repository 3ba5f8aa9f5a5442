"""The Python API's connection to the server."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import msgpack

from torsion.client.session import Session
from torsion.pbs.errors import PbsError
from torsion.protocol.framing import OLDEST_PROTOCOL, frame
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import PagedRequestDict, RequestDict


class Ask(Protocol):
    """Sends a request, and returns the server's reply. A refusal raises PbsError."""

    def __call__(self, request: "RequestDict", request_id: bytes = b"", /) -> Any: ...


def pages(ask: Ask, request: "PagedRequestDict") -> Iterator[Any]:
    """Yields the replies to a request whose answer comes in pages."""
    while True:
        page = ask(request)
        yield page
        if page["resume"] is None:
            return
        request["resume"] = page["resume"]


class ApiSession(Session):
    """A session that can carry an API token, and uses msgspec, which is fast for long messages."""

    def __init__(
        self, state_dir: StateDirectory, patience_s: float | None, token: bytes | None
    ) -> None:
        super().__init__(state_dir, patience_s)
        self._token = token
        self.pid = os.getpid()  # A forked child must not share the connection.

    def ask(self, request: "RequestDict", request_id: bytes = b"") -> Any:
        """A `request_id` that the server has seen before gets the answer that it got then."""
        try:
            return self._await_reply(self._encode(request, request_id), sent=False)
        except PbsError:
            raise
        except BaseException:
            self.close()  # Otherwise the next request would get this one's reply.
            raise

    def _encode(self, request: Mapping[str, object], request_id: bytes = b"") -> bytes:
        envelope = (OLDEST_PROTOCOL, request_id or os.urandom(16), request, self._token)
        return frame(msgpack.encode(envelope))

    def _decode(self, payload: bytes) -> dict[str, Any]:
        return msgpack.decode(payload, type=dict[str, Any])
