"""An admin's sweeping commands take other users' jobs only when they say so."""


def test_waiting_jobs_of_others_outlive_qdel_all_and_killing_the_running_ones(network, node, alice):
    admin = network.admin
    running, _ = alice.start_gated("-l", "nodes=1:ppn=4")
    waiting = alice.qsub("true")
    assert "say `everyone`" in admin.run("qdel", "all").stderr
    assert alice.states(running, waiting) == "RQ"

    assert "scheduling is off" in admin.ok("torsion", "down", "--kill-jobs")
    admin.up()
    assert alice.wait_for(running)["exit_status"] == "271"
    assert alice.states(waiting) == "Q"
    admin.ok("qdel", "everyone")
    assert alice.states(waiting) == "C"
