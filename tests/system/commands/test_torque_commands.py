"""Uses of the commands that TORQUE's and PBS Pro's users rely on."""


def test_qsub_runs_a_program_with_its_arguments(cluster):
    (program := cluster.work / "show").write_text('#!/bin/sh\nprintf "[%s]" "$@"\n')
    program.chmod(0o755)
    (cluster.work / "job.sh").write_text("#PBS -N script\necho read\n")
    blocking = ("qsub", "-W", "block=true", "--")
    cluster.ok(*blocking, "./show", "a b", "--help", "$HOME", "-l")
    cluster.ok(*blocking, "echo", "found")
    cluster.ok(*blocking, "job.sh")
    outputs = [(cluster.work / name).read_text() for name in ("show.o0", "echo.o1", "script.o2")]
    assert outputs == ["[a b][--help][$HOME][-l]", "found\n", "read\n"]


def test_a_job_script_with_arguments_keeps_its_directives(cluster):
    (script := cluster.work / "job.sh").write_text('#!/bin/sh\n#PBS -N kept\nprintf "[%s]" "$@"\n')
    script.chmod(0o755)
    (cluster.work / "echo").write_text("not a script\n")
    blocking = ("qsub", "-W", "block=true")
    cluster.ok(*blocking, "-F", "last", "--", "./job.sh", "it's “a” b", "", "$HOME\\", "-l")
    cluster.ok(*blocking, "--", "echo", "found")
    outputs = [(cluster.work / name).read_text() for name in ("kept.o0", "echo.o1")]
    assert outputs == ["[it's “a” b][][$HOME\\][-l][last]", "found\n"]
