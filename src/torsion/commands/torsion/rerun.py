"""`torsion rerun`: make a new job from an old one, or from only its failures."""

from argparse import Namespace

from torsion.client.api import Client
from torsion.client.rerun import RerunRequest
from torsion.commands.torsion.support import job_request


def main(arguments: Namespace) -> int:
    client = Client()
    request = RerunRequest(
        failed=arguments.failed,
        with_dependants=arguments.with_dependants,
        **job_request.request_fields(client, arguments),
    )
    return job_request.report(client, client.resubmit(arguments.job, request), arguments)
