"""Man pages, shipped units and completion, all made from the commands' own definitions."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.shell import HOST
from tests.support.terminal import Terminal
from torsion.commands.common.command_index import NAMES

ROOT = Path(__file__).parents[3]


def test_every_installed_command_is_in_the_catalogue():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert sorted([*project["scripts"], "qstat", "qsub"]) == list(NAMES)


def test_the_shipped_pages_and_units_are_up_to_date(tmp_path):
    def files(directory):
        found = (*directory.glob("man/*"), *directory.glob("systemd/*"))
        return {path.name: path.read_text() for path in found}

    subprocess.run([sys.executable, ROOT / "scripts/generate", tmp_path], check=True)
    assert files(ROOT / "deploy") == files(tmp_path), "run scripts/generate"


def test_pages_render_cleanly_and_say_all_that_help_does(make_cluster):
    if not shutil.which("groff"):
        pytest.skip("needs groff")
    shell = make_cluster()

    def render(*names):
        pages = (ROOT / f"deploy/man/{name}.1" for name in names)
        result = shell.run("groff", "-man", "-Tascii", "-P-cbou", "-ww", *pages)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    assert render(*NAMES).count("SYNOPSIS") == len(NAMES)
    for words in (["qsub"], ["qmgr"], ["torsion", "token"], ["torsion", "policy", "load"]):
        page = " ".join(render(words[0]).split())
        rows = re.findall(r"^  (-\S+).*?  (\S.*)$", shell.ok(*words, "--help"), re.MULTILINE)
        assert len(rows) > 1
        for flag, text in (row for row in rows if row[0] != "-h,"):
            assert flag in page and text.replace("`", "") in page


def test_bash_completes_flags_subcommands_jobs_queues_and_nodes(cluster):
    (cluster.work / "completion").write_text(cluster.ok("torsion", "completion", "bash"))
    cluster.output_of("true")
    for words in (("-t", "1-2000"), ()):
        cluster.qsub("true", "-h", *words)

    def offers(line):
        words = f"COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))"
        script = f'. ./completion; {words}; _torsion; echo "${{COMPREPLY[@]}}"'
        return cluster.ok("bash", "-c", script).split()

    assert offers("torsion do") == ["down", "doctor"]
    assert offers("torsion up --a") == ["--at-boot"]
    assert offers("torsion policy reset ''") == ["default", "easy", "fcfs"]
    assert offers("torsion usage --by ''") == ["user", "group", "account", "queue", "month"]
    assert offers("qdel ''") == offers("torsion why ''") == ["1[]", "2"]
    assert offers("qsub -q ''") == offers("qstop b") == ["batch"]
    assert offers("checknode ''") == [HOST]
    assert offers("qsub ''") == offers("qdel -m ''") == []
    assert {"-W", "-e", "-n"} <= set(offers("qsub -"))
    cluster.ok("torsion", "down")
    assert offers("qdel ''") == []


@pytest.mark.parametrize(("shell", "flag"), [("bash", "--norc"), ("zsh", "-f")])
def test_the_tab_key_completes_in_a_real_shell(cluster, shell, flag):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    job_id = cluster.qsub("true", "-h")
    terminal = Terminal(cluster, flag, "-i", command=[shell])
    terminal.type(f'eval "$(torsion completion {shell})"; echo "load"ed\n')
    terminal.expect("loaded")
    terminal.type("torsion wh\t\t\n")
    terminal.expect(f"{job_id} (STDIN) is held")
