"""qdisable: keep queues from accepting jobs."""

from torsion.commands.queue_switches import run_switch


def run() -> None:
    run_switch(
        "qdisable", "Keeps queues from accepting new jobs. Those in them stay.", "enabled", False
    )
