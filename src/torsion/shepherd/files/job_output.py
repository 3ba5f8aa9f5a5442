"""A run's output and error, from their opening to their delivery."""

import errno
import math
import os
import resource
from collections.abc import Callable
from contextlib import suppress

from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import ERROR, OUTPUT, SPOOL_SUFFIXES
from torsion.pbs.spool import PARTIAL_SUFFIX, run_suffix
from torsion.pbs.units import format_size
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.files import disk_space, output_delivery
from torsion.shepherd.files.inode_cache import remove_file
from torsion.shepherd.files.output_delivery import Destination, PartialFile
from torsion.shepherd.files.output_stream import OutputStream
from torsion.shepherd.files.transfer_client import OutputTransfer, TransferClient
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
)
from torsion.shepherd.untyped_messages import EndFields, KillReason
from torsion.system.clock import boot_clock

_RECOVERED_SUFFIX = b".recovered"
_QUICK_BYTES = 1 << 20
_FILE_LOOKS_S = (0.25, 5.0)


class JobOutput:
    """Until something is opened, as on a sister, both go nowhere."""

    def __init__(
        self,
        template: LaunchSpec,
        task: RunOrder,
        shipping: TransferClient,
        progress: Callable[[], object],
    ) -> None:
        self._node = one_line(template.first_node.encode())
        self._template = template
        self._task = task
        self._shipping = shipping
        self._progress = progress
        self._streams: dict[str, OutputStream] = {}
        self._destinations: dict[str, Destination] = {}  # Those that this node can reach.
        self._state = messages.DELIVERED
        self._suffixes: dict[str, bytes] = {}  # What was added to the streams' names.
        self._began_at: float | None = None
        self._disk_check_at = 0.0
        self._notes: list[str] = []
        self.losses: list[str] = []
        self._filled_spool = False
        self.keeps_spool = False  # Even when it has been delivered.

    @property
    def output(self) -> OutputStream:
        return self._streams.get(OUTPUT) or self.error

    @property
    def error(self) -> OutputStream:
        if not self._streams:
            self._streams[""] = OutputStream.nowhere()
        return self._streams.get(ERROR) or next(iter(self._streams.values()))

    @property
    def spooled(self) -> bool:
        return any(stream.spooled for stream in self._streams.values())

    @property
    def may_be_slow(self) -> bool:
        """Whether its delivery could take more than a moment."""
        return any(stream.largest_bytes > _QUICK_BYTES for stream in self._streams.values())

    def find_destinations(self) -> set[tuple[str, bytes]]:
        """Returns the hosts and folders that turned out to be shared."""
        shared, self._began_at = set(), boot_clock()
        for key, (host, path, here) in self._task.streams.items():
            place = (host, path.rpartition(b"/")[0])
            if not here and (place in shared or self._shipping.is_shared(host, key, path)):
                here = path
                shared.add(place)
            if here:
                self._destinations[key] = Destination(here, self._task.start_count, self._progress)
        return shared

    def open(self) -> None:
        again_s = math.inf
        for key in self._task.streams:
            path = b""
            if destination := self._destinations.get(key):
                destination.make_way(self._task.start_count)
                if destination.is_special or key in self._template.in_place_streams:
                    path = destination.path
            self._streams[key] = stream = OutputStream.create(path, self._spool_path(key))
            again_s = min(again_s, disk_space.look_at(stream))
            if stream.spooled and stream.loss:
                raise OSError(errno.ENOSPC, stream.loss, stream.path)
        self._disk_check_at = boot_clock() + again_s
        if self.spooled:
            disk_space.require_room_for_more(self._template.spool_directory)

    def resume(self, saved: dict[str, tuple[bytes, int]]) -> None:
        """After a restart, which has put the files back as they were."""
        self._close_all()
        for key, (path, size) in saved.items():
            spool_path = self._spool_path(key)
            if path.endswith(PARTIAL_SUFFIX) and key not in self._template.in_place_streams:
                self._streams[key] = OutputStream.create(b"", spool_path)
                self._streams[key].go_on_from(path, size)
            else:
                self._streams[key] = OutputStream.append_to(path or spool_path, spooled=not path)

    def reopen(self) -> None:
        """Whichever files a process that was killed had opened."""
        for key, (_, path, here) in self._task.streams.items():
            if here:
                self._destinations[key] = Destination(here, self._task.start_count, self._progress)
            with suppress(OSError):
                self._streams[key] = OutputStream.append_to(self._spool_path(key), spooled=True)
            if key not in self._streams and (here or key in self._template.in_place_streams):
                with suppress(OSError):
                    self._streams[key] = OutputStream.append_to(here or path, spooled=False)

    def use_terminal(self, descriptor: int) -> None:
        self._streams[""] = OutputStream(descriptor)

    def paths(self) -> dict[str, bytes]:
        """For an image. A path is empty if the stream is spooled."""
        return {
            key: b"" if stream.spooled else stream.path
            for key, stream in self._streams.items()
            if key
        }

    def save_partial(self) -> dict[str, bytes]:
        """As `paths`, after copying spooled output to where any node can go on with it."""
        paths = self.paths()
        for key, destination in self._destinations.items():
            if not paths[key] and not destination.is_special:
                with suppress(OSError):
                    spool_path, number = self._spool_path(key), self._shipping.sender.job_number
                    destination.deliver(spool_path, PARTIAL_SUFFIX, number, keep_spool=True)
                    paths[key] = destination.path + PARTIAL_SUFFIX
        return paths

    def next_check_s(self) -> float:
        """Looks at the files themselves grow rarer as the run goes on."""
        now = boot_clock()
        soonest_s, latest_s = _FILE_LOOKS_S
        again_s = max(soonest_s, min(latest_s, (now - (self._began_at or now)) / 10))
        return min(again_s, max(0.0, self._disk_check_at - now))

    def check(self) -> tuple[float, KillReason | None]:
        """Returns how soon to check again, and why the run must be ended, if it must."""
        try:
            for stream in self._streams.values():
                stream.compare_start()
            if (now := boot_clock()) >= self._disk_check_at:
                looks = map(disk_space.look_at, self._streams.values())
                self._disk_check_at = now + min(looks, default=math.inf)
        except disk_space.SpoolFilling as filling:
            return math.inf, self._verdict_for(filling.size)
        except OSError:
            return 1.0, None  # A file system that fails now is reported when the run ends.
        return self.next_check_s(), None

    def has_filled_spool(self) -> KillReason | None:
        """For a script that ended before the next look, perhaps because its writes failed."""
        for stream in self._streams.values():
            with suppress(OSError):
                if size := disk_space.size_if_it_filled(stream):
                    return self._verdict_for(size)
        return None

    def check_for_loss(self) -> None:
        """When the job's processes are gone, and before anything is added to their output."""
        limits = {kind: soft for kind, soft, _ in self._template.limits}
        for stream in self._streams.values():
            with suppress(OSError):
                stream.check_for_loss(limits.get(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY))

    def discard(self) -> None:
        """For a run that never began. The job's output is its next run's."""
        spooled = self.spooled
        self._close_all()
        if spooled and not self.keeps_spool:
            self.remove_spool()

    def remove_spool(self) -> None:
        for key in SPOOL_SUFFIXES:
            remove_file(self._spool_path(key))

    def deliver(self, suffix: bytes = b"", *, may_restart: bool = False) -> None:
        """Closes the streams. `suffix` is added to the names of those that are spooled."""
        # The copy from the last checkpoint stays for as long as a restart could need it.
        drops_partial = bool(self._task.restart_image) and not may_restart
        if any(destination.has_successor() for destination in self._destinations.values()):
            suffix = run_suffix(self._task.start_count)
        parcels = {}
        streams, self._streams = self._streams, {}
        for key, stream in streams.items():
            self._close(key, stream)
            if not stream.spooled:
                continue
            own_suffix = b"" if key in self._template.in_place_streams else suffix
            if key in self._destinations:
                self._deliver_here(key, own_suffix, drops_partial=drops_partial)
            else:
                host = self._task.streams[key][0]
                parcels[key] = OutputTransfer(
                    host, stream.path, own_suffix, drops_partial, self._began_at
                )
        for key, result in self._shipping.deliver(parcels).items():
            if not result.failure and not self.keeps_spool:
                remove_file(parcels[key].path)
            self._report(*result.describe(self._task.streams[key][1], self._node, parcels[key]))
            if result.suffix:
                self._suffixes[key] = result.suffix
            if result.failure:
                self._make_room(key)

    def added_to(self, end: EndFields) -> EndFields:
        """The run's end, with what became of its output."""
        note = "; ".join(self._notes)
        return end._replace(
            output=self._state,
            output_note=note,
            output_loss="; ".join(self.losses),
            output_suffixes=self._suffixes,
        )

    def _verdict_for(self, size: int) -> KillReason:
        self._filled_spool = True
        amount = format_size(size >> 10 << 10)
        note = f"job killed: its output, of {amount}, was filling the spool on {self._node}"
        return KillReason(exit_status.OVER_SPOOL, note, 0)

    def _close(self, key: str, stream: OutputStream) -> None:
        try:
            try:
                if key:
                    self._finish_writing(key, stream)
            finally:
                os.close(stream.descriptor)
        except OSError as error:
            stream.loss = stream.loss or error.strerror or "it cannot be written"
        if stream.loss:
            self.losses.append(f"{self._name(key)} may be incomplete: {stream.loss}")

    def _finish_writing(self, key: str, stream: OutputStream) -> None:
        if (status := stream.measure()) is None:
            return
        if stream.reserved_bytes:
            os.ftruncate(stream.descriptor, status.st_size)
        named = output_delivery.status_of(stream.path)
        if named is None or not os.path.samestat(named, status):
            self._recover(key, stream, is_taken=bool(named and named.st_size))
        elif stream.spooled:
            # The time of the run's end tells a late delivery which files are newer.
            os.utime(stream.descriptor)

    def _recover(self, key: str, stream: OutputStream, *, is_taken: bool) -> None:
        """The file has lost its name, but it is still open."""
        destination = self._destinations.get(key)
        if destination and not stream.spooled and destination.has_successor():
            return
        path = stream.path + _RECOVERED_SUFFIX if is_taken and not stream.spooled else stream.path
        os.makedirs(os.path.dirname(path), 0o700 if stream.spooled else 0o777, exist_ok=True)
        output_delivery.copy_through(stream.handle, PartialFile(path), self._progress)
        if not stream.spooled:
            where = "has been written again" if path == stream.path else f"is in {one_line(path)}"
            self._suffixes[key] = path.removeprefix(stream.path)
            what = "was removed or replaced while the job ran"
            self._report(messages.DELIVERED, f"{self._name(key)} {what}; the output {where}")

    def _deliver_here(self, key: str, suffix: bytes, *, drops_partial: bool) -> None:
        destination, spool_path = self._destinations[key], self._spool_path(key)
        try:
            number = self._shipping.sender.job_number
            displaced = destination.deliver(spool_path, suffix, number, keep_spool=self.keeps_spool)
        except OSError as error:
            kept = f"on {self._node}, the output is in {one_line(spool_path)}"
            failure = f"cannot write {self._name(key)} ({error.strerror or 'it failed'})"
            self._report(messages.UNDELIVERED, f"{failure}; {kept}")
            self._make_room(key)
            return
        if suffix:
            self._suffixes[key] = suffix
        if displaced:
            path = self._task.streams[key][1]
            self._report(messages.DELIVERED, output_delivery.describe_displaced(path, displaced))
        if drops_partial and not suffix:
            remove_file(destination.path + PARTIAL_SUFFIX)

    def _make_room(self, key: str) -> None:
        """Output that has filled the spool cannot stay there whole."""
        if not self._filled_spool:
            return
        with suppress(OSError):
            disk = os.statvfs(path := self._spool_path(key))
            kept_bytes = disk_space.harmless_bytes(disk.f_blocks * disk.f_frsize) >> 10 << 10
            if os.path.getsize(path) > kept_bytes:
                os.truncate(path, kept_bytes)
                self.losses.append(
                    f"only {format_size(kept_bytes)} of {self._name(key)} could be kept"
                )

    def _report(self, state: int, note: str) -> None:
        self._state = max(self._state, state)
        if note:
            self._notes.append(note)

    def _close_all(self) -> None:
        while self._streams:
            with suppress(OSError):
                os.close(self._streams.popitem()[1].descriptor)

    def _name(self, key: str) -> str:
        return one_line(self._task.streams[key][1])

    def _spool_path(self, key: str) -> bytes:
        return self._task.spool_stem + SPOOL_SUFFIXES[key]
