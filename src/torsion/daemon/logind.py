"""Reading systemd-logind's RemoveIPC setting, which harms a user's jobs when that user logs out."""

import glob
import os
import re
from contextlib import suppress

# These are in order of precedence.
_CONFIG_DIRECTORIES = ("/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd")
_REMOVE_IPC = re.compile(r"(?m)^[ \t]*(#?)RemoveIPC[ \t]*=[ \t]*(\w+)")
_TRUE_WORDS = ("1", "yes", "y", "true", "t", "on")


def removes_ipc(root: str = "") -> bool:
    """Returns whether logind deletes a user's shared memory when the user logs out.

    The answer comes from logind's configuration files, because asking logind itself could hang.
    """
    directories = [root + directory for directory in _CONFIG_DIRECTORIES]
    main_file = _main_file(directories)
    paths = _drop_in_files(directories)
    if main_file:
        paths.insert(0, main_file)
    # Distributions differ in the default, which the main file shows as a comment.
    default = True
    configured = None
    for path in paths:
        with suppress(OSError), open(path, errors="replace") as file:
            for is_comment, value in _REMOVE_IPC.findall(file.read()):
                if not is_comment:
                    configured = value.lower() in _TRUE_WORDS
                elif path == main_file:
                    default = value.lower() in _TRUE_WORDS
    if configured is not None:
        return configured
    systemd_is_running = os.path.isdir(f"{root}/run/systemd/system")
    return default and systemd_is_running


def _main_file(directories: list[str]) -> str | None:
    paths = (f"{directory}/logind.conf" for directory in directories)
    return next(filter(os.path.exists, paths), None)


def _drop_in_files(directories: list[str]) -> list[str]:
    """Returns the drop-in files in the order in which they apply. Each name counts only once."""
    by_name = {}
    for directory in reversed(directories):
        for path in glob.glob(f"{glob.escape(directory)}/logind.conf.d/*.conf"):
            by_name[os.path.basename(path)] = path
    return [by_name[name] for name in sorted(by_name)]
