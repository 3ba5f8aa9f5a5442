"""Setting, listing and printing attributes with qmgr."""

import pytest

from tests.support.shell import HOST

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


def test_torques_settings_load_with_notices_and_print_reads_back(site, make_site):
    result = site.run("qmgr", stdin=SITE)
    assert result.returncode == 0, result.stderr
    for name in ("resources_default.nodect", "route_held_jobs", "acl_hosts", "log_events"):
        assert f"warning: {name} has no effect" in result.stderr
    assert "mom_job_sync has no effect and is not kept: server and nodes always" in result.stderr
    assert site.qmgr("print queue long").splitlines()[6:] == [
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
    printed, other = site.qmgr("print server"), make_site()
    for target in (other, site):
        target.ok("qmgr", "-a", stdin=printed)
        assert target.qmgr("print server") == printed


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('= "', "= \u201c").replace('"\n', "\u201d\n").encode(),
        lambda text: text.replace("= -10", "=\u00a0\u221210").encode(),
    ],
)
def test_input_in_other_encodings_gives_the_same_settings(site, make_site, encode):
    other = make_site()
    site.ok("qmgr", stdin=SITE)
    other.ok("qmgr", stdin=encode(SITE).decode(errors="surrogateescape"))
    assert other.qmgr("print server") == site.qmgr("print server")


def test_an_error_in_a_file_names_its_line_and_the_rest_applies_by_default(site):
    text = "# Zo\udceb\nset server comment = Zo\udceb\nset server kill_delay = 9\n"
    for words, code, delay in ((["-a"], 1, 2), (["-n"], 2, 2), ([], 2, 9)):
        result = site.run("qmgr", *words, stdin=text)
        assert (result.returncode, result.stderr.endswith("not UTF-8 (line 2)\n")) == (code, True)
        assert f"kill_delay = {delay}\n" in site.qmgr("list server kill_delay")
    assert site.run("qmgr", "-z", stdin=text).stderr == ""


def test_the_active_objects_are_used_when_a_command_names_none(site):
    commands = "c q a, b\nactive queue a\nset queue enabled=true\nset queue @{} max_running=3\n"
    site.ok("qmgr", HOST, stdin=commands.format(HOST))
    assert site.qmgr("list queue a,b enabled, max_running") == (
        "Queue a\n\tmax_running = 3\n\tenabled = True\n\nQueue b\n\tmax_running = 3\n\n"
    )


def test_a_servers_name_is_understood_and_another_servers_is_refused(site):
    site.qmgr(f"create queue a@{HOST}; set queue @default comment = x; set server comment = y")
    assert site.qmgr(f"print server {HOST}") == site.qmgr("print server")
    assert site.qmgr(f"list server {HOST} comment") == f"Server {HOST}\n\tcomment = y\n\n"
    site.qmgr(f"unset server {HOST} comment")
    for command in ("delete queue a@elsewhere", "set queue @elsewhere comment = z"):
        assert f"this server is {HOST}" in site.run("qmgr", "-c", command).stderr
    comments = [line for line in site.qmgr("print server").splitlines() if "comment" in line]
    assert sorted(comments) == ["set queue a comment = x", "set queue batch comment = x"]


def test_settings_survive_a_crash_and_print_reads_back(site, make_site):
    site.qmgr("set server kill_delay = 7, default_queue = long, max_slot_limit=3")
    site.qmgr("s s kill_delay += 2; c q long queue_type=e, enabled=t; d q batch")
    site.restart()
    assert site.qmgr("list server kill_delay") == f"Server {HOST}\n\tkill_delay = 9\n\n"
    assert site.job(site.qsub("true"))["queue"] == "long"
    printed = site.qmgr("print server")
    other = make_site()
    other.ok("qmgr", stdin=f"delete queue batch\n{printed}")
    assert other.qmgr("print server") == printed


def test_bad_qmgr_commands_say_why_and_change_nothing(site):
    site.qsub("true", "-h")
    before = site.qmgr("print server")
    for command, text in (
        ("set server kill_delay=9, nosuch=1", "Syntax error - cannot locate attribute: nosuch"),
        ("set server scheduling=maybe", "obj= svr=default: Illegal attribute or resource value"),
        ("set server keep_completed=abc", "'abc' is not a time"),
        ("set server login_shell=sometimes", "not always or never"),
        ("set server total_jobs=1", "Cannot set attribute, read only"),
        ("set server next_job_number=0", "never given out twice"),
        ("set server resources_default.nosuch=1", "Unknown resource type  resources_default."),
        ("set server", "attribute required for operation"),
        ("list server nosuch", "cannot locate attribute"),
        ("frobnicate server", "qmgr: Illegal operation: frobnicate"),
        ("delete queue batch", "qmgr obj=batch svr=default: Cannot delete busy queue"),
        ("create queue batch", "Queue already exists"),
        ("set queue nosuch enabled=t", "Unknown queue"),
    ):  # fmt: skip
        result = site.run("qmgr", "-c", command)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert text in result.stderr
    assert site.qmgr("print server") == before


def test_a_personal_clusters_connected_node_cannot_be_deleted(site):
    assert "would come straight back" in site.run("qmgr", "-c", f"delete node {HOST}").stderr


def test_a_dump_that_is_read_back_leaves_a_drained_node_drained(site):
    dump = site.ok("qmgr", "-c", f"print node {HOST}")
    site.ok("pbsnodes", "-o", HOST)
    site.ok("qmgr", stdin=dump)
    from_torque = f"create node {HOST}\nset node {HOST} state = free\nset node {HOST} np = 2\n"
    assert "stays offline" in site.run("qmgr", stdin=from_torque).stderr
    assert "state = offline" in site.ok("pbsnodes", HOST)
    site.ok("qmgr", stdin=f"set node {HOST} state = free\n")
    assert "state = free" in site.ok("pbsnodes", HOST)
