"""The examples of the README and the reference pages work.

Each page's shell examples run in order, on a cluster of their own, and must succeed. The tutorial
and the recipes have their own test files.
"""

import shutil
import socket
import sys
import time

import pytest

from tests.docs.examples import PAGES, ROOT, examples, shell_examples, with_replacements
from tests.docs.runners import example_hosts, run_script
from tests.support.shell import HOST, wait_until
from tests.support.torque_site import DUMP, MAUI, MOM_CONFIG, NODES, end_record

# These examples need a network or another program. The key is how the example begins, and the
# value is the test or script that covers it.
TESTED_ELSEWHERE = {
    "python3 -m venv /opt": "scripts/check-install",
    "pip wheel": "scripts/check-install",
    "tar -xzf": "scripts/check-install",
    "snakemake": "tests/clients/test_snakemake.py",
    "#!/bin/sh\ncase $(qstat -x": "tests/clients/test_snakemake.py",
    "#PBS -l nodes=4:ppn=8": "tests/shared/shepherd/test_parallel_jobs.py",
    "torsion retire-standby": "tests/shared/server/test_revocations.py",
    "head#   torsion replace-authority": "tests/shared/server/test_revocations.py",
}
# The files that the examples expect in the working directory.
EXAMPLE_FILES = {
    **dict.fromkeys(
        ("job.sh", "total.pbs", "part1.pbs", "part2.pbs", "fit", "simulate"), "#!/bin/sh\n:"
    ),
    "check-job": "#!/bin/sh\nexec cat",
    "data/run7": "",
    "maui.cfg": MAUI,
    "KTH-SP2.swf.gz": "; MaxProcs: 4\n1 0 5 60 2 -1 -1 2 100 -1 1 3 1 1 1 -1 -1 -1\n",
    "torque/server_priv/accounting/20260102": end_record(5000, "ann", 3, 2, now=time.time()),
    "torque/server_priv/nodes": NODES,
    "torque/qmgr": f"#!/bin/sh\ncat <<'END'\n{DUMP}END",
    "torque/config": MOM_CONFIG,
}
# For each page: the commands that set up what it assumes, and replacements for its made-up names.
ON_A_PERSONAL_CLUSTER = {
    "jobs.md": (
        "",
        {"@head:": f"@{HOST}:", "mem=8gb": "mem=80mb", "$TMPDIR/*.dat": "$TMPDIR/in*"},
    ),
    "checkpoints.md": (
        "",
        {'qhold "$id"': 'running "$id"; qhold "$id"', 'qchkpt "': 'running "$id"; qchkpt "'},
    ),
    "preemption.md": (
        "qmgr -c 'set server next_job_number = 42'; running $(echo sleep 99 | qsub)",
        {},
    ),
    "sweeps.md": ("", {}),
    "diagnosis.md": (
        "qmgr -c 'set server next_job_number = 12'; running $(echo sleep 99 | qsub -N train)",
        {},
    ),
    "clients.md": ("", {}),
    "nodes.md": ("", {}),
    "queues.md": ("qmgr -c 'create queue gpu'", {"/usr/local/sbin": "'$PWD'"}),
    "settings.md": ("qmgr -c 'create node n1,n2'", {}),
    "policy.md": ("", {}),
    "scheduler.md": (
        "qmgr -c 'create node n01,n02,n03,n04,n05,n06,n07,n08,n09,n10,n11,n12'",
        {"/var/spool/": "", "2027-06-30": "2037-06-30", "ada:": "$(id -un):"},
    ),
}
# For each page: replacements for its made-up names.
ON_A_SHARED_CLUSTER = {
    "administration.md": {
        "--revoke ID": "--revoke $(torsion token --list | awk 'END { print $1 }')"
    },
    "failover.md": {"/safe/": "/tmp/", "torsion doctor": "! torsion doctor"},
    "migrating.md": {
        "/usr/local/bin/": "torque/",
        "scp node01:/var/spool/torque/mom_priv": "cp torque",
        **dict.fromkeys(("/usr/local/maui/", "/var/spool/"), ""),
    },
    "installing.md": {},
    "README.md": {},
}


