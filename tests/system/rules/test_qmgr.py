import pytest

from tests.support.shell import HOST
from tests.support.terminal import Terminal

# In the form in which TORQUE prints a site's settings.
SITE = """#
# Create queues and set their attributes.
#
create queue batch
set queue batch queue_type = Execution
set queue batch resources_default.nodect = 1
set queue batch resources_default.walltime = 01:00:00
set queue batch enabled = False
create queue long
set queue long queue_type = Execution
set queue long Priority = -10
set queue long max_running = 4
set queue long acl_users = alice
set queue long acl_users += bob@*.example.org
set queue long resources_max.walltime = 48:00:00
set queue long comment = "Zo\u00eb's queue; ask first"
create queue entry
set queue entry queue_type = Route
set queue entry route_destinations = long
set queue entry route_destinations += batch
set queue entry route_held_jobs = True
set server scheduling = True
set server acl_hosts = head.example.org
set server managers = root@head.example.org
set server log_events = 2047
set server mail_from = adm
set server mom_job_sync = True
set server keep_completed = 120
set server extra_resc = jobfs
set queue long resources_default.jobfs = 1gb
set server next_job_number = 7001
"""


def test_torques_settings_load_with_notices_and_print_reads_back(cluster, make_cluster):
    result = cluster.run("qmgr", stdin=SITE)
    assert result.returncode == 0, result.stderr
    for name in ("resources_default.nodect", "route_held_jobs", "acl_hosts", "log_events"):
        assert f"warning: {name} has no effect" in result.stderr
    assert "mom_job_sync has no effect and is not kept: server and nodes always" in result.stderr
    assert cluster.qmgr("print queue long").splitlines()[6:] == [
        "create queue long",
        "set queue long queue_type = Execution",
        "set queue long Priority = -10",
        "set queue long max_running = 4",
        "set queue long acl_users = alice",
        "set queue long acl_users += bob@*.example.org",
        "set queue long resources_max.walltime = 48:00:00",
        "set queue long resources_default.jobfs = 1gb",
        'set queue long comment = "Zo\u00eb\'s queue; ask first"',
    ]
    printed, other = cluster.qmgr("print server"), make_cluster()
    other.up()
    for target in (other, cluster):
        target.ok("qmgr", "-a", stdin=printed)
        assert target.qmgr("print server") == printed


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('= "', "= \u201c").replace('"\n', "\u201d\n").encode(),
        lambda text: text.replace("= -10", "=\u00a0\u221210").encode(),
    ],
)
def test_input_saved_elsewhere_gives_the_same_settings(cluster, make_cluster, saved):
    other = make_cluster()
    other.up()
    cluster.ok("qmgr", stdin=SITE)
    other.ok("qmgr", stdin=saved(SITE).decode(errors="surrogateescape"))
    assert other.qmgr("print server") == cluster.qmgr("print server")


def test_an_error_in_a_file_names_its_line_and_the_rest_applies_unless_told(cluster):
    text = "# Zo\udceb\nset server comment = Zo\udceb\nset server kill_delay = 9\n"
    for words, code, delay in ((["-a"], 1, 2), (["-n"], 2, 2), ([], 2, 9)):
        result = cluster.run("qmgr", *words, stdin=text)
        assert (result.returncode, result.stderr.endswith("not UTF-8 (line 2)\n")) == (code, True)
        assert f"kill_delay = {delay}\n" in cluster.qmgr("list server kill_delay")
    assert cluster.run("qmgr", "-z", stdin=text).stderr == ""


def test_active_objects_stand_in_for_a_missing_name(cluster):
    commands = "c q a, b\nactive queue a\nset queue enabled=true\nset queue @{} max_running=3\n"
    cluster.ok("qmgr", HOST, stdin=commands.format(HOST))
    assert cluster.qmgr("list queue a,b enabled, max_running") == (
        "Queue a\n\tmax_running = 3\n\tenabled = True\n\nQueue b\n\tmax_running = 3\n\n"
    )


def test_a_terminal_gets_a_prompt_and_survives_errors(cluster):
    terminal = Terminal(cluster, command=["qmgr"])
    terminal.expect("Qmgr: ")
    terminal.type("frobnicate\n")
    terminal.expect("Illegal operation")
    terminal.type("l s scheduling\n")
    terminal.expect("scheduling = True")
    terminal.type("quit\n")
    assert terminal.process.wait() == 0


def test_torques_leftover_files_draw_a_notice(cluster):
    cluster.ok("torsion", "down")
    (cluster.home / "server_priv/nodes").write_text("n1 np=4\n")
    (cluster.home / "mom_priv/config").write_text("$pbsserver head\n")
    (cluster.home / "torque.cfg").write_text("QSUBSLEEP 1\n")
    for text in (cluster.run("torsion", "up").stderr, cluster.server_log()):
        assert "server_priv/nodes is not read: `torsion import` reads it once" in text
        assert "mom_priv/config is not read" in text
        assert "QSUBSLEEP" in text


def test_a_servers_name_is_understood_and_another_servers_is_refused(cluster):
    cluster.qmgr(f"create queue a@{HOST}; set queue @default comment = x; set server comment = y")
    assert cluster.qmgr(f"print server {HOST}") == cluster.qmgr("print server")
    assert cluster.qmgr(f"list server {HOST} comment") == f"Server {HOST}\n\tcomment = y\n\n"
    cluster.qmgr(f"unset server {HOST} comment")
    for command in ("delete queue a@elsewhere", "set queue @elsewhere comment = z"):
        assert f"this server is {HOST}" in cluster.run("qmgr", "-c", command).stderr
    comments = [it for it in cluster.qmgr("print server").splitlines() if "comment" in it]
    assert sorted(comments) == ["set queue a comment = x", "set queue batch comment = x"]
