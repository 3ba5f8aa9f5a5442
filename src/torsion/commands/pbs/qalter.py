"""qalter: change jobs' attributes."""

from torsion.client.submit.read_qalter_options import FLAGS, QalterOptions
from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import change_jobs_through_filter
from torsion.pbs import qsub_option_table

COMMAND = Command(
    "qalter",
    "JOB...",
    "Changes jobs. Of one that is running, only its walltime, name, holds, priority, mail and\n"
    "rerun settings. -W depend= replaces all of a job's dependencies.",
    qsub_option_table.for_getopt(FLAGS),
    qsub_option_table.UNSUPPORTED[qsub_option_table.QALTER],
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = COMMAND.parse(words)
    if not jobs:
        raise COMMAND.usage_error("name a job")
    # Without a limit, -t only selects elements.
    if all(letter == "t" and "%" not in value for letter, value in flags):
        raise COMMAND.usage_error("say what to change")
    options = QalterOptions()
    for letter, value in flags:
        options.take(letter, value)
    message = options.message(jobs)
    for warning in options.warnings:
        COMMAND.say(f"warning: {warning}")
    return change_jobs_through_filter(COMMAND, message)
