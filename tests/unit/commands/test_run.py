"""`torsion run`: what it submits, and what it refuses."""

import csv
import io
import json

import pytest


@pytest.fixture
def rows_run(site):
    """Gathers the row of each element that starts. An element fails if its row has `bad`."""
    rows = []

    def status_of(order):
        rows.append(b" ".join(order.row).decode())
        return int(b"bad" in order.row)

    site.end_at_once(status_of)
    return rows


def test_the_plain_options_become_a_request(site):
    parent = site.qsub("true", "-h", "-N", "prepare")
    options = "--cpus 2 --mem 1gb --time 90m --name fit --retries 1 --after prepare -l file=1gb"
    job = site.job(site.torsion("run", *options.split(), "--", "echo", "--", "{}"))
    expected = {"ncpus": "2", "mem": "1gb", "walltime": "01:30:00", "retries": "1", "file": "1gb"}
    assert {name: job[f"Resource_List.{name}"] for name in expected} == expected
    assert (job["Job_Name"], job["depend"]) == ("fit", f"afterok:{parent}")
    assert site.torsion("show", "--script", "last") == "echo -- '{}'"


def test_lines_and_parameters_give_every_combination(site, rows_run):
    words = ("--each", "-", "--param", "n=1,2", "--limit", "1", "--", "echo", "{}", "{n}")
    assert site.torsion("run", *words, stdin="a b\r\n\nc\n").startswith("0[].")
    assert rows_run == ["a b 1", "a b 2", "c 1", "c 2"]


