"""Putting a process on one host through to a process on another.

Hosts listen on no port, so both ends dial the server. The caller waits here while the other host
is given a ticket on its control link. Whoever comes back with that ticket is spliced to the caller.
"""

import os
import time

from msgspec import Struct

from torsion.daemon.transfer_launcher import TransferLauncher
from torsion.model.job import SERVER_HOST
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import parse_id
from torsion.protocol.connection import Connection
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
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.authentication import Origin
from torsion.server.net.node_connections import NodeConnections
from torsion.server.queries.list_jobs import look_up
from torsion.store.interface import StoreError

_ANSWER_WITHIN_S = 20.0
# A caller whose other end is not there yet is told why this often.
_EXPLAIN_WITHIN_S = 2.0
_RING_AGAIN_S = 0.15
_READ_WITHIN_S = 30


class WaitingConnection(Connection):
    """A connection that has a request to answer."""

    def reply(self, reply: Reply) -> None:
        raise NotImplementedError


class _Call(Struct):
    client: WaitingConnection
    caller: Caller
    request: AttachToJob | TransferFiles | ReadOutput
    placed_at: float
    ring_at: float = 0.0
    host: str | None = None  # The one that was rung.
    errand: Connected | None = None
    why_not: str = ""
    rung: bool = False  # At the last try.
    # Its host must join again. The caller then waits as long as it would for the server.
    awaits_rejoin: bool = False


