"""Accounts that have expired or are gone, and groups that a node lacks."""

import os
import sys

import pytest

from tests.support.findings import await_finding
from tests.support.hosts import LAB_GROUP
from tests.support.shell import python_program, wait_until

READ = """
import sys, torsion
try:
    print(*torsion.Client(token=sys.argv[1]).output(sys.argv[2]))
except torsion.PbsError as error:
    print(error)
"""
SUBMIT = {"type": "submit", "script": b"touch ran", "name": "x", "work_dir": b"/home/alice"}


def set_shadow(host, password="x", changed_on=19000, expires_on=""):
    """Sets alice's entry in a shadow file that only this test host sees."""
    is_new = not (path := host.path("/tmp/shadow")).exists()
    path.write_text(f"alice:{password}:{changed_on}:0:1:7:1:{expires_on}:\n")
    if is_new:
        path.chmod(0o600)
        host.root.ok("mount", "--bind", "/tmp/shadow", "/etc/shadow")


def edit(host, name, old, new):
    path = host.path(f"/etc/{name}")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def await_comment(network, job_id, text):
    wait_until(lambda: text in network.admin.job(job_id).get("comment", ""), text)


def test_an_account_that_is_closed_on_the_server_alone_runs_nothing(network, node, alice):
    def with_token(request):
        return network.bob.ok(*python_program("send_request.py"), repr(request), token)

    head, admin = network.head, network.admin
    token = alice.ok("torsion", "api-token").strip()
    running, _ = alice.start_gated(then="pbsdsh hostname")
    single = alice.qsub("touch ran", "-h", "-rn")
    array = alice.qsub("touch ran", "-h", "-t", "1-9")
    reach = {"type": "reach", "job": running, "session": bytes(16)}
    assert "a token cannot start tasks" in with_token(reach)
    read = {"type": "read", "job": running, "stream": "o", "spooled": True}
    reading = network.bob.spawn(*python_program("keep_reading.py"), repr(read), token)
    assert reading.stdout.readline() == "connected\n"

    set_shadow(head, expires_on=1)
    admin.ok("qrls", single, array)
    expired = "alice's account on head expired on 1970-01-02"
    for job_id in (single, array):
        await_comment(network, job_id, expired)
    await_finding(admin, "user alice", expired, "renew the account")
    for request in (SUBMIT, read, reach, {"type": "listjobs"}):
        assert expired in with_token(request)
    wait_until(lambda: reading.poll() is not None, "the open connection to be cut")
    assert reading.stdout.read() == "cut off\n"
    assert expired in node.alice.run("qsub", stdin="touch ran").stderr
    admin.run("qrun", single)
    assert network.bob.output_of("echo unhindered") == "unhindered\n"
    alice.open_gate()
    assert admin.wait_for(running)["exit_status"] == "0"
    assert (alice.work / "STDIN.o0").read_text() == "n1\n"

    edit(head, "passwd", "alice:x:2001", "carol:x:2001")
    await_comment(network, single, "alice's account is gone, because uid 2001 is now carol")
    assert "alice's account cannot be found" in with_token(SUBMIT)
    edit(head, "passwd", "carol:x:2001", "carol:x:2009")
    await_comment(network, single, "head knows no user with uid 2001")
    assert "alice's account cannot be found" in with_token({"type": "listjobs"})
    assert not (alice.work / "ran").exists()

    # A password that is locked and long out of date, and a shell that refuses, close only logins.
    set_shadow(head, "!x", changed_on=1, expires_on=99999)
    set_shadow(node, "!x", changed_on=1, expires_on=99999)
    edit(head, "passwd", "carol:x:2009", "alice:x:2001")
    for host in (head, node):
        edit(host, "passwd", "alice:/bin/bash", "alice:/usr/sbin/nologin")
    job = admin.wait_for(single)
    assert (job["exit_status"], job["start_count"]) == ("0", "1")
    assert admin.wait_for(array)["exit_status"] == "0"
    assert "submitted" in with_token(SUBMIT)


@pytest.mark.parametrize("how", ["expired", "removed"])
def test_an_account_that_is_closed_on_the_node_alone_runs_nothing_there(network, alice, how):
    """The next job would have had the executor of the one that runs while the account closes."""
    node = network.add_node("n1", slots=1, shared_homes=False)
    network.set("login_shell = never")
    token = alice.ok("torsion", "api-token").strip()
    # A node that does not know the user would spend long trying to send output to another host.
    submitter = alice if how == "expired" else node.alice
    first = submitter.qsub("echo $$ > pid; echo done; until [ -e gate ]; do sleep 0.05; done")
    second = alice.qsub("touch ran")
    node.alice.process_in("pid")
    if how == "expired":
        set_shadow(node, expires_on=0)
        cause = "alice's account on n1 expired on 1970-01-01"
    else:
        edit(node, "passwd", "alice:x:2001", "carol:x:2009")
        cause = "n1 knows no user alice"
    assert cause in network.bob.ok(sys.executable, "-c", READ, token, first)
    node.alice.open_gate()
    await_comment(network, second, cause)
    assert not (node.alice.work / "ran").exists()
    if how == "expired":
        assert (alice.work / "STDIN.o0").read_text() == "done\n"


