"""Making TLS contexts, and connecting to the server with them.

A certificate alone says who a peer is. DNS names and addresses decide nothing.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torsion.protocol.addresses import SERVER_NAME, parse_address
from torsion.protocol.connection import Connection, IdleConnection
from torsion.protocol.tls.server_certificates import NO_CHECK_TIME, ServerCertificate

# The name in the certificate that a server uses as a client. No host can have this name, because
# a host's name cannot contain a space.
PEER_NAME = "another server"
HANDSHAKE_WITHIN_S = 10.0
# `dial_any` waits longer. A restarted server has thousands of handshakes to do, and its work on a
# handshake is wasted if the host gives up.
_BUSY_HANDSHAKE_TIMEOUT_S = 40.0
_CONNECT_TIMEOUT_S = 3.0
_DEAD_PEER_TIMEOUT_S = 60
# `dial_any` starts on each address a little later than on the one before.
_STAGGER_S = 0.25
_MAX_STAGGER_S = 1.0
_REDIAL_AFTER_S = 1.0

ConnectionType = TypeVar("ConnectionType", bound=Connection)
# Returns why a certificate from the cluster's CA is refused, or an empty string to accept it.
CertificateCheck = Callable[[ServerCertificate], str]


class WrongServer(ConnectionError):
    """Something answered at the address, but it is not this cluster's server."""


def server_context(authority: bytes, identity_path: str) -> ssl.SSLContext:
    """Returns the context with which the server accepts connections from hosts."""
    context = _new_context(ssl.PROTOCOL_TLS_SERVER, authority, identity_path)
    context.verify_mode = ssl.CERT_OPTIONAL  # A host that is joining has no certificate yet.
    context.num_tickets = 0
    return context


def host_context(authority: bytes | None, identity_path: str | None = None) -> ssl.SSLContext:
    """Returns the context with which a host connects to the server.

    Without `authority` the context trusts any server, so use it only to fetch the CA's certificate.
    """
    context = _new_context(ssl.PROTOCOL_TLS_CLIENT, authority, identity_path)
    if authority is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


async def dial_any(
    addresses: Sequence[str],
    context: ssl.SSLContext,
    on_failure: Callable[[str, ConnectionError], None],
    check: CertificateCheck | None = None,
) -> tuple[str, Connection] | None:
    """Dials all the addresses, and returns the first that answers, with its connection.

    Returns None once every address has failed. A frozen server neither answers nor fails for a
    long time, so an address that has failed is tried again while any other is still undecided.
    """
    undecided = set(addresses)
    result: asyncio.Future[tuple[str, Connection] | None]
    result = asyncio.get_running_loop().create_future()

    async def keep_dialling(address: str, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while not result.done():
            try:
                connection = await dial(
                    address, context, IdleConnection, _BUSY_HANDSHAKE_TIMEOUT_S, check
                )
            except ConnectionError as error:
                on_failure(address, error)
                undecided.discard(address)
                if not undecided and not result.done():
                    result.set_result(None)
                await asyncio.sleep(_REDIAL_AFTER_S)
            else:
                if result.done():
                    connection.abort()
                else:
                    result.set_result((address, connection))

    tasks = []
    for index, address in enumerate(addresses):
        delay_s = min(_MAX_STAGGER_S, index * _STAGGER_S)
        tasks.append(asyncio.create_task(keep_dialling(address, delay_s)))
    try:
        return await result
    finally:
        for task in tasks:
            task.cancel()


def tune(connected: Any) -> None:
    """Makes a TCP socket send without delay, and close by itself if its peer vanishes."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_PEER_TIMEOUT_S // 3)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _DEAD_PEER_TIMEOUT_S // 12)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_TIMEOUT_S * 1000)


async def dial(
    address: str,
    context: ssl.SSLContext,
    factory: Callable[[], ConnectionType],
    handshake_timeout_s: float = HANDSHAKE_WITHIN_S,
    check: CertificateCheck | None = None,
) -> ConnectionType:
    """Connects to the server at one address. Raises ConnectionError, whose text gives the cause."""
    try:
        connected = await _connect_tcp(*parse_address(address))
        transport, connection = await asyncio.get_running_loop().create_connection(
            factory,
            sock=connected,
            ssl=context,
            server_hostname=SERVER_NAME,
            ssl_handshake_timeout=handshake_timeout_s,
        )
    except ssl.SSLCertVerificationError as error:
        raise WrongServer(f"{address}: {describe(error)}") from None
    except OSError as error:
        raise ConnectionError(f"{address}: {describe(error)}") from None
    if check:
        certificate = transport.get_extra_info("peercert")
        cause = check(ServerCertificate.of(certificate)) if certificate else "it hung up"
        if cause:
            connection.abort()
            raise ConnectionError(f"{address}: {cause}")
    return connection


def describe(error: OSError) -> str:
    """Returns a short explanation of why a connection or a handshake failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not from this cluster's CA ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        reason = error.reason or str(error)
        return f"TLS failed ({reason.replace('_', ' ').lower()})"
    if isinstance(error, TimeoutError):
        return "no answer"
    return error.strerror or str(error) or "the connection was closed"


async def _connect_tcp(host: str, port: int) -> socket.socket:
    """Tries each of the host's IP addresses in turn, and raises the last error if all fail."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        resolved = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for attempt, (family, _, _, _, target) in enumerate(resolved, 1):
        candidate = socket.socket(family)
        try:
            candidate.setblocking(False)
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await loop.sock_connect(candidate, target)
            tune(candidate)
        except BaseException as error:
            candidate.close()
            if attempt == len(resolved) or not isinstance(error, OSError):
                raise
        else:
            return candidate
    raise ConnectionError("the name has no address")


def _new_context(side: int, authority: bytes | None, identity_path: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= NO_CHECK_TIME
    if authority:
        context.load_verify_locations(cadata=authority.decode())
    if identity_path:
        context.load_cert_chain(identity_path)
    return context
