"""The connections between pbs_mom, a shepherd and its deputy, and the one way of waiting."""

import _socket
import os
import select
from contextlib import suppress
from typing import Any

from torsion.protocol import unix_socket
from torsion.protocol.framing import FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd import journal
from torsion.shepherd import untyped_messages as messages
from torsion.system.clock import boot_clock
from torsion.system.descriptors import signal_pipe

_RECONNECT_EVERY_S = 0.5
# A frozen pbs_mom must not keep a shepherd from its job's walltime.
_SEND_WITHIN_S = 0.25
_LONGEST_POLL_S = 60.0


class Waiter:
    """One for each process."""

    def __init__(self) -> None:
        self._wakeups = signal_pipe()
        self._poll = select.poll()
        self._poll.register(self._wakeups, select.POLLIN)
        self._channels: dict[int, Channel] = {}

    def add(self, descriptor: int, channel: "Channel") -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._channels[descriptor] = channel

    def remove(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        del self._channels[descriptor]

    def wait(self, timeout_s: float) -> None:
        """Returns early when a message has come, or a child has changed state."""
        for descriptor, _ in self._poll.poll(max(0.0, min(timeout_s, _LONGEST_POLL_S)) * 1000):
            if descriptor == self._wakeups:
                os.read(descriptor, 4096)
            else:
                self._channels[descriptor].read()


class Channel:
    def __init__(self, waiter: Waiter) -> None:
        self.waiter = waiter
        self.inbox: list[Any] = []
        self.connected = False
        # A shepherd that has outlived one pbs_mom may be of an older version than the next.
        self.was_orphaned = False
        self.amended_walltime_s: int | None = None
        self.standing: dict[str, tuple[object, ...]] = {}

    def open(self, connection: _socket.socket, send_within_s: float) -> None:
        connection.settimeout(send_within_s)
        self._socket, self._reader, self.connected = connection, FrameReader(), True
        self.waiter.add(connection.fileno(), self)

    def send(self, *message: object) -> None:
        if self.connected:
            try:
                self._socket.sendall(frame(pack(message)))
            except OSError:
                self.close()

    def confirm_walltime(self, walltime_s: int) -> None:
        """To pbs_mom, and to each later one: only the shepherd knows which limit holds."""
        self.amended_walltime_s = walltime_s
        self.send(messages.AMEND, walltime_s)

    def stand(self, kind: str, *fields: object) -> None:
        """Likewise, until the next message of its kind."""
        self.standing[kind] = fields
        self.send(kind, *fields)

    def read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self.close()
        self.inbox += map(unpack, self._reader.feed(data))

    def wait(self, timeout_s: float) -> None:
        if not self.inbox:
            self.waiter.wait(timeout_s)

    def close(self) -> None:
        if self.connected:
            self.waiter.remove(self._socket.fileno())
            self._socket.close()
            self.connected, self.was_orphaned = False, True


class MomChannel(Channel):
    """While it has a run, it keeps looking for a pbs_mom that has gone."""

    def __init__(self, path: str) -> None:
        super().__init__(Waiter())
        self._path = path
        self._reconnect_at = 0.0
        self.journal_path: bytes | None = None
        self.journal_writer: journal.JournalWriter | None = None  # Until the run has ended.
        self._connect(None)

    def wait(self, timeout_s: float) -> None:
        if not self.connected and (now := boot_clock()) >= self._reconnect_at:
            self._reconnect_at = now + _RECONNECT_EVERY_S
            if self.journal_writer:
                # The next pbs_mom will know of the run only from its journal.
                with suppress(OSError):
                    self.journal_writer.repair()
            self._connect(_SEND_WITHIN_S)
        super().wait(timeout_s if self.connected else min(timeout_s, _RECONNECT_EVERY_S))

    def _connect(self, timeout_s: float | None) -> None:
        with suppress(OSError):
            self.open(unix_socket.connect(self._path, timeout_s), _SEND_WITHIN_S)
            run_name = self.journal_path and os.path.basename(self.journal_path)
            self.send(messages.ATTACH, journal.VERSION, run_name, self.amended_walltime_s)
            for kind, fields in self.standing.items():
                self.send(kind, *fields)
