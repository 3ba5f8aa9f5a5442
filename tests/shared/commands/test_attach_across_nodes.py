"""`torsion attach` on a shared cluster."""

import os

from tests.support.terminal import Terminal

ATTACH = ("torsion", "attach")


def test_only_the_owner_attaches_to_each_node_of_an_interactive_job(network, nodes, alice):
    terminal = Terminal(alice, "-l", "nodes=n1:ppn=1+n2:ppn=3,mem=400mb")
    terminal.expect("ready")
    terminal.type("cat /proc/self/cgroup > cgroup; echo $$ > shell\n")
    alice.process_in("shell")
    script = "echo $(hostname) $(id -un) $TORSION_CPUS $TORSION_MEMORY_MB $PWD $PBS_JOBID"
    home = alice.variables["HOME"]
    on_sister = alice.ok(*ATTACH, "0", "--node", "n2", stdin=script)
    assert on_sister == f"n2 alice 3 300 {home} 0.head\n"
    on_first = alice.ok(*ATTACH, "0", stdin=f"{script}; cat /proc/self/cgroup")
    assert on_first == f"n1 alice 1 100 {home} 0.head\n" + (alice.work / "cgroup").read_text()

    for other in (network.bob, network.admin):
        result = other.run(*ATTACH, "0", "true")
        assert result.returncode == 159 and result.stderr.count("\n") == 1, result

    on_terminal = Terminal(alice, "--node", "n2", "0", "--", "sh", "-c", "tty; cat", command=ATTACH)
    on_terminal.expect("/dev/pts/")
    terminal.type("exit 4\n")
    assert alice.wait_for("0")["exit_status"] == "4"
    assert on_terminal.process.wait()
    os.close(terminal.master)
    os.close(on_terminal.master)
