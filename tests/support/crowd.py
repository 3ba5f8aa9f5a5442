"""Many clients of one user: `python crowd.py COUNT` keeps that many asking until its input ends.

They submit, list and wait, and a tenth never read. It says when all have begun, and at last how
many answers came and the longest wait. It fails if one is neither answered nor told to retry.
"""

import asyncio
import os
import resource
import sys
import time

from msgspec import msgpack

from torsion.protocol.framing import PROTOCOL_VERSION, frame
from torsion.state_directory import StateDirectory

REQUESTS = (
    {"type": "submit", "script": b"true", "name": "flood", "work_dir": b"/", "held": True},
    {"type": "listjobs", "layout": "full"},
    {"type": "listjobs"},
    {"type": "describe", "kind": "queue"},
    {"type": "wait", "job": "0"},
)
waits_s = []


async def ask(number, begun, ending):
    connection = None
    while not ending.is_set():
        connection = connection or await asyncio.open_unix_connection(
            StateDirectory.find().client_socket
        )
        (reader, writer), began = connection, time.monotonic()
        writer.write(
            frame(msgpack.encode((PROTOCOL_VERSION, os.urandom(16), REQUESTS[number % 5])))
        )
        begun.add(number)
        if number % 10 == 1:
            writer.transport.pause_reading()
            await ending.wait()
            return
        size = int.from_bytes(await asyncio.wait_for(reader.readexactly(4), 120))
        if b"retry" in (await reader.readexactly(size))[:16]:
            writer.close()
            connection = None
            await asyncio.sleep(0.25)
        waits_s.append(time.monotonic() - began)


async def main(count):
    begun, ending = set(), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for number in range(count):
            tasks.create_task(ask(number, begun, ending))
        while len(begun) < count:
            await asyncio.sleep(0.05)
        print("begun", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        ending.set()
    print(len(waits_s), max(waits_s))


resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
asyncio.run(main(int(sys.argv[1])))
