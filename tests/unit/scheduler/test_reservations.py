"""An admin's reservations, and standing ones."""

from tests.support.scheduling import reason, set_policy, submit
from tests.support.shell import HOST


def test_a_maintenance_window_drains_the_cluster_and_survives_a_crash(site):
    running = submit(site, 1, "3:00:00")
    made = site.run("setres", "-s", "+1:00:00", "-d", "1:00:00", "-n", "maint", "ALL")
    assert made.stdout == (
        "reservation created\n\n\n"
        f"reservation 'maint.0' created on 1 node (4 tasks)\n{HOST}:1\n\n\n"
    )
    assert f"{running} may still be running when it begins" in made.stderr
    site.restart()
    long, _ = submit(site, 1, "2:00:00"), submit(site)
    assert site.states("-t") == "RQR"
    assert "it would run into reservation maint.0" in reason(site, long)
    assert "  2 procs available for " in site.ok("showbf")
    assert site.ok("releaseres", "maint.0") == "\n\nreleased User reservation 'maint.0'\n\n\n"
    assert site.states("-t") == "RRR"


def test_work_resumes_by_itself_when_a_window_ends(site):
    site.ok("setres", "-d", "2", "ALL")
    job = site.qsub("true")
    assert site.states(job) == "Q"
    site.wait(2)
    assert site.finished(job)["exit_status"] == "0"
    assert "SYSTEM" not in site.ok("showres")


def test_reserved_slots_are_for_those_with_access(site):
    site.ok("setres", "-a", "a", "-a", "b", "-r", "PROCS=1", "-n", "course", "TASKS==3")
    _, outsider = submit(site), submit(site)
    submit(site, 2, "10:00", "-A", "a")
    assert site.states("-t") == "RQR"
    assert "it has no access to reservation course.0" in reason(site, outsider)
    assert "ACL: ACCOUNT==a ACCOUNT==b\n" in site.ok("showres", "-v", "course")


def test_a_job_that_names_a_reservation_runs_only_within_it(site):
    site.ok("setres", "-c", "batch", "-x", "BYNAME", "-d", "1:00:00", "-n", "now", "ALL")
    site.ok("setres", "-c", "batch", "-s", "+2:00:00", "-n", "later", "ALL")
    assert "no reservation never" in site.run("qsub", "-l", "advres=never", stdin="true").stderr
    submit(site)
    later = submit(site, 1, "10:00", "-l", "advres=later")
    too_long = submit(site, 1, "1:30:00", "-l", "advres=now.0")
    submit(site, 1, "10:00", "-W", "x=FLAGS:ADVRES:now.0")
    assert site.states("-t") == "QQQR"
    assert "its reservation later begins in" in reason(site, later)
    assert "it would not end within reservation now.0" in reason(site, too_long)


def test_a_standing_reservation_keeps_a_node_for_short_jobs(site):
    set_policy(site, f"SRCFG[debug] HOSTLIST={HOST} MAXTIME=30:00")
    long, _ = submit(site, 1, "1:00:00"), submit(site)
    assert site.states("-t") == "QR"
    assert "it has no access to reservation debug.0" in reason(site, long)
    assert "torsion policy unset 'SRCFG[debug]'" in site.run("releaseres", "debug.0").stderr
    site.ok("torsion", "policy", "unset", "SRCFG[debug]")
    assert site.states("-t") == "RR"
