"""`torsion token`."""

import os
import time
from hashlib import sha256

from torsion.commands.torsion.service.server_probe import ask
from torsion.pbs.errors import UsageError
from torsion.protocol.addresses import SECRET_BYTES, JoinToken, parse_token, token_name
from torsion.state_directory import StateDirectory

_HEADING = ("ID", "ROLE", "NAMES", "USES", "EXPIRES", "MADE BY")


def make(home: StateDirectory, **limits: object) -> int:
    secret = os.urandom(SECRET_BYTES)
    directions = ask(home, "listtokens")
    ask(home, "maketoken", digest=sha256(secret).digest(), **limits)
    print(JoinToken(directions["addresses"], directions["fingerprint"], secret).text())
    return 0


def show(home: StateDirectory) -> int:
    rows = [_HEADING]
    for *first, expiry, made_by in ask(home, "listtokens")["rows"]:
        if expiry.isdigit():
            expiry = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(int(expiry)))
        rows.append((*first, expiry, made_by))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def revoke(home: StateDirectory, text: str) -> int:
    """By its id, or by the token itself."""
    if "/" in text:
        try:
            text = token_name(sha256(parse_token(text).secret).digest())
        except ValueError as error:
            raise UsageError("bad token", str(error)) from None
    ask(home, "revoketoken", name=text)
    return 0
