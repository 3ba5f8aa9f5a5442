"""What a host reports about itself when `torsion doctor` asks through the server."""

from torsion.daemon import logind, own_user, state_directory_setup
from torsion.state_directory import StateDirectory

REMOVES_IPC = "RemoveIPC=yes"


def lines(state_dir: StateDirectory, level: int) -> list[str]:
    """Returns a disk space warning, which may be empty, and then NAME:UID for each local user.

    REMOVES_IPC follows if it applies, but only for a doctor that asks for level 1.
    """
    report = [state_directory_setup.why_short_of_space(state_dir)]
    report += [f"{name}:{uid}" for name, uid in own_user.local_users().items()]
    if level and "node" in state_dir.roles() and logind.removes_ipc():
        report.append(REMOVES_IPC)
    return report
