"""Finding a node on which scripts fail at once, before it has eaten the queue.

Such a node always has free slots, so it would get nearly every job. A script that fails everywhere
looks the same on one node, so a node is judged only against like runs on other nodes.

A run on several nodes fails if any of them is broken. Its failure counts for each, but only the
likeliest is acted against, so that the next runs show whether the others work without it.
"""

from collections.abc import Hashable, Iterator
from itertools import islice
from math import inf

from torsion.model.job import Job
from torsion.model.node_fault import NodeFault
from torsion.model.run import Ending, Run, RunEnd, RunPhase
from torsion.pbs import exit_status
from torsion.pbs.escaping import counted, one_line
from torsion.rules.events import LogNotice
from torsion.rules.nodes import node_faults
from torsion.rules.state import Cluster
from torsion.rules.tables.failures import NodeStanding, Series, SeriesResults, SeriesRun
from torsion.rules.tables.runs import LiveRun, RunPart
from torsion.scheduler.placement.node_exclusions import NodeAccess

FAST_S = 10
_FEWEST_FAILURES = 3
# Until so many runs have been good, the rate of failures is too rough to excuse more than these.
_RUNS_FOR_A_RATE, _MOST_EXCUSED_EARLY = 100, 15
# The accepted odds that a series which fails at random has a healthy node excluded.
_FALSE_ALARM_ODDS = 0.01
# A smaller array may lie on one node, so it is compared with its owner's other jobs.
_SMALLEST_OWN_SERIES = 20
_SUBMITTED_TOGETHER_S = 60
# By the number of failed trials. Each trial can cost a job, so they soon become rare.
_EXCLUDED_FOR_S = (60, 1800, 7200, 8 * 3600)
# With more failing nodes than this, all are judged once a second, and not at every result.
_FEW_NODES = 8
# The failing nodes may be this many more than the others, so that two broken of three are found.
_TOLERATED_MAJORITY = 1
# So many witnesses beyond those needed are searched for a good run, which naming a node takes.
_SPARE_WITNESSES = 8
_BROKEN_SCRIPT_NODES, _BROKEN_SCRIPT_KEPT_S = 3, 5
_KEPT_S, _SWEEP_EVERY_S = 3600, 60
_LONGEST_CAUSE = 200
# These say nothing about the node.
_KILLED = {
    exit_status.DELETED,
    exit_status.OVER_MEMORY,
    exit_status.OVER_WALLTIME,
    exit_status.OVER_CPU_TIME,
}
_UNPROVEN = (NodeStanding.AVOIDED, NodeStanding.SET_ASIDE)
_ACCESS = {
    NodeStanding.TRUSTED: NodeAccess.OPEN,
    NodeStanding.AVOIDED: NodeAccess.LAST_CHOICE,
    NodeStanding.SET_ASIDE: NodeAccess.IF_NEEDED,
    NodeStanding.EXCLUDED: NodeAccess.IF_NEEDED,
    NodeStanding.AWAITING_TRIAL: NodeAccess.OPEN,
    NodeStanding.ON_TRIAL: NodeAccess.IF_NEEDED,
}


def note_start(cluster: Cluster, job: Job, live: LiveRun) -> None:
    series, run = _series(cluster, job), live.record
    attempt = SeriesRun(run, job.created_at)
    for allotment in run.allotments:
        results = _results(series, allotment.node)
        # This drops the runs that ended with no verdict, such as those that never began.
        node = cluster.nodes.get(allotment.node)
        if node and len(results.undecided) > 2 * len(node.parts):
            results.undecided = {_run_key(each.run): each for each in _undecided(results)}
        results.undecided[_run_key(run)] = attempt
        if results.phase is NodeStanding.AWAITING_TRIAL:
            results.trial = run
            _set_phase(cluster, series, allotment.node, NodeStanding.ON_TRIAL)
    if len(series.failing) <= _FEW_NODES:
        _start_probes(cluster, series, run)


def note_progress(cluster: Cluster, live: LiveRun) -> None:
    """A script that has run for some time counts as good, however it ends."""
    if live.judged or live.began_at is None or live.record.phase is not RunPhase.ACTIVE:
        return
    if cluster.now.uptime - live.began_at > FAST_S and not live.record.script_ended:
        _note_good(cluster, cluster.jobs[live.record.number], live)


