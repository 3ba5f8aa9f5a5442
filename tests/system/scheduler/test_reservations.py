from tests.support.scheduling import reason, set_policy, submit, wait_for_states
from tests.support.shell import HOST


def test_a_maintenance_window_drains_the_cluster_and_survives_a_crash(cluster):
    running = submit(cluster, 1, "3:00:00")
    made = cluster.run("setres", "-s", "+1:00:00", "-d", "1:00:00", "-n", "maint", "ALL")
    assert made.stdout == (
        "reservation created\n\n\n"
        f"reservation 'maint.0' created on 1 node (4 tasks)\n{HOST}:1\n\n\n"
    )
    assert f"{running} may still be running when it begins" in made.stderr
    cluster.kill("pbs_server")
    cluster.up()
    long, _ = submit(cluster, 1, "2:00:00"), submit(cluster)
    wait_for_states(cluster, "RQR")
    assert "it would run into reservation maint.0" in reason(cluster, long)
    assert "  2 procs available for " in cluster.ok("showbf")
    assert cluster.ok("releaseres", "maint.0") == "\n\nreleased User reservation 'maint.0'\n\n\n"
    wait_for_states(cluster, "RRR")


def test_work_resumes_by_itself_when_a_window_ends(cluster):
    cluster.ok("setres", "-d", "2", "ALL")
    cluster.output_of("true")
    assert "SYSTEM" not in cluster.ok("showres")


def test_reserved_slots_are_for_those_with_access(cluster):
    cluster.ok("setres", "-a", "a", "-a", "b", "-r", "PROCS=1", "-n", "course", "TASKS==3")
    _, outsider = submit(cluster), submit(cluster)
    submit(cluster, 2, "10:00", "-A", "a")
    wait_for_states(cluster, "RQR")
    assert "it has no access to reservation course.0" in reason(cluster, outsider)
    assert "ACL: ACCOUNT==a ACCOUNT==b\n" in cluster.ok("showres", "-v", "course")


def test_a_job_that_names_a_reservation_runs_only_within_it(cluster):
    cluster.ok("setres", "-c", "batch", "-x", "BYNAME", "-d", "1:00:00", "-n", "now", "ALL")
    cluster.ok("setres", "-c", "batch", "-s", "+2:00:00", "-n", "later", "ALL")
    assert "no reservation never" in cluster.run("qsub", "-l", "advres=never", stdin="true").stderr
    submit(cluster)
    later = submit(cluster, 1, "10:00", "-l", "advres=later")
    too_long = submit(cluster, 1, "1:30:00", "-l", "advres=now.0")
    submit(cluster, 1, "10:00", "-W", "x=FLAGS:ADVRES:now.0")
    wait_for_states(cluster, "QQQR")
    assert "its reservation later begins in" in reason(cluster, later)
    assert "it would not end within reservation now.0" in reason(cluster, too_long)


def test_a_standing_reservation_keeps_a_node_for_short_jobs(cluster):
    set_policy(cluster, f"SRCFG[debug] HOSTLIST={HOST} MAXTIME=30:00")
    long, _ = submit(cluster, 1, "1:00:00"), submit(cluster)
    wait_for_states(cluster, "QR")
    assert "it has no access to reservation debug.0" in reason(cluster, long)
    assert "torsion policy unset 'SRCFG[debug]'" in cluster.run("releaseres", "debug.0").stderr
    cluster.ok("torsion", "policy", "unset", "SRCFG[debug]")
    wait_for_states(cluster, "RR")
