"""How the scheduler shares nodes between users."""

from tests.support.scheduling import ENDLESS, reason, set_policy, submit
from tests.support.shell import HOST


def test_a_bulk_submitter_does_not_starve_anothers_job(site, alice, bob):
    site.qmgr(f"set node {HOST} np = 1")
    alice.qsub(ENDLESS, "-t", "1-500", "-l", "nodes=1:ppn=1,walltime=10:00")
    single = submit(bob)
    assert "alice's large batch of jobs takes turns with other users' jobs" in reason(alice, "0[2]")
    alice.ok("qdel", "0[1]")
    assert alice.states(single) == "R"


def test_a_node_can_be_kept_to_one_user_at_a_time(site, alice, bob):
    set_policy(site, "NODEACCESSPOLICY SINGLEUSER")
    own = [submit(alice), submit(alice)]
    other = submit(bob)
    assert alice.states("-t") == "RRQ"
    assert f"{HOST} has another user's job" in reason(alice, other)
    alice.ok("qdel", *own)
    assert alice.states("-t") == "CCR"
