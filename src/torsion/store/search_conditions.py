"""The SQL conditions of a search for jobs. They may let too many through, but never too few."""

import re
from collections.abc import Callable, Iterator

from msgspec import msgpack

from torsion.model.clock import period_of
from torsion.store.interface import SearchFilter
from torsion.store.rows import Statement

# Given two SQL values, this returns the condition that the second occurs within the first.
Contains = Callable[[str, str], str]


def search_conditions(wanted: SearchFilter, contains: Contains) -> Iterator[Statement]:
    """Yields each condition on the table `jobs`, with its parameters."""
    # A user, an account or a node has no column, so the query looks for its bytes in the record.
    in_record = contains("jobs.record", "?")
    on_node = (
        "CASE WHEN is_array THEN TRUE ELSE EXISTS (SELECT 1 FROM runs AS ran"
        f" WHERE ran.number = jobs.number AND {contains('ran.record', '?')}) END"
    )
    if wanted.states:
        yield f"(is_array OR {contains('?', 'state')})", [wanted.states]
    if wanted.queue:
        yield "queue = ?", [wanted.queue]
    if wanted.user:
        yield in_record, [msgpack.encode(wanted.user)]
    if wanted.outcomes or wanted.ended_after:
        has_outcome = " OR ".join(f"{kind} > 0" for kind in set(wanted.outcomes)) or "TRUE"
        yield (
            "EXISTS (SELECT 1 FROM totals INDEXED BY totals_by_job"
            f" WHERE totals.number = jobs.number AND period >= ? AND ({has_outcome}))",
            [period_of(wanted.ended_after)],
        )
    if wanted.node:
        yield on_node, [wanted.node.encode()]
    if wanted.name_part:
        # The databases can ignore case only in ASCII, so the query looks for the longest such part.
        longest_ascii_part = max(re.findall("[ -~]*", wanted.name_part), key=len)
        alternatives = [contains("lower(name)", "lower(?)"), in_record]
        parameters = [longest_ascii_part, msgpack.encode(wanted.user_or_account)]
        if wanted.possible_node:
            alternatives.append(on_node)
            parameters.append(wanted.possible_node.encode())
        yield f"({' OR '.join(alternatives)})", parameters
