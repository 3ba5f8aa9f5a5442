"""What programs that drive TORQUE rely on: first the rules that several share, then each one's own
command lines and way of parsing. The programs themselves run in tests/clients."""

import json
import re
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.cluster import Cluster
from tests.support.shell import (
    COMMANDS,
    HOST,
    PATIENCE_S,
    check_no_faults,
    is_alive,
    number_of,
    wait_until,
)
from torsion.daemon.own_user import own_account

USER, _, GROUP, _, _ = own_account()
PRO = {"TORSION_DIALECT": "pro"}
UNKNOWN = "987654"


@pytest.fixture(scope="module")
def common_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("common"))
    try:
        cluster.up("--slots", "4")
        yield cluster
    finally:
        cluster.destroy()
    check_no_faults(cluster.home)


@pytest.fixture
def site(common_cluster, tmp_path):
    """One cluster for the tests that change no setting and ignore others' finished jobs."""
    common_cluster.work = tmp_path
    yield common_cluster
    common_cluster.ok("qdel", "all")
    wait_until(lambda: not common_cluster.states("-c"), "the test's jobs to end")


def submit_file(cluster, *directives, body="true", name="job.sh", words=(), start=None, **options):
    lines = [start or "#!/bin/bash", *(f"#PBS {directive}" for directive in directives), body, ""]
    (cluster.work / name).write_text("\n".join(lines))
    return cluster.ok("qsub", *words, name, **options).strip()


def gate(cluster):
    return f"until [ -e {cluster.work}/gate ]; do sleep 0.05; done"


def rows(table):
    return [line.split() for line in table.splitlines()[2:]]


def stanzas(text):
    """Parses `qstat -f` strictly: attributes are indented by spaces, and continue after a tab."""
    before, *parts = re.split(r"(?m)^Job Id: ", text.replace("\n\t", ""))
    assert before == ""
    found = {}
    for job, *lines in (part.rstrip("\n").split("\n") for part in parts):
        found[job] = dict(re.fullmatch(r" +(\S+) = (.*)", line).groups() for line in lines)
    return found


def as_json(cluster, *jobs):
    return json.loads(cluster.ok("qstat", "-f", "-F", "json", "-x", *jobs))["Jobs"]


def core_count(exec_host):
    spans = [
        span.split("-") for host in exec_host.split("+") for span in host.split("/")[1].split(",")
    ]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


def end_record(cluster, job):
    def found():
        return [fields for _, job_id, fields in cluster.accounting("E") if job_id == job]

    wait_until(lambda: any(Path(cluster.paths.accounting).glob("*")), "an accounting file")
    return wait_until(found, f"the record of {job}")[0]


def test_qsub_prints_only_the_id_which_is_the_same_everywhere(site):
    script = "#!/bin/sh\necho $PBS_JOBID\n#PBS -N too_late\n"
    result = site.run("qsub", "-N", "same", "-o", "id", stdin=script)
    assert re.fullmatch(rf"\d+\.{re.escape(HOST)}\n", result.stdout)
    assert "warning" in result.stderr
    job = result.stdout.strip()
    site.wait_for(job)
    assert (site.work / "id").read_text() == site.ok("qselect", "-N", "same") == result.stdout
    assert site.ok("qstat", "-f", job).startswith(f"Job Id: {job}\n")
    array = site.ok("qsub", "-h", "-t", "1-2", stdin="true")
    assert re.fullmatch(rf"\d+\[\]\.{re.escape(HOST)}\n", array)
    assert site.ok("qstat", "-f", array.strip()).startswith(f"Job Id: {array}")


def test_short_ids_are_accepted(site):
    job, array = site.qsub("true", "-h"), site.qsub("true", "-h", "-t", "1-3")
    plain, whole = str(number_of(job)), str(number_of(array))
    element = array.replace("[]", "[3]")
    for short, full in {
        plain: job,
        whole: array,
        f"{whole}[]": array,
        f"{whole}[3]": element,
    }.items():
        assert list(site.jobs(short)) == list(site.jobs(full)) == [full]
    site.ok("qalter", "-N", "renamed", plain)
    site.ok("qrls", plain, f"{whole}[3]")
    assert site.wait_for(plain)["Job_Name"] == "renamed"
    assert site.wait_for(f"{whole}[3]")["exit_status"] == "0"
    site.ok("qdel", whole)
    assert site.states("-t", f"{whole}[]") == "CCC"


