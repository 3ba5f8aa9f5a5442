"""Jobs run as their owners, and nobody can act as another user or host."""

import re
import shutil
import subprocess

import pytest

from tests.docs.examples import examples
from tests.support.hosts import LAB_GROUP, USERS
from tests.support.shell import COMMANDS, python_program, wait_until

SLOW_DIRECTORY = """
#include <nss.h>
#include <pwd.h>
#include <string.h>
#include <unistd.h>
static enum nss_status stall(int concerned) {
    while (concerned && access("/tmp/stalled", F_OK) == 0) {
        close(creat("/tmp/asked", 0666));
        usleep(20000);
    }
    return NSS_STATUS_NOTFOUND;
}
enum nss_status _nss_slow_getpwnam_r(const char *name) { return stall(!strcmp(name, "bob")); }
enum nss_status _nss_slow_getpwuid_r(uid_t uid) { return stall(uid == 2002); }
"""


def ask(login, request):
    """Sends a raw request, as a program of the user's own could."""
    return login.ok(*python_program("send_request.py"), repr(request))


def test_a_job_has_its_owners_ids_groups_home_and_limits(network, node, alice):
    node.path("/etc/security/limits.conf").write_text("alice - nofile 777\nalice hard nproc 555\n")
    script = """id -u; id -G; pwd; echo $HOME $USER; ulimit -n; ulimit -Hu; umask
        grep CapEff /proc/self/status"""
    assert alice.output_of(script).splitlines() == [
        "2001",
        f"2001 {LAB_GROUP}",
        "/home/alice",
        "/home/alice alice",
        "777",
        "555",
        "0077",
        "CapEff:\t0000000000000000",
    ]
    assert network.bob.output_of("id -G; ulimit -n").split() != ["2002", "777"]
    (output,) = alice.work.glob("output-*")
    assert (output.stat().st_uid, output.stat().st_mode & 0o777) == (2001, 0o600)


def test_users_take_turns_on_one_slot_and_each_stays_themselves(network):
    network.add_node("n1", slots=1)
    logins = [network.alice, network.bob] * 3
    jobs = [login.qsub("id -un", "-j", "oe") for login in logins]
    network.alice.wait_for(jobs[-1])
    outputs = [(login.work / f"STDIN.o{number}").read_text() for number, login in enumerate(logins)]
    assert outputs == ["alice\n", "bob\n"] * 3


def test_a_job_can_submit_another(network, node, alice):
    child = alice.output_of("echo 'id -un' | qsub -o child").strip()
    assert alice.wait_for(child)["Job_Owner"] == "alice@n1"
    assert (alice.work / "child").read_text() == "alice\n"


def test_only_the_owner_operators_and_managers_change_a_job(network, node, alice):
    job = alice.qsub("true", "-h")
    for login in (network.bob, node.bob, node.root, network.head.olga):
        for command in ("qdel", "qhold", "qrls"):
            result = login.run(command, job)
            assert (result.returncode, "Unauthorized Request" in result.stderr) == (159, True)
        login.ok("qdel", "all")
    assert alice.states(job) == "H"
    network.set("operators += olga@head")
    olga = network.head.olga
    olga.ok("qhold", "-h", "o", job)
    olga.ok("pbsnodes", "-o", "n1")
    assert "not a manager" in olga.run("qmgr", "-c", "set server managers += olga").stderr
    assert "is for operators" in alice.run("qrls", "-h", "o", job).stderr
    assert "only its owner" in olga.run("qalter", "-v", "BASH_ENV=/tmp/x", job).stderr
    assert node.olga.run("qdel", job).returncode == 159
    olga.ok("qdel", job)


def test_rights_reach_another_host_only_if_it_is_named(network, node):
    change = ("qmgr", "-c", "set server keep_completed = 5")
    assert "head alone" in network.admin.run("qmgr", "-c", "set server managers += olga@*").stderr
    network.head.olga.ok(*change)
    assert "olga@n1 is not a manager" in node.olga.run(*change).stderr
    assert "root@n1 is not a manager" in node.root.run(*change).stderr
    network.set("managers += olga@n1")
    node.olga.ok(*change)


def test_a_host_that_takes_the_servers_name_gets_none_of_its_rights(network, node):
    network.set("managers += olga@head, acl_roots = root@head")
    pretender = network.add_login_host("head")
    assert pretender.olga.run("qmgr", "-c", "set server keep_completed = 5").returncode == 2
    assert pretender.root.run("qsub", stdin="true").returncode == 177


def test_roots_jobs_need_acl_roots(network, node):
    result = network.admin.run("qsub", stdin="true")
    assert (result.returncode, "acl_roots" in result.stderr) == (177, True)
    network.set("acl_roots = root")
    assert network.admin.output_of("pbsdsh id -u") == "0\n"
    assert node.root.run("qsub", stdin="true").returncode == 177
    assert node.root.run("qdel", network.admin.qsub("true", "-h")).returncode == 159


