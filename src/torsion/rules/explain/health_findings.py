"""What is wrong with the cluster, as far as the server can see, and what to do about each thing."""

from collections import Counter
from collections.abc import Iterator
from shlex import quote

from torsion import __version__
from torsion.model.job import Job, JobState
from torsion.model.settings import NO_CRIU
from torsion.pbs.escaping import counted, listed, one_line
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Finding
from torsion.rules import permissions
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.events import Caller
from torsion.rules.explain import damage_findings, resource_reason
from torsion.rules.nodes import join_cluster, node_faults, silence
from torsion.rules.runs import silent_runs
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.scheduler.pending_queue import PendingQueue

_FLAPS, _FLAPPING_WITHIN_S = 3, 600
_RECENT_S, _REFUSED_LATELY_S = 3600, 600
# A report that is slow to arrive looks like a clock that is behind.
_MOST_SKEW_S = 10
_STANDBY_SILENT_S = 5
MEMORY_REMEDY = "ask for less with `qalter -l mem=SIZE`, or stop what else uses the memory"


def general_findings(cluster: Cluster, caller: Caller) -> Iterator[Finding]:
    """All but those of the lines of waiting jobs, which may be too many for one step."""
    yield from _of_the_server(cluster)
    yield from damage_findings.findings(cluster, caller)
    for name in refused_hosts(cluster):
        if name not in cluster.hosts or cluster.hosts[name].ready:
            yield _refused(cluster, name, cluster.hosts.refusals[name].cause)
    for name in sorted(cluster.hosts):
        yield from of_host(cluster, cluster.hosts[name])
    yield from _of_twins(cluster)
    yield from _of_queues(cluster)
    for job, finding in _of_jobs(cluster):
        if permissions.may_see(cluster.server, caller, job):
            yield finding


def of_lines(cluster: Cluster, caller: Caller, lines: list[PendingQueue]) -> Iterator[Finding]:
    """Names the jobs that cannot start. A line may have emptied since it was listed."""
    if not cluster.nodes:
        return
    for line in lines:
        if not line.size or not permissions.may_see(cluster.server, caller, line.head):
            continue
        if cause := why_never(cluster, line.head):
            subject = f"job {cluster.job_id(line.head)}"
            if line.size > 1:
                subject += f" and {counted(line.size - 1, 'other')} like it"
            remedy = "change it with qalter or qmove, or delete it"
            yield Finding(True, subject, f"it can never start: {cause}", remedy)
        elif cause := resource_reason.why_too_large_when_idle(cluster, cluster.terms(line.shape)):
            subject = f"job {cluster.job_id(line.head)}"
            yield Finding(True, subject, f"it waits for memory, and {cause}", MEMORY_REMEDY)


def refused_hosts(cluster: Cluster) -> list[str]:
    """One that is still trying is refused again every few seconds."""
    since = cluster.now.uptime - _REFUSED_LATELY_S
    return [name for name, refusal in cluster.hosts.refusals.items() if refusal.at > since]


