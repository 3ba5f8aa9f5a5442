import shutil

import pytest

from tests.support.shell import number_of, wait_until

BASH = ("-S", "/bin/bash")
COUNT_LOGINS = 'echo "$PBS_JOBID" >> "$HOME/logins"\n'


def write_profile(cluster, text, name=".bash_profile"):
    (cluster.user_home / name).write_text(text)


def logins(cluster):
    return len((cluster.user_home / "logins").read_text().splitlines())


def run_array(cluster, script, size):
    job = cluster.qsub(script, "-t", f"1-{size}", "-W", "block=true", "-j", "oe", *BASH)
    paths = (cluster.work / f"STDIN.o{number_of(job)}-{index}" for index in range(1, size + 1))
    return [path.read_text().strip() for path in paths]


@pytest.mark.parametrize("mode", ["always", "cached"])
@pytest.mark.parametrize("limit", ["-Ss 4000", "-n 300"], ids=["pooled", "one-shot"])
def test_the_script_inherits_variables_functions_umask_and_limits(cluster, mode, limit):
    cluster.qmgr(f"set server login_shell = {mode}")
    profile = 'export SITE=here; module() { echo "loaded $1"; }; export -f module; umask 027\n'
    write_profile(cluster, f"{COUNT_LOGINS}{profile}unset LANG; ulimit {limit}\n")
    flag, value = limit.split()
    script = f'#!/bin/bash\necho $SITE $(module gcc) $(umask) $(ulimit {flag}) "${{LANG-none}}"'
    assert run_array(cluster, script, 40) == [f"here loaded gcc 0027 {value} none"] * 40
    assert logins(cluster) == 40 if mode == "always" else 2 <= logins(cluster) < 40

    cluster.qmgr("set server login_shell = never")
    assert cluster.output_of(f"#!/bin/bash\nulimit {flag}; echo $SITE").split() != [value, "here"]


def test_a_queue_can_turn_logins_off(cluster):
    write_profile(cluster, "export SITE=here\n")
    cluster.qmgr("set queue batch login_shell = never")
    assert cluster.output_of('echo "[$SITE]"', *BASH) == "[]\n"
    cluster.qmgr("unset queue batch login_shell")
    assert cluster.output_of('echo "[$SITE]"', *BASH) == "[here]\n"


def test_a_profile_that_depends_on_the_job_is_never_cached(cluster):
    write_profile(cluster, "export SCRATCH=/scratch/$PBS_ARRAYID\n")
    assert run_array(cluster, "echo $SCRATCH", 12) == [f"/scratch/{n}" for n in range(1, 13)]


def test_one_arrays_login_is_not_reused_for_another(cluster):
    write_profile(cluster, "export NUMBER=${PBS_JOBID%%[*}\n")
    assert [set(run_array(cluster, "echo $NUMBER", 8)) for _ in range(2)] == [{"0"}, {"1"}]


def test_an_edited_profile_takes_effect_at_once(cluster):
    for word in ("one", "two", "six"):
        write_profile(cluster, f"export WORD={word}\n")
        assert [cluster.output_of("echo $WORD", *BASH) for _ in range(4)] == [f"{word}\n"] * 4


def test_a_change_that_the_profile_only_reads_takes_effect_in_the_end(cluster):
    write_profile(cluster, 'export WORD=$(cat "$HOME/word")\n')
    write_profile(cluster, "old", "word")
    assert [cluster.output_of("echo $WORD", *BASH) for _ in range(3)] == ["old\n"] * 3
    write_profile(cluster, "new", "word")
    wait_until(lambda: cluster.output_of("echo $WORD", *BASH) == "new\n")


def test_a_submitted_path_stays_ahead_of_the_profiles(cluster):
    write_profile(cluster, "PATH=/from/profile:/usr/bin:/bin\n")
    path = cluster.output_of("echo $PATH", "-v", "PATH=/my/venv:/bin", *BASH)
    assert path == f"/my/venv:/bin:/from/profile:/usr/bin:{cluster.home}/bin\n"


def test_a_runs_own_variables_are_applied_last(cluster):
    write_profile(cluster, "export PBS_JOBNAME=wrong TORSION_HOME=/wrong; unset PBS_NP\n")
    output = cluster.output_of("echo $PBS_JOBNAME $PBS_NP $TORSION_HOME", *BASH)
    assert output == f"STDIN 1 {cluster.home}\n"


def test_a_profiles_cd_holds_unless_the_job_says_where(cluster):
    write_profile(cluster, "cd /usr\n")
    assert cluster.output_of("pwd", *BASH) == "/usr\n"
    assert cluster.output_of("pwd", "-d", ".", *BASH) == f"{cluster.work}\n"


@pytest.mark.parametrize("trick", ["exec /bin/sh", "read line", "set -eu -o noclobber"])
def test_awkward_profiles_still_work(cluster, trick):
    write_profile(cluster, f"export SITE=here\n{trick}\n")
    assert cluster.output_of("echo $SITE", *BASH) == "here\n"


def test_a_profile_that_exits_is_reported_and_the_job_runs(cluster):
    write_profile(cluster, "exit 1\n")
    assert cluster.output_of("echo ran", *BASH) == "ran\n"
    assert "the login shell ended early" in cluster.job("0")["comment"]


def test_a_login_that_hangs_is_within_the_walltime(cluster):
    write_profile(cluster, "sleep 1000\n")
    assert cluster.wait_for(cluster.qsub("true", "-l", "walltime=1", *BASH))["exit_status"] == "-11"


@pytest.mark.parametrize(
    ("shell", "profile", "text"),
    [
        ("sh", ".profile", "export SITE=here; umask 027\n"),
        ("zsh", ".zprofile", "export SITE=here; umask 027\n"),
        ("tcsh", ".login", "set noclobber; setenv SITE here; umask 027\n"),
    ],
)
def test_other_shells(cluster, shell, profile, text):
    if not shutil.which(shell, path="/usr/bin:/bin"):
        pytest.skip(f"{shell} is not installed")
    write_profile(cluster, text, profile)
    assert cluster.output_of("#!/bin/sh\necho $SITE $(umask)", "-S", shell) == "here 0027\n"
