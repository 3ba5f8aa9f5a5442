"""`torsion run` and its sweeps, with real processes and real output."""

import os

from tests.support.shell import wait_until

# Each row says how many lines to print, and what to exit with.
TABLE = "name;lines;status\r\n" + "".join(
    f"row {index};{100_000 if index == 7 else index % 3};{3 * (index % 10 == 0)}\r\n"
    for index in range(1, 31)
)
WORK = "seq {lines}; [ {status} = 0 -o -e mended ] || { echo bad {name} >&2; exit {status}; }"
GATED = "echo early {n}; [ {n} != 2 ] || until [ -e gate ]; do sleep 0.05; done; echo late {n}"


def test_a_command_runs_here_with_this_environment_and_relays_its_output_and_status(cluster):
    cluster.qmgr("set server login_shell = always")
    (cluster.user_home / ".profile").write_text("echo logged in\n")
    script = 'echo "$1|$COLOUR|$PWD|$TORSION_CPUS|$TORSION_MEMORY_MB"; echo oops >&2; exit 7'
    words = ("--wait", "--cpus", "2", "--mem", "200mb", "--", "sh", "-c", script, "sh", "$a *")
    result = cluster.run("torsion", "run", *words, env={"COLOUR": "sea green"})
    assert (result.returncode, result.stdout) == (7, f"$a *|sea green|{cluster.work}|2|200\n")
    assert "oops\n" in result.stderr
    missing = cluster.run("torsion", "run", "--wait", "--", "no-such-program")
    assert missing.returncode == 127 and "no-such-program" in missing.stderr


def test_a_sweeps_failures_are_found_and_run_again(cluster):
    (cluster.work / "t.csv").write_text(TABLE, encoding="utf-8-sig")
    words = ("--csv", "t.csv", "-N", "fit", "--wait", "--", "sh", "-c", WORK)
    assert cluster.run("torsion", "run", *words).returncode == 3
    assert [len(os.listdir(cluster.work / name)) for name in ("fit.o0", "fit.e0")] == [1, 1]
    counts = [int(line.split(";")[1]) for line in TABLE.splitlines()[1:]]
    expected = [str(number) for count in counts for number in range(1, count + 1)]
    assert cluster.torsion("logs", "fit").split() == expected
    assert cluster.torsion("logs", "fit[7]").split() == list(map(str, range(1, 100_001)))
    errors = cluster.torsion("logs", "fit", "--failed", "-e", "--prefix")
    assert errors == "[10] bad row 10\n[20] bad row 20\n[30] bad row 30"
    why = cluster.torsion("why", "last")
    assert "3 elements: exit status 3\n    Indices: 10,20,30" in why and "| bad row 10" in why

    (cluster.work / "mended").touch()
    cluster.torsion("rerun", "fit", "--failed", "--wait")
    assert cluster.torsion("logs", "fit", "-p") == "[10] 1\n[20] 1\n[20] 2"
    assert cluster.torsion("logs", "fit", "--with-reruns").split() == expected
    assert cluster.torsion("logs", "0[]", "--with-reruns", "-e") == ""
    assert "skipped 30 rows" in cluster.run("torsion", "run", "--resume", *words).stderr

    (log,) = (cluster.work / "fit.o0").iterdir()
    log.write_text("edited")
    damaged = cluster.run("torsion", "logs", "0[]")
    assert (damaged.returncode, damaged.stdout) == (1, "") and "changed" in damaged.stderr


def test_logs_follows_a_sweep_in_order_across_crashes_of_both_daemons(cluster):
    array = cluster.torsion("run", "--param", "n=1,2,3", "--", "sh", "-c", GATED)
    following = cluster.spawn("torsion", "logs", "-f", array)
    assert [following.stdout.readline() for _ in range(3)] == ["early 1\n", "late 1\n", "early 2\n"]
    cluster.wait_for("0[3]")
    assert cluster.torsion("logs", array) == "early 1\nlate 1\nearly 2\nearly 3\nlate 3"
    cluster.kill("pbs_server")
    cluster.kill("pbs_mom")
    cluster.open_gate()
    cluster.up()
    assert (following.stdout.read(), following.wait()) == ("late 2\nearly 3\nlate 3\n", 0)


def test_output_is_collected_although_the_shepherd_was_killed(cluster):
    script = "echo $$ > pid; echo precious {n}; exec sleep 999"
    array = cluster.torsion("run", "-r", "n", "--param", "n=1", "--", "sh", "-c", script)
    process = cluster.process_in("pid")
    wait_until(lambda: cluster.torsion("logs", array) == "precious 1")
    for parent in process.parents():
        if parent.name() == "pbs_shepherd":
            parent.kill()
    assert cluster.wait_for("0[1]")["exit_status"] == "-4"
    wait_until(lambda: any(b"precious" in log.read_bytes() for log in cluster.work.glob("*.o0/*")))
    wait_until(lambda: cluster.run("torsion", "logs", array).stdout == "precious 1\n")


def test_a_retry_gets_more_time_and_keeps_the_failed_attempts_output(cluster):
    script = "echo retry $TORSION_RETRY; [ $TORSION_RETRY = 1 ] || sleep 999"
    options = ("--time", "1s", "--retries", "1", "--retry-time", "100", "-o", "out", "--wait")
    assert cluster.torsion("run", *options, "--", "sh", "-c", script).endswith("retry 1")
    assert (cluster.work / "out.run1").read_text() == "retry 0\n"
    assert cluster.job("0")["Resource_List.walltime"] == "00:01:40"
