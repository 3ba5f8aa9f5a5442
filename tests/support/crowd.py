"""Loads the server with many clients of one user: `python crowd.py COUNT`.

The clients submit, list and wait until the program's input ends, and a tenth of them never read
their replies. The program prints "begun" when every client has sent a request. At the end it prints
the number of replies and the longest wait. It fails if a request gets no reply, not even a "retry".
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
    {"type": "submit", "script": b"true", "name": "bulk", "work_dir": b"/", "held": True},
    {"type": "listjobs", "layout": "full"},
    {"type": "listjobs"},
    {"type": "describe", "kind": "queue"},
    {"type": "wait", "job": "0"},
)
waits_s = []


async def run_client(number, begun, ending):
    socket_path = StateDirectory.find().client_socket
    request = REQUESTS[number % len(REQUESTS)]
    connection = None
    while not ending.is_set():
        if connection is None:
            connection = await asyncio.open_unix_connection(socket_path)
        reader, writer = connection
        sent_at = time.monotonic()
        writer.write(frame(msgpack.encode((PROTOCOL_VERSION, os.urandom(16), request))))
        begun.add(number)
        if number % 10 == 1:
            writer.transport.pause_reading()
            await ending.wait()
            return
        size = int.from_bytes(await asyncio.wait_for(reader.readexactly(4), 120))
        reply = await reader.readexactly(size)
        if b"retry" in reply[:16]:  # A reply begins with its tag.
            writer.close()
            connection = None
            await asyncio.sleep(0.25)
        waits_s.append(time.monotonic() - sent_at)


async def main(count):
    begun, ending = set(), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for number in range(count):
            tasks.create_task(run_client(number, begun, ending))
        while len(begun) < count:
            await asyncio.sleep(0.05)
        print("begun", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        ending.set()
    print(len(waits_s), max(waits_s))


_, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
asyncio.run(main(int(sys.argv[1])))
