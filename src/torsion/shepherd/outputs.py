"""A run's output and error, from their opening to their delivery."""

import os

from torsion.pbs.streams import ERROR, OUTPUT, SPOOL_SUFFIXES
from torsion.pbs.text import one_line
from torsion.shepherd import streams
from torsion.shepherd.orders import Task, Template
from torsion.shepherd.shipping import Shipping
from torsion.shepherd.spares import remove_file
from torsion.shepherd.streams import Stream


class Outputs:
    """Until something is opened, as on a sister, both go nowhere."""

    def __init__(self, template: Template, task: Task, shipping: Shipping) -> None:
        self._node = one_line(template.final_variables[b"HOSTNAME"])
        self._task = task
        self._shipping = shipping
        self._streams: dict[str, Stream] = {}
        self.keeps_spool = False  # Even when it has been delivered.

    @property
    def output(self) -> Stream:
        return self._streams.get(OUTPUT) or self.error

    @property
    def error(self) -> Stream:
        if not self._streams:
            self._streams[""] = Stream.nowhere()
        return self._streams.get(ERROR) or next(iter(self._streams.values()))

    @property
    def spooled(self) -> bool:
        return any(stream.spool_path for stream in self._streams.values())

    def open(self) -> set[tuple[str, bytes]]:
        """Returns the hosts and folders that turned out to be shared."""
        task, shared = self._task, set()
        for key, (host, path, here) in task.streams.items():
            place = (host, path.rpartition(b"/")[0])
            if not here and (place in shared or self._shipping.is_shared(host, key, path)):
                here = path
                shared.add(place)
            self._streams[key] = Stream.open(here, self._spool_path(key), task.start_count)
        return shared

    def resume(self, saved: dict[str, tuple[bytes, int]]) -> None:
        self.close()
        for key, (path, _) in saved.items():
            self._streams[key] = Stream.resume(path, self._spool_path(key))

    def paths(self) -> dict[str, bytes]:
        return {key: stream.path for key, stream in self._streams.items() if key}

    def remove_spool(self) -> None:
        for key in SPOOL_SUFFIXES:
            remove_file(self._spool_path(key))

    def reopen(self) -> None:
        for key, (_, path, here) in self._task.streams.items():
            self._streams[key] = Stream.reopen(here or path, self._spool_path(key))

    def use_terminal(self, descriptor: int) -> None:
        self._streams[""] = Stream(descriptor)

    def close(self) -> list[str]:
        """Returns what the user must be told."""
        notes, remote = [], {}
        while self._streams:
            key, stream = self._streams.popitem()
            host, path, here = self._task.streams.get(key, ("", b"", b""))
            try:
                os.close(stream.descriptor)
            except OSError as error:
                notes.append(f"{one_line(path)} may be incomplete: {error.strerror}")
            if stream.spool_path and here:
                notes.append(self._settle(key, _try_copy(stream.spool_path, here)))
            elif stream.spool_path:
                remote[key] = (host, stream.spool_path)
        failures = self._shipping.move(remote)
        return notes + [self._settle(key, failures.get(key, "")) for key in remote]

    def _settle(self, key: str, failure: str) -> str:
        path, spool_path = one_line(self._task.streams[key][1]), self._spool_path(key)
        if not failure:
            if not self.keeps_spool:
                remove_file(spool_path)
            return ""
        kept = f"on {self._node}, the output is in {one_line(spool_path)}"
        return f"cannot write {path} ({failure.removeprefix(f'{path}: ')}); {kept}"

    def _spool_path(self, key: str) -> bytes:
        return self._task.spool_stem + SPOOL_SUFFIXES[key]


def _try_copy(source: bytes, target: bytes) -> str:
    """The job may have made the missing folder itself."""
    try:
        streams.copy(source, target)
    except OSError as error:
        return error.strerror or "it failed"
    return ""
