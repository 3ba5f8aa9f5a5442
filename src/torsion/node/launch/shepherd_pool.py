"""Shepherds' connections, and the pool of idle ones."""

import asyncio
import logging
import os
import subprocess
import time
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from torsion.daemon.command_wrappers import helper_line
from torsion.daemon.daemonize import DaemonContext
from torsion.model.run import RunId
from torsion.protocol.connection import Connection
from torsion.shepherd import message_codec
from torsion.shepherd.launch_spec_cache import LaunchSpecSender
from torsion.shepherd.messages import FromShepherd, ToShepherd
from torsion.system import processes

log = logging.getLogger(__name__)
SPARE_SHEPHERDS = 2
_RETIRE_AFTER_S = 2.0
_MOST_CONSIDERED = 32
_ARRIVE_WITHIN_S = 5.0
_decode = msgspec.msgpack.Decoder(list[Any]).decode


class ShepherdListener(Protocol):
    def shepherd_said(self, shepherd: "ShepherdConnection", report: FromShepherd) -> None: ...

    def shepherd_left(self, shepherd: "ShepherdConnection") -> None: ...


class ShepherdConnection(Connection):
    def __init__(self, listener: ShepherdListener) -> None:
        super().__init__()
        self._listener = listener
        self.run: RunId | None = None
        self.idle_since = 0.0
        self.templates = LaunchSpecSender(with_scripts=True)
        # Of its last run. To change user or cores costs more than a short job.
        self.user = ""
        self.slots: tuple[int, ...] = ()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        pid, uid = self.peer()
        process = processes.read(pid)
        if process is None or uid != os.geteuid():
            self.abort()
        else:
            self.process = process

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.shepherd_left(self)

    def received(self, payload: bytes) -> None:
        report = message_codec.decode_from_shepherd(_decode(payload))
        if report is not None:
            self._listener.shepherd_said(self, report)

    def send_request(self, request: ToShepherd) -> None:
        self.send(message_codec.encode(request))


class ShepherdPool:
    def __init__(self, surroundings: DaemonContext) -> None:
        self._surroundings = surroundings
        self._idle: list[ShepherdConnection] = []
        self._expected = 0
        self._expected_by = 0.0
        self._nursery: subprocess.Popen[bytes] | None = None
        self._requests = -1

    def take(self, user: str, slots: tuple[int, ...]) -> ShepherdConnection | None:
        """Of those that suit best, the one that worked last, which may have the job's template."""
        if not self._idle:
            return None
        users = [it for it in self._idle[-_MOST_CONSIDERED:] if it.user == user] or self._idle[:1]
        shepherd = next((it for it in users if it.slots == slots), users[-1])
        self._idle.remove(shepherd)
        shepherd.user, shepherd.slots = user, slots
        return shepherd

    def put(self, shepherd: ShepherdConnection) -> None:
        shepherd.run, shepherd.idle_since = None, time.monotonic()
        self._idle.append(shepherd)

    def welcome(self, shepherd: ShepherdConnection) -> None:
        """Takes in a new shepherd, unless an earlier pbs_mom asked for it."""
        if self._nursery and shepherd.process.parent == self._nursery.pid:
            self._expected = max(0, self._expected - 1)
            self._expected_by = time.monotonic() + _ARRIVE_WITHIN_S
            self.put(shepherd)
        else:
            shepherd.close()

    def remove(self, shepherd: ShepherdConnection) -> None:
        with suppress(ValueError):
            self._idle.remove(shepherd)

    def has_surplus(self) -> bool:
        return len(self._idle) > SPARE_SHEPHERDS

    def want(self, count: int) -> None:
        """Sees to it that so many are idle or on their way."""
        missing = count - len(self._idle) - self._expected
        if missing <= 0:
            return
        try:
            if self._nursery is None:
                self._start_nursery()
            self._expected += os.write(self._requests, bytes(missing))
            self._expected_by = time.monotonic() + _ARRIVE_WITHIN_S
        except OSError as error:
            log.warning("cannot start a shepherd: %s", error)

    def tick(self, waiting_launches: int) -> None:
        now = time.monotonic()
        if self._nursery and self._nursery.poll() is not None:
            log.warning("the nursery ended with status %s", self._nursery.returncode)
            os.close(self._requests)
            self._nursery, self._expected = None, 0
        if now > self._expected_by:
            self._expected = 0
        while self.has_surplus() and now - self._idle[0].idle_since > _RETIRE_AFTER_S:
            self._idle.pop(0).close()
        self.want(max(waiting_launches, SPARE_SHEPHERDS))

    async def close(self, *, wait: bool) -> None:
        """The nursery ends when its last shepherd has."""
        while self._idle:
            self._idle.pop().abort()
        if self._nursery:
            os.close(self._requests)
            if wait:
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._nursery.wait, _ARRIVE_WITHIN_S)

    def _start_nursery(self) -> None:
        home, inherited_open_files = (
            self._surroundings.home,
            self._surroundings.inherited_open_files,
        )
        reading, writing = os.pipe()
        arguments = [home.shepherd_socket, str(reading), str(inherited_open_files)]
        try:
            with open(f"{home.mom_priv}/shepherds.err", "ab") as faults:
                self._nursery = subprocess.Popen(
                    helper_line("shepherd.fork_server", *arguments),
                    stdin=subprocess.DEVNULL,
                    stdout=faults,
                    stderr=faults,
                    pass_fds=[reading],
                    start_new_session=True,
                )
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        os.set_blocking(writing, False)
        self._requests = writing
