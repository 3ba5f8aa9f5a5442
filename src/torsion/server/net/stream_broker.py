"""Connecting a client to a process on another host, for tasks, terminals and file transfers.

Hosts listen on no port, so both ends of such a stream connect to the server:

1. The client sends its request. The server checks permission, and keeps the client waiting.
2. The server sends the other host a random ticket, on that host's node connection.
3. A process on that host connects to the server, and presents the ticket in `AcceptAttach`.
4. The server joins the two connections, and relays their data from then on.
"""

import os
import time
from typing import assert_never

from msgspec import Struct

from torsion.daemon.transfer_launcher import TransferLauncher
from torsion.model.job import SERVER_HOST
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import parse_id
from torsion.protocol.node_messages import (
    AttachRun,
    MomctlAnswer,
    MomctlQuestion,
    StartTransferServer,
)
from torsion.protocol.replies import Connected, Lines, Problem, Reply, Retry
from torsion.protocol.requests import AcceptAttach, AttachToJob, Momctl, ReadOutput, TransferFiles
from torsion.rules.events import Caller
from torsion.rules.explain import resource_reason
from torsion.rules.jobs.selection import named_job
from torsion.rules.nodes import node_state
from torsion.rules.runs import attach_permissions
from torsion.rules.tables.hosts import LiveNode
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.client_connections import ClientConnection, as_problem
from torsion.server.net.node_connections import NodeConnection, NodeConnections
from torsion.server.queries.find_job import find_job
from torsion.store.interface import StoreError

# How long a client waits for a host that has been sent the ticket.
_ACCEPT_TIMEOUT_S = 20.0
# How long a client waits before it is told why the ticket cannot be sent yet.
_EXPLAIN_AFTER_S = 2.0
_MIN_RESEND_PAUSE_S = 0.15
_READ_OUTPUT_TIMEOUT_S = 30


class _PendingStream(Struct):
    """A client's request that waits for its other end to connect."""

    ticket: bytes
    client: ClientConnection
    caller: Caller
    request: AttachToJob | TransferFiles | ReadOutput
    requested_at: float
    next_try_at: float = 0.0
    host: str | None = None  # The host that has been sent the ticket.
    permit: Connected | None = None  # It tells a transfer server which files it may touch.
    why_waiting: str = ""
    sent_at_last_try: bool = False
    # The host must join the cluster again. The client then waits as long as it would for a server.
    awaits_rejoin: bool = False


