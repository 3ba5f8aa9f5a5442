"""canceljob: delete jobs."""

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.pbs.job_changes import ALL_MEANS, JOBS_OR_ALL, parse_with_jobs, selection
from torsion.daemon.own_user import own_account
from torsion.pbs import errors

COMMAND = Command("canceljob", JOBS_OR_ALL, f"Deletes jobs, as qdel does.\n{ALL_MEANS}", {})


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    jobs = parse_with_jobs(COMMAND, words)[1]
    reply = Session().ask({"type": "delete", **selection(COMMAND, jobs, None)})
    problems = {problem["given"]: problem for problem in reply["problems"]}
    for job in jobs:
        if job not in problems:
            print(f"\n\njob '{job}' cancelled\n")
        elif problems[job]["code"] == errors.UNAUTHORIZED[0]:
            print(f"\n\nuser {own_account().user} is not authorized to cancel job '{job}'\n")
        else:
            common.fail(COMMAND, common.describe(problems[job]))
    for warning in reply["warnings"]:
        COMMAND.say(f"warning: {warning}")
    return int(bool(problems))
