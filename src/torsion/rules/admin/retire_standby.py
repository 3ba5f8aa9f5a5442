"""Retiring a standby server, so that the cluster's hosts stop accepting it as their server."""

from msgspec.structs import replace

from torsion.model.settings import RetiredServer
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.api_types import ServerHost
from torsion.protocol.replies import Done
from torsion.protocol.requests import RetireStandby
from torsion.rules import permissions
from torsion.rules.events import Caller, LogNotice
from torsion.rules.nodes import node_state
from torsion.rules.state import Cluster


def retire(cluster: Cluster, caller: Caller, request: RetireStandby) -> Done:
    """Retires one standby. The reply's warnings name the hosts that have yet to be told."""
    permissions.require(caller, manager=True)
    standby = _find_standby(cluster, request.name)
    retired = RetiredServer(standby.id, standby.host, tuple(standby.addresses))
    all_retired = (*cluster.server.retired_servers, retired)
    cluster.server = replace(cluster.server, retired_servers=all_retired)
    cluster.changes.server = cluster.server
    cluster.note_settings_changed()
    remaining = [server for server in cluster.servers if server is not standby]
    node_state.note_servers(cluster, remaining)
    for host in cluster.hosts.values():
        node_state.configure(cluster, host)
    title = _title(standby)
    cluster.effects.append(LogNotice(f"the standby {title} was retired by {caller.title}"))
    absent = [name for name, host in cluster.hosts.items() if host.record.key and not host.ready]
    return Done(results=[title], warnings=sorted(absent))


def _find_standby(cluster: Cluster, name: str) -> ServerHost:
    """Returns the one standby that has this id, host name or address. Raises PbsError."""
    found = [server for server in cluster.servers if _is_named(server, name)]
    if len(found) == 1 and not found[0].leads:
        return found[0]
    name = one_line(name)
    if len(found) > 1:
        cause = f"{name} could be {' or '.join(map(_title, found))}; give its id"
    elif found:
        cause = f"{name} leads; first stop it with `torsion down`, so that a standby takes over"
    elif any(_is_named(server, name) for server in cluster.server.retired_servers):
        cause = f"{name} is retired already"
    else:
        standbys = [_title(server) for server in cluster.servers if not server.leads]
        others = f"the standbys are {', '.join(standbys)}" if standbys else "this cluster has none"
        cause = f"there is no standby server {name!r}; {others}"
    raise errors.refusal(errors.BAD_REQUEST, cause)


def _is_named(server: ServerHost | RetiredServer, name: str) -> bool:
    return name in (server.id, server.host, *server.addresses)


def _title(server: ServerHost) -> str:
    return f"{server.host} ({server.addresses[0]}, id {server.id})"