def test_other_users_see_a_job_but_not_its_script_or_variables(network, node, alice):
    job, shell = alice.start_gated("-v", "KEY=hunter2", "-F", "hunter2")
    for login in (network.bob, node.bob, node.root):
        listing = login.ok("qstat", "-f", "-1", job)
        assert "hunter2" not in listing and "PBS_O_WORKDIR=/home/alice" in listing
    assert "KEY=hunter2" in alice.job(job)["Variable_List"]
    assert "KEY=hunter2" in network.admin.job(job)["Variable_List"]
    assert node.bob.run("cat", shell.cmdline()[1]).returncode == 1
    for host in (node, network.head):
        assert host.bob.run("grep", "-rlsE", "hunter2|gate", "/var/spool/torsion").stdout == ""


def test_an_owner_cannot_be_forged(network, node):
    forged = {"USER": "alice", "LOGNAME": "alice"}
    job = node.bob.qsub("id -un", "-v", "USER=alice,PBS_O_HOST=head", env=forged)
    assert node.bob.wait_for(job)["Job_Owner"] == "bob@n1"
    assert (node.bob.work / "STDIN.o0").read_text() == "bob\n"
    request = {"type": "submit", "script": b"id", "name": "x", "work_dir": b"/", "user": "alice"}
    for login in (network.bob, node.bob):
        assert "unknown field `user`" in ask(login, request)
    assert len(node.bob.jobs()) == 1


def test_nobody_else_can_start_a_task_in_a_job_or_take_its_files(network, node, alice):
    job, _ = alice.start_gated()
    for login in (node.bob, network.admin):
        result = login.run("pbs_tmrsh", "n1", "id", env={"PBS_JOBID": job})
        assert "only a job's owner" in result.stderr
    other = network.add_node("n2")
    request = {"type": "send", "job": job, "attempt": 1, "node": "n1", "host": ""}
    for login in (node.bob, other.alice):
        assert "only a run's first node" in ask(login, request)
    assert "nobody is waiting" in ask(node.bob, {"type": "pickup", "ticket": bytes(16)})


def test_a_node_cannot_speak_for_another_nodes_run(network, nodes, alice):
    job, _ = alice.start_gated("-l", "nodes=n1", then="exit 7")
    (claim,) = (nodes[0].home / "mom_priv/journal").glob("*-*")
    nodes[1].kill()
    shutil.copy(claim, nodes[1].home / "mom_priv/journal" / claim.name)
    # It now reports that run as lost in a reboot, and removes the claim's files on its own disk.
    nodes[1].root.up()
    wait_until(lambda: not list((nodes[1].home / "mom_priv/journal").glob("*-*")))
    assert alice.states(job) == "R"
    alice.open_gate()
    attributes = alice.wait_for(job)
    assert (attributes["exit_status"], attributes["start_count"]) == ("7", "1")


@pytest.mark.parametrize("shared_homes", [True, False])
def test_output_does_not_follow_a_link_to_a_file_the_user_may_not_write(network, shared_homes):
    network.add_node("n1", shared_homes=shared_homes)
    alice, victim = network.alice, network.bob.work / "precious"
    victim.write_text("mine\n")
    alice.ok("ln", "-s", "/home/bob/precious", "out")
    comment = alice.wait_for(alice.qsub("echo gotcha", "-o", "out"))["comment"]
    assert comment.startswith("cannot write /home/alice/out (")
    assert "Permission denied); on n1, the output is in" in comment
    assert victim.read_text() == "mine\n"


def test_ids_that_disagree_are_an_error_that_says_so(network, alice):
    odd = network.add_node("odd", users=USERS | {"alice": 3001}, shared_homes=False)
    result = odd.alice.run("qsub", stdin="true")
    assert result.returncode == 177
    assert "must agree across hosts: alice has uid 3001 on odd" in result.stderr
    job = alice.qsub("hostname")
    wait_until(lambda: "alice has uid 3001 on odd, but 2001" in alice.job(job).get("comment", ""))
    assert network.bob.output_of("hostname") == "odd\n"
    network.add_node("n2")
    assert alice.wait_for(job)["exec_host"] == "n2/0"


