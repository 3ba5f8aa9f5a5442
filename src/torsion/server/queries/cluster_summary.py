"""Answering `GetClusterInfo`: the cluster as a whole, for the APIs and the `torsion` commands."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import assert_never

from msgspec import Struct, json
from msgspec.structs import asdict

from torsion import __version__
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol import api_types
from torsion.protocol.api_types import Finding
from torsion.protocol.replies import Lines
from torsion.protocol.requests import GetClusterInfo
from torsion.rules import permissions
from torsion.rules.admin import api_tokens
from torsion.rules.events import Caller
from torsion.rules.explain import (
    cluster_statistics,
    health_findings,
    host_findings,
    schedule_preview,
)
from torsion.rules.state import Cluster
from torsion.server.capacity_history import CapacityHistory
from torsion.server.commit.pipeline import Pipeline
from torsion.server.queries import job_counts
from torsion.server.queries.await_scheduler import after_review
from torsion.server.queries.describe_node import node_details, node_info
from torsion.server.utilisation_history import UtilisationHistory

_PAGE_NODES = 500
_PENDING_QUEUES_PER_STEP = 200
# A host has only a few findings, so a longer list would only repeat a few causes many times.
_MAX_FINDINGS = 2000
_MAX_API_TOKENS = 20_000
# The summary counts the findings that an operator would see, whoever asks for it.
_ANY_OPERATOR = Caller("", 0, "", "", manager=False, operator=True)
# `torsion doctor` warns when this share of the allowed connections is in use.
_CONNECTIONS_WARNING_SHARE = 0.8


class ClusterInfo:
    """Answers each topic with lines of JSON, which hold records from `api_types`."""

    def __init__(
        self,
        pipeline: Pipeline,
        utilisation: UtilisationHistory,
        count_connections: Callable[[], tuple[int, int]],
    ) -> None:
        """`count_connections` returns how many clients are connected, and how many may be."""
        self._pipeline = pipeline
        self._utilisation = utilisation
        self._count_connections = count_connections

    @property
    def capacity(self) -> CapacityHistory:
        return self._utilisation.capacity

    def answer(
        self, caller: Caller, request: GetClusterInfo
    ) -> Lines | Generator[None, None, Lines]:
        cluster = self._pipeline.engine.cluster
        match request.topic:
            case "findings":
                return self._findings_in_steps(caller)
            case "summary":
                return self._summary_in_steps()
            case "schedule":
                return after_review(cluster, lambda: self._schedule(caller))
            case "nodes":
                return _page_of_nodes(cluster, request)
            case "node":
                if request.name not in cluster.nodes:
                    raise errors.refusal(errors.UNKNOWN_NODE, one_line(request.name[:200]))
                node = cluster.nodes[request.name]
                return _as_lines([node_details(self._pipeline.engine, caller, node)])
            case "counts":
                return self._counts_in_steps(caller)
            case "trend":
                return _as_lines(self._utilisation.samples(request.resume))
            case "servers":
                return _as_lines(cluster.servers)
            case "self":
                identity = api_types.Identity(
                    caller.user, caller.operator, caller.manager, cluster.server.name
                )
                return _as_lines([identity])
            case "api_tokens":
                return _as_lines(islice(_api_tokens(cluster, caller), _MAX_API_TOKENS))
            case unknown:
                assert_never(unknown)

    def _schedule(self, caller: Caller) -> Lines:
        return _as_lines(schedule_preview.planned(self._pipeline.engine.cluster, caller))

    def _counts_in_steps(self, caller: Caller) -> Generator[None, None, Lines]:
        engine = self._pipeline.engine
        only_own = not permissions.may_see_all(engine.cluster.server, caller)
        if only_own:
            by_letter = yield from job_counts.count_states_of(engine, caller.user)
        else:
            by_letter = yield from job_counts.count_all_states(engine, engine.cluster.now.wall)
        states = api_types.STATES.items()
        counts: dict[str, int] = {
            state: by_letter[letter] for letter, state in states if letter != "C"
        }
        return _as_lines([api_types.JobCounts(**counts, only_own=only_own)])

    def _findings_in_steps(self, caller: Caller) -> Generator[None, None, Lines]:
        findings = yield from self._collect_findings(caller)
        findings.sort(key=lambda finding: not finding.serious)
        return _as_lines(findings[:_MAX_FINDINGS])

    def _summary_in_steps(self) -> Generator[None, None, Lines]:
        findings = yield from self._collect_findings(_ANY_OPERATOR)
        return _as_lines([self._summary(self._pipeline.engine.cluster, findings)])

    def _collect_findings(self, caller: Caller) -> Generator[None, None, list[Finding]]:
        about_jobs = yield from check_waiting_jobs(self._pipeline.engine.cluster, caller)
        return [*self._general_findings(caller), *about_jobs]

    def _general_findings(self, caller: Caller) -> Iterator[Finding]:
        pipeline = self._pipeline
        connections, max_connections = self._count_connections()
        if cause := pipeline.refusal_reason or pipeline.store.shortage():
            yield Finding(True, "server", cause, "fix that; the server then recovers by itself")
        if connections > max_connections * _CONNECTIONS_WARNING_SHARE:
            cause = (
                f"{connections} commands are connected, and at {max_connections} others must wait"
            )
            yield Finding(True, "server", cause, "raise the limit on open files for pbs_server")
        if not caller.user and caller.barred:
            remedy = "give the user the same name and uid on every host"
            yield Finding(True, "you", caller.barred, remedy)
        yield from pipeline.findings()
        yield from health_findings.general_findings(pipeline.engine.cluster, caller)

    def _summary(self, cluster: Cluster, findings: list[Finding]) -> api_types.Summary:
        uptime = cluster.now.uptime
        slots, used_slots = cluster_statistics.slots(cluster)
        connections, max_connections = self._count_connections()
        counted_nodes = cluster_statistics.counted_nodes(cluster)
        node_states: Counter[str] = Counter(
            cluster_statistics.node_state(node, cluster.resources.nodes[name])
            for name, node in cluster.nodes.items()
        )
        start_failures = cluster.jobs.start_failures.values()
        busy_nodes = (node for node in cluster.nodes.values() if node.parts)

        def longest_since_s(moments: Iterable[float]) -> float:
            return uptime - min([uptime, *moments])

        return api_types.Summary(
            server=cluster.server.name,
            version=__version__,
            uptime_s=uptime,
            queues=cluster_statistics.queue_loads(cluster),
            nodes=dict(node_states),
            slots=slots,
            used_slots=used_slots,
            gpus=sum(resources.gpus for resources in counted_nodes),
            used_gpus=sum(len(resources.taken_gpus) for resources in counted_nodes),
            longest_wait_s=cluster_statistics.longest_wait_s(cluster),
            **asdict(cluster.counts),
            deferred_jobs=sum(1 for failure in start_failures if failure.cause and failure.until),
            unrestored_jobs=_count_failed_restores(cluster),
            overdue_runs=cluster_statistics.overdue_runs(cluster),
            longest_start_s=longest_since_s(
                live.phase_since for live in cluster.runs.preparing.values()
            ),
            longest_stop_s=longest_since_s(
                live.phase_since for live in cluster.runs.stopping.values()
            ),
            longest_silence_s=longest_since_s(node.heard_at for node in busy_nodes),
            refused_hosts=len(host_findings.refused_hosts(cluster)),
            serious_findings=sum(finding.serious for finding in findings),
            accepts_changes=not self._pipeline.refusal_reason,
            connections=connections,
            most_connections=max_connections,
            faulty_nodes=cluster_statistics.faulty_nodes(cluster),
        )


def check_waiting_jobs(cluster: Cluster, caller: Caller) -> Generator[None, None, list[Finding]]:
    """Returns the findings about waiting jobs. It checks some pending queues in each step."""
    queues = cluster.scheduler.pending_queues()
    findings: list[Finding] = []
    for start in range(0, len(queues), _PENDING_QUEUES_PER_STEP):
        if start:
            yield
        some_queues = queues[start : start + _PENDING_QUEUES_PER_STEP]
        findings += health_findings.of_pending_queues(cluster, caller, some_queues)
    return findings


def _count_failed_restores(cluster: Cluster) -> int:
    count = 0
    for by_element in cluster.checkpoints.values():
        for checkpoints in by_element.values():
            if checkpoints.failure and not checkpoints.tied:
                count += 1
    return count


def _as_lines(records: Iterable[Struct], resume: int | None = None) -> Lines:
    return Lines([json.encode(record).decode() for record in records], resume)


def _api_tokens(cluster: Cluster, caller: Caller) -> Iterator[api_types.ApiToken]:
    for token in api_tokens.of(cluster, caller):
        host = token.via or cluster.server.name
        yield api_types.ApiToken(token.name, token.user, host, token.label, token.expires_at)


def _page_of_nodes(cluster: Cluster, request: GetClusterInfo) -> Lines:
    if request.name:
        node = cluster.nodes.get(request.name)
        return _as_lines([node_info(cluster, node)] if node else [])
    names = cluster.resources.names
    stop = request.resume + _PAGE_NODES
    records = (node_info(cluster, cluster.nodes[name]) for name in names[request.resume : stop])
    return _as_lines(records, stop if stop < len(names) else None)
