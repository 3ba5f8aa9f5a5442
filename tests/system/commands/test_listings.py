"""The layouts of qstat, qselect, pbsnodes and tracejob, for jobs that really ran."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.cluster import Cluster
from tests.support.shell import HOST, wait_until
from torsion.daemon.own_user import own_account

USER = own_account().user
COMMANDS = """momctl msub pbsnodes qalter qdel qdisable qenable qhold qmgr qmove qorder qrerun qrls
    qrun qselect qsig qstart qstat qstop qsub qterm tracejob"""


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A cluster with a job in each state."""
    cluster = Cluster(tmp_path_factory.mktemp("listings"))
    try:
        cluster.up("--slots", "2")
        cluster.qmgr("set queue batch resources_default.walltime = 1:00:00")
        cluster.wait_for(cluster.qsub("exit 3", "-N", "done"))
        cluster.start_gated("-N", "going", "-l", "nodes=1:ppn=2,mem=100mb")
        cluster.qsub("true", "-N", "a_very_long_job_name_that_is_cut", "-l", "walltime=120:00:00")
        cluster.qsub("true", "-h", "-N", "held", "-A", "lab", "-p", "5", "-r", "n")
        cluster.qsub("true", "-a", "203001010000", "-N", "later")
        cluster.qsub("true", "-t", "1-3", "-N", "arr")
        yield cluster
    finally:
        cluster.destroy()


def start_of(job):
    return f"{f'{job}.{HOST}'[:23]:23} {USER:11.11} batch   "


def test_the_wider_table_has_torques_columns(busy):
    lines = busy.ok("qstat", "-a").splitlines()
    assert lines[:5] == [
        "",
        f"{HOST}: ",
        f"{'':82}Req'd       Req'd       Elap",
        "Job ID                  Username    Queue    Jobname          SessID  NDS   TSK   Memory      Time    S   Time",
        "----------------------- ----------- -------- ---------------- ------ ----- ------ --------- --------- - ---------",
    ]  # fmt: skip
    assert re.fullmatch(
        r" going {11}[ \d]{7}     1      2     100mb  01:00:00 R  00:\d\d:\d\d", lines[6][44:]
    )
    assert (
        lines[7]
        == f"{start_of(2)} a_very_long_job_    --      1      1       --  120:00:00 Q       -- "
    )
    assert busy.ok("qstat", "-n", "2").endswith("Q       -- \n    -- \n")
    assert busy.ok("qstat", "-n", "-1", "1").endswith(f"   {HOST}/0-1\n")
    assert busy.ok("qstat", "-s", "3").endswith(
        "\n   Not Running: it has a user hold; release it with qrls\n"
    )
    assert "       1gb  01:00:00 R" in busy.ok("qstat", "-G", "1")
    assert "      13mw  01:00:00 R" in busy.ok("qstat", "-M", "1")
    assert busy.ok("qstat", "-R", "3").endswith(
        f"{start_of(3)}     1      1       --   01:00:00 H       --    --    --    -- \n"
    )


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("-r", "1"),
        ("-i", "2 3 4 5[]"),
        ("-c", "1 2 3 4 5[]"),
        ("-e", "0 1 2 3 4 5[1] 5[2] 5[3]"),
        (f"-u nobody,{USER}@{HOST} -t -i 5 1", "5[1] 5[2] 5[3]"),
        ("-u no-such-user", ""),
        ("1 0", "1 0"),
    ],
)
def test_flags_choose_jobs(busy, words, numbers):
    assert re.findall(r"(?m)^(\d\S*?)\.", busy.ok("qstat", *words.split())) == numbers.split()


