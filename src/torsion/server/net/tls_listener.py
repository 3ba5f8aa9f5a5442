"""The one TCP port of a shared cluster, where hosts connect, join, and get new certificates."""

import asyncio
import logging
import socket
import ssl
import time
from contextlib import suppress
from typing import assert_never
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from torsion.daemon import listen_addresses
from torsion.pbs.escaping import one_line
from torsion.protocol.connection import Connection
from torsion.protocol.handshake import GetAuthority, Join, Opening, ProxiedClient, WrongAuthority
from torsion.protocol.node_messages import Hello, Refuse, Renewal
from torsion.protocol.replies import Joined, Reply, Retry
from torsion.protocol.tls import certificates, tls_context
from torsion.protocol.tls.server_certificates import ServerCertificate
from torsion.rules.events import CertificateIdentity, HostRefused, JoinRequested
from torsion.rules.nodes import join_cluster
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.authentication import Origin, host_refusal
from torsion.server.net.client_connections import ClientConnection, ClientConnections
from torsion.server.net.identity_files import IdentityFile, PeersFile, certify_own_node
from torsion.server.net.node_connections import NodeConnection, NodeConnections
from torsion.state_directory import StateDirectory
from torsion.store.location import PostgresLocation

log = logging.getLogger(__name__)

# The limit on the first message from a peer that has no certificate.
_MAX_ANONYMOUS_MESSAGE_BYTES = 16 * 1024
_MAX_NEW_CONNECTIONS = 256
_FIRST_MESSAGE_TIMEOUT_S = 10.0
# A new connection is not evicted for this long. Cutting handshakes short wastes their work, and
# if many real hosts connected at once, none of them would get through.
_EVICTION_GRACE_S = 4.0
_SERVER_ID_ON_SQLITE = "sqlite"
_decode_first_message = msgspec.msgpack.Decoder(Opening).decode


class _NewConnection(Connection):
    """A connection whose purpose is not known until its first message arrives."""

    def __init__(self, listener: "TlsListener", address: str) -> None:
        super().__init__()
        self._listener = listener
        self.address = address
        self.done = asyncio.Event()  # It is set when the connection is handed over or lost.
        self._has_first_message = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if not self.certificate:
            self._reader.max_frame_bytes = _MAX_ANONYMOUS_MESSAGE_BYTES

    def connection_lost(self, error: Exception | None) -> None:
        self.done.set()

    def received(self, payload: bytes) -> None:
        if not self._has_first_message:
            self._has_first_message = True
            self._listener.handle_first_message(self, payload)

    def garbled(self, cause: str) -> None:
        self._listener.note_refusal(self.address, "it does not speak Torsion's protocol")
        self.abort()

    def hand_over(self, successor: Connection) -> None:
        self.done.set()
        super().hand_over(successor)

    def send_and_close(self, message: object) -> None:
        self.send(message)
        self.close()


