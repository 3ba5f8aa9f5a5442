"""What systemd-logind does to a user's jobs when that user logs out."""

import glob
import os
import re
from contextlib import suppress

# In order of precedence.
_FOLDERS = ("/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd")
_REMOVE_IPC = re.compile(r"(?m)^[ \t]*(#?)RemoveIPC[ \t]*=[ \t]*(\w+)")
_TRUE = ("1", "yes", "y", "true", "t", "on")


def removes_ipc(root: str = "") -> bool:
    """Whether it deletes their shared memory. From its files, because asking it could hang."""
    folders = [root + folder for folder in _FOLDERS]
    main = [path for folder in folders if os.path.exists(path := f"{folder}/logind.conf")][:1]
    drop_ins = {
        os.path.basename(path): path
        for folder in reversed(folders)
        for path in glob.glob(f"{glob.escape(folder)}/logind.conf.d/*.conf")
    }
    # Distributions differ in the default, which the main file shows as a comment.
    default, chosen = True, None
    for path in (*main, *(drop_ins[name] for name in sorted(drop_ins))):
        with suppress(OSError), open(path, errors="replace") as file:
            for comment, value in _REMOVE_IPC.findall(file.read()):
                if not comment:
                    chosen = value.lower() in _TRUE
                elif path in main:
                    default = value.lower() in _TRUE
    if chosen is None:
        return default and os.path.isdir(f"{root}/run/systemd/system")
    return chosen
