"""`torsion token`: make, list and revoke the tokens with which hosts join the cluster."""

import os
from argparse import Namespace
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from torsion.commands.torsion.service.server_probe import ask
from torsion.commands.torsion.support.messages import format_time
from torsion.pbs.errors import UsageError
from torsion.protocol.addresses import SECRET_BYTES, JoinToken, parse_token, token_name
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import TokensDict
    from torsion.protocol.request_dicts import MakeTokenDict

# The options that limit a new token. The arguments have only those that were given.
_LIMITS = ("role", "names", "rejoin", "uses", "lifetime_s")
_HEADINGS = ("ID", "ROLE", "NAMES", "USES", "EXPIRES", "MADE BY")


def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    limits = {name: value for name, value in vars(arguments).items() if name in _LIMITS}
    if limits and (arguments.list or arguments.revoke is not None):
        raise UsageError("--list and --revoke go with no other option")
    if arguments.list:
        _print_tokens(state_dir)
    elif arguments.revoke is not None:
        _revoke(state_dir, arguments.revoke)
    else:
        print(_make_token(state_dir, limits).text())
    return 0


def _make_token(state_dir: StateDirectory, limits: dict[str, Any]) -> JoinToken:
    if "rejoin" in limits and "names" in limits:
        raise UsageError("--rejoin takes the names itself, so it does not go with --names")
    # The server gets only the secret's digest.
    secret = os.urandom(SECRET_BYTES)
    request: MakeTokenDict = {"type": "maketoken", "digest": sha256(secret).digest()}
    for name in ("role", "names", "uses", "lifetime_s"):
        if name in limits:
            request[name] = limits[name]
    if "rejoin" in limits:
        request["names"] = limits["rejoin"]
        request["rejoin"] = True
    cluster: TokensDict = ask(state_dir, {"type": "listtokens"})
    ask(state_dir, request)
    return JoinToken(cluster["addresses"], cluster["fingerprint"], secret)


def _print_tokens(state_dir: StateDirectory) -> None:
    reply: TokensDict = ask(state_dir, {"type": "listtokens"})
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for *first_cells, expiry, made_by in reply["rows"]:
        if expiry.isdigit():
            expiry = format_time(int(expiry))
        rows.append((*first_cells, expiry, made_by))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _revoke(state_dir: StateDirectory, id_or_token: str) -> None:
    token_id = id_or_token
    if "/" in id_or_token:
        try:
            token_id = token_name(sha256(parse_token(id_or_token).secret).digest())
        except ValueError as error:
            raise UsageError("bad token", str(error)) from None
    ask(state_dir, {"type": "revoketoken", "name": token_id})
