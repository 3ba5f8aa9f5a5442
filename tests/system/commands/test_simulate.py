"""`torsion simulate`, which replays a workload log under a policy."""

import gzip
import json

import pytest

# Job 3 fits in before job 2, which needs the whole machine. Job 4 would delay it.
LOG = """; MaxProcs: 4
1 0 0 100 3 -1 -1 3 200 -1 1 1 1 -1 1 -1 -1 -1
2 10 0 100 4 -1 -1 4 200 -1 1 2 1 -1 1 -1 -1 -1
3 20 0 50 1 -1 -1 1 60 -1 1 3 1 -1 1 -1 -1 -1
4 30 0 50 1 -1 -1 1 600 -1 1 4 1 -1 1 -1 -1 -1
"""
EASY = {
    "jobs": 4,
    "mean_wait_s": (90 + 170) / 4,
    "mean_bounded_slowdown": pytest.approx((1 + 1.9 + 1 + 4.4) / 4),
    "max_wait_s": 170,
    "utilisation": 800 / (4 * 250),
}


@pytest.fixture
def admin(make_cluster):
    """A user with a workload log and no daemons."""
    shell = make_cluster()
    (shell.work / "log.swf").write_text(LOG)
    return shell


def figures(shell, *words):
    return json.loads(shell.ok("torsion", "simulate", "--json", *words))


def test_a_log_is_replayed_under_each_policy(admin):
    (admin.work / "log.gz").write_bytes(gzip.compress(LOG.encode()))
    (admin.work / "maui.cfg").write_text("USERWEIGHT 1\nUSERCFG[4] PRIORITY=100\n")
    assert figures(admin, "log.gz", "--policy", "easy") == EASY
    compared = figures(admin, "log.swf", "--policy", "fcfs,default", "--policy", "maui.cfg")
    assert compared["default"].keys() == EASY.keys()
    assert compared["fcfs"]["mean_wait_s"] == (90 + 180 + 170) / 4
    assert compared["maui.cfg"]["mean_wait_s"] == (110 + 40) / 4


def test_policies_are_compared_in_a_table_and_a_plot(admin):
    lines = admin.ok("torsion", "simulate", "log.swf", "--plot", "plot.svg").splitlines()
    assert [line.split()[0] for line in lines] == ["Policy", "easy", "default"]
    assert lines[1].split()[1:] == ["4", "00:01:05", "2.08", "00:02:50", "80.0%"]
    assert "Mean bounded slowdown" in (admin.work / "plot.svg").read_text()


def test_a_clusters_own_accounting_is_replayed(cluster):
    cluster.output_of("true", "-l", "nodes=1:ppn=2")
    cluster.output_of("true", "-l", "walltime=60")
    cluster.ok("torsion", "down")
    assert figures(cluster, cluster.paths.accounting)["jobs"] == 2
    records = "".join(path.read_text() for path in cluster.home.glob("server_priv/accounting/*"))
    (cluster.work / "cut").write_text(records[25:])
    assert figures(cluster, "cut")["jobs"] == 2


def test_bad_input_is_named(admin):
    (admin.work / "headless").write_text(LOG.partition("\n")[2])
    (admin.work / "cut.gz").write_bytes(gzip.compress(LOG.encode())[:-12])
    (admin.work / "bad.cfg").write_text("FSDEPTH many\n")
    for words, code, cause in (
        ("missing", 1, "No such file"),
        (".", 1, "it has no accounting files"),
        ("cut.gz", 1, "cannot replay cut.gz"),
        ("bad.cfg", 1, "line 1 is not 18 numbers"),
        ("headless", 2, "give --procs or --nodes"),
        ("headless --procs 3", 0, "left out 1 job too large"),
        ("log.swf --policy best", 2, "is not a file, nor one of"),
        ("log.swf --policy bad.cfg", 0, "line 1: FSDEPTH has no effect"),
    ):
        result = admin.run("torsion", "simulate", *words.split())
        assert (result.returncode, cause in result.stderr) == (code, True), result
