"""Connecting from a server's host to another server of the cluster, while this one is down.

Only the server's owner can do so, because it takes the server's own key.
"""

import os
import pwd
import socket
import ssl

from torsion.protocol.addresses import SERVER_NAME, parse_address
from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack
from torsion.protocol.tls.server_certificates import NO_CHECK_TIME
from torsion.state_directory import StateDirectory

_CONNECT_TIMEOUT_S = 1.5


def connect(
    state_dir: StateDirectory, addresses: list[str], timeout_s: float
) -> socket.socket | None:
    """Returns a connection to the first server that answers, or None."""
    for address in addresses:
        try:
            context = ssl.create_default_context(cafile=state_dir.peer_identity)
            context.verify_flags = ssl.VerifyFlags(NO_CHECK_TIME)
            context.load_cert_chain(state_dir.peer_identity)
            with socket.create_connection(parse_address(address), _CONNECT_TIMEOUT_S) as plain:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                secure = context.wrap_socket(plain, server_hostname=SERVER_NAME)
            secure.settimeout(timeout_s)
            # This is the handshake `torsion.protocol.handshake.ProxiedClient`.
            handshake = ("relay", os.geteuid(), pwd.getpwuid(os.geteuid()).pw_name)
            secure.sendall(frame(pack(handshake)))
        except (OSError, KeyError, ValueError):
            continue
        return secure
    return None
