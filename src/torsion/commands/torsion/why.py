"""`torsion why`: say why a job waits or has failed, and what to do."""

import time
from argparse import Namespace

from msgspec import json

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.commands.torsion.support.messages import paragraph, say
from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import Explanation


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
    if explanation.advice:
        lines += ["", "What to do:"]
        lines += [paragraph(advice, "  ", "  ") for advice in explanation.advice]
    lines += ["", "Timeline:"]
    source_width = max((len(moment.source) for moment in explanation.timeline), default=0)
    for position, moment in enumerate(explanation.timeline):
        if explanation.omitted and position == explanation.omitted_at:
            lines.append(f"  ... {explanation.omitted} more; tracejob shows them all")
        date = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment.at))
        prefix = f"  {date}  {moment.source:{source_width}}  "
        lines.append(paragraph(moment.text, prefix, " " * len(prefix)))
    return "\n".join(lines)
