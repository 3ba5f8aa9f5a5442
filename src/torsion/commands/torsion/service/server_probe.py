"""What `torsion up`, `down` and `status` ask of the server, which may not be there."""

from contextlib import closing
from typing import Any

from torsion.client.session import Session, Unreachable
from torsion.daemon import state_directory_setup
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

ANSWER_WITHIN_S = 3.0

Hosts = dict[str, dict[str, str]]


def ask(home: StateDirectory, request_type: str, **fields: object) -> dict[str, Any]:
    with closing(Session(home)) as session:
        return session.ask({"type": request_type, **fields})


def own_name(home: StateDirectory) -> str:
    if not home.roles():
        return state_directory_setup.node_name(home)
    from torsion.daemon.cluster_membership import Membership

    return Membership.load(home).name


def describe_hosts(home: StateDirectory, name: str | None = None) -> Hosts:
    requests = (
        [{"kind": "node", "names": [name]}] if name else [{"kind": "node"}, {"kind": "login"}]
    )
    with closing(Session(home, 0, ANSWER_WITHIN_S, detours=False)) as session:
        replies = [session.ask({"type": "describe", **request}) for request in requests]
    return {it["name"]: dict(it["attributes"]) for reply in replies for it in reply["objects"]}


def hosts_now(home: StateDirectory, name: str | None = None) -> Hosts | None:
    """None if the server does not answer at once."""
    try:
        return describe_hosts(home, name)
    except Unreachable:
        return None
    except PbsError as error:
        if error.code != errors.UNKNOWN_NODE[0] or home.roles():
            raise
        return {}


def running_jobs(home: StateDirectory) -> set[str]:
    """On any node, if the server is here, and otherwise on this one."""
    try:
        hosts = hosts_now(home, None if home.front_daemon() == "pbs_server" else own_name(home))
    except PbsError:
        return set()
    entries = (
        entry for host in (hosts or {}).values() for entry in host.get("jobs", "").split(",")
    )
    return {entry.partition("/")[2] for entry in entries if "/" in entry}
