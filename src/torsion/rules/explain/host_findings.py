"""What `torsion doctor` says about nodes and login hosts, and what to do about each thing."""

from collections import Counter
from collections.abc import Iterator

from torsion import __version__
from torsion.model.settings import NO_CRIU, Hardware
from torsion.pbs.escaping import counted, listed, one_line
from torsion.pbs.units import describe_duration
from torsion.protocol.api_types import Finding
from torsion.rules.explain import resource_reason
from torsion.rules.nodes import join_cluster, node_faults
from torsion.rules.runs import silent_runs
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode

# A host that loses its connection this often within the window is unreliable.
_MIN_DISCONNECTIONS = 3
_DISCONNECTION_WINDOW_S = 600
_INCIDENTS_SHOWN_FOR_S = 3600
# A host that is still trying to connect is refused again every few seconds.
_REFUSALS_SHOWN_FOR_S = 600
# This is generous, because a report that is slow to arrive looks like a clock that is behind.
_MAX_CLOCK_SKEW_S = 10
_MAX_STRAY_JOBS_SHOWN = 8


def findings(cluster: Cluster) -> Iterator[Finding]:
    """Yields the findings about all hosts, including those that the server has refused."""
    for name in refused_hosts(cluster):
        # For a known host that is down, `of_host` gives the refusal as the reason.
        if name not in cluster.hosts or cluster.hosts[name].ready:
            yield _refusal_finding(cluster, name)
    for name in sorted(cluster.hosts):
        yield from of_host(cluster, cluster.hosts[name])
    yield from _hosts_defined_twice(cluster)


def refused_hosts(cluster: Cluster) -> list[str]:
    """Returns the names under which the server has lately refused a connection."""
    since = cluster.now.uptime - _REFUSALS_SHOWN_FOR_S
    return [name for name, refusal in cluster.hosts.refusals.items() if refusal.at > since]