def note_end(cluster: Cluster, part: RunPart, end: RunEnd) -> None:
    """Call it before the run is ended."""
    live, run = part.live, part.live.record
    if end.ending is not Ending.FINISHED or end.node_out_of_memory or end.exit_status in _KILLED:
        return
    if live.judged or run.phase is not RunPhase.ACTIVE:
        return
    job = cluster.jobs[run.number]
    ran_s = end.usage.walltime_s - end.login_s if end.usage else run.used_s(cluster.now.wall)
    if end.exit_status == exit_status.SETUP_FAILED:
        _note_failure(cluster, job, live, end, (part.node.record.name,))
    elif part.rank:
        return
    elif end.exit_status and ran_s <= FAST_S:
        _note_failure(cluster, job, live, end, tuple(each.node for each in run.allotments))
    else:
        _note_good(cluster, job, live)


def tick(cluster: Cluster) -> None:
    now = cluster.now.uptime
    for series in list(cluster.series.failing):
        _end_probes(cluster, series)
        _expire_failures(cluster, series)
        _judge_all(cluster, series)
    if now - cluster.series.swept_at >= _SWEEP_EVERY_S:
        cluster.series.swept_at = now
        cluster.series.by_key = {
            key: series for key, series in cluster.series.by_key.items() if _is_needed(series, now)
        }


def _key(job: Job) -> Hashable:
    if job.array and job.array.every.nth(_SMALLEST_OWN_SERIES - 1) is not None:
        return job.number
    return job.shape.user, job.shape.queue, job.shape.request.chunks


def _run_key(run: Run) -> tuple[int, int]:
    return run.number, run.attempt


def _series(cluster: Cluster, job: Job) -> Series:
    key = _key(job)
    if (series := cluster.series.by_key.get(key)) is None:
        series = cluster.series.by_key[key] = Series(key, job.shape.user)
    series.active_at = cluster.now.uptime
    return series


def _results(series: Series, name: str) -> SeriesResults:
    if name in series.failing:
        return series.failing[name]
    results = series.working.pop(name) if name in series.working else SeriesResults()
    series.working[name] = results
    return results


def _note_good(cluster: Cluster, job: Job, live: LiveRun) -> None:
    live.judged = True
    run, series = live.record, _series(cluster, job)
    attempt = SeriesRun(run, job.created_at)
    series.good_runs += 1
    series.last_good_start = max(series.last_good_start, run.started_at)
    for name in [allotment.node for allotment in run.allotments]:
        if node := cluster.nodes.get(name):
            node.faults_count_from = max(node.faults_count_from, run.started_at)
        results = _results(series, name)
        results.undecided.pop(_run_key(run), None)
        results.latest_good = attempt
        # A run from before the failures does not show that the node works now.
        if results.first_failed and run.started_at >= results.first_failed.run.started_at:
            _acquit(cluster, series, name, results, run)
    _end_probes(cluster, series)
    if 0 < len(series.failing) <= _FEW_NODES:
        _judge_all(cluster, series)


def _note_failure(
    cluster: Cluster, job: Job, live: LiveRun, end: RunEnd, suspects: tuple[str, ...]
) -> None:
    """`suspects` are the nodes that could have caused it."""
    live.judged = True
    series, attempt = _series(cluster, job), SeriesRun(live.record, job.created_at)
    for allotment in attempt.run.allotments:
        _results(series, allotment.node).undecided.pop(_run_key(attempt.run), None)
    for name in suspects:
        results = _results(series, name)
        _count_failure(results, attempt, end, cluster.now.uptime)
        results.suspects = suspects
    _end_probes(cluster, series)
    name = max(suspects, key=lambda name: _suspicion(_results(series, name)))
    results = _results(series, name)
    assert results.first_failed
    if results.phase is NodeStanding.TRUSTED:
        if not _is_beyond_chance(series, results.failures):
            return
        series.failing[name] = series.working.pop(name)
        cluster.series.failing[series] = None
        results.until = cluster.now.uptime + FAST_S
        _set_phase(
            cluster,
            series,
            name,
            NodeStanding.SET_ASIDE if len(suspects) > 1 else NodeStanding.AVOIDED,
        )
    elif results.phase is NodeStanding.ON_TRIAL and results.trial is attempt.run:
        results.failed_trials += 1
        results.confirmed |= series.last_good_start >= results.first_failed.run.started_at
        _exclude(cluster, series, name)
    # With many failing nodes the last verdict stands until the next tick, unless it cannot be true.
    too_many = len(series.failing) > len(series.working) + _TOLERATED_MAJORITY
    if len(series.failing) <= _FEW_NODES or (series.nodes_at_fault and too_many):
        _judge_all(cluster, series)
    elif series.nodes_at_fault and results.phase in _UNPROVEN:
        _exclude(cluster, series, name)


