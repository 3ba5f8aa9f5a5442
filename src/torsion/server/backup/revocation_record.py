"""The file of revocations, which outlives the store. Each line is JSON, and adds to those above."""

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
_REWRITE_AFTER_LINES = 1000
_NOTHING = Revocations()
_decode = msgspec.json.Decoder(Revocations).decode
_MOST_BYTES = 256 * MEGABYTE


def read(path: str) -> Revocations:
    """Raises OSError. A line that cannot be read is counted, and costs nothing else."""
    known = Revocations()
    with open(path, "rb") as file:
        text = read_all(file, _MOST_BYTES, path)
    for line in text.splitlines():
        try:
            known.add(_decode(line))
        except (ValueError, msgspec.DecodeError, RecursionError):
            known.unreadable_lines += 1
    return known


def add(path: str, news: Revocations) -> Revocations:
    """Rewrites the file with this added, and returns all that it now holds. Raises OSError."""
    try:
        known = read(path)
    except FileNotFoundError:
        known = Revocations()
    known.began_at = known.began_at or time.time()
    known.add(news)
    known.shorten()
    write_whole(path, _line(known))
    return known


def retired_ids(path: str) -> set[str]:
    """Of the servers that were retired, even if the store has since lost that commit."""
    try:
        return {server.id for server in read(path).retired_servers}
    except OSError:
        return set()


class RevocationRecorder:
    """Writes what each batch revokes, before that batch is committed.

    A failure to write must not stop a revocation, so it is logged, and made up for later.
    """

    def __init__(self, path: str, cluster: Cluster) -> None:
        self._path = path
        self._trusted = Trusted(
            cluster.server,
            [host.record for host in cluster.hosts.values()],
            list(cluster.tokens.values()),
            list(cluster.api_tokens.values()),
        )
        self._known = Revocations()
        self._unwritten = [Revocations(retired_servers=set(cluster.server.retired_servers))]
        # The first write replaces the file, and with it any line that a crash cut short.
        self._lines_left = 0
        self._failure = ""
        self._write()

    def write_ahead(self, changes: Changes) -> Callable[[], None] | None:
        """Returns the call that writes, which may run in another thread, or None."""
        if news := self._trusted.follow(changes):
            news.readmitted_hosts = set(filter(self._known.has_host, news.readmitted_hosts))
            if news != _NOTHING:
                self._known.add(news)
                self._unwritten.append(news)
        return self._write if self._unwritten else None

    def _write(self) -> None:
        news = Revocations()
        for unwritten in self._unwritten:
            news.add(unwritten)
            news.readmitted_hosts |= unwritten.readmitted_hosts
        try:
            if self._lines_left and os.path.exists(self._path):
                self._append(news)
            else:
                self._known = add(self._path, news)
                self._lines_left = _REWRITE_AFTER_LINES
        except OSError as error:
            self._unwritten, self._lines_left = [news], 0
            if (failure := describe_error(error)) != self._failure:
                log.warning("cannot record revocations for a later restore: %s", failure)
                self._failure = failure
        else:
            self._unwritten, self._failure = [], ""

    def _append(self, news: Revocations) -> None:
        with open(self._path, "ab") as file:
            file.write(_line(news))
            file.flush()
            os.fsync(file.fileno())
        self._lines_left -= 1


def _line(revocations: Revocations) -> bytes:
    return msgspec.json.encode(revocations) + b"\n"
