"""Makes the daemons start at boot and survive a logout, through systemd or else through cron."""

import os
import shutil
from contextlib import suppress

from torsion.commands.torsion.service import crontab, logout, programs, systemd_units
from torsion.commands.torsion.service.systemd_units import Manager, unit_name
from torsion.commands.torsion.support.messages import warn
from torsion.daemon import command_wrappers, durable_files
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory, host_name

_DAEMONS = ("pbs_server", "pbs_mom")


def boot_method(state_dir: StateDirectory) -> str:
    """What starts the daemons at boot: "system" or "user" for a systemd, "cron", or nothing."""
    system_unit = _unit_path(state_dir, state_dir.front_daemon(), "system")
    if _has_systemd() and os.path.exists(system_unit):
        return "system"
    try:
        with open(state_dir.boot_file) as file:
            return file.read().strip()
    except FileNotFoundError:
        return ""


def enable(state_dir: StateDirectory, daemons: list[str]) -> str:
    """Arranges for the daemons to start at boot, and returns a phrase that says how."""
    manager: Manager = "system" if os.geteuid() == 0 else "user"
    try:
        _prepare_systemd(manager)
    except _SystemdUnusable as obstacle:
        if not shutil.which("crontab"):
            text = f"cannot start at boot: {obstacle}, and there is no crontab"
            raise PbsError(1, text, "have your boot scripts run `torsion up`") from None
        crontab.add_boot_line(state_dir)
        _record_boot_method(state_dir, "cron")
        return f"from your crontab, because {obstacle}"
    _install_units(state_dir, daemons, manager)
    if boot_method(state_dir) == "cron":
        crontab.remove_boot_line(state_dir)
    _record_boot_method(state_dir, manager)
    systemd = "your own systemd" if manager == "user" else "systemd"
    units = " and ".join(unit_name(state_dir, daemon) for daemon in daemons)
    return f"under {systemd}, as {units}"


def disable(state_dir: StateDirectory) -> None:
    """Undoes `enable`. Daemons that are running keep running."""
    method = boot_method(state_dir)
    if method == "cron":
        crontab.remove_boot_line(state_dir)
    elif method:
        for daemon in _DAEMONS:
            path = _unit_path(state_dir, daemon, method)
            if os.path.exists(path):
                programs.run_checked(*_systemctl(method, "disable", unit_name(state_dir, daemon)))
                os.unlink(path)
        programs.run_checked(*_systemctl(method, "daemon-reload"))
    with suppress(FileNotFoundError):
        os.unlink(state_dir.boot_file)


def start_command(state_dir: StateDirectory, daemon: str) -> list[str] | None:
    """The command that makes systemd start the daemon, or None if the daemon has no unit."""
    return _unit_command(state_dir, daemon, "restart")


def stop_unit(state_dir: StateDirectory, daemon: str) -> None:
    """Tells systemd to stop the daemon, if the daemon has a unit. It does not wait."""
    if command := _unit_command(state_dir, daemon, "stop", "--no-block"):
        programs.output_of(*command)


def is_supervised(state_dir: StateDirectory, daemon: str, pid: int) -> bool:
    """Whether the process is the one that systemd started for the daemon's unit."""
    words = ("show", "--property=MainPID", unit_name(state_dir, daemon))
    return programs.output_of(*_systemctl(boot_method(state_dir), *words)) == f"MainPID={pid}"


def accepted_by_systemd_run(options: list[str]) -> list[str]:
    """Returns those of a scope's options that work here, or none if no scope can be made at all.

    Each option is tried, because systemd's version says little. CentOS 7 has version 219, but its
    last updates accept --collect, which came in 236.
    """
    if _systemd_run_accepts(options):
        return options
    essential = [option for option in options if option in ("--scope", "--user")]
    if not _systemd_run_accepts(essential):
        return []
    return [
        option
        for option in options
        if option in essential or _systemd_run_accepts([*essential, option])
    ]


