"""`torsion status`: show this host's daemons, and a summary of the cluster."""

import json
import os
import re
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from torsion.commands.torsion.service import autostart, process_control, server_probe
from torsion.daemon import state_directory_setup, unused_torque_files
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.state_directory import StateDirectory
from torsion.store import backup_directory

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import AttributesPageDict

_EXIT_NOT_ALL_UP = 3
_MAX_HOSTS_SHOWN = 20
# A standby that the database has not heard from for this long is shown as silent.
_SILENT_AFTER_S = 5

# The pid of each of this host's daemons, by name. It is None for a daemon that is stopped.
_Pids = dict[str, int | None]


def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    if state_dir.owning_host() is None:
        _report_no_cluster(state_dir)
        return _EXIT_NOT_ALL_UP
    # An ordinary user of a shared cluster may ask the server, but may not look at the daemons.
    is_ordinary_user = state_dir.roles() and os.stat(state_dir.host_file).st_uid != os.geteuid()
    pids: _Pids = {}
    if not is_ordinary_user:
        state_directory_setup.check_ownership(state_dir)
        pids = {daemon.name: daemon.pid() for daemon in process_control.daemons_of(state_dir)}
    _print_this_host(state_dir, pids)
    try:
        hosts = server_probe.fetch_hosts(state_dir)
        with closing(server_probe.impatient_session(state_dir)) as session:
            server_lines = session.ask({"type": "inquire", "topic": "servers"})["lines"]
            reply: AttributesPageDict = session.ask({"type": "describe", "kind": "server"})
    except PbsError as error:
        _print_why_no_answer(state_dir, pids, error)
        return _EXIT_NOT_ALL_UP
    _print_servers(server_lines)
    _print_hosts(hosts)
    _print_job_counts(dict(reply["objects"][0]["attributes"])["state_count"])
    for warning in (*reply["warnings"], *unused_torque_files.notices(state_dir)):
        _print_row("warning", warning)
    return 0 if all(pids.values()) else _EXIT_NOT_ALL_UP


def _print_row(label: str, text: str) -> None:
    print(f"{label:12}{text}")


def _report_no_cluster(state_dir: StateDirectory) -> None:
    if os.path.exists(state_dir.store):
        print(f"Of the cluster in {state_dir.path}, only the store is left. `torsion up` uses it.")
    else:
        print(f"There is no cluster in {state_dir.path}. Start one with `torsion up`.")


def _print_this_host(state_dir: StateDirectory, pids: _Pids) -> None:
    _print_row("directory", state_dir.path)
    for name, pid in pids.items():
        _print_row(name, f"running, pid {pid}" if pid else "stopped")
    if "pbs_server" in pids:
        if fault := process_control.store_fault_of(process_control.server_of(state_dir)):
            _print_row("store", fault)
        if newest_backup := backup_directory.describe_newest(state_dir):
            _print_row("backup", newest_backup)
    if method := autostart.boot_method(state_dir):
        _print_row("at boot", "started by cron" if method == "cron" else "started by systemd")


def _print_why_no_answer(state_dir: StateDirectory, pids: _Pids, error: PbsError) -> None:
    front_daemon = state_dir.front_daemon()
    if front_daemon in pids and not pids[front_daemon]:
        return  # An earlier row says that the daemon is stopped.
    cause = re.sub(r"^gave up after \d+ s; |; see `torsion status`$", "", error.cause)
    if pids.get("pbs_server") and cause.startswith("pbs_server is not running"):
        cause = "it is reading its store"
    _print_row("server", f"not answering: {cause}")


def _print_servers(lines: list[str]) -> None:
    """Prints the servers that share a store on PostgreSQL. Each line is a `ServerHost` as JSON."""
    for server in map(json.loads, lines):
        if server["leads"]:
            state = "leads"
        elif server["silent_s"] < _SILENT_AFTER_S:
            state = "stands by"
        else:
            state = "is silent"
        _print_row("server", f"{server['host']}, {server['addresses'][0]}, {state}")


def _print_hosts(hosts: server_probe.Hosts) -> None:
    """Prints every host or, if there are many, only those that need attention."""
    shown = hosts
    if len(hosts) > _MAX_HOSTS_SHOWN:
        shown = {name: attributes for name, attributes in hosts.items() if "comment" in attributes}
    for name, attributes in shown.items():
        slots = counted(int(attributes["np"]), "slot") if "np" in attributes else ""
        state = attributes["state"]
        comment = attributes.get("comment", "")
        if comment.startswith(f"{state} ("):
            comment = comment.removeprefix(f"{state} (").removesuffix(")")
        facts = filter(None, (name, state, slots, comment))
        _print_row("node" if slots else "login host", ", ".join(facts))
    if len(shown) < len(hosts):
        _print_row("hosts", f"{len(hosts) - len(shown)} are healthy")


def _print_job_counts(state_count: str) -> None:
    """`state_count` is the server's attribute, such as `Queued:3 Running:0`."""
    counts = []
    for word in state_count.split():
        state, count = word.split(":")
        if count != "0":
            counts.append(f"{count} {state.lower()}")
    _print_row("jobs", ", ".join(counts) or "none")
