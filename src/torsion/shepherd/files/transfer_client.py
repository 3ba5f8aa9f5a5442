"""The transfer client: a run's side of copying its files to or from another host.

It asks the server for a brokered connection to a transfer server on that host.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torsion.pbs import collected_output, output_paths
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import describe_error, one_line
from torsion.pbs.ids import number_in
from torsion.protocol.streams.brokered_connection import BrokeredConnection, RetryLater
from torsion.shepherd.files import transfer_protocol, transfer_server
from torsion.shepherd.files.output_destination import describe_displaced
from torsion.shepherd.files.output_stream import ProgressCallback
from torsion.shepherd.records import OutputState
from torsion.state_directory import StateDirectory
from torsion.system.clock import boot_clock

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import TransferFilesDict

# No attempt to reach a transfer server takes longer than this.
MAX_CONNECT_S = 45
_REPLY_WITHIN_S = 40.0
_PROBE_WITHIN_S = 2.0

# While the server is away, the run's end could not be recorded anyway.
_MAX_WAIT_FOR_SERVER_S = 24 * 3600.0
# A host that is away must not keep the run's slots taken for long.
_MAX_WAIT_FOR_HOST_S = 30.0
# A host whose transfer servers are busy with the owner's other files gets this many set-up limits.
_MAX_QUEUED_LIMITS = 20
_MAX_BROKEN_CONNECTIONS = 4
_MIN_RETRY_PAUSE_S = 0.05
_MAX_RETRY_PAUSE_S = 2.0


class RemoteDirectory(NamedTuple):
    """A directory on another host, which this node may or may not share."""

    host: str
    path: bytes


# The directories that a probe has found not to be shared. An executor lives for so short a time
# that these never go stale.
_unshared_directories: set[RemoteDirectory] = set()


class TransferSource(NamedTuple):
    """The run whose files are copied, as the server knows it."""

    state_directory: str
    node: str
    job_id: str
    attempt: int
    limit_s: int  # For each step of a copy.

    @property
    def job_number(self) -> int:
        return number_in(self.job_id)

    @property
    def label(self) -> bytes:
        """The run's name in collected output."""
        return collected_output.label_of(self.job_id, self.attempt)


class OutputTransfer(NamedTuple):
    """Spooled output that must go to another host."""

    host: str
    spool_path: bytes
    suffix: bytes = b""  # To add to its final name.
    drops_partial: bool = False  # It replaces what an earlier run delivered at a checkpoint.
    began_at: float | None = None  # When its run began, on the boot clock, if that is known.
    label: bytes = b""  # If this is set, the output is collected under this label.


class TransferResult(NamedTuple):
    """What became of one file."""

    failure: str = ""
    is_temporary: bool = False  # The failure is that the other host could not be reached.
    # What was added to its name. It differs from the wanted suffix if a newer file has that name.
    # For collected output, it is the place within the directory.
    suffix: bytes = b""
    displaced_suffix: bytes = b""  # What was added to the name of a file that was in the way.

    def describe(self, path: bytes, node: str, output: OutputTransfer) -> tuple[OutputState, str]:
        """Returns the state of the output that was meant for `path`, and a note for its owner."""
        name = one_line(path)
        if self.displaced_suffix:
            return OutputState.DELIVERED, describe_displaced(path, self.displaced_suffix)
        if self.suffix not in (b"", output.suffix) and not output.label:
            other = one_line(path + self.suffix)
            return OutputState.DELIVERED, f"a newer file is at {name}, so the output is in {other}"
        if not self.failure:
            return OutputState.DELIVERED, ""
        failure = f"cannot write {name} ({self.failure.removeprefix(f'{name}: ')})"
        kept = f"on {node}, the output is in {one_line(output.spool_path)}"
        if self.is_temporary:
            return OutputState.PENDING, f"{failure}; until it can be delivered, {kept}"
        return OutputState.UNDELIVERED, f"{failure}; {kept}"


# It copies one file over a connection, and raises OSError if the connection breaks.
_Copy = Callable[[BrokeredConnection], TransferResult]


