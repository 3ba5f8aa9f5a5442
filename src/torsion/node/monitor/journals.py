"""pbs_mom's side of the runs' journals: creating them, reading them back and removing them.

pbs_mom *claims* a run by creating its journal, and the run's shepherd then appends to that file.
`torsion.shepherd.journal` defines the format.

Each journal has a second name, which is a hard link in another directory. So removing one file or
one directory loses nothing, and a run that is in neither directory was never claimed.
"""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from torsion.daemon.clock import boot_id
from torsion.model.run import Ending, Image, RunEnd, RunId
from torsion.node.monitor.memory_and_cpu_limits import RunLimits
from torsion.shepherd import journal
from torsion.system import processes

log = logging.getLogger(__name__)

# A journal is named INCARNATION-JOB-ATTEMPT.BOOT.
_FILE_NAME = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)\.([0-9a-f]+)")
_SPARE_PREFIX = "spare."
_MAX_SPARES = 256
_IDENTITY_FILE = "identity"
_IDENTITY = re.compile(r"[0-9a-f]{8}")

_Record = TypeVar("_Record")


class JournalClaim(msgspec.Struct, frozen=True):
    """The first record of a journal, which pbs_mom writes. The fields are stored by name."""

    version: int = journal.VERSION
    shepherd_pid: int = 0
    shepherd_start_ticks: int = 0
    cookie: bytes = b""  # A secret in the environment of the run's processes.
    limits: RunLimits = RunLimits()
    user: str = ""
    uid: int = -1
    contained: bool = False  # A cgroup enforces the run's memory limit.
    # pbs_mom removes these two if the shepherd cannot.
    files: tuple[bytes, ...] = ()
    tmpdir: bytes = b""
    # momctl shows these three.
    job_id: str = ""
    rank: int = 0
    slots: int = 0
    pinned: bool = False
    cpus: tuple[int, ...] = ()
    scratch: bytes = b""  # The working directory for checkpoints, if the job can take any.
    saves_at_shutdown: bool = False  # The job is checkpointed when pbs_mom stops.
    # The journal's own name. After a power loss, a reused file may have an earlier run's content.
    file_name: str = ""

    def find_shepherd(self) -> processes.Process | None:
        """Returns the run's shepherd, if it is still alive."""
        return processes.find(self.shepherd_pid, self.shepherd_start_ticks)


class JournalContents(NamedTuple):
    """What a journal says about its run."""

    claim: JournalClaim
    began_at: float | None
    # The pid of the job's first process, and a time by which that process had started.
    leader: tuple[int, float] | None
    end: RunEnd | None
    prepared: bool = False
    concluded: RunEnd | None = None  # How the script ended, before its files were delivered.
    image: Image | None = None
    damage: str = ""  # Such as "empty". The run may then have begun, whatever the rest says.
    was_rewritten: bool = False  # The shepherd has repaired some damage.


def parse_journal_name(file_name: str) -> tuple[RunId, str] | None:
    """Returns the run and the boot in a journal's file name, or None for any other file."""
    match = _FILE_NAME.fullmatch(file_name)
    if match is None:
        return None
    incarnation, number, attempt, boot = match.groups()
    return RunId(incarnation, int(number), int(attempt)), boot


