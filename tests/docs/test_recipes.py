"""Each recipe's commands run in order, as a reader would type them, and give the stated result."""

import re
import shutil
import sys
from dataclasses import dataclass, field

import pytest

from tests.docs.examples import PAGES, shell_examples, with_replacements
from tests.docs.runners import example_hosts, run_script
from tests.support.hosts import PATH
from tests.support.shell import HOST


@dataclass
class Trial:
    """How to try a recipe on a personal cluster."""

    expected_output: str  # A regular expression.
    setup: str = ""
    replacements: dict[str, str] = field(default_factory=dict)


CREATE_VENV = f"{sys.executable} -m venv --without-pip"
# Installing JupyterLab would take too long, so a script that prints its arguments replaces it.
CREATE_FAKE_JUPYTER = f"""{CREATE_VENV} ~/venvs/jupyter
printf '#!/bin/sh\\necho jupyter "$@"' > ~/venvs/jupyter/bin/jupyter
chmod +x ~/venvs/jupyter/bin/jupyter"""

ON_A_PERSONAL_CLUSTER = {
    "python-environments.md": Trial(
        r"\A(.*/venvs/analysis\n){2}\Z", setup=f"{CREATE_VENV} ~/venvs/analysis"
    ),
    "jupyter.md": Trial(
        f"jupyter lab --no-browser --ip={HOST}",
        setup=CREATE_FAKE_JUPYTER,
        replacements={"mem=4gb": "mem=80mb"},
    ),
    "parameter-sweep.md": Trial(
        r"(?s)Indices: 5-6\n.*\[6\] dogs.txt has 20 lines; rate=0.1 seed=2\n"
    ),
    "pipeline.md": Trial(r"(?s)Indices: 3\n.*\n45150\n"),
    "long-job.md": Trial(
        r"\A" + "".join(f"step {step}\n" for step in range(1, 121)) + r"\Z",
        replacements={
            'qhold "$id"': 'printed "$id"; qhold "$id"',
            # Only the first run must last long enough to be stopped.
            "time.sleep(1)": "time.sleep(0.3 if first == 1 else 0)",
        },
    ),
    "queue-with-limits.md": Trial(
        "it asks for walltime 02:00:00, and resources_max.walltime is 01:00:00",
        replacements={"walltime=2:00:00": "walltime=2:00:00 2>&1 || test $? = 190"},
    ),
    "node-maintenance.md": Trial(
        r"(?s)offline \(replacing a disk\).*released User reservation 'maint.0'",
        replacements={"node1": HOST},
    ),
    "fairshare.md": Trial("FS Policy: DEDICATEDPS"),
    "back-up-and-restore.md": Trial("Restored .*torsion.db", replacements={"/safe/": '"$PWD"/'}),
    "upgrade.md": Trial("Found no problem", replacements={"/safe/": '"$PWD"/'}),
}
ON_SEVERAL_HOSTS = {"shared-cluster.md", "several-machines-without-root.md", "mpi.md"}


def commands_of(page):
    return "".join(shell_examples(page))


def test_every_recipe_is_tried():
    recipes = {page for page, path in PAGES.items() if path.parent.name == "recipes"}
    assert recipes == {*ON_A_PERSONAL_CLUSTER, *ON_SEVERAL_HOSTS}


@pytest.mark.parametrize("page", ON_A_PERSONAL_CLUSTER)
def test_a_recipe_on_a_personal_cluster(page, cluster):
    trial = ON_A_PERSONAL_CLUSTER[page]
    commands = with_replacements(commands_of(page), trial.replacements)
    output = run_script(cluster, f"{trial.setup}\n{commands}")
    assert re.search(trial.expected_output, output), output


def test_setting_up_a_shared_cluster(namespaces, tmp_path):
    with example_hosts(tmp_path) as hosts:
        output = hosts.run_lines(commands_of("shared-cluster.md"))
    assert output.endswith("\nnode1\n")


def test_joining_machines_without_root_and_running_mpi_on_them(namespaces, tmp_path):
    """The MPI recipe needs two nodes, so it uses the cluster that the other recipe sets up."""
    with example_hosts(tmp_path) as hosts:
        output = hosts.run_lines(commands_of("several-machines-without-root.md"))
        assert sorted(output.splitlines()[-2:]) == ["node1", "node2"]

        if not shutil.which("mpicc", path=PATH):
            pytest.skip("needs mpicc")
        output = run_script(hosts.host("head").alice, commands_of("mpi.md"))
        ranks = sorted(line for line in output.splitlines() if line.startswith("rank"))
        assert ranks == [f"rank {rank} on node{rank // 2 + 1}" for rank in range(4)]
