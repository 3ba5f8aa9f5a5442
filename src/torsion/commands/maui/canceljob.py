"""canceljob: delete jobs."""

from typing import TYPE_CHECKING

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.pbs.job_changes import ALL_HELP, JOBS_OR_ALL, job_selection, parse_with_jobs
from torsion.daemon.own_user import own_account
from torsion.pbs import errors

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import DoneDict
    from torsion.protocol.request_dicts import DeleteDict

COMMAND = Command("canceljob", JOBS_OR_ALL, f"Deletes jobs, as qdel does.\n{ALL_HELP}", {})


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    _, jobs = parse_with_jobs(COMMAND, words)
    request: DeleteDict = {
        "type": "delete",
        **job_selection(COMMAND, jobs, None),
        "purge": False,
        "kill_delay": None,
        "message": "",
        "running_only": False,
    }
    reply: DoneDict = Session().ask(request)
    problem_by_job = {problem["given"]: problem for problem in reply["problems"]}
    for job in jobs:
        problem = problem_by_job.get(job)
        if problem is None:
            print(f"\n\njob '{job}' cancelled\n")
        elif problem["code"] == errors.UNAUTHORIZED[0]:
            print(f"\n\nuser {own_account().user} is not authorized to cancel job '{job}'\n")
        else:
            common.report_failure(COMMAND, common.problem_text(problem))
    for warning in reply["warnings"]:
        COMMAND.warn(warning)
    return 1 if problem_by_job else 0
