"""qenable: let queues accept jobs."""

from torsion.commands.queue_switches import run_switch


def run() -> None:
    run_switch("qenable", "Lets queues accept new jobs.", "enabled", True)