def test_a_dry_run_shows_the_first_commands_and_submits_nothing(site):
    (site.work / "t.csv").write_text("name;n\n" + "".join(f"it's {n};{n}\n" for n in range(99)))
    result = site.run("torsion", "run", "--csv", "t.csv", "--dry-run", "--", "f", "{name}", "-n{#}")
    assert result.stdout.splitlines()[9:] == ["""f 'it'"'"'s 9' -n10"""]
    assert "the first 10 of 99 commands" in result.stderr and not site.jobs()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name a command"),
        ("--csv t.csv -- echo {sampel}", "the sweep has {sample}, {n}"),
        ("--csv t.csv --param n=1 -- echo {n}", "two columns named {n}"),
        ("--csv missing.csv -- echo", "No such file"),
        ("--each /dev/null -- echo {}", "has no rows"),
        ("--csv t.csv --each t.csv -- echo", "not allowed with"),
        ("--limit 2 -- true", "only a sweep"),
        ("--resume -- true", "only a sweep"),
        ("--mem 4 -- true", "--mem"),
        ("-r n --retries 1 -- true", "never runs twice"),
        ("--after nothing -- true", "nothing"),
        ("--after= -- true", "did an earlier submission fail?"),
        ("--mem 1gb -l walltime=9,mem=2gb -- true", "mem is given both"),
        ("--csv t.csv -o out/{n} -- echo {n}", "placeholders work only in the command"),
        ("--csv t.csv -o t.csv -- echo {n}", "t.csv is a file"),
        ("echo --dry-run", "--dry-run comes after the command"),
        ("--nonsense -- true", "see torsion run --help"),
        ("-l mem=lots -- true", "mem"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_submitted(site, words, cause):
    (site.work / "t.csv").write_text("sample,n\na,1\n")
    result = site.run("torsion", "run", *words.split())
    assert result.returncode and cause in result.stderr and not site.jobs()


def test_a_sweep_is_no_larger_than_an_array_may_be(site):
    site.qmgr("set server max_job_array_size = 2")
    result = site.run("torsion", "run", "--param", "n=1,2,3", "--", "echo", "{n}")
    assert result.returncode and "limit is 2" in result.stderr


def test_every_row_of_a_table_of_many_blocks_reaches_its_element(site, rows_run):
    lines = [f"{number:0500}" for number in range(200)]
    site.torsion("run", "--each", "-", "--hold", "--", "echo", "{}", stdin="\n".join(lines))
    site.restart()
    site.ok("qrls", "0[]")
    assert rows_run == lines


def test_resume_skips_the_rows_that_succeeded_wherever_they_now_are(site, rows_run):
    def resume(lines, command="echo {}"):
        rows_run.clear()
        words = ("--each", "-", "--resume", "--", *command.split())
        return site.run("torsion", "run", *words, stdin="\n".join(lines.split())).stderr

    assert "skipped 0 rows" in resume("a bad b")
    assert "skipped 2 rows that succeeded before; 3 left to run" in resume("new b bad a a")
    assert rows_run == ["new", "bad", "a"]
    assert "skipped 4 rows" in resume("a a b new") and not rows_run
    assert site.finished("2[]")["exit_status"] == "0"
    assert "skipped 0 rows" in resume("a", "echo -n {}")
    (site.work / "other").mkdir()
    site.work /= "other"
    assert "skipped 0 rows" in resume("a")


def test_resume_goes_by_the_latest_result_and_only_by_ones_own(site, alice, bob):
    words = ("torsion", "run", "--param", "n=1,2", "--resume", "--", "echo", "{n}")
    site.end_at_once(lambda order: int((order.run.number, order.element) == (1, 2)))
    alice.ok(*words)
    alice.torsion("rerun", "last")
    assert "skipped 1 row " in alice.run(*words).stderr
    assert "skipped 0 rows" in bob.run(*words).stderr
    assert "skipped 2 rows" in alice.run("torsion", "rerun", "0[]", "--resume").stderr


def test_a_row_that_has_moved_runs_again_if_the_command_uses_its_index(site, rows_run):
    words = ("run", "--each", "-", "--resume", "--", "cp", "{}", "out.{#}")
    site.torsion(*words, stdin="a\nb\n")
    site.torsion(*words, stdin="a\nnew\nb\n")
    assert rows_run == ["a", "b", "new", "b"]


def test_following_a_sweep_whose_rows_are_in_another_order_gets_a_warning(site):
    site.torsion("run", "--param", "x=a,b,c", "--", "echo", "{x}")
    for values, is_suspect in (("a,b,c", False), ("d,e", False), ("a,c", True)):
        words = ("--param", f"x={values}", "--after", "aftercorr:0", "--", "ls", "{x}")
        result = site.run("torsion", "run", *words)
        assert not result.returncode and ("by index" in result.stderr) == is_suspect


def test_a_skipped_row_counts_as_a_success_for_its_namesake(site, rows_run):
    site.torsion("run", "--param", "x=a", "--", "echo", "{x}")
    table = ("--param", "x=a,bad,c")
    site.torsion("run", *table, "--resume", "--", "echo", "{x}")
    rows_run.clear()
    site.torsion("run", *table, "--after", "aftercorr:last", "--", "ls", "{x}")
    assert rows_run == ["a", "c"]


def test_history_exports_the_rows_with_their_results_as_text(site, rows_run):
    (site.work / "t.csv").write_text('id,note\nbad,"a,b"\n7,=1+1\n')
    site.torsion("run", "--csv", "t.csv", "--", "echo", "{id}")
    rows = list(csv.DictReader(io.StringIO(site.torsion("history", "echo", "--csv"))))
    found = [(row["index"], row["row_id"], row["note"], row["exit_status"]) for row in rows]
    assert found == [("1", "bad", "a,b", "1"), ("2", "7", "'=1+1", "0")]
    assert "id=bad" in site.torsion("history", "last", "--failed")
    assert "id=7" not in site.torsion("history", "last", "--failed")


def test_other_users_see_neither_the_rows_nor_the_command(site, alice, bob):
    site.end_at_once(lambda order: 1)
    alice.torsion("run", "--param", "key=hush", "-N", "job", "--", "login", "hush", "{key}")
    assert json.loads(alice.torsion("show", "--json", "0[1]"))["job"]["row"] == {"key": "hush"}
    for words in ("show 0[1] --json", "show 0[]", "why 0[]", "why 0[1]", "history 0[] --json"):
        assert "hush" not in bob.torsion(*words.split()), words
    assert "hush" not in bob.ok("qstat", "-f", "-t")
