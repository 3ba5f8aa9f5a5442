"""`torsion import`, which takes over a TORQUE site's settings and usage."""

import bz2
import gzip
import lzma
import tarfile
from functools import partial

import pytest

from tests.support.bench import MIDNIGHT
from tests.support.shell import number_of
from tests.support.torque_site import DUMP, MAUI, MOM_CONFIG, NODES, end_record

ended = partial(end_record, now=MIDNIGHT)


@pytest.fixture
def files(site):
    """Writes a site's files under names that do not reveal their kinds."""
    for name, text in zip("abcd", (MAUI, MOM_CONFIG, NODES, DUMP), strict=True):
        (site.work / name).write_text(text)
    (directory := site.work / "e").mkdir()
    (directory / "20260101.gz").write_bytes(gzip.compress(ended(7, "ann", 9, 9, 300).encode()))
    (directory / "20260102").write_text(ended(5000, "ann", 3, 10) + ended("4990[2]", "ben", 5, 2))
    return list("abcde")


def all_settings(site):
    commands = ("print server", "list server next_job_number", "list node @active np,properties")
    return [site.ok("qmgr", "-c", command) for command in commands], site.ok("showconfig")


def fairshares(site):
    rows = map(str.split, site.ok("diagnose", "-f").splitlines())
    return {
        row[0].rstrip("*"): row[1] for row in rows if row and row[0].rstrip("*") in ("ann", "ben")
    }


def test_a_site_is_imported_with_a_warning_for_all_that_is_left_out(site, files):
    site.qmgr("set server login_shell = never")
    before = all_settings(site)
    trial = site.run("torsion", "import", "--dry-run", *files)
    assert all_settings(site) == before
    assert not fairshares(site)

    done = site.run("torsion", "import", *files)
    assert (done.returncode, done.stderr) == (0, trial.stderr)
    assert done.stdout == trial.stdout.replace("would import", "imported")
    for result in ("1 queue", "5 nodes", "job numbers from 5001", "40 core-hours"):
        assert f"imported {result}" in done.stdout
    remarks = (
        "d, line 13: left out scheduling",
        "c, line 4: left out old1:ts",
        "b, line 1: left out $pbsserver",
        "b, line 6: left out arch",
        "d, line 8: set queue long resources_max.colour = blue is",
        "d, line 15: mom_job_sync has no",
        "c, line 3: mom_service_port has no",
        "queue batch is not among the site's",
        "a, line 1: SERVERHOST has no effect",
    )
    assert len(done.stderr.splitlines()) == len(remarks)
    assert [remark for remark in remarks if remark not in done.stderr] == []

    site.restart()
    printed = site.ok("qmgr", "-c", "print server; print node c09,g1,old1").splitlines()
    assert set(printed) >= {
        "set queue long resources_max.walltime = 72:00:00",
        "set queue long acl_users += ben",
        "set server login_shell = never",
        "set server query_other_jobs = False",
        "set server scheduling = True",
        "set server node_check_interval = 90",
        'set server usecp += "*:/data /mnt/data"',
        "set server prologalarm = 600",
        "set node c09 np = 16",
        "set node c09 properties += big",
        "set node g1 gpus = 2",
        "set node old1 np = 1",
        "set server node_check_at = jobstart",
    }
    assert fairshares(site) == {"ann": "75.00", "ben": "25.00"}
    assert int(number_of(site.qsub("true", "-h"))) == 5001


def test_importing_again_changes_nothing(site, files):
    site.ok("torsion", "import", *files)
    once = all_settings(site), site.ok("diagnose", "-f")
    site.ok("torsion", "import", *files, "e/20260102")
    assert (all_settings(site), site.ok("diagnose", "-f")) == once


def test_the_sites_own_settings_beat_torques_defaults(site):
    (site.work / "dump").write_bytes(
        "create queue q\r\nset server query_other_jobs = True\r\n".encode("utf-16")
    )
    site.ok("torsion", "import", "-", "dump", stdin="$source_login_batch false")
    printed = site.ok("qmgr", "-c", "print server")
    assert "query_other_jobs = True" in printed
    assert "login_shell = never" in printed


WRONG_FILES = [
    (b"cd work\nrm -f out\n./solve\n", "is not a maui.cfg"),
    (b"Dear admin,\nthanks\n", "it is not qmgr's output"),
    (b"# to do\n", "it is empty"),
    (b"PK\3\4\0\0 np=4\n", "it is not text"),
    (gzip.compress(tarfile.TarInfo("nodes").tobuf() + NODES.encode()), "unpack it first"),
    (b"Server head\n\tserver_state = Active\n\tlog_events = 511\n", "it is a listing"),
    (b"c08\n     state = free\n     np = 4\n", "it is a listing"),
    (gzip.compress(b"x" * 99)[:-9], "ended before"),
    (lzma.compress(b"x" * 99)[:30] + bytes(60), "Corrupt"),
    (b"BZh9" + bytes(60), "Invalid data"),
]


def test_one_wrong_file_changes_nothing(site, files):
    before = all_settings(site)
    for content, cause in WRONG_FILES:
        (site.work / "a").write_bytes(content)
        refused = site.run("torsion", "import", *files)
        assert (refused.returncode, refused.stdout) == (1, ""), cause
        assert cause in refused.stderr
        assert "nothing was changed" in refused.stderr
    assert all_settings(site) == before


@pytest.mark.parametrize(("setting", "remedy"), [("enabled", "qenable"), ("started", "qstart")])
def test_a_queue_that_comes_closed_is_pointed_out(site, setting, remedy):
    dump = DUMP.replace(f"{setting} = True", f"{setting} = False")
    result = site.run("torsion", "import", "-", stdin=dump)
    assert result.returncode == 0 and f"`{remedy} long`" in result.stderr


