"""The variables, files and exit status of a running job."""

import os
import re
import signal
import stat
import sys
from pathlib import Path

import pytest

from tests.support.shell import HOST, number_of, wait_until

SHOW_VARIABLES = "#!/bin/bash\nexec cat /proc/self/environ\n"
BOTH_STREAMS = "echo out\necho err >&2\n"


def variables_of(cluster, *words, **options):
    block = cluster.output_of(SHOW_VARIABLES, *words, **options)
    return dict(entry.split("=", 1) for entry in block.split("\0") if entry)


def files_in(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def test_a_job_gets_torques_variables(cluster):
    found = variables_of(cluster, "-N", "env", "-l", "nodes=1:ppn=2,walltime=1:00:00")
    expected = {
        "ENVIRONMENT": "BATCH",
        "HOME": str(cluster.user_home),
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_JOBID": f"0.{HOST}",
        "PBS_JOBNAME": "env",
        "PBS_NODENUM": "0",
        "PBS_NP": "2",
        "PBS_NUM_NODES": "1",
        "PBS_NUM_PPN": "2",
        "PBS_O_HOME": str(cluster.user_home),
        "PBS_O_HOST": HOST,
        "PBS_O_LANG": "C.UTF-8",
        "PBS_O_PATH": cluster.variables["PATH"],
        "PBS_O_QUEUE": "batch",
        "PBS_O_SERVER": HOST,
        "PBS_O_WORKDIR": str(cluster.work),
        "PBS_QUEUE": "batch",
        "PBS_TASKNUM": "1",
        "PBS_VNODENUM": "0",
        "PBS_WALLTIME": "3600",
        "PWD": str(cluster.user_home),
    }
    assert {name: found.get(name) for name in expected} == expected
    assert re.fullmatch("[0-9A-F]{32}", found["PBS_JOBCOOKIE"])
    assert "PBS_ARRAYID" not in found
    assert not Path(found["PBS_NODEFILE"]).exists()


@pytest.mark.parametrize("resources", ["nodes=1:ppn=3", "ncpus=3", f"nodes={HOST}:ppn=3"])
def test_the_node_file_has_a_line_for_each_slot(cluster, resources):
    assert cluster.output_of('cat "$PBS_NODEFILE"', "-l", resources) == f"{HOST}\n" * 3
    assert cluster.job("0")["exec_host"] == f"{HOST}/0-2"


def test_only_named_variables_are_passed_without_capital_v(cluster):
    words = ("-v", "A='x,y',B=p q,C=a=b,D=,E", "-v", "F=1,2")
    found = variables_of(cluster, *words, env={"E": "mine", "SECRET": "no"})
    assert [found[name] for name in "ABCDEF"] == ["x,y", "p q", "a=b", "", "mine", "1,2"]
    assert "SECRET" not in found


def test_capital_v_passes_everything_unharmed(cluster):
    odd = {"LINES2": "l1\nl2", "QUOTES": 'it\'s "q" \\', "RAW": "\udcff\x01", "COMMA": "a,b"}
    function = {"BASH_FUNC_greet%%": "() {  echo hello\n}"}
    inherited = {"PBS_ARRAYID": "9", "PBS_JOBID": "9.old", "PBS_O_WORKDIR": "/old"}
    found = variables_of(cluster, "-V", "-S", "/bin/bash", env=odd | function | inherited)
    assert {name: found[name] for name in odd} == odd
    assert (found["PBS_JOBID"], found["PBS_O_WORKDIR"]) == (f"0.{HOST}", str(cluster.work))
    assert "PBS_ARRAYID" not in found
    assert cluster.output_of("#!/bin/bash\ngreet", "-V", env=function) == "hello\n"
    assert "LINES2=l1\\nl2" in cluster.job("0")["Variable_List"]


def test_directories_and_arguments(cluster):
    directory = cluster.work / "wd"
    directory.mkdir()
    script = 'pwd; echo "$PBS_O_WORKDIR [$1] [$2]"'
    output = cluster.output_of(script, "-d", "wd", "-F", 'one "two three"')
    assert output == f"{directory}\n{directory} [one] [two three]\n"
    assert cluster.output_of(script, "-w", "wd") == f"{cluster.user_home}\n{directory} [] []\n"
    assert (directory / "STDIN.e0").exists()


def test_the_first_line_chooses_the_interpreter_and_otherwise_the_shell_does(cluster):
    assert cluster.output_of(f"#! {sys.executable} -I\nprint(6 * 7)", "-S", "/bin/sh") == "42\n"
    assert cluster.output_of('echo "${BASH_VERSION:+bash}"', "-S", "/bin/bash") == "bash\n"
    assert cluster.output_of("print(6 * 7)", "-S", sys.executable) == "42\n"


def test_output_files_are_named_as_torque_names_them(cluster):
    (cluster.work / "logs").mkdir()
    for words in (
        [],
        ["-t", "1-2"],
        ["-N", "nm", "-j", "oe"],
        ["-N", "nm", "-j", "eo"],
        ["-o", "logs/", "-e", "logs"],
        ["-o", "logs/$PBS_JOBID.${PBS_JOBNAME}.out", "-e", "/dev/null"],
        ["-t", "1", "-o", "logs/arr.out", "-e", "/dev/null"],
        ["-o", "same", "-e", "same"],
        ["-N", "a/b", "-o", "localhost:$PBS_O_WORKDIR/logs/x"],
    ):
        cluster.qsub(BOTH_STREAMS, "-W", "block=true", *words)
    out, err, both = "out\n", "err\n", "out\nerr\n"
    assert files_in(cluster.work) == {
        "STDIN.o0": out,
        "STDIN.e0": err,
        "STDIN.o1-1": out,
        "STDIN.e1-1": err,
        "STDIN.o1-2": out,
        "STDIN.e1-2": err,
        "nm.o2": both,
        "nm.e3": both,
        "logs/STDIN.o4": out,
        "logs/STDIN.e4": err,
        f"logs/5.{HOST}.STDIN.out": out,
        "logs/arr.out-1": out,
        "same": both,
        "logs/x": out,
        "a_b.e8": err,
    }


def test_paths_need_not_be_utf8(cluster):
    directory = cluster.work / os.fsdecode(b"caf\xe9 $HOME")
    directory.mkdir()
    job = cluster.qsub("echo hi", "-W", "block=true", cwd=directory)
    assert (directory / "STDIN.o0").read_text() == "hi\n"
    assert "caf\\xe9" in cluster.job(job)["Output_Path"]


def test_output_that_cannot_be_written_is_kept_and_the_job_says_where(cluster):
    result = cluster.run("qsub", "-W", "block=true", "-o", "/nosuch/x", stdin=BOTH_STREAMS)
    assert result.returncode == 0
    assert "there is no directory /nosuch" in result.stderr
    kept = cluster.job("0")["comment"].partition("the output is in ")[2]
    assert Path(kept).read_text() == "out\n"


def test_a_job_may_make_its_own_output_directory(cluster):
    script = 'echo before; mkdir "$PBS_O_WORKDIR/logs"; echo after'
    job = cluster.qsub(script, "-W", "block=true", "-o", "logs/out")
    assert (cluster.work / "logs/out").read_text() == "before\nafter\n"
    assert "comment" not in cluster.job(job)


def test_output_to_a_pipe_that_nobody_reads_does_not_hang(cluster):
    os.mkfifo(cluster.work / "pipe")
    assert "the output is in" in cluster.wait_for(cluster.qsub("echo hi", "-o", "pipe"))["comment"]


def test_output_of_a_process_substitution_is_whole(cluster):
    assert cluster.output_of("#!/bin/bash\nexec > >(cat)\nseq 3") == "1\n2\n3\n"


@pytest.mark.parametrize(("words", "umask"), [([], 0o027), (["-W", "umask=0007"], 0o007)])
def test_a_personal_cluster_keeps_the_submitters_umask(cluster, words, umask):
    cluster.qmgr("set server login_shell = never")
    job = cluster.qsub("#!/bin/sh\numask", "-W", "block=true", *words, umask=0o027)
    output = cluster.work / f"STDIN.o{number_of(job)}"
    assert int(output.read_text(), 8) == umask
    assert stat.S_IMODE(output.stat().st_mode) == 0o666 & ~umask


def test_a_job_inherits_nothing_odd_from_the_daemons(make_cluster):
    cluster = make_cluster()
    cluster.ok("sh", "-c", "trap '' HUP INT USR1; ulimit -Sn 777; torsion up")
    cluster.qmgr("set server login_shell = never")
    status = cluster.output_of("#!/bin/cat /proc/self/status")
    masks = dict(re.findall(r"Sig(Blk|Ign):\t(\w+)", status))
    ordinary = (1 << signal.SIGSYS) - 1
    assert [int(masks[name], 16) & ordinary for name in ("Blk", "Ign")] == [0, 0]
    script = "#!/bin/sh\nulimit -Sn; ls /proc/self/fd; cat"
    assert cluster.output_of(script).split() == ["777", "0", "1", "2", "3"]


def test_a_job_can_submit_to_its_own_cluster(cluster):
    child = cluster.output_of('cd "$PBS_O_WORKDIR"; echo "echo child" | qsub -o child').strip()
    cluster.wait_for(child)
    assert (cluster.work / "child").read_text() == "child\n"


def test_a_script_that_damages_its_own_files_harms_no_other_run(cluster):
    script = '#!/bin/sh\nwc -l < "$PBS_NODEFILE"; echo x >> "$PBS_NODEFILE"; rm "$0"\n'
    cluster.qsub(script, "-t", "1-6%1", "-W", "block=true", "-j", "oe")
    assert set(files_in(cluster.work).values()) == {"1\n"}


@pytest.mark.parametrize(
    ("script", "words", "status", "message"),
    [
        ("exit 3", [], 3, ""),
        ("#!/bin/bash\nexit 300", [], 44, ""),
        ("#!/bin/sh\nkill -9 $$", [], 137, "signal 9"),
        ("#!/bin/sh\nulimit -c 0; kill -SEGV $$", [], 139, "Segmentation fault"),
        ("#!/nosuch\ntrue", [], 127, "'/nosuch': No such file"),
        ("#!/dev/null\ntrue", [], 126, "Permission denied"),
        ("true", ["-S", "/nosuch"], 254, "PBS: exec of shell '/nosuch' failed"),
    ],
)
def test_exit_statuses_are_torques(cluster, script, words, status, message):
    assert cluster.run("qsub", "-W", "block=true", *words, stdin=script).returncode == status
    assert cluster.job("0")["exit_status"] == str(status)
    assert message in (cluster.work / "STDIN.e0").read_text()


def test_a_start_directory_that_has_gone_fails_the_job_with_the_reason(cluster):
    (cluster.work / "gone").mkdir()
    job = cluster.qsub("true", "-h", "-d", "gone", "-j", "oe", "-o", "out")
    (cluster.work / "gone").rmdir()
    cluster.ok("qrls", job)
    attributes = cluster.wait_for(job)
    assert attributes["exit_status"] == "-2"
    assert "cannot enter" in attributes["comment"]


def test_usage_is_measured_while_running_and_at_the_end(cluster):
    burn = "import time; keep = b'x' * (64 << 20)\nwhile time.process_time() < 1.1: pass"
    job, _ = cluster.start_gated(before=f'"{sys.executable}" -c "{burn}"')
    wait_until(lambda: cluster.job(job)["resources_used.cput"] != "00:00:00")
    assert int(cluster.job(job)["session_id"]) > 0
    cluster.open_gate()
    assert int(cluster.wait_for(job)["resources_used.mem"].removesuffix("kb")) > 64 << 10
    assert cluster.accounting("E")[0][2]["resources_used.cput"] != "0"


def test_tmpdir_is_locked_so_that_tmpfiles_leaves_it_alone(cluster):
    assert cluster.output_of('flock --nonblock --exclusive "$TMPDIR" true; echo $?') == "1\n"


def test_a_tmpdir_that_the_job_names_is_used_and_kept(cluster):
    cluster.output_of("echo dear > $TMPDIR/result", "-v", f"TMPDIR={cluster.work}")
    assert (cluster.work / "result").read_text() == "dear\n"
    assert cluster.output_of("echo $TMPDIR", "-V") != f"{cluster.variables['TMPDIR']}\n"
