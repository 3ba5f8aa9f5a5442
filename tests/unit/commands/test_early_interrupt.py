"""Ctrl-C ends a command quietly, even before the command has finished importing."""

import signal
import subprocess
import sys

INTERRUPTED_WHILE_LOADING = """
import sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == "argparse":
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
import torsion.commands.torsion.main
"""


def test_ctrl_c_while_a_command_loads_shows_no_traceback():
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED_WHILE_LOADING], capture_output=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGINT, b"")
