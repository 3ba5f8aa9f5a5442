"""A site's submit filter, which may rewrite or reject a job."""

import pytest


def refusal(site, *words):
    result = site.run("qsub", *words, stdin="true")
    assert result.stdout == ""
    return result.returncode, result.stderr.removeprefix("qsub: submit error (")


@pytest.mark.parametrize("where", ["qmgr", "torque.cfg"])
def test_a_submit_filter_rewrites_or_rejects(site, where):
    program = site.work / "filter"
    program.write_text(
        '#!/bin/sh\ncase "$*" in *refuse*) echo "not today" >&2; exit 255;; esac\n'
        "sed 's/-A wrong/-A right/'\n"
    )
    if where == "qmgr":
        site.qmgr(f"set server submit_filter = {program}")
    else:
        (site.home / "torque.cfg").write_text(f"# site\nSUBMITFILTER {program}\n")
    assert "cannot be run: Permission denied" in refusal(site)[1]
    program.chmod(0o755)
    assert site.job(site.qsub("#PBS -A wrong\ntrue"))["Account_Name"] == "right"
    code, text = refusal(site, "-N", "refuse")
    assert code == 1
    assert text.startswith("not today\nqsub: Your job has been administratively")


@pytest.mark.parametrize("where", ["qmgr", "torque.cfg"])
def test_qalter_and_qmove_cannot_get_round_the_submit_filter(site, where):
    program = site.work / "filter"
    program.write_text(
        "#!/bin/sh\nscript=$(cat)\n"
        'case "$*" in *walltime=99:*) echo "too long" >&2; exit 255;; esac\n'
        'case "$script" in *"-q gold"*miner*) exit 255;; esac\n'
        "echo \"$script\" | sed 's/mem=9mb/mem=2mb/'\n"
    )
    program.chmod(0o755)
    site.qmgr("create queue gold enabled = true")
    if where == "qmgr":
        site.qmgr(f"set server submit_filter = {program}")
    else:
        (site.home / "torque.cfg").write_text(f"SUBMITFILTER {program}\n")
    miner, other = site.qsub("./miner", "-h"), site.qsub("true", "-h", "-t", "1-2")

    refused = site.run("qalter", "-l", "walltime=99:00:00", miner)
    assert refused.returncode == 1
    assert refused.stderr.startswith("too long\nqalter: the submit filter rejects this change to")
    assert "it wants -l mem=2mb" in site.run("qalter", "-l", "mem=9mb", miner).stderr
    assert site.run("qmove", "gold", miner, other).returncode == 1
    site.ok("qalter", "-l", "walltime=2:00:00", miner)

    job = site.job(miner)
    assert (job["queue"], job["Resource_List.walltime"]) == ("batch", "02:00:00")
    assert "Resource_List.mem" not in job and site.job(other)["queue"] == "gold"


def test_run_and_rerun_cannot_get_round_the_submit_filter(site):
    program = site.work / "filter"
    program.write_text(
        '#!/bin/sh\nscript=$(cat)\ncase "$* $script" in *mem=7gb*|*miner*) exit 255;; esac\n'
        'echo "#PBS -A charged"; echo "$script"\n'
    )
    program.chmod(0o755)
    site.qmgr(f"set server submit_filter = {program}")
    job = site.torsion("run", "--param", "n=1,2", "--hold", "--", "echo", "{n}")
    assert site.job(job)["Account_Name"] == "charged"
    for words in ("run --mem 7gb -- true", "run -- ./miner", f"rerun {job} --mem 7gb"):
        assert "reject" in site.run("torsion", *words.split()).stderr, words
    assert site.job(site.torsion("rerun", job, "--mem", "1gb"))["Account_Name"] == "charged"
