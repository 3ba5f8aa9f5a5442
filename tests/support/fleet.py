"""Emulates many nodes in one process: `python fleet.py TOKEN DIRECTORY COUNT SLOTS`.

Each node has pbs_mom's own state machine, certificate and dialer, but starts no process. A job runs
for the seconds that its script's first line gives. The program prints "joined" when all the nodes
have joined, and adds a line to DIRECTORY/begun for each run that begins.
"""

import asyncio
import os
import random
import resource
import sys
import time

import msgspec
import uvloop

from torsion import __version__
from torsion.commands.torsion.support.join_exchange import request_to_join
from torsion.daemon.cluster_membership import Membership
from torsion.model.run import Ending, RunEnd, Usage
from torsion.model.settings import Hardware
from torsion.node import effects, events, state_machine
from torsion.node.launch.unpack_start_order import StartUnpacker
from torsion.node.server_dialer import ServerDialer
from torsion.protocol import node_messages
from torsion.protocol.addresses import parse_token
from torsion.protocol.connection import Connection
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.protocol.handshake import Join
from torsion.protocol.tls import certificates
from torsion.state_directory import StateDirectory
from torsion.system.clock import boot_clock

decode = msgspec.msgpack.Decoder(node_messages.ToNode | node_messages.AuxiliaryOrder).decode
LOAD = node_messages.NodeLoad(0.0, 64 << 30)


class ControlConnection(Connection):
    def __init__(self, node):
        super().__init__()
        self.node = node
        self.closed = asyncio.Event()
        self.unpacker = StartUnpacker()

    def connection_made(self, transport):
        super().connection_made(transport)
        self.node.connection = self
        self.node.apply(events.ServerConnected())

    def connection_lost(self, error):
        self.node.connection = None
        self.node.apply(events.ServerDisconnected())
        self.closed.set()

    def received(self, payload):
        message, node = decode(payload), self.node
        if isinstance(message, node_messages.Start):
            self.unpacker.unpack(message)
        elif isinstance(message, node_messages.Welcome):
            node.take_welcome(message)
        if isinstance(message, node_messages.MomctlQuestion):
            self.send(node_messages.MomctlAnswer(message.ticket, [], "it is emulated"))
        elif isinstance(message, node_messages.Order):
            node.apply(message)


class EmulatedNode:
    def __init__(self, home, name, slots, begun_log):
        self.dialer = ServerDialer(home)
        self.connection = None
        self.begun_log = begun_log
        hardware = Hardware(slots, 64 << 30, slots, version=__version__, containment="cgroup v2")
        hello = node_messages.Hello(PROTOCOL_VERSION, name, "boot", os.getpid(), hardware)
        self.state_machine = state_machine.NodeStateMachine(hello, [], boot_clock())
        self.prepared = {}  # The start orders of runs that wait for their other nodes, by run id.

    async def stay_connected(self):
        while True:
            try:
                connection = ControlConnection(self)
                await self.dialer.connect(connection)
                await connection.closed.wait()
            except ConnectionError:
                await asyncio.sleep(3 * random.uniform(0.5, 1))

    def take_welcome(self, welcome):
        if not self.state_machine.is_stale(welcome):
            self.dialer.update_membership(welcome)

    def apply(self, event):
        for effect in self.state_machine.apply(event, boot_clock()):
            if isinstance(effect, node_messages.Start) and len(effect.allocations) > 1:
                self.prepared[effect.run] = effect
                self.apply(events.RunPrepared(effect.run))
            elif isinstance(effect, node_messages.Start):
                self.begin(effect)
            elif isinstance(effect, node_messages.Launch) and effect.run in self.prepared:
                self.begin(self.prepared.pop(effect.run))
            elif isinstance(effect, effects.StopRun):
                self.prepared.pop(effect.run, None)
                self.end(effect.run, effect.exit_status)
            elif isinstance(effect, effects.TryStandbys) and self.connection:
                self.dialer.look_for_new_leader(self.connection)
            elif isinstance(effect, effects.DropConnection) and self.connection:
                self.connection.abort()
            elif isinstance(effect, node_messages.FromNode) and self.connection:
                self.connection.send(effect)

    def begin(self, order):
        os.write(self.begun_log, f"{order.run.number} {order.element} {time.time()}\n".encode())
        if (seconds := float(order.body.script.split()[0])) > 0.05:
            self.apply(events.RunBegan(order.run, 1, boot_clock()))
        asyncio.get_running_loop().call_later(seconds, self.end, order.run, 0)

    def end(self, run, status):
        end = RunEnd(Ending.FINISHED, "", status, time.time(), 1, Usage())
        self.apply(events.RunEnded(run, end))


async def join(token, directory, name, slots, limit):
    """Joins one node to the cluster, and returns its state directory."""
    home, key = StateDirectory(f"{directory}/{name}"), certificates.new_key()
    os.makedirs(home.mom_priv)
    async with limit:
        request = Join(token.secret, name, certificates.public_key_of(key), False, slots)
        authority, enrolled = await request_to_join(token, request)
    with open(home.host_identity, "wb") as file:
        file.write(key + enrolled.certificate)
    with open(home.membership, "wb") as file:
        file.write(msgspec.json.encode(Membership(name, token.addresses, authority.decode())))
    return home


async def main(token, directory, count, slots):
    limit = asyncio.Semaphore(50)
    names = [f"e{number:04}" for number in range(count)]
    homes = await asyncio.gather(*(join(token, directory, name, slots, limit) for name in names))
    begun_log = os.open(f"{directory}/begun", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    nodes = [
        EmulatedNode(home, name, slots, begun_log) for home, name in zip(homes, names, strict=True)
    ]
    async with asyncio.TaskGroup() as tasks:
        for node in nodes:
            tasks.create_task(node.stay_connected())
        print("joined", flush=True)
        while True:
            # A tenth of the nodes tick at a time, so that their reports are spread out.
            for offset in range(10):
                for node in nodes[offset::10]:
                    node.apply(events.NodeTick(LOAD))
                await asyncio.sleep(0.05)


if __name__ == "__main__":
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    # Thousands of nodes do not share one disk, so their syncs must not add up here.
    os.fsync = lambda descriptor: None
    token, directory, count, slots = sys.argv[1:]
    uvloop.run(main(parse_token(token), directory, int(count), int(slots)))
