"""`torsion api-token`: make, list and revoke the tokens that `torsion web` accepts."""

import time
from argparse import Namespace

from msgspec.structs import asdict

from torsion.client.api import Client
from torsion.commands.common.tables import Column, print_table
from torsion.pbs.errors import UsageError
from torsion.web.sessions import api_token_id

_DEFAULT_LIFETIME_S = 30 * 24 * 3600
_COLUMNS = (
    Column("id", "ID"),
    Column("user", "USER"),
    Column("host", "HOST"),
    Column("expires_at", "EXPIRES", lambda at: time.strftime("%Y-%m-%d %H:%M", time.localtime(at))),
    Column("label", "LABEL"),
)


def main(arguments: Namespace) -> int:
    client = Client()
    describes_new_token = arguments.expires or arguments.label is not None
    if describes_new_token and (arguments.list or arguments.revoke is not None):
        raise UsageError("--list and --revoke go with no other option")
    if arguments.list:
        print_table(_COLUMNS, map(asdict, client.tokens()))
    elif arguments.revoke is not None:
        client.revoke_token(api_token_id(arguments.revoke) or arguments.revoke)
    else:
        print(client.make_token(arguments.expires or _DEFAULT_LIFETIME_S, arguments.label or ""))
    return 0