def _count_failure(results: SeriesResults, attempt: SeriesRun, end: RunEnd, now: float) -> None:
    if results.phase is NodeStanding.TRUSTED and now - results.failed_at > _KEPT_S:
        results.failures, results.first_failed = 0, None
    results.failures += 1
    results.first_failed, results.last_failed = results.first_failed or attempt, attempt
    results.failed_at = now
    results.cause = one_line(end.note[:_LONGEST_CAUSE]) or f"exit status {end.exit_status}"


def _suspicion(results: SeriesResults) -> tuple[int, bool, int, float]:
    """Among equals it is the one already suspected, or else the one with least in its favour."""
    suspected = results.phase is not NodeStanding.TRUSTED
    return results.failures, suspected, -len(results.undecided), -_last_good_start(results)


def _start_probes(cluster: Cluster, series: Series, run: Run) -> None:
    """A node that has only ever failed with the suspect may be the cause, so it gets one run."""
    nodes = {allotment.node for allotment in run.allotments}
    for suspect, results in series.failing.items():
        if suspect in nodes or _ACCESS[results.phase] is not NodeAccess.IF_NEEDED:
            continue
        for name in nodes.intersection(results.suspects):
            if _results(series, name).failures == results.failures and name in cluster.nodes:
                series.probes[name] = run
                _restrict_for_probe(cluster, series, name, NodeAccess.PAUSED)


def _end_probes(cluster: Cluster, series: Series) -> None:
    for name, run in list(series.probes.items()):
        undecided = _run_key(run) in _results(series, name).undecided
        if not (undecided and run.phase is RunPhase.ACTIVE and series.failing):
            del series.probes[name]
            _restrict_for_probe(cluster, series, name, NodeAccess.OPEN)


def _restrict_for_probe(cluster: Cluster, series: Series, name: str, access: NodeAccess) -> None:
    if node := cluster.nodes.get(name):
        node_faults.restrict(cluster, node, series.user, (series.key, "probe"), access)


def _last_good_start(results: SeriesResults) -> float:
    return results.latest_good.run.started_at if results.latest_good else -inf


def _partners(series: Series, results: SeriesResults) -> Iterator[SeriesResults]:
    """The other nodes that could have caused its last failure."""
    # A good run acquits its nodes first to last, so those that still have failures are at the end.
    for name in reversed(results.suspects):
        partner = series.failing.get(name) or series.working[name]
        if partner is not results:
            yield partner


def _is_beyond_chance(series: Series, failures: int) -> bool:
    """A script that often fails, on any node, must fail more times in a row to count."""
    if failures < _FEWEST_FAILURES:
        return False
    too_many = series.good_runs < _RUNS_FOR_A_RATE and failures > _MOST_EXCUSED_EARLY
    if too_many or not series.chance_failures:
        return True
    runs = series.good_runs + series.chance_failures
    return runs * (series.chance_failures / runs) ** failures < _FALSE_ALARM_ODDS


def _judge_all(cluster: Cluster, series: Series) -> None:
    """The failing nodes are at fault if the runs live on elsewhere, and on about as many nodes."""
    _clear_excused(cluster, series)
    if not series.failing:
        return
    # A failing node on which an older run lives on shows that the script can work, as witnesses do.
    with_survivor = {name for name, results in series.failing.items() if _has_survivor(results)}
    only_failing = len(series.failing) - len(with_survivor)
    witnesses = list(islice(_witnesses(series), only_failing + _SPARE_WITNESSES))
    alive_on = len(witnesses) + len(with_survivor)
    series.nodes_at_fault = alive_on > 0 and only_failing <= alive_on + _TOLERATED_MAJORITY
    first_good_submitted_at = min(
        (attempt.submitted_at for attempt, is_good in witnesses if is_good), default=None
    )
    for name in series.failing:
        # A node's own survivor is no evidence against it.
        if series.nodes_at_fault and (witnesses or name not in with_survivor):
            _blame(cluster, series, name, first_good_submitted_at)
        else:
            _stop_blaming(cluster, series, name)


