"""Acting on the results of a series: avoiding, excluding, trying and trusting its nodes.

`fast_failures` explains the method and its words.
"""

from itertools import islice

from torsion.model.node_fault import NodeFault
from torsion.model.run import Run, RunPhase
from torsion.pbs.escaping import counted
from torsion.rules.events import LogNotice
from torsion.rules.nodes import failure_evidence, node_faults
from torsion.rules.nodes.failure_evidence import FAST_S, MIN_FAILURES, is_beyond_chance, partners
from torsion.rules.state import Cluster
from torsion.rules.tables.failures import NodeStanding, Series, SeriesResults, run_key
from torsion.scheduler.placement.node_exclusions import NodeAccess

# The length of an exclusion, by the number of failed trials. Each trial can cost a job, so trials
# soon become rare.
_EXCLUSION_S = (60, 1800, 7200, 8 * 3600)
# A series with more failing nodes than this is judged once a second, and not at every result.
_FEW_NODES = 8
# The failing nodes may outnumber the others by this much, so that two broken of three are found.
_TOLERATED_MAJORITY = 1
# Recording a fault takes a good witness, so this many are examined beyond those that are needed.
_SPARE_WITNESSES = 8

# The standings of a failing node that has not been found to be at fault.
_SUSPECTED = (NodeStanding.AVOIDED, NodeStanding.LEFT_OUT)
_ACCESS = {
    NodeStanding.TRUSTED: NodeAccess.OPEN,
    NodeStanding.AVOIDED: NodeAccess.LAST_CHOICE,
    NodeStanding.LEFT_OUT: NodeAccess.IF_NEEDED,
    NodeStanding.EXCLUDED: NodeAccess.IF_NEEDED,
    NodeStanding.AWAITING_TRIAL: NodeAccess.OPEN,
    NodeStanding.ON_TRIAL: NodeAccess.IF_NEEDED,
}


# What follows from one result.


def review_after_failure(cluster: Cluster, series: Series, name: str, run: Run) -> None:
    """Acts on a fast failure of which the named node is the likeliest cause."""
    results = series.results_on(name)
    if results.standing is NodeStanding.TRUSTED:
        if not is_beyond_chance(series, results.failures):
            return
        _mark_failing(cluster, series, name)
    elif results.standing is NodeStanding.ON_TRIAL and results.trial is run:
        results.failed_trials += 1
        if series.last_good_start >= results.failing_since:
            results.confirmed = True
        _exclude(cluster, series, name)
    # With many failing nodes, the last judgement stands until the next tick, unless so many nodes
    # are failing that it cannot be right.
    too_many_fail = len(series.failing) > len(series.working) + _TOLERATED_MAJORITY
    if len(series.failing) <= _FEW_NODES or (series.nodes_at_fault and too_many_fail):
        judge(cluster, series)
    elif series.nodes_at_fault and results.standing in _SUSPECTED:
        _exclude(cluster, series, name)


def review_after_good_run(cluster: Cluster, series: Series) -> None:
    """Acts on a good run, which may have been a probe, or may be a new witness."""
    end_probes(cluster, series)
    if 0 < len(series.failing) <= _FEW_NODES:
        judge(cluster, series)


def note_node_works(
    cluster: Cluster, series: Series, name: str, results: SeriesResults, good_run: Run
) -> None:
    """Forgets a node's failures after a good run. It has been repaired, or they were chance."""
    assert results.last_failed
    is_repaired = results.confirmed and good_run.started_at > results.last_failed.run.started_at
    if is_repaired:
        if node := cluster.nodes.get(name):
            node_faults.note_repaired(cluster, node, series.user, str(series.key))
    # The failures do not count as chance while a partner may yet prove to be their cause.
    elif not any(partner.failures for partner in partners(series, results)):
        series.chance_failures += min(results.failures, MIN_FAILURES)
    if name in series.failing:
        trust_again(cluster, series, name, retract_fault=not is_repaired)
    results.forget_failures()


# Judging a whole series.


