"""What a host tells `torsion doctor` about itself, when that asks through the server."""

from torsion.daemon import logind, own_user, state_directory_setup
from torsion.state_directory import StateDirectory

REMOVES_IPC = "RemoveIPC=yes"


def lines(home: StateDirectory, level: int) -> list[str]:
    """Why its disk is cramped, then its users. Only a doctor that asks for level 1 gets more."""
    found = [state_directory_setup.why_cramped(home)]
    found += (f"{name}:{uid}" for name, uid in own_user.local_users().items())
    if level and "node" in home.roles() and logind.removes_ipc():
        found.append(REMOVES_IPC)
    return found
