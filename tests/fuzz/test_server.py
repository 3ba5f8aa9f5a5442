"""A real server, with a client and nodes that send random messages. No job really runs."""

import os
import socket
from contextlib import closing, suppress
from typing import get_args

import pytest
from msgspec import inspect, msgpack

from tests.fuzz.messages import MessageGenerator
from tests.fuzz.mutation import SCALE, garbled_bytes, random_for
from tests.support.shell import PATIENCE_S, check_no_faults
from torsion.model.settings import Hardware
from torsion.pbs import errors
from torsion.protocol import node_messages, requests, unix_socket
from torsion.protocol.framing import MAX_FRAME_BYTES, PROTOCOL_VERSION, FrameReader, frame

# These requests wait for something, or act outside the server.
LEFT_OUT = (
    requests.Terminate,
    requests.Backup,
    requests.WaitForJob,
    requests.WaitForRunChange,
    requests.FollowEvents,
)
KINDS = [kind for kind in get_args(requests.Change | requests.Query) if kind not in LEFT_OUT]
# Repeating a kind makes it more likely.
KINDS += [requests.Submit] * 8 + [requests.Manage, requests.Configure, requests.ListJobs] * 3
REQUESTS = [inspect.type_info(kind) for kind in KINDS]
NODE_KINDS = [*get_args(node_messages.FromNode), node_messages.Delivered]
NODE_KINDS += [node_messages.Update] * 4
NODE_MESSAGES = [inspect.type_info(kind) for kind in NODE_KINDS]
SUMMARY = {"type": "inquire", "topic": "summary"}


class Peer:
    def __init__(self, path):
        self.socket, self._reader = unix_socket.connect(path, PATIENCE_S), FrameReader()

    def send(self, message):
        self.socket.sendall(frame(msgpack.encode(message)))

    def read(self, flags=0):
        """Returns the messages that have come, or None if the server has hung up."""
        with suppress(ConnectionError):
            if data := self.socket.recv(1 << 20, flags):
                return [msgpack.decode(payload) for payload in self._reader.feed(data)]
        return None

    def ask(self, request):
        self.send((PROTOCOL_VERSION, os.urandom(16), request))
        while (replies := self.read()) == []:
            pass
        assert replies, f"no reply to {request!a:.2000}"
        return replies[0]

    def close(self):
        self.socket.close()


class Node(Peer):
    def __init__(self, server, name):
        super().__init__(server.paths.node_socket)
        self.socket.settimeout(None)
        hardware = Hardware(8, 64 << 30, 99, gpus=2)
        self.send(node_messages.Hello(PROTOCOL_VERSION, name, "boot", 1, hardware))
        self.send(node_messages.Report(0, 0.0, node_messages.NodeLoad(), []))

    def orders(self):
        try:
            return self.read(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []


@pytest.fixture
def server(make_cluster):
    cluster = make_cluster()
    start(cluster)
    return cluster


def start(cluster):
    process = cluster.spawn("pbs_server")
    while cluster.run("qstat").returncode:
        assert process.poll() is None, process.stderr.read()


def check_no_harm(server, bystander):
    check_no_faults(server.home)
    reply = bystander.ask(SUMMARY)
    assert reply["type"] == "lines", reply


@pytest.mark.parametrize("round_", range(max(2, int(2 * SCALE))))
def test_any_request_is_answered_and_any_node_message_is_survived(server, round_):
    random = random_for(f"server {round_}")
    generator, nodes, accepted = MessageGenerator(random), {}, 0
    client, bystander = Peer(server.paths.client_socket), Peer(server.paths.client_socket)
    plain = {"type": "submit", "script": b"true", "name": "plain", "work_dir": b"/nowhere"}
    for fields in ({}, {}, {"held": True}, {"array": "1-9"}, {"resources": {"nodes": "2"}}):
        client.ask(plain | fields)
    for step in range(1500):
        request = generator.make(random.choice(REQUESTS))
        reply = client.ask(request)
        assert reply.get("code") != errors.SYSTEM[0], f"{request!a:.2000}"
        accepted += reply["type"] != "problem"
        if reply.get("code") == errors.BAD_REQUEST[0]:
            client.close()
            client = Peer(server.paths.client_socket)
        name = random.choice(("n1", "n2"))
        if name not in nodes:
            nodes[name] = Node(server, name)
        node = nodes[name]
        if (orders := node.orders()) is None:
            nodes.pop(name).close()
            continue
        # An order is an array that begins with its tag. In a start order, the run's id is third.
        started_runs = [order[2] for order in orders if order[0] == "start"]
        generator.runs = generator.runs[-5:] + started_runs
        if round_ % 2:
            with suppress(ConnectionError):
                node.send(generator.make(random.choice(NODE_MESSAGES)))
        if step % 100 == 0:
            check_no_harm(server, bystander)
    assert accepted > 200
    check_no_harm(server, bystander)
    for peer in (client, bystander, *nodes.values()):
        peer.close()

    server.kill("pbs_server")
    start(server)
    for words in ("qstat -f", "qstat -a", "showq", "showres", "pbsnodes -a", "torsion top --once"):
        result = server.run(*words.split())
        assert result.returncode == 0, (words, result.stderr)


def test_broken_frames_are_refused_and_harm_no_other_client(server):
    random, bystander = random_for("frames"), Peer(server.paths.client_socket)
    hello = node_messages.Hello(PROTOCOL_VERSION, "n1", "boot", 1, Hardware(8, 1 << 30, 99))
    valid_messages = {
        server.paths.client_socket: (PROTOCOL_VERSION, b"id", {"type": "listjobs", "users": ["a"]}),
        server.paths.node_socket: hello,
    }
    for path, message in valid_messages.items():
        payload = msgpack.encode(message)
        for _ in range(int(300 * SCALE)):
            garbled = (garbled_bytes(random, frame(payload)), frame(garbled_bytes(random, payload)))
            with closing(Peer(path)) as peer, suppress(ConnectionError):
                peer.socket.sendall(random.choice(garbled))
                peer.socket.shutdown(socket.SHUT_WR)
                while peer.read() is not None:
                    pass
    with closing(Peer(server.paths.client_socket)) as peer:
        peer.socket.sendall((MAX_FRAME_BYTES + 1).to_bytes(4))
        assert "exceeds" in peer.read()[0]["cause"]
    check_no_harm(server, bystander)
    bystander.close()