def test_x_means_xml_unless_the_dialect_is_pro(site):
    job = site.qsub("true", "-W", "block=true")
    for words in (["-x"], ["-f", "-x"], ["-fx"]):
        document = ElementTree.fromstring(site.ok("qstat", *words, job))
        assert document.findtext("Job/job_state") == "C"
    assert rows(site.ok("qstat", "-x", job, env=PRO))[0][4] == "F"
    assert stanzas(site.ok("qstat", "-f", "-x", job, env=PRO))[job]["job_state"] == "F"


def test_json_and_wide_listings_use_pbs_pros_words(site):
    job = site.qsub("exit 3", "-l", "nodes=1:ppn=2")
    site.wait_for(job)
    document = as_json(site, job)[job]
    assert (document["job_state"], document["Exit_status"]) == ("F", 3)
    assert (document["Resource_List"]["ncpus"], document["Resource_List"]["nodect"]) == (2, 1)
    text = stanzas(site.ok("qstat", "-f", "-w", job))[job]
    assert (text["job_state"], text["Exit_status"]) == ("F", "3")
    assert (text["Resource_List.ncpus"], text["Resource_List.nodect"]) == ("2", "1")


@pytest.mark.parametrize(
    ("resources", "cores"),
    [
        ("select=1:ncpus=2:mem=954MB", 2),
        ("select=1:ncpus=3:mpiprocs=3,place=scatter:shared", 3),
        ("nodes=1:ppn=2:mem=512MB", 2),
        ("nodes=1:ppn=2:mem=268435456", 2),
        ("wd", 1),
    ],
)
def test_pbs_pros_requests_are_accepted(site, resources, cores):
    job = site.qsub("true", "-l", resources, "-W", "block=true")
    assert core_count(site.job(job)["exec_host"]) == cores


def test_a_finished_job_leaves_the_listing_but_answers_to_its_id(cluster):
    cluster.qmgr("set server keep_completed = 0")
    job, _ = cluster.start_gated(then="exit 3")
    assert "exit_status" not in cluster.ok("qstat", "-f", job).lower()
    cluster.open_gate()
    wait_until(lambda: cluster.ok("qstat") == "", "the job to leave the listing")
    assert cluster.job(job)["exit_status"] == "3"
    assert ElementTree.fromstring(cluster.ok("qstat", "-x", job)).findtext("*/exit_status") == "3"
    assert list(as_json(cluster)) == [job]


def test_full_listings_keep_their_order_and_no_value_looks_like_a_result(site):
    outcomes = "Job Id: 1.fake", "exit_status = 0", "failed"
    # At some width, each outcome falls just after the point where a line wraps.
    variables = {
        f"V{kind}_{width:02}": "x" * width + outcome
        for kind, outcome in enumerate(outcomes)
        for width in range(80)
    }
    variables["LINES"] = "\n".join(("", *outcomes))
    job = site.qsub("true", "-h", "-v", ",".join(variables), env=variables)
    wrapped, unwrapped = site.ok("qstat", "-f", job), site.ok("qstat", "-f", "-1", job)
    assert "\n\t" in wrapped and "\n\t" not in unwrapped
    assert stanzas(wrapped) == stanzas(unwrapped)
    assert not [line for line in wrapped.splitlines()[1:] if line.strip().startswith(outcomes)]
    attributes = stanzas(wrapped)[job]
    names = list(attributes)
    assert names[:2] == ["Job_Name", "Job_Owner"]
    assert names[names.index("job_state") + 1] == "queue"
    assert re.search(r"PBS_O_WORKDIR=[^,]+,PBS", attributes["Variable_List"])


def test_the_table_has_six_columns_whatever_the_job_is_called(site):
    jobs = [
        submit_file(site, "-h", name="two words.sh"),
        site.qsub("true", "-h", "-N", "parsl.block-0." + "1234567890" * 6),
        site.qsub("true", "-h", "-t", "1000000-1000001").replace("[]", "[1000001]"),
        site.qsub("true", "-W", "block=true"),
    ]
    for words in ([], ["-l"]):
        table = site.ok("qstat", *words, *jobs)
        assert re.match(r"Job .*\n---[- ]+\n", table)
        for job, row in zip(jobs, rows(table), strict=True):
            assert len(row) == 6
            assert row[0] == job if words else job.startswith(row[0])


