"""pbs_mom's side of the journal: claiming runs, and reading back what became of them."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from torsion.model.run import Image, RunEnd, RunId
from torsion.node.limits import Limits
from torsion.shepherd import journal

log = logging.getLogger(__name__)
_SPARE, _MOST_SPARES = "spare.", 256
_FILE_NAME = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)\.(.+)")
_IDENTITY_FILE = "identity"
Record = TypeVar("Record")


class Claim(msgspec.Struct, frozen=True):
    version: int = journal.VERSION
    shepherd_pid: int = 0
    shepherd_start_ticks: int = 0
    cookie: bytes = b""
    limits: Limits = Limits()
    user: str = ""
    uid: int = -1
    contained: bool = False  # A cgroup holds it to its memory.
    # For when the shepherd cannot clean up.
    files: tuple[bytes, ...] = ()
    tmpdir: bytes = b""
    # For momctl.
    job_id: str = ""
    rank: int = 0
    slots: int = 0
    pinned: bool = False
    cpus: tuple[int, ...] = ()
    scratch: bytes = b""
    saves_at_shutdown: bool = False
    file_name: str = ""  # After a power loss, a reused file may have its earlier content.


class Progress(NamedTuple):
    claim: Claim
    began_at: float | None
    leader: tuple[int, float] | None  # Its pid, and a time by which it had started.
    end: RunEnd | None
    prepared: bool = False
    concluded: RunEnd | None = None  # How the script ended, before its files were delivered.
    image: Image | None = None


class Claims:
    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder = folder
        self.boot = self._identify_boot()
        self._earlier_boots: dict[RunId, str] = {}
        self._closed: set[RunId] = set()
        self._spares: list[str] = []

    def path(self, run: RunId) -> str:
        boot = self._earlier_boots.get(run, self.boot)
        return f"{self._folder}/{run.incarnation}-{run.number}-{run.attempt}.{boot}"

    def run_named(self, file_name: str) -> tuple[RunId, str] | None:
        match = _FILE_NAME.fullmatch(file_name)
        return (RunId(match[1], int(match[2]), int(match[3])), match[4]) if match else None

    def create(self, run: RunId, claim: Claim) -> None:
        path = self.path(run)
        claim = msgspec.structs.replace(claim, file_name=path.rpartition("/")[2])
        encoded = msgspec.msgpack.encode((journal.CLAIM, claim))
        if self._spares:
            journal.create_from(self._spares.pop(), path, encoded)
        else:
            journal.create(path, encoded)

    def note_closed(self, run: RunId) -> None:
        """Nothing will write to its journal again, so another run may have the inode."""
        self._closed.add(run)

    def drop_spares(self) -> None:
        self._spares.clear()
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(_SPARE):
                    os.unlink(f"{self._folder}/{name}")

    def recover(self) -> Iterator[tuple[RunId, str, Progress]]:
        """Each journalled run, with the boot in which it was claimed."""
        for name in sorted(os.listdir(self._folder)):
            if named := self.run_named(name):
                run, boot = named
                if boot != self.boot:
                    self._earlier_boots[run] = boot
                yield run, boot, self.read(run)

    def read(self, run: RunId) -> Progress:
        try:
            records = journal.read(self.path(run))
        except OSError as error:
            log.warning("cannot read a journal, so its run must be taken as begun: %s", error)
            return Progress(Claim(), 0.0, None, None)
        claim = _converted(records.get(journal.CLAIM), Claim) or Claim()
        if claim.file_name not in ("", os.path.basename(self.path(run))):
            return Progress(Claim(), 0.0, None, None)
        return Progress(
            claim,
            _converted(records.get(journal.BEGAN), float),
            _converted(records.get(journal.SPAWNED), tuple[int, float]),
            _converted(records.get(journal.ENDED), RunEnd),
            journal.PREPARED in records,
            _converted(records.get(journal.CONCLUDED), RunEnd),
            _converted(records.get(journal.IMAGE), Image),
        )

    def record_end(self, run: RunId, end: RunEnd) -> None:
        """For a run whose shepherd is gone, so that the next pbs_mom tells the same story."""
        with suppress(OSError), closing(journal.Writer(os.fsencode(self.path(run)))) as writer:
            writer.add(journal.ENDED, msgspec.to_builtins(end, builtin_types=[bytes]))

    def discard(self, run: RunId) -> None:
        """To free and allocate inodes by the hundred slows every new file on that disk."""
        with suppress(OSError):
            if run in self._closed and len(self._spares) < _MOST_SPARES:
                os.rename(
                    self.path(run), spare := f"{self._folder}/{_SPARE}{run.number}.{run.attempt}"
                )
                self._spares.append(spare)
            else:
                os.unlink(self.path(run))
        self._closed.discard(run)
        self._earlier_boots.pop(run, None)

    def _identify_boot(self) -> str:
        """Changes when the machine reboots, and also if the journal is wiped.

        Within one boot, a run that is not in the journal is known never to have begun.
        """
        path = f"{self._folder}/{_IDENTITY_FILE}"
        # A link is made in one step, and usually takes no disk space.
        with suppress(FileExistsError):
            os.symlink(os.urandom(4).hex(), path)
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()[-12:]}{os.readlink(path)}"


def _converted(fields: Any, record_type: type[Record]) -> Record | None:
    try:
        return msgspec.convert(fields, record_type)
    except msgspec.ValidationError:
        return None
