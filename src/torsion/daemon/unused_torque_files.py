"""Notices about TORQUE configuration files in the state directory that Torsion does not read."""

import os

from torsion.pbs.migration.torque_cfg import SUBMIT_FILTER, parse_site_config
from torsion.state_directory import StateDirectory

# What to use instead of each file.
_ADVICE = {
    "server_priv/nodes": "`torsion import` reads it once; a node joins with `torsion join`,"
    " and is set up with `qmgr -c 'set node NAME np = N, properties = ...'`",
    "mom_priv/config": "`torsion import` reads it once; `torsion join` names the server, and qmgr"
    " sets usecp, tmpdir, prologalarm, node_check_script and the like, on the server or on a node",
    "server_priv/mom_hierarchy": "each node talks to the server directly",
    "server_priv/serverdb": "give `torsion import` the output of the old server's `print server`",
    "server_name": "`torsion join` names the server",
    "pbs_environment": "jobs get their variables from the login shell",
}


def notices(state_dir: StateDirectory) -> list[str]:
    """Returns a line for each unread file, and for each unread setting in torque.cfg."""
    file_notices = [
        f"{state_dir.path}/{name} is not read: {advice}"
        for name, advice in _ADVICE.items()
        if os.path.exists(f"{state_dir.path}/{name}")
    ]
    return file_notices + _setting_notices(f"{state_dir.path}/torque.cfg")


def _setting_notices(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            unread = parse_site_config(file.read()).keys() - {SUBMIT_FILTER}
    except OSError:
        return []
    advice = f"only {SUBMIT_FILTER} is read there; qmgr has the settings"
    return [f"{name} in {path} has no effect: {advice}" for name in sorted(unread)]
