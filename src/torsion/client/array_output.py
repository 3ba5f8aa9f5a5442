"""Reading the output of all of an array's elements, from whichever hosts have it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, NamedTuple

from torsion.client.array_results import ArrayResults, Letter
from torsion.client.job_output import connect_for_reading
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.protocol.streams.brokered_connection import BrokeredConnection

if TYPE_CHECKING:
    from torsion.protocol.replies import ElementResult, ResultPage

# Some of a stream and the stream's whole size, or else why it cannot be read.
Chunk = tuple[bytes, int] | str

_MAX_CONNECTIONS = 16


class ElementOutput(NamedTuple):
    """A piece of one element's output."""

    element: int  # Its index.
    data: bytes


class ArrayFiles:
    """Reads one stream of many elements, with one transfer server on each host that has files."""

    def __init__(
        self, results: ArrayResults, socket_path: str, token: bytes | None, letter: Letter
    ) -> None:
        self.letter = letter
        self._results = results
        self._socket_path = socket_path
        self._token = token
        self._connections: dict[str, BrokeredConnection] = {}  # By host, with the oldest first.
        self._why_unreachable: dict[str, str] = {}  # By host.

    def read(
        self, results: list[ElementResult], offset: int
    ) -> Iterator[tuple[ElementResult, Chunk]]:
        """Yields one chunk of each element's stream. A negative offset counts from the end."""
        with_output = (result for result in results if result.output and result.output.path)
        for _, of_one_host in groupby(
            with_output, key=lambda each: each.output and each.output.host
        ):
            unread = list(of_one_host)
            while unread:
                chunks = self._read_some(unread, offset)
                yield from zip(unread, chunks, strict=False)
                del unread[: len(chunks)]

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _read_some(self, results: list[ElementResult], offset: int) -> list[Chunk]:
        files = [result.output for result in results if result.output]
        host = files[0].host
        request = ("readmany", self.letter, [(file.path, offset) for file in files])
        if connection := self._connections.get(host):
            # A transfer server exits when it has been idle for a while, as behind a pager.
            with suppress(OSError):
                return _exchange(connection, request)
            self._connections.pop(host).close()
        if host not in self._why_unreachable:
            try:
                return _exchange(self._connect(host, results[0].index, files[0].spooled), request)
            except OSError as error:
                self._why_unreachable[host] = error.strerror or str(error)
            except PbsError as error:
                self._why_unreachable[host] = error.cause or error.text
        return [self._why_unreachable[host]] * len(files)

    def _connect(self, host: str, index: int, spooled: bool) -> BrokeredConnection:
        if len(self._connections) >= _MAX_CONNECTIONS:
            self._connections.pop(next(iter(self._connections))).close()
        job_id = self._results.element_id(index)
        connection = connect_for_reading(
            self._socket_path, self._token, job_id, self.letter, spooled=spooled
        )
        self._connections[host] = connection
        return connection


class ArrayOutput:
    """The output of an array's elements, in the order of their indices."""

    def __init__(
        self,
        results: ArrayResults,
        files: ArrayFiles,
        read_alone: Callable[[str, bool], Iterator[bytes]],
        has_ended_within: Callable[[str, float | None], bool],
    ) -> None:
        """`read_alone` yields one element's output, and follows it if asked to."""
        self._results = results
        self._files = files
        self._read_alone = read_alone
        self._has_ended_within = has_ended_within
        self._unreadable_count = 0
        self._first_trouble = ""

    def read(self, lowest: int, *, failed_only: bool, follow: bool) -> Iterator[ElementOutput]:
        """Yields all that can be read. It then raises PbsError if some output could not be."""
        with closing(self._files):
            if follow:
                yield from self._follow(lowest, failed_only=failed_only)
            else:
                letter = self._files.letter
                for page in self._results.pages(lowest, failed_only=failed_only, letter=letter):
                    yield from self._read_page(page)
        if self._unreadable_count:
            text = f"cannot read the output of {counted(self._unreadable_count, 'element')}"
            raise PbsError(1, text, self._first_trouble)

    def _follow(self, lowest: int | None, *, failed_only: bool) -> Iterator[ElementOutput]:
        """Reads the elements that have ended, and waits for or follows the first that has not."""
        while lowest is not None:
            page = self._results.page(lowest, failed_only=False, letter=self._files.letter)
            unfinished = _first_unfinished(page)
            ended = _before(unfinished, page.results)
            yield from self._read_page(
                [each for each in ended if not failed_only or each.exit_status]
            )
            if unfinished is None:
                lowest = page.resume
                continue
            lowest = unfinished
            element_id = self._results.element_id(unfinished)
            # Following an element takes a process on its node, which a short one is not worth.
            if not self._has_ended_within(element_id, None if failed_only else 0.5):
                yield from self._read_one(unfinished, follow=True)
                lowest += 1

    def _read_page(self, results: list[ElementResult]) -> Iterator[ElementOutput]:
        for result, chunk in self._files.read(results, 0):
            if isinstance(chunk, str) and result.is_complete:
                self._note_unreadable(result.index, chunk)
            elif isinstance(chunk, str):
                # The element may have ended meanwhile, and its output has then left the spool.
                yield from self._read_one(result.index, follow=False)
            else:
                yield from self._read_rest(result, *chunk)

    def _read_rest(self, result: ElementResult, data: bytes, size: int) -> Iterator[ElementOutput]:
        """Yields an element's first chunk, and then the rest of its output."""
        offset = 0
        while data:
            yield ElementOutput(result.index, data)
            offset += len(data)
            if offset >= size:
                return
            ((_, chunk),) = self._files.read([result], offset)
            if isinstance(chunk, str):
                self._note_unreadable(result.index, chunk)
                return
            data, _ = chunk

    def _read_one(self, index: int, *, follow: bool) -> Iterator[ElementOutput]:
        try:
            for data in self._read_alone(self._results.element_id(index), follow):
                yield ElementOutput(index, data)
        except PbsError as error:
            self._note_unreadable(index, error.cause or error.text)

    def _note_unreadable(self, index: int, cause: str) -> None:
        self._unreadable_count += 1
        self._first_trouble = self._first_trouble or f"for index {index}: {cause}"


def with_prefixes(pieces: Iterable[ElementOutput]) -> Iterator[bytes]:
    """Starts each line with its element's index. An element's last line always gets a line end."""
    for index, of_one_element in groupby(pieces, key=lambda piece: piece.element):
        prefix = b"[%d] " % index
        is_line_start = True
        for _, data in of_one_element:
            text = data.replace(b"\n", b"\n" + prefix)
            ends_line = data.endswith(b"\n")
            yield (prefix if is_line_start else b"") + (text[: -len(prefix)] if ends_line else text)
            is_line_start = ends_line
        if not is_line_start:
            yield b"\n"


def _exchange(connection: BrokeredConnection, request: object) -> list[Chunk]:
    connection.send(request)
    return [each if isinstance(each, str) else (each[0], each[1]) for each in connection.receive()]


def _first_unfinished(page: ResultPage) -> int | None:
    """Returns the lowest index within the page's range whose element has not ended."""
    candidates = [result.index for result in page.results if not result.is_complete]
    if page.first_waiting is not None and (page.resume is None or page.first_waiting < page.resume):
        candidates.append(page.first_waiting)
    return min(candidates, default=None)


def _before(index: int | None, results: list[ElementResult]) -> Iterator[ElementResult]:
    return takewhile(lambda result: index is None or result.index < index, results)
