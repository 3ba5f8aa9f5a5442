"""Resolving a PostgreSQL URL to addresses, and deciding which of them need encryption."""

from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from itertools import cycle
from typing import Any, NamedTuple
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict, make_conninfo

from torsion.pbs.escaping import one_line
from torsion.store.interface import StoreError

# The connection parameters that apply unless the URL sets them.
_DEFAULTS = {
    "application_name": "torsion",
    "connect_timeout": "2",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "tcp_user_timeout": "4000",
}
_UNENCRYPTED_SSL_MODES = ("disable", "allow", "prefer")
ENCRYPTION_ADVICE = (
    "a connection to another host must be encrypted, because it carries the CA's key and users'"
    " variables: set up SSL in PostgreSQL, or add sslmode=disable to the URL to allow an"
    " unencrypted connection"
)


class Address(NamedTuple):
    """One address of one database host."""

    parameters: dict[str, Any]  # The parameters with which libpq connects to this address.
    forces_encryption: bool  # Torsion requires encryption here, although libpq would not.

    @property
    def name(self) -> str:
        host = self.parameters.get("host") or self.parameters.get("hostaddr") or "localhost"
        return f"{host}:{self.parameters.get('port') or 5432}"


def title_of(url: str) -> str:
    """Returns the URL as messages show it, with only its hosts, ports and database."""
    parameters = _parse_url(url)
    hosts = (parameters.get("host") or parameters.get("hostaddr", "")).split(",")
    ports = parameters.get("port", "").split(",")
    endpoints = []
    # A single port applies to every host.
    for host, port in zip(hosts, cycle(ports), strict=False):
        name = f"[{host}]" if ":" in host else quote(host)
        endpoints.append(f"{name}:{port}" if port else name)
    return one_line(f"postgresql://{','.join(endpoints)}/{parameters.get('dbname', '')}")


def addresses_of(url: str) -> list[Address]:
    """Resolves the URL's hosts in order. Raises psycopg.Error if none of them has an address."""
    from_url = _parse_url(url)
    effective = _effective_parameters(from_url)
    endpoints = {key: effective[key] for key in ("host", "hostaddr", "port") if key in effective}
    # Only the URL itself can allow an unencrypted connection. A mode from the environment or from
    # a service file stays in force only if it requires encryption.
    has_lax_default = (
        "sslmode" not in from_url and effective.get("sslmode") in _UNENCRYPTED_SSL_MODES
    )
    try:
        attempts = conninfo_attempts(_DEFAULTS | from_url | endpoints)
    except UnicodeError:
        raise psycopg.OperationalError("the URL has an invalid host name") from None
    addresses = []
    for parameters in attempts:
        forces_encryption = has_lax_default and not _is_local(parameters)
        if forces_encryption:
            # In this mode libpq also accepts GSSAPI encryption. It sends no password unencrypted.
            parameters["sslmode"] = "require"
        addresses.append(Address(parameters, forces_encryption))
    return addresses


def _effective_parameters(from_url: dict[str, Any]) -> dict[str, str]:
    """Adds the parameters that libpq takes from a service file, PG* variables and its defaults.

    libpq reveals those only for a connection. This function therefore starts a connection with an
    invalid option, which fails before it opens a socket.
    """
    invalid = make_conninfo("", **from_url | {"target_session_attrs": "invalid"})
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
    """Returns whether the connection goes to a Unix socket or to a loopback address.

    The resolved address decides, because a name can resolve to any address.
    """
    host = parameters.get("host") or ""
    if not parameters.get("hostaddr") and (not host or host.startswith(("/", "@"))):
        return True
    with suppress(ValueError):
        address = ip_address(parameters.get("hostaddr") or host)
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            return address.ipv4_mapped.is_loopback
        return address.is_loopback
    return False


def _parse_url(url: str) -> dict[str, Any]:
    try:
        if url.startswith(("postgresql://", "postgres://")):
            return conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        pass  # psycopg's own message could quote the password.
    raise StoreError("the store's URL is not such as postgresql://USER:PASSWORD@HOST/DATABASE")