def imported(site, *texts):
    """Imports the texts, and returns all that was printed and the lines of `print server`."""
    for index, text in enumerate(texts):
        (site.work / str(index)).write_text(text)
    result = site.run("torsion", "import", *map(str, range(len(texts))))
    assert result.returncode == 0, result
    return result.stdout + result.stderr, site.ok("qmgr", "-c", "print server").splitlines()


def test_files_that_come_one_by_one_do_not_undo_each_other(site):
    imported(site, "$source_login_batch false\n$usecp *:/home /home")
    said, _ = imported(site, "set server default_queue = batch")
    assert "imported query_other_jobs = False, as TORQUE has by default" in said
    imported(site, "set server query_other_jobs = True")
    imported(site, "create node n1\nset node n1 np = 2\nset server kill_delay = 3")
    _, printed = imported(site, "$usecp *:/home /nfs/home")
    assert {"set server login_shell = never", "set server query_other_jobs = True"} <= set(printed)
    assert [line for line in printed if "usecp" in line] == [
        'set server usecp = "*:/home /nfs/home"'
    ]


def test_nodes_configs_that_disagree_are_pointed_out(site):
    said, printed = imported(site, "$tmpdir /tmp\n$prologalarm 9", "$tmpdir /x\n$prologalarm 9")
    assert "0, line 1: left out tmpdir = /tmp" in said and said.count("warning") == 1
    assert "set server tmpdir = /x" in printed


def test_a_dump_is_read_as_torque_prints_it(site):
    nodes = "".join(
        f"create node n{number}\nset node n{number} status += uname=Linux #1 SMP\n"
        for number in range(20_000)
    )
    said = site.run("torsion", "import", "--dry-run", "-", stdin=nodes)
    assert "20000 nodes: n0, n1, n10," in said.stdout
    assert "line 2 and 19999 more: status has no effect" in said.stderr

    dump = """create queue batch
set queue batch resources_default.scratch = 10
set queue batch comment = one; set queue batch Priority = 3
set server extra_resc = licence
set server extra_resc += scratch
set server mail_subject_fmt = Job #%i, it's done; s is  here, x=1
"""
    for _ in range(2):
        said, printed = imported(site, dump)
        assert "warning" not in said
        assert set(printed) >= {
            "set queue batch resources_default.scratch = 10",
            "set queue batch Priority = 3",
            'set server mail_subject_fmt = "Job #%i, it\'s done; s is  here, x=1"',
        }


def test_a_nodes_file_loses_only_what_is_wrong_in_it(site):
    said, _ = imported(site, "n20 np=4 \\\n  fast rack:1 ib\n")
    assert "imported 1 node: n20\n" in said and "line 1: left out a property: 'rack:1'" in said
    assert "properties = fast,ib" in site.ok("pbsnodes", "n20")


@pytest.mark.parametrize(
    ("name", "text", "nodes"),
    [
        ("nodes", "alpha\nbeta fast\n", "alpha, beta"),
        ("list", "n1\nn2 fast\n", "n1, n2"),
        ("server_name", "head01.example.org\n", None),
        ("nodes.txt", "No Active Nodes, nothing done.\n", None),
        ("hosts", "127.0.0.1 localhost\n10.0.0.1 n1\n", None),
    ],
)
def test_a_list_of_bare_names_needs_more_evidence_to_count_as_a_nodes_file(site, name, text, nodes):
    (site.work / name).write_text(text)
    result = site.run("torsion", "import", "--dry-run", name)
    assert result.stdout == (f"would import 2 nodes: {nodes}\n" if nodes else "")
    assert nodes or "call it `nodes`" in result.stderr


def test_each_past_run_counts_once_and_in_full(site):
    overran = ended(1, "ann", 1, 1).replace("Exit_", "Resource_List.walltime=00:10:00 Exit_")
    rerun = ended(2, "ann", 1, 2).replace(";E;", ";R;") + "01/02/2026 03:04:05;R;3.head;\n"
    old = site.work / "logs/old"
    old.mkdir(parents=True)
    (old / "20260101.bz2").write_bytes(bz2.compress(overran.encode()))
    (old / "20260102.xz").write_bytes(lzma.compress(rerun.encode()))
    twice = ended(4, "ann", 1, 4)
    (old.parent / "20260103").write_text(twice)
    (old.parent / "20260103.gz").write_bytes(gzip.compress(twice.encode()))
    (old.parent / "20260104.zst").touch()
    piped = twice + "".join(ended(number, "ben", 1, 1) for number in range(5, 1005))
    result = site.run("torsion", "import", "logs", "-", stdin=piped)
    assert "1007 core-hours" in result.stdout and "job numbers from 1005" in result.stdout
    assert "left out logs/20260103.gz, logs/20260104.zst:" in result.stderr
    assert "left out 1 record already read" in result.stderr


def test_the_whole_of_server_priv_can_be_named(site):
    for directory in ("priv/accounting", "elsewhere"):
        (site.work / directory).mkdir(parents=True)
    (site.work / "priv/nodes").write_text("n1 np=2\n")
    (site.work / "priv/accounting/2026").symlink_to("../../elsewhere")
    (site.work / "elsewhere/loop").symlink_to("../priv")
    (site.work / "elsewhere/20260101").touch()
    record = ended(700, "ann", 1, 1).encode("utf-16")
    (site.work / "elsewhere/20260101.gz").write_bytes(gzip.compress(record))
    result = site.run("torsion", "import", "priv", "./priv")
    assert result.stderr == ""
    assert "1 node: n1" in result.stdout and "job numbers from 701" in result.stdout
