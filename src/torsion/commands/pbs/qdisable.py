"""qdisable: keep queues from accepting jobs."""

from torsion.commands.pbs.queue_switches import run_switch, switch_command

COMMAND = switch_command(
    "qdisable", "Keeps queues from accepting new jobs. The jobs already in them stay."
)


def run() -> None:
    run_switch(COMMAND, "enabled", False)
