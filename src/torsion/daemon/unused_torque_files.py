"""TORQUE's configuration files, left in a home where nothing reads them."""

import os

from torsion.pbs.migration.torque_cfg import SUBMIT_FILTER, parse_site_config
from torsion.state_directory import StateDirectory

_FILES = {
    "server_priv/nodes": "`torsion import` reads it once; a node joins with `torsion join`,"
    " and is set up with `qmgr -c 'set node NAME np = N, properties = ...'`",
    "mom_priv/config": "`torsion import` reads it once; `torsion join` names the server, and qmgr"
    " sets usecp, tmpdir, prologalarm, node_check_script and the like, on the server or on a node",
    "server_priv/mom_hierarchy": "each node talks to the server directly",
    "server_priv/serverdb": "give `torsion import` the output of the old server's `print server`",
    "server_name": "`torsion join` names the server",
    "pbs_environment": "jobs get their variables from the login shell",
}


def notices(home: StateDirectory) -> list[str]:
    found = [
        f"{home.path}/{name} is not read: {instead}"
        for name, instead in _FILES.items()
        if os.path.exists(f"{home.path}/{name}")
    ]
    path = f"{home.path}/torque.cfg"
    try:
        with open(path, "rb") as file:
            unread = parse_site_config(file.read()).keys() - {SUBMIT_FILTER}
    except OSError:
        return found
    instead = f"only {SUBMIT_FILTER} is read there; qmgr has the settings"
    return found + [f"{name} in {path} has no effect: {instead}" for name in sorted(unread)]
