"""TLS between hosts and the server. Certificates say who is who; names and addresses do not."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torsion.protocol.addresses import SERVER_NAME, parse_address
from torsion.protocol.connection import Connection, IdleConnection
from torsion.protocol.tls.server_certificates import NO_CHECK_TIME, ServerCertificate

# In the certificate of a server that acts as a client. No host's name can have a space.
PEER_NAME = "another server"
HANDSHAKE_WITHIN_S = 10.0
# A restarted server has thousands of handshakes to do, and one that is given up is wasted.
_TURN_WITHIN_S = 40.0
_CONNECT_WITHIN_S = 3.0
_DEAD_AFTER_S = 60
_STAGGER_S, _AGAIN_S = 0.25, 1.0

Dialled = TypeVar("Dialled", bound=Connection)
# It returns why a certificate from the cluster's CA does not count, or nothing if it does.
Check = Callable[[ServerCertificate], str]


class WrongServer(ConnectionError):
    """Something answered, but it is not this cluster's server."""


def server_context(authority: bytes, identity_path: str) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, authority, identity_path)
    context.verify_mode = ssl.CERT_OPTIONAL  # A host that is joining has none yet.
    context.num_tickets = 0
    return context


def host_context(authority: bytes | None, identity_path: str | None = None) -> ssl.SSLContext:
    """Without the CA's certificate it trusts anyone, which is good only for fetching that."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, authority, identity_path)
    if authority is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def dial_any(
    addresses: Sequence[str],
    context: ssl.SSLContext,
    on_failure: Callable[[str, ConnectionError], None],
    check: Check | None = None,
) -> tuple[str, Connection] | None:
    """The first that completes a handshake. None once each has failed.

    A frozen server never answers, so meanwhile the others are tried, again and again.
    """
    unfailed, found = set(addresses), asyncio.get_running_loop().create_future()

    async def keep_trying(address: str, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while not found.done():
            try:
                parked = await dial(address, context, IdleConnection, _TURN_WITHIN_S, check)
            except ConnectionError as error:
                on_failure(address, error)
                unfailed.discard(address)
                if not unfailed and not found.done():
                    found.set_result(None)
                await asyncio.sleep(_AGAIN_S)
            else:
                if found.done():
                    parked.abort()
                else:
                    found.set_result((address, parked))

    tries = [
        asyncio.create_task(keep_trying(it, min(1, place * _STAGGER_S)))
        for place, it in enumerate(addresses)
    ]
    try:
        return cast(tuple[str, Connection] | None, await found)
    finally:
        for task in tries:
            task.cancel()


def tune(connected: Any) -> None:
    """A connection whose other end has vanished must not stay open for ever."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_AFTER_S // 3)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _DEAD_AFTER_S // 12)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_AFTER_S * 1000)


async def dial(
    address: str,
    context: ssl.SSLContext,
    factory: Callable[[], Dialled],
    patience_s: float = HANDSHAKE_WITHIN_S,
    check: Check | None = None,
) -> Dialled:
    """Raises ConnectionError, whose text says why."""
    try:
        connected = await _connect(*parse_address(address))
        transport, connection = await asyncio.get_running_loop().create_connection(
            factory,
            sock=connected,
            ssl=context,
            server_hostname=SERVER_NAME,
            ssl_handshake_timeout=patience_s,
        )
    except OSError as error:
        kind = WrongServer if isinstance(error, ssl.SSLCertVerificationError) else ConnectionError
        raise kind(f"{address}: {describe(error)}") from None
    if check:
        certificate = transport.get_extra_info("peercert")
        if cause := check(ServerCertificate.of(certificate)) if certificate else "it hung up":
            connection.abort()
            raise ConnectionError(f"{address}: {cause}")
    return connection


def describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not from this cluster's CA ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({(error.reason or str(error)).replace('_', ' ').lower()})"
    if isinstance(error, TimeoutError):
        return "no answer"
    return error.strerror or str(error) or "the connection was closed"


async def _connect(host: str, port: int) -> socket.socket:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(_CONNECT_WITHIN_S):
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for tried, (family, _, _, _, target) in enumerate(found, 1):
        candidate = socket.socket(family)
        try:
            candidate.setblocking(False)
            async with asyncio.timeout(_CONNECT_WITHIN_S):
                await loop.sock_connect(candidate, target)
            tune(candidate)
        except BaseException as error:
            candidate.close()
            if tried == len(found) or not isinstance(error, OSError):
                raise
        else:
            return candidate
    raise ConnectionError("the name has no address")


def _context(side: int, authority: bytes | None, identity_path: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= NO_CHECK_TIME
    if authority:
        context.load_verify_locations(cadata=authority.decode())
    if identity_path:
        context.load_cert_chain(identity_path)
    return context
