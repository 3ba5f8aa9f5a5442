"""`torsion web`: serve the dashboard, the REST API and metrics."""

import ipaddress
import os
import re
import signal
import socket
import ssl
from argparse import Namespace
from contextlib import suppress

import psutil

from torsion.client.api import Client
from torsion.pbs.errors import PbsError, UsageError
from torsion.protocol.addresses import format_address
from torsion.state_directory import StateDirectory, host_name
from torsion.web.sessions import Sessions

_LINK_TOKEN_LIFETIME_S = 30 * 24 * 3600
# A sign-in link's token is labelled with the process that made it. See `_make_link_token`.
_LINK_TOKEN_LABEL = re.compile(r"the link of \S+ \(pid (?P<pid>[0-9]{1,7}) on (?P<host>.+)\)")


def main(arguments: Namespace) -> int:
    try:
        from torsion.web import app
    except ModuleNotFoundError as error:
        remedy = "install Torsion with the extra `web`: pip install 'torsion[web]'"
        raise PbsError(1, f"torsion web needs {error.name}", remedy) from None
    _check_certificate(arguments.cert, arguments.key)
    listener = _listen(arguments.host, arguments.port)
    address_text, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(address_text)
    if not (address.is_loopback or arguments.cert or arguments.plain_http):
        remedy = "give --cert and --key, or --plain-http behind a proxy that has TLS"
        raise UsageError("tokens would cross the network in the clear", remedy)
    scheme = "https" if arguments.cert else "http"
    host = host_name() if address.is_unspecified else arguments.host
    url = f"{scheme}://{format_address(host, port)}/"
    open_metrics = arguments.metrics == "open" if arguments.metrics else address.is_loopback

    state_dir = StateDirectory.find()
    sessions = Sessions()
    token = "" if arguments.no_link else _make_link_token(state_dir, url)
    # TERM acts like Ctrl-C, so that the link's token is revoked on either.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if token:
            print(f"Open {url}#token={sessions.begin(token)} to sign in.", flush=True)
        else:
            print(f"Serving {url}", flush=True)
        with suppress(KeyboardInterrupt):
            app.serve(
                state_dir,
                listener,
                arguments.cert,
                arguments.key,
                sessions,
                open_metrics=open_metrics,
            )
    finally:
        if token:
            with suppress(PbsError):
                Client(state_dir.path, patience_s=0).revoke_token(token)
    return 0


def _make_link_token(state_dir: StateDirectory, url: str) -> str:
    """Makes the API token behind the sign-in link.

    It first revokes the tokens that killed `torsion web` processes have left, which would otherwise
    use up the user's limit of 100.
    """
    label = f"the link of {url} (pid {os.getpid()} on {host_name()})"
    with Client(state_dir.path) as client:
        user = client.identity().user
        for token in client.tokens():
            if token.user == user and _is_label_of_dead_process(token.label):
                with suppress(PbsError):  # Another `torsion web` may be doing the same.
                    client.revoke_token(token.id)
        return client.make_token(_LINK_TOKEN_LIFETIME_S, label)


def _is_label_of_dead_process(label: str) -> bool:
    match = _LINK_TOKEN_LABEL.fullmatch(label)
    if match is None or match["host"] != host_name():
        return False
    return not psutil.pid_exists(int(match["pid"]))


def _check_certificate(chain_path: str | None, key_path: str | None) -> None:
    if not chain_path:
        if key_path:
            raise UsageError("--key goes with --cert")
        return
    try:
        # With an empty password, an encrypted key fails, and does not prompt.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain_path, key_path, password=lambda: b"")
    except OSError as error:
        if isinstance(error, ssl.SSLError):
            cause = "a certificate and its unencrypted key are needed, as PEM"
        else:
            cause = str(error.strerror)
        files = f"{chain_path} and {key_path}" if key_path else chain_path
        raise PbsError(1, f"cannot use {files}", cause) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        # `create_server` adds the address in brackets, and this message has the address already.
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise PbsError(1, f"cannot listen on {format_address(host, port)}", cause) from None