def test_a_job_has_all_its_owners_groups_or_runs_elsewhere(network, alice):
    """Only `lab` is on a node. The ids of the head's other groups mean other things there."""
    network.set("login_shell = never")
    own = "wheel:x:10:alice\ndocker:x:998:alice\nvisitors:x:3000:alice\ntaken:x:3001:alice\n"
    edit(network.head, "group", "root:x:0:\n", f"root:x:0:\n{own}")
    lacking = network.add_host("n1")
    edit(lacking, "group", f"lab:x:{LAB_GROUP}:alice\n", "")
    network.join(lacking, "--slots", "1")
    assert alice.output_of("id -G") == f"2001 {LAB_GROUP} 3000 3001\n"

    whole = network.add_host("n2")
    edit(whole, "group", "root:x:0:\n", "root:x:0:\nprinters:x:3001:\n")
    network.join(whole, "--slots", "1")
    network.admin.ok("pbsnodes", "-o", "n2")
    job_id = alice.qsub("id -G", "-o", "groups", "-e", "told")
    await_comment(network, job_id, "n1 knows no group lab, of which alice is a member")
    network.admin.ok("pbsnodes", "-c", "n2")
    assert alice.wait_for(job_id)["exec_host"] == "n2/0"
    assert (alice.work / "groups").read_text() == f"2001 {LAB_GROUP} 3000\n"
    assert "the job lacks taken (gid 3001)" in (alice.work / "told").read_text()


def use_pam_rules(host, service, text):
    """Gives the service these PAM rules, and hides the test host's other rules."""
    if not (directory := host.path("/tmp/pam.d")).exists():
        directory.mkdir()
        host.root.ok("mount", "--bind", "/tmp/pam.d", "/etc/pam.d")
    (directory / service).write_text(text)


def test_the_sites_pam_rules_can_expire_an_account_but_not_move_its_job(network, node, alice):
    """As pam_systemd does, the session's program puts its caller in another cgroup."""
    mover = node.script(
        "mover",
        """group=/sys/fs/cgroup/memory$(sed -n 's/^[0-9]*:memory://p' /proc/$PPID/cgroup)
        [ -d $group ] || group=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/$PPID/cgroup)
        daemons=${group%/*}; [ -d $daemons/torsion-daemons ] && daemons+=/torsion-daemons
        case $group in */torsion-*) echo $PPID > $daemons/cgroup.procs && touch /tmp/moved;; esac
        """,
    )
    if "cgroup" not in node.root.ok("momctl", "-d", "1").replace("no cgroups", ""):
        pytest.skip("needs cgroups")
    rules = f"session required pam_exec.so {mover}\naccount required pam_debug.so acct="
    use_pam_rules(node, "torsion", f"{rules}perm_denied\n")
    groups = alice.output_of("cat /proc/self/cgroup").splitlines()
    assert node.path("/tmp/moved").exists()
    memory = [line for line in groups if ":memory:" in line] or groups
    assert "/torsion-" in memory[-1] and "torsion-daemons" not in memory[-1]
    use_pam_rules(node, "torsion", f"{rules}acct_expired\n")
    await_comment(network, network.bob.qsub("true"), "bob's account on n1 has expired")


def test_limits_are_set_where_pam_is_too_old_to_read_torsions_own_rules(network):
    network.head.path("/etc/security/limits.conf").write_text("alice - nofile 777\n")
    assert network.admin.ok(*python_program("limits_with_old_pam.py")) == "(777, 777)\n"


def test_doctor_names_a_node_whose_logind_removes_shared_memory(network, node):
    if not os.path.isdir("/etc/systemd"):
        pytest.skip("needs /etc/systemd")
    (directory := node.path("/tmp/systemd")).mkdir()
    (directory / "logind.conf").write_text("[Login]\nRemoveIPC=yes\n")
    node.root.ok("mount", "--bind", "/tmp/systemd", "/etc/systemd")
    for login in (network.admin, node.alice):
        await_finding(login, "n1", "/dev/shm", "RemoveIPC=no", serious=False)
