"""`#PBS` lines as they stand in real scripts."""

from tests.support.shell import HOST


def test_two_lines_of_variables_add_up_and_quoted_commas_survive(cluster):
    script = '#PBS -v A="1,2",B\n#PBS -v C=3\necho "$A $B $C"'
    assert cluster.output_of(script, env={"B": "b"}) == "1,2 b 3\n"


def test_wd_starts_the_job_where_it_was_submitted(cluster):
    assert cluster.output_of("#PBS -l wd\npwd") == f"{cluster.work}\n"


def test_kept_output_is_live_in_the_home_unless_a_file_is_named(cluster):
    cluster.start_gated("-N", "k", "-k", "oe", "-e", "named", before="echo out; echo err >&2")
    assert (cluster.user_home / "k.o0").read_text() == "out\n"
    assert (cluster.work / "named").read_text() == "err\n"


def test_the_body_reaches_the_job_byte_for_byte(cluster):
    body = b'#!/bin/sh\n#PBS -N x\ncat "$0"; exit\n' + bytes(range(256)) + "\u2013\u201c".encode()
    (cluster.work / "a b.sh").write_bytes(body)
    cluster.ok("qsub", "-W", "block=true", "a b.sh")
    assert (cluster.work / "x.o0").read_bytes() == body


def test_msub_reads_both_prefixes_and_starts_where_it_was_run(cluster):
    script = "#MSUB -t fit[1-2]\n#PBS -j oe\n#MSUB -E\necho $PWD $MOAB_JOBARRAYINDEX\n"
    assert cluster.ok("msub", "-W", "block=true", stdin=script) == f"0[].{HOST}\n"
    assert (cluster.work / "fit.o0-2").read_text() == f"{cluster.work} 2\n"
    assert "node_exclusive" not in cluster.job("0[]")


def test_accents_mean_the_same_in_an_ascii_locale(cluster):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script = "#PBS -N caf\u00e9 -v A=th\u00e9 -o \u00e9t\u00e9 -t 1\u20131\necho $PBS_JOBNAME $A\n"
    job = cluster.qsub(script, "-W", "block=true", env=ascii_only)
    assert (cluster.work / "\u00e9t\u00e9-1").read_text() == "caf\u00e9-1 th\u00e9\n"
    assert (
        cluster.ok("qselect", "-N", "caf\u00e9-1", env=ascii_only)
        == job.replace("[]", "[1]") + "\n"
    )
    cluster.ok("qmgr", "-c", "set server comment = Zo\u00eb", env=ascii_only)
    assert "comment = Zo\u00eb\n" in cluster.ok("qmgr", "-c", "print server", env=ascii_only)
    assert "not UTF-8" in cluster.run("pbsnodes", "-N", "Zo\udceb", HOST).stderr


def test_oversized_submissions_are_refused_by_name(cluster):
    parents = ":".join(["0"] * 10_001)
    variables = {f"V{number}": "x" * 100_000 for number in range(11)}
    for words, env, text in (
        (["-W", f"depend=afterok:{parents}"], {}, "at most 10000"),
        (["-W", "depend=afterok:0[1-2000000000]"], {}, "at most 10000"),
        (["-V"], variables, "larger than 1mb"),
    ):
        assert text in cluster.run("qsub", *words, stdin="true", env=env).stderr
