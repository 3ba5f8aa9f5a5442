"""Runs as a user on a host, and makes calls of the Python API for the chaos workload.

Each line of input is a call in JSON, and each line of output is the answer to one call.
"""

import json
import sys

from torsion import Client, JobRequest, PbsError, Unreachable

client = Client(patience_s=600)


def submit(jobs):
    """Returns the id or the refusal of each job."""
    answers = []
    for attempt in client.try_to_submit([JobRequest(**fields) for fields in jobs]):
        if isinstance(attempt.result, str):
            answers.append(attempt.result)
        else:
            answers.append({"refused": str(attempt.result)})
    return answers


for line in sys.stdin:
    verb, argument = json.loads(line)
    try:
        answer = submit(argument) if verb == "submit" else getattr(client, verb)(argument)
    except Unreachable:
        raise
    except PbsError as error:
        answer = {"refused": str(error)}
    print(json.dumps(answer), flush=True)
