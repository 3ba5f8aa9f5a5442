"""The address on which a shared cluster's server listens, and those that it advertises to hosts.

The server never resolves a host name. Given a name, it listens on all of its addresses, and only
advertises the name.
"""

import ipaddress
import socket

import psutil

from torsion.pbs.errors import PbsError
from torsion.protocol.addresses import format_address, parse_address
from torsion.state_directory import StateDirectory, host_name

# This option allows binding to an absent address, so the server can start before its network does.
_IP_FREEBIND = 15
_BACKLOG = 4096


def stored_address(state_dir: StateDirectory) -> str:
    """Returns the HOST:PORT that was given with `--listen`."""
    with open(state_dir.listen_file) as file:
        return file.read().strip()


def listen(address: str, *, must_exist: bool = False) -> socket.socket:
    """Returns a listening socket. With `must_exist`, this host must have the address already."""
    try:
        host, port = parse_address(address)
        ip = _parse_ip(host)
        is_dual_stack = socket.has_dualstack_ipv6() if ip is None else ip.version == 6
        listener = socket.socket(socket.AF_INET6 if is_dual_stack else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, not must_exist)
        if is_dual_stack:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((str(ip or ""), port))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        raise PbsError(1, f"cannot listen on {address}", cause or str(error)) from None
    listener.listen(_BACKLOG)
    listener.setblocking(False)
    return listener


def advertised(address: str) -> list[str]:
    """Returns the addresses at which other hosts can reach a server that listens on `address`."""
    host, port = parse_address(address)
    ip = _parse_ip(host)
    if ip and not ip.is_unspecified:
        return [format_address(str(ip), port)]
    families = [socket.AF_INET]
    if ip is None or ip.version == 6:
        families.append(socket.AF_INET6)
    hosts = _external_ips(families) or ["127.0.0.1"]
    hosts.append(host if host and not ip else host_name())
    return [format_address(name, port) for name in hosts]


def _external_ips(families: list[socket.AddressFamily]) -> list[str]:
    """Returns this host's IP addresses, without loopback and link-local ones."""
    external = []
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family in families:
                ip = ipaddress.ip_address(entry.address.partition("%")[0])
                if not (ip.is_loopback or ip.is_link_local):
                    external.append(str(ip))
    return external


def _parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns None if `host` is a name other than "localhost"."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None