def test_an_absent_server_never_looks_like_an_absent_job(cluster):
    job = cluster.qsub("true", "-h")
    cluster.kill("pbs_server")
    patient = cluster.spawn("qstat", job, env={"TORSION_RETRY_SECONDS": str(PATIENCE_S)})
    for words in ([], ["-x"], ["-f"], ["-f", "-F", "json"]):
        result = cluster.run("qstat", *words, job, env={"TORSION_RETRY_SECONDS": "0"})
        assert result.returncode not in (0, 153) and result.stdout == ""
        assert "cannot connect to server" in result.stderr and "Unknown Job" not in result.stderr
    cluster.up()
    table, errors = patient.communicate(timeout=PATIENCE_S)
    assert (patient.returncode, errors, rows(table)[0][4]) == (0, "", "H")


def test_errors_have_torques_texts_and_exit_codes(cluster):
    def code(*words):
        result = cluster.run(*words, stdin="true")
        assert result.stdout == "" and result.stderr
        return result.returncode

    job = cluster.qsub("true", "-h")
    result = cluster.run("qstat", UNKNOWN, job)
    assert result.returncode == 153 and [row[4] for row in rows(result.stdout)] == ["H"]
    assert result.stderr.startswith(f"qstat: Unknown Job Id Error {UNKNOWN}")
    assert code("qdel", UNKNOWN) == 153
    assert code("qsub", "-l", "walltime=soon") == 168
    assert code("qsig", job) == 170
    assert code("qsub", "-q", "nowhere") == 172
    assert code("qsub", "-l", "colour=red") == 189
    assert code("qsub", "-j", "sideways") == 2
    cluster.qmgr("set queue batch resources_max.walltime = 60")
    assert code("qsub", "-l", "walltime=61") == 190
    cluster.qmgr("set queue batch max_user_queuable = 1")
    assert code("qsub") == 228
    cluster.qmgr("unset queue batch max_user_queuable")
    cluster.qmgr("set queue batch max_queuable = 1")
    assert code("qsub") == 200


def test_xml_is_a_declaration_and_one_line(cluster):
    def listing():
        result = cluster.run("qstat", "-x")
        assert (result.returncode, result.stderr) == (0, "")
        declaration, data = result.stdout.splitlines()
        assert declaration == '<?xml version="1.0"?>' and data.startswith("<Data>")
        return ElementTree.fromstring(data)

    assert len(listing()) == 0
    text = "</Job>&amp;\n\"é'\u2028]]>"
    cluster.qsub("true", "-h", "-v", "TEXT", env={"TEXT": text})
    cluster.qsub("true", "-h")
    first, _ = listing()
    assert f"TEXT={text}" in first.findtext("Variable_List")


@pytest.mark.parametrize("command", ["qsub", "qstat", "qdel", "pbsnodes"])
def test_the_version_does_not_look_like_pbs_pros(site, command):
    result = site.run(command, "--version")
    text = result.stdout + result.stderr
    assert result.returncode == 0 and re.match(r"Version: \S+\nCommit: ", text)
    assert "PBSPro" not in text and "pbs_version" not in text


def test_scripts_of_any_form_are_copied_at_submission(site):
    jobs = {"stdin": site.qsub("#PBS -h\n#PBS -o stdin.out\necho stdin")}
    for name, start in {
        ".dot": "#!/bin/sh",
        "bare": "# no shell",
        "late": "\n#!/bin/bash -l",
    }.items():
        directives = "-h", f"-o {name}.out"
        jobs[name] = submit_file(site, *directives, body=f"echo {name}", name=name, start=start)
        (site.work / name).unlink()
    site.ok("qrls", *jobs.values())
    for name, job in jobs.items():
        assert site.wait_for(job)["exit_status"] == "0"
        assert (site.work / f"{name}.out").read_text() == f"{name}\n"