def stall_look_ups_of_bob(host):
    """Restarts the host with a user directory that hangs on bob until /tmp/stalled is removed."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = host.path("/tmp/libnss_slow.so.2")
    build = ["gcc", "-w", "-shared", "-fPIC", "-o", library, "-xc", "-"]
    subprocess.run(build, input=f"#include <fcntl.h>{SLOW_DIRECTORY}".encode(), check=True)
    host.path("/etc/nsswitch.conf").write_text("passwd: slow files\ngroup: files\nhosts: files\n")
    host.root.ok("torsion", "down")
    host.root.up(env={"LD_LIBRARY_PATH": "/tmp"})
    host.path("/tmp/stalled").touch()


@pytest.mark.parametrize("where", ["head", "n1"])
def test_a_slow_user_directory_stalls_only_whom_it_concerns(network, node, alice, where):
    host = network.head if where == "head" else node
    held = network.bob.qsub("true", "-h")
    stall_look_ups_of_bob(host)
    bob = network.bob.spawn("sh", "-c", "echo 'id -un > ran' | qsub -W block=true")
    wait_until(host.path("/tmp/asked").exists)
    network.admin.ok("qrls", held)
    assert alice.output_of("echo unhindered") == "unhindered\n"
    assert bob.poll() is None
    if where == "head":
        wait_until(lambda: "does not answer" in network.admin.job(held).get("comment", ""))
    host.path("/tmp/stalled").unlink()
    assert bob.wait() == 0 and network.admin.wait_for(held)["exit_status"] == "0"
    assert (network.bob.work / "ran").read_text() == "bob\n"


def test_a_stop_during_the_look_up_of_the_user_is_not_called_a_time_out(network, node):
    stall_look_ups_of_bob(node)
    job = network.bob.qsub("true")
    wait_until(node.path("/tmp/asked").exists)
    node.root.ok("momctl", "-c", job)
    wait_until(lambda: "did not start on n1" in network.admin.ok("tracejob", job))
    history = network.admin.ok("tracejob", job)
    assert "did not start on n1: it was stopped before it began" in history
    node.path("/tmp/stalled").unlink()
    assert network.bob.wait_for(job)["exit_status"] == "0"


def admits(host, user):
    return host.root.run("pamtester", "sshd", user, "acct_mgmt").returncode == 0


def follow_pam_recipe(host, installation, before="", after=""):
    """Installs the manual's PAM rules, adapted to an installation at another path."""
    if not shutil.which("pamtester"):
        pytest.skip("needs pamtester")
    (recipe,) = [text for text in examples("administration.md", "") if "pbs_pam_check" in text]
    prefix = re.match(r"python3 -m venv (\S+)", examples("installing.md")[0])[1]
    assert f" {prefix}/bin/pbs_pam_check" in recipe
    if not (rules := host.path("/tmp/pam.d")).exists():
        rules.mkdir()
        host.root.ok("mount", "--bind", "/tmp/pam.d", "/etc/pam.d")
    (rules / "sshd").write_text(before + recipe.replace(prefix, str(installation)) + after)


def test_the_pam_recipe_admits_root_whatever_is_broken(network):
    host = network.head
    programs = {"crashing": "#!/bin/sh\nkill -9 $$\n", "without-python": "#!/gone/python\n"}
    for name, text in programs.items():
        (program := host.path(f"/tmp/{name}/bin/pbs_pam_check")).parent.mkdir(parents=True)
        program.write_text(text)
        program.chmod(0o755)
    permit = "account required pam_permit.so\n"
    for name in ("absent", *programs):
        for around in ({}, {"before": permit}, {"after": permit}):
            follow_pam_recipe(host, f"/tmp/{name}", **around)
            assert admits(host, "root") and not admits(host, "alice"), (name, around)
    # The site's other rules still count for root.
    follow_pam_recipe(host, "/tmp/absent", after="account required pam_deny.so\n")
    assert not admits(host, "root")


def test_pam_admits_only_users_with_a_job_on_the_node(network, nodes, alice):
    for host in nodes:
        follow_pam_recipe(host, COMMANDS.parent)
    assert admits(nodes[1], "root") and not admits(nodes[1], "alice")
    job, _ = alice.start_gated("-l", "nodes=n1+n2")
    nodes[1].kill()
    assert admits(nodes[0], "alice") and admits(nodes[1], "alice") and not admits(nodes[1], "bob")
    nodes[1].root.up()
    alice.open_gate()
    alice.wait_for(job)
    assert not admits(nodes[0], "alice") and not admits(nodes[1], "alice")


def test_an_operator_cannot_send_a_users_output_to_their_own_home(network, alice):
    job = alice.qsub("true", "-h")
    assert "use -o and -e" in network.admin.run("qalter", "-k", "oe", job).stderr
    assert alice.job(job)["Output_Path"] == "head:/home/alice/STDIN.o0"


def test_failing_look_ups_are_called_temporary_and_queued_jobs_survive(network, node, alice):
    job = alice.qsub("id -un > ran", "-h")
    network.admin.ok("torsion", "down")
    files = [host.path("/etc/passwd") for host in (network.head, node)]
    whole = files[0].read_text()
    for path in files:
        path.write_text(whole.partition("alice")[0])
    network.admin.up()
    as_alice = ("setpriv", f"--reuid={USERS['alice']}", "--regid=alice", "--clear-groups")
    refused = network.admin.run(*as_alice, "qsub", stdin="true")
    assert (refused.stdout, "this is temporary" in refused.stderr) == ("", True), refused
    network.admin.ok("qrls", job)
    wait_until(lambda: "this is temporary" in network.admin.job(job).get("comment", ""))
    for path in files:
        path.write_text(whole)
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "ran").read_text() == "alice\n"
