"""qmgr at a terminal, and TORQUE's files that Torsion does not read."""

from tests.support.terminal import Terminal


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