class StreamBroker:
    def __init__(
        self, pipeline: Pipeline, links: NodeConnections, couriers: TransferLauncher
    ) -> None:
        self._pipeline = pipeline
        self._links = links
        self._couriers = couriers
        self._calls: dict[bytes, _Call] = {}

    def place(
        self,
        client: WaitingConnection,
        caller: Caller,
        request: AttachToJob | TransferFiles | ReadOutput | Momctl,
    ) -> None:
        ticket = os.urandom(16)
        if isinstance(request, Momctl):
            self._inspect(ticket, client, caller, request)
            return
        self._calls[ticket] = _Call(client, caller, request, time.monotonic())
        self._ring(ticket)

    def pick_up(self, client: WaitingConnection, origin: Origin, request: AcceptAttach) -> None:
        call = self._calls.get(request.ticket)
        # A server's home may also be a node, whose processes then come straight here.
        if not call or origin.via not in (call.host, SERVER_HOST):
            client.reply(Problem(*errors.BAD_REQUEST, "nobody is waiting with that ticket"))
        elif request.failure:
            self._end(request.ticket, Problem(1, one_line(request.failure[:1024])))
            client.close()
        elif origin.uid != call.caller.uid or call.client.transport.is_closing():
            client.reply(Problem(*errors.UNAUTHORIZED, "that ticket is not for you"))
        else:
            self._end(request.ticket, Connected())
            client.reply(call.errand or Connected())
            client.splice(call.client)

    def tick(self) -> None:
        now = time.monotonic()
        self._couriers.reap()
        for ticket, call in list(self._calls.items()):
            patience_s = _ANSWER_WITHIN_S if call.host is not None else _EXPLAIN_WITHIN_S
            if call.client.transport.is_closing():
                del self._calls[ticket]
            elif now - call.placed_at > patience_s:
                reached = not call.awaits_rejoin
                self._end(ticket, Retry(call.why_not, reached=reached, queued=call.rung))
            elif now >= call.ring_at:
                self._ring(ticket)

    def _inspect(
        self, ticket: bytes, client: WaitingConnection, caller: Caller, request: Momctl
    ) -> None:
        """The answer is short, so it comes back on the control link."""
        cluster = self._pipeline.engine.cluster
        try:
            host = attach_permissions.host_to_inspect(cluster, caller, request.host)
        except errors.PbsError as error:
            client.reply(Problem(error.code, error.text, error.cause))
            return

        def answer(found: MomctlAnswer) -> None:
            client.reply(Problem(1, found.failure) if found.failure else Lines(found.lines))

        if link := None if host.link is None else self._links.connected.get(host.link):
            asker, subject = f"{caller.user}@{caller.host}", request.subject[:256]
            link.ask(MomctlQuestion(ticket, request.action, request.level, subject, asker), answer)
        else:
            state = resource_reason.why_unwell(cluster, host) or "not connected"
            client.reply(Problem(1, f"it is {state}", "run momctl on the host itself"))

    def _end(self, ticket: bytes, reply: Reply) -> None:
        self._calls.pop(ticket).client.reply(reply)

    def _ring(self, ticket: bytes) -> None:
        call, now = self._calls[ticket], time.monotonic()
        call.rung = False
        call.ring_at = now + max(_RING_AGAIN_S, (now - call.placed_at) / 4)
        try:
            if isinstance(call.request, AttachToJob):
                self._ring_run(ticket, call, call.request)
            elif isinstance(call.request, ReadOutput):
                self._ring_reader(ticket, call, call.request)
            else:
                self._ring_carrier(ticket, call, call.request)
        except errors.PbsError as error:
            self._end(ticket, Problem(error.code, error.text, error.cause))
        except StoreError as error:
            self._end(ticket, Retry(str(error)))

    def _ring_run(self, ticket: bytes, call: _Call, request: AttachToJob) -> None:
        engine = self._pipeline.engine
        cluster = engine.cluster
        ref = parse_id(request.job, cluster.server.name)
        job = named_job(cluster.jobs.get(ref.number) or engine.store.job(ref.number), ref)
        part = attach_permissions.part_to_attach_to(
            cluster, call.caller, request, job, ref, engine.spec(job.number)
        )
        if isinstance(part, attach_permissions.NotYetRunning):
            call.why_not = part.reason
            return
        live = part.live
        elapsed_s = 0.0 if live.began_at is None else cluster.now.uptime - live.began_at
        if live.record.used_before_s:
            elapsed_s = live.record.used_s(cluster.now.wall)
        message = AttachRun(ticket, live.id, request.session, request.terminal, elapsed_s)
        self._ring_host(call, part.node.record.name, message)

    def _ring_carrier(self, ticket: bytes, call: _Call, request: TransferFiles) -> None:
        engine = self._pipeline.engine
        cluster, caller = engine.cluster, call.caller
        ref = parse_id(request.job, cluster.server.name)
        job = named_job(engine.store.job(ref.number), ref)
        delivery = cluster.deliveries.find(request.node, job.number, request.attempt)
        ended = (
            engine.store.run(job.number, delivery.element, delivery.attempt) if delivery else None
        )
        call.errand = attach_permissions.allow_transfer(
            cluster, caller, request, job, engine.body(job.number), ended
        )
        limit_s = node_state.setup_limit_s(cluster, cluster.nodes[request.node])
        self._ring_courier(ticket, call, request.host, limit_s)

    def _ring_reader(self, ticket: bytes, call: _Call, request: ReadOutput) -> None:
        engine = self._pipeline.engine
        (job, _, run), _ = look_up(engine, call.caller, request.job, time.time())
        body = engine.body(job.number)
        host, call.errand = attach_permissions.allow_reading_output(
            engine.cluster, call.caller, request, job, run, body
        )
        self._ring_courier(ticket, call, host, _READ_WITHIN_S)

    def _ring_courier(self, ticket: bytes, call: _Call, host: str, limit_s: int) -> None:
        cluster = self._pipeline.engine.cluster
        message = StartTransferServer(
            ticket, call.caller.user, call.caller.uid, limit_s, isinstance(call.request, ReadOutput)
        )
        if host == SERVER_HOST:
            call.host, call.why_not = SERVER_HOST, f"{cluster.server.name} is too busy"
            call.rung = True
            self._couriers.call(message)
        elif host in cluster.hosts:
            self._ring_host(call, host, message)
        else:
            raise errors.PbsError(1, f"{host} is no longer in the cluster")

    def _ring_host(self, call: _Call, name: str, message: AttachRun | StartTransferServer) -> None:
        cluster = self._pipeline.engine.cluster
        host = cluster.hosts[name]
        call.awaits_rejoin = host.record.must_rejoin
        link = None if host.link is None else self._links.connected.get(host.link)
        if link and host.answering:
            call.host, call.why_not = name, f"{name} is too busy"
            call.rung = True
            link.send(message)
        else:
            call.why_not = (
                f"{name} is {resource_reason.why_unwell(cluster, host) or 'not connected'}"
            )