def judge(cluster: Cluster, series: Series) -> None:
    """Decides whether the failing nodes are at fault, and treats each of them accordingly.

    They are at fault if the series stays alive on other nodes, and on about as many nodes.
    """
    _trust_excused_nodes(cluster, series)
    if not series.failing:
        return
    # An older run that goes on on a failing node shows that the script can work, as a witness does.
    with_survivor = {
        name for name, results in series.failing.items() if failure_evidence.has_survivor(results)
    }
    only_failing_count = len(series.failing) - len(with_survivor)
    max_witnesses = only_failing_count + _SPARE_WITNESSES
    witnesses = list(islice(failure_evidence.witnesses(series), max_witnesses))
    alive_count = len(witnesses) + len(with_survivor)
    series.nodes_at_fault = (
        alive_count > 0 and only_failing_count <= alive_count + _TOLERATED_MAJORITY
    )
    good_submitted_at = min(
        (witness.submitted_at for witness in witnesses if witness.is_good), default=None
    )
    for name in series.failing:
        # A node's own survivor is no evidence against that node.
        has_evidence = witnesses or name not in with_survivor
        if series.nodes_at_fault and has_evidence:
            _blame(cluster, series, name, good_submitted_at)
        else:
            _stop_blaming(cluster, series, name)


def _trust_excused_nodes(cluster: Cluster, series: Series) -> None:
    """Trusts the nodes whose failures are explained by chance, or by a partner that has more."""
    for name, results in list(series.failing.items()):
        partner_fails_more = any(
            partner.failures > results.failures for partner in partners(series, results)
        )
        if partner_fails_more or not is_beyond_chance(series, results.failures):
            trust_again(cluster, series, name, retract_fault=True)


def _blame(cluster: Cluster, series: Series, name: str, good_submitted_at: float | None) -> None:
    """Excludes a node that is at fault.

    `good_submitted_at` is when the earliest of the good witnesses was submitted, if there is one.
    """
    results = series.failing[name]
    assert results.last_failed
    if results.standing in _SUSPECTED:
        _exclude(cluster, series, name)
    # A job that was submitted after all the failed ones may be their corrected version.
    if good_submitted_at is not None and good_submitted_at <= results.last_failed.submitted_at:
        _record_fault(cluster, series, name)
    # The first exclusion may be a false alarm, so it ends as soon as a trial can settle that. This
    # takes a good run elsewhere that started after the failures began.
    is_first_exclusion = results.standing is NodeStanding.EXCLUDED and not results.failed_trials
    if is_first_exclusion and series.last_good_start >= results.failing_since:
        set_standing(cluster, series, name, NodeStanding.AWAITING_TRIAL)


def _stop_blaming(cluster: Cluster, series: Series, name: str) -> None:
    """Makes a failing node merely avoided, because the script may be at fault.

    If it is the only failing node, it stays out after a failed trial, and while it is left out.
    """
    results = series.failing[name]
    is_left_out = results.standing is NodeStanding.LEFT_OUT and cluster.now.uptime < results.until
    stays_out = len(series.failing) == 1 and (results.failed_trials or is_left_out)
    if stays_out or results.standing is NodeStanding.AVOIDED:
        return
    set_standing(cluster, series, name, NodeStanding.AVOIDED)
    if not results.confirmed:
        _retract_fault(cluster, series, name)


# Changing one node's standing.


def set_standing(cluster: Cluster, series: Series, name: str, standing: NodeStanding) -> None:
    """Sets a failing node's standing, and with it the user's access to that node."""
    results = series.failing[name]
    results.standing = standing
    if standing is NodeStanding.AVOIDED:
        results.recorded_failures = 0
    if node := cluster.nodes.get(name):
        node_faults.restrict(cluster, node, series.user, series.key, _ACCESS[standing])


def begin_trial(cluster: Cluster, series: Series, name: str, run: Run) -> None:
    series.failing[name].trial = run
    set_standing(cluster, series, name, NodeStanding.ON_TRIAL)


def trust_again(cluster: Cluster, series: Series, name: str, *, retract_fault: bool) -> None:
    """Moves a node from the series' failing nodes back to its working nodes."""
    set_standing(cluster, series, name, NodeStanding.TRUSTED)
    results = series.working[name] = series.failing.pop(name)
    results.failed_trials = 0
    results.recorded_failures = 0
    results.confirmed = False
    if retract_fault:
        _retract_fault(cluster, series, name)
    if not series.failing:
        del cluster.series.failing[series]
        series.nodes_at_fault = False
        end_probes(cluster, series)