def test_output_is_in_place_when_the_job_shows_as_complete(site):
    (site.work / "logs").mkdir()
    for words, names in (
        (["-o", "logs/"], ["logs/n.o{number}"]),
        (["-o", "logs"], ["logs/n.o{number}"]),
        (["-o", "logs/../relative"], ["relative"]),
        (["-o", f"{site.work}/${{PBS_JOBID}}.out"], ["{job}.out"]),
        (["-o", "part", "-t", "1-2"], ["part-1", "part-2"]),
    ):
        job = site.qsub("echo done", "-N", "n", "-e", "/dev/null", *words)
        site.wait_for(job)
        for name in names:
            path = site.work / name.format(job=job, number=number_of(job))
            assert path.read_text() == "done\n"
            path.unlink()
    assert [path.name for path in site.work.rglob("*")] == ["logs"]
    assert Path("/dev/null").is_char_device()


def test_polling_is_cheap_and_may_be_done_by_many_at_once(site):
    array = site.qsub("true", "-h", "-t", "1-2000")
    elements = [array.replace("[]", f"[{index}]") for index in range(1, 2001)]
    polls = {job: site.spawn("qstat", "-f", job) for job in elements[:20]}
    assert list(site.jobs("-t", array)) == elements
    for job, poll in polls.items():
        assert list(stanzas(poll.communicate(timeout=PATIENCE_S)[0])) == [job]
    traced = site.run(sys.executable, "-X", "importtime", COMMANDS / "qstat", "-f", elements[0])
    imported = set(re.findall(r"(?m)\| +(\S+)$", traced.stderr))
    assert "torsion.commands.pbs.qstat" in imported
    assert not imported & {"argparse", "asyncio", "json", "msgspec", "psutil"}


def test_an_accounting_record_is_one_line_of_words(site):
    job = submit_file(site, "-l nodes=1:ppn=3,mem=1GB,pvmem=2Gb", name="two words\n.sh")
    fields = end_record(site, job)
    assert fields["jobname"].startswith("two") and fields["jobname"].endswith(".sh")
    assert (fields["Resource_List.mem"], fields["Resource_List.pvmem"]) == ("1gb", "2gb")
    assert re.fullmatch(r"\d+kb", fields["resources_used.mem"])
    assert core_count(fields["exec_host"]) == 3


def test_toil(site):
    def outcome(number):
        for line in map(str.strip, site.ok("qstat", "-f", number).splitlines()):
            assert not line.startswith("failed")
            if line.startswith("exit_status"):
                return int(line.split(" = ")[1])
        return None

    words = "-S", "/bin/sh", "-V", "-N", "toil_job_1", "-v", "OMP_NUM_THREADS=2,STEP=a"
    words += "-l", "mem=195312K,nodes=1:ppn=2"
    streams = (f"-{stream} {site.work}/toil.${{PBS_JOBID}}.{stream}.log" for stream in "oe")
    body = f"echo $STEP $INHERITED; {gate(site)}; exit 5"
    job = submit_file(site, *streams, body=body, words=words, env={"INHERITED": "b"})
    site.wait_for(job, "R")
    number = job.split(".")[0]
    ((listed, _, _, used, state, _),) = rows(site.ok("qstat", number))
    assert (listed.split(".")[0], state) == (number, "R") and re.fullmatch(r"0|\d+:\d+:\d+", used)
    assert outcome(number) is None
    site.open_gate()
    assert wait_until(lambda: outcome(number)) == 5
    assert (site.work / f"toil.{job}.o.log").read_text() == "a b\n"


def test_aiida(site):
    directives = "-r n", "-m n", "-N aiida-12", "-V", "-o _scheduler-stdout.txt", "-p 5", "-A lab"
    directives += "-e _scheduler-stderr.txt", "-l nodes=1:ppn=2,walltime=00:30:00,mem=204800kb"
    body = f"touch {site.work}/began; sleep 600"
    job = submit_file(site, *directives, body=body, name="_aiidasubmit.sh")
    # A job is in state R a moment before its script begins, and has no output until then.
    wait_until((site.work / "began").exists)
    result = site.run("qstat", "-f", job, UNKNOWN)
    assert all("Unknown Job Id" in line for line in result.stderr.splitlines())
    for text in (result.stdout, site.ok("qstat", "-f", f"-u{USER}")):
        attributes = stanzas(text)[job]
        assert attributes["job_state"] == "R"
        for name in ("Resource_List.walltime", "resources_used.walltime", "resources_used.cput"):
            assert re.fullmatch(r"\d+:\d\d:\d\d", attributes[name])
        assert time.strptime(attributes["ctime"], "%a %b %d %H:%M:%S %Y").tm_year >= 2025
        assert core_count(attributes["exec_host"]) == 2
    site.ok("qdel", job)
    site.wait_for(job)
    assert "Exit_status=271" in site.ok("tracejob", "-v", job)
    assert (site.work / "_scheduler-stdout.txt").exists()


