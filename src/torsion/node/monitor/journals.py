"""pbs_mom's side of the journal: claiming runs, and reading back what became of them.

Each journal has a second name, a hard link in another folder. So removing one file, or one folder,
loses nothing, and a run that is in neither folder was never claimed.
"""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from torsion.model.run import Ending, Image, RunEnd, RunId
from torsion.node.monitor.job_limits import RunLimits
from torsion.shepherd import journal

log = logging.getLogger(__name__)
_SPARE, _MOST_SPARES = "spare.", 256
_FILE_NAME = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)\.([0-9a-f]+)")
_IDENTITY_FILE = "identity"
_IDENTITY = re.compile(r"[0-9a-f]{8}")
Record = TypeVar("Record")


class JournalClaim(msgspec.Struct, frozen=True):
    version: int = journal.VERSION
    shepherd_pid: int = 0
    shepherd_start_ticks: int = 0
    cookie: bytes = b""
    limits: RunLimits = RunLimits()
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


class JournalContents(NamedTuple):
    claim: JournalClaim
    began_at: float | None
    leader: tuple[int, float] | None  # Its pid, and a time by which it had started.
    end: RunEnd | None
    prepared: bool = False
    concluded: RunEnd | None = None  # How the script ended, before its files were delivered.
    image: Image | None = None
    damage: str = ""  # Such as "empty". The run may then have begun, whatever else this says.
    was_rewritten: bool = False  # Its shepherd has undone some damage.


