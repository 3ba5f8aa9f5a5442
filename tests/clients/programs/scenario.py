"""What the programs share. They run in the clients' environment, which has no Torsion in it."""

import json
import os
import sys
import time

PATIENCE_S = int(os.environ["TORSION_TEST_PATIENCE"])


def wait_until(condition):
    give_up_at = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up_at, "timed out"
        time.sleep(0.1)


def play(*scenarios):
    """Calls the scenario that the command line names, and prints its result as JSON."""
    name, *arguments = sys.argv[1:]
    print(json.dumps({scenario.__name__: scenario for scenario in scenarios}[name](*arguments)))