def test_pysqa(cluster):
    def listing():
        """Without any whitespace, so that a value ends where its neighbour's name starts."""
        text = "".join(cluster.ok("qstat", "-f").split())
        pattern = r"(\d+)\..*?Job_Name=(.*?)Job_Owner=(.*?)@.*?job_state=(.*?)queue="
        pattern += r".*?PBS_O_WORKDIR=(.*?),PBS"
        return [re.match(pattern, part).groups() for part in text.split("JobId:")[1:]]

    directives = "-l ncpus=2", "-l mem=1GB", "-l walltime=3600", "-l wd"
    first, second = (
        submit_file(cluster, "-N first", *directives, body=f"pwd > where; {gate(cluster)}")
        for _ in range(2)
    )
    last = submit_file(cluster, "-N last", *directives, "-W depend=afterok:0:1")
    cluster.wait_for(first, "R")
    cluster.wait_for(second, "R")
    assert listing() == [
        (number, name, USER, state, str(cluster.work))
        for number, name, state in (("0", "first", "R"), ("1", "first", "R"), ("2", "last", "H"))
    ]
    cluster.open_gate()
    assert cluster.wait_for(last)["exit_status"] == "0"
    assert (cluster.work / "where").read_text() == f"{cluster.work}\n"


def test_batchspawners_torque_spawner(site):
    script = (
        f"#!/bin/sh\n#PBS -q batch@{HOST}\n#PBS -l walltime=8:00:00\n#PBS -l nodes=1:ppn=2\n"
        "#PBS -l mem=1gb\n#PBS -N jupyterhub-singleuser\n#PBS -v API_URL,LANG\n#PBS \n\n"
        f"echo $API_URL > {site.work}/url; echo $$ > {site.work}/pid; exec sleep 600\n"
    )
    job = site.qsub(script, "-h", env={"API_URL": "a,b=c"})
    assert re.search(r"<job_state>[QH]</job_state>", site.ok("qstat", "-x", job))
    site.ok("qrls", job)
    server = site.process_in("pid")
    text = site.ok("qstat", "-x", job)
    assert "<job_state>R</job_state>" in text
    assert re.search(r"<exec_host>([\w.-]+)/\d+", text)[1] == HOST
    assert (site.work / "url").read_text() == "a,b=c\n"
    site.ok("qdel", job)
    wait_until(lambda: not re.search("<job_state>[QHRE]<", site.ok("qstat", "-x", job)))
    assert not is_alive(server)


def test_batchspawners_pbs_spawner(site):
    job = site.qsub(f"#!/bin/sh\n#PBS -l select=1:ncpus=2:mem=1gb\n{gate(site)}\n")
    site.wait_for(job, "R")
    text = site.ok("qstat", "-fx", job, env=PRO)
    assert "job_state = R" in text and re.search(r"exec_host = ([\w.-]+)/", text)[1] == HOST


def test_ipyparallel(site):
    body = (
        f"trap 'echo $PBS_ARRAYID interrupted; exit' INT; echo $$ > {site.work}/pid$PBS_ARRAYID\n"
        "while :; do sleep 0.05; done"
    )
    directives = "-t 1-2", "-V", "-N ipengine", "-q batch", "-j oe", "-o engines.log"
    for stop, status in ((["qsig", "-s", "2"], "0"), (["qdel"], "271")):
        array = submit_file(site, *directives, body=body, name="./pbs_engines")
        engines = [site.process_in(f"pid{index}") for index in (1, 2)]
        site.ok(*stop, re.search(r"\d+", array)[0])
        site.wait_for(array)
        assert not any(map(is_alive, engines))
        if status == "0":
            assert (site.work / "engines.log-2").read_text().endswith("2 interrupted\n")
        else:
            assert [element["exit_status"] for element in site.jobs("-t", array).values()] == [
                status
            ] * 2
        for path in site.work.glob("pid*"):
            path.unlink()


