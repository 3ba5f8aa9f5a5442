"""canceljob: delete jobs."""

from torsion.client.thin import Session
from torsion.commands import maui
from torsion.commands.command import Command
from torsion.commands.job_control import ALL_MEANS, JOBS_OR_ALL, parse_with_jobs, selection
from torsion.daemon.account import own_account
from torsion.pbs import errors

COMMAND = Command("canceljob", JOBS_OR_ALL, f"Deletes jobs, as qdel does.\n{ALL_MEANS}", {})


def run() -> None:
    maui.run(COMMAND, main)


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
            maui.fail(COMMAND, maui.describe(problems[job]))
    for warning in reply["warnings"]:
        COMMAND.say(f"warning: {warning}")
    return int(bool(problems))
