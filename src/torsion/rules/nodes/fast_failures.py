"""Finding a node on which scripts fail at once, before the node has used up the whole queue.

Such a node, with a missing file system for example, always has free slots, so it would get nearly
every job. But a broken script also fails at once. So the server judges a node only by comparing
its runs with similar runs on other nodes.

1. Runs are grouped into *series*: the elements of a large array, or one user's jobs that ask for
   the same nodes in the same queue. A run is a *fast failure* if its set-up fails, or if its script
   exits with an error within ten seconds. It is *good* if it succeeds, or runs for longer than
   that. Until then it is *undecided*.
2. A node is *failing* for a series once it has more fast failures in a row than chance explains.
   That takes three, or more if the script also fails now and then on healthy nodes. A failing node
   is *avoided*: it becomes the last choice for the user's jobs, so the next runs try other nodes.
3. A *witness* is a run on another node that is good or still running, and that overlapped the
   failures. If about as many nodes have witnesses as are failing, the failing nodes are at fault,
   and are *excluded* for that user. Otherwise the script may be at fault, and they stay avoided.
4. After an exclusion the node gets one run as a *trial*. A good run makes it trusted again, and
   each failed trial brings a longer exclusion.
5. Once a witness has proved good, the fault is recorded on the node, where users and admins see it.
   A failed trial *confirms* the fault. `node_faults` takes a node out of service for everyone when
   several users have confirmed faults on it.

A run on several nodes fails if any of them is broken. Its failure counts for each of them, and they
are each other's *partners*. Only the likeliest one is acted against: it is *left out* for a few
seconds, while each partner gets one run as a *probe*, to show whether it works without that node.

This module counts the results, `failure_evidence` weighs them, and `failure_judgement` acts.
"""

from collections.abc import Hashable

from torsion.model.job import Job
from torsion.model.run import Ending, RunEnd, RunPhase
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.rules.nodes import failure_evidence, failure_judgement, node_faults
from torsion.rules.nodes.failure_evidence import FAST_S
from torsion.rules.state import Cluster
from torsion.rules.tables.failures import NodeStanding, Series, SeriesResults, SeriesRun, run_key
from torsion.rules.tables.runs import LiveRun, RunPart

# A smaller array may lie wholly on one node, so it is compared with its owner's other jobs.
_MIN_ELEMENTS_FOR_OWN_SERIES = 20
# A series that fails on this many nodes, with no node at fault, is taken to be a broken script.
_BROKEN_SCRIPT_NODES = 3
_BROKEN_SCRIPT_KEPT_S = 5
_FAILURES_KEPT_S = 3600
_SWEEP_EVERY_S = 60
_MAX_CAUSE_CHARACTERS = 200
# A run that is killed for one of these reasons says nothing about its node.
_KILLED_STATUSES = {
    exit_status.DELETED,
    exit_status.OVER_MEMORY,
    exit_status.OVER_WALLTIME,
    exit_status.OVER_CPU_TIME,
}


def note_start(cluster: Cluster, job: Job, live: LiveRun) -> None:
    """Adds a new run to its series as undecided. It may be a node's trial, or a probe."""
    series, run = _series_of(cluster, job), live.record
    entry = SeriesRun(run, job.created_at)
    for allocation in run.allocations:
        results = series.results_on(allocation.node)
        node = cluster.nodes.get(allocation.node)
        if node and len(results.undecided) > 2 * len(node.parts):
            # This drops the runs that ended without a result, such as those that never began.
            results.undecided = {run_key(other.run): other for other in results.active_undecided()}
        results.undecided[run_key(run)] = entry
        if results.standing is NodeStanding.AWAITING_TRIAL:
            failure_judgement.begin_trial(cluster, series, allocation.node, run)
    if series.failing:
        failure_judgement.start_probes(cluster, series, run)


def note_progress(cluster: Cluster, live: LiveRun) -> None:
    """Counts a run as good once its script has run for some time, however the run will end."""
    if live.judged or live.began_at is None or live.record.phase is not RunPhase.ACTIVE:
        return
    if cluster.now.uptime - live.began_at > FAST_S and not live.record.script_ended:
        _note_good(cluster, cluster.jobs[live.record.number], live)


def note_end(cluster: Cluster, part: RunPart, end: RunEnd) -> None:
    """Counts a run as good or as a fast failure. Call it before the part is ended."""
    live, run = part.live, part.live.record
    was_killed = end.node_out_of_memory or end.exit_status in _KILLED_STATUSES
    if end.ending is not Ending.FINISHED or was_killed:
        return
    if live.judged or run.phase is not RunPhase.ACTIVE:
        return
    job = cluster.jobs[run.number]
    if end.exit_status == exit_status.SETUP_FAILED:
        _note_failure(cluster, job, live, end, suspects=(part.node.record.name,))
        return
    if part.rank:
        return  # Only the first node knows how the script ended.
    ran_s = end.usage.walltime_s - end.login_s if end.usage else run.used_s(cluster.now.wall)
    if end.exit_status and ran_s <= FAST_S:
        suspects = tuple(allocation.node for allocation in run.allocations)
        _note_failure(cluster, job, live, end, suspects)
    else:
        _note_good(cluster, job, live)


