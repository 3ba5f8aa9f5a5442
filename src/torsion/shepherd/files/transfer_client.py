"""A run's side of moving its files: it asks the server for a courier on the other host."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torsion.pbs import output_paths
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import describe_error, one_line
from torsion.protocol.streams.brokered_connection import BrokeredConnection, RetryLater
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.files import output_delivery, transfer_protocol, transfer_server
from torsion.state_directory import StateDirectory
from torsion.system.clock import boot_clock

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import TransferFilesDict

# While the server is away, the run's end could not be recorded anyway. A missing host must not
# hold the run's slots for long.
_SERVER_PATIENCE_S = 24 * 3600.0
_HOST_PATIENCE_S = 30.0
# The host is well, and its couriers are busy with the owner's other files.
_QUEUED_FOR_LIMITS = 20
_MOST_BREAKS = 4
_REPLY_WITHIN_S = 40.0
_PROBE_WITHIN_S = 2.0
_PAUSES_S = (0.05, 2.0)

# Hosts and folders. A deputy lives for so short a time that these never go stale.
_unshared_folders: set[tuple[str, bytes]] = set()


class TransferSource(NamedTuple):
    """The run whose files are moved, as the server knows it."""

    home: str
    node: str
    job_id: str
    attempt: int
    limit_s: int

    @property
    def job_number(self) -> int:
        return int(self.job_id.partition(".")[0].partition("[")[0])


class OutputTransfer(NamedTuple):
    """Spooled output that is to go to another host."""

    host: str
    path: bytes  # In the spool.
    suffix: bytes  # To add to its final name.
    drops_partial: bool  # It replaces what an earlier run delivered at a checkpoint.
    began_at: float | None = None  # Of its run, on the boot clock, if that is known.


class TransferResult(NamedTuple):
    """Of moving one file."""

    failure: str = ""
    is_temporary: bool = False  # The other host could not be reached.
    # What was added to its name. It is not the parcel's if a newer file has that.
    suffix: bytes = b""
    displaced: bytes = b""  # What was added to the name of a file that had to make room.

    def describe(self, path: bytes, node: str, parcel: OutputTransfer) -> tuple[int, str]:
        """The state of the output that was meant for `path`, and what its owner must be told."""
        name = one_line(path)
        if self.displaced:
            return messages.DELIVERED, output_delivery.describe_displaced(path, self.displaced)
        if self.suffix not in (b"", parcel.suffix):
            other = one_line(path + self.suffix)
            return messages.DELIVERED, f"a newer file is at {name}, so the output is in {other}"
        if not self.failure:
            return messages.DELIVERED, ""
        failure = f"cannot write {name} ({self.failure.removeprefix(f'{name}: ')})"
        kept = f"on {node}, the output is in {one_line(parcel.path)}"
        if self.is_temporary:
            return messages.PENDING, f"{failure}; until it can be delivered, {kept}"
        return messages.UNDELIVERED, f"{failure}; {kept}"


Move = Callable[[BrokeredConnection], TransferResult]


class TransferClient:
    def __init__(
        self,
        sender: TransferSource,
        pause: Callable[[float], None],
        progress: transfer_protocol.Progress,
        *,
        patient: bool = True,
    ) -> None:
        """Unless it is `patient`, it does not wait for a host or a server that is away."""
        self.sender = sender
        self._pause = pause
        self._progress = progress
        self._patient = patient
        self._begun: set[str] = set()

    def is_shared(self, host: str, key: str, path: bytes) -> bool:
        """Whether that host sees a file that is made beside this path. In doubt, it does not."""
        folder = os.path.dirname(path)
        if (host, folder) not in _unshared_folders:
            marker = b"%s/.torsion-probe-%s" % (folder, os.urandom(12).hex().encode())
            with suppress(OSError, PbsError):
                os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
                try:
                    with closing(self._open(host, _PROBE_WITHIN_S)) as line:
                        line.await_connection()
                        line.send((transfer_server.PROBE, key, marker))
                        if line.receive():
                            return True
                        _unshared_folders.add((host, folder))
                finally:
                    os.unlink(marker)
        return False

    def stage(self, files: dict[str, tuple[str, bytes]], tmpdir: bytes) -> dict[str, str]:
        """Takes each file's host and local path by key, and returns why those failed that did."""
        moves = {
            key: (host, partial(self._stage, key, path, tmpdir))
            for key, (host, path) in files.items()
        }
        return {key: result.failure for key, result in self._move(moves).items() if result.failure}

    def deliver(self, parcels: dict[str, OutputTransfer]) -> dict[str, TransferResult]:
        return self._move(
            {
                key: (parcel.host, partial(self._deliver, key, parcel))
                for key, parcel in parcels.items()
            }
        )

    def _move(self, moves: Mapping[str, tuple[str, Move]]) -> dict[str, TransferResult]:
        results: dict[str, TransferResult] = {}
        for host in dict.fromkeys(host for host, _ in moves.values()):
            remaining = {key: move for key, (other, move) in moves.items() if other == host}
            result = self._move_with(host, remaining, results)
            results.update(dict.fromkeys(remaining, result))
        return results

    def _move_with(
        self, host: str, remaining: dict[str, Move], results: dict[str, TransferResult]
    ) -> TransferResult:
        """Returns why it gave up on what remains."""
        began = reached_since = boot_clock()
        pause_s, breaks, limit_s = _PAUSES_S[0], 0, self.sender.limit_s
        while True:
            connected = False
            try:
                with closing(self._open(host, _REPLY_WITHIN_S)) as line:
                    self._progress()
                    line.await_connection()
                    connected = True
                    line.socket.settimeout(limit_s)
                    for key, move in list(remaining.items()):
                        results[key] = move(line)
                        del remaining[key]
                return TransferResult()
            except PbsError as error:
                return TransferResult(str(error))
            except OSError as error:
                now, breaks = boot_clock(), breaks + connected
                if not (isinstance(error, RetryLater) and error.reached) or (
                    error.queued and now - began < _QUEUED_FOR_LIMITS * limit_s
                ):
                    reached_since = now
                if breaks >= _MOST_BREAKS:
                    return TransferResult(
                        "the copy was broken off again and again", is_temporary=True
                    )
                overdue = now - reached_since > min(_HOST_PATIENCE_S, limit_s)
                if overdue or now - began > _SERVER_PATIENCE_S or not self._patient:
                    return TransferResult(describe_error(error), is_temporary=True)
            self._progress()
            self._pause(pause_s)
            pause_s = min(pause_s * 2, _PAUSES_S[1])

    def _stage(
        self, key: str, path: bytes, tmpdir: bytes, line: BrokeredConnection
    ) -> TransferResult:
        line.send((transfer_server.MOVE, key, False))
        if key.startswith(output_paths.STAGE_IN):
            return TransferResult(transfer_protocol.receive(line, path, self._progress))
        transfer_protocol.send(line, transfer_protocol.matching(path), self._progress, tmpdir)
        return TransferResult(str(line.receive()))

    def _deliver(
        self, key: str, parcel: OutputTransfer, line: BrokeredConnection
    ) -> TransferResult:
        age_s = 0.0  # Not a time, because the two hosts' clocks may differ.
        with suppress(OSError):
            age_s = time.time() - os.path.getmtime(parcel.path)
        ran_s = None if parcel.began_at is None else boot_clock() - parcel.began_at
        number = self.sender.job_number
        naming = transfer_server.Naming(parcel.suffix, parcel.drops_partial, age_s, ran_s, number)
        line.send((transfer_server.MOVE, key, key in self._begun, *naming))
        self._begun.add(key)
        transfer_protocol.send(line, [parcel.path], self._progress)
        reply = line.receive()
        return (
            TransferResult(reply) if isinstance(reply, str) else TransferResult("", False, *reply)
        )

    def _open(self, host: str, timeout_s: float) -> BrokeredConnection:
        sender = self.sender
        request: TransferFilesDict = {
            "type": "send",
            "job": sender.job_id,
            "attempt": sender.attempt,
            "node": sender.node,
            "host": host,
        }
        return BrokeredConnection(StateDirectory(sender.home).client_socket, request, timeout_s)
