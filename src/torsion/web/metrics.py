"""Prometheus metrics. They name no user and no job."""

from collections.abc import Iterator
from typing import get_args

from litestar import Response, get
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.protocol.api_types import NodeState, Summary
from torsion.web import auth

# By name: the summary's field, and the help.
_GAUGES = {
    "uptime_seconds": ("uptime_s", "How long pbs_server has run"),
    "slots": ("slots", "Slots of the nodes that are in service or still have jobs"),
    "used_slots": ("used_slots", "Slots that jobs hold"),
    "gpus": ("gpus", "GPUs of the nodes that are in service or still have jobs"),
    "used_gpus": ("used_gpus", "GPUs that jobs hold"),
    "longest_wait_seconds": ("longest_wait_s", "Of the jobs that are first in their lines"),
    "deferred_jobs": ("deferred_jobs", "Jobs that rest because their starts keep failing"),
    "unrestored_jobs": ("unrestored_jobs", "Jobs held because their restart from an image failed"),
    "overdue_runs": ("overdue_runs", "Runs that are over 15 minutes past their walltime"),
    "longest_start_seconds": ("longest_start_s", "Of the runs whose nodes are still preparing"),
    "longest_stop_seconds": ("longest_stop_s", "Of the runs whose nodes have yet to confirm"),
    "longest_silence_seconds": ("longest_silence_s", "Of the nodes that have jobs"),
    "refused_hosts": ("refused_hosts", "Hosts that were turned away in the last ten minutes"),
    "problems": ("serious_findings", "Those that torsion doctor learns from the server"),
    "accepts_changes": ("accepts_changes", "0 while the store cannot be written"),
    "connections": ("connections", "Commands that are connected"),
    "connection_limit": ("most_connections", "How many commands may be connected"),
}
_COUNTERS = {
    "runs_started": ("started", "Runs started"),
    "wait_seconds": ("waited_s", "How long the runs that started had waited, together"),
    "failed_starts": ("failed_starts", "Starts that failed on a node"),
    "failed_checkpoints": ("failed_checkpoints", "Checkpoints that failed"),
}


@get("/metrics", include_in_schema=False, sync_to_thread=True)
def metrics(request: auth.AnyRequest) -> Response[bytes]:
    state = request.app.state
    # With an empty token it asks as nobody.
    token = "" if state.open_metrics else auth.token_of(request)
    with Client(state.home.path, token=token, patience_s=0) as client:
        try:
            summary = client.summary()
        except Unreachable:
            summary = None
    return Response(generate_latest(_Figures(summary)), media_type="text/plain; version=0.0.4")


class _Figures(Collector):
    def __init__(self, summary: Summary | None) -> None:
        self._summary = summary

    def collect(self) -> Iterator[Metric]:
        summary = self._summary
        yield GaugeMetricFamily("torsion_up", "Whether pbs_server answers", summary is not None)
        if summary is None:
            return
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                yield family(f"torsion_{name}", text, getattr(summary, field))
        jobs = GaugeMetricFamily(
            "torsion_jobs", "Unfinished jobs and elements", labels=("queue", "state")
        )
        for queue in summary.queues:
            for state in ("running", "queued", "held"):
                jobs.add_metric((queue.name, state), getattr(queue, state))
        nodes = GaugeMetricFamily("torsion_nodes", "Nodes", labels=("state",))
        for state in get_args(NodeState):
            nodes.add_metric((state,), summary.nodes.get(state, 0))
        ends = CounterMetricFamily(
            "torsion_runs_ended", "Runs with an outcome", labels=("outcome",)
        )
        for outcome in ("succeeded", "failed", "lost"):
            ends.add_metric((outcome,), getattr(summary, outcome))
        faults = GaugeMetricFamily(
            "torsion_node_faults",
            "Users whose jobs have failed on this node, and not elsewhere, in the last day",
            labels=("node",),
        )
        for name, users in sorted(summary.faulty_nodes.items()):
            faults.add_metric((name,), users)
        yield from (jobs, nodes, ends, faults)
