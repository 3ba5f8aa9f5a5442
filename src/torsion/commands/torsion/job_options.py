"""The options of the subcommands that submit jobs or look into them. `subcommands` lists those.

Like that module, this one must import nothing slow.
"""

import argparse
from argparse import ArgumentParser

from torsion.commands.torsion import argument_types

_JOB_HELP = "a job's id, the name of one of your jobs, or `last`"
_WITH_RERUNS_HELP = "take each element from whichever rerun of the array ran it last"


def add_run(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] -- COMMAND [ARGUMENT...]"
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the program and its arguments; in a sweep, {} or {COLUMN} stands for a value, and {#}"
        " for the row's number",
    )
    table = parser.add_mutually_exclusive_group()
    table.add_argument(
        "--each",
        metavar="FILE",
        action=argument_types.Once,
        help="run the command for each line of FILE, as {}; - reads standard input",
    )
    table.add_argument(
        "--csv",
        metavar="FILE",
        action=argument_types.Once,
        help="run the command for each row of FILE, whose first row names the columns",
    )
    parser.add_argument(
        "--param",
        type=argument_types.parameter,
        action="append",
        default=[],
        metavar="NAME=A,B,C",
        help="run the command for each value, as {NAME}; repeat the option for every combination",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the first commands, and submit nothing"
    )
    _add_request_options(parser)


def add_rerun(parser: ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", help=f"{_JOB_HELP}; it may have indices, as in '7[1-3]'"
    )
    parser.add_argument(
        "--failed", action="store_true", help="take only the elements that did not succeed"
    )
    parser.add_argument(
        "--with-dependants",
        "--with-dependents",
        action="store_true",
        help="also submit again the jobs and elements that were aborted because of it",
    )
    _add_request_options(parser)


def add_wait(parser: ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help=_JOB_HELP)
    parser.add_argument(
        "--timeout",
        type=argument_types.duration_s,
        metavar="TIME",
        help="stop waiting after this long, and exit with 124",
    )


def add_why(parser: ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help=_JOB_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_show(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help=_JOB_HELP)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--script", action="store_true", help="print only the script of one of your own jobs"
    )
    formats.add_argument("--json", action="store_true", help="print JSON")


def add_logs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", help=f"{_JOB_HELP}; it may have indices, as in '7[1-3]'"
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the job ends"
    )
    parser.add_argument(
        "-e", "--error", action="store_true", help="print the job's standard error instead"
    )
    parser.add_argument(
        "--failed", action="store_true", help="print only the output of what did not succeed"
    )
    parser.add_argument(
        "-p", "--prefix", action="store_true", help="start each line with its element's index"
    )
    parser.add_argument("--with-reruns", action="store_true", help=_WITH_RERUNS_HELP)


def add_attach(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help=_JOB_HELP)
    parser.add_argument("--node", default="", help="which of the job's nodes (default: the first)")
    parser.add_argument(
        "program", nargs="*", metavar="COMMAND", help="a command and its arguments, after --"
    )


def add_history(parser: ArgumentParser) -> None:
    parser.add_argument(
        "jobs",
        nargs="*",
        metavar="JOB",
        help=f"list only these, and a sweep's elements with their rows; each is {_JOB_HELP}",
    )
    parser.add_argument("--failed", action="store_true", help="list only jobs that failed")
    parser.add_argument(
        "--deleted", action="store_true", help="list only deleted jobs, or with --failed both kinds"
    )
    parser.add_argument(
        "--elements", action="store_true", help="list each deleted element of a huge array"
    )
    parser.add_argument("--with-reruns", action="store_true", help=_WITH_RERUNS_HELP)
    _add_finished_job_filters(parser, default_since=None, since_help="7d, or with a JOB `all`")
    _add_output_formats(parser)


def add_usage(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        choices=("user", "group", "account", "queue", "month"),
        action="append",
        help="what to group the jobs by; it may be given several times (default: user)",
    )
    _add_finished_job_filters(parser, default_since=None, since_help="30d")
    _add_output_formats(parser)


