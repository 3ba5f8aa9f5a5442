"""The systemd units of a home's daemons."""

import hashlib
import os
from collections.abc import Callable
from typing import Literal

from torsion.state_directory import SYSTEM_HOME, StateDirectory

Manager = Literal["system", "user"]
# A scope of its own lets pbs_mom share out memory to jobs, and keeps them out of its service,
# which systemd could otherwise not restart without killing them.
IN_OWN_SCOPE = (
    "--scope",
    "--quiet",
    "--collect",
    "--property=Delegate=yes",
    # Or all of the node's jobs, and pbs_mom, share the few threads that one service is allowed.
    "--property=TasksMax=infinity",
    "--description=Torsion jobs",
)
_DESCRIPTIONS = {"pbs_server": "Torsion batch server", "pbs_mom": "Torsion node daemon"}
_NEEDS = "network-online.target remote-fs.target nss-user-lookup.target"
_TEMPLATE = """[Unit]
Description={description}
Documentation=man:{daemon}(1)
{conditions}
StartLimitIntervalSec=0

[Service]
Type=notify
{variables}ExecStart={command}
# Running jobs go on through a restart.
Restart=on-failure
RestartSec=2
# This status says that only an admin can help, as when the store is lost or damaged.
RestartPreventExitStatus=78
WatchdogSec=120
TimeoutStartSec=300
# Long enough for the checkpoints of jobs with -c shutdown.
TimeoutStopSec=660

[Install]
WantedBy={target}
"""


def name_of(home: StateDirectory, daemon: str) -> str:
    """Not TORQUE's names, for its units may still be installed."""
    digest = hashlib.sha256(os.fsencode(home.path)).hexdigest()[:8]
    suffix = "" if home.path == SYSTEM_HOME else f"-{digest}"
    return f"torsion-{daemon.removeprefix('pbs_')}{suffix}.service"


def text_of(
    home: StateDirectory,
    daemon: str,
    manager: Manager,
    command: list[str],
    variables: dict[str, str],
    *,
    systemd_run: str = "/usr/bin/systemd-run",
    host: str = "",
    accepted: Callable[[list[str]], list[str]] = list,
) -> str:
    """`host` is for a user's units, whose folder other hosts may share.

    `accepted` leaves out the options that this host's systemd-run refuses.
    """
    if manager == "system":
        conditions = f"Wants=network-online.target\nAfter={_NEEDS}"
        conditions += f"\nRequiresMountsFor={_quoted(home.path)}"
        scope = [f"--property=After={_NEEDS}"]
    else:
        conditions, scope = f"ConditionHost={host}", ["--user"]
    if daemon == "pbs_mom":
        # At shutdown, the jobs are then killed only after pbs_mom has checkpointed them.
        scope.append(f"--property=Before={name_of(home, daemon)}")
        command = [systemd_run, *accepted([*IN_OWN_SCOPE, *scope]), *command]
    return _TEMPLATE.format(
        description=_DESCRIPTIONS[daemon],
        daemon=daemon,
        conditions=conditions,
        variables="".join(f"Environment={_quoted(f'{it}={variables[it]}')}\n" for it in variables),
        command=" ".join(_quoted(it).replace("$", "$$") for it in command),
        target="multi-user.target" if manager == "system" else "default.target",
    )


def _quoted(word: str) -> str:
    word = word.replace("%", "%%")
    if not any(it in word for it in " \t\n\"'\\;"):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
