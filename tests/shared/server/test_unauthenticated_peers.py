"""What reaches the server's port without a good certificate."""

import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
from msgspec import msgpack

from tests.support.shell import wait_until
from torsion.model.settings import Hardware
from torsion.protocol.addresses import parse_address, parse_token
from torsion.protocol.framing import PROTOCOL_VERSION, frame
from torsion.protocol.handshake import Join, ProxiedClient
from torsion.protocol.node_messages import Hello
from torsion.protocol.tls import tls_context


@pytest.fixture
def server(make_cluster):
    made = make_cluster()
    made.ok("torsion", "init", "--listen", "127.0.0.1:0")
    made.token = made.ok("torsion", "token").strip()
    made.address = parse_address(parse_token(made.token).addresses[0])
    return made


def reply_to(server, data):
    received = b""
    with tls_context.host_context(None).wrap_socket(
        socket.create_connection(server.address)
    ) as line:
        line.sendall(data)
        with suppress(ConnectionError, ssl.SSLError):
            while more := line.recv(65536):
                received += more
    return received


@pytest.mark.parametrize(
    "opening",
    [ProxiedClient(0, "root"), Hello(PROTOCOL_VERSION, "n1", "boot", 1, Hardware(1, 1, 1))],
)
def test_a_host_with_no_certificate_is_told_so_and_so_is_the_admin(server, opening):
    assert b"it has no certificate" in reply_to(server, frame(msgpack.encode(opening)))
    wait_until(lambda: "it has no certificate" in server.run("pbsnodes", "-l").stderr)
    assert server.ok("pbsnodes", "-l", "all") == ""


def test_garbage_and_idle_connections_keep_no_host_from_joining(server, make_cluster):
    bad_key = Join(parse_token(server.token).secret, "n1", b"not a key")
    for data in (b"GET / HTTP/1.1\r\n", frame(b"\xc1"), frame(msgpack.encode(bad_key))):
        assert reply_to(server, data) == b""
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(server.address)) for _ in range(400)]
        idle[-1].sendall(b"not TLS\r\n")
        make_cluster().ok("torsion", "join", server.token, "--name", "n1")
    assert server.ok("pbsnodes", "-l", "free").split() == ["n1", "free"]


def test_a_refused_host_does_not_become_a_personal_cluster(server, make_cluster):
    host = make_cluster()
    assert host.run("torsion", "join", f"{server.token[:-32]}{'a' * 32}").returncode == 1
    assert "`torsion join` in" in host.run("torsion", "up").stderr
    host.ok("torsion", "join", server.token, "--name", "n1")
