"""What pbs_server and pbs_mom share: each runs one daemon in the foreground."""

import gc
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from torsion.commands.common.command import Command
from torsion.state_directory import StateDirectory


class LoadedDaemon(NamedTuple):
    """A daemon's main coroutine, and where the daemon keeps its lock and its logs."""

    serve: Callable[..., Coroutine[Any, Any, None]]
    lock_path: str
    log_directory: str


def run_in_foreground(
    command: Command, load: Callable[[StateDirectory], LoadedDaemon], words: list[str]
) -> int:
    """Runs a daemon until it stops. `load` imports the daemon's code, which is slow."""
    _, operands = command.parse(words)
    if operands:
        raise command.usage_error("it takes no arguments")
    # Imports leave no garbage, and looking for it slows them. `run_daemon` turns collection on.
    gc.disable()
    from torsion.daemon.daemonize import run_daemon

    state_dir = StateDirectory.find()
    daemon = load(state_dir)
    return run_daemon(command.name, state_dir, daemon.lock_path, daemon.log_directory, daemon.serve)
