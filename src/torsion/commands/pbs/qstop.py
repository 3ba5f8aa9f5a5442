"""qstop: keep queues from starting jobs."""

from torsion.commands.pbs.queue_switches import run_switch, switch_command

COMMAND = switch_command(
    "qstop", "Keeps queues from starting or routing jobs. Running jobs continue."
)


def run() -> None:
    run_switch(COMMAND, "started", False)