def _clear_excused(cluster: Cluster, series: Series) -> None:
    """Chance may explain a node's failures, and so may a partner that has failed without it too."""
    for name, results in list(series.failing.items()):
        explained = any(each.failures > results.failures for each in _partners(series, results))
        if explained or not _is_beyond_chance(series, results.failures):
            _clear(cluster, series, name, retract=True)


def _stop_blaming(cluster: Cluster, series: Series, name: str) -> None:
    """The only failing node stays out after a failed trial, or while runs are tried without it."""
    results = series.failing[name]
    is_aside = results.phase is NodeStanding.SET_ASIDE and cluster.now.uptime < results.until
    stays_out = len(series.failing) == 1 and (results.failed_trials or is_aside)
    if stays_out or results.phase is NodeStanding.AVOIDED:
        return
    _set_phase(cluster, series, name, NodeStanding.AVOIDED)
    if not results.confirmed and (node := cluster.nodes.get(name)):
        node_faults.retract(cluster, node, series.user, str(series.key))


def _has_survivor(results: SeriesResults) -> bool:
    assert results.first_failed
    oldest = next(_undecided(results), None)
    return oldest is not None and oldest.run.started_at <= results.first_failed.run.started_at


def _undecided(results: SeriesResults) -> Iterator[SeriesRun]:
    return (each for each in results.undecided.values() if each.run.phase is RunPhase.ACTIVE)


def _witnesses(series: Series) -> Iterator[tuple[SeriesRun, bool]]:
    """For each other node, a like run that was alive during the failures, and if it is good."""
    firsts = [results.first_failed for results in series.failing.values() if results.first_failed]
    started_at = min(first.run.started_at for first in firsts)
    submitted_at = min(first.submitted_at for first in firsts) - _SUBMITTED_TOGETHER_S
    on_failing_nodes = {key for results in series.failing.values() for key in results.undecided}
    for results in reversed(series.working.values()):
        good = results.latest_good
        if good and good.submitted_at >= submitted_at:
            outcome = good.run.outcome
            if outcome is None or outcome.at >= started_at:
                yield good, True
                continue
        for attempt in _undecided(results):
            elsewhere = _run_key(attempt.run) not in on_failing_nodes
            if elsewhere and attempt.submitted_at >= submitted_at:
                yield attempt, False
                break


def _blame(cluster: Cluster, series: Series, name: str, good_submitted_at: float | None) -> None:
    results = series.failing[name]
    assert results.first_failed and results.last_failed
    if results.phase in _UNPROVEN:
        _exclude(cluster, series, name)
    # A job that was submitted after all those that failed may be their corrected version.
    if good_submitted_at is not None and good_submitted_at <= results.last_failed.submitted_at:
        _name(cluster, series, name)
    # The first exclusion may be a false alarm, so it ends as soon as a trial can tell.
    comparable = series.last_good_start >= results.first_failed.run.started_at
    if results.phase is NodeStanding.EXCLUDED and comparable and not results.failed_trials:
        _set_phase(cluster, series, name, NodeStanding.AWAITING_TRIAL)


def _exclude(cluster: Cluster, series: Series, name: str) -> None:
    results = series.failing[name]
    for_s = _EXCLUDED_FOR_S[min(results.failed_trials, len(_EXCLUDED_FOR_S) - 1)]
    results.until = cluster.now.uptime + for_s
    _set_phase(cluster, series, name, NodeStanding.EXCLUDED)
    if results.failed_trials:
        text = f"node {name} gets none of {series.user}'s jobs for {for_s} s"
        cluster.effects.append(LogNotice(f"{text}: {_describe(series, results)}", warning=True))