def runnable_examples(page):
    return shell_examples(page, leave_out=tuple(TESTED_ELSEWHERE))


def create_example_files(directory):
    for name, text in EXAMPLE_FILES.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


def run_job_script(cluster, script):
    """Submits the script, starts it even if scheduling would not, and checks that it succeeds."""
    job_id = cluster.qsub(script)
    wait_until(lambda: cluster.states(job_id) != "Q" or cluster.run("qrun", job_id))
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job.get("comment")) == ("0", None)


def test_every_page_with_examples_is_tested():
    pages = {page for page, path in PAGES.items() if path.parent.name != "recipes"}
    tested = {*ON_A_PERSONAL_CLUSTER, *ON_A_SHARED_CLUSTER, "web.md", "tutorial.md"}
    assert {page for page in pages if runnable_examples(page)} <= tested


def test_the_list_of_examples_that_are_tested_elsewhere_is_current():
    texts = [text for page in PAGES for text in examples(page)]
    for beginning, test_path in TESTED_ELSEWHERE.items():
        assert any(text.startswith(beginning) for text in texts), beginning
        assert (ROOT / test_path).exists()


def test_the_readmes_first_example(make_cluster):
    output = run_script(make_cluster(), runnable_examples("README.md")[0])
    assert "[3] name=c\n      | wc: c.txt: No such file" in output
    assert "1 1 6 c.txt\n" in output and "hello from 2." in output


@pytest.mark.parametrize("page", ON_A_PERSONAL_CLUSTER)
def test_examples_on_a_personal_cluster(page, request):
    cluster = request.getfixturevalue("criu_cluster" if page == "checkpoints.md" else "cluster")
    setup, replacements = ON_A_PERSONAL_CLUSTER[page]
    create_example_files(cluster.work)
    run_script(cluster, setup)
    for example in runnable_examples(page):
        text = with_replacements(example, replacements)
        if any(line.startswith("#PBS") for line in text.splitlines()):
            run_job_script(cluster, text)
        else:
            run_script(cluster, text)


def test_the_python_example(cluster):
    (program,) = examples("python-api.md", "python")
    assert cluster.ok(sys.executable, "-c", program) == "hello, world\n100 succeeded\n"


def test_the_web_examples(cluster):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    start_web, manage_tokens, submit = runnable_examples("web.md")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    web = cluster.spawn(*start_web.partition("#")[0].split(), "--port", str(port))
    wait_until(lambda: "http" in web.stdout.readline(), "the link")
    token_id = "$(torsion api-token --list | awk '/portal/ { print $1 }')"
    run_script(cluster, manage_tokens.replace("ID", token_id))
    run_script(cluster, f"TOKEN=$(torsion api-token)\n{submit.replace('8015', str(port))}")
    assert cluster.wait_for("0")["exit_status"] == "0"


@pytest.mark.parametrize("page", ON_A_SHARED_CLUSTER)
def test_examples_on_a_shared_cluster(page, namespaces, tmp_path, request):
    if page == "installing.md":
        request.getfixturevalue("no_systemd")
    (tmp_path / "mnt").mkdir()
    shutil.copy(ROOT / "deploy/enrol-node", tmp_path / "mnt")
    replacements = ON_A_SHARED_CLUSTER[page] | {"/opt/torsion/share/torsion/": "/mnt/"}
    texts = runnable_examples(page)
    if page == "README.md":
        del texts[0]  # The first example is for a personal cluster, and has its own test.

    with example_hosts(tmp_path) as hosts:
        admin = hosts.host("head").root
        create_example_files(admin.work)
        if page in ("failover.md", "installing.md"):
            admin.ok("torsion", "init")
        for text in texts:
            if "postgresql://" in text:
                url = request.getfixturevalue("postgres").new_database()
                replacements["postgresql://torsion:PASSWORD@db/torsion"] = f"'{url}'"
                text = text.splitlines()[-1]  # The first line is for a new cluster.
            hosts.run_lines(with_replacements(text, replacements))
