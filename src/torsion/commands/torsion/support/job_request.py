"""What `torsion run` and `torsion rerun` share: reading options, and reporting the new job."""

import re
from argparse import Namespace
from itertools import pairwise
from typing import Any

from torsion.client.api import Client
from torsion.commands.torsion.support.messages import say, warn
from torsion.commands.torsion.support.waiting import print_id_and_wait
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import counted
from torsion.protocol.api_types import Accepted

# The resource that each plain option stands for.
_RESOURCES = {
    "cpus": "ncpus",
    "mem": "mem",
    "gpus": "gpus",
    "time": "walltime",
    "retries": "retries",
    "retry_mem": "retry_mem",
    "retry_time": "retry_time",
    "max_failures": "max_failures",
}
# In a list of dependencies: a separator, a type if one is given, and a job, which may have indices.
_DEPENDENCY = re.compile(r"([,?:]?)(?:(after\w*):)?((?:[^,?:\[]|\[[^\]]*\])*)")


def request_fields(client: Client, arguments: Namespace) -> dict[str, Any]:
    """Returns the fields that `CommandRequest` and `RerunRequest` both have."""
    given = {resource: getattr(arguments, option) for option, resource in _RESOURCES.items()}
    resources = {name: value for name, value in given.items() if value is not None}
    _check_not_given_twice(resources, arguments.qsub_words)
    return {
        "name": arguments.name,
        "queue": arguments.queue,
        "account": arguments.account,
        "resources": resources,
        "depend": ",".join(_as_dependencies(client, text) for text in arguments.after) or None,
        "limit": arguments.limit,
        "resume": arguments.resume,
        "hold": arguments.hold,
        "options": arguments.qsub_words,
    }


def report(client: Client, accepted: Accepted, arguments: Namespace) -> int:
    """Prints the new job's id, alone on standard output, and waits if that was asked for."""
    for warning in accepted.warnings:
        warn(warning)
    if arguments.resume:
        elements = client.job(accepted.id).elements
        say_skipped(accepted.skipped, elements.total if elements else 0)
    for old_id, new_id in accepted.dependants.items():
        say(f"{old_id} was submitted again as {new_id}")
    if arguments.wait:
        return print_id_and_wait(client, [accepted.id, *accepted.dependants.values()])
    print(accepted.id)
    return 0


def say_skipped(skipped_count: int, left_count: int) -> None:
    say(f"skipped {counted(skipped_count, 'row')} that succeeded before; {left_count} left to run")


def _check_not_given_twice(resources: dict[str, Any], qsub_words: list[str]) -> None:
    for flag, value in pairwise(qsub_words):
        for name in resources:
            if flag == "-l" and f",{name}=" in f",{value}":
                raise UsageError(f"{name} is given both with -l and with an option of its own")


def _as_dependencies(client: Client, text: str) -> str:
    """Turns the value of --after into one for `-W depend=`. The default type is `afterok`."""
    terms: list[str] = []
    position = 0
    while not terms or position < len(text):
        match = _DEPENDENCY.match(text, position)
        if not match or not match[3]:
            raise UsageError(f"--after {text!r} lacks a job", "did an earlier submission fail?")
        separator, type_name, job = match.groups()
        type_prefix = "" if separator == ":" else f"{type_name or 'afterok'}:"
        job_id = job if job.endswith("]") and "[][" in job else client.resolve(job)
        terms.append(f"{separator}{type_prefix}{job_id}")
        position = match.end()
    return "".join(terms)