class StreamBroker:
    """Matches each client's request for a stream with the process that presents its ticket."""

    def __init__(
        self, pipeline: Pipeline, nodes: NodeConnections, transfers: TransferLauncher
    ) -> None:
        self._pipeline = pipeline
        self._nodes = nodes
        self._transfers = transfers
        self._pending: dict[bytes, _PendingStream] = {}  # By ticket.

    def handle(
        self,
        client: ClientConnection,
        caller: Caller,
        request: AttachToJob | TransferFiles | ReadOutput | Momctl,
    ) -> None:
        ticket = os.urandom(16)
        if isinstance(request, Momctl):
            self._forward_momctl(ticket, client, caller, request)
            return
        stream = _PendingStream(ticket, client, caller, request, time.monotonic())
        self._pending[ticket] = stream
        self._try_to_send_ticket(stream)

    def accept(self, other_end: ClientConnection, request: AcceptAttach) -> None:
        """Joins a connection that presents a ticket to the client that waits for it."""
        origin = other_end.origin
        stream = self._pending.get(request.ticket)
        # A server's host may also be a node, whose processes then connect without a relay.
        if not stream or origin.via not in (stream.host, SERVER_HOST):
            other_end.reply(Problem(*errors.BAD_REQUEST, "nobody is waiting with that ticket"))
        elif request.failure:
            self._finish(stream, Problem(1, one_line(request.failure[:1024])))
            other_end.close()
        elif origin.uid != stream.caller.uid or stream.client.transport.is_closing():
            other_end.reply(Problem(*errors.UNAUTHORIZED, "that ticket is not for you"))
        else:
            self._finish(stream, Connected())
            other_end.reply(stream.permit or Connected())
            other_end.splice(stream.client)

    def tick(self) -> None:
        """Sends tickets again, and tells the clients that have waited too long to retry."""
        now = time.monotonic()
        self._transfers.reap()
        for stream in list(self._pending.values()):
            timeout_s = _EXPLAIN_AFTER_S if stream.host is None else _ACCEPT_TIMEOUT_S
            if stream.client.transport.is_closing():
                del self._pending[stream.ticket]
            elif now - stream.requested_at > timeout_s:
                retry = Retry(
                    stream.why_waiting,
                    reached=not stream.awaits_rejoin,
                    queued=stream.sent_at_last_try,
                )
                self._finish(stream, retry)
            elif now >= stream.next_try_at:
                self._try_to_send_ticket(stream)

    def _forward_momctl(
        self, ticket: bytes, client: ClientConnection, caller: Caller, request: Momctl
    ) -> None:
        """Passes momctl's question on. The answer is short, so it needs no stream of its own."""
        cluster = self._pipeline.engine.cluster
        try:
            host = attach_permissions.host_to_inspect(cluster, caller, request.host)
        except errors.PbsError as error:
            client.reply(as_problem(error))
            return
        connection = self._connection_to(host)
        if connection is None:
            state = self._why_unreachable(host)
            client.reply(Problem(1, f"it is {state}", "run momctl on the host itself"))
            return

        def reply_with(answer: MomctlAnswer) -> None:
            client.reply(Problem(1, answer.failure) if answer.failure else Lines(answer.lines))

        caller_name = f"{caller.user}@{caller.host}"
        subject = request.subject[:256]
        question = MomctlQuestion(ticket, request.action, request.level, subject, caller_name)
        connection.ask_momctl(question, reply_with)

    def _finish(self, stream: _PendingStream, reply: Reply) -> None:
        del self._pending[stream.ticket]
        stream.client.reply(reply)

    def _try_to_send_ticket(self, stream: _PendingStream) -> None:
        """Checks the client's permission, and sends the ticket if the other host is ready."""
        now = time.monotonic()
        stream.sent_at_last_try = False
        stream.next_try_at = now + max(_MIN_RESEND_PAUSE_S, (now - stream.requested_at) / 4)
        try:
            match stream.request:
                case AttachToJob() as request:
                    self._attach_to_run(stream, request)
                case TransferFiles() as request:
                    self._transfer_files(stream, request)
                case ReadOutput() as request:
                    self._read_output(stream, request)
                case unknown:
                    assert_never(unknown)
        except errors.PbsError as error:
            self._finish(stream, as_problem(error))
        except StoreError as error:
            self._finish(stream, Retry(str(error)))

    def _attach_to_run(self, stream: _PendingStream, request: AttachToJob) -> None:
        engine = self._pipeline.engine
        cluster = engine.cluster
        ref = parse_id(request.job, cluster.server.name)
        job = named_job(cluster.jobs.get(ref.number) or engine.store.job(ref.number), ref)
        part = attach_permissions.part_to_attach_to(
            cluster, stream.caller, request, job, ref, engine.spec(job.number)
        )
        if isinstance(part, attach_permissions.NotYetRunning):
            stream.why_waiting = part.reason
            return
        live = part.live
        if live.record.used_before_s:
            elapsed_s = live.record.used_s(cluster.now.wall)
        elif live.began_at is not None:
            elapsed_s = cluster.now.uptime - live.began_at
        else:
            elapsed_s = 0.0
        message = AttachRun(stream.ticket, live.id, request.session, request.terminal, elapsed_s)
        self._send_to_host(stream, part.node.record.name, message)

    def _transfer_files(self, stream: _PendingStream, request: TransferFiles) -> None:
        engine = self._pipeline.engine
        cluster = engine.cluster
        ref = parse_id(request.job, cluster.server.name)
        job = named_job(engine.store.job(ref.number), ref)
        ended_run = None
        if delivery := cluster.deliveries.find(request.node, job.number, request.attempt):
            ended_run = engine.store.run(job.number, delivery.element, delivery.attempt)
        stream.permit = attach_permissions.allow_transfer(
            cluster, stream.caller, request, job, engine.body(job.number), ended_run
        )
        timeout_s = node_state.setup_limit_s(cluster, cluster.nodes[request.node])
        self._start_transfer_server(stream, request.host, timeout_s)

    def _read_output(self, stream: _PendingStream, request: ReadOutput) -> None:
        engine = self._pipeline.engine
        listed, _ = find_job(engine, stream.caller, request.job, time.time())
        body = engine.body(listed.job.number)
        host_name, stream.permit = attach_permissions.allow_reading_output(
            engine.cluster, stream.caller, request, listed.job, listed.last_run, body
        )
        self._start_transfer_server(stream, host_name, _READ_OUTPUT_TIMEOUT_S)

    def _start_transfer_server(
        self, stream: _PendingStream, host_name: str, timeout_s: int
    ) -> None:
        cluster = self._pipeline.engine.cluster
        caller = stream.caller
        reads_output = isinstance(stream.request, ReadOutput)
        message = StartTransferServer(
            stream.ticket, caller.user, caller.uid, timeout_s, reads_output
        )
        if host_name == SERVER_HOST:
            stream.host = SERVER_HOST
            stream.why_waiting = f"{cluster.server.name} is too busy"
            stream.sent_at_last_try = True
            self._transfers.start(message)
        elif host_name in cluster.hosts:
            self._send_to_host(stream, host_name, message)
        else:
            raise errors.PbsError(1, f"{host_name} is no longer in the cluster")

    def _send_to_host(
        self, stream: _PendingStream, host_name: str, message: AttachRun | StartTransferServer
    ) -> None:
        host = self._pipeline.engine.cluster.hosts[host_name]
        stream.awaits_rejoin = host.record.must_rejoin
        connection = self._connection_to(host)
        if connection and host.answering:
            stream.host = host_name
            stream.why_waiting = f"{host_name} is too busy"
            stream.sent_at_last_try = True
            connection.send(message)
        else:
            stream.why_waiting = f"{host_name} is {self._why_unreachable(host)}"

    def _connection_to(self, host: LiveNode) -> NodeConnection | None:
        return None if host.connection_id is None else self._nodes.connected.get(host.connection_id)

    def _why_unreachable(self, host: LiveNode) -> str:
        return resource_reason.why_unhealthy(self._pipeline.engine.cluster, host) or "not connected"
