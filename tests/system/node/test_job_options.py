"""Job options that take effect on the node."""

import os

import pytest

from tests.support.shell import HOST, wait_until

NICENESS = "cut -d ' ' -f 19 /proc/self/stat"


def script(path, text, mode=0o755):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(mode)
    return path


def test_pbsdsh_sets_and_hands_on_variables(cluster):
    show = "sh -c 'echo $A $B $C $PBS_QUEUE'"
    job = (
        f"export C=3 PBS_QUEUE=mine\npbsdsh -E {show}\n"
        f"pbsdsh -e 'A=1,B=\"x,y\"' -e PBS_QUEUE,ABSENT {show}\npbsdsh -e =1 true || echo refused\n"
    )
    lines = cluster.output_of(job, "-j", "oe").splitlines()
    assert lines[:3] == ["3 batch", "pbsdsh(): warning: -e: ABSENT is not set", "1 x,y 3 mine"]
    assert lines[-1] == "refused"


def test_niceness_reaches_the_script_and_its_tasks_but_not_the_next_job(cluster):
    own = os.nice(0)
    both = f"{NICENESS}; pbsdsh {NICENESS}"
    assert cluster.output_of(both, "-l", "nice=19").split() == ["19", "19"]
    assert cluster.output_of(both).split() == [str(own)] * 2
    assert not cluster.processes(lambda process: process.nice() != own)


def test_a_jobs_own_scripts_run_inside_the_sites_with_torques_arguments(cluster):
    show = 'echo "${0##*/} $# $1 ${10}"'
    for name in ("prologue.user", "epilogue.user"):
        script(cluster.home / "mom_priv" / name, show)
    before, after = script(cluster.work / "before", show), script(cluster.work / "after", show)
    job = cluster.qsub("echo BODY; exit 5", "-l", f"prologue={before},epilogue={after}", "-o", "o")
    assert cluster.wait_for(job)["exit_status"] == "5"
    assert (cluster.work / "o").read_text().splitlines() == [
        f"prologue.user 8 {job} ",
        f"before 8 {job} ",
        "BODY",
        f"after 11 {job} 5",
        f"epilogue.user 11 {job} 5",
    ]


@pytest.mark.parametrize(
    ("text", "mode", "why"),
    [
        ("exit 2", 0o755, "exited with 2"),
        ("kill -9 $$", 0o755, "was ended by signal 9"),
        ("true", 0o644, "cannot be run: Permission denied"),
        ("sleep 999", 0o755, "did not finish within 3 s"),
    ],
)
def test_a_jobs_own_prologue_that_fails_ends_that_job_alone(cluster, text, mode, why):
    cluster.qmgr("set server prologalarm = 3")
    path = script(cluster.work / "before", text, mode)
    job = cluster.qsub("echo BODY", "-l", f"prologue={path}", "-j", "oe", "-o", "o")
    attributes = cluster.wait_for(job)
    assert (attributes["exit_status"], attributes["start_count"]) == ("-2", "1")
    assert f"the job's own prologue {path} {why}" in attributes["comment"]
    assert (cluster.work / "o").read_text() == f"PBS: the job's own prologue {path} {why}\n"
    assert "comment" not in cluster.ok("pbsnodes")


def test_a_jobs_own_prologue_that_kills_its_parent_is_not_run_again(cluster):
    path = script(cluster.work / "before", "kill -9 $PPID")
    attributes = cluster.wait_for(cluster.qsub("true", "-l", f"prologue={path}"))
    assert (attributes["exit_status"], attributes["start_count"]) == ("-4", "1")


def test_a_job_can_be_deleted_in_its_own_prologue(cluster):
    path = script(cluster.work / "before", f"echo $$ > {cluster.work}/pid; exec sleep 999")
    job = cluster.qsub("true", "-l", f"prologue={path}")
    cluster.process_in("pid")
    cluster.ok("qdel", job)
    assert cluster.wait_for(job)["exit_status"] == "271"