def test_queues_and_the_server_are_counted_by_element(busy):
    assert busy.ok("qstat", "-Q").splitlines()[2] == (
        "batch                0      8   yes   yes     4     1     1     1     0     0 E     1"
    )
    assert busy.ok("qstat", "-B").splitlines()[2] == (
        f"{HOST:16.16}     0     8     4     1     1     1     0     0     1 Active    "
    )
    assert busy.ok("qstat", "-q").splitlines()[5:] == [
        "batch              --      --       --      --    1   6 --   E R",
        "                                               ----- -----",
        "                                                   1     6",
    ]
    assert re.sub(r"mtime = \d+", "mtime = N", busy.ok("qstat", "-Q", "-f")) == (
        "Queue: batch\n    queue_type = Execution\n    total_jobs = 8\n"
        "    state_count = Transit:0 Queued:4 Held:1 Waiting:1 Running:1 Exiting:0 Comp\n\tlete:1 \n"
        "    resources_default.walltime = 01:00:00\n    mtime = N\n"
        "    resources_assigned.nodect = 1\n    resources_assigned.mem = 104857600b\n"
        "    enabled = True\n    started = True\n\n"
    )
    assert json.loads(busy.ok("qstat", "-Qf", "-F", "json"))["Queue"]["batch"]["total_jobs"] == 8
    result = busy.run("qstat", "-Q", "nosuch")
    assert (result.returncode, result.stdout) == (172, "")
    assert result.stderr == "qstat: Unknown queue MSG=cannot locate queue nosuch \n"


def test_xml_is_one_line_with_torques_elements(busy):
    declaration, data = busy.ok("qstat", "-x", "0", "1").splitlines()
    done, going = ElementTree.fromstring(data)
    assert declaration == '<?xml version="1.0"?>'
    assert (done.findtext("Job_Id"), done.findtext("exit_status")) == (f"0.{HOST}", "3")
    assert going.findtext("Resource_List/mem") == "100mb"
    assert going.findtext("ctime").isdigit()
    assert busy.ok("qstat", "-x", "-u", "no-such-user") == f"{declaration}\n<Data></Data>\n"
    assert busy.run("qstat", "-x", "99").stdout == ""
    assert [element.tag for element in ElementTree.fromstring(busy.ok("qstat", "-xC", "3"))[0]] == [
        "Job_Id",
        "Job_Name",
        "Job_Owner",
        "job_state",
        "queue",
    ]
    node = ElementTree.fromstring(busy.ok("pbsnodes", "-x")).find("Node")
    assert (node.findtext("name"), node.findtext("jobs")) == (HOST, f"0-1/1.{HOST}")


def test_json_and_wide_listings_speak_pbs_pro(busy):
    done = json.loads(busy.ok("qstat", "-f", "-F", "json"))["Jobs"][f"0.{HOST}"]
    assert (done["job_state"], done["Exit_status"], done["Resource_List"]["ncpus"]) == ("F", 3, 1)
    assert "    job_state = F\n" in (wide := busy.ok("qstat", "-f", "-w", "0"))
    assert "\n\t" not in wide
    assert "a_very_long_job_name_that_is_cut" in busy.ok("qstat", "-w")
    assert busy.ok("qstat", "-x", "0", env={"TORSION_DIALECT": "pro"}).split()[-2] == "F"


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("", "0 1 2 3 4 5[1] 5[2] 5[3]"),
        (f"-s HW -u {USER} -q batch", "3 4"),
        ("-N held", "3"),
        ("-N nomatch", ""),
        ("-A lab -r n -h u -p .gt.0", "3"),
        ("-l walltime.gt.1:00:00", "2"),
        ("-l mem.ge.0.05gb,nodes.eq.1", "1"),
        ("-a .gt.202901010000", "4"),
    ],
)
def test_qselect(busy, words, numbers):
    assert busy.ok("qselect", *words.split()).split() == [
        f"{number}.{HOST}" for number in numbers.split()
    ]


