"""The connections to shepherds, and the pool of shepherds that are waiting for a run.

pbs_mom does not fork shepherds itself. It starts a fork server, and writes one byte to that
process's pipe for each shepherd that it wants. Each new shepherd then connects to pbs_mom's socket.
"""

import asyncio
import logging
import os
import subprocess
import time
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from torsion.daemon.command_wrappers import helper_command
from torsion.daemon.daemonize import DaemonContext
from torsion.model.run import RunId
from torsion.protocol.connection import Connection
from torsion.shepherd import message_codec
from torsion.shepherd.launch_spec_cache import LaunchSpecSender
from torsion.shepherd.messages import FromShepherd, ToShepherd
from torsion.system import processes

log = logging.getLogger(__name__)

SPARE_SHEPHERDS = 2  # This many are kept idle at all times.
_RETIRE_IDLE_AFTER_S = 2.0
_MAX_CANDIDATES = 32
_CONNECT_WITHIN_S = 5.0
_FORK_SERVER_EXIT_WITHIN_S = 5.0

_decode = msgspec.msgpack.Decoder(list[Any]).decode


class ShepherdListener(Protocol):
    """What a ShepherdConnection reports to. In pbs_mom, that is the Supervisor."""

    def on_shepherd_report(self, shepherd: "ShepherdConnection", report: FromShepherd) -> None: ...

    def on_shepherd_disconnected(self, shepherd: "ShepherdConnection") -> None: ...


class ShepherdConnection(Connection):
    """pbs_mom's end of the connection from one shepherd."""

    def __init__(self, listener: ShepherdListener) -> None:
        super().__init__()
        self._listener = listener
        self.run: RunId | None = None
        self.idle_since = 0.0
        self.launch_specs = LaunchSpecSender(with_scripts=True)
        # The user and slots of the shepherd's latest run.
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
        self._listener.on_shepherd_disconnected(self)

    def received(self, payload: bytes) -> None:
        unpacked = _decode(payload)
        try:
            report = message_codec.decode_from_shepherd(unpacked)
        except (ValueError, TypeError, IndexError) as error:
            self.garbled(str(error))
            return
        if report is not None:
            self._listener.on_shepherd_report(self, report)

    def send_request(self, request: ToShepherd) -> None:
        self.send(message_codec.encode(request))


class ShepherdPool:
    """The idle shepherds. The pool grows while runs are waiting, and shrinks again afterwards."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._idle: list[ShepherdConnection] = []  # The one that has been idle longest is first.
        self._expected_count = 0  # These have been asked for, but have not connected yet.
        self._expected_by = 0.0
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._fork_server_pipe = -1

    def take(self, user: str, slots: tuple[int, ...]) -> ShepherdConnection | None:
        """Removes and returns the idle shepherd that best suits a run, if any is idle.

        Changing a shepherd's user or CPUs costs more than a short job. So the first choice is one
        that last had this user and these slots. The second is the one that most recently had this
        user, since it may still hold the job's launch spec. The last is the one idle for longest.
        """
        if not self._idle:
            return None
        same_user = [idle for idle in self._idle[-_MAX_CANDIDATES:] if idle.user == user]
        if same_user:
            shepherd = next((idle for idle in same_user if idle.slots == slots), same_user[-1])
        else:
            shepherd = self._idle[0]
        self._idle.remove(shepherd)
        shepherd.user = user
        shepherd.slots = slots
        return shepherd

    def put(self, shepherd: ShepherdConnection) -> None:
        shepherd.run = None
        shepherd.idle_since = time.monotonic()
        self._idle.append(shepherd)

    def add_new(self, shepherd: ShepherdConnection) -> None:
        """Adds a shepherd that has just connected, unless an earlier pbs_mom asked for it."""
        if self._fork_server and shepherd.process.parent == self._fork_server.pid:
            self._expected_count = max(0, self._expected_count - 1)
            self._expected_by = time.monotonic() + _CONNECT_WITHIN_S
            self.put(shepherd)
        else:
            shepherd.close()

    def remove(self, shepherd: ShepherdConnection) -> None:
        with suppress(ValueError):
            self._idle.remove(shepherd)

    def has_surplus(self) -> bool:
        return len(self._idle) > SPARE_SHEPHERDS

    def ensure_available(self, count: int) -> None:
        """Asks the fork server for shepherds until this many are idle or about to connect."""
        missing = count - len(self._idle) - self._expected_count
        if missing <= 0:
            return
        try:
            if self._fork_server is None:
                self._start_fork_server()
            self._expected_count += os.write(self._fork_server_pipe, bytes(missing))
            self._expected_by = time.monotonic() + _CONNECT_WITHIN_S
        except OSError as error:
            log.warning("cannot start a shepherd: %s", error)

    def tick(self, waiting_runs: int) -> None:
        """Replaces a fork server that has died, and brings the pool to the size that is needed."""
        now = time.monotonic()
        if self._fork_server and self._fork_server.poll() is not None:
            log.warning("the fork server ended with status %s", self._fork_server.returncode)
            os.close(self._fork_server_pipe)
            self._fork_server = None
            self._expected_count = 0
        if now > self._expected_by:
            self._expected_count = 0
        while self.has_surplus() and now - self._idle[0].idle_since > _RETIRE_IDLE_AFTER_S:
            self._idle.pop(0).close()
        self.ensure_available(max(waiting_runs, SPARE_SHEPHERDS))

    async def close(self, *, wait: bool) -> None:
        """Dismisses the idle shepherds and the fork server, which exits after its last shepherd."""
        while self._idle:
            self._idle.pop().abort()
        if self._fork_server:
            os.close(self._fork_server_pipe)
            if wait:
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._fork_server.wait, _FORK_SERVER_EXIT_WITHIN_S)

    def _start_fork_server(self) -> None:
        state_dir = self._context.state_dir
        read_end, write_end = os.pipe()
        command = helper_command(
            "shepherd.fork_server",
            state_dir.shepherd_socket,
            str(read_end),
            str(self._context.inherited_open_files),
        )
        try:
            with open(f"{state_dir.mom_priv}/shepherds.err", "ab") as error_log:
                self._fork_server = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=error_log,
                    stderr=error_log,
                    pass_fds=[read_end],
                    start_new_session=True,
                )
        except OSError:
            os.close(write_end)
            raise
        finally:
            os.close(read_end)
        os.set_blocking(write_end, False)
        self._fork_server_pipe = write_end
