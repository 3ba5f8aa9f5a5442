"""A shepherd's connection to pbs_mom, and its one way of waiting."""

import os
import select
import signal
from contextlib import suppress
from typing import Any

from torsion.shepherd import journal, orders
from torsion.wire import unix
from torsion.wire.framing import FrameReader, frame
from torsion.wire.packing import pack, unpack

_RECONNECT_EVERY_S = 0.5
# A frozen pbs_mom must not keep a shepherd from its job's walltime.
_SEND_WITHIN_S = 0.25
_LONGEST_POLL_S = 60.0


class Channel:
    def __init__(self, path: str) -> None:
        self._path = path
        self._wakeups, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(self._wakeups, select.POLLIN)
        self.inbox: list[Any] = []
        self._reconnect_at = 0.0
        self.connected = False
        # A shepherd that has outlived one pbs_mom may be of an older version than the next.
        self.was_orphaned = False
        self._connect(None, None)

    def send(self, *message: object) -> None:
        if self.connected:
            try:
                self._socket.sendall(frame(pack(message)))
            except OSError:
                self._disconnect()

    def wait(self, timeout_s: float) -> None:
        """Returns early when there is a message in the inbox, or a child has changed state."""
        if self.inbox:
            return
        timeout_s = min(timeout_s, _LONGEST_POLL_S if self.connected else _RECONNECT_EVERY_S)
        for descriptor, _ in self._poll.poll(max(0.0, timeout_s) * 1000):
            if descriptor == self._wakeups:
                os.read(descriptor, 4096)
                continue
            try:
                data = self._socket.recv(1 << 16)
            except OSError:
                data = b""
            if not data:
                self._disconnect()
            self.inbox += map(unpack, self._reader.feed(data))

    def reattach(self, journal_path: bytes) -> None:
        now = journal.boot_clock()
        if not self.connected and now >= self._reconnect_at:
            self._reconnect_at = now + _RECONNECT_EVERY_S
            self._connect(os.path.basename(journal_path), _SEND_WITHIN_S)

    def _connect(self, run_name: bytes | None, timeout_s: float | None) -> None:
        with suppress(OSError):
            self._socket = unix.connect(self._path, timeout_s)
            self._socket.settimeout(_SEND_WITHIN_S)
            self._reader = FrameReader()
            self._poll.register(self._socket, select.POLLIN)
            self.connected = True
            self.send(orders.ATTACH, journal.VERSION, run_name)

    def _disconnect(self) -> None:
        self._poll.unregister(self._socket)
        self._socket.close()
        self.connected, self.was_orphaned = False, True
