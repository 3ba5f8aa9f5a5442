"""A program's connection to the server: as a command's, but quick with long messages."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from torsion.client.session import Session
from torsion.pbs.errors import PbsError
from torsion.protocol.framing import OLDEST_PROTOCOL, frame
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import RequestDict


class ApiSession(Session):
    def __init__(self, home: StateDirectory, patience_s: float | None, token: bytes | None) -> None:
        super().__init__(home, patience_s)
        self._token = token
        self.pid = os.getpid()

    def ask(self, request: "RequestDict", request_id: bytes = b"") -> Any:
        try:
            return self._complete(self._enveloped(request, request_id), sent=False)
        except PbsError:
            raise
        except BaseException:
            self.close()  # Or the next request would get this one's reply.
            raise

    def _enveloped(self, request: Mapping[str, object], request_id: bytes = b"") -> bytes:
        envelope = (OLDEST_PROTOCOL, request_id or os.urandom(16), request, self._token)
        return frame(msgpack.encode(envelope))

    def _unpacked(self, payload: bytes) -> dict[str, Any]:
        return msgpack.decode(payload, type=dict[str, Any])
