"""`torsion retire-standby`: stop trusting a standby server."""

from argparse import Namespace

from torsion.commands.torsion.service.server_probe import ask
from torsion.commands.torsion.support.messages import print_paragraph
from torsion.pbs.escaping import listed
from torsion.state_directory import StateDirectory

_MAX_NAMED_HOSTS = 20
_REMAINING_RISK = (
    "It still knows the database's password, and has seen the certificate authority's key. With"
    " either, root there can take over the cluster. Unless you trust that host and whoever gets its"
    " disks, change the password in PostgreSQL, give each server the new URL with `torsion init`,"
    " and then run `torsion replace-authority`."
)


def main(arguments: Namespace) -> int:
    reply = ask(StateDirectory.find(), {"type": "retirestandby", "name": arguments.name})
    (standby,) = reply["results"]
    disconnected_hosts = reply["warnings"]
    print_paragraph(
        f"Retired {standby}. Its certificates no longer count, and hosts no longer try it."
    )
    if disconnected_hosts:
        names = listed(disconnected_hosts, _MAX_NAMED_HOSTS)
        print_paragraph(f"These hosts learn that when they next connect: {names}.")
    print_paragraph(_REMAINING_RISK)
    return 0