def of_host(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    """Yields the findings about one node or login host."""
    record, name = node.record, node.record.name
    if record.offline:
        note = f" ({one_line(record.note)})" if record.note else ""
        yield Finding(False, name, f"it is offline{note}", f"`pbsnodes -c {name}` brings it back")
    if not node.answering:
        yield _silence_finding(cluster, node)
        yield from _what_waits_for_silent_node(cluster, node)
        return
    yield from _failures_of_jobs(cluster, node)
    yield from _stray_runs(node)
    yield from _disconnections(cluster, node)
    yield from _differences_from_server(node)
    yield from _recent_incidents(cluster, node)
    if record.hardware and not record.submit_only:
        yield from _missing_abilities(cluster, name, record.hardware)


# Hosts that are not answering.


def _refusal_finding(cluster: Cluster, name: str) -> Finding:
    if "protocol" in cluster.hosts.refusals[name].cause:
        remedy = "if it belongs here, install the server's version of Torsion on it"
    else:
        command = f"torsion token --rejoin {name}" if name in cluster.hosts else "torsion token"
        remedy = f"if it belongs here, run `torsion join` on it, with a token from `{command}`"
    return Finding(True, name, f"the server {join_cluster.describe_refusal(cluster, name)}", remedy)


def _silence_finding(cluster: Cluster, node: LiveNode) -> Finding:
    name, is_shared = node.record.name, cluster.server.shared
    if node.record.must_rejoin:
        return join_cluster.rejoin_finding(node)
    if not node.ready and name in cluster.hosts.refusals:
        return _refusal_finding(cluster, name)
    cause = f"it is {resource_reason.why_unhealthy(cluster, node)}"
    if is_shared and node.record.key is None:
        remedy = f"run `torsion join TOKEN --name {name}` on it"
    else:
        remedy = f"run `torsion doctor` on {name}" if is_shared else "run `torsion up`"
        server_age_s = cluster.now.uptime - cluster.started_at
        if not node.seen and server_age_s < join_cluster.RECONNECT_WITHIN_S:
            remedy = f"the server has just started, so ask again in a moment; then {remedy}"
    if node.parts:
        cause += f", with {counted(len(node.parts), 'job')} on it"
        remedy += f"; if it is gone for good, `qmgr -c 'set node {name} state = dead'`"
    return Finding(not node.record.offline, name, cause, remedy)


def _what_waits_for_silent_node(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    """Yields the jobs and the output that will wait for the node however long it is silent."""
    name = node.record.name
    reasons = (silent_runs.why_no_deadline(cluster, part) for part in node.parts.values())
    for reason, count in Counter(filter(None, reasons)).items():
        jobs = "1 job" if count == 1 else f"each of {count} jobs"
        cause = f"{jobs} on it waits for an admin's decision, because {reason}"
        remedy = (
            f"decide whether {name} will return; if not, make sure that it is off, and run"
            f" `qmgr -c 'set node {name} state = dead'`, which requeues its jobs, but ends those"
            " with -r n as lost"
        )
        yield Finding(True, name, cause, remedy)
    if deliveries := cluster.deliveries.get(name):
        cause = f"the output of {counted(len(deliveries), 'run')} may still be in its spool"
        remedy = f"it is delivered when {name} returns; `qmgr -c 'delete node {name}'` gives it up"
        yield Finding(False, name, cause, remedy)


def _hosts_defined_twice(cluster: Cluster) -> Iterator[Finding]:
    """Finds a node that was defined with its domain and has joined without it, or the reverse."""
    if not cluster.server.shared:
        return
    joined_by_short_name = {}
    not_joined = []
    for name, node in cluster.nodes.items():
        if node.record.key is None:
            not_joined.append(name)
        else:
            joined_by_short_name[name.partition(".")[0]] = name
    for name in sorted(not_joined):
        if joined := joined_by_short_name.get(name.partition(".")[0]):
            cause = f"it may be the host that was defined as {name}, whose settings it lacks"
            remedy = (
                f"if so, join it again with `--name {name}`, and `qmgr -c 'delete node {joined}'`"
            )
            yield Finding(False, joined, cause, remedy)


# Hosts that are answering.


def _failures_of_jobs(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    """Yields why the node gets no work, if it gets none, and whose jobs have failed on it."""
    name = node.record.name
    if node.load.trouble or node.back_off_until is not None:
        cause = f"it gets no work: it is {resource_reason.why_unhealthy(cluster, node)}"
        remedy = f"fix that on {name}, which then returns to service by itself"
        yield Finding(True, name, cause, remedy)
    if node.withdrawal:
        _, why = node.withdrawal
        cause = f"it gets no work: it is withdrawn ({why})"
        yield Finding(True, name, cause, f"repair {name}, then `pbsnodes -c {name}`")
    for user in node.faults:
        yield node_faults.finding(cluster, node, user)


def _stray_runs(node: LiveNode) -> Iterator[Finding]:
    if node.strays:
        name = node.record.name
        numbers = sorted({str(run_id.number) for run_id in node.strays})
        jobs = listed(numbers, _MAX_STRAY_JOBS_SHOWN)
        cause = f"it runs jobs that the restored store does not know to be running: {jobs}"
        remedy = f"their slots count as free, so let them end first, or `momctl -h {name} -c JOB`"
        yield Finding(True, name, cause, remedy)


def _disconnections(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    name = node.record.name
    since = cluster.now.wall - _DISCONNECTION_WINDOW_S
    recent = [
        incident for incident in node.incidents if incident.kind == "down" and incident.at > since
    ]
    if len(recent) >= _MIN_DISCONNECTIONS:
        cause = (
            f"it has dropped out {len(recent)} times in ten minutes,"
            f" most recently because {recent[-1].text}"
        )
        yield Finding(True, name, cause, f"check its network, its memory and mom_logs on {name}")


def _differences_from_server(node: LiveNode) -> Iterator[Finding]:
    name, hardware = node.record.name, node.record.hardware
    if abs(node.clock_skew_s) > _MAX_CLOCK_SKEW_S:
        direction = "ahead of" if node.clock_skew_s > 0 else "behind"
        skew = describe_duration(abs(node.clock_skew_s))
        cause = f"its clock is {skew} {direction} the server's"
        remedy = "set both clocks by NTP, because tools such as make compare the times of files"
        yield Finding(True, name, cause, remedy)
    if hardware and hardware.version != __version__:
        cause = f"it runs Torsion {one_line(hardware.version)}, and the server runs {__version__}"
        remedy = "install one version on both, and restart the daemon; running jobs go on"
        yield Finding(True, name, cause, remedy)


def _recent_incidents(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    """Yields the node's recent warnings, and the users for whom it could not act."""
    name, now = node.record.name, cluster.now.wall
    for incident in node.incidents:
        if incident.at <= now - _INCIDENTS_SHOWN_FOR_S:
            continue
        ago = f"{describe_duration(now - incident.at)} ago"
        if incident.kind == "user":
            remedy = f"give {incident.user} the same name and uid on every host"
            yield Finding(True, name, f"{incident.text} ({ago})", remedy)
        elif incident.kind == "warning" and not _is_about_abilities(node, incident.text):
            yield Finding(False, name, f"{ago} it warned: {incident.text}", "see its mom_logs")


def _is_about_abilities(node: LiveNode, warning: str) -> bool:
    """Whether a warning only repeats what `_missing_abilities` says."""
    hardware = node.record.hardware
    if hardware is None:
        return False
    _, _, why_no_cgroups = hardware.containment.partition("because ")
    return any(cause and cause in warning for cause in (hardware.no_criu, why_no_cgroups))


def _missing_abilities(cluster: Cluster, name: str, hardware: Hardware) -> Iterator[Finding]:
    """Yields findings for a node that has no cgroups, or whose CRIU does not work."""
    is_shared = cluster.server.shared
    if not hardware.containment.startswith("cgroup"):
        cause = (
            f"it holds jobs to their limits only by {one_line(hardware.containment)};"
            " so memory protection is best effort, and one job can take what another reserved"
        )
        if is_shared:
            remedy = "run pbs_mom as root, in a cgroup of its own"
        else:
            remedy = "if jobs run short of memory, give pbs_mom a cgroup that it may write to"
        yield Finding(False, name, cause, remedy)
    # CRIU need not be installed, and on a personal cluster it is enough if it works for root.
    criu_has_trouble = hardware.no_criu not in ("", NO_CRIU)
    if criu_has_trouble and (is_shared or not hardware.criu_for_root):
        ability = "can checkpoint only root's" if hardware.criu_for_root else "cannot checkpoint"
        cause = f"it {ability} jobs with CRIU: {one_line(hardware.no_criu)}"
        yield Finding(False, name, cause, "fix that, and restart its pbs_mom")