class JournalDirectory:
    """The directory that holds this node's journals.

    Within one `boot`, a run that has no journal is known never to have begun. So `boot` changes
    both when the machine reboots and when the directory's random identity file is lost, since
    journals may have been lost with that file.
    """

    def __init__(self, directory: str) -> None:
        os.makedirs(directory, exist_ok=True)
        self._directory = directory
        self._links_directory = f"{directory}.links"
        self._machine_boot = boot_id()[-12:]
        self._identity = self._read_identity() or self._create_identity()
        self.boot = f"{self._machine_boot}{self._identity}"
        self._earlier_boots: dict[RunId, str] = {}  # For the runs that were claimed in those.
        self._expected_names: set[str] = set()  # Of the journals that should exist.
        self._closed: set[RunId] = set()
        self._spares: list[str] = []  # The paths of old journal files that new runs may reuse.

    def is_since_reboot(self, boot: str) -> bool:
        """Returns whether the machine has stayed up since `boot`, so its processes may be alive."""
        return boot.startswith(self._machine_boot)

    def path(self, run: RunId) -> str:
        return f"{self._directory}/{self._file_name(run)}"

    def create(self, run: RunId, claim: JournalClaim) -> None:
        """Claims the run. Raises FileExistsError if it has been claimed before."""
        name = self._file_name(run)
        path = f"{self._directory}/{name}"
        claim = msgspec.structs.replace(claim, file_name=name)
        encoded = msgspec.msgpack.encode((journal.CLAIM, claim))
        if self._spares:
            journal.create_from_spare(self._spares.pop(), path, encoded)
        else:
            journal.create(path, encoded)
        self._expected_names.add(name)
        with suppress(OSError):  # `repair` tries again.
            _link(path, f"{self._links_directory}/{name}")

    def read(self, run: RunId) -> JournalContents:
        """Returns as much of the run's journal as can be trusted."""
        name = self._file_name(run)
        records, damage, has_checksums = self._read_better_copy(name)
        claim = _convert(records.get(journal.CLAIM), JournalClaim)
        if claim is None:
            claim = JournalClaim()
            damage = damage or "garbled"
        elif claim.file_name not in ("", name):
            return JournalContents(JournalClaim(), None, None, None, damage="another run's")
        began_at = _convert(records.get(journal.BEGAN), float)
        if began_at is None and not has_checksums:
            began_at = 0.0  # That record may have been cut off without a trace.
        image = _convert(records.get(journal.IMAGE), Image)
        has_lost_image = bool(damage) and not (image and image.final)

        def read_end(kind: str) -> RunEnd | None:
            end = _convert(records.get(kind), RunEnd)
            # Without its last image, a job that stopped at a checkpoint would repeat its work.
            if end and end.ending is Ending.CHECKPOINTED and has_lost_image:
                return None
            return end

        return JournalContents(
            claim=claim,
            began_at=began_at,
            leader=_convert(records.get(journal.SPAWNED), tuple[int, float]),
            end=read_end(journal.ENDED),
            prepared=journal.PREPARED in records,
            concluded=read_end(journal.CONCLUDED),
            image=image,
            damage=damage,
            was_rewritten=journal.REWRITTEN in records,
        )

    def recover(self) -> Iterator[tuple[RunId, str, JournalContents]]:
        """Yields each journalled run, the boot in which it was claimed, and its journal."""
        for name in sorted(_names_in(self._directory) | _names_in(self._links_directory)):
            if parsed := parse_journal_name(name):
                run, boot = parsed
                if boot == self.boot:
                    self._earlier_boots.pop(run, None)
                else:
                    self._earlier_boots[run] = boot
                self._expected_names.add(name)
                yield run, boot, self.read(run)

    def record_end(self, run: RunId, end: RunEnd) -> None:
        """Writes the end of a run whose shepherd is gone, for a later pbs_mom to find."""
        name = self._file_name(run)
        records = self._read_better_copy(name).records
        records[journal.ENDED] = msgspec.to_builtins(end, builtin_types=[bytes])
        # The two names may have ceased to be the same file.
        for directory in (self._directory, self._links_directory):
            with suppress(OSError):
                journal.rewrite(f"{directory}/{name}", records)

    def note_closed(self, run: RunId) -> None:
        """Records that nothing will write to this journal again, so its file may be reused."""
        self._closed.add(run)

    def discard(self, run: RunId) -> None:
        """Removes the run's journal, or keeps the file as a spare for a later run.

        Freeing and allocating inodes by the hundred would slow every new file on that disk.
        """
        name = self._file_name(run)
        path = f"{self._directory}/{name}"
        with suppress(OSError):
            os.unlink(f"{self._links_directory}/{name}")
        with suppress(OSError):
            if run in self._closed and len(self._spares) < _MAX_SPARES:
                spare = f"{self._directory}/{_SPARE_PREFIX}{run.number}.{run.attempt}"
                os.rename(path, spare)
                self._spares.append(spare)
            else:
                os.unlink(path)
        self._expected_names.discard(name)
        self._closed.discard(run)
        self._earlier_boots.pop(run, None)

    def remove_spares(self) -> None:
        self._spares.clear()
        with suppress(OSError):
            for name in os.listdir(self._directory):
                if name.startswith(_SPARE_PREFIX):
                    os.unlink(f"{self._directory}/{name}")

    def repair(self) -> None:
        """Restores both directories, and both names of each journal. Only pbs_mom may call it."""
        for directory in (self._directory, self._links_directory):
            with suppress(FileExistsError):
                os.mkdir(directory)
        for name in self._expected_names - _names_in(self._directory):
            path = f"{self._directory}/{name}"
            link = f"{self._links_directory}/{name}"
            if os.path.exists(link):
                _link(link, path)
            else:
                _touch(path)  # An empty journal means that its run may have begun.
            job_number = name.split("-")[1]
            log.warning("the journal of job %s was removed, and has been put back", job_number)
        for name in self._expected_names - _names_in(self._links_directory):
            _link(f"{self._directory}/{name}", f"{self._links_directory}/{name}")
        # The identity comes last, because it asserts that no journal of this boot is missing.
        if self._read_identity() != self._identity:
            self._write_identity(self._identity)

    def _file_name(self, run: RunId) -> str:
        boot = self._earlier_boots.get(run, self.boot)
        return f"{run.incarnation}-{run.number}-{run.attempt}.{boot}"

    def _read_better_copy(self, name: str) -> journal.JournalRecords:
        """Reads a journal through whichever of its two names gives the less damaged result."""
        # The link is tried first, because a shepherd still writes there if the file was replaced.
        linked = journal.read(f"{self._links_directory}/{name}")
        if not linked.damage:
            return linked
        primary = journal.read(f"{self._directory}/{name}")
        if not primary.damage:
            return primary
        primary_is_worse = primary.damage == "missing" or len(primary.records) < len(linked.records)
        return linked if primary_is_worse else primary

    def _read_identity(self) -> str:
        """Returns "" if the identity is missing or damaged."""
        try:
            identity = os.readlink(f"{self._directory}/{_IDENTITY_FILE}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
            return ""
        return identity if _IDENTITY.fullmatch(identity) else ""

    def _create_identity(self) -> str:
        identity = os.urandom(4).hex()
        try:
            # A symbolic link is made in one step, and usually takes no disk space.
            os.symlink(identity, f"{self._directory}/{_IDENTITY_FILE}")
        except FileExistsError:
            if created_meanwhile := self._read_identity():
                return created_meanwhile
            self._write_identity(identity)
        return identity

    def _write_identity(self, identity: str) -> None:
        path = f"{self._directory}/{_IDENTITY_FILE}"
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(identity, path)


def _names_in(directory: str) -> set[str]:
    try:
        return set(os.listdir(directory))
    except FileNotFoundError:
        return set()


def _link(path: str, link: str) -> None:
    try:
        os.link(path, link)
    except OSError:
        # Where there are no hard links, an empty file still shows that the run was claimed.
        _touch(link)


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def _convert(fields: Any, record_type: type[_Record]) -> _Record | None:
    """Returns None if the record is absent or does not have the expected form."""
    try:
        return msgspec.convert(fields, record_type)
    except msgspec.ValidationError:
        return None
