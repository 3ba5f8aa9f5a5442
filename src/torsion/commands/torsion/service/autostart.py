"""Keeping a home's daemons alive across logout and reboot: by systemd, or else by cron."""

import os
import pwd
import re
import shlex
import shutil
import subprocess
from contextlib import suppress

from torsion.commands.common.command import say
from torsion.commands.torsion.service import systemd_units
from torsion.daemon import command_wrappers, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory, host_name

_DAEMONS = ("pbs_server", "pbs_mom")
_ANSWER_WITHIN_S = 30
_LONGEST_CRON_LINE = 990
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


def arrangement_of(home: StateDirectory) -> str:
    """Which systemd, "system" or "user"; or "cron"; or empty."""
    if _has_systemd() and os.path.exists(_unit_path(home, home.front_daemon(), "system")):
        return "system"
    try:
        with open(home.boot_file) as file:
            return file.read().strip()
    except FileNotFoundError:
        return ""


def start_command(home: StateDirectory, daemon: str) -> list[str] | None:
    """None unless the daemon is systemd's to start."""
    return _unit_command(home, daemon, "restart")


def stop_unit(home: StateDirectory, daemon: str) -> None:
    """If it has one. It does not wait."""
    if command := _unit_command(home, daemon, "stop", "--no-block"):
        _answer(*command)


def arrange(home: StateDirectory, daemons: list[str]) -> str:
    """Returns how, in words."""
    manager: systemd_units.Manager = "system" if os.geteuid() == 0 else "user"
    if not _has_systemd():
        obstacle = "this host does not run systemd"
    elif manager == "user":
        obstacle = _linger()
    else:
        obstacle = ""
    if not obstacle:
        _install_units(home, daemons, manager)
    elif shutil.which("crontab"):
        _edit_crontab(home, _cron_line(home))
    else:
        remedy = "have your boot scripts run `torsion up`"
        raise PbsError(1, f"cannot start at boot: {obstacle}, and there is no crontab", remedy)
    if not obstacle and arrangement_of(home) == "cron":
        _edit_crontab(home, "")
    state_directory_setup.write_whole(
        home.boot_file, f"{'cron' if obstacle else manager}\n".encode(), 0o644
    )
    if obstacle:
        return f"from your crontab, because {obstacle}"
    names = " and ".join(systemd_units.name_of(home, it) for it in daemons)
    return f"under {'your own ' * (manager == 'user')}systemd, as {names}"


def cancel(home: StateDirectory) -> None:
    """Daemons that run go on."""
    manager = arrangement_of(home)
    if manager == "cron":
        _edit_crontab(home, "")
    elif manager:
        for daemon in _DAEMONS:
            if os.path.exists(path := _unit_path(home, daemon, manager)):
                _insist(*_systemctl(manager, "disable", os.path.basename(path)))
                os.unlink(path)
        _insist(*_systemctl(manager, "daemon-reload"))
    with suppress(FileNotFoundError):
        os.unlink(home.boot_file)


def accepted_by_systemd_run(options: list[str]) -> list[str]:
    """Those of a scope's options that work on this host. Empty if it can make no scope at all.

    Each is tried, because a version says little: CentOS 7 has 219, but its last updates take
    --collect, which came in 236.
    """

    def works(words: list[str]) -> bool:
        prefix = _as_own_user() if "--user" in words else []
        with suppress(PbsError):
            return _run(*prefix, "systemd-run", *words, "/bin/true").returncode == 0
        return False

    if works(options):
        return options
    needed = [option for option in options if option in ("--scope", "--user")]
    if not works(needed):
        return []
    return [option for option in options if option in needed or works([*needed, option])]


def is_supervised(home: StateDirectory, daemon: str, pid: int) -> bool:
    asking = ("show", "--property=MainPID", systemd_units.name_of(home, daemon))
    return _answer(*_systemctl(arrangement_of(home), *asking)) == f"MainPID={pid}"