@pytest.mark.parametrize(
    "words", ["qstat -Q -t", "qstat -F dsv", "qstat -i -r", "qselect -s Z", "qselect -l mem.gt.x"]
)
def test_flags_that_mean_nothing_together_are_refused(busy, words):
    result = busy.run(*words.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_tracejob_tells_a_jobs_story(busy):
    stamp = r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d"
    text = busy.ok("tracejob", "-v", "0")
    assert text.startswith(f"\nJob: 0.{HOST}\n\n")
    assert re.findall(rf"(?m)^{stamp}(?:\.\d{{3}} |  )([SA])    ", text) == list("SASASA")
    assert " Exit_status=3 resources_used.cput=" in text
    assert " A    " not in busy.ok("tracejob", "-a", "0")
    quiet = busy.run("tracejob", "-q", "9999")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")


@pytest.mark.parametrize("command", COMMANDS.split())
def test_each_command_has_help_and_a_version_and_is_on_a_jobs_path(busy, command):
    assert busy.ok(command, "--help").startswith(f"usage: {command} ")
    version = busy.ok(busy.home / "bin" / command, "--version")
    assert re.fullmatch(r"Version: [\w.]+\nCommit: \n", version)


def test_users_text_stays_text_in_every_layout(cluster):
    odd = "() { echo \"<a&b>\" 'c,d' \\\n\x01\x1b\u2028\ufffe\nJob Id: 7\nexit_status = 0; }"
    variables = {"BASH_FUNC_f%%": odd, "RAW": "\udcff", "LONG": "x" * 55 + "failed " * 40}
    job = cluster.qsub("true", "-h", "-V", "-N", "<a&b>\"'", env=variables)
    shown = json.loads(cluster.ok("qstat", "-f", "-F", "json"))["Jobs"][job]
    assert (shown["Variable_List"]["BASH_FUNC_f%%"], shown["Job_Name"]) == (odd, "<a&b>\"'")
    (element,) = ElementTree.fromstring(cluster.ok("qstat", "-x").splitlines()[1])
    assert element.findtext("Job_Name") == "<a&b>\"'"
    assert "\nJob Id: 7\n" in element.findtext("Variable_List")
    starts = [line.strip() for line in cluster.ok("qstat", "-f").splitlines()[1:]]
    assert not [line for line in starts if line.startswith(("Job Id:", "exit_status", "failed"))]


def test_history_ends_after_its_duration_and_takes_its_rows_along(cluster):
    cluster.qmgr("create queue keeping enabled=t, started=t, keep_completed=3600")
    cluster.qmgr("set server keep_completed = 0")
    old = cluster.qsub("true", "-W", "block=true")
    kept = cluster.qsub("true", "-W", "block=true", "-q", "keeping")
    assert list(cluster.jobs()) == [kept]
    assert list(json.loads(cluster.ok("qstat", "-x", "-F", "json"))["Jobs"]) == [old, kept]
    cluster.qmgr("set server job_history_duration = 0; unset queue keeping keep_completed")
    wait_until(lambda: cluster.run("qstat", old).returncode == 153)
    assert cluster.run("qsub", "-W", f"depend=afterok:{old}", stdin="true").returncode == 208


def test_notes_are_set_added_to_and_listed(cluster):
    cluster.ok("pbsnodes", "-o", "-N", "bad disk", HOST)
    cluster.ok("pbsnodes", "-A", "; <b>", HOST)
    assert (
        ElementTree.fromstring(cluster.ok("pbsnodes", "-x")).findtext("Node/note")
        == "bad disk; <b>"
    )
    cluster.ok("pbsnodes", "-r", HOST)
    assert cluster.ok("pbsnodes", "-l", "-n", "all") == f"{HOST:20} {'free':26} bad disk; <b>\n"
    assert json.loads(cluster.ok("pbsnodes", "-a", "-F", "json"))["nodes"][HOST]["state"] == "free"
    quiet = cluster.run("pbsnodes", "-q", "nosuch")
    assert (quiet.returncode, quiet.stderr) == (1, "")


def test_accounting_and_json_hold_odd_words_and_an_elements_own_walltime(cluster):
    cluster.qmgr("set server extra_resc = session_id")
    cluster.start_gated("-t", "1", "-N", "a;b", "-l", "walltime=900,session_id=x")
    cluster.ok("qsub", "-t", "1-2", "-l", "walltime=900", stdin="sleep 600")
    cluster.wait_for("1[2]", "R")
    cluster.ok("qalter", "-l", "walltime=600", "1[2]")
    (job,) = json.loads(cluster.ok("qstat", "-f", "-F", "json", "0"))["Jobs"].values()
    assert job["Resource_List"]["session_id"] == "x"
    cluster.ok("qdel", "0", "1[2]")
    wait_until(lambda: len(cluster.accounting("E")) == 2)
    ends = {
        fields["jobname"]: fields["Resource_List.walltime"]
        for *_, fields in cluster.accounting("E")
    }
    assert ends == {"a\\x3bb-1": "00:15:00", "STDIN-2": "00:10:00"}
