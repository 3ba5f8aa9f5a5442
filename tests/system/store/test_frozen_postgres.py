"""A real cluster whose PostgreSQL stands still."""

from contextlib import closing

from tests.support.cluster import Cluster
from tests.support.postgres import Postgres
from tests.support.shell import check_no_faults, wait_until

CAUSE = "it does not answer"


def test_commands_say_why_while_the_database_is_frozen_and_then_all_goes_on(tmp_path):
    with closing(Postgres()) as postgres:
        cluster = Cluster(tmp_path, new_store=postgres.new_database)
        try:
            _freeze_and_thaw(cluster, postgres)
        finally:
            cluster.destroy()
    check_no_faults(cluster.home)


def _freeze_and_thaw(cluster, postgres):
    cluster.up()
    job_id, _ = cluster.start_gated("-r", "n", then="exit 7")
    server = cluster.daemon("pbs_server")
    with postgres.frozen():
        submitting = cluster.spawn("qsub", "-b", "600", "-h", "/etc/profile")
        backup = cluster.spawn("torsion", "backup", "copy.db")
        cluster.open_gate()
        wait_until(lambda: "no server leads" in cluster.run("torsion", "status").stdout)
        assert CAUSE in cluster.run("torsion", "status").stdout
        advice = " ".join(cluster.run("torsion", "doctor").stdout.split())
        assert CAUSE in advice and "repair PostgreSQL" in advice
        assert CAUSE in backup.communicate()[1] and not list(cluster.work.glob("*copy.db*"))
    assert submitting.communicate()[0].startswith("1.")
    assert cluster.run("torsion", "wait", job_id).returncode == 7
    assert cluster.states() == "CH" and cluster.daemon("pbs_server") == server

    with postgres.frozen():
        cluster.ok("torsion", "down")
    # It ended by itself, and did not have to be killed.
    assert cluster.server_log().endswith("stopped\n")
