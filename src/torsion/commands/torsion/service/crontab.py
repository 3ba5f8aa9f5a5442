"""The line in a user's crontab that runs `torsion up` at boot, where systemd cannot do so."""

import os
import shlex

from torsion.commands.torsion.service import programs, systemd_units
from torsion.commands.torsion.support.messages import warn
from torsion.daemon import command_wrappers
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

_MAX_LINE_BYTES = 990


def add_boot_line(state_dir: StateDirectory) -> None:
    _replace_boot_line(state_dir, f"{_boot_line(state_dir)}\n")


def remove_boot_line(state_dir: StateDirectory) -> None:
    _replace_boot_line(state_dir, "")


def _replace_boot_line(state_dir: StateDirectory, new_text: str) -> None:
    listing = programs.run("crontab", "-l")
    if listing.returncode and "no crontab" not in listing.stderr:
        raise PbsError(1, "cannot read your crontab", listing.stderr.strip())
    marker = _marker(state_dir)
    other_lines = [f"{line}\n" for line in listing.stdout.splitlines() if not line.endswith(marker)]
    programs.run_checked("crontab", "-", input_text="".join(other_lines) + new_text)


def _marker(state_dir: StateDirectory) -> str:
    """The comment that marks this state directory's line. Existing crontabs rely on its form."""
    return f" # {systemd_units.unit_name(state_dir, 'home').removesuffix('.service')}"


def _boot_line(state_dir: StateDirectory) -> str:
    """The line passes on this shell's PATH, if cron can take it."""
    line = _line_with_variables(state_dir, [f"PATH={os.environ.get('PATH', os.defpath)}"])
    if _suits_cron(line):
        return line
    line = _line_with_variables(state_dir, [])
    if not _suits_cron(line):
        raise PbsError(1, "this is too long for cron, or has a % or a line break", line)
    warn("your PATH is too long for cron, or has a %; the daemons get cron's own")
    return line


def _line_with_variables(state_dir: StateDirectory, variables: list[str]) -> str:
    torsion = command_wrappers.command_line("torsion")
    words = ["env", f"TORSION_HOME={state_dir.path}", *variables, *torsion]
    return f"@reboot {shlex.join(words)} up >/dev/null{_marker(state_dir)}"


def _suits_cron(line: str) -> bool:
    return len(os.fsencode(line)) < _MAX_LINE_BYTES and "%" not in line and "\n" not in line
