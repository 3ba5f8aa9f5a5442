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
                attempt.result
                for attempt in client.try_to_submit([JobRequest(**fields) for fields in argument])
            ]
            answer = [
                result if isinstance(result, str) else {"refused": str(result)}
                for result in results
            ]
        else:
            answer = getattr(client, verb)(argument)
    except Unreachable:
        raise
    except PbsError as error:
        answer = {"refused": str(error)}
    print(json.dumps(answer), flush=True)