def of_host(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    record, now = node.record, cluster.now.wall
    name, hardware = record.name, record.hardware
    if record.offline:
        note = f" ({one_line(record.note)})" if record.note else ""
        yield Finding(False, name, f"it is offline{note}", f"`pbsnodes -c {name}` brings it back")
    if not node.answering:
        yield _silent(cluster, node)
        yield from _of_what_waits_for(cluster, node)
        return
    if node.load.trouble or node.resting_until is not None:
        cause = f"it gets no work: it is {resource_reason.why_unwell(cluster, node)}"
        yield Finding(True, name, cause, f"mend that on {name}, which then returns by itself")
    if node.withdrawal:
        cause = f"it gets no work: it is withdrawn ({node.withdrawal[1]})"
        yield Finding(True, name, cause, f"repair {name}, then `pbsnodes -c {name}`")
    for user in node.faults:
        yield node_faults.finding(cluster, node, user)
    if node.strays:
        jobs = listed(sorted({str(it.number) for it in node.strays}), 8)
        cause = f"it runs jobs that the restored store does not know to be running: {jobs}"
        remedy = f"their slots count as free, so let them end first, or `momctl -h {name} -c JOB`"
        yield Finding(True, name, cause, remedy)
    drops = [it for it in node.incidents if it.kind == "down" and it.at > now - _FLAPPING_WITHIN_S]
    if len(drops) >= _FLAPS:
        cause = f"it has dropped out {len(drops)} times in ten minutes, last as {drops[-1].text}"
        yield Finding(True, name, cause, f"check its network, its memory and mom_logs on {name}")
    if abs(node.clock_skew_s) > _MOST_SKEW_S:
        side = "ahead of" if node.clock_skew_s > 0 else "behind"
        cause = f"its clock is {format_duration(abs(node.clock_skew_s))} {side} the server's"
        yield Finding(True, name, cause, "have both follow NTP; make and other tools compare times")
    if hardware and hardware.version != __version__:
        cause = f"it runs Torsion {one_line(hardware.version)}, and the server runs {__version__}"
        remedy = "install one version on both, and restart the daemon; running jobs go on"
        yield Finding(True, name, cause, remedy)
    standing = [hardware.no_criu, hardware.containment.partition("because ")[2]] if hardware else []
    standing = list(filter(None, standing))  # Those are told below.
    for incident in (it for it in node.incidents if it.at > now - _RECENT_S):
        ago = f"{format_duration(now - incident.at)} ago"
        if incident.kind == "user":
            remedy = f"give {incident.user} the same name and uid on every host"
            yield Finding(True, name, f"{incident.text} ({ago})", remedy)
        elif incident.kind == "warning" and not any(it in incident.text for it in standing):
            yield Finding(False, name, f"{ago} it warned: {incident.text}", "see its mom_logs")
    if not record.submit_only:
        yield from _of_abilities(cluster, node)


def _of_the_server(cluster: Cluster) -> Iterator[Finding]:
    server = cluster.server
    if not server.scheduling:
        remedy = "`qmgr -c 'set server scheduling = true'`"
        yield Finding(True, "server", "scheduling is turned off, so no job starts", remedy)
    for standby in cluster.servers:
        if standby.silent_s > _STANDBY_SILENT_S and not standby.leads:
            cause = f"this standby server has been silent for {format_duration(standby.silent_s)}"
            remedy = (
                f"run `torsion doctor` on {standby.host};"
                f" if it is gone, `torsion retire-standby {standby.id}`"
            )
            yield Finding(True, standby.host, cause, remedy)
    if not cluster.nodes:
        remedy = "make a token with `torsion token`, and `torsion join` with it on a node"
        yield Finding(True, "server", "it has no node", remedy)
    if cause := silence.alert(cluster):
        yield Finding(True, "network", cause, "check the network between them and the server")
    if server.default_queue not in cluster.queues:
        remedy = "`qmgr -c 'set server default_queue = NAME'`"
        yield Finding(False, "server", "it has no default queue, so each job needs -q", remedy)


def _refused(cluster: Cluster, name: str, cause: str) -> Finding:
    token = f"torsion token --rejoin {name}" if name in cluster.hosts else "torsion token"
    remedy = f"if it belongs here, run `torsion join` on it, with a token from `{token}`"
    if "protocol" in cause:
        remedy = "if it belongs here, install the server's version of Torsion on it"
    return Finding(True, name, f"the server {join_cluster.describe_refusal(cluster, name)}", remedy)


def _silent(cluster: Cluster, node: LiveNode) -> Finding:
    name = node.record.name
    if node.record.must_rejoin:
        return join_cluster.rejoin_finding(node)
    if not node.ready and name in cluster.hosts.refusals:
        return _refused(cluster, name, cluster.hosts.refusals[name].cause)
    cause = f"it is {resource_reason.why_unwell(cluster, node)}"
    remedy = f"run `torsion doctor` on {name}" if cluster.server.shared else "run `torsion up`"
    if cluster.server.shared and node.record.key is None:
        remedy = f"run `torsion join TOKEN --name {name}` on it"
    elif (
        not node.seen and cluster.now.uptime - cluster.started_at < join_cluster.RECONNECT_WITHIN_S
    ):
        remedy = f"the server has just started, so ask again in a moment; then {remedy}"
    if node.parts:
        cause += f", with {counted(len(node.parts), 'job')} on it"
        remedy += f"; if it is gone for good, `qmgr -c 'set node {name} state = dead'`"
    return Finding(not node.record.offline, name, cause, remedy)


def _of_what_waits_for(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    """What no length of the node's silence will settle."""
    name = node.record.name
    causes = Counter(silent_runs.why_no_deadline(cluster, part) for part in node.parts.values())
    del causes[""]
    for why, count in causes.items():
        subject = "1 job on it waits" if count == 1 else f"each of {count} jobs on it waits"
        cause = f"{subject} for an admin's decision, because {why}"
        remedy = (
            f"decide whether {name} will return; if not, make sure that it is off, and"
            f" `qmgr -c 'set node {name} state = dead'` requeues its jobs, or with -r n ends them"
            " as lost"
        )
        yield Finding(True, name, cause, remedy)
    if waiting := cluster.deliveries.get(name):
        cause = f"the output of {counted(len(waiting), 'run')} may still be in its spool"
        remedy = f"it is delivered when {name} returns; `qmgr -c 'delete node {name}'` gives it up"
        yield Finding(False, name, cause, remedy)


def _of_twins(cluster: Cluster) -> Iterator[Finding]:
    """A host that was defined with its domain and joined without it, or the reverse."""
    records = [it.record for it in cluster.nodes.values()] if cluster.server.shared else []
    joined = {it.name.partition(".")[0]: it.name for it in records if it.key is not None}
    for name in sorted(it.name for it in records if it.key is None):
        if twin := joined.get(name.partition(".")[0]):
            cause = f"it may be the host that was defined as {name}, whose settings it lacks"
            remedy = (
                f"if so, join it again with `--name {name}`, and `qmgr -c 'delete node {twin}'`"
            )
            yield Finding(False, twin, cause, remedy)


def _of_abilities(cluster: Cluster, node: LiveNode) -> Iterator[Finding]:
    name, hardware, shared = node.record.name, node.record.hardware, cluster.server.shared
    if hardware is None:
        return
    if not hardware.containment.startswith("cgroup"):
        cause = (
            f"it holds jobs to their limits only by {one_line(hardware.containment)};"
            " so memory protection is best effort, and one job can take what another reserved"
        )
        remedy = "run pbs_mom as root, in a cgroup of its own"
        if not shared:
            remedy = "if jobs run short of memory, give pbs_mom a cgroup that it may write to"
        yield Finding(False, name, cause, remedy)
    if hardware.no_criu not in ("", NO_CRIU) and (shared or not hardware.criu_for_root):
        whose = "only root's jobs" if hardware.criu_for_root else "no job"
        cause = f"it can checkpoint {whose} with CRIU: {one_line(hardware.no_criu)}"
        yield Finding(False, name, cause, "mend that, and restart its pbs_mom")


def _of_queues(cluster: Cluster) -> Iterator[Finding]:
    for name, queue in sorted(cluster.queues.items()):
        if not queue.started and (queue.enabled or cluster.jobs.unfinished.of(name)):
            count = cluster.jobs.unfinished.of(name)
            cause = f"it is stopped, with {counted(count, 'unfinished job')}"
            yield Finding(bool(count), f"queue {name}", cause, f"`qstart {name}`")
        if not queue.enabled:
            default = name == cluster.server.default_queue
            cause = "it is disabled" + ", and is the default queue" * default
            yield Finding(default, f"queue {name}", cause, f"`qenable {name}`")


def _of_jobs(cluster: Cluster) -> Iterator[tuple[Job, Finding]]:
    for number, setback in cluster.jobs.start_failures.items():
        if setback.until is not None and setback.cause:
            job_id = cluster.job_id(job := cluster.jobs[number])
            cause, remedy = f"it is deferred: {setback.cause}", f"see `torsion why {job_id}`"
            yield job, Finding(True, f"job {job_id}", cause, remedy)
    yield from _of_images_on_silent_nodes(cluster)
    for number, of_job in cluster.checkpoints.items():
        if failure := next(
            (it.failure for it in of_job.values() if it.failure and not it.tied), ""
        ):
            job_id = cluster.job_id(job := cluster.jobs[number])
            cause, remedy = f"it is held because {failure}", f"see `torsion why {job_id}`"
            yield job, Finding(True, f"job {job_id}", cause, remedy)
    if cluster.closed_accounts:
        queued = (job for job in cluster.jobs.values() if job.state is JobState.QUEUED)
        waiting = {job.shape.user: job for job in queued}
        for user in sorted(waiting.keys() & cluster.closed_accounts.keys()):
            cause = f"their jobs cannot start: {cluster.closed_accounts[user][1]}"
            remedy = f"renew the account, or `qselect -u {user} | xargs qdel`"
            yield waiting[user], Finding(True, f"user {user}", cause, remedy)


def _of_images_on_silent_nodes(cluster: Cluster) -> Iterator[tuple[Job, Finding]]:
    for number, of_job in cluster.checkpoints.items():
        for element, progress in of_job.items():
            if not progress.images or cluster.live_run(number, element):
                continue
            name = progress.images[-1].node
            if resume_placeholders.is_tied(progress) and name in cluster.silences.by_node:
                job = cluster.jobs[number]
                job_id = cluster.job_id(job, element)
                cause = f"it can restart only on {name}, which has its image and is silent"
                remedy = f"bring {name} back, or start afresh with `qalter -c none {quote(job_id)}`"
                yield job, Finding(True, f"job {job_id}", cause, remedy)
                break


def why_never(cluster: Cluster, job: Job) -> str:
    """With the nodes and the policy as they are."""
    terms = cluster.terms(job.shape)
    impossible = resource_reason.why_impossible(cluster, terms.request)
    return terms.refusal or impossible or resource_reason.beyond_any_limit(terms)