class JournalReader:
    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder, self._links = folder, f"{folder}.links"
        with open("/proc/sys/kernel/random/boot_id") as file:
            self._machine_boot = file.read().strip()[-12:]
        self._identity = self._read_identity() or self._make_identity()
        # Within one boot, a run that is not in the journal is known never to have begun.
        self.boot = f"{self._machine_boot}{self._identity}"
        self._earlier_boots: dict[RunId, str] = {}
        self._names: set[str] = set()  # Of the journals that should exist.
        self._closed: set[RunId] = set()
        self._spares: list[str] = []

    def is_since_reboot(self, boot: str) -> bool:
        """Whether its processes may be alive. Removing the identity changes the boot too."""
        return boot.startswith(self._machine_boot)

    def path(self, run: RunId) -> str:
        return f"{self._folder}/{self._name(run)}"

    def run_named(self, file_name: str) -> tuple[RunId, str] | None:
        match = _FILE_NAME.fullmatch(file_name)
        return (RunId(match[1], int(match[2]), int(match[3])), match[4]) if match else None

    def create(self, run: RunId, claim: JournalClaim) -> None:
        name = self._name(run)
        path, claim = f"{self._folder}/{name}", msgspec.structs.replace(claim, file_name=name)
        encoded = msgspec.msgpack.encode((journal.CLAIM, claim))
        if self._spares:
            journal.create_from_spare(self._spares.pop(), path, encoded)
        else:
            journal.create(path, encoded)
        self._names.add(name)
        with suppress(OSError):  # `repair` tries again.
            _link(path, f"{self._links}/{name}")

    def note_closed(self, run: RunId) -> None:
        """Nothing will write to its journal again, so another run may have the inode."""
        self._closed.add(run)

    def drop_spares(self) -> None:
        self._spares.clear()
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(_SPARE):
                    os.unlink(f"{self._folder}/{name}")

    def recover(self) -> Iterator[tuple[RunId, str, JournalContents]]:
        """Each journalled run, with the boot in which it was claimed."""
        for name in sorted(_names_in(self._folder) | _names_in(self._links)):
            if named := self.run_named(name):
                run, boot = named
                self._earlier_boots.pop(run, None)
                if boot != self.boot:
                    self._earlier_boots[run] = boot
                self._names.add(name)
                yield run, boot, self.read(run)

    def read(self, run: RunId) -> JournalContents:
        name = self._name(run)
        records, damage, is_checked = self._read_either(name)
        claim = _converted(records.get(journal.CLAIM), JournalClaim)
        if claim and claim.file_name not in ("", name):
            return JournalContents(JournalClaim(), None, None, None, damage="another run's")
        if claim is None:
            claim, damage = JournalClaim(), damage or "garbled"
        began_at = _converted(records.get(journal.BEGAN), float)
        if began_at is None and not is_checked:
            began_at = 0.0  # That record may have been cut off.
        image = _converted(records.get(journal.IMAGE), Image)

        def end_in(kind: str) -> RunEnd | None:
            end = _converted(records.get(kind), RunEnd)
            # Without its last image, a job that stopped at a checkpoint would repeat its work.
            lacks_image = damage and not (image and image.final)
            return None if end and end.ending is Ending.CHECKPOINTED and lacks_image else end

        return JournalContents(
            claim,
            began_at,
            _converted(records.get(journal.SPAWNED), tuple[int, float]),
            end_in(journal.ENDED),
            journal.PREPARED in records,
            end_in(journal.CONCLUDED),
            image,
            damage,
            journal.REWRITTEN in records,
        )

    def record_end(self, run: RunId, end: RunEnd) -> None:
        """For a run whose shepherd is gone, so that the next pbs_mom tells the same story."""
        name = self._name(run)
        records = self._read_either(name).records
        records[journal.ENDED] = msgspec.to_builtins(end, builtin_types=[bytes])
        # The two names may no longer be the same file.
        for folder in (self._folder, self._links):
            with suppress(OSError):
                journal.rewrite(f"{folder}/{name}", records)

    def discard(self, run: RunId) -> None:
        """To free and allocate inodes by the hundred slows every new file on that disk."""
        name = self._name(run)
        path = f"{self._folder}/{name}"
        with suppress(OSError):
            os.unlink(f"{self._links}/{name}")
        with suppress(OSError):
            if run in self._closed and len(self._spares) < _MOST_SPARES:
                os.rename(path, spare := f"{self._folder}/{_SPARE}{run.number}.{run.attempt}")
                self._spares.append(spare)
            else:
                os.unlink(path)
        self._names.discard(name)
        self._closed.discard(run)
        self._earlier_boots.pop(run, None)

    def repair(self) -> None:
        """Puts back the folders, and each journal's two names. Only pbs_mom may call it."""
        for folder in (self._folder, self._links):
            with suppress(FileExistsError):
                os.mkdir(folder)
        for name in self._names - _names_in(self._folder):
            path, link = f"{self._folder}/{name}", f"{self._links}/{name}"
            number = name.split("-")[1]
            if os.path.exists(link):
                _link(link, path)
            else:
                _touch(path)  # An empty journal means that its run may have begun.
            log.warning("the journal of job %s was removed, and has been put back", number)
        for name in self._names - _names_in(self._links):
            _link(f"{self._folder}/{name}", f"{self._links}/{name}")
        # This comes last, because it says that no journal of this boot is missing.
        if self._read_identity() != self._identity:
            self._write_identity(self._identity)

    def _name(self, run: RunId) -> str:
        boot = self._earlier_boots.get(run, self.boot)
        return f"{run.incarnation}-{run.number}-{run.attempt}.{boot}"

    def _read_either(self, name: str) -> journal.JournalRecords:
        """The link comes first, because a shepherd still writes there if the file was replaced."""
        linked = journal.read(f"{self._links}/{name}")
        if not linked.damage:
            return linked
        named = journal.read(f"{self._folder}/{name}")
        is_worse = named.damage == "missing" or len(named.records) < len(linked.records)
        return linked if named.damage and is_worse else named

    def _read_identity(self) -> str:
        """Empty if it is missing or damaged."""
        try:
            identity = os.readlink(f"{self._folder}/{_IDENTITY_FILE}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
            return ""
        return identity if _IDENTITY.fullmatch(identity) else ""

    def _make_identity(self) -> str:
        identity = os.urandom(4).hex()
        try:
            # A link is made in one step, and usually takes no disk space.
            os.symlink(identity, f"{self._folder}/{_IDENTITY_FILE}")
        except FileExistsError:
            if made_meanwhile := self._read_identity():
                return made_meanwhile
            self._write_identity(identity)
        return identity

    def _write_identity(self, identity: str) -> None:
        path = f"{self._folder}/{_IDENTITY_FILE}"
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(identity, path)


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except FileNotFoundError:
        return set()


def _link(path: str, link: str) -> None:
    """Where there are no hard links, an empty file still shows that the run was claimed."""
    try:
        os.link(path, link)
    except OSError:
        _touch(link)


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def _converted(fields: Any, record_type: type[Record]) -> Record | None:
    try:
        return msgspec.convert(fields, record_type)
    except msgspec.ValidationError:
        return None
