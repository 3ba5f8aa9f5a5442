"""`torsion status`."""

import json
import os
import re
from contextlib import closing

from torsion.client.session import Session
from torsion.commands.torsion.service import autostart, process_control
from torsion.commands.torsion.service.server_probe import ANSWER_WITHIN_S, Hosts, describe_hosts
from torsion.daemon import pid_lock, state_directory_setup, unused_torque_files
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.state_directory import StateDirectory
from torsion.store import backup_directory

NOT_ALL_UP = 3
_MOST_NODES_SHOWN = 20


def status(home: StateDirectory) -> int:
    if home.owning_host() is None:
        if os.path.exists(home.store):
            print(f"Of the cluster in {home.path}, only the store is left. `torsion up` uses it.")
        else:
            print(f"There is no cluster in {home.path}. Start one with `torsion up`.")
        return NOT_ALL_UP
    visitor = bool(home.roles()) and os.stat(home.host_file).st_uid != os.geteuid()
    if not visitor:
        state_directory_setup.check_ownership(home)
    print(f"{'home':12}{home.path}")
    pids = {
        it.name: pid_lock.holder(it.lock)
        for it in ([] if visitor else process_control.held_in(home))
    }
    for name, pid in pids.items():
        print(f"{name:12}" + (f"running, pid {pid}" if pid else "stopped"))
    if "pbs_server" in pids:
        if fault := process_control.store_fault_of(process_control.server_of(home)):
            print(f"{'store':12}{fault}")
        if newest := backup_directory.describe_newest(home):
            print(f"{'backup':12}{newest}")
    if arrangement := autostart.arrangement_of(home):
        print(f"{'at boot':12}started by {'cron' if arrangement == 'cron' else 'systemd'}")
    try:
        hosts = describe_hosts(home)
        with closing(Session(home, 0, ANSWER_WITHIN_S, detours=False)) as session:
            servers = session.ask({"type": "inquire", "topic": "servers"})["lines"]
            reply = session.ask({"type": "describe", "kind": "server"})
    except PbsError as error:
        cause = re.sub(r"^gave up after \d+ s; |; see `torsion status`$", "", error.cause)
        if pids.get("pbs_server") and cause.startswith("pbs_server is not running"):
            cause = "it is reading its store"
        if pids.get(home.front_daemon(), True):
            print(f"{'server':12}not answering: {cause}")
        return NOT_ALL_UP
    for it in map(json.loads, servers):
        state = "leads" if it["leads"] else "stands by" if it["silent_s"] < 5 else "is silent"
        print(f"{'server':12}{it['host']}, {it['addresses'][0]}, {state}")
    _show_hosts(hosts)
    counts = (
        it.split(":") for it in dict(reply["objects"][0]["attributes"])["state_count"].split()
    )
    summary = ", ".join(f"{count} {state.lower()}" for state, count in counts if count != "0")
    print(f"{'jobs':12}{summary or 'none'}")
    for warning in (*reply["warnings"], *unused_torque_files.notices(home)):
        print(f"{'warning':12}{warning}")
    return 0 if all(pids.values()) else NOT_ALL_UP


def _show_hosts(hosts: Hosts) -> None:
    """Of many, only those that need attention."""
    shown = {
        it: host
        for it, host in hosts.items()
        if len(hosts) <= _MOST_NODES_SHOWN or "comment" in host
    }
    for name, host in shown.items():
        slots = counted(int(host["np"]), "slot") if "np" in host else ""
        state, comment = host["state"], host.get("comment", "")
        if comment.startswith(f"{state} ("):
            comment = comment.removeprefix(f"{state} (").removesuffix(")")
        facts = (name, state, slots, comment)
        print(f"{'node' if slots else 'login host':12}{', '.join(filter(None, facts))}")
    if len(shown) < len(hosts):
        print(f"{'hosts':12}{len(hosts) - len(shown)} are well")