class TlsListener:
    """Accepts TLS connections, and hands each one over as a node's or a relayed client's."""

    def __init__(
        self,
        state_dir: StateDirectory,
        pipeline: Pipeline,
        clients: ClientConnections,
        nodes: NodeConnections,
        store_url: str,
    ) -> None:
        """`store_url` is what a standby server is told when it joins."""
        self._store_url = store_url
        self._pipeline = pipeline
        self._clients = clients
        self._nodes = nodes
        self._authority = certificates.Authority(pipeline.store.authority())
        location = PostgresLocation.of(state_dir)
        self._identity = IdentityFile(
            state_dir.server_identity,
            location.id if location else _SERVER_ID_ON_SQLITE,
            certificates.Authority.server_identity,
        )
        self._identity.renew_if_due(self._authority)
        certify_own_node(state_dir, self._authority)
        self._peers_file = PeersFile(state_dir) if location else None
        # The clients that other servers relay, each with that server's certificate.
        self._relayed_by_servers: WeakKeyDictionary[ClientConnection, ServerCertificate] = (
            WeakKeyDictionary()
        )
        self._public_keys: WeakKeyDictionary[NodeConnection, bytes] = WeakKeyDictionary()
        self._ssl_context = self._new_ssl_context()
        address = listen_addresses.stored_address(state_dir)
        self._socket = listen_addresses.listen(address)
        self.join_directions = (listen_addresses.advertised(address), self._authority.fingerprint)

    def close(self) -> None:
        self._socket.close()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        # The task of each new connection, with the time at which the connection came.
        handshakes: dict[asyncio.Task[None], float] = {}
        try:
            while True:
                try:
                    accepted, (address, *_) = await loop.sock_accept(self._socket)
                except OSError as error:
                    log.warning("cannot accept a connection: %s", error)
                    await asyncio.sleep(1)
                    continue
                await _evict_until_below_limit(handshakes)
                task = loop.create_task(self._handshake(accepted, address.removeprefix("::ffff:")))
                handshakes[task] = time.monotonic()
                task.add_done_callback(handshakes.pop)
        finally:
            for task in list(handshakes):
                task.cancel()

    async def _handshake(self, accepted: socket.socket, address: str) -> None:
        """Does the TLS handshake, and closes the connection if it is not handed over in time."""
        connection = _NewConnection(self, address)
        try:
            tls_context.tune(accepted)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self._ssl_context,
                ssl_handshake_timeout=tls_context.HANDSHAKE_WITHIN_S,
            )
        except ssl.SSLError as error:
            # A host that does not know this CA connects again at once, to give its name.
            if error.reason != "TLSV1_ALERT_UNKNOWN_CA":
                self.note_refusal(address, tls_context.describe(error))
            return
        except OSError:
            accepted.close()
            return
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_MESSAGE_TIMEOUT_S):
                    await connection.done.wait()
        finally:
            if not connection.done.is_set():
                connection.abort()

    def handle_first_message(self, connection: _NewConnection, payload: bytes) -> None:
        message: Opening = _decode_first_message(payload)
        match message:
            case GetAuthority():
                connection.send_and_close(Joined(authority=self._authority.certificate))
            case WrongAuthority():
                self._note_wrong_authority(connection.address, message.name)
                connection.close()
            case Join():
                self._join(connection, message)
            case Hello() | ProxiedClient():
                self._admit(connection, message, payload)
            case _:
                assert_never(message)

    def note_refusal(self, address: str, cause: str) -> None:
        """Records that a peer was refused whose name is not known."""
        self._pipeline.apply(HostRefused(address, address, cause))

    def _note_wrong_authority(self, address: str, name: str) -> None:
        # A host that is known to have the replaced CA is already reported under its own name.
        host = self._pipeline.engine.cluster.hosts.get(name)
        if not (host and host.record.must_rejoin):
            cause = f"it calls itself {one_line(name)}, and has another cluster's CA"
            self.note_refusal(address, f"{cause}; it must join again")

    def _admit(
        self, connection: _NewConnection, message: Hello | ProxiedClient, payload: bytes
    ) -> None:
        """Checks the peer's certificate, and hands the connection over if it is trusted."""
        if not connection.certificate:
            cause = "it has no certificate; it must join with `torsion join`"
            self._refuse(connection, message, connection.address, cause)
            return
        name, public_key, expires_at = certificates.read_certificate(connection.certificate)
        if name == tls_context.PEER_NAME and isinstance(message, ProxiedClient):
            self._admit_client_of_server(connection, message)
            return
        identity = CertificateIdentity(name, certificates.key_digest(public_key), expires_at)
        if cause := join_cluster.why_refused(self._pipeline.engine.cluster, identity):
            self._refuse(connection, message, name, cause)
        elif isinstance(message, ProxiedClient):
            origin = Origin(message.uid, identity, message)
            connection.hand_over(self._clients.new_connection(origin))
        else:
            node_connection = self._nodes.new_connection(identity)
            self._public_keys[node_connection] = public_key
            connection.hand_over(node_connection)
            node_connection.received(payload)

    def _admit_client_of_server(self, connection: _NewConnection, message: ProxiedClient) -> None:
        certificate = ServerCertificate.of(connection.transport.get_extra_info("peercert"))
        if cause := self._why_server_refused(certificate):
            self._refuse(connection, message, connection.address, cause)
        else:
            client = self._clients.new_connection(Origin(message.uid, None, message))
            self._relayed_by_servers[client] = certificate
            connection.hand_over(client)

    def _why_server_refused(self, certificate: ServerCertificate) -> str:
        retired_servers = self._pipeline.engine.cluster.server.retired_servers
        return certificate.why_refused({server.id for server in retired_servers}, time.time())

    def _refuse(
        self, connection: _NewConnection, message: Hello | ProxiedClient, name: str, cause: str
    ) -> None:
        self._pipeline.apply(HostRefused(name, connection.address, cause))
        if isinstance(message, Hello):
            connection.send_and_close(Refuse(1, cause))
        else:
            connection.send_and_close(host_refusal(cause))

    def _join(self, connection: _NewConnection, request: Join) -> None:
        """Passes a request to join to the rules. A certificate is issued only after the commit."""

        def on_reply(reply: Reply) -> None:
            if isinstance(reply, Joined) and request.standby:
                reply = Joined(store=self._store_url)
            elif isinstance(reply, Joined):
                reply = Joined(self._certify(request.name, request.public_key))
            connection.send_and_close(reply)

        try:
            key = certificates.key_digest(request.public_key)
        except ValueError:
            connection.garbled("its key cannot be read")
            return
        number = self._clients.expect_reply(on_reply)
        if not self._pipeline.apply(JoinRequested(number, request, key, connection.address)):
            self._clients.send_reply(number, Retry(self._pipeline.refusal_reason))

    # Certificates

    def renew_certificates(self) -> None:
        """Replaces the server's and the hosts' certificates halfway through their lifetimes.

        It also closes the connections of any server that is no longer trusted.
        """
        if self._identity.renew_if_due(self._authority):
            self._ssl_context = self._new_ssl_context()
        self._review_other_servers()
        cluster = self._pipeline.engine.cluster
        now = time.time()
        lifetime_s = cluster.server.certificate_lifetime
        for connection in self._nodes.connected.values():
            identity = connection.identity
            if identity is None or identity.expires_at - now >= lifetime_s / 2:
                continue
            if join_cluster.why_unknown(cluster, identity.name, identity.key):
                continue
            connection.send(Renewal(self._certify(identity.name, self._public_keys[connection])))
            connection.identity = replace(identity, expires_at=now + lifetime_s)

    def _review_other_servers(self) -> None:
        for client, certificate in list(self._relayed_by_servers.items()):
            if self._why_server_refused(certificate):
                del self._relayed_by_servers[client]
                client.abort()
        if self._peers_file:
            self._peers_file.update(self._pipeline.engine.cluster.standby_addresses)

    def _certify(self, name: str, public_key: bytes) -> bytes:
        lifetime_s = self._pipeline.engine.cluster.server.certificate_lifetime
        return self._authority.certify_host(name, public_key, lifetime_s)

    def _new_ssl_context(self) -> ssl.SSLContext:
        return tls_context.server_context(self._authority.certificate, self._identity.path)


async def _evict_until_below_limit(handshakes: dict[asyncio.Task[None], float]) -> None:
    """Closes the oldest new connections, so that idle ones cannot keep real hosts out."""
    while len(handshakes) >= _MAX_NEW_CONNECTIONS:
        oldest, came_at = next(iter(handshakes.items()))
        grace_left_s = came_at + _EVICTION_GRACE_S - time.monotonic()
        if grace_left_s <= 0:
            oldest.cancel()
        await asyncio.wait(
            handshakes, timeout=max(0.01, grace_left_s), return_when="FIRST_COMPLETED"
        )
