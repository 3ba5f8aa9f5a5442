"""Runs as a user on a host, and makes the calls of the Python API that come on standard input."""

import json
import sys

from torsion import Client, JobRequest, PbsError, Unreachable

client = Client(patience_s=600)
for line in sys.stdin:
    verb, argument = json.loads(line)
    try:
        if verb == "submit":
            results = [
                it.result for it in client.try_to_submit([JobRequest(**it) for it in argument])
            ]
            answer = [it if isinstance(it, str) else {"refused": str(it)} for it in results]
        else:
            answer = getattr(client, verb)(argument)
    except Unreachable:
        raise
    except PbsError as error:
        answer = {"refused": str(error)}
    print(json.dumps(answer), flush=True)
