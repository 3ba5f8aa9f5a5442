import gzip
import time

import pytest

from tests.support.shell import number_of

DUMP = """#
# Create queues and set their attributes.
#
create queue long
set queue long queue_type = Execution
set queue long max_user_queuable = 50
set queue long resources_max.walltime = 72:00:00
set queue long resources_max.colour = blue
set queue long acl_users = ann
set queue long acl_users += ben
set queue long enabled = True
set queue long started = True
set server scheduling = False
set server default_queue = long
set server mom_job_sync = True
set server next_job_number = 4711
"""
NODES = "# rack one\nc[08-10] np=16 ib big\ng1 np = 8 gpus=2 mom_service_port=30001\nold1:ts\n"
MOM_CONFIG = """$pbsserver head
$usecp *:/home /home
$usecp *:/data /mnt/data
$node_check_interval 2,jobstart
$prologalarm 600
arch x86
"""
MAUI = """SERVERHOST head
FSPOLICY DEDICATEDPS
FSWEIGHT 1
FSUSERWEIGHT 1
USERCFG[DEFAULT] FSTARGET=10
CLASSCFG[long] MAXJOB=4
NODECFG[g1] MAXJOB=2
"""


def ended(number, user, hours, cores, days_ago=0):
    end = int(time.time()) - 60 - days_ago * 86400
    return (
        f"01/02/2026 03:04:05;E;{number}.head;user={user} group=lab queue=long ctime=1 qtime=1"
        f" start={end - hours * 3600} exec_host=c08/0-{cores - 1} end={end} Exit_status=0\n"
    )


@pytest.fixture
def site(cluster):
    """The names give nothing away."""
    for name, text in zip("abcd", (MAUI, MOM_CONFIG, NODES, DUMP), strict=True):
        (cluster.work / name).write_text(text)
    (folder := cluster.work / "e").mkdir()
    (folder / "20260101.gz").write_bytes(gzip.compress(ended(7, "ann", 9, 9, 300).encode()))
    (folder / "20260102").write_text(ended(5000, "ann", 3, 10) + ended("4990[2]", "ben", 5, 2))
    return list("abcde")


def everything(cluster):
    commands = ("print server", "list server next_job_number", "list node @active np,properties")
    return [cluster.ok("qmgr", "-c", it) for it in commands], cluster.ok("showconfig")


def shares(cluster):
    rows = map(str.split, cluster.ok("diagnose", "-f").splitlines())
    return {it[0].rstrip("*"): it[1] for it in rows if it and it[0].rstrip("*") in ("ann", "ben")}


def test_a_site_moves_in_and_is_told_what_was_left_out(cluster, site):
    before = everything(cluster)
    trial = cluster.run("torsion", "import", "--dry-run", *site)
    assert everything(cluster) == before
    assert not shares(cluster)

    done = cluster.run("torsion", "import", *site)
    assert (done.returncode, done.stderr) == (0, trial.stderr)
    assert done.stdout == trial.stdout.replace("would import", "imported")
    for result in ("1 queue", "5 nodes", "job numbers from 5001", "40 core-hours"):
        assert f"imported {result}" in done.stdout
    remarks = (
        *("d, line 13: left out scheduling", "c, line 4: left out old1:ts"),
        *("b, line 1: left out $pbsserver", "b, line 4: left out $node_check_interval jobstart"),
        *("b, line 6: left out arch", "d, line 8: set queue long resources_max.colour = blue is"),
        *("d, line 15: mom_job_sync has no", "c, line 3: mom_service_port has no"),
        *("queue batch is not among the site's", "a, line 1: SERVERHOST has no effect"),
    )
    assert len(done.stderr.splitlines()) == len(remarks)
    assert [it for it in remarks if it not in done.stderr] == []

    cluster.kill("pbs_server")
    cluster.up()
    printed = cluster.ok("qmgr", "-c", "print server; print node c09,g1,old1").splitlines()
    assert set(printed) >= {
        *("set queue long resources_max.walltime = 72:00:00", "set queue long acl_users += ben"),
        *("set server login_shell = always", "set server query_other_jobs = False"),
        *("set server scheduling = True", "set server node_check_interval = 90"),
        *('set server usecp += "*:/data /mnt/data"', "set server prologalarm = 600"),
        *("set node c09 np = 16", "set node c09 properties += big", "set node g1 gpus = 2"),
        "set node old1 np = 1",
    }
    assert shares(cluster) == {"ann": "75.00", "ben": "25.00"}
    assert int(number_of(cluster.qsub("true", "-h"))) == 5001


def test_importing_again_changes_nothing(cluster, site):
    cluster.ok("torsion", "import", *site)
    once = everything(cluster), cluster.ok("diagnose", "-f")
    cluster.ok("torsion", "import", *site, "e/20260102")
    assert (everything(cluster), cluster.ok("diagnose", "-f")) == once


def test_the_sites_own_settings_beat_torques_defaults(cluster):
    (cluster.work / "dump").write_bytes("set server query_other_jobs = True\r\n".encode("utf-16"))
    cluster.ok("torsion", "import", "-", "dump", stdin="$source_login_batch false")
    printed = cluster.ok("qmgr", "-c", "print server")
    assert "query_other_jobs = True" in printed
    assert "login_shell = never" in printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"FSDEPTH many\n", "line 1"),
        (b"Dear admin,\nthanks\n", "it is not qmgr's output"),
        (gzip.compress(b"x" * 99)[:-9], "ended before"),
    ],
    ids=["wrong policy", "unknown kind", "cut short"],
)
def test_one_wrong_file_changes_nothing(cluster, site, content, cause):
    (cluster.work / "a").write_bytes(content)
    before, refused = everything(cluster), cluster.run("torsion", "import", *site)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert cause in refused.stderr
    assert "nothing was changed" in refused.stderr
    assert everything(cluster) == before


def test_a_queue_that_comes_closed_is_pointed_out(cluster):
    result = cluster.run(
        "torsion", "import", "-", stdin=DUMP.replace("enabled = True", "enabled = False")
    )
    assert result.returncode == 0 and "`qenable long` opens it" in result.stderr
