"""The connections between pbs_mom, a shepherd and its executor, and waiting on them."""

import _socket
import os
import select
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from torsion.protocol import unix_socket
from torsion.protocol.framing import FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd import journal, message_codec, messages
from torsion.system.clock import boot_clock
from torsion.system.descriptors import signal_pipe

_RECONNECT_EVERY_S = 0.5
# A frozen pbs_mom must not keep a shepherd from enforcing its job's walltime.
_SEND_TO_MOM_WITHIN_S = 0.25
_MAX_POLL_S = 60.0

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing", bound=messages.Downward | messages.Upward)
# A report on a run's state, which holds until the next report of the same class.
LastingReport = messages.WalltimeReport | messages.SuspensionReport | messages.CheckpointReport


class Waiter:
    """Waits for messages on any of a process's channels, and for signals. A process has one."""

    def __init__(self) -> None:
        self._wakeups = signal_pipe()
        self._poll = select.poll()
        self._poll.register(self._wakeups, select.POLLIN)
        self._channels: dict[int, Channel[Any, Any]] = {}

    def add(self, descriptor: int, channel: "Channel[Any, Any]") -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._channels[descriptor] = channel

    def remove(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        del self._channels[descriptor]

    def wait(self, timeout_s: float) -> None:
        """Waits until a message comes, a child changes state, or at most for the timeout."""
        timeout_ms = max(0.0, min(timeout_s, _MAX_POLL_S)) * 1000
        for descriptor, _ in self._poll.poll(timeout_ms):
            if descriptor == self._wakeups:
                os.read(descriptor, 4096)
            else:
                self._channels[descriptor].read()


class Channel(Generic[Incoming, Outgoing]):
    """One end of a connection. Messages that have come wait in `inbox`."""

    def __init__(self, waiter: Waiter, decode: Callable[[list[Any]], Incoming | None]) -> None:
        self.waiter = waiter
        self._decode = decode
        self.inbox: list[Incoming] = []
        self.connected = False
        self.was_disconnected = False

    def open(self, connection: _socket.socket, send_within_s: float) -> None:
        connection.settimeout(send_within_s)
        self._socket = connection
        self._reader = FrameReader()
        self.connected = True
        self.waiter.add(connection.fileno(), self)

    def send(self, message: Outgoing) -> None:
        """Sends a message if the channel is connected. A failure closes the channel."""
        if self.connected:
            try:
                self._socket.sendall(frame(pack(message_codec.encode(message))))
            except OSError:
                self.close()

    def read(self) -> None:
        """Moves what has come to the inbox. The waiter calls it when the socket is readable."""
        try:
            data = self._socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self.close()
        for payload in self._reader.feed(data):
            message = self._decode(unpack(payload))
            if message is not None:
                self.inbox.append(message)

    def wait(self, timeout_s: float) -> None:
        """Waits as `Waiter.wait` does, unless the inbox already has a message."""
        if not self.inbox:
            self.waiter.wait(timeout_s)

    def close(self) -> None:
        if self.connected:
            self.waiter.remove(self._socket.fileno())
            self._socket.close()
            self.connected = False
            self.was_disconnected = True


class UpwardChannel(Channel[messages.Downward, messages.Upward]):
    """The channel from an executor to its shepherd, or from a shepherd to pbs_mom."""

    def send_lasting(self, report: LastingReport) -> None:
        """Sends a report that a restarted pbs_mom must hear too."""
        self.send(report)


class MomChannel(UpwardChannel):
    """A shepherd's channel to pbs_mom, which connects again whenever pbs_mom restarts."""

    def __init__(self, socket_path: str) -> None:
        super().__init__(Waiter(), message_codec.decode_to_shepherd)
        self._socket_path = socket_path
        self._reconnect_at = 0.0
        self._journal_path: bytes | None = None
        self._changed_walltime_s: int | None = None
        self._lasting_reports: dict[type, LastingReport] = {}
        self.journal_writer: journal.JournalWriter | None = None  # Until the run has ended.
        self._connect(None)

    def begin_run(self, journal_path: bytes) -> None:
        """Forgets the last run's reports, and names this run to any later pbs_mom."""
        self._journal_path = journal_path
        self._changed_walltime_s = None
        self._lasting_reports.clear()

    def send_lasting(self, report: LastingReport) -> None:
        if isinstance(report, messages.WalltimeReport):
            self._changed_walltime_s = report.walltime_s  # It travels in the ShepherdHello.
        else:
            self._lasting_reports[type(report)] = report
        self.send(report)

    def wait(self, timeout_s: float) -> None:
        if not self.connected:
            self._reconnect_if_due()
        super().wait(timeout_s if self.connected else min(timeout_s, _RECONNECT_EVERY_S))

    def _reconnect_if_due(self) -> None:
        now = boot_clock()
        if now < self._reconnect_at:
            return
        self._reconnect_at = now + _RECONNECT_EVERY_S
        if self.journal_writer:
            # The next pbs_mom will know of the run only from its journal.
            with suppress(OSError):
                self.journal_writer.repair()
        self._connect(_SEND_TO_MOM_WITHIN_S)

    def _connect(self, timeout_s: float | None) -> None:
        with suppress(OSError):
            self.open(unix_socket.connect(self._socket_path, timeout_s), _SEND_TO_MOM_WITHIN_S)
            name = os.path.basename(self._journal_path) if self._journal_path else None
            self.send(messages.ShepherdHello(journal.VERSION, name, self._changed_walltime_s))
            for report in self._lasting_reports.values():
                self.send(report)
