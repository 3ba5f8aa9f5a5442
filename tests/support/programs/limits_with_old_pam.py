"""Takes alice's limits as if PAM lacked `pam_start_confdir`, and prints the one on open files."""

import ctypes
import resource

from torsion.system import switch_user


class OldLibrary(ctypes.CDLL):
    def __getattr__(self, name):
        return super().__getattr__(name.replace("pam_start_confdir", "missing"))


ctypes.CDLL = OldLibrary
switch_user.apply_pam_limits("alice", "/nowhere", to_run_job=True)
print(resource.getrlimit(resource.RLIMIT_NOFILE))
