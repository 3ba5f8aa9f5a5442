"""`torsion web` and `torsion api-token`."""

import ipaddress
import os
import re
import signal
import socket
import ssl
import time
from argparse import Namespace
from contextlib import suppress

import psutil
from msgspec.structs import asdict

from torsion.client.api import Client
from torsion.commands.common.tables import Column, print_table
from torsion.pbs.errors import PbsError, UsageError
from torsion.protocol.addresses import format_address
from torsion.state_directory import StateDirectory, host_name
from torsion.web.sessions import Sessions, api_token_id

_DAY_S = 24 * 3600
_TOKENS = (
    *(Column(key, key.upper()) for key in ("id", "user", "host")),
    Column("expires_at", "EXPIRES", lambda at: time.strftime("%Y-%m-%d %H:%M", time.localtime(at))),
    Column("label", "LABEL"),
)


def api_token(arguments: Namespace) -> int:
    client, managing = Client(), arguments.list or arguments.revoke is not None
    if managing and (arguments.expires or arguments.label is not None):
        raise UsageError("--list and --revoke go with no other option")
    if arguments.list:
        print_table(_TOKENS, map(asdict, client.tokens()))
    elif managing:
        client.revoke_token(api_token_id(arguments.revoke) or arguments.revoke)
    else:
        print(client.make_token(arguments.expires or 30 * _DAY_S, arguments.label or ""))
    return 0


def web(arguments: Namespace) -> int:
    try:
        from torsion.web import app
    except ModuleNotFoundError as error:
        cause = "install Torsion with the extra `web`: pip install 'torsion[web]'"
        raise PbsError(1, f"torsion web needs {error.name}", cause) from None
    _check_certificate(arguments.cert, arguments.key)
    listener = _listen(arguments.host, arguments.port)
    address, port = listener.getsockname()[:2]
    bound = ipaddress.ip_address(address)
    if not (bound.is_loopback or arguments.cert or arguments.plain_http):
        cause = "give --cert and --key, or --plain-http behind a proxy that has TLS"
        raise UsageError("tokens would cross the network in the clear", cause)
    place = format_address(host_name() if bound.is_unspecified else arguments.host, port)
    link = f"{'https' if arguments.cert else 'http'}://{place}/"
    home, sessions = StateDirectory.find(), Sessions()
    token = "" if arguments.no_link else _make_link_token(home, link)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if token:
            print(f"Open {link}#token={sessions.begin(token)} to sign in.", flush=True)
        else:
            print(f"Serving {link}", flush=True)
        open_metrics = arguments.metrics == "open" if arguments.metrics else bound.is_loopback
        with suppress(KeyboardInterrupt):
            app.serve(
                home, listener, arguments.cert, arguments.key, sessions, open_metrics=open_metrics
            )
    finally:
        if token:
            with suppress(PbsError):
                Client(home.path, patience_s=0).revoke_token(token)
    return 0


def _make_link_token(home: StateDirectory, link: str) -> str:
    """Also revokes those that killed processes left, which would use up the user's 100."""
    label = f"the link of {link} (pid {os.getpid()} on {host_name()})"
    with Client(home.path) as client:
        user = client.identity().user
        for token in client.tokens():
            if token.user == user and _process_is_gone(token.label):
                with suppress(PbsError):  # Another `torsion web` may be doing the same.
                    client.revoke_token(token.id)
        return client.make_token(30 * _DAY_S, label)


def _process_is_gone(label: str) -> bool:
    match = re.fullmatch(r"the link of \S+ \(pid ([0-9]{1,7}) on (.+)\)", label)
    return match is not None and match[2] == host_name() and not psutil.pid_exists(int(match[1]))


def _check_certificate(chain: str | None, key: str | None) -> None:
    if key and not chain:
        raise UsageError("--key goes with --cert")
    if chain:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password=bytes)
        except OSError as error:
            files = " and ".join(filter(None, (chain, key)))
            cause = "a certificate and its unencrypted key are needed, as PEM"
            cause = cause if isinstance(error, ssl.SSLError) else str(error.strerror)
            raise PbsError(1, f"cannot use {files}", cause) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise PbsError(1, f"cannot listen on {format_address(host, port)}", cause) from None
