"""Tokens, passwords and jobs' variables are found neither by `ps` nor, once erased, in files."""

import socket
from pathlib import Path

import pytest

from tests.support.shell import wait_until

pytestmark = pytest.mark.cold_start

SECRET = "hunter22" * 4


def files_with(secret, *directories):
    found = []
    for path in (path for directory in directories for path in directory.rglob("*")):
        try:
            if path.is_file() and secret.encode() in path.read_bytes():
                found.append(path)
        except FileNotFoundError:
            continue
    return found


@pytest.mark.parametrize(
    "words",
    [
        "join torsion://{address}/{fingerprint}/{secret}",
        "init --listen 127.0.0.1:0 --store postgresql://torsion:{secret}@{address}/db",
        "init --listen 127.0.0.1:0 --store=postgres://{address}/db?password={secret}",
        "join -",
    ],
)
def test_ps_does_not_show_a_secret_that_a_command_was_given(make_cluster, tmp_path, words):
    """The command is looked at while it waits for a server that says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        parts = {"address": address, "fingerprint": "a" * 52, "secret": SECRET}
        (token := tmp_path / "token").write_text(f"torsion://{'/'.join(parts.values())}\n")
        with token.open() as given:
            command = make_cluster().spawn("torsion", *words.format(**parts).split(), stdin=given)
        silent.settimeout(120)
        with silent.accept()[0]:
            shown = Path(f"/proc/{command.pid}/cmdline").read_text().split("\0")
    assert words.split()[0] in shown and SECRET not in " ".join(shown)


def test_a_url_can_come_from_standard_input(make_cluster):
    cluster = make_cluster()
    words = ("torsion", "init", "--listen", "127.0.0.1:0", "--store", "-")
    assert "and none came" in cluster.run(*words).stderr
    refusal = cluster.run(*words, stdin=f"postgresql:///db?host={cluster.work}\n").stderr
    assert f"cannot use postgresql://{cluster.work}/db" in refusal


def test_a_purged_jobs_secrets_leave_the_home_and_later_backups(cluster):
    secret = {"KEY": f"exported-{SECRET}"}
    options = ("-V", "-v", f"TYPED=typed-{SECRET}", "-F", f"argument-{SECRET}")
    script = f"echo $$ > $PBS_O_WORKDIR/pid; sleep 999 # script-{SECRET}"
    running = cluster.qsub(script, *options, env=secret)
    cluster.process_in("pid")
    finished = cluster.qsub("true", *options, env=secret)
    cluster.wait_for(finished)
    held = cluster.qsub("true", "-h", "-t", "1-3", *options, env=secret)
    cluster.ok("qalter", "-v", f"TYPED=altered-{SECRET}", held)
    other = cluster.qsub("echo $KEY", "-h", "-o", "other", "-v", "KEY=still-needed")
    cluster.ok("torsion", "backup", "before.db")
    assert files_with(SECRET, cluster.work) == [cluster.work / "before.db"]

    cluster.ok("qdel", "-p", running, finished, held)
    cluster.ok("torsion", "backup", "after.db")
    assert files_with(SECRET, cluster.work) == [cluster.work / "before.db"]
    wait_until(lambda: not files_with(SECRET, cluster.home), "the node to clear the run away")
    assert "Job deleted" in cluster.ok("tracejob", running)
    cluster.ok("qrls", other)
    cluster.wait_for(other)
    assert (cluster.work / "other").read_text() == "still-needed\n"