def test_a_jobs_own_epilogue_that_fails_is_only_noted(cluster):
    attributes = cluster.wait_for(cluster.qsub("true", "-l", f"epilogue={cluster.work}/absent"))
    assert attributes["exit_status"] == "0"
    assert "absent cannot be run: No such file" in attributes["comment"]


def test_a_job_type_picks_the_sites_scripts_where_they_exist(cluster):
    cluster.qmgr("set server job_types = gpu")
    for name in ("prologue", "prologue.gpu", "epilogue"):
        script(cluster.home / "mom_priv" / name, 'echo "${0##*/}"')
    assert cluster.output_of("true", "-T", "gpu").split() == ["prologue.gpu", "epilogue"]
    assert cluster.output_of("true").split() == ["prologue", "epilogue"]


def test_elements_have_pbs_pros_variables_and_paths(cluster):
    for index in (3, 4):
        (cluster.work / f"in{index}").write_text(f"staged{index}\n")
    stage = f"stagein=$TMPDIR/copy^array_index^@{HOST}:{cluster.work}/in^array_index^"
    job = cluster.qsub(
        "echo $PBS_ARRAY_ID $PBS_ARRAY_INDEX; cat $TMPDIR/copy$PBS_ARRAY_INDEX",
        "-t",
        "3-4",
        "-o",
        "log_^array_index^.out",
        "-e",
        "e$PBS_ARRAY_INDEX",
        "-W",
        stage,
    )
    cluster.wait_for(job)
    for index in (3, 4):
        assert (cluster.work / f"log_{index}.out").read_text() == f"{job} {index}\nstaged{index}\n"
        assert (cluster.work / f"e{index}-{index}").exists()
    assert cluster.job("0[3]")["Output_Path"].endswith("/log_3.out")


def test_moabs_variables_are_for_msubs_jobs_and_do_not_leak(cluster):
    show = "env | grep -E '^(MOAB_|PBS_ARRAY)' | sort"
    script(cluster.work / "inner", f"{show}; echo inner")
    nested = "cd $PBS_O_WORKDIR; qsub -V -o inner.out inner > /dev/null"
    script(cluster.work / "outer", f"{show}; {nested}")
    cluster.ok("msub", "-N", "name", "-l", "nodes=1:ppn=2", "-t", "7", "-o", "out", "outer")
    cluster.wait_for("0[]")
    assert dict(line.split("=") for line in (cluster.work / "out-7").read_text().splitlines()) == {
        "MOAB_CLASS": "batch",
        "MOAB_JOBARRAYINDEX": "7",
        "MOAB_JOBID": "0[7]",
        "MOAB_JOBNAME": "name",
        "MOAB_NODECOUNT": "1",
        "MOAB_PROCCOUNT": "2",
        "MOAB_SUBMITDIR": str(cluster.work),
        "PBS_ARRAYID": "7",
        "PBS_ARRAY_ID": f"0[].{HOST}",
        "PBS_ARRAY_INDEX": "7",
    }
    cluster.wait_for("1")
    assert (cluster.work / "inner.out").read_text() == "inner\n"


def test_only_a_login_for_msubs_jobs_sees_moabs_variables(cluster):
    cluster.qmgr("set server login_shell = always")
    (cluster.user_home / ".profile").write_text("export SEEN=${MOAB_CLASS:-none}\n")
    script(cluster.work / "job", "echo $SEEN")
    cluster.ok("msub", "-o", "out", "job")
    cluster.wait_for("0")
    assert (cluster.work / "out").read_text() == "batch\n"
    assert cluster.output_of("", "job") == "none\n"


def test_a_job_that_is_altered_between_runs_runs_as_altered(cluster):
    job, _ = cluster.start_gated("-N", "old", "-o", "first", before="echo $PBS_JOBNAME")
    cluster.qmgr("set server scheduling = false")
    cluster.ok("qrerun", job)
    cluster.wait_for(job, "Q")
    cluster.ok("qalter", "-N", "new", "-o", "second", job)
    cluster.open_gate()
    cluster.qmgr("set server scheduling = true")
    wait_until(lambda: cluster.states(job) == "C")
    assert (cluster.work / "second").read_text() == "new\n"
