"""X11 forwarding for interactive jobs."""

import os
import shutil

import pytest

from tests.support.hosts import PATH
from tests.support.shell import wait_until
from tests.support.terminal import Terminal

REAL_COOKIE = "0123456789abcdef" * 2


@pytest.fixture
def screen(network, alice):
    """Alice's X server on the head, whose network and /tmp are its own."""
    for tool in ("Xvfb", "xauth", "xdpyinfo", "xwd"):
        if not shutil.which(tool, path=PATH):
            pytest.skip(f"needs {tool}")
    alice.ok("xauth", "add", ":7", ".", REAL_COOKIE)
    words = ("-auth", ".Xauthority", "-listen", "tcp", "-noreset", "-displayfd", "1")
    server = alice.spawn("Xvfb", ":7", "-screen", "0", "1234x987x24", *words)
    assert server.stdout.readline() == "7\n"
    return server


@pytest.fixture
def session(screen, node, alice):
    opened = []

    def start(display=":7", *words):
        opened.append(terminal := Terminal(alice, *words, env={"DISPLAY": display}))
        terminal.expect("ready\r\n")
        return terminal

    yield start
    for terminal in opened:
        os.close(terminal.master)


@pytest.mark.parametrize("display", [":7", "localhost:7.0"])
def test_a_client_in_the_job_reaches_the_users_screen(session, alice, display):
    terminal = session(display, "-X")
    terminal.type("xdpyinfo | grep dimensions; xwd -root -silent > forwarded; echo done $?\n")
    terminal.expect("1234x987 pixels")
    terminal.expect("done 0")
    alice.ok("xwd", "-root", "-silent", "-out", "direct", env={"DISPLAY": display})
    sizes = [(alice.work / name).stat().st_size for name in ("forwarded", "direct")]
    assert sizes[0] == sizes[1] > 4_000_000
    terminal.type("exit\n")
    terminal.expect("completed")
    assert "comment" not in alice.job("0")


def test_only_the_jobs_made_up_cookie_opens_its_display(session, node, alice):
    terminal = session(":7", "-X")
    terminal.type("echo $DISPLAY ${XAUTHORITY#$TMPDIR} $(xauth list) > facts; echo $$ > pid\n")
    alice.process_in("pid")
    display, path, *_, cookie = (alice.work / "facts").read_text().split()
    assert (path, len(cookie), cookie == REAL_COOKIE) == ("/.Xauthority", 32, False)
    for guess in (None, "ab" * 16, REAL_COOKIE):
        if guess:
            node.bob.ok("xauth", "add", display, ".", guess)
        refused = node.bob.run("xdpyinfo", "-display", display)
        assert (refused.returncode, "lacks the job's cookie" in refused.stderr) == (1, True)
    terminal.type("xdpyinfo | grep dimensions\n")
    terminal.expect("1234x987 pixels")


def test_two_jobs_on_a_node_have_displays_of_their_own(session, alice):
    for terminal in (session(":7", "-X"), session(":7", "-X")):
        terminal.type("xdpyinfo > /dev/null && echo $DISPLAY >> displays; echo done $?\n")
        terminal.expect("done 0")
    assert len(set((alice.work / "displays").read_text().split())) == 2


def test_a_client_survives_restarts_of_the_daemons(session, network, node, alice):
    terminal = session(":7", "-X")

    def set_note(text):
        words = ("-root", "-f", "NOTE", "8s", "-set", "NOTE", text)
        alice.ok("xprop", *words, env={"DISPLAY": ":7"})

    set_note("before")
    terminal.type("xprop -root -spy NOTE\n")
    terminal.expect('"before"')
    node.kill()
    network.head.kill("pbs_server")
    set_note("after")
    network.admin.up()
    node.root.up()
    terminal.expect('"after"')


def test_a_stalled_x_server_does_not_hold_up_the_terminal(session, network, node):
    terminal = session(":7", "-X")
    (server,) = network.head.processes("Xvfb")
    server.suspend()
    terminal.type("xdpyinfo | grep dimensions &\n")
    wait_until(lambda: node.processes("xdpyinfo"))
    terminal.type("echo still $((1 + 1))\n")
    terminal.expect("still 2")
    server.resume()
    terminal.expect("1234x987 pixels")


def test_without_the_flag_there_is_no_display(session):
    terminal = session(":7")
    terminal.type("echo [$DISPLAY$XAUTHORITY]\n")
    terminal.expect("[]")


def test_a_display_that_cannot_be_used_is_refused_before_submitting(screen, node, network, alice):
    for login, display, why in (
        (alice, "", "DISPLAY not set"),
        (alice, "seven", "not HOST:NUMBER"),
        (alice, ":8", "cannot open the display :8"),
        (network.bob, ":7", "Authorization required"),
    ):
        result = login.run("qsub", "-I", "-X", env={"DISPLAY": display})
        assert (result.returncode, why in result.stderr) == (1, True), result
    assert not alice.jobs()
