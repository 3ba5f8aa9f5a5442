"""The /metrics route, which gives the cluster's summary to Prometheus.

The metrics name no user and no job.
"""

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

# For each metric's name, these tables give its field in `Summary` and its help text.
_GAUGES = {
    "uptime_seconds": ("uptime_s", "How long pbs_server has been running"),
    "slots": ("slots", "Slots of the nodes that are in service or still have jobs"),
    "used_slots": ("used_slots", "Slots that jobs hold"),
    "gpus": ("gpus", "GPUs of the nodes that are in service or still have jobs"),
    "used_gpus": ("used_gpus", "GPUs that jobs hold"),
    "longest_wait_seconds": (
        "longest_wait_s",
        "The longest wait among the jobs at the front of the pending queues",
    ),
    "deferred_jobs": ("deferred_jobs", "Jobs that are deferred because their starts keep failing"),
    "unrestored_jobs": (
        "unrestored_jobs",
        "Jobs that are held because their restart from a checkpoint failed",
    ),
    "overdue_runs": ("overdue_runs", "Runs that are over 15 minutes past their walltime"),
    "longest_start_seconds": (
        "longest_start_s",
        "The longest time for which a run has been waiting for its nodes to prepare",
    ),
    "longest_stop_seconds": (
        "longest_stop_s",
        "The longest time for which a run has been waiting for its nodes to confirm its end",
    ),
    "longest_silence_seconds": (
        "longest_silence_s",
        "The longest time for which a node that has jobs has not answered",
    ),
    "refused_hosts": ("refused_hosts", "Hosts that were refused in the last ten minutes"),
    "problems": ("serious_findings", "Problems that torsion doctor gets from the server"),
    "accepts_changes": ("accepts_changes", "0 while the store cannot be written"),
    "connections": ("connections", "Commands that are connected"),
    "connection_limit": ("most_connections", "How many commands may be connected"),
}
_COUNTERS = {
    "runs_started": ("started", "Runs started"),
    "wait_seconds": ("waited_s", "The total time that the started runs had waited"),
    "failed_starts": ("failed_starts", "Starts that failed on a node"),
    "failed_checkpoints": ("failed_checkpoints", "Checkpoints that failed"),
}


@get("/metrics", include_in_schema=False, sync_to_thread=True)
def metrics(request: auth.AnyRequest) -> Response[bytes]:
    state = request.app.state
    # An empty token makes the request as no user at all, which is enough for the summary.
    token = "" if state.open_metrics else auth.api_token_of(request)
    with Client(state.state_directory.path, token=token, patience_s=0) as client:
        try:
            summary = client.summary()
        except Unreachable:
            summary = None
    body = generate_latest(_SummaryCollector(summary))
    return Response(body, media_type="text/plain; version=0.0.4")


class _SummaryCollector(Collector):
    """Converts one summary to metrics. The summary is None if the server could not be reached."""

    def __init__(self, summary: Summary | None) -> None:
        self._summary = summary

    def collect(self) -> Iterator[Metric]:
        summary = self._summary
        yield GaugeMetricFamily("torsion_up", "Whether pbs_server answers", summary is not None)
        if summary is None:
            return
        for name, (field, help_text) in _GAUGES.items():
            yield GaugeMetricFamily(f"torsion_{name}", help_text, getattr(summary, field))
        for name, (field, help_text) in _COUNTERS.items():
            yield CounterMetricFamily(f"torsion_{name}", help_text, getattr(summary, field))
        yield _jobs_by_queue_and_state(summary)
        yield _nodes_by_state(summary)
        yield _runs_by_outcome(summary)
        yield _faults_by_node(summary)


def _jobs_by_queue_and_state(summary: Summary) -> Metric:
    family = GaugeMetricFamily(
        "torsion_jobs", "Unfinished jobs and elements", labels=("queue", "state")
    )
    for queue in summary.queues:
        for state in ("running", "suspended", "queued", "held"):
            family.add_metric((queue.name, state), getattr(queue, state))
    return family


def _nodes_by_state(summary: Summary) -> Metric:
    family = GaugeMetricFamily("torsion_nodes", "Nodes", labels=("state",))
    for state in get_args(NodeState):
        family.add_metric((state,), summary.nodes.get(state, 0))
    return family


def _runs_by_outcome(summary: Summary) -> Metric:
    family = CounterMetricFamily("torsion_runs_ended", "Runs with an outcome", labels=("outcome",))
    for outcome in ("succeeded", "failed", "deleted", "lost"):
        family.add_metric((outcome,), getattr(summary, outcome))
    return family


def _faults_by_node(summary: Summary) -> Metric:
    family = GaugeMetricFamily(
        "torsion_node_faults",
        "Users whose jobs have failed on this node, and not elsewhere, in the last day",
        labels=("node",),
    )
    for node, user_count in sorted(summary.faulty_nodes.items()):
        family.add_metric((node,), user_count)
    return family
