"""A shared cluster's one TCP port: handshakes, enrolment, and the renewal of certificates."""

import asyncio
import logging
import socket
import ssl
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from torsion.daemon import listen_addresses
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.connection import Connection
from torsion.protocol.handshake import GetAuthority, Join, Opening, ProxiedClient, WrongAuthority
from torsion.protocol.node_messages import Hello, Refuse, Renewal
from torsion.protocol.replies import Joined, Problem, Reply, Retry
from torsion.protocol.tls import certificates, tls_context
from torsion.protocol.tls.server_certificates import ServerCertificate
from torsion.rules.events import CertificateIdentity, Event, HostRefused, JoinRequested
from torsion.rules.nodes import join_cluster
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.authentication import Origin
from torsion.server.net.client_connections import ClientConnection, ClientConnections
from torsion.server.net.identity_files import IdentityFile, PeersFile, certify_own_node
from torsion.server.net.node_connections import NodeConnection, NodeConnections
from torsion.state_directory import StateDirectory
from torsion.store.location import PostgresLocation

log = logging.getLogger(__name__)

_LARGEST_OPENING_BYTES = 16 * 1024
_MOST_STRANGERS = 256
_OPEN_WITHIN_S = 10.0
# To cut a handshake short wastes its work, and a crowd of honest hosts would never get through.
_SAFE_FOR_S = 4.0
_ID_ON_SQLITE = "sqlite"
_decode = msgspec.msgpack.Decoder(Opening).decode


class _Stranger(Connection):
    """Until its first message says what it is for."""

    def __init__(self, gate: "TlsListener", address: str) -> None:
        super().__init__()
        self._gate = gate
        self.address = address
        self.settled = asyncio.Event()
        self._opened = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if not self.certificate:
            self._reader.largest_bytes = _LARGEST_OPENING_BYTES

    def connection_lost(self, error: Exception | None) -> None:
        self.settled.set()

    def received(self, payload: bytes) -> None:
        if not self._opened:
            self._opened = True
            self._gate.open(self, _decode(payload), payload)

    def garbled(self, cause: str) -> None:
        self._gate.note_refusal(self.address, self.address, "it does not speak Torsion's protocol")
        self.abort()

    def hand_over(self, successor: Connection) -> None:
        self.settled.set()
        super().hand_over(successor)

    def dismiss(self, message: object) -> None:
        self.send(message)
        self.close()


