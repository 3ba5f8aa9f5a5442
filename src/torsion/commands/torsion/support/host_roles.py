"""What `torsion init` and `torsion join` share: giving this host a role in a shared cluster."""

import os
import sys
from contextlib import closing

from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.support.messages import warn
from torsion.daemon import durable_files, listen_addresses, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.protocol.addresses import format_address, parse_address
from torsion.state_directory import SYSTEM_STATE_DIRECTORY, StateDirectory


def shared_state_directory() -> StateDirectory:
    """The state directory for a shared cluster. Root's default is the system's directory."""
    if os.geteuid() == 0 and not os.environ.get("TORSION_HOME"):
        return StateDirectory(SYSTEM_STATE_DIRECTORY)
    return StateDirectory.find()


def claim_for_role(state_dir: StateDirectory, role: str) -> None:
    """Creates or claims the state directory, unless what it holds rules out the role."""
    roles = state_dir.roles()
    if not roles and (os.path.exists(state_dir.store) or os.path.exists(state_dir.journal)):
        remedy = "set TORSION_HOME to an empty directory"
        raise PbsError(1, f"{state_dir.path} holds a personal cluster", remedy)
    if role == "server" and roles and role not in roles:
        remedy = "give the server an empty directory"
        raise PbsError(1, f"{state_dir.path} has joined a cluster", remedy)
    # Every user must be able to enter any parent directories that this creates.
    umask = os.umask(0o022)
    state_directory_setup.claim(state_dir)
    os.umask(umask)


def record_role(state_dir: StateDirectory, role: str) -> None:
    """Adds the role to the state directory, and warns if other users cannot use this host."""
    state_directory_setup.add_role(state_dir, role)
    if os.geteuid() != 0:
        warn("without root, this host can serve only your own jobs")
        return
    for path in (state_dir.path, sys.executable, os.path.dirname(__file__)):
        if closed_directory := state_directory_setup.closed_ancestor(path):
            warn(f"users need {path}, but may not enter {closed_directory}")


def set_listen_address(state_dir: StateDirectory, address: str) -> str:
    """Checks that the server can listen at the address, and stores the address.

    It returns the stored address, in which a port of 0 has become a free port. If the address
    changes, a running server is stopped.
    """
    if "server" in state_dir.roles() and listen_addresses.stored_address(state_dir) == address:
        return address
    process_control.stop(process_control.server_of(state_dir))
    host, _ = parse_address(address)
    with closing(listen_addresses.listen(address, must_exist=True)) as listener:
        address = format_address(host, listener.getsockname()[1])
    durable_files.write_whole(state_dir.listen_file, f"{address}\n".encode())
    return address
