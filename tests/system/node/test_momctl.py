"""momctl on a personal cluster."""

import re

import pytest

from tests.support.shell import HOST, is_alive, wait_until
from torsion import __version__


def diagnosis(cluster, level=0):
    return cluster.ok("momctl", f"-d{level}")


def wait_for_line(cluster, text):
    wait_until(lambda: text in diagnosis(cluster), text)
    return diagnosis(cluster)


def test_diagnosis_has_torques_layout_and_grows_with_its_level(cluster):
    assert "NOTE:  no local jobs detected\nAssigned CPU Count:     0\n" in diagnosis(cluster)
    job, shell = cluster.start_gated("-l", "nodes=1:ppn=2,walltime=1:00:00")
    shown = wait_for_line(cluster, f"job[{job}]  state=RUNNING sidlist={shell.pid}\n")
    expected = [
        "",
        f"Host: {HOST}/{HOST}   Version: {__version__}   IP address: none   PID: "
        f"{cluster.daemon('pbs_mom').pid}",
        f"Server[0]: {HOST} ({cluster.paths.node_socket})",
        "  Link:                   connected for N seconds",
        "  Last Msg From Server:   N seconds",
        "  Last Msg To Server:     N seconds",
        f"HomeDirectory:          {cluster.paths.mom_priv}",
        "MOM active:             N seconds",
        "Health:                 good",
        f"job[{job}]  state=RUNNING sidlist={shell.pid}",
        "Assigned CPU Count:     2",
        "",
        "diagnostics complete",
        "",
    ]
    assert re.sub(r"\d+ seconds.*", "N seconds", shown).splitlines() == expected
    assert "Server Update Interval: " in diagnosis(cluster, 1)
    assert "mom_priv/prologue (disabled)" in diagnosis(cluster, 2)
    assert "state=RUNNING cput=" in diagnosis(cluster, 2)
    assert "slots=2 walltime_limit=01:00:00" in diagnosis(cluster, 3)


def test_without_the_server_it_says_why_and_shows_an_end_that_is_not_recorded_yet(cluster):
    job, _ = cluster.start_gated(then="exit 7")
    cluster.kill("pbs_server")
    wait_for_line(cluster, "cannot reach the server")
    assert re.search(r"Link: +NOT CONNECTED for \d+ seconds: ", diagnosis(cluster))
    cycled = cluster.run("momctl", "-C")
    assert (cycled.returncode, "not connected" in cycled.stderr) == (1, True)
    cluster.open_gate()
    assert "  ended: exit status 7;" in wait_for_line(cluster, f"job[{job}]  state=OBIT")
    cluster.up()
    assert "connected for" in wait_for_line(cluster, "no local jobs")


def test_a_stopped_mom_leaves_its_jobs_running_and_they_are_shown_from_the_journal(cluster):
    job, shell = cluster.start_gated()
    wait_for_line(cluster, f"sidlist={shell.pid}")
    assert cluster.ok("momctl", "-s") == "shutdown request successful on localhost\n"
    assert not cluster.daemon("pbs_mom")
    result = cluster.run("momctl", "-d", "0")
    assert (result.returncode, "pbs_mom is not running" in result.stderr) == (1, True)
    assert f"job[{job}]  state=RUNNING sidlist={shell.pid}\nAssigned" in result.stdout
    assert cluster.run("momctl", "-s").returncode == 1
    cluster.up()
    wait_for_line(cluster, f"job[{job}]  state=RUNNING")
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "0"


def test_queries_and_a_forced_report(cluster):
    job, _ = cluster.start_gated()
    assert cluster.ok("momctl", "-q", "jobs", "-q", "version") == (
        f"   localhost:         jobs = 'jobs={job}'\n"
        f"   localhost:      version = 'version={__version__}'\n"
    )
    assert re.fullmatch(r".*'loadave=\d+\.\d\d'\n", cluster.ok("momctl", "-q", "loadave"))
    assert cluster.ok("momctl", "-C") == "mom localhost successfully cycled cycle forced\n"
    unknown = cluster.run("momctl", "-q", "colour")
    assert (unknown.returncode, "physmem" in unknown.stderr) == (1, True)


def test_clearing_kills_only_the_named_run_and_says_so(cluster):
    (first, doomed), (second, spared) = cluster.start_gated(), cluster.start_gated()
    assert cluster.ok("momctl", "-c", first) == "job clear request successful on localhost\n"
    attributes = cluster.wait_for(first)
    assert attributes["exit_status"] == "271"
    assert f"cleared it from {HOST} with momctl" in attributes["comment"]
    assert (is_alive(doomed), is_alive(spared)) == (False, True)
    assert "no job 0 is running" in cluster.run("momctl", "-c", "0").stderr
    cluster.kill("pbs_server")
    cluster.ok("momctl", "-c", "all")
    wait_until(lambda: not is_alive(spared))
    cluster.up()
    assert "momctl" in cluster.wait_for(second)["comment"]


def test_one_element_can_be_cleared(cluster):
    cluster.qsub("sleep 999", "-t", "1-2")
    wait_until(lambda: diagnosis(cluster).count("RUNNING") == 2)
    cluster.ok("momctl", "-c", "0[2]")
    cluster.wait_for("0[2]")
    assert cluster.states("0[1]") == "R"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ((), "no command specified"),
        (("-d", "9"), "a level from 0 to 3"),
        (("-d0", "-p", "15003"), "listens on no port"),
        (("-r", "config"), "qmgr"),
        (("-s", "-h", "elsewhere"), "run it on the node itself"),
        (("-d0", "-h", ","), "names no host"),
        (("-d0", "-f", "absent"), "absent: No such file"),
        (("-d0", "n1"), "name hosts with -h"),
        (("-d0",), "there is no cluster"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(make_cluster, words, complaint):
    result = make_cluster().run("momctl", *words)
    assert (result.returncode > 0, result.stdout, complaint in result.stderr) == (True, "", True)
