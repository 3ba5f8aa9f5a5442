"""The host in an option such as `-o HOST:PATH`, which may be written with its domain or without."""

import _socket

from torsion.state_directory import host_name


def known_as(name: str) -> str:
    """Empty for this host. A domain is dropped only if the name means the same without it."""
    own = host_name().lower()
    short = name.partition(".")[0]
    if name.lower() in ("localhost", "localhost.localdomain", own, own.partition(".")[0]):
        return ""
    if short == name or short.isdigit():
        return name
    is_like_own = short.lower() == own.partition(".")[0]
    names, addresses = _look_up(short)
    if name.lower() not in names:
        found = _look_up(name)[1]
        # Many systems give their own short name a loopback address, unlike the long one.
        if not (addresses & found or (is_like_own and any(map(_is_here, found)))):
            return name
    return "" if is_like_own else short


def _look_up(name: str) -> tuple[set[str], set[str]]:
    """All its names and addresses, as this host's resolver has them."""
    try:
        canonical, aliases, addresses = _socket.gethostbyname_ex(name)
    except (OSError, ValueError, TypeError):
        return set(), set()
    return {each.lower() for each in (canonical, *aliases)}, set(addresses)


def _is_here(address: str) -> bool:
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        probe.bind((address, 0))
    except OSError:
        return False
    finally:
        probe.close()
    return True
