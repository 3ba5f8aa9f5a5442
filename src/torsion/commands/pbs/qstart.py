"""qstart: let queues start jobs."""

from torsion.commands.pbs.queue_switches import run_switch, switch_command

COMMAND = switch_command("qstart", "Lets queues start or route their jobs.")


def run() -> None:
    run_switch(COMMAND, "started", True)
