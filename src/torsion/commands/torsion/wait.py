"""`torsion wait`: wait for jobs to end, and exit with the status of the first that failed."""

from argparse import Namespace

from torsion.client.api import Client
from torsion.commands.torsion.support.waiting import wait_for


def main(arguments: Namespace) -> int:
    return wait_for(Client(), arguments.jobs, arguments.timeout)
