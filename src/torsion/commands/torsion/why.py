"""`torsion why`: say why a job waits or has failed, and what to do."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain

from msgspec import json

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.commands.torsion.support.messages import format_time, paragraph, say
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted, describe_row, listed
from torsion.protocol.api_types import Explanation, FailureGroup

_MAX_NODES_SHOWN = 5


def main(arguments: Namespace) -> int:
    client = Client()
    code = 0
    for position, job_id in enumerate(arguments.jobs):
        try:
            explanation = client.why(job_id)
        except Unreachable as error:
            raise PbsError(error.code, error.text, f"{error.cause}; see `torsion doctor`") from None
        except PbsError as error:
            say(error)
            code = error.code
            continue
        if arguments.json:
            print(json.encode(explanation).decode())
        else:
            if position > 0:
                print()
            print(_as_text(explanation))
    return code


def _as_text(explanation: Explanation) -> str:
    lines = [paragraph(explanation.summary)]
    if explanation.failures:
        lines += ["", "Failures:"]
        lines += chain.from_iterable(map(_failure_lines, explanation.failures))
    if explanation.advice:
        lines += ["", "What to do:"]
        lines += [paragraph(advice, "  ", "  ") for advice in explanation.advice]
    lines += ["", "Timeline:"]
    source_width = max((len(moment.source) for moment in explanation.timeline), default=0)
    for position, moment in enumerate(explanation.timeline):
        if explanation.omitted and position == explanation.omitted_at:
            lines.append(f"  ... {explanation.omitted} more; tracejob shows them all")
        date = format_time(moment.at)
        prefix = f"  {date}  {moment.source:{source_width}}  "
        lines.append(paragraph(moment.text, prefix, " " * len(prefix)))
    return "\n".join(lines)


def _failure_lines(group: FailureGroup) -> Iterator[str]:
    yield paragraph(f"{counted(group.count, 'element')}: {group.cause}", "  ", "  ")
    yield f"    Indices: {group.indices}"
    if group.nodes:
        nodes = [f"{name} ({count})" for name, count in group.nodes.items()]
        yield paragraph(f"Nodes: {listed(nodes, _MAX_NODES_SHOWN)}", "    ", "      ")
    for example in group.examples:
        row = f" {describe_row(example.row)}" if example.row else ""
        others = f" (and {example.alike - 1} more with such an error)" if example.alike > 1 else ""
        if not example.error_lines:
            others = " (no error output)"
        yield f"    [{example.index}]{row}{others}"
        yield from (f"      | {line}" for line in example.error_lines)
