"""qselect: print the ids of the jobs that meet some conditions."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from torsion.client.session import Session
from torsion.client.submit import option_values
from torsion.commands.common.command import Command
from torsion.commands.common.sorted_lines import SortedLines
from torsion.pbs import units
from torsion.pbs.errors import illegal
from torsion.pbs.escaping import is_number

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import ListJobsDict

COMMAND = Command(
    "qselect",
    "",
    "Prints the ids of the jobs and elements that meet all the conditions, in queue order.\n"
    "OP is .eq. (the default), .ne., .lt., .le., .gt. or .ge.",
    {
        "a": ("[OP]TIME", "select by the earliest start time, from qsub -a"),
        "A": ("ACCOUNT", "select by account"),
        "c": ("[OP]VALUE", "select by the value of qsub -c"),
        "e": ("", "select only jobs in execution queues"),
        "h": ("KINDS", "select jobs with exactly these holds; n means no hold"),
        "l": ("NAMEOPVALUE,...", "select by resources, such as walltime.gt.1:00:00"),
        "N": ("NAME", "select by name; an array's name selects its elements"),
        "p": ("[OP]PRIORITY", "select by priority"),
        "q": ("QUEUE", "select the jobs in this queue"),
        "r": ("y|n", "select by whether a job may be rerun"),
        "s": ("STATES", "select jobs in any of these states: C, E, H, Q, R, S, T and W"),
        "u": ("USERS", "select the jobs of any of these users"),
    },
)
_OPERATORS: dict[str, Callable[..., bool]] = {
    ".eq.": operator.eq,
    ".ne.": operator.ne,
    ".lt.": operator.lt,
    ".le.": operator.le,
    ".gt.": operator.gt,
    ".ge.": operator.ge,
}

# A condition takes a job's attributes, as `qstat -f` names them.
_Condition = Callable[[dict[str, str]], bool]
# It turns an attribute's text into the value that is compared.
_ValueParser = Callable[[str], object]


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    if operands:
        raise COMMAND.usage_error(f"unexpected word '{operands[0]}'")
    flags = dict(options)
    if "s" in flags and (not flags["s"] or flags["s"].strip("CEHQRSTW")):
        raise illegal("s", "the states are C, E, H, Q, R, S, T and W")
    if flags.get("q", "")[:1].isdigit():
        raise illegal("q", f"{flags['q']!r} is not a queue")
    conditions = []
    for letter, value in options:
        conditions += _conditions(letter, value)
    request: ListJobsDict = {
        "type": "listjobs",
        "target": flags.get("q", ""),
        "elements": True,
        "states": flags.get("s", ""),
        "users": flags["u"].split(",") if "u" in flags else [],
        "executing": "e" in flags,
        "layout": "full" if conditions else "brief",
        "with_place": True,
    }
    job_ids = SortedLines()
    for page in Session().pages(request):
        for row in page["rows"]:
            queue_position, job_id, *fields = row.split("\0")
            if not conditions or _meets_all(fields, conditions):
                job_ids.add(job_id, int(queue_position))
    for job_id in job_ids:
        print(job_id)
    return 0


def _meets_all(fields: list[str], conditions: list[_Condition]) -> bool:
    attributes = dict(zip(fields[::2], fields[1::2], strict=True))
    return all(condition(attributes) for condition in conditions)


def _conditions(letter: str, value: str) -> list[_Condition]:
    """The conditions that an option sets. It sets none if the server itself applies the option."""
    match letter:
        case "A":
            account = option_values.as_typed(value)
            return [lambda job: job.get("Account_Name") == account]
        case "N":
            name = option_values.as_typed(value)
            return [lambda job: name in _names(job)]
        case "h":
            hold_kinds = set(option_values.letters("h", value, "uosln"))
            return [lambda job: set(job["Hold_Types"]) == hold_kinds]
        case "r":
            rerunnable = str(option_values.yes_or_no("r", value))
            return [lambda job: job["Rerunable"] == rerunnable]
        case "l":
            return [_resource_condition(item) for item in value.split(",")]
        case "a":
            sign, value = _split_operator(value)
            return [_comparison("Execution_Time", sign, str(option_values.moment("a", value)), int)]
        case "p":
            sign, value = _split_operator(value)
            return [_comparison("Priority", sign, str(option_values.priority(value)), int)]
        case "c":
            sign, value = _split_operator(value)
            return [_comparison("Checkpoint", sign, value, str)]
    return []


def _split_operator(text: str) -> tuple[str, str]:
    """Splits `[OP]VALUE`."""
    return (text[:4], text[4:]) if text[:4] in _OPERATORS else (".eq.", text)


def _names(job: dict[str, str]) -> tuple[str, ...]:
    """The names that select a job. An element, NAME-INDEX, is also selected by NAME."""
    name = job["Job_Name"]
    return (name, name.rpartition("-")[0]) if "job_array_id" in job else (name,)


def _resource_condition(text: str) -> _Condition:
    """Reads one item of -l, which is such as `walltime.gt.1:00:00` or `mem=1gb`."""
    has_operator = "." in text.partition("=")[0]
    with_operator = text if has_operator else text.replace("=", ".eq.", 1)
    name, dot, rest = with_operator.partition(".")
    sign, value = dot + rest[:3], rest[3:]
    if sign not in _OPERATORS or not value:
        raise illegal("l", f"{text!r} is not a condition such as walltime.gt.1:00:00")
    parse: _ValueParser
    if name.endswith(("walltime", "cput")):
        parse = units.parse_duration
    elif name.endswith(("mem", "file")):
        parse = units.parse_size
    elif is_number(value):
        parse = _leading_number
    else:
        parse = str
    try:
        return _comparison(f"Resource_List.{name}", sign, value, parse)
    except ValueError as error:
        raise illegal("l", str(error)) from None


def _leading_number(text: str) -> int:
    """Returns the node count of a value such as `2:ppn=8`. A node's name counts as one."""
    first = text.partition(":")[0]
    return int(first) if is_number(first) else 1


def _comparison(attribute: str, sign: str, value: str, parse: _ValueParser) -> _Condition:
    compare = _OPERATORS[sign]
    wanted = parse(value)
    return lambda job: attribute in job and compare(parse(job[attribute]), wanted)
