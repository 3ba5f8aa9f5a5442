"""qalter: change jobs' attributes."""

from torsion.client.submit.option_reader import OPTIONS, JobOptions
from torsion.client.submit.option_values import plain_text
from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import change_jobs

COMMAND = Command(
    "qalter",
    "JOB...",
    "Changes jobs. Of one that is running, only its walltime, name, holds, priority, mail and\n"
    "rerun settings. -W depend= replaces all of a job's dependencies.",
    OPTIONS
    | {
        "h": ("KINDS", "the holds that are to stand: any of u, o and s, or n for none"),
        "t": ("[INDICES][%LIMIT]", "only these elements; how many may run at once"),
        "W": (
            "ATTRIBUTES",
            "depend=, group_list=, umask=, stagein=, stageout=, x=, checkpoint_name=",
        ),
    },
    {"q": "use qmove", "x": "use qrun -H, or -l hostlist="},
)
_OF_RESTARTS = {"checkpoint_name": "checkpoint_name", "checkpoint_restart_status": "restart_status"}


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, jobs = COMMAND.parse(words)
    if not jobs or all(letter == "t" and "%" not in value for letter, value in options):
        raise COMMAND.usage_error("say what to change" if jobs else "name a job")
    changes = JobOptions([])
    for letter, value in options:
        if letter == "h":
            changes.fields["holds"] = value
        elif letter == "t":
            elements, percent, limit = value.partition("%")
            # An empty -t, as from an unset variable, must not come to mean every element.
            changes.fields["elements"] = elements if elements or not percent else None
            changes.fields["slot_limit"] = limit if percent else None
        elif letter == "W" and (field := _OF_RESTARTS.get(value.partition("=")[0])):
            changes.fields[field] = plain_text("W", value.partition("=")[2].strip("\"'"))
        else:
            changes.take(letter, value)
    request = changes.request()
    for warning in changes.warnings:
        COMMAND.say(f"warning: {warning}")
    return change_jobs(COMMAND, request | {"type": "alter", "jobs": jobs})
