"""The server's collections skip old objects, and still free their cycles as memory grows."""

import subprocess
import sys

# This runs in a separate process, because freezing would affect the other tests' garbage.
PROGRAM = """
import gc, sys, weakref
from torsion.daemon.gc_pauses import PauseLimiter

class Cycle:
    def __init__(self):
        self.itself = self

gc.disable()
gc.callbacks.append(PauseLimiter(slow_s=0))
cycle = Cycle()
watched = weakref.ref(cycle)
gc.collect()
print(len(gc.get_objects()) < 100)
del cycle
gc.collect()
print(watched() is not None)
more = [object() for _ in range(8 * sys.getallocatedblocks())]
gc.collect()
print(watched() is None)
"""


def test_survivors_are_skipped_until_memory_has_grown():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.split() == ["True", "True", "True"]
