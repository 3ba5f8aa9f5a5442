"""qenable: let queues accept jobs."""

from torsion.commands.pbs.queue_switches import run_switch, switch_command

COMMAND = switch_command("qenable", "Lets queues accept new jobs.")


def run() -> None:
    run_switch(COMMAND, "enabled", True)
