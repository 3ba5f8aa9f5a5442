"""The names and texts of the daemons' systemd units."""

import hashlib
import os
from collections.abc import Callable
from typing import Literal

from torsion.state_directory import SYSTEM_STATE_DIRECTORY, StateDirectory

# The system's own systemd, or a user's.
Manager = Literal["system", "user"]
# systemd-run's options that give pbs_mom a scope of its own. There it can share out memory to jobs.
# The scope also keeps the jobs out of the service, so that restarting the service spares them.
OWN_SCOPE_OPTIONS = (
    "--scope",
    "--quiet",
    "--collect",
    "--property=Delegate=yes",
    # Otherwise pbs_mom and all the node's jobs would share the few threads that a service may have.
    "--property=TasksMax=infinity",
    "--description=Torsion jobs",
)
_DESCRIPTIONS = {"pbs_server": "Torsion batch server", "pbs_mom": "Torsion node daemon"}
_START_AFTER = "network-online.target remote-fs.target nss-user-lookup.target"
_TEMPLATE = """[Unit]
Description={description}
Documentation=man:{daemon}(1)
{conditions}
StartLimitIntervalSec=0

[Service]
Type=notify
{variables}ExecStart={command}
# Running jobs continue through a restart.
Restart=on-failure
RestartSec=2
# This status says that only an admin can help, as when the store is lost or damaged.
RestartPreventExitStatus=78
WatchdogSec=120
TimeoutStartSec=300
# This leaves time to checkpoint the jobs that were submitted with -c shutdown.
TimeoutStopSec=660

[Install]
WantedBy={target}
"""


def unit_name(state_dir: StateDirectory, daemon: str) -> str:
    """The name of the daemon's unit. It is not TORQUE's, whose units may still be installed."""
    digest = hashlib.sha256(os.fsencode(state_dir.path)).hexdigest()[:8]
    suffix = "" if state_dir.path == SYSTEM_STATE_DIRECTORY else f"-{digest}"
    return f"torsion-{daemon.removeprefix('pbs_')}{suffix}.service"


def unit_text(
    state_dir: StateDirectory,
    daemon: str,
    manager: Manager,
    command: list[str],
    variables: dict[str, str],
    *,
    systemd_run: str = "/usr/bin/systemd-run",
    host: str = "",
    filter_scope_options: Callable[[list[str]], list[str]] = list,
) -> str:
    """Returns the unit that runs the daemon with this command and these variables.

    A user's unit runs only on `host`, because other hosts may share the user's home directory.
    `filter_scope_options` leaves out the options that this host's systemd-run refuses.
    """
    scope_options = list(OWN_SCOPE_OPTIONS)
    if manager == "system":
        conditions = (
            f"Wants=network-online.target\nAfter={_START_AFTER}\n"
            f"RequiresMountsFor={_quoted(state_dir.path)}"
        )
        scope_options.append(f"--property=After={_START_AFTER}")
    else:
        conditions = f"ConditionHost={host}"
        scope_options.append("--user")
    if daemon == "pbs_mom":
        # At shutdown, systemd then kills the jobs only after pbs_mom has checkpointed them.
        scope_options.append(f"--property=Before={unit_name(state_dir, daemon)}")
        command = [systemd_run, *filter_scope_options(scope_options), *command]
    assignments = [_quoted(f"{name}={value}") for name, value in variables.items()]
    return _TEMPLATE.format(
        description=_DESCRIPTIONS[daemon],
        daemon=daemon,
        conditions=conditions,
        variables="".join(f"Environment={assignment}\n" for assignment in assignments),
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        target="multi-user.target" if manager == "system" else "default.target",
    )


def _quoted(word: str) -> str:
    """Escapes a word by the rules of unit files."""
    word = word.replace("%", "%%")
    if not any(character in word for character in " \t\n\"'\\;"):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