def test_snakemakes_torque_profile(site):
    def outcome(job):
        result = site.run("qstat", "-f", "-x", job)
        document = ElementTree.fromstring(result.stdout + result.stderr)
        if document.findtext(".//job_state") != "C":
            return None
        return "success" if document.findtext(".//exit_status") == "0" else "failed"

    words = "-l", "nodes=1:ppn=1,mem=200mb,walltime=600"
    parents = [submit_file(site, words=words) for _ in range(2)]
    words += "-W", f"depend=afterok:{':'.join(parents)}"
    child = submit_file(site, words=words, body="exit 1")
    assert wait_until(lambda: outcome(child)) == "failed"
    assert list(map(outcome, parents)) == ["success"] * 2


def test_nextflow(site):
    def states(*queue):
        text = site.ok("qstat", "-f", "-1", *queue)
        lines = [
            line.split()[-1]
            for line in text.splitlines()
            if re.match(" *(Job Id:|job_state =)", line)
        ]
        return dict(zip(lines[::2], lines[1::2], strict=True))

    directives = "-N nf-align_1", f"-o {site.work}/.command.log", "-j oe", "-q batch"
    directives += "-l nodes=1:ppn=4", "-l walltime=01:00:00", "-l mem=1gb"
    body = f"echo log >&2; {gate(site)}"
    options = {"body": body, "name": ".command.run", "words": ("-N", "nf-align_1")}
    running, queued = (submit_file(site, *directives, **options) for _ in range(2))
    wait_until(lambda: states()[running] == "R")
    assert states("batch")[queued] == "Q"
    site.ok("qdel", queued)
    site.open_gate()
    wait_until(lambda: states()[running] == states()[queued] == "C")
    assert (site.work / ".command.log").read_text() == "log\n"


def test_galaxy(site):
    def states():
        (line,) = (
            line for line in site.ok("qstat", "-x").splitlines() if line.startswith("<Data>")
        )
        jobs = ElementTree.fromstring(line).findall("Job")
        return {job.findtext("Job_Id"): job.findtext("job_state") for job in jobs}

    directives = f"-o {site.work}/1.o", f"-e {site.work}/1.e", "-N g1_cat_ada_example_org"
    job = submit_file(site, *directives, body="sleep 600")
    wait_until(lambda: states()[job] == "R")
    assert re.search(r"(?m)^ +job_state = R$", site.ok("qstat", "-f", job))
    assert json.loads(site.ok("qstat", "-f", "-F", "json"))["Jobs"][job]["job_state"] == "R"
    site.ok("qdel", job)
    wait_until(lambda: states()[job] == "C")
    assert set(states().values()) <= set("ERQC")


def test_open_ondemands_submission(site):
    parent = site.qsub("true", "-W", "block=true")
    words = ["-F", "one two", "-h", "-r", "n", "-M", "ada@localhost", "-m", "be", "-N", "sys/app"]
    words += ["-S", "/bin/bash", "-o", site.work / "out", "-e", site.work / "err", "-q", "batch"]
    words += ["-p", "5", "-A", "lab", "-t", "1-2", "-V", "-j", "oe", "-a", "202001020304.05"]
    words += ["-v", "TOOL", "-W", f"depend=afterok:{parent}", "-l", "qos=normal,procs=2"]
    array = site.qsub('echo "$2 $TOOL $PBS_NP"', *words, env={"PBS_DEFAULT": HOST, "TOOL": "R"})
    assert site.states(array) == "H"
    site.ok("qrls", array)
    site.wait_for(array)
    assert (site.work / "out-2").read_text() == "two R 2\n"


def test_batchtools(site):
    def selected(states):
        return site.ok("qselect", "-u", USER, "-s", states).splitlines()

    assert selected("QW") == selected("EHRT") == []
    body = f"echo $PBS_ARRAYID; {gate(site)}"
    array = submit_file(site, "-t 1-2", "-l nodes=1:ppn=2", "-j oe", "-o chunk.log", body=body)
    elements = [array.replace("[]", f"[{index}]") for index in (1, 2)]
    wait_until(lambda: selected("EHRT") == elements)
    queued = submit_file(site)
    assert selected("QW") == [queued]
    site.ok("qdel", queued)
    site.open_gate()
    wait_until(lambda: not selected("EHRT"))
    assert [(site.work / f"chunk.log-{index}").read_text() for index in (1, 2)] == ["1\n", "2\n"]