class TransferClient:
    """Copies the files of one run. Files are known by the keys of `torsion.pbs.output_paths`."""

    def __init__(
        self,
        source: TransferSource,
        pause: Callable[[float], None],
        progress: ProgressCallback,
        *,
        retries: bool = True,
    ) -> None:
        """Without `retries`, the client does not wait for a host or a server that is away."""
        self.source = source
        self._pause = pause
        self._progress = progress
        self._retries = retries
        self._attempted_keys: set[str] = set()
        self._unanswered_probes: dict[str, RemoteDirectory] = {}  # By key.
        self._shared_directories: set[RemoteDirectory] = set()

    def is_shared(self, host: str, key: str, path: bytes, *, patient: bool) -> bool:
        """Whether the host sees a file that this node makes beside `path`. In doubt, it is no.

        Unless it is `patient`, the probe does not hold the run up for long if the host is busy.
        """
        directory = RemoteDirectory(host, os.path.dirname(path))
        if directory in self._shared_directories:
            return True
        if directory in _unshared_directories:
            return False
        if directory in self._unanswered_probes.values() and not patient:
            return False
        timeout_s = _REPLY_WITHIN_S if patient else _PROBE_WITHIN_S
        with suppress(OSError, PbsError), _marker_in(directory.path) as marker:
            self._unanswered_probes[key] = directory
            with closing(self._connect(host, timeout_s)) as connection:
                self._progress()
                connection.await_connection()
                self._probe(connection, key, marker)
        return directory in self._shared_directories

    def take_shared_directories(self) -> set[RemoteDirectory]:
        """Returns the directories that probes have shown to be shared, and forgets them."""
        found, self._shared_directories = self._shared_directories, set()
        return found

    def stage(self, files: dict[str, tuple[str, bytes]], tmpdir: bytes) -> dict[str, str]:
        """Stages files in or out, given their hosts and local paths. Returns the failures."""
        copies = {
            key: (host, partial(self._stage_file, key, path, tmpdir))
            for key, (host, path) in files.items()
        }
        results = self._copy_all(copies)
        return {key: result.failure for key, result in results.items() if result.failure}

    def deliver(self, outputs: dict[str, OutputTransfer]) -> dict[str, TransferResult]:
        """Sends spooled output to its hosts."""
        copies = {}
        for key, output in outputs.items():
            copy = self._collect_file if output.label else self._deliver_file
            copies[key] = (output.host, partial(copy, key, output))
        return self._copy_all(copies)

    def search(self, hosts: dict[str, str]) -> dict[str, TransferResult]:
        """Looks for the places of streams that may have been collected, given each one's host."""
        return self._copy_all(
            {key: (host, partial(self._search, key)) for key, host in hosts.items()}
        )

    def _probe(self, connection: BrokeredConnection, key: str, marker: bytes) -> None:
        """Asks the other host whether it sees the marker, and records the answer."""
        connection.send((transfer_server.PROBE, key, marker))
        is_seen = connection.receive()
        directory = self._unanswered_probes.pop(key)
        if is_seen:
            self._shared_directories.add(directory)
        else:
            _unshared_directories.add(directory)

    def _repeat_probes(self, connection: BrokeredConnection, keys: Iterable[str]) -> None:
        """Repeats the probes that got no answer in time, over the connection of a delivery.

        Every probe and every delivery costs the other host a process. So a busy host would stay
        too busy to answer any probe, and the node would never learn that it needs neither.
        """
        with suppress(OSError):
            for key in keys:
                if directory := self._unanswered_probes.get(key):
                    with _marker_in(directory.path) as marker:
                        self._probe(connection, key, marker)

    def _copy_all(self, copies: Mapping[str, tuple[str, _Copy]]) -> dict[str, TransferResult]:
        by_host: dict[str, dict[str, _Copy]] = {}
        for key, (host, copy) in copies.items():
            by_host.setdefault(host, {})[key] = copy
        results: dict[str, TransferResult] = {}
        for host, host_copies in by_host.items():
            results |= self._copy_with_host(host, host_copies)
        return results

    def _copy_with_host(self, host: str, copies: dict[str, _Copy]) -> dict[str, TransferResult]:
        """Makes the copies over one connection, and connects again if that breaks."""
        results: dict[str, TransferResult] = {}
        policy = _RetryPolicy(self.source.limit_s, retries=self._retries)
        while True:
            was_connected = False
            try:
                with closing(self._connect(host, _REPLY_WITHIN_S)) as connection:
                    self._progress()
                    connection.await_connection()
                    was_connected = True
                    connection.socket.settimeout(self.source.limit_s)
                    for key, copy in copies.items():
                        if key not in results:
                            results[key] = copy(connection)
                    self._repeat_probes(connection, copies)
                return results
            except PbsError as error:
                failure: TransferResult | None = TransferResult(str(error))
            except OSError as error:
                failure = policy.result_if_giving_up(error, was_connected=was_connected)
            if failure is not None:
                return {key: results.get(key, failure) for key in copies}
            self._progress()
            self._pause(policy.next_pause_s())

    def _stage_file(
        self, key: str, path: bytes, tmpdir: bytes, connection: BrokeredConnection
    ) -> TransferResult:
        connection.send((transfer_server.COPY, key, False))
        if key.startswith(output_paths.STAGE_IN):
            try:
                transfer_protocol.receive(connection, path, self._progress)
            except transfer_protocol.CopyFailed as failure:
                return TransferResult(str(failure))
            return TransferResult()
        sources = transfer_protocol.expand_glob(path)
        transfer_protocol.send(connection, sources, self._progress, tmpdir)
        return TransferResult(str(connection.receive()))

    def _deliver_file(
        self, key: str, output: OutputTransfer, connection: BrokeredConnection
    ) -> TransferResult:
        # Durations are sent instead of times, because the two hosts' clocks may differ.
        since_end_s = 0.0
        with suppress(OSError):
            since_end_s = time.time() - os.path.getmtime(output.spool_path)
        since_beginning_s = None if output.began_at is None else boot_clock() - output.began_at
        naming = transfer_server.Naming(
            output.suffix,
            output.drops_partial,
            since_end_s,
            since_beginning_s,
            self.source.job_number,
        )
        is_retry = key in self._attempted_keys
        connection.send((transfer_server.COPY, key, is_retry, *naming))
        self._attempted_keys.add(key)
        transfer_protocol.send(connection, [output.spool_path], self._progress)
        reply = connection.receive()
        if isinstance(reply, str):
            return TransferResult(reply)
        suffix, displaced_suffix = reply
        return TransferResult(suffix=suffix, displaced_suffix=displaced_suffix)

    def _collect_file(
        self, key: str, output: OutputTransfer, connection: BrokeredConnection
    ) -> TransferResult:
        connection.send((transfer_server.COLLECT, key, output.label))
        transfer_protocol.send(connection, [output.spool_path], self._progress)
        reply = connection.receive()
        return TransferResult(reply) if isinstance(reply, str) else TransferResult(suffix=reply)

    def _search(self, key: str, connection: BrokeredConnection) -> TransferResult:
        connection.send((transfer_server.SEARCH, key, self.source.label))
        return TransferResult(suffix=connection.receive())

    def _connect(self, host: str, timeout_s: float) -> BrokeredConnection:
        source = self.source
        request: TransferFilesDict = {
            "type": "send",
            "job": source.job_id,
            "attempt": source.attempt,
            "node": source.node,
            "host": host,
        }
        socket_path = StateDirectory(source.state_directory).client_socket
        return BrokeredConnection(socket_path, request, timeout_s)