def _add_request_options(parser: ArgumentParser) -> None:
    """Adds the options of `run` and `rerun`. `support.job_request` reads them."""
    count = argument_types.count_from
    parser.add_argument("-N", "--name", help="the job's name")
    parser.add_argument("-q", "--queue", help="the queue")
    parser.add_argument("-A", "--account", help="the account to record the job under")
    parser.add_argument("--cpus", type=count(1), metavar="N", help="slots, all on one node")
    parser.add_argument(
        "--mem",
        type=argument_types.size_with_unit,
        metavar="SIZE",
        help="memory, such as 500mb or 4gb",
    )
    parser.add_argument("--gpus", metavar="N", help="GPUs")
    parser.add_argument(
        "--time",
        type=argument_types.duration_s,
        metavar="TIME",
        help="the limit on the walltime, such as 90s, 30m or 2:00:00",
    )
    parser.add_argument(
        "--retries", type=count(0), metavar="N", help="run what fails again, up to N times"
    )
    parser.add_argument(
        "--retry-mem",
        metavar="FACTOR",
        help="multiply the memory for a retry after running out of it",
    )
    parser.add_argument(
        "--retry-time",
        metavar="FACTOR",
        help="multiply the walltime for a retry after running out of it",
    )
    parser.add_argument(
        "--limit", type=count(1), metavar="N", help="run at most N elements at once"
    )
    parser.add_argument(
        "--max-failures",
        type=count(0),
        metavar="N",
        help="start no more elements once N have failed",
    )
    parser.add_argument(
        "--after",
        action="append",
        default=[],
        metavar="[TYPE:]JOB",
        help="start when JOB has succeeded; aftercorr:JOB starts each element after its namesake",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip the rows that succeeded before, with the same command, values and directory",
    )
    parser.add_argument("--hold", action="store_true", help="hold the job until qrls")
    parser.add_argument(
        "--wait",
        action="store_true",
        help="show progress, or the output of a single job, and exit as the work did",
    )
    for flag, placeholder, text in (
        ("-l", "RESOURCES", "resources, as for qsub"),
        ("-W", "ATTRIBUTES", "attributes, as for qsub"),
        ("-v", "VARIABLES", "more variables, as for qsub"),
        ("-r", "y|n", "whether the job may be run again if its node is lost"),
        ("-j", "oe", "join standard error to standard output"),
        ("-o", "PATH", "where standard output goes; for a sweep, a directory"),
        ("-e", "PATH", "where standard error goes; for a sweep, a directory"),
    ):
        parser.add_argument(
            flag,
            action=argument_types.ForQsub,
            dest="qsub_words",
            default=[],
            metavar=placeholder,
            help=text,
        )


def _add_finished_job_filters(
    parser: ArgumentParser, *, default_since: str | None, since_help: str
) -> None:
    def add_name_list(*flags: str, help: str) -> None:
        parser.add_argument(
            *flags,
            type=argument_types.comma_separated,
            action="extend",
            default=[],
            metavar="NAME,...",
            help=help,
        )

    add_name_list("-u", "--user", help="take only the jobs of these users")
    add_name_list("-g", "--group", help="take only the jobs of these groups")
    add_name_list("-A", "--account", help="take only the jobs of these accounts")
    parser.add_argument("-q", "--queue", default="", help="take only the jobs of this queue")
    parser.add_argument(
        "-N",
        "--name",
        default="",
        metavar="PATTERN",
        help="take only jobs with a matching name, such as 'run-*', or an array's name",
    )
    add_name_list("--node", help="take only jobs that ran on one of these nodes")
    parser.add_argument(
        "--since",
        type=argument_types.past_moment,
        default=default_since,
        metavar="WHEN",
        help="take only jobs that ended after WHEN, which is a date such as 2027-01-31, a time ago"
        f" such as 12h, or `all` (default: {since_help})",
    )
    parser.add_argument(
        "--until",
        type=argument_types.past_moment,
        default=0,
        metavar="WHEN",
        help="take only jobs that ended before WHEN",
    )


def _add_output_formats(parser: ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=("table", "json", "csv"),
        default="table",
        help="how to print the result (default: table)",
    )
    for name in ("json", "csv"):
        formats.add_argument(
            f"--{name}",
            dest="format",
            action="store_const",
            const=name,
            help=f"the same as --format {name}",
        )
