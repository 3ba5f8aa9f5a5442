"""The exchange with the server in which a host proves its join token and gets a certificate."""

import asyncio
import time
from contextlib import suppress

import msgspec

from torsion.pbs.errors import PbsError
from torsion.protocol.addresses import JoinToken
from torsion.protocol.connection import Connection
from torsion.protocol.handshake import GetAuthority, Join
from torsion.protocol.replies import Joined, Problem, Retry
from torsion.protocol.tls import certificates, tls_context

_JOIN_TIMEOUT_S = 30.0
_RETRY_PAUSE_S = 0.5
_decode_reply = msgspec.msgpack.Decoder(Joined | Problem | Retry).decode


class _OneReplyConnection(Connection):
    """A connection that waits for one reply."""

    def __init__(self) -> None:
        super().__init__()
        self.reply: asyncio.Future[Joined | Problem | Retry] = asyncio.Future()

    def received(self, payload: bytes) -> None:
        if not self.reply.done():
            self.reply.set_result(_decode_reply(payload))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.reply.done():
            self.reply.set_result(Retry("the connection was lost"))


async def request_to_join(token: JoinToken, request: Join) -> tuple[bytes, Joined]:
    """Tries the token's addresses until a server answers.

    It returns the CA's certificate and the server's reply.
    """
    give_up_at = time.monotonic() + _JOIN_TIMEOUT_S
    while True:
        failures: list[ConnectionError] = []
        for address in token.addresses:
            try:
                authority = await _fetch_authority(address, token.fingerprint)
                return authority, await _ask(address, authority, request)
            except ConnectionError as error:
                failures.append(error)
        all_are_wrong = all(isinstance(failure, tls_context.WrongServer) for failure in failures)
        if all_are_wrong or time.monotonic() > give_up_at:
            raise PbsError(1, "cannot join the cluster", "; ".join(map(str, failures)))
        await asyncio.sleep(_RETRY_PAUSE_S)


async def _fetch_authority(address: str, fingerprint: bytes) -> bytes:
    """Fetches the CA's certificate, and checks it against the token's fingerprint.

    The token's secret is then sent only to a server that proves that this CA certified it.
    """
    reply = await _ask(address, None, GetAuthority())
    with suppress(ValueError):
        if certificates.fingerprint(reply.authority) == fingerprint:
            return certificates.only_certificate(reply.authority)
    raise tls_context.WrongServer(f"{address}: its CA is not the one in the token")


async def _ask(address: str, authority: bytes | None, request: GetAuthority | Join) -> Joined:
    """Sends one request on a new connection. ConnectionError means that a retry may help."""
    context = tls_context.host_context(authority)
    connection = await tls_context.dial(address, context, _OneReplyConnection)
    connection.send(request)
    await asyncio.wait([connection.reply], timeout=tls_context.HANDSHAKE_WITHIN_S)
    reply = connection.reply.result() if connection.reply.done() else Retry("no answer")
    connection.abort()
    if isinstance(reply, Problem):
        raise PbsError(1, reply.text, reply.cause)
    if isinstance(reply, Retry):
        raise ConnectionError(f"{address}: {reply.cause}")
    return reply
