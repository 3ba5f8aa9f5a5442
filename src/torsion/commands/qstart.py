"""qstart: let queues start jobs."""

from torsion.commands.queue_switches import run_switch


def run() -> None:
    run_switch("qstart", "Lets queues start or route their jobs.", "started", True)