def tick(cluster: Cluster) -> None:
    """Ends exclusions, judges every failing series again, and forgets the series that are idle."""
    table, now = cluster.series, cluster.now.uptime
    for series in list(table.failing):
        failure_judgement.end_probes(cluster, series)
        _expire_failures(cluster, series)
        failure_judgement.judge(cluster, series)
    if now - table.swept_at >= _SWEEP_EVERY_S:
        table.swept_at = now
        table.by_key = {
            key: series for key, series in table.by_key.items() if _is_needed(series, now)
        }


def _series_of(cluster: Cluster, job: Job) -> Series:
    """Returns the job's series, which may be new, and notes that the series is active."""
    key = _series_key(job)
    series = cluster.series.by_key.get(key)
    if series is None:
        series = cluster.series.by_key[key] = Series(key, job.request_group.user)
    series.active_at = cluster.now.uptime
    return series


def _series_key(job: Job) -> Hashable:
    if job.array and job.array.every.nth(_MIN_ELEMENTS_FOR_OWN_SERIES - 1) is not None:
        return job.number
    return job.request_group.user, job.request_group.queue, job.request_group.request.chunks


def _note_good(cluster: Cluster, job: Job, live: LiveRun) -> None:
    live.judged = True
    series, run = _series_of(cluster, job), live.record
    entry = SeriesRun(run, job.created_at)
    series.good_runs += 1
    series.last_good_start = max(series.last_good_start, run.started_at)
    for allocation in run.allocations:
        if node := cluster.nodes.get(allocation.node):
            node.faults_count_from = max(node.faults_count_from, run.started_at)
        results = series.results_on(allocation.node)
        results.undecided.pop(run_key(run), None)
        results.latest_good = entry
        # A run that started before the failures does not show that the node works now.
        if results.first_failed and run.started_at >= results.failing_since:
            failure_judgement.note_node_works(cluster, series, allocation.node, results, run)
    if series.probes or series.failing:
        failure_judgement.review_after_good_run(cluster, series)


def _note_failure(
    cluster: Cluster, job: Job, live: LiveRun, end: RunEnd, suspects: tuple[str, ...]
) -> None:
    """Counts a fast failure against `suspects`, which are the nodes that could have caused it."""
    live.judged = True
    series, run = _series_of(cluster, job), live.record
    entry = SeriesRun(run, job.created_at)
    for allocation in run.allocations:
        series.results_on(allocation.node).undecided.pop(run_key(run), None)
    for name in suspects:
        results = series.results_on(name)
        _count_failure(results, entry, end, cluster.now.uptime)
        results.suspects = suspects
    failure_judgement.end_probes(cluster, series)
    likeliest = failure_evidence.likeliest_cause(series, suspects)
    failure_judgement.review_after_failure(cluster, series, likeliest, run)


def _count_failure(results: SeriesResults, entry: SeriesRun, end: RunEnd, now: float) -> None:
    if results.standing is NodeStanding.TRUSTED and now - results.failed_at > _FAILURES_KEPT_S:
        results.forget_failures()
    results.failures += 1
    results.first_failed = results.first_failed or entry
    results.last_failed = entry
    results.failed_at = now
    results.cause = one_line(end.note[:_MAX_CAUSE_CHARACTERS]) or f"exit status {end.exit_status}"


def _expire_failures(cluster: Cluster, series: Series) -> None:
    """Forgets the failures that no longer matter, and lets nodes have the trials that are due."""
    now = cluster.now.uptime
    # A broken script is forgotten soon. The user will correct it, and its old failures must not
    # hide a broken node then.
    fails_everywhere = len(series.failing) >= min(_BROKEN_SCRIPT_NODES, len(cluster.nodes))
    is_broken_script = fails_everywhere and not series.nodes_at_fault
    script_is_over = is_broken_script and now - series.active_at > _BROKEN_SCRIPT_KEPT_S
    array_is_over = isinstance(series.key, int) and series.key not in cluster.jobs
    for name, results in list(series.failing.items()):
        kept_s = node_faults.REMEMBERED_S if results.failed_trials else _FAILURES_KEPT_S
        is_stale = now - results.failed_at > kept_s or name not in cluster.nodes
        is_excluded = results.standing is NodeStanding.EXCLUDED
        if is_stale or script_is_over or (array_is_over and not is_excluded):
            failure_judgement.trust_again(cluster, series, name, retract_fault=False)
            results.forget_failures()
        elif (is_excluded and results.until <= now) or _trial_was_cut_short(results):
            failure_judgement.set_standing(cluster, series, name, NodeStanding.AWAITING_TRIAL)


def _trial_was_cut_short(results: SeriesResults) -> bool:
    """Whether the trial ended without a result, as when it was deleted or never began."""
    has_ended = results.trial is not None and results.trial.phase is not RunPhase.ACTIVE
    return results.standing is NodeStanding.ON_TRIAL and has_ended


def _is_needed(series: Series, now: float) -> bool:
    idle_s = now - series.active_at
    if series.failing or idle_s < _SWEEP_EVERY_S:
        return True
    return any(
        _has_active_run(results) or (results.failures and idle_s < _FAILURES_KEPT_S)
        for results in series.working.values()
    )


def _has_active_run(results: SeriesResults) -> bool:
    good = results.latest_good
    if good is not None and good.run.phase is RunPhase.ACTIVE:
        return True
    return any(results.active_undecided())