@contextmanager
def _marker_in(directory: bytes) -> Iterator[bytes]:
    """Creates an empty file with a random name, for another host to look for."""
    marker = b"%s/.torsion-probe-%s" % (directory, os.urandom(12).hex().encode())
    os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    try:
        yield marker
    finally:
        os.unlink(marker)


class _RetryPolicy:
    """Decides how long to go on trying to reach one host."""

    def __init__(self, limit_s: int, *, retries: bool) -> None:
        self._limit_s = limit_s
        self._retries = retries
        self._began_at = boot_clock()
        self._host_missing_since = self._began_at
        self._broken_count = 0
        self._pause_s = _MIN_RETRY_PAUSE_S

    def result_if_giving_up(self, error: OSError, *, was_connected: bool) -> TransferResult | None:
        """Notes a failed attempt. Returns None if another attempt should follow."""
        now = boot_clock()
        if was_connected:
            self._broken_count += 1
        if not self._blames_host(error, now):
            self._host_missing_since = now
        if self._broken_count >= _MAX_BROKEN_CONNECTIONS:
            return TransferResult("the copy was broken off again and again", is_temporary=True)
        host_is_overdue = now - self._host_missing_since > min(_MAX_WAIT_FOR_HOST_S, self._limit_s)
        server_is_overdue = now - self._began_at > _MAX_WAIT_FOR_SERVER_S
        if host_is_overdue or server_is_overdue or not self._retries:
            return TransferResult(describe_error(error), is_temporary=True)
        return None

    def next_pause_s(self) -> float:
        pause_s = self._pause_s
        self._pause_s = min(pause_s * 2, _MAX_RETRY_PAUSE_S)
        return pause_s

    def _blames_host(self, error: OSError, now: float) -> bool:
        """Whether the server answered, and said that the host is away or too long busy."""
        if not isinstance(error, RetryLater) or not error.reached:
            return False
        return not (error.queued and now - self._began_at < _MAX_QUEUED_LIMITS * self._limit_s)
