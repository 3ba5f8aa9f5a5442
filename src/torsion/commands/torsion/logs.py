"""`torsion logs`: print the output of a job or a whole array, from whichever host has it."""

import sys
from argparse import Namespace

from torsion.client.api import Client
from torsion.client.api_arguments import Stream
from torsion.client.task_client import write_out
from torsion.commands.torsion.support.finished_jobs import say_if_partial
from torsion.commands.torsion.support.messages import say
from torsion.commands.torsion.support.waiting import say_what_happened
from torsion.pbs.ids import split_range
from torsion.protocol.api_types import Job


def main(arguments: Namespace) -> int:
    client = Client()
    job_id = client.resolve(arguments.job)
    job = client.job(split_range(job_id)[0])
    if not _has_started(job):
        say(client.why(job.id, failures=False).summary)  # This explains why there is no output.
    stream: Stream = "error" if arguments.error else "output"
    pieces = client.output(
        job_id,
        stream,
        follow=arguments.follow,
        failed=arguments.failed,
        prefix=arguments.prefix,
        with_reruns=arguments.with_reruns,
    )
    if not (arguments.with_reruns or arguments.failed):
        say_if_partial(client, job)
    for data in pieces:
        write_out(sys.stdout.fileno(), data)
    if arguments.follow and job.state != "complete":
        job = client.job(job.id)
        if job.state == "complete" and not job.succeeded:
            say_what_happened(client, job)
    return 0


def _has_started(job: Job) -> bool:
    return job.elements.waiting < job.elements.total if job.elements else job.starts > 0