def test_clustermq(cluster):
    cluster.qmgr("create queue default enabled = true, started = true")
    common = (
        f"#PBS -N cmq7\n#PBS -o /dev/null\n#PBS -j oe\nulimit -v $((1024 * 400))\n{gate(cluster)}"
    )
    for header, count in (
        ("#PBS -l nodes=1:ppn=2,walltime=12:00:00\n#PBS -q default\n", 1),
        ("#PBS -J 1-2\n#PBS -l nodes=1:ppn=1:mem=400MB\n", 2),
    ):
        job = cluster.ok("qsub", stdin=header + common).splitlines()[0]
        wait_until(lambda: cluster.states("-t", job) == "R" * count)  # noqa: B023
        cluster.ok("qdel", job)
        cluster.wait_for(job)
        assert [element["exit_status"] for element in cluster.jobs("-t", job).values()] == [
            "271"
        ] * count
    assert not any(cluster.work.iterdir())


@pytest.mark.parametrize(
    ("request_", "flag", "variables", "ended"),
    [("nodes=1:ppn=2", "-l", {}, "C"), ("select=1:ncpus=2", "-x", PRO, "F")],
)
def test_dpdispatcher(site, request_, flag, variables, ended):
    def state():
        return site.ok("qstat", flag, job, env=variables).splitlines()[-1].split()[-2]

    options = {"name": ".0a1b2c.sub", "start": "\n#!/bin/bash -l", "body": gate(site)}
    job = submit_file(site, f"-l {request_}", "-j oe", "-q batch", **options)
    wait_until(lambda: state() == "R")
    assert core_count(site.job(job)["exec_host"]) == 2
    site.open_gate()
    wait_until(lambda: state() == ended)
    assert "qstat: Unknown Job Id" in site.run("qstat", flag, UNKNOWN, env=variables).stderr


def test_qtoolkit(site):
    directives = "-l select=1:ncpus=2:mem=200mb", "-l place=scatter", "-l walltime=1:0:0"
    job = submit_file(site, *directives, f"-W group_list={GROUP}", body=gate(site))
    assert re.fullmatch(r"\d+\.[\w.-]+", job)
    for state in "RF":
        site.wait_for(job, state.replace("F", "C"))
        for words in ([job], ["-u", USER]):
            attributes = stanzas(site.ok("qstat", "-f", "-w", *words))[job]
            assert (attributes["job_state"], attributes["queue"]) == (state, "batch")
            assert attributes["Job_Owner"].split("@")[0] == USER
            assert [attributes[f"Resource_List.{name}"] for name in ("ncpus", "nodect")] == [
                "2",
                "1",
            ]
            assert attributes["Resource_List.walltime"] == "01:00:00"
        site.open_gate()


def test_psijs_listing(site):
    job = site.qsub("true", "-h")
    listed = [row[0] for row in rows(site.ok("qstat", "-u", USER))]
    assert any("." in shown and job.startswith(shown) for shown in listed)


def test_xdmod(site):
    job = submit_file(site, "-A lab", "-N model", "-l nodes=1:ppn=2,walltime=60", body="exit 4")
    site.ok("qdel", site.qsub("true", "-h"))
    fields = end_record(site, job)
    for path in Path(site.paths.accounting).iterdir():
        assert re.fullmatch(r"\d{8}", path.name)
        for line in path.read_text().splitlines():
            assert re.fullmatch(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d;[A-Z];[^;.]+\.[^;]+;.*", line)
    texts = [
        fields[name] for name in ("user", "group", "account", "queue", "jobname", "Exit_status")
    ]
    assert texts == [USER, GROUP, "lab", "batch", "model", "4"]
    times = [int(fields[name]) for name in ("ctime", "qtime", "etime", "start", "end")]
    assert times == sorted(times)
    assert core_count(fields["exec_host"]) == 2
    assert fields["Resource_List.walltime"] == "00:01:00"
    assert re.fullmatch(r"\d\d:\d\d:\d\d", fields["resources_used.walltime"])
