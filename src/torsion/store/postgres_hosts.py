"""The addresses that a PostgreSQL URL stands for, and which of them need encryption."""

from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from itertools import cycle
from typing import Any, NamedTuple
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict, make_conninfo

from torsion.pbs.escaping import one_line
from torsion.store.interface import StoreError

# A URL may override these.
_DEFAULTS = {
    "application_name": "torsion",
    "connect_timeout": "2",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "tcp_user_timeout": "4000",
}
_MAY_BE_PLAIN = ("disable", "allow", "prefer")
PLAIN_REFUSED = (
    "a link to another host must be encrypted, because it carries the authority's key and users'"
    " variables: set up SSL in PostgreSQL, or add sslmode=disable to the URL to allow a plain link"
)


class Address(NamedTuple):
    parameters: dict[str, Any]  # For libpq. They name one address of one host.
    forces_encryption: bool  # libpq alone would have accepted a plain link.

    @property
    def name(self) -> str:
        host = self.parameters.get("host") or self.parameters.get("hostaddr") or "localhost"
        return f"{host}:{self.parameters.get('port') or 5432}"


def title_of(url: str) -> str:
    parts = _parsed(url)
    hosts = (parts.get("host") or parts.get("hostaddr", "")).split(",")
    places = []
    # One port stands for every host.
    for host, port in zip(hosts, cycle(parts.get("port", "").split(",")), strict=False):
        name = f"[{host}]" if ":" in host else quote(host)
        places.append(f"{name}:{port}" if port else name)
    return one_line(f"postgresql://{','.join(places)}/{parts.get('dbname', '')}")


def addresses_of(url: str) -> list[Address]:
    """Looks the hosts up, in the URL's order. Raises psycopg.Error if it finds none."""
    written = _parsed(url)
    effective = _effective(written)
    places = {key: effective[key] for key in ("host", "hostaddr", "port") if key in effective}
    # Only the URL can allow a plain link, and a stricter mode from elsewhere stays in force.
    could_be_plain = "sslmode" not in written and effective.get("sslmode") in _MAY_BE_PLAIN
    try:
        attempts = conninfo_attempts(_DEFAULTS | written | places)
    except UnicodeError:
        raise psycopg.OperationalError("that is not a host's name") from None
    addresses = []
    for parameters in attempts:
        forces_encryption = could_be_plain and not _is_local(parameters)
        if forces_encryption:
            # libpq takes GSSAPI encryption in place of SSL, and sends no password without either.
            parameters["sslmode"] = "require"
        addresses.append(Address(parameters, forces_encryption))
    return addresses


def _effective(written: dict[str, Any]) -> dict[str, str]:
    """Adds what libpq takes from a service file, from PG* variables and from its defaults.

    It tells that only of a connection, so this starts one that fails before it opens a socket.
    """
    invalid = make_conninfo("", **written | {"target_session_attrs": "invalid"})
    connection = psycopg.pq.PGconn.connect_start(invalid.encode())
    try:
        options = [option for option in connection.info if option.val is not None]
        if not options:
            raise psycopg.OperationalError(connection.error_message.decode(errors="replace"))
        return {
            option.keyword.decode(): (option.val or b"").decode(errors="replace")
            for option in options
        }
    finally:
        connection.finish()


def _is_local(parameters: dict[str, Any]) -> bool:
    """Judges by the address that is dialled, because a name can stand for any."""
    host = parameters.get("host") or ""
    if not parameters.get("hostaddr") and (not host or host.startswith(("/", "@"))):
        return True
    with suppress(ValueError):
        address = ip_address(parameters.get("hostaddr") or host)
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            return address.ipv4_mapped.is_loopback
        return address.is_loopback
    return False


def _parsed(url: str) -> dict[str, Any]:
    try:
        if url.startswith(("postgresql://", "postgres://")):
            return conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        pass  # Its words could repeat the password.
    raise StoreError("the store's URL is not such as postgresql://USER:PASSWORD@HOST/DATABASE")
