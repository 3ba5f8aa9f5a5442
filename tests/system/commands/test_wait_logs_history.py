"""`torsion wait`, `logs`, `history`, `usage` and `top`."""

import csv
import json
import sys

from tests.support.shell import HOST, wait_until
from tests.support.terminal import Terminal

GATED = 'until [ -e "$PBS_O_WORKDIR/gate" ]; do sleep 0.05; done'
BUSY = f"""#!{sys.executable} -S
import time
held = b"x" * 50_000_000
while time.process_time() < 0.5: pass
"""


def test_wait_shows_an_arrays_progress_and_exits_with_the_result(cluster):
    good = cluster.qsub("true")
    array = cluster.qsub(f"[ $PBS_ARRAYID -le 3 ] || {{ {GATED}; exit 6; }}", "-t", "1-5")
    late = cluster.run("torsion", "wait", "--timeout", "1", good, array)
    assert late.returncode == 124 and "is still running" in late.stderr
    terminal = Terminal(cluster, good, array, command=("torsion", "wait"), env={"TERM": "xterm"})
    terminal.expect("3/5")
    cluster.open_gate()
    terminal.expect("5/5")
    terminal.expect("3 succeeded, 2 failed")
    assert terminal.process.wait() == 6
    assert cluster.ok("torsion", "wait", good, "1[2]") == ""
    cluster.ok("qdel", deleted := cluster.qsub("true", "-h"))
    codes = [cluster.run("torsion", "wait", job).returncode for job in (deleted, "9", "x", "x y")]
    assert codes == [1, 153, 153, 1]


def test_logs_follows_from_before_the_start_and_across_a_restart_of_the_server(cluster):
    (cluster.work / "out").write_text("of an earlier job\n")
    script = f"echo first; echo oops >&2; {GATED}; head -c 600000 /dev/zero | tr '\\0' x"
    job_id = cluster.qsub(script, "-h", "-o", "out")
    following = cluster.spawn("torsion", "logs", "-f", job_id)
    assert "it has a user hold" in following.stderr.readline()
    cluster.ok("qrls", job_id)
    assert following.stdout.readline() == "first\n"
    wait_until(lambda: cluster.ok("torsion", "logs", "-e", job_id) == "oops\n")
    cluster.kill("pbs_server")
    cluster.open_gate()
    cluster.up()
    assert (following.stdout.read(), following.wait()) == ("x" * 600000, 0)
    assert len(cluster.ok("torsion", "logs", job_id)) == 600006
    (cluster.work / "out").unlink()
    assert "out: No such file" in cluster.run("torsion", "logs", job_id).stderr
    array = cluster.qsub("echo $PBS_ARRAYID >&2", "-t", "1-2", "-j", "oe")
    assert cluster.ok("torsion", "logs", "-f", array) == "1\n2\n"
    assert cluster.ok("torsion", "logs", "-fe", "1[2]") == "2\n"

    (cluster.work / "word").write_text("old\n")
    again = cluster.qsub('cat "$PBS_O_WORKDIR/word"; grep -q new "$PBS_O_WORKDIR/word" || sleep 99')
    following = cluster.spawn("torsion", "logs", "-f", again)
    assert following.stdout.readline() == "old\n"
    (cluster.work / "word").write_text("new and longer\n")
    cluster.ok("qrerun", again)
    assert following.stdout.read() == "new and longer\n"


def test_history_and_usage_filter_and_add_up(cluster):
    def report(*words):
        return json.loads(cluster.ok("torsion", *words, "--json"))

    cluster.qmgr("create queue long queue_type = execution, enabled = true, started = true")
    cluster.qmgr("set server keep_completed = 0")
    cluster.qsub(BUSY, "-N", "=HYPERLINK(1)", "-A", "physics", "-l", "nodes=1:ppn=2,mem=200mb")
    cluster.qsub("exit $PBS_ARRAYID", "-t", "0-1", "-N", "sweep", "-q", "long", "-A", "@x")
    cluster.qsub("true", "-h")
    cluster.run("torsion", "wait", "0", "1[]")

    first, *elements = jobs = report("history")
    assert [job["id"].split(".")[0] for job in jobs] == ["0", "1[0]", "1[1]"]
    assert first["cpu_s"] >= 0.5 and 0 < first["cpu_efficiency"] <= 0.6
    assert abs(first["core_hours"] - 2 * first["walltime_s"] / 3600) < 1e-5
    assert 0.2 < first["memory_efficiency"] < 0.5 and elements[0]["memory_efficiency"] is None
    (node,) = first["nodes"]
    for words, count in (
        ("--failed", 1), ("-q long", 2), ("-A physics,other", 1), ("-N sw*", 2), ("-u nobody", 0),
        (f"-g {first['group']}", 3), ("--since 2099-01-01", 0), ("--since all --until 1h", 0),
        ("-N sweep", 2), ("-N sweep-1", 1), (f"--node other,{node}", 3), ("--node other", 0),
    ):  # fmt: skip
        assert len(report("history", *words.split())) == count, words
    rows = list(csv.DictReader(cluster.ok("torsion", "history", "--csv").splitlines()))
    assert (rows[0]["name"], rows[1]["account"]) == ("'=HYPERLINK(1)", "'@x")
    heading, line, *_ = cluster.ok("torsion", "history").splitlines()
    assert heading.split()[-4:] == ["CPU", "MEMORY", "NODE", "OUTCOME"] and "=HYPERLINK(1)" in line
    assert line.split()[-2] == rows[0]["nodes"] == node

    batch, long = report("usage", "--by", "queue")
    assert (batch["queue"], batch["jobs"], long["jobs"], long["failed"]) == ("batch", 1, 2, 1)
    assert all(
        batch[name] == first[name] for name in ("core_hours", "cpu_efficiency", "memory_efficiency")
    )
    assert report("usage")[0]["user"] == first["user"]
    assert cluster.ok("torsion", "usage", "--by", "account").splitlines()[-1].split()[:2] == [
        "total",
        "3",
    ]
    assert "Unknown queue" in cluster.run("torsion", "usage", "-q", "nope").stderr
    assert "is not a time such as" in cluster.run("torsion", "usage", "--since", "soon").stderr


def test_top_shows_changes_until_q(cluster):
    cluster.start_gated("-N", "[red]x[/red]")
    once = cluster.ok("torsion", "top")
    assert "1/4 slots" in once and "[red]x[/red]" in once and HOST in once
    terminal = Terminal(
        cluster, "--interval", "1", command=("torsion", "top"), env={"TERM": "xterm"}
    )
    terminal.expect("1 running")
    cluster.ok("qstop", "batch")
    cluster.qsub("true")
    terminal.expect("! queue batch: it is stopped")
    cluster.kill("pbs_server")
    terminal.expect("The server does not answer")
    terminal.type("q")
    terminal.expect("\x1b[?1049l")
    assert terminal.process.wait() == 0