def why_logout_kills(pid: int) -> str:
    """Empty if that process will outlast its user's logout."""
    try:
        with open(f"/proc/{pid}/cgroup") as file:
            groups = file.read()
    except OSError:
        return ""
    if found := re.search(r"/user@(\d+)\.service/", groups):
        lingers = _answer("loginctl", "show-user", found[1], "--property=Linger") != "Linger=no"
        return "" if lingers else "systemd ends your services when you log out"
    if found := re.search(r"/user-(\d+)\.slice/session-[^/]*\.scope", groups):
        settings = ("KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
        lines = _answer("busctl", "get-property", *_LOGIND, *settings).splitlines()
        if len(lines) == len(settings):
            user = _user_name(int(found[1]))
            only, spared = (shlex.split(it)[2:] for it in lines[1:])
            # As logind decides: a list overrules the switch, and root is spared by default.
            if user not in (spared or ["root"]) and (
                user in only if only else lines[0] == "b true"
            ):
                return "systemd-logind kills a session's processes when you log out"
    return ""


def _unit_command(home: StateDirectory, daemon: str, *words: str) -> list[str] | None:
    manager = arrangement_of(home)
    if manager in ("system", "user") and os.path.exists(_unit_path(home, daemon, manager)):
        return _systemctl(manager, *words, systemd_units.name_of(home, daemon))
    return None


def _has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _linger() -> str:
    """Has systemd keep this user's own manager from boot on. Returns why it will not."""
    user = _user_name(os.geteuid())
    if _answer("loginctl", "show-user", user, "--property=Linger") != "Linger=yes":
        _answer("loginctl", "--no-ask-password", "enable-linger", user)
        if _answer("loginctl", "show-user", user, "--property=Linger") != "Linger=yes":
            return f"root has yet to run `loginctl enable-linger {user}`"
    # It waits for a manager that has only just been started. Old ones lack that option.
    asking = _systemctl("user", "is-system-running")
    if not (_answer(*asking, "--wait") or _answer(*asking)):
        return "your own systemd does not answer"
    return ""


def _install_units(
    home: StateDirectory, daemons: list[str], manager: systemd_units.Manager
) -> None:
    # PATH, for the daemons to find the same criu, nvidia-smi and sendmail as from this shell.
    variables = {"TORSION_HOME": home.path, "PATH": os.environ.get("PATH", os.defpath)}
    systemd_run = shutil.which("systemd-run") or "systemd-run"
    for daemon in daemons:
        path, command = _unit_path(home, daemon, manager), command_wrappers.command_line(daemon)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        text = systemd_units.text_of(
            home,
            daemon,
            manager,
            command,
            variables,
            systemd_run=systemd_run,
            host=host_name(),
            accepted=scope_options,
        )
        state_directory_setup.write_whole(path, os.fsencode(text), 0o644)
    _insist(*_systemctl(manager, "enable", *(systemd_units.name_of(home, it) for it in daemons)))


def scope_options(wanted: list[str]) -> list[str]:
    if not (accepted := accepted_by_systemd_run(wanted)):
        remedy = "have cron or your boot scripts run `torsion up`"
        raise PbsError(1, "cannot start at boot: `systemd-run --scope` does not work here", remedy)
    if not any(option.startswith("--property=Before=") for option in accepted):
        fact = "this systemd is too old to stop pbs_mom before its jobs at shutdown"
        say("torsion", f"warning: {fact}; to save jobs with -c shutdown, run `torsion down` first")
    return accepted


def _unit_path(home: StateDirectory, daemon: str, manager: str) -> str:
    folder = "/etc" if manager == "system" else os.path.expanduser("~/.config")
    return f"{folder}/systemd/{manager}/{systemd_units.name_of(home, daemon)}"


def _systemctl(manager: str, *words: str) -> list[str]:
    if manager == "system":
        return ["systemctl", *words]
    return [*_as_own_user(), "systemctl", "--user", *words]


def _as_own_user() -> list[str]:
    # After su, or from cron, the variable is missing or is another user's.
    return ["env", f"XDG_RUNTIME_DIR=/run/user/{os.geteuid()}"]


def _cron_mark(home: StateDirectory) -> str:
    return f" # {systemd_units.name_of(home, 'home').removesuffix('.service')}"


def _cron_line(home: StateDirectory) -> str:
    def line(*variables: str) -> str:
        words = [
            "env",
            f"TORSION_HOME={home.path}",
            *variables,
            *command_wrappers.command_line("torsion"),
        ]
        return f"@reboot {shlex.join(words)} up >/dev/null{_cron_mark(home)}"

    def fits(text: str) -> bool:
        return len(os.fsencode(text)) < _LONGEST_CRON_LINE and not {"%", "\n"} & set(text)

    if fits(whole := line(f"PATH={os.environ.get('PATH', os.defpath)}")):
        return f"{whole}\n"
    if not fits(line()):
        raise PbsError(1, "this is too long for cron, or has a % or a line break", line())
    say(
        "torsion", "warning: your PATH is too long for cron, or has a %; the daemons get cron's own"
    )
    return f"{line()}\n"


def _edit_crontab(home: StateDirectory, line: str) -> None:
    listing = _run("crontab", "-l")
    if listing.returncode and "no crontab" not in listing.stderr:
        raise PbsError(1, "cannot read your crontab", listing.stderr.strip())
    kept = (it for it in listing.stdout.splitlines() if not it.endswith(_cron_mark(home)))
    _insist("crontab", "-", text="".join(f"{it}\n" for it in kept) + line)


def _answer(*words: str) -> str:
    """Empty if the program is missing, or has none."""
    try:
        return _run(*words).stdout.strip()
    except PbsError:
        return ""


def _insist(*words: str, text: str = "") -> None:
    if (result := _run(*words, text=text)).returncode:
        raise PbsError(1, f"`{shlex.join(words)}` failed", result.stderr.strip())


def _run(*words: str, text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            env=os.environ | {"LC_ALL": "C"},
            timeout=_ANSWER_WITHIN_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PbsError(1, f"cannot run {words[0]}", str(error)) from None
