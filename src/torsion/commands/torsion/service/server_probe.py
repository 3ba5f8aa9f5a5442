"""The questions that `torsion up`, `down` and `status` ask of a server that may not be running."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

from torsion.client.session import Session, Unreachable
from torsion.daemon import state_directory_setup
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import GetAttributesDict, RequestDict

_REPLY_TIMEOUT_S = 3.0

# The attributes of nodes and login hosts, by the host's name.
Hosts = dict[str, dict[str, str]]


def ask(state_dir: StateDirectory, request: RequestDict) -> Any:
    """Sends one request on a new connection. It waits for a server that is restarting."""
    with closing(Session(state_dir)) as session:
        return session.ask(request)


def impatient_session(state_dir: StateDirectory) -> Session:
    """A session that tries each request only once, and only on this host's own daemon."""
    return Session(state_dir, 0, _REPLY_TIMEOUT_S, use_peers=False)


def own_name(state_dir: StateDirectory) -> str:
    """This host's name in the cluster."""
    if not state_dir.roles():
        return state_directory_setup.node_name(state_dir)
    from torsion.daemon.cluster_membership import Membership

    return Membership.load(state_dir).name


def fetch_hosts(state_dir: StateDirectory, name: str | None = None) -> Hosts:
    """Returns the named host or all hosts, and raises Unreachable if there is no prompt answer."""
    requests: list[GetAttributesDict]
    if name:
        requests = [{"type": "describe", "kind": "node", "names": [name]}]
    else:
        requests = [{"type": "describe", "kind": "node"}, {"type": "describe", "kind": "login"}]
    hosts = {}
    with closing(impatient_session(state_dir)) as session:
        for request in requests:
            for host in session.ask(request)["objects"]:
                hosts[host["name"]] = dict(host["attributes"])
    return hosts


def try_fetch_hosts(state_dir: StateDirectory, name: str | None = None) -> Hosts | None:
    """Like `fetch_hosts`, but returns None if the server does not answer at once."""
    try:
        return fetch_hosts(state_dir, name)
    except Unreachable:
        return None
    except PbsError as error:
        # A personal cluster's node is unknown until its pbs_mom first connects.
        if error.code == errors.UNKNOWN_NODE[0] and not state_dir.roles():
            return {}
        raise


def running_jobs(state_dir: StateDirectory) -> set[str]:
    """The ids of the jobs that run on this node or, if this host has the server, on any node."""
    try:
        name = None if state_dir.front_daemon() == "pbs_server" else own_name(state_dir)
        hosts = try_fetch_hosts(state_dir, name) or {}
    except PbsError:
        return set()
    job_ids = set()
    for attributes in hosts.values():
        for entry in attributes.get("jobs", "").split(","):
            _slots, slash, job_id = entry.partition("/")
            if slash:
                job_ids.add(job_id)
    return job_ids
