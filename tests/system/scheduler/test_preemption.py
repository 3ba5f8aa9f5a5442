"""Real jobs give way to a preemptor, and come back."""

from tests.support.checkpoints import SAVING_COUNTER, Logs, assert_counts_up, await_growth
from tests.support.scheduling import reason, submit, wait_for_states
from tests.support.shell import is_alive, wait_until


def test_victims_of_each_kind_give_way_and_come_back(cluster):
    cluster.qmgr(
        "create queue urgent queue_type = execution, Priority = 10, enabled = true, started = true"
    )
    for line in (
        "CLASSCFG[urgent] JOBFLAGS=PREEMPTOR",
        "CLASSCFG[batch] JOBFLAGS=PREEMPTEE PREEMPTPOLICY=SUSPEND QLIST=cheap,saved",
        "QOSCFG[cheap] PREEMPTPOLICY=REQUEUE",
        "QOSCFG[saved] PREEMPTPOLICY=CHECKPOINT",
    ):
        cluster.ok("changeparam", line)
    _, suspended = cluster.start_gated()
    requeued, killed = cluster.start_gated("-l", "qos=cheap")
    cluster.start_gated("-l", "qos=cheap", "-r", "n")
    counts = cluster.work / "counts"
    saved = cluster.qsub(SAVING_COUNTER, "-l", "qos=saved", "-c", "signal=USR1", "-o", counts)
    await_growth(Logs(cluster, saved))

    hopeless = submit(cluster, 4, "10:00", "-q", "urgent")
    assert "no jobs to preempt" in reason(cluster, hopeless) and cluster.states() == "RRRRQ"
    cluster.ok("qalter", "-l", "nodes=1:ppn=3", urgent := hopeless)
    wait_for_states(cluster, "SQRQR")
    wait_until(lambda: suspended.status() == "stopped" and not is_alive(killed))
    for victim in ("0", requeued, saved):
        assert f"job {urgent}" in reason(cluster, victim)
        assert f"job {urgent}" in cluster.ok("tracejob", victim)

    cluster.ok("qdel", urgent)
    wait_for_states(cluster, "RRRRC")
    await_growth(Logs(cluster, saved))
    cluster.open_gate()
    wait_for_states(cluster, "CCCCC")
    outcomes = [(job["exit_status"], job["start_count"]) for job in cluster.jobs().values()]
    assert outcomes[:4] == [("0", "1"), ("0", "2"), ("0", "1"), ("0", "2")]
    assert_counts_up(counts)
