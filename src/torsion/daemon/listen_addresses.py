"""Where a shared cluster's server listens, and where it tells hosts to find it.

A name is only ever advertised. The server looks up none, and listens on all its addresses.
"""

import ipaddress
import socket

import psutil

from torsion.pbs.errors import PbsError
from torsion.protocol.addresses import format_address, parse_address
from torsion.state_directory import StateDirectory, host_name

# IP_FREEBIND, so that the server can start before its network does.
_BIND_TO_ABSENT_ADDRESS = 15


def stored_address(home: StateDirectory) -> str:
    with open(home.listen_file) as file:
        return file.read().strip()


def listen(address: str, *, must_exist: bool = False) -> socket.socket:
    try:
        host, port = parse_address(address)
        literal = _literal(host)
        both = literal is None or literal.version == 6
        both = both and (literal is not None or socket.has_dualstack_ipv6())
        listener = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_IP, _BIND_TO_ABSENT_ADDRESS, not must_exist)
        if both:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((str(literal or ""), port))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        raise PbsError(1, f"cannot listen on {address}", cause or str(error)) from None
    listener.listen(4096)
    listener.setblocking(False)
    return listener


def advertised(address: str) -> list[str]:
    host, port = parse_address(address)
    literal = _literal(host)
    if literal and not literal.is_unspecified:
        return [format_address(str(literal), port)]
    families = [socket.AF_INET, *([] if literal and literal.version == 4 else [socket.AF_INET6])]
    own = [
        ipaddress.ip_address(entry.address.partition("%")[0])
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in families
    ]
    reachable = [str(it) for it in own if not (it.is_loopback or it.is_link_local)]
    name = host if host and not literal else host_name()
    return [format_address(it, port) for it in (*(reachable or ["127.0.0.1"]), name)]


def _literal(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None