def _mark_failing(cluster: Cluster, series: Series, name: str) -> None:
    results = series.failing[name] = series.working.pop(name)
    cluster.series.failing[series] = None
    results.until = cluster.now.uptime + FAST_S
    has_partners = len(results.suspects) > 1
    standing = NodeStanding.LEFT_OUT if has_partners else NodeStanding.AVOIDED
    set_standing(cluster, series, name, standing)


def _exclude(cluster: Cluster, series: Series, name: str) -> None:
    results = series.failing[name]
    duration_s = _EXCLUSION_S[min(results.failed_trials, len(_EXCLUSION_S) - 1)]
    results.until = cluster.now.uptime + duration_s
    set_standing(cluster, series, name, NodeStanding.EXCLUDED)
    if results.failed_trials:
        text = f"node {name} gets none of {series.user}'s jobs for {duration_s} s"
        cluster.effects.append(LogNotice(f"{text}: {_describe(series, results)}", warning=True))


# The fault that users and admins see on the node.


def _record_fault(cluster: Cluster, series: Series, name: str) -> None:
    results = series.failing[name]
    node = cluster.nodes.get(name)
    if node is None or results.recorded_failures == results.failures:
        return
    # Every partner must have had a good run since the failures began, or it might be the cause.
    since = results.failing_since
    if any(partner.last_good_start < since for partner in partners(series, results)):
        return
    results.recorded_failures = results.failures
    results.suspects = ()
    fault = NodeFault(
        source=str(series.key),
        text=_describe(series, results),
        remedy=(
            f"`torsion history --failed --node {name}` lists them;"
            f" repair {name}, then `pbsnodes -c {name}`"
        ),
        at=cluster.now.wall - (cluster.now.uptime - results.failed_at),
        since=since,
        confirmed=results.confirmed,
    )
    node_faults.record(cluster, node, series.user, fault)


def _retract_fault(cluster: Cluster, series: Series, name: str) -> None:
    if node := cluster.nodes.get(name):
        node_faults.retract(cluster, node, series.user, str(series.key))


def _describe(series: Series, results: SeriesResults) -> str:
    if isinstance(series.key, int):
        runs = f"{counted(results.failures, 'element')} of {series.user}'s array {series.key}"
    else:
        runs = f"{counted(results.failures, 'job')} of {series.user}'s"
    return f"{runs} in a row failed at once on it, while others ran elsewhere: {results.cause}"


# Probes.


def start_probes(cluster: Cluster, series: Series, run: Run) -> None:
    """Makes a new run the probe of each partner that it uses without the suspected node.

    A partner that has shared all the suspected node's failures may be their real cause. So it gets
    no more of the user's runs until its probe has a result.
    """
    if len(series.failing) > _FEW_NODES:
        return
    run_nodes = {allocation.node for allocation in run.allocations}
    for suspect, results in series.failing.items():
        is_kept_out = _ACCESS[results.standing] is NodeAccess.IF_NEEDED
        if suspect in run_nodes or not is_kept_out:
            continue
        for name in run_nodes.intersection(results.suspects):
            if series.results_on(name).failures == results.failures and name in cluster.nodes:
                series.probes[name] = run
                _restrict_for_probe(cluster, series, name, NodeAccess.PAUSED)


def end_probes(cluster: Cluster, series: Series) -> None:
    """Opens the nodes whose probes have a result, have ended, or are no longer needed."""
    for name, run in list(series.probes.items()):
        is_undecided = run_key(run) in series.results_on(name).undecided
        if not (is_undecided and run.phase is RunPhase.ACTIVE and series.failing):
            del series.probes[name]
            _restrict_for_probe(cluster, series, name, NodeAccess.OPEN)


def _restrict_for_probe(cluster: Cluster, series: Series, name: str, access: NodeAccess) -> None:
    if node := cluster.nodes.get(name):
        node_faults.restrict(cluster, node, series.user, (series.key, "probe"), access)
