"""The tutorial's commands work in order, and print what the tutorial shows."""

from tests.docs.examples import PAGES, shell_examples, with_replacements
from tests.docs.runners import run_script
from tests.support.shell import HOST

REPLACEMENTS = {
    "torsion logs 1": "printed 1; torsion logs 1",
    "torsion wait 4": "torsion wait 4 || echo exit status $?",
}
# The tutorial shows these, and they do not depend on times, paths or process ids.
SHOWN_OUTPUT = (
    "Hello from job 0.laptop",
    "Job 2.laptop (hello) is queued: it waits for 1 slot to be free;"
    " its start is reserved, and is due within",
    "\nstarted\n",
    "4 squared is 16",
    "torsion: Job 4.laptop (broken) failed: its script exited with 1.",
    "cat: missing.txt: No such file or directory",
    "EXIT  SLOTS  WALLTIME  CORE-H",
    "Torsion is down.",
)


def test_the_tutorial_from_start_to_end(make_cluster):
    commands = with_replacements("".join(shell_examples("tutorial.md")), REPLACEMENTS)
    output = run_script(make_cluster(), "exec 2>&1\n" + commands)
    for text in SHOWN_OUTPUT:
        assert text in PAGES["tutorial.md"].read_text()
        assert text.replace("laptop", HOST) in output
    assert "exit status 1\n" in output