def scope_options(wanted: list[str]) -> list[str]:
    """Like `accepted_by_systemd_run`, but it fails or warns if what is left is not enough."""
    accepted = accepted_by_systemd_run(wanted)
    if not accepted:
        remedy = "have cron or your boot scripts run `torsion up`"
        raise PbsError(1, "cannot start at boot: `systemd-run --scope` does not work here", remedy)
    if not any(option.startswith("--property=Before=") for option in accepted):
        warn(
            "this systemd is too old to stop pbs_mom before its jobs at shutdown;"
            " to save jobs with -c shutdown, run `torsion down` first"
        )
    return accepted


class _SystemdUnusable(Exception):
    """systemd cannot start this user's daemons at boot. The message says why."""


def _prepare_systemd(manager: Manager) -> None:
    """Makes sure that this systemd manager runs from boot on."""
    if not _has_systemd():
        raise _SystemdUnusable("this host does not run systemd")
    if manager == "system":
        return
    user = logout.user_name(os.geteuid())
    if not logout.try_to_enable_linger(user):
        raise _SystemdUnusable(f"root has yet to run `loginctl enable-linger {user}`")
    # --wait waits for a manager that has only just been started. Old versions lack that option.
    question = _systemctl("user", "is-system-running")
    if not programs.output_of(*question, "--wait") and not programs.output_of(*question):
        raise _SystemdUnusable("your own systemd does not answer")


def _install_units(state_dir: StateDirectory, daemons: list[str], manager: Manager) -> None:
    # With this shell's PATH, the daemons find the same criu, nvidia-smi and sendmail as it does.
    variables = {"TORSION_HOME": state_dir.path, "PATH": os.environ.get("PATH", os.defpath)}
    systemd_run = shutil.which("systemd-run") or "systemd-run"
    for daemon in daemons:
        path = _unit_path(state_dir, daemon, manager)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        text = systemd_units.unit_text(
            state_dir,
            daemon,
            manager,
            command_wrappers.command_line(daemon),
            variables,
            systemd_run=systemd_run,
            host=host_name(),
            filter_scope_options=scope_options,
        )
        durable_files.write_whole(path, os.fsencode(text), 0o644)
    units = [unit_name(state_dir, daemon) for daemon in daemons]
    programs.run_checked(*_systemctl(manager, "enable", *units))


def _record_boot_method(state_dir: StateDirectory, method: str) -> None:
    durable_files.write_whole(state_dir.boot_file, f"{method}\n".encode(), 0o644)


def _systemd_run_accepts(options: list[str]) -> bool:
    prefix = _user_manager_prefix() if "--user" in options else []
    with suppress(PbsError):
        return programs.run(*prefix, "systemd-run", *options, "/bin/true").returncode == 0
    return False


def _has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _unit_path(state_dir: StateDirectory, daemon: str, manager: str) -> str:
    configuration = "/etc" if manager == "system" else os.path.expanduser("~/.config")
    return f"{configuration}/systemd/{manager}/{unit_name(state_dir, daemon)}"


def _unit_command(state_dir: StateDirectory, daemon: str, *words: str) -> list[str] | None:
    """A systemctl command for the daemon's unit, or None if the daemon has no unit."""
    method = boot_method(state_dir)
    if method in ("system", "user") and os.path.exists(_unit_path(state_dir, daemon, method)):
        return _systemctl(method, *words, unit_name(state_dir, daemon))
    return None


def _systemctl(manager: str, *words: str) -> list[str]:
    if manager == "system":
        return ["systemctl", *words]
    return [*_user_manager_prefix(), "systemctl", "--user", *words]


def _user_manager_prefix() -> list[str]:
    """The words that make a command find this user's own systemd.

    After su, or under cron, XDG_RUNTIME_DIR is missing or is another user's.
    """
    return ["env", f"XDG_RUNTIME_DIR=/run/user/{os.geteuid()}"]