def _name(cluster: Cluster, series: Series, name: str) -> None:
    results, node = series.failing[name], cluster.nodes.get(name)
    if node is None or results.first_failed is None or results.named == results.failures:
        return
    # Each node that shared the last failure must have worked since the failures began.
    began_at = results.first_failed.run.started_at
    if any(_last_good_start(partner) < began_at for partner in _partners(series, results)):
        return
    results.named, results.suspects = results.failures, ()
    remedy = (
        f"`torsion history --failed --node {name}` lists them;"
        f" repair {name}, then `pbsnodes -c {name}`"
    )
    since, text = results.first_failed.run.started_at, _describe(series, results)
    failed_at = cluster.now.wall - (cluster.now.uptime - results.failed_at)
    fault = NodeFault(str(series.key), text, remedy, failed_at, since, results.confirmed)
    node_faults.record(cluster, node, series.user, fault)


def _describe(series: Series, results: SeriesResults) -> str:
    what = f"{counted(results.failures, 'job')} of {series.user}'s"
    if isinstance(series.key, int):
        what = f"{counted(results.failures, 'element')} of {series.user}'s array {series.key}"
    return f"{what} in a row failed at once on it, while others ran elsewhere: {results.cause}"


def _set_phase(cluster: Cluster, series: Series, name: str, phase: NodeStanding) -> None:
    results = series.failing[name]
    results.phase = phase
    if phase is NodeStanding.AVOIDED:
        results.named = 0
    if node := cluster.nodes.get(name):
        node_faults.restrict(cluster, node, series.user, series.key, _ACCESS[phase])


def _acquit(cluster: Cluster, series: Series, name: str, results: SeriesResults, good: Run) -> None:
    """The node has been repaired, or else its failures were chance."""
    assert results.last_failed
    repaired = results.confirmed and good.started_at > results.last_failed.run.started_at
    # The failures were no chance if another node that shared them may yet be the cause.
    if not repaired and not any(partner.failures for partner in _partners(series, results)):
        series.chance_failures += min(results.failures, _FEWEST_FAILURES)
    elif repaired and (node := cluster.nodes.get(name)):
        node_faults.note_mended(cluster, node, series.user, str(series.key))
    if name in series.failing:
        _clear(cluster, series, name, retract=not repaired)
    results.failures, results.first_failed = 0, None


def _clear(cluster: Cluster, series: Series, name: str, *, retract: bool) -> None:
    _set_phase(cluster, series, name, NodeStanding.TRUSTED)
    results = series.working[name] = series.failing.pop(name)
    results.failed_trials, results.named, results.confirmed = 0, 0, False
    if retract and (node := cluster.nodes.get(name)):
        node_faults.retract(cluster, node, series.user, str(series.key))
    if not series.failing:
        del cluster.series.failing[series]
        series.nodes_at_fault = False
        _end_probes(cluster, series)


def _expire_failures(cluster: Cluster, series: Series) -> None:
    now = cluster.now.uptime
    # The user will now correct the script, and its failures must not hide a broken node then.
    everywhere = len(series.failing) >= min(_BROKEN_SCRIPT_NODES, len(cluster.nodes))
    broken_script = everywhere and not series.nodes_at_fault
    script_is_over = broken_script and now - series.active_at > _BROKEN_SCRIPT_KEPT_S
    array_is_over = isinstance(series.key, int) and series.key not in cluster.jobs
    for name, results in list(series.failing.items()):
        kept_s = node_faults.REMEMBERED_S if results.failed_trials else _KEPT_S
        excluded = results.phase is NodeStanding.EXCLUDED
        stale = now - results.failed_at > kept_s or name not in cluster.nodes
        if stale or script_is_over or (array_is_over and not excluded):
            _clear(cluster, series, name, retract=False)
            results.failures, results.first_failed = 0, None
        elif (excluded and results.until <= now) or _trial_was_cut_short(results):
            _set_phase(cluster, series, name, NodeStanding.AWAITING_TRIAL)


def _trial_was_cut_short(results: SeriesResults) -> bool:
    """It was deleted, say, or never began."""
    ended = results.trial is not None and results.trial.phase is not RunPhase.ACTIVE
    return results.phase is NodeStanding.ON_TRIAL and ended


def _has_live_run(results: SeriesResults) -> bool:
    good = results.latest_good
    return any(_undecided(results)) or (good is not None and good.run.phase is RunPhase.ACTIVE)


def _is_needed(series: Series, now: float) -> bool:
    idle_s = now - series.active_at
    return (
        bool(series.failing)
        or idle_s < _SWEEP_EVERY_S
        or any(
            _has_live_run(results) or (results.failures and idle_s < _KEPT_S)
            for results in series.working.values()
        )
    )
