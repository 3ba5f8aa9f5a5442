"""`torsion logs`: print a job's output, from whichever host has it."""

import sys
from argparse import Namespace

from torsion.client.api import Client, Stream
from torsion.client.task_client import write_out
from torsion.commands.torsion.support.messages import say


def main(arguments: Namespace) -> int:
    client = Client()
    job = client.job(arguments.job)
    if not job.starts and not job.elements:
        say(client.why(job.id).summary)  # This explains why there is no output.
    stream: Stream = "error" if arguments.error else "output"
    for data in client.output(job.id, stream, follow=arguments.follow):
        write_out(sys.stdout.fileno(), data)
    return 0
