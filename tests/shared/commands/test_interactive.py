"""Interactive jobs: `qsub -I` at a terminal."""

import os
import signal
import termios

import pytest

from tests.support.shell import is_alive, wait_until
from tests.support.terminal import Terminal


@pytest.fixture
def terminal(node, alice):
    opened = Terminal(alice)
    opened.expect("qsub: waiting for job 0.head to start\r\nqsub: job 0.head ready\r\n")
    opened.type("echo $$ > shell\n")
    opened.shell = alice.process_in("shell")
    yield opened
    if opened.master is not None:
        os.close(opened.master)


def test_it_is_a_real_terminal_on_the_node(terminal, alice):
    terminal.type(
        "echo $(hostname) $PBS_ENVIRONMENT $TERM $(stty size) $(stat -c %U $(tty)) >/dev/tty\n"
    )
    terminal.expect("n1 PBS_INTERACTIVE dumb 30 100 alice")
    attributes = alice.job("0")
    assert (attributes["interactive"], attributes["Rerunable"]) == ("True", "False")
    terminal.type("seq 100000; exit 4\n")
    terminal.expect("99999\r\n100000\r\n")
    terminal.expect("qsub: job 0.head completed")
    assert (terminal.process.wait(), alice.job("0")["exit_status"]) == (0, "4")
    assert termios.tcgetattr(terminal.master) == terminal.modes


def test_resizing_and_ctrl_c_reach_the_job(terminal, node):
    termios.tcsetwinsize(terminal.master, (50, 132))
    terminal.type('until [ "$(stty size)" = "50 132" ]; do :; done; sleep 999\n')
    (sleep,) = wait_until(lambda: node.processes("sleep"))
    terminal.type("\x03")
    wait_until(lambda: not is_alive(sleep))
    terminal.type("echo status $?\n")
    terminal.expect("status 130")


@pytest.mark.parametrize("how", ["the terminal closes", "qsub is killed"])
def test_a_hang_up_ends_the_job_and_all_its_processes(terminal, node, alice, how):
    terminal.type("trap '' HUP; nohup setsid sleep 999 &\n")
    wait_until(lambda: node.processes("sleep"))
    if how == "qsub is killed":
        terminal.process.kill()
    else:
        os.close(terminal.master)
        terminal.master = None
    alice.wait_for("0")
    wait_until(lambda: not node.processes("sleep") and not is_alive(terminal.shell))


def test_it_outlasts_both_daemons(terminal, network, node):
    network.head.kill("pbs_server")
    node.kill()
    terminal.type("echo typed $((6 * 7))\n")
    network.admin.up()
    node.root.up()
    terminal.expect("typed 42")


def test_it_says_why_it_waits_and_ctrl_c_withdraws_it(network, node, alice):
    network.admin.ok("pbsnodes", "-o", "n1")
    terminal = Terminal(alice)
    terminal.expect("n1 is offline")
    terminal.type("\x03")
    terminal.expect("job 0.head is being deleted")
    assert (terminal.process.wait(), alice.states("0")) == (128 + signal.SIGINT, "C")


def test_walltime_is_told_on_the_terminal(node, alice):
    terminal = Terminal(alice, "-l", "walltime=3")
    terminal.expect("=>> PBS: job killed: walltime")
    terminal.expect("completed")


def test_a_script_can_run_on_it_across_nodes_from_a_login_host(network, nodes):
    alice = network.add_login_host("login1").alice
    alice.ok("sh", "-c", "echo 'read word; pbsdsh -s echo $word; exit 5' > ask.sh")
    terminal = Terminal(alice, "-x", "-l", "nodes=2", "-W", "block=true", "ask.sh")
    terminal.expect("ready")
    terminal.type("hi\n")
    terminal.expect("hi\r\nhi\r\n")
    assert terminal.process.wait() == 5


def test_input_from_a_pipe_is_typed_and_its_end_ends_the_shell(node, alice):
    assert "n1: 42" in alice.ok("qsub", "-I", stdin="echo $(hostname): $((6 * 7))")
