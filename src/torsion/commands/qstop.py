"""qstop: keep queues from starting jobs."""

from torsion.commands.queue_switches import run_switch


def run() -> None:
    run_switch(
        "qstop", "Keeps queues from starting or routing jobs. Running jobs go on.", "started", False
    )
