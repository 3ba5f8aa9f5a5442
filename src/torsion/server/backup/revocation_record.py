"""The file that records revoked hosts and tokens, so that restoring a backup does not revive them.

Each line is JSON, and adds to the lines above it.
"""

import logging
import os
import time
from collections.abc import Callable

import msgspec

from torsion.daemon.durable_files import write_whole
from torsion.model.changes import Changes
from torsion.model.revocations import Revocations
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.escaping import describe_error
from torsion.rules.admin.revocations import Trusted
from torsion.rules.state import Cluster

log = logging.getLogger(__name__)
_APPENDS_BEFORE_REWRITE = 1000
_MAX_FILE_BYTES = 256 * MEGABYTE
_NOTHING_REVOKED = Revocations()
_decode_line = msgspec.json.Decoder(Revocations).decode


def read(path: str) -> Revocations:
    """Returns all that the file records. An unreadable line is counted and skipped.

    Raises OSError.
    """
    recorded = Revocations()
    with open(path, "rb") as file:
        text = read_all(file, _MAX_FILE_BYTES, path)
    for line in text.splitlines():
        try:
            recorded.add(_decode_line(line))
        except (ValueError, msgspec.DecodeError, RecursionError):
            recorded.unreadable_lines += 1
    return recorded


def add(path: str, revoked: Revocations) -> Revocations:
    """Rewrites the file with `revoked` added, and returns all that it holds. Raises OSError."""
    try:
        recorded = read(path)
    except FileNotFoundError:
        recorded = Revocations()
    if not recorded.began_at:
        recorded.began_at = time.time()
    recorded.add(revoked)
    recorded.shorten()
    write_whole(path, _encode_line(recorded))
    return recorded


def retired_ids(path: str) -> set[str]:
    """Returns the ids of the retired servers, even if the store has lost their retirement."""
    try:
        return {server.id for server in read(path).retired_servers}
    except OSError:
        return set()


class RevocationRecorder:
    """Writes what each batch revokes to the file, before that batch is committed.

    A failure to write must not stop a revocation, so it is logged, and the write is tried again
    with the next batch.
    """

    def __init__(self, path: str, cluster: Cluster) -> None:
        self._path = path
        self._trusted = Trusted(
            cluster.server,
            [host.record for host in cluster.hosts.values()],
            list(cluster.tokens.values()),
            list(cluster.api_tokens.values()),
        )
        self._recorded = Revocations()
        self._unwritten = [Revocations(retired_servers=set(cluster.server.retired_servers))]
        # The first write replaces the file, which removes any line that a crash cut short.
        self._appends_left = 0
        self._logged_failure = ""
        self._write()

    def write_ahead(self, changes: Changes) -> Callable[[], None] | None:
        """Returns the function that writes what these changes revoke, or None if none is needed.

        That function may be called from another thread.
        """
        if revoked := self._trusted.follow(changes):
            # A host's return is worth recording only if the host is on record as revoked.
            revoked.readmitted_hosts = {
                host for host in revoked.readmitted_hosts if self._recorded.has_host(host)
            }
            if revoked != _NOTHING_REVOKED:
                self._recorded.add(revoked)
                self._unwritten.append(revoked)
        return self._write if self._unwritten else None

    def _write(self) -> None:
        merged = Revocations()
        for revoked in self._unwritten:
            merged.add(revoked)
            merged.readmitted_hosts |= revoked.readmitted_hosts
        try:
            if self._appends_left and os.path.exists(self._path):
                self._append(merged)
            else:
                self._recorded = add(self._path, merged)
                self._appends_left = _APPENDS_BEFORE_REWRITE
        except OSError as error:
            self._unwritten = [merged]
            self._appends_left = 0
            failure = describe_error(error)
            if failure != self._logged_failure:
                log.warning("cannot record revocations for a later restore: %s", failure)
                self._logged_failure = failure
        else:
            self._unwritten = []
            self._logged_failure = ""

    def _append(self, revoked: Revocations) -> None:
        with open(self._path, "ab") as file:
            file.write(_encode_line(revoked))
            file.flush()
            os.fsync(file.fileno())
        self._appends_left -= 1


def _encode_line(revocations: Revocations) -> bytes:
    return msgspec.json.encode(revocations) + b"\n"
