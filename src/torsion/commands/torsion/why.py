"""`torsion why`."""

import shutil
import textwrap
import time
from argparse import Namespace

from msgspec import json

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.commands.common.command import say
from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import Explanation


def why(arguments: Namespace) -> int:
    client, code = Client(), 0
    for position, job_id in enumerate(arguments.jobs):
        try:
            told = client.why(job_id)
        except Unreachable as error:
            raise PbsError(error.code, error.text, f"{error.cause}; see `torsion doctor`") from None
        except PbsError as error:
            say("torsion", error)
            code = error.code
        else:
            print(
                json.encode(told).decode()
                if arguments.json
                else "\n" * bool(position) + _text(told)
            )
    return code


def paragraph(text: str, first: str = "", later: str = "") -> str:
    """Wrapped only for a terminal, so that programs can search it."""
    if not (width := shutil.get_terminal_size((0, 0)).columns):
        return first + text
    return textwrap.fill(
        text,
        max(40, min(width, 120)),
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _text(told: Explanation) -> str:
    lines = [paragraph(told.summary)]
    if told.advice:
        lines += ["", "What to do:", *(paragraph(it, "  ", "  ") for it in told.advice)]
    lines += ["", "Timeline:"]
    width = max((len(it.source) for it in told.timeline), default=0)
    for position, it in enumerate(told.timeline):
        if told.omitted and position == told.omitted_at:
            lines.append(f"  ... {told.omitted} more; tracejob shows them all")
        lead = (
            f"  {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(it.at))}  {it.source:{width}}  "
        )
        lines.append(paragraph(it.text, lead, " " * len(lead)))
    return "\n".join(lines)
