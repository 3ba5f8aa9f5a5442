"""The login shell that a job gets."""

import shutil

import pytest

from tests.support.shell import number_of

BASH = ("-S", "/bin/bash")
COUNT_LOGINS = 'echo "$PBS_JOBID" >> "$HOME/logins"\n'


@pytest.fixture
def cluster(make_cluster):
    started = make_cluster()
    started.logins = True
    started.up("--slots", "4")
    return started


def write_profile(cluster, text, name=".bash_profile"):
    (cluster.user_home / name).write_text(text)


def logins(cluster):
    return len((cluster.user_home / "logins").read_text().splitlines())


def run_array(cluster, script, size):
    job = cluster.qsub(script, "-t", f"1-{size}", "-W", "block=true", "-j", "oe", *BASH)
    paths = (cluster.work / f"STDIN.o{number_of(job)}-{index}" for index in range(1, size + 1))
    return [path.read_text().strip() for path in paths]


@pytest.mark.parametrize("limit", ["-Ss 4000", "-n 300"], ids=["pooled", "one-shot"])
def test_the_script_inherits_variables_functions_umask_and_limits(cluster, limit):
    profile = 'export SITE=here; module() { echo "loaded $1"; }; export -f module; umask 027\n'
    write_profile(cluster, f"{COUNT_LOGINS}{profile}unset LANG; ulimit {limit}\n")
    flag, value = limit.split()
    script = f'#!/bin/bash\necho $SITE $(module gcc) $(umask) $(ulimit {flag}) "${{LANG-none}}"'
    assert run_array(cluster, script, 8) == [f"here loaded gcc 0027 {value} none"] * 8
    assert logins(cluster) == 8

    cluster.qmgr("set server login_shell = never")
    assert cluster.output_of(f"#!/bin/bash\nulimit {flag}; echo $SITE").split() != [value, "here"]


def test_a_queue_can_turn_logins_off(cluster):
    write_profile(cluster, "export SITE=here\n")
    cluster.qmgr("set queue batch login_shell = never")
    assert cluster.output_of('echo "[$SITE]"', *BASH) == "[]\n"
    cluster.qmgr("unset queue batch login_shell")
    assert cluster.output_of('echo "[$SITE]"', *BASH) == "[here]\n"


def test_a_job_can_turn_its_login_off_and_is_told_when_that_would_pay(cluster):
    write_profile(cluster, "export SITE=here; sleep 0.5\n")
    assert cluster.output_of('echo "[$SITE]"', "-l", "login_shell=never", *BASH) == "[]\n"
    assert cluster.output_of('echo "[$SITE]"', *BASH) == "[here]\n"
    run_array(cluster, "true", 2)
    cluster.wait_for(cluster.qsub("false", *BASH))
    advised = ["-l login_shell=never" in cluster.ok("torsion", "why", job_id) for job_id in "0123"]
    assert advised == [False, True, True, False]
    cluster.qmgr("set server login_shell = never")
    assert cluster.output_of('echo "[$SITE]"', "-l", "login_shell=always", *BASH) == "[here]\n"


def test_each_job_has_the_values_and_the_effects_of_its_own_login(cluster):
    profile = 'export SHARD=$((PBS_ARRAYID/10)); mkdir -p ~/scratch/"$PBS_JOBID"\n'
    write_profile(cluster, profile)
    outputs = run_array(cluster, 'test -d ~/scratch/"$PBS_JOBID" && echo $SHARD', 21)
    assert outputs == [str(index // 10) for index in range(1, 22)]


def test_a_file_that_the_profile_reads_takes_effect_at_once(cluster):
    write_profile(cluster, 'export WORD=$(cat "$HOME/word")\n')
    for word in ("one", "one", "one", "two"):
        write_profile(cluster, word, "word")
        assert cluster.output_of("echo $WORD", *BASH) == f"{word}\n"


def test_the_environment_that_was_active_arrives_whole(cluster):
    """The profile does what `conda activate base` does."""
    environment = cluster.work / "ml"
    (environment / "conda-meta").mkdir(parents=True)
    (environment / "conda-meta/state").write_text('{"env_vars": {"THREADS": "1"}}')
    profile = """[ -z "$CONDA_PREFIX" ] || unset OWN
        export THREADS=8 LD_LIBRARY_PATH=/conda/lib:/opt/cuda:$LD_LIBRARY_PATH
        export CONDA_PREFIX_1=$CONDA_PREFIX CONDA_PREFIX=/conda CONDA_DEFAULT_ENV=base
        export CONDA_SHLVL=$((CONDA_SHLVL + 1)) PATH=/conda/bin:$PATH
        export GDAL_DATA=/conda/share/gdal PROJ_DATA=/conda/share/proj SHARD=$PBS_NP"""
    write_profile(cluster, profile)
    active = {
        "CONDA_PREFIX": str(environment),
        "THREADS": "1",
        "CONDA_DEFAULT_ENV": "ml",
        "CONDA_SHLVL": "1",
        "GDAL_DATA": f"{environment}/share/gdal",
        "OWN": "set by activation",
    }
    path = f"{environment}/bin:{cluster.variables['PATH']}"
    others = {"PATH": path, "SHARD": "stale", "LD_LIBRARY_PATH": f"{environment}/lib"}
    output = cluster.output_of("env", "-V", *BASH, env=active | others)
    found = dict(line.split("=", 1) for line in output.splitlines() if "=" in line)
    assert found.items() >= (active | {"SHARD": "1"}).items()
    assert not {"CONDA_PREFIX_1", "PROJ_DATA"} & found.keys()
    assert found["PATH"].startswith(path) and "/conda/bin" not in found["PATH"]
    assert found["LD_LIBRARY_PATH"] == f"{environment}/lib:/opt/cuda"
    script = "echo $CONDA_PREFIX ${PATH%%:*}"
    assert cluster.output_of(script, "-V", *BASH) == "/conda /conda/bin\n"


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


def test_a_script_does_not_run_without_its_profile(cluster):
    write_profile(cluster, "exit 1\n")
    job = cluster.wait_for(cluster.qsub("echo ran", "-o", "out", *BASH))
    assert (job["exit_status"], (cluster.work / "out").read_text()) == ("-2", "")
    assert "ended before the script could start" in job["comment"]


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
