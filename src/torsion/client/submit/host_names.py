"""The host in an option such as `-o HOST:PATH`, which may be written with its domain or without."""

import _socket

from torsion.state_directory import host_name


def known_as(name: str) -> str:
    """Returns the name to send to the server, which is empty for this host.

    A domain is dropped only if the name means the same host without it.
    """
    own_name = host_name().lower()
    own_short_name = own_name.partition(".")[0]
    if name.lower() in ("localhost", "localhost.localdomain", own_name, own_short_name):
        return ""
    short_name = name.partition(".")[0]
    if short_name == name or short_name.isdigit():
        return name
    may_be_this_host = short_name.lower() == own_short_name
    if not _is_same_host(name, short_name, may_be_this_host=may_be_this_host):
        return name
    return "" if may_be_this_host else short_name


def _is_same_host(long_name: str, short_name: str, *, may_be_this_host: bool) -> bool:
    aliases, short_addresses = _look_up(short_name)
    if long_name.lower() in aliases:
        return True
    _, long_addresses = _look_up(long_name)
    if short_addresses & long_addresses:
        return True
    # Many systems give their own short name a loopback address, unlike the long one.
    return may_be_this_host and any(map(_is_own_address, long_addresses))


def _look_up(name: str) -> tuple[set[str], set[str]]:
    """Returns all of a host's names and addresses, as this host's resolver has them."""
    try:
        canonical, aliases, addresses = _socket.gethostbyname_ex(name)
    except (OSError, ValueError, TypeError):
        return set(), set()
    return {alias.lower() for alias in (canonical, *aliases)}, set(addresses)


def _is_own_address(address: str) -> bool:
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        probe.bind((address, 0))
    except OSError:
        return False
    finally:
        probe.close()
    return True
