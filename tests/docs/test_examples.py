"""Each page's shell examples run in their order, on a cluster of its own, and must succeed."""

import re
import shutil
import socket
import sys

import pytest

from tests.docs.examples import PAGES, PROMPT, ROOT, examples, replaced
from tests.support.hosts import Network
from tests.support.shell import HOST, wait_until
from tests.system.commands.test_import import DUMP, MAUI, MOM_CONFIG, NODES, ended

# Lines that install or test Torsion. CI itself runs their like.
BUILDING = re.compile(r"^(make|pip|python3 -m venv) .*\n", re.MULTILINE)
# Examples that other tests run, or that need a network or another program, by how they begin.
ELSEWHERE = {
    "python3 -m venv /opt": "scripts/check-install",
    "pip wheel": "scripts/check-install",
    "tar -xzf": "scripts/check-install",
    "snakemake": "tests/clients/test_snakemake.py",
    "#!/bin/sh\ncase $(qstat -x": "tests/clients/test_snakemake.py",
    "#PBS -l nodes=4:ppn=8": "tests/shared/shepherd/test_parallel_jobs.py",
    "torsion retire-standby": "tests/shared/server/test_revocations.py",
    "head#   torsion replace-authority": "tests/shared/server/test_revocations.py",
}
FILES = {
    **dict.fromkeys(
        ("job.sh", "total.pbs", "part1.pbs", "part2.pbs", "fit", "simulate"), "#!/bin/sh\n:"
    ),
    "check-job": "#!/bin/sh\nexec cat",
    "data/run7": "",
    "maui.cfg": MAUI,
    "KTH-SP2.swf.gz": "; MaxProcs: 4\n1 0 5 60 2 -1 -1 2 100 -1 1 3 1 1 1 -1 -1 -1\n",
    "torque/server_priv/accounting/20260102": ended(5000, "ann", 3, 2),
    "torque/server_priv/nodes": NODES,
    "torque/qmgr": f"#!/bin/sh\ncat <<'END'\n{DUMP}END",
    "torque/config": MOM_CONFIG,
}
# What each page takes for granted, and what stands in for the reader's own names.
PERSONAL = {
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
    "diagnosis.md": ("", {}),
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
SHARED = {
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
RUNNING = "running() { until qstat -f $1 | grep -q session_id; do sleep 0.1; done; }\n"


def runnable(page):
    return [BUILDING.sub("", it) for it in examples(page) if not it.startswith(tuple(ELSEWHERE))]


def furnish(folder):
    for name, text in FILES.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


def run(shell, text):
    return shell.ok("bash", "-e", "-o", "pipefail", "-c", RUNNING + text)


def test_no_example_is_left_out():
    assert {it for it in PAGES if runnable(it)} <= {*PERSONAL, *SHARED, "web.md"}
    texts = [text for page in PAGES for text in examples(page)]
    for beginning, place in ELSEWHERE.items():
        assert any(it.startswith(beginning) for it in texts) and (ROOT / place).exists()


def test_links_lead_somewhere():
    for path in PAGES.values():
        for name, anchor in re.findall(
            r"(?<!\[)\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()
        ):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles}
            assert not anchor or anchor in anchors, (path, name, anchor)


def test_the_readmes_first_example(make_cluster):
    assert "hello from 0." in run(make_cluster(), runnable("README.md")[0])


@pytest.mark.parametrize("page", PERSONAL)
def test_examples_on_a_personal_cluster(page, request):
    cluster = request.getfixturevalue("criu_cluster" if page == "checkpoints.md" else "cluster")
    furnish(cluster.work)
    run(cluster, PERSONAL[page][0])
    for text in (replaced(it, PERSONAL[page][1]) for it in runnable(page)):
        if re.search("^#PBS", text, re.MULTILINE):
            job_id = cluster.qsub(text)
            wait_until(lambda: cluster.states(job_id) != "Q" or cluster.run("qrun", job_id))  # noqa: B023
            job = cluster.wait_for(job_id)
            assert (job["exit_status"], job.get("comment")) == ("0", None)
        else:
            run(cluster, text)


def test_the_python_example(cluster):
    (program,) = examples("python-api.md", "python")
    assert cluster.ok(sys.executable, "-c", program) == "hello, world\n100 succeeded\n"


def test_the_web_examples(cluster):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    serving, tokens, submitting = runnable("web.md")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    web = cluster.spawn(*serving.partition("#")[0].split(), "--port", str(port))
    wait_until(lambda: "http" in web.stdout.readline(), "the link")
    run(cluster, tokens.replace("ID", "$(torsion api-token --list | awk '/portal/ { print $1 }')"))
    run(cluster, f"TOKEN=$(torsion api-token)\n{submitting.replace('8015', str(port))}")
    assert cluster.wait_for("0")["exit_status"] == "0"


@pytest.mark.parametrize("page", SHARED)
def test_examples_on_a_shared_cluster(page, namespaces, tmp_path, request):
    """A line without a host's prompt is for the head."""
    if page == "installing.md":
        request.getfixturevalue("no_systemd")
    (tmp_path / "mnt").mkdir()
    network, hosts, token = Network(tmp_path), {}, ""
    placeholders = SHARED[page] | {"/opt/torsion/share/torsion/": "/mnt/"}
    shutil.copy(ROOT / "deploy/enrol-node", tmp_path / "mnt")

    def on(name):
        hosts[name] = hosts.get(name) or network.add_host(name)
        return hosts[name].root

    try:
        furnish(on("head").work)
        if page in ("failover.md", "installing.md"):
            on("head").ok("torsion", "init")
        for text in runnable(page)[page == "README.md" :]:
            if "postgresql://" in text:
                url = request.getfixturevalue("postgres").new_database()
                placeholders["postgresql://torsion:PASSWORD@db/torsion"] = f"'{url}'"
                text = text.splitlines()[-1]  # The first line is for a new cluster.
            for line in replaced(text, placeholders).replace("\\\n", "").splitlines():
                name, command = found.groups() if (found := PROMPT.match(line)) else ("head", line)
                if "ANOTHER_TOKEN" in command:
                    token = on("head").ok("torsion", "token").strip()
                said = run(on(name), re.sub(r"\w*TOKEN", token, command))
                token = said.strip() if said.startswith("torsion://") else token
    finally:
        network.destroy()
    network.check_no_faults()
