"""Grouping an array's failed elements by cause, with their nodes and the last lines of error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from signal import Signals
from typing import TYPE_CHECKING

from torsion.client.array_output import ArrayFiles
from torsion.client.array_results import ArrayResults
from torsion.pbs import exit_status
from torsion.pbs.array_spec import format_ranges
from torsion.pbs.escaping import one_line
from torsion.protocol.api_types import FailedElement, FailureGroup, Outcome

if TYPE_CHECKING:
    from torsion.protocol.replies import ElementResult

_MAX_RANGES_SHOWN = 20
_MAX_EXAMPLES = 3
# The errors of this many elements in each group are read, for this many groups.
_MAX_ERRORS_READ = 200
_MAX_GROUPS_READ = 10
_TAIL_BYTES = 2048
_TAIL_LINES = 5
_MAX_LINE_CHARACTERS = 300
# What is likely to differ between two errors of one kind: quoted text, numbers and paths.
_VARYING = re.compile(r"""'[^']*'|"[^"]*"|\S*[\d/]\S*""")
_CONTROL_SEQUENCE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")  # Such as a colour.

_CAUSES = {
    exit_status.SETUP_FAILED: "could not be set up",
    exit_status.LOST: "lost",
    exit_status.OVER_MEMORY: "killed for lack of memory",
    exit_status.OVER_WALLTIME: "killed at the walltime",
    exit_status.OVER_CPU_TIME: "killed at the limit on CPU time",
    exit_status.OVER_SPOOL: "killed for the size of the output",
}

RowLookup = Callable[[int], dict[str, str] | None]


class _Group:
    """The failures with one exit status, or the deletions, as they are gathered."""

    def __init__(self, first: ElementResult) -> None:
        self.status = first.exit_status
        self.was_deleted = first.was_deleted
        self.comment = first.comment  # It becomes empty unless they all have the same one.
        self.ranges: list[range] = []
        self.nodes: Counter[str] = Counter()
        self.first_results: list[ElementResult] = []

    def add(self, result: ElementResult) -> None:
        index = result.index
        self.nodes[result.node] += 1
        if result.comment != self.comment:
            self.comment = ""
        if self.ranges and self.ranges[-1].stop == index:
            self.ranges[-1] = range(self.ranges[-1].start, index + 1)
        elif len(self.ranges) <= _MAX_RANGES_SHOWN:
            self.ranges.append(range(index, index + 1))
        if len(self.first_results) < _MAX_ERRORS_READ:
            self.first_results.append(result)


def group_failures(
    results: ArrayResults, errors: ArrayFiles | None, row_of: RowLookup
) -> list[FailureGroup]:
    """Returns the groups, with the largest first. Without `errors`, they have no examples."""
    by_status: dict[tuple[int | None, bool], _Group] = {}
    for page in results.pages(failed_only=True, letter="e" if errors else None):
        for result in page:
            key = (result.exit_status, result.was_deleted)
            if key not in by_status:
                by_status[key] = _Group(result)
            by_status[key].add(result)
    groups = []
    for position, group in enumerate(
        sorted(by_status.values(), key=lambda group: -group.nodes.total())
    ):
        examples = []
        if errors and position < _MAX_GROUPS_READ:
            with closing(errors):
                examples = list(_examples(group.first_results, errors, row_of))
        # The cause already says that the element was killed, and for what.
        _, _, detail = group.comment.rpartition("job killed: ")
        detail = detail.removeprefix("it ran out of memory: ")
        ending = "deleted while running" if group.was_deleted else _cause_of(group.status)
        cause = ": ".join(filter(None, (ending, detail)))
        outcome: Outcome = "deleted" if group.was_deleted else "failed"
        indices = format_ranges(group.ranges, _MAX_RANGES_SHOWN)
        nodes = dict(group.nodes.most_common())
        groups.append(
            FailureGroup(
                cause, group.status, group.nodes.total(), indices, nodes, examples, outcome
            )
        )
    return groups


def advice_about(groups: list[FailureGroup]) -> Iterator[str]:
    """Yields advice for those failures that a plain rerun would only repeat."""
    statuses = {group.exit_status for group in groups}
    if exit_status.OVER_MEMORY in statuses:
        yield "Some elements need more memory. `torsion show` suggests how much, for --mem."
    if exit_status.OVER_WALLTIME in statuses:
        yield "Some elements need more time. `torsion show` suggests how much, for --time."


def _cause_of(status: int | None) -> str:
    if status in _CAUSES:
        return _CAUSES[status]
    with suppress(ValueError):
        return f"exit status {status} ({Signals((status or 0) - exit_status.SIGNAL_BASE).name})"
    return f"exit status {status}"


def _examples(
    results: list[ElementResult], errors: ArrayFiles, row_of: RowLookup
) -> Iterator[FailedElement]:
    """Yields one element for each of the commonest ways in which the errors end."""
    lines_by_index = {
        result.index: _last_lines(*chunk)
        for result, chunk in errors.read(results, -_TAIL_BYTES)
        if not isinstance(chunk, str)
    }
    indices_by_ending: dict[str, list[int]] = {}
    for result in results:
        last_line = "".join(lines_by_index.get(result.index, [])[-1:])
        indices_by_ending.setdefault(_VARYING.sub("*", last_line), []).append(result.index)
    for indices in sorted(indices_by_ending.values(), key=len, reverse=True)[:_MAX_EXAMPLES]:
        index = indices[0]
        yield FailedElement(index, row_of(index), lines_by_index.get(index, []), len(indices))


def _last_lines(tail: bytes, size_bytes: int) -> list[str]:
    """Returns the last lines that are not blank, in a form that cannot control a terminal."""
    lines = [
        line.rstrip() for line in _CONTROL_SEQUENCE.sub(b"", tail).splitlines() if line.strip()
    ]
    if size_bytes > len(tail) and len(lines) > 1:
        del lines[0]  # Its beginning is missing.
    return [one_line(line.expandtabs(4))[-_MAX_LINE_CHARACTERS:] for line in lines[-_TAIL_LINES:]]
