"""A run's standard output and error, from their opening to their delivery.

Streams are known by the keys of `torsion.pbs.output_paths`. Joined streams have only one key.
"""

import errno
import math
import os
import resource
from contextlib import suppress

from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import ERROR, OUTPUT, SPOOL_SUFFIXES
from torsion.pbs.spool import PARTIAL_SUFFIX, run_suffix
from torsion.pbs.units import format_size
from torsion.shepherd.files import collected_files, disk_space
from torsion.shepherd.files.output_destination import Destination, PartialFile, describe_displaced
from torsion.shepherd.files.output_stream import OutputStream, ProgressCallback
from torsion.shepherd.files.transfer_client import OutputTransfer, TransferClient
from torsion.shepherd.messages import KillReason
from torsion.shepherd.records import OutputState, RunEnd
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.system.clock import boot_clock
from torsion.system.files import remove_file, status_of

_NO_FILE = ""  # The key of a terminal, and of output that goes nowhere.
_RECOVERED_SUFFIX = b".recovered"
_MAX_QUICK_BYTES = 1 << 20
_MIN_CHECK_INTERVAL_S = 0.25
_MAX_CHECK_INTERVAL_S = 5.0


class JobOutput:
    """The streams of one run. Until they are opened, and always on a sister, both go nowhere."""

    def __init__(
        self,
        spec: LaunchSpec,
        order: RunOrder,
        transfers: TransferClient,
        progress: ProgressCallback,
    ) -> None:
        self._node = one_line(spec.first_node.encode())
        self._spec = spec
        self._order = order
        self._transfers = transfers
        self._progress = progress
        self._streams: dict[str, OutputStream] = {}
        self._destinations: dict[str, Destination] = {}  # Only those that this node can reach.
        self._directories: dict[str, bytes] = {}  # The same, for output that is collected.
        self._began_at: float | None = None
        self._disk_check_at = 0.0
        self._filled_spool = False
        self.keeps_spooled_files = False  # Even when they have been delivered.

        # What the run's end will say about the output.
        self._state = OutputState.DELIVERED
        self._notes: list[str] = []
        self.losses: list[str] = []
        self._suffixes: dict[str, bytes] = {}  # What was added to each stream's name.

    @property
    def output(self) -> OutputStream:
        return self._streams.get(OUTPUT) or self.error

    @property
    def error(self) -> OutputStream:
        if not self._streams:
            self._streams[_NO_FILE] = OutputStream.nowhere()
        return self._streams.get(ERROR) or next(iter(self._streams.values()))

    @property
    def spooled(self) -> bool:
        return any(stream.spooled for stream in self._streams.values())

    @property
    def may_be_slow(self) -> bool:
        """Whether the delivery could take more than a moment."""
        return any(stream.size_bytes > _MAX_QUICK_BYTES for stream in self._streams.values())

    def find_destinations(self) -> None:
        """Finds out which of the streams' final paths this node can reach."""
        self._began_at = boot_clock()
        for key, (host, path, local_path) in self._order.streams.items():
            # Spooled output arrives either way, but other output depends on the probe's answer.
            needs_answer = key in self._spec.in_place_streams or bool(self._spec.checkpoint_method)
            if local_path:
                self._add_destination(key, local_path)
            elif self._transfers.is_shared(host, key, path, patient=needs_answer):
                self._add_destination(key, path)

    def open(self) -> None:
        """Creates the streams, in the spool or under their final names. Raises OSError."""
        check_again_s = math.inf
        for key in self._order.streams:
            final_path = b""
            if destination := self._destinations.get(key):
                destination.take_over_from_earlier_run()
                if destination.is_special or key in self._spec.in_place_streams:
                    final_path = destination.path
            stream = self._streams[key] = OutputStream.create(final_path, self._spool_path(key))
            check_again_s = min(check_again_s, disk_space.check(stream))
            if stream.spooled and stream.loss:
                raise OSError(errno.ENOSPC, stream.loss, stream.path)
        self._disk_check_at = boot_clock() + check_again_s
        if self.spooled:
            disk_space.require_space_for_user(self._spec.spool_directory)

    def resume(self, saved: dict[str, tuple[bytes, int]]) -> None:
        """Opens the streams that an image lists, after the restore has put the files back."""
        self._close_all()
        for key, (path, size_bytes) in saved.items():
            spool_path = self._spool_path(key)
            if path.endswith(PARTIAL_SUFFIX) and key not in self._spec.in_place_streams:
                self._streams[key] = OutputStream.create(b"", spool_path)
                self._streams[key].restore_from(path, size_bytes)
            else:
                self._streams[key] = OutputStream.append_to(path or spool_path, spooled=not path)

    def reopen(self) -> None:
        """Opens whichever files an executor had open when it was killed."""
        for key, (_, path, local_path) in self._order.streams.items():
            if local_path:
                self._add_destination(key, local_path)
            with suppress(OSError):
                self._streams[key] = OutputStream.append_to(self._spool_path(key), spooled=True)
            if key not in self._streams and (local_path or key in self._spec.in_place_streams):
                with suppress(OSError):
                    self._streams[key] = OutputStream.append_to(local_path or path, spooled=False)
            if key not in self._streams and self._is_collected(key):
                # The executor may have collected it. Then the server has its place looked for.
                self._state = OutputState.UNKNOWN

    def use_terminal(self, descriptor: int) -> None:
        self._streams[_NO_FILE] = OutputStream(descriptor)

    def paths(self) -> dict[str, bytes]:
        """Returns each stream's path for an image. The path of a spooled stream is empty."""
        return {
            key: b"" if stream.spooled else stream.path
            for key, stream in self._streams.items()
            if key != _NO_FILE
        }

    def save_partial(self) -> dict[str, bytes]:
        """Copies spooled output to where any node can continue it, and returns the new `paths`."""
        paths = self.paths()
        for key, destination in self._destinations.items():
            if not paths[key] and not destination.is_special:
                with suppress(OSError):
                    self._deliver_to(destination, key, PARTIAL_SUFFIX, keep_spooled=True)
                    paths[key] = destination.path + PARTIAL_SUFFIX
        return paths

    def next_check_s(self) -> float:
        """Returns the seconds until `check` is due. Checks grow rarer as the run goes on."""
        now = boot_clock()
        elapsed_s = now - (self._began_at or now)
        interval_s = max(_MIN_CHECK_INTERVAL_S, min(_MAX_CHECK_INTERVAL_S, elapsed_s / 10))
        return min(interval_s, max(0.0, self._disk_check_at - now))

    def check(self) -> tuple[float, KillReason | None]:
        """Checks for truncation and for a filling spool, as a `RegularCheck` of the wait loop."""
        try:
            for stream in self._streams.values():
                stream.compare_start()
            now = boot_clock()
            if now >= self._disk_check_at:
                intervals_s = map(disk_space.check, self._streams.values())
                self._disk_check_at = now + min(intervals_s, default=math.inf)
        except disk_space.SpoolFilling as filling:
            return math.inf, self._blame_for_filling_spool(filling)
        except OSError:
            return 1.0, None  # A file system that fails now is reported when the run ends.
        return self.next_check_s(), None

    def kill_reason_if_spool_filled(self) -> KillReason | None:
        """Checks the spool for a script that has ended, perhaps because its writes failed."""
        try:
            for stream in self._streams.values():
                with suppress(OSError):
                    disk_space.check_spool_is_not_full(stream)
        except disk_space.SpoolFilling as filling:
            return self._blame_for_filling_spool(filling)
        return None

    def check_for_loss(self) -> None:
        """Looks for signs of failed writes. Call it before adding anything to the job's output."""
        soft_limits = {kind: soft for kind, soft, _ in self._spec.limits}
        size_limit_bytes = soft_limits.get(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
        for stream in self._streams.values():
            with suppress(OSError):
                stream.check_for_loss(size_limit_bytes)

    def discard(self) -> None:
        """Drops the output of a run that never began. The job's next run will write its own."""
        was_spooled = self.spooled
        self._close_all()
        if was_spooled and not self.keeps_spooled_files:
            self.remove_spooled_files()

    def remove_spooled_files(self) -> None:
        for key in SPOOL_SUFFIXES:
            remove_file(self._spool_path(key))

    def deliver(self, suffix: bytes = b"", *, may_restart: bool = False) -> None:
        """Closes the streams, and delivers the spooled ones with `suffix` added to their names."""
        # The copy from the last checkpoint stays for as long as a restart could need it.
        drops_partial = self._order.restart_image is not None and not may_restart
        if any(destination.has_successor() for destination in self._destinations.values()):
            suffix = run_suffix(self._order.start_count)
        streams = self._streams
        self._streams = {}
        remote: dict[str, OutputTransfer] = {}
        for key, stream in streams.items():
            self._close(key, stream)
            if not stream.spooled:
                continue
            own_suffix = b"" if key in self._spec.in_place_streams else suffix
            host, _, _ = self._order.streams[key]
            if key in self._destinations:
                self._deliver_locally(key, own_suffix, drops_partial=drops_partial)
            elif self._is_collected(key) and not (stream.size_bytes or stream.loss):
                self._remove_delivered(key)
            elif key in self._directories:
                self._collect_locally(key)
            elif self._is_collected(key):
                remote[key] = OutputTransfer(host, stream.path, label=self._transfers.source.label)
            else:
                remote[key] = OutputTransfer(
                    host, stream.path, own_suffix, drops_partial, self._began_at
                )
        if remote:
            self._deliver_remotely(remote)

    def added_to(self, end: RunEnd) -> RunEnd:
        """Returns the run's end, with what became of its output."""
        return end._replace(
            output=self._state,
            output_note="; ".join(self._notes),
            output_loss="; ".join(self.losses),
            output_suffixes=self._suffixes,
        )

    def _add_destination(self, key: str, path: bytes) -> None:
        if self._is_collected(key):
            self._directories[key] = path
        else:
            self._destinations[key] = Destination(path, self._order.start_count, self._progress)

    def _is_collected(self, key: str) -> bool:
        return self._spec.collects_output and self._final_path(key) != b"/dev/null"

    def _blame_for_filling_spool(self, filling: disk_space.SpoolFilling) -> KillReason:
        self._filled_spool = True
        amount = format_size(_whole_kilobytes(filling.size_bytes))
        note = f"job killed: its output, of {amount}, was filling the spool on {self._node}"
        return KillReason(exit_status.OVER_SPOOL, note, 0)

    def _close(self, key: str, stream: OutputStream) -> None:
        try:
            try:
                if key != _NO_FILE:
                    self._finish_writing(key, stream)
            finally:
                os.close(stream.descriptor)
        except OSError as error:
            stream.loss = stream.loss or error.strerror or "it cannot be written"
        if stream.loss:
            self.losses.append(f"{self._shown_path(key)} may be incomplete: {stream.loss}")

    def _finish_writing(self, key: str, stream: OutputStream) -> None:
        status = stream.measure()
        if status is None:
            return
        if stream.allocated_bytes:
            os.ftruncate(stream.descriptor, status.st_size)  # This frees the blocks beyond the end.
        at_path = status_of(stream.path)
        if at_path is None or not os.path.samestat(at_path, status):
            self._recover(key, stream, path_is_taken=bool(at_path and at_path.st_size))
        elif stream.spooled:
            # The file gets the time of the run's end, so a late delivery can tell what is newer.
            os.utime(stream.descriptor)

    def _recover(self, key: str, stream: OutputStream, *, path_is_taken: bool) -> None:
        """Writes a file again that was removed or replaced, from the descriptor that is open."""
        destination = self._destinations.get(key)
        if destination and not stream.spooled and destination.has_successor():
            return  # A later run of the job has set the file aside.
        suffix = _RECOVERED_SUFFIX if path_is_taken and not stream.spooled else b""
        path = stream.path + suffix
        os.makedirs(os.path.dirname(path), 0o700 if stream.spooled else 0o777, exist_ok=True)
        PartialFile(path).copy_from(stream.proc_path, self._progress)
        if not stream.spooled:
            self._suffixes[key] = suffix
            what = f"{self._shown_path(key)} was removed or replaced while the job ran"
            where = f"is in {one_line(path)}" if suffix else "has been written again"
            self._report(OutputState.DELIVERED, f"{what}; the output {where}")

    def _deliver_to(
        self, destination: Destination, key: str, suffix: bytes, *, keep_spooled: bool
    ) -> bytes:
        spool_path, job_number = self._spool_path(key), self._transfers.source.job_number
        return destination.deliver(spool_path, suffix, job_number, keep_spooled=keep_spooled)

    def _deliver_locally(self, key: str, suffix: bytes, *, drops_partial: bool) -> None:
        destination = self._destinations[key]
        try:
            displaced_suffix = self._deliver_to(
                destination, key, suffix, keep_spooled=self.keeps_spooled_files
            )
        except OSError as error:
            self._report_undelivered(key, error)
            return
        if suffix:
            self._suffixes[key] = suffix
        if displaced_suffix:
            note = describe_displaced(self._final_path(key), displaced_suffix)
            self._report(OutputState.DELIVERED, note)
        if drops_partial and not suffix:
            remove_file(destination.path + PARTIAL_SUFFIX)

    def _collect_locally(self, key: str) -> None:
        directory, label = self._directories[key], self._transfers.source.label
        try:
            with open(self._spool_path(key), "rb", buffering=0) as spooled:
                place = collected_files.append(directory, spooled.fileno(), label, self._progress)
        except OSError as error:
            self._report_undelivered(key, error)
        else:
            self._suffixes[key] = place
            self._remove_delivered(key)

    def _remove_delivered(self, key: str) -> None:
        if not self.keeps_spooled_files:
            remove_file(self._spool_path(key))

    def _report_undelivered(self, key: str, error: OSError) -> None:
        failure = f"cannot write {self._shown_path(key)} ({error.strerror or 'it failed'})"
        kept = f"on {self._node}, the output is in {one_line(self._spool_path(key))}"
        self._report(OutputState.UNDELIVERED, f"{failure}; {kept}")
        self._shorten_if_spool_filled(key)

    def _deliver_remotely(self, outputs: dict[str, OutputTransfer]) -> None:
        for key, result in self._transfers.deliver(outputs).items():
            if not result.failure:
                self._remove_delivered(key)
            self._report(*result.describe(self._final_path(key), self._node, outputs[key]))
            if result.suffix:
                self._suffixes[key] = result.suffix
            if result.failure:
                self._shorten_if_spool_filled(key)

    def _shorten_if_spool_filled(self, key: str) -> None:
        """Truncates undelivered output that has filled the spool, since other jobs need that."""
        if not self._filled_spool:
            return
        path = self._spool_path(key)
        with suppress(OSError):
            disk = os.statvfs(path)
            kept_bytes = _whole_kilobytes(disk_space.harmless_bytes(disk.f_blocks * disk.f_frsize))
            if os.path.getsize(path) > kept_bytes:
                os.truncate(path, kept_bytes)
                kept = format_size(kept_bytes)
                self.losses.append(f"only {kept} of {self._shown_path(key)} could be kept")

    def _report(self, state: OutputState, note: str) -> None:
        """Records what became of one stream. The run's end has the worst state of any stream."""
        if state > OutputState.DELIVERED:
            self._state = max(self._state, state)
        if note:
            self._notes.append(note)

    def _close_all(self) -> None:
        while self._streams:
            _, stream = self._streams.popitem()
            with suppress(OSError):
                os.close(stream.descriptor)

    def _final_path(self, key: str) -> bytes:
        """Returns the stream's path as the user gave it, on the host that it is meant for."""
        _, path, _ = self._order.streams[key]
        return path

    def _shown_path(self, key: str) -> str:
        return one_line(self._final_path(key))

    def _spool_path(self, key: str) -> bytes:
        return self._order.spool_stem + SPOOL_SUFFIXES[key]


def _whole_kilobytes(size_bytes: int) -> int:
    """Rounds a number of bytes down to a multiple of 1024."""
    return size_bytes >> 10 << 10
