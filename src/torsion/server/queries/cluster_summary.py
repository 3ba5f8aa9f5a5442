"""The cluster as a whole, as programs see it."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice

from msgspec import Struct, json
from msgspec.structs import asdict

from torsion import __version__
from torsion.protocol import api_types
from torsion.protocol.api_types import Finding
from torsion.protocol.replies import Lines
from torsion.protocol.requests import GetClusterInfo
from torsion.rules.admin import api_tokens
from torsion.rules.events import Caller
from torsion.rules.explain import (
    cluster_statistics,
    health_findings,
    resource_reason,
    schedule_preview,
)
from torsion.rules.nodes import node_faults
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.server.commit.pipeline import Pipeline
from torsion.server.queries.await_scheduler import when_reviewed
from torsion.server.utilisation_history import UtilisationHistory

_PAGE_ROWS = 500
_LINES_PER_STEP = 200
# Each host has only so many, so a longer list would be of a few causes, many times over.
_MOST_FINDINGS = 2000
_EVERYONE = Caller("", 0, "", "", manager=False, operator=True)


class ClusterInfo:
    def __init__(
        self,
        pipeline: Pipeline,
        trend: UtilisationHistory,
        connections: Callable[[], tuple[int, int]],
    ) -> None:
        """`connections` tells how many commands are connected, and how many may be."""
        self._pipeline, self._trend, self._connections = pipeline, trend, connections

    def answer(
        self, caller: Caller, request: GetClusterInfo
    ) -> Lines | Generator[None, None, Lines]:
        if request.topic == "schedule":
            cluster = self._pipeline.engine.cluster
            return when_reviewed(cluster, lambda: self._lines(caller, request))
        if request.topic == "findings":
            return self._findings_in_steps(caller)
        if request.topic == "summary":
            return self._summary_in_steps()
        return self._lines(caller, request)

    def _findings_in_steps(self, caller: Caller) -> Generator[None, None, Lines]:
        found = yield from self._find(caller)
        return _as_lines(sorted(found, key=lambda finding: not finding.serious)[:_MOST_FINDINGS])

    def _summary_in_steps(self) -> Generator[None, None, Lines]:
        found = yield from self._find(_EVERYONE)
        return _as_lines([self._summary(self._pipeline.engine.cluster, found)])

    def _find(self, caller: Caller) -> Generator[None, None, list[Finding]]:
        of_jobs = yield from check_waiting_jobs(self._pipeline.engine.cluster, caller)
        return [*self._general_findings(caller), *of_jobs]

    def _lines(self, caller: Caller, request: GetClusterInfo) -> Lines:
        cluster, topic = self._pipeline.engine.cluster, request.topic
        rows: Iterable[Struct]
        resume = None
        if topic == "nodes" and request.name:
            node = cluster.nodes.get(request.name)
            rows = [_node(cluster, node)] if node else []
        elif topic == "nodes":
            names, after = cluster.capacity.names, request.resume + _PAGE_ROWS
            rows = (_node(cluster, cluster.nodes[name]) for name in names[request.resume : after])
            resume = after if after < len(names) else None
        elif topic == "trend":
            rows = self._trend.samples(request.resume)
        elif topic == "schedule":
            rows = schedule_preview.planned(cluster, caller)
        elif topic == "servers":
            rows = cluster.servers
        elif topic == "self":
            rows = [
                api_types.Identity(
                    caller.user, caller.operator, caller.manager, cluster.server.name
                )
            ]
        else:
            rows = islice(_api_tokens(cluster, caller), 10 * _MOST_FINDINGS)
        return _as_lines(rows, resume)

    def _general_findings(self, caller: Caller) -> Iterator[Finding]:
        pipeline, (connected, most) = self._pipeline, self._connections()
        if cause := pipeline.refusing or pipeline.store.shortage():
            remedy = "mend that; the server then goes on by itself"
            yield Finding(True, "server", cause, remedy)
        if connected > most * 0.8:
            cause = f"{connected} commands are connected, and at {most} others must wait"
            yield Finding(True, "server", cause, "raise the limit on open files for pbs_server")
        if not caller.user and caller.barred:
            remedy = "give the user the same name and uid on every host"
            yield Finding(True, "you", caller.barred, remedy)
        yield from pipeline.findings()
        yield from health_findings.general_findings(pipeline.engine.cluster, caller)

    def _summary(self, cluster: Cluster, findings: list[Finding]) -> api_types.Summary:
        uptime, rooms, nodes = cluster.now.uptime, cluster.capacity.rooms, cluster.nodes
        (slots, used_slots), (connected, most) = (
            cluster_statistics.slots(cluster),
            self._connections(),
        )
        counted = cluster_statistics.counted_rooms(cluster)
        progress = (it for of_job in cluster.checkpoints.values() for it in of_job.values())

        def longest_s(moments: Iterable[float]) -> float:
            return uptime - min([uptime, *moments])

        return api_types.Summary(
            server=cluster.server.name,
            version=__version__,
            uptime_s=uptime,
            queues=cluster_statistics.queue_loads(cluster),
            nodes=dict(
                Counter(
                    cluster_statistics.node_state(it, rooms[name]) for name, it in nodes.items()
                )
            ),
            slots=slots,
            used_slots=used_slots,
            gpus=sum(it.gpus for it in counted),
            used_gpus=sum(len(it.taken_gpus) for it in counted),
            longest_wait_s=cluster_statistics.longest_wait_s(cluster),
            **asdict(cluster.counts),
            deferred_jobs=sum(
                bool(it.cause and it.until) for it in cluster.jobs.start_failures.values()
            ),
            unrestored_jobs=sum(bool(it.failure and not it.tied) for it in progress),
            overdue_runs=cluster_statistics.overdue_runs(cluster),
            longest_start_s=longest_s(it.phase_since for it in cluster.runs.preparing.values()),
            longest_stop_s=longest_s(it.phase_since for it in cluster.runs.stopping.values()),
            longest_silence_s=longest_s(it.heard_at for it in nodes.values() if it.parts),
            refused_hosts=len(health_findings.refused_hosts(cluster)),
            serious_findings=sum(finding.serious for finding in findings),
            accepts_changes=not self._pipeline.refusing,
            connections=connected,
            most_connections=most,
            faulty_nodes=cluster_statistics.faulty_nodes(cluster),
        )


def check_waiting_jobs(cluster: Cluster, caller: Caller) -> Generator[None, None, list[Finding]]:
    """Pauses between groups of lines, so that other requests can come between."""
    lines = cluster.scheduler.pending_queues()
    found: list[Finding] = []
    for first in range(0, len(lines), _LINES_PER_STEP):
        if first:
            yield
        found += health_findings.of_lines(cluster, caller, lines[first : first + _LINES_PER_STEP])
    return found


def _as_lines(rows: Iterable[Struct], resume: int | None = None) -> Lines:
    return Lines([json.encode(row).decode() for row in rows], resume)


def _api_tokens(cluster: Cluster, caller: Caller) -> Iterator[api_types.ApiToken]:
    for it in api_tokens.of(cluster, caller):
        yield api_types.ApiToken(
            it.name, it.user, it.via or cluster.server.name, it.label, it.expires_at
        )


def _node(cluster: Cluster, node: LiveNode) -> api_types.Node:
    record, room = node.record, cluster.capacity.rooms[node.record.name]
    return api_types.Node(
        name=record.name,
        state=cluster_statistics.node_state(node, room),
        reason="" if node.in_service else resource_reason.why_closed(cluster, node, ""),
        slots=room.slots,
        used_slots=len(room.taken),
        gpus=room.gpus,
        used_gpus=len(room.taken_gpus),
        memory_bytes=room.memory_bytes,
        allotted_memory_bytes=room.taken_bytes,
        load=node.load.average,
        properties=list(record.properties),
        unreserved_memory_bytes=room.unreserved_bytes,
        faults=node_faults.summary(cluster, node),
    )