class TlsListener:
    def __init__(
        self,
        home: StateDirectory,
        pipeline: Pipeline,
        clients: ClientConnections,
        links: NodeConnections,
        store_url: str,
    ) -> None:
        self._store_url = store_url
        self._pipeline = pipeline
        self._clients = clients
        self._links = links
        self._authority = certificates.Authority(pipeline.store.authority())
        location = PostgresLocation.of(home)
        self._identity = IdentityFile(
            home.server_identity,
            location.id if location else _ID_ON_SQLITE,
            certificates.Authority.server_identity,
        )
        self._identity.renew_if_due(self._authority)
        certify_own_node(home, self._authority)
        self._peers_file = PeersFile(home) if location else None
        self._peers: WeakKeyDictionary[ClientConnection, ServerCertificate] = WeakKeyDictionary()
        self._context = tls_context.server_context(
            self._authority.certificate, home.server_identity
        )
        address = listen_addresses.stored_address(home)
        self._listener = listen_addresses.listen(address)
        self._public_keys: WeakKeyDictionary[NodeConnection, bytes] = WeakKeyDictionary()
        clients.directions = (listen_addresses.advertised(address), self._authority.fingerprint)

    def close(self) -> None:
        self._listener.close()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        strangers: dict[asyncio.Task[None], float] = {}  # With when each came.
        try:
            while True:
                try:
                    accepted, (address, *_) = await loop.sock_accept(self._listener)
                except OSError as error:
                    log.warning("cannot accept a connection: %s", error)
                    await asyncio.sleep(1)
                    continue
                await _make_room(strangers)
                task = loop.create_task(self._receive(accepted, address.removeprefix("::ffff:")))
                strangers[task] = time.monotonic()
                task.add_done_callback(strangers.pop)
        finally:
            for task in list(strangers):
                task.cancel()

    def renew_certificates(self) -> None:
        """Each is replaced when half of its life is over."""
        if self._identity.renew_if_due(self._authority):
            self._context = tls_context.server_context(
                self._authority.certificate, self._identity.path
            )
        self._review_other_servers()
        now, lifetime_s = time.time(), self._pipeline.engine.cluster.server.certificate_lifetime
        for link in self._links.connected.values():
            credential = link.credential
            if credential and credential.expires_at - now < lifetime_s / 2:
                if join_cluster.why_unknown(
                    self._pipeline.engine.cluster, credential.name, credential.key
                ):
                    continue
                link.send(Renewal(self._certify(credential.name, self._public_keys[link])))
                link.credential = replace(credential, expires_at=now + lifetime_s)

    def open(self, stranger: _Stranger, opening: Opening, payload: bytes) -> None:
        if isinstance(opening, GetAuthority):
            stranger.dismiss(Joined(authority=self._authority.certificate))
        elif isinstance(opening, WrongAuthority):
            self._note_distrust(stranger.address, opening.name)
            stranger.close()
        elif isinstance(opening, Join):
            self._enrol(stranger, opening)
        else:
            self._admit(stranger, opening, payload)

    def note_refusal(self, name: str, address: str, cause: str) -> None:
        self._feed(HostRefused(name, address, cause))

    def _note_distrust(self, address: str, name: str) -> None:
        """A host that is known to have the replaced authority is reported under its own name."""
        host = self._pipeline.engine.cluster.hosts.get(name)
        if not (host and host.record.must_rejoin):
            cause = f"it calls itself {one_line(name)}, and has another cluster's CA"
            self.note_refusal(address, address, f"{cause}; it must join again")

    def _review_other_servers(self) -> None:
        for client, certificate in list(self._peers.items()):
            if self._why_peer_refused(certificate):
                del self._peers[client]
                client.abort()
        if self._peers_file:
            self._peers_file.update(self._pipeline.engine.cluster.standby_addresses)

    def _why_peer_refused(self, certificate: ServerCertificate) -> str:
        cluster = self._pipeline.engine.cluster
        retired_ids = {server.id for server in cluster.server.retired_servers}
        return certificate.why_refused(retired_ids, time.time())

    async def _receive(self, accepted: socket.socket, address: str) -> None:
        stranger = _Stranger(self, address)
        try:
            tls_context.tune(accepted)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: stranger,
                accepted,
                ssl=self._context,
                ssl_handshake_timeout=tls_context.HANDSHAKE_WITHIN_S,
            )
        except ssl.SSLError as error:
            # A host that does not know this authority comes back at once, to give its name.
            if error.reason != "TLSV1_ALERT_UNKNOWN_CA":
                self.note_refusal(address, address, tls_context.describe(error))
        except OSError:
            accepted.close()
        else:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_OPEN_WITHIN_S):
                        await stranger.settled.wait()
            finally:
                if not stranger.settled.is_set():
                    stranger.abort()

    def _admit(self, stranger: _Stranger, opening: Hello | ProxiedClient, payload: bytes) -> None:
        name, cause = stranger.address, "it has no certificate; it must join with `torsion join`"
        if stranger.certificate:
            name, public_key, expires_at = certificates.read_certificate(stranger.certificate)
            if name == tls_context.PEER_NAME and isinstance(opening, ProxiedClient):
                self._admit_peer(stranger, opening)
                return
            credential = CertificateIdentity(name, certificates.key_digest(public_key), expires_at)
            cause = join_cluster.why_refused(self._pipeline.engine.cluster, credential)
        if cause:
            self.note_refusal(name, stranger.address, cause)
            problem = Problem(*errors.UNAUTHORIZED, f"the server refused this host: {cause}")
            stranger.dismiss(Refuse(1, cause) if isinstance(opening, Hello) else problem)
        elif isinstance(opening, ProxiedClient):
            stranger.hand_over(self._clients.connection(Origin(opening.uid, credential, opening)))
        else:
            link = self._links.connection(credential)
            self._public_keys[link] = public_key
            stranger.hand_over(link)
            link.received(payload)

    def _admit_peer(self, stranger: _Stranger, opening: ProxiedClient) -> None:
        certificate = ServerCertificate.of(stranger.transport.get_extra_info("peercert"))
        if cause := self._why_peer_refused(certificate):
            self.note_refusal(stranger.address, stranger.address, cause)
            stranger.dismiss(
                Problem(*errors.UNAUTHORIZED, f"the server refused this host: {cause}")
            )
        else:
            client = self._clients.connection(Origin(opening.uid, None, opening))
            self._peers[client] = certificate
            stranger.hand_over(client)

    def _enrol(self, stranger: _Stranger, request: Join) -> None:
        def answered(reply: Reply) -> None:
            if isinstance(reply, Joined) and request.standby:
                reply = Joined(store=self._store_url)
            elif isinstance(reply, Joined):
                reply = Joined(self._certify(request.name, request.public_key))
            stranger.dismiss(reply)

        try:
            key = certificates.key_digest(request.public_key)
        except ValueError:
            stranger.garbled("its key cannot be read")
            return
        number = self._clients.expect_answer(answered)
        if not self._feed(JoinRequested(number, request, key, stranger.address)):
            self._clients.answer(number, Retry(self._pipeline.refusing))

    def _certify(self, name: str, public_key: bytes) -> bytes:
        lifetime_s = self._pipeline.engine.cluster.server.certificate_lifetime
        return self._authority.certify_host(name, public_key, lifetime_s)

    def _feed(self, event: Event) -> bool:
        return self._pipeline.feed(lambda engine, now: engine.apply(event, now))


async def _make_room(strangers: dict[asyncio.Task[None], float]) -> None:
    """The oldest goes, so that idle connections cannot keep honest hosts out."""
    while len(strangers) >= _MOST_STRANGERS:
        oldest, came_at = next(iter(strangers.items()))
        if (safe_s := came_at + _SAFE_FOR_S - time.monotonic()) <= 0:
            oldest.cancel()
        await asyncio.wait(strangers, timeout=max(0.01, safe_s), return_when="FIRST_COMPLETED")
