"""What qsub makes of its options and of a script's directives."""

import pytest

from tests.support.shell import HOST

REFUSALS = [
    (["-Y"], 2, "invalid option -- 'Y'"),
    (["-N"], 2, "option requires an argument -- 'N'"),
    (["-D", "/"], 2, "option -D is not supported: a root directory"),
    (["-x"], 2, "-x goes with -I"),
    (["-I", "-t", "1-2"], 2, "-I and -t do not go together"),
    (["-W", "stagein=a"], 2, "is not PATH_ON_NODE@HOST:PATH"),
    (["/bin/sh", "extra"], 2, "unexpected word 'extra': pass arguments with -F"),
    (["-l", "mem=1", "gb", "a.sh"], 2, "unexpected word 'gb': a value takes no spaces"),
    (["nosuch.sh"], 1, "script file 'nosuch.sh' cannot be loaded - No such file or directory"),
    (["/"], 1, "script not a file"),
    (["/dev/null"], 1, "the script is empty"),
    (["/dev/zero"], 1, "larger than 4mb"),
    (["-q", "nosuch"], 172, "submit error (Unknown queue MSG=requested queue not found)"),
    (["-q", "batch@some.where.else"], 172, "not some.where.else"),
    (["-l", "walltime=abc"], 168, "value for Resource_List.walltime): 'abc' is not a time"),
    (["-l", "mem=12xyz"], 168, "value for Resource_List.mem): '12xyz' is not a size"),
    (["-l", "ncpus=0"], 168, "Resource_List.ncpus"),
    (["-l", "nosuch=1"], 189, "submit error (Unknown resource type  Resource_List.nosuch)"),
    (["-l", "advres=r1"], 190, "there is no reservation r1"),
    (["-l", "gres=a%b"], 190, "there is no generic resource a"),
    (["-l", "walltime"], 1, "Cannot find an attr=value pair in comma separated value 'walltime'"),
    (["-l", "nodes=2"], 190, "it needs 2 different nodes"),
    (["-l", "nodes=1:ppn=99"], 190, "it needs 99 slots on one node, and the most is 4"),
    (["-l", "ncpus=5"], 190, "cannot locate feasible nodes"),
    (["-l", "mem=900pb"], 190, "it needs 900pb on one node"),
    (["-l", "nodes=1:nosuchprop"], 190, "no node has the name or property nosuchprop"),
    (["-l", "nodes=0"], 27, "submit error (Command syntax invalid MSG=Invalid Syntax)"),
    (["-l", "nodes=1:ppn=x"], 27, "'x' is not a whole number"),
    (["-l", "nodes=1:ppn=2,ncpus=3"], 4, "disagree"),
    (["-N", "a b"], 2, "illegal -N value"),
    (["-N", "a\nb"], 2, "illegal -N value"),
    (["-N", ""], 2, "illegal -N value"),
    (["-j", "x"], 2, "illegal -j value: 'x' is not oe, eo or n"),
    (["-r", "maybe"], 2, "illegal -r value"),
    (["-t", "abc"], 235, "submit error (Bad Job Array Request): 'abc'"),
    (["-t", "5-1"], 235, "runs backwards"),
    (["-t", "1-5%0"], 235, "limit"),
    (["-t", "0-2000000000"], 235, "Requested array size too large"),
    (["-d", "/nosuch"], 2, "illegal -d value: /nosuch is not a directory"),
    (["-w", "/nosuch"], 3, "Requested working directory '/nosuch' is not a valid directory"),
    (["-W", "depend=afterok:9999"], 208, "submit error (Invalid Job Dependency)"),
    (["-W", "depend=afterok:"], 2, "a job id is missing"),
    (["-W", "depend="], 2, "illegal -W dependency value"),
    (["-W", "depend=bogus:0"], 2, "illegal -W dependency value: 'bogus:0'"),
    (["-W", "nosuch=1"], 154, "Undefined attribute"),
    (["-W", "block=perhaps"], 2, "illegal -W block value"),
    (["-v", "=1"], 2, "illegal -v value"),
]
BAD_DIRECTIVES = [
    ("#PBS -Y", 2, "invalid option -- 'Y': line 2 of the script"),
    ("#PBS -q", 2, "option requires an argument -- 'q': line 2 of the script"),
    ('#PBS -N "open', 1, 'unmatched ": line 2 of the script'),
    ("#PBS -j y", 2, "'y' is not oe, eo or n (line 2 of the script)"),
    ("#PBS -l nodes=1:ppn=CORES", 27, "'CORES'"),
    ("#PBS --custom x=1", 2, "unrecognized option '--custom'"),
]


def check_refusal(site, result, code, text):
    assert (result.returncode, result.stdout) == (code, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("qsub: ")
    assert text in line
    assert site.ok("qstat") == ""


@pytest.mark.parametrize(("words", "code", "text"), REFUSALS)
def test_a_bad_option_gets_one_line_and_no_job(site, words, code, text):
    check_refusal(site, site.run("qsub", *words, stdin="true"), code, text)


@pytest.mark.parametrize(("directive", "code", "text"), BAD_DIRECTIVES)
def test_a_bad_directive_gets_one_line_and_no_job(site, directive, code, text):
    result = site.run("qsub", stdin=f"#!/bin/sh\n{directive}\ntrue\n")
    check_refusal(site, result, code, text)


def test_the_command_line_beats_directives_one_resource_at_a_time(site):
    script = "#PBS -N dir -h\n#PBS -l walltime=10,mem=1GB\n#PBS -l nodes=1:ppn=2\n#PBS -r n\ntrue\n"
    job = site.job(site.qsub(script, "-N", "cli", "-l", "walltime=90", "-q", f"batch@{HOST}"))
    assert (job["Job_Name"], job["job_state"], job["Rerunable"]) == ("cli", "H", "False")
    assert {name: value for name, value in job.items() if name.startswith("Resource_List")} == {
        "Resource_List.walltime": "00:01:30",
        "Resource_List.mem": "1gb",
        "Resource_List.nodes": "1:ppn=2",
        "Resource_List.nodect": "1",
    }


def test_another_prefix_an_account_and_a_quiet_submission(site):
    assert site.qsub("#X -N custom -A lab\n#PBS -N no\ntrue\n", "-C", "#X", "-z") == ""
    job = site.finished("0")
    assert (job["Job_Name"], job["Account_Name"]) == ("custom", "lab")
    assert site.accounting("E")[0][2]["account"] == "lab"


def test_what_is_ignored_is_warned_about(site):
    script = "#PBS -V NAME\ntrue\n#PBS -N late\n"
    warnings = site.run("qsub", "-v", "UNSET", "-l", "mem=4000", "-h", stdin=script).stderr
    for text in ("line 1: ignored 'NAME'", "line 3: directives after", "-v UNSET", "4000 bytes"):
        assert text in warnings


def test_defaults_come_from_the_queue_and_then_the_server(site):
    site.qmgr("set server resources_default.walltime=1h, resources_default.mem=1gb")
    site.qmgr("set queue batch resources_default.walltime=120, resources_default.nodes=1:ppn=2")
    job = site.job(site.qsub("true", "-h", "-l", "ncpus=3"))
    assert (job["Resource_List.walltime"], job["Resource_List.mem"]) == ("00:02:00", "1gb")
    assert "Resource_List.nodes" not in job
