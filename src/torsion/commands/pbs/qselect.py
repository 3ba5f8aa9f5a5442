"""qselect: print the ids of the jobs that meet some conditions."""

import operator
from collections.abc import Callable

from torsion.client.session import Session
from torsion.client.submit import option_values as values
from torsion.commands.common.command import Command
from torsion.commands.common.sorted_lines import SortedLines
from torsion.pbs import units
from torsion.pbs.errors import illegal
from torsion.pbs.escaping import is_number

COMMAND = Command(
    "qselect",
    "",
    "Prints the ids of the jobs and elements that meet all the conditions, in line order.\n"
    "OP is .eq. (the default), .ne., .lt., .le., .gt. or .ge.",
    {
        "a": ("[OP]TIME", "by the time that they wait for"),
        "A": ("ACCOUNT", "by account"),
        "c": ("[OP]VALUE", "by the value of qsub -c"),
        "e": ("", "only those in execution queues"),
        "h": ("KINDS", "with exactly these holds, or n for none"),
        "l": ("NAMEOPVALUE,...", "by resources, such as walltime.gt.1:00:00"),
        "N": ("NAME", "by name; an array's name picks its elements"),
        "p": ("[OP]PRIORITY", "by priority"),
        "q": ("QUEUE", "in this queue"),
        "r": ("y|n", "by whether they may be rerun"),
        "s": ("STATES", "in any of these states: C, E, H, Q, R, S, T and W"),
        "u": ("USERS", "of any of these users"),
    },
)
_OPERATORS = {f".{name}.": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

_Test = Callable[[dict[str, str]], bool]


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
    tests = [test for letter, value in options for test in _tests(letter, value)]
    request: dict[str, object] = {
        "type": "listjobs",
        "target": flags.get("q", ""),
        "elements": True,
        "states": flags.get("s", ""),
        "users": flags["u"].split(",") if "u" in flags else [],
        "executing": "e" in flags,
        "layout": "full" if tests else "brief",
        "with_place": True,
    }
    job_ids = SortedLines()
    for page in Session().pages(request):
        for row in page["rows"]:
            place, job_id, *fields = row.split("\0")
            if tests and not _passes(fields, tests):
                continue
            job_ids.add(job_id, int(place))
    for job_id in job_ids:
        print(job_id)
    return 0


def _passes(fields: list[str], tests: list[_Test]) -> bool:
    attributes = dict(zip(fields[::2], fields[1::2], strict=True))
    return all(test(attributes) for test in tests)


def _tests(letter: str, value: str) -> list[_Test]:
    if letter == "A":
        return [lambda job: job.get("Account_Name") == values.as_typed(value)]
    if letter == "N":
        return [lambda job: values.as_typed(value) in _names(job)]
    if letter == "h":
        kinds = set(values.letters("h", value, "uosln"))
        return [lambda job: set(job["Hold_Types"]) == kinds]
    if letter == "r":
        rerunnable = str(values.yes_or_no("r", value))
        return [lambda job: job["Rerunable"] == rerunnable]
    if letter == "l":
        return [_resource_test(item) for item in value.split(",")]
    sign = value[:4] if value[:4] in _OPERATORS else ".eq."
    value = value.removeprefix(sign)
    if letter == "a":
        return [_comparison("Execution_Time", sign, str(values.moment("a", value)), int)]
    if letter == "p":
        return [_comparison("Priority", sign, str(values.priority(value)), int)]
    return [_comparison("Checkpoint", sign, value, str)] if letter == "c" else []


def _names(job: dict[str, str]) -> tuple[str, ...]:
    """An element is called NAME-INDEX, and also goes by its array's name."""
    name = job["Job_Name"]
    return (name, name.rpartition("-")[0]) if "job_array_id" in job else (name,)


def _resource_test(text: str) -> _Test:
    name, dot, rest = text.replace("=", ".eq.", "." not in text.partition("=")[0]).partition(".")
    sign, value = dot + rest[:3], rest[3:]
    if sign not in _OPERATORS or not value:
        raise illegal("l", f"{text!r} is not such as walltime.gt.1:00:00")
    measure: Callable[[str], object] = _leading_number if is_number(value) else str
    if name.endswith(("walltime", "cput")):
        measure = units.parse_duration
    elif name.endswith(("mem", "file")):
        measure = units.parse_size
    try:
        return _comparison(f"Resource_List.{name}", sign, value, measure)
    except ValueError as error:
        raise illegal("l", str(error)) from None


def _leading_number(text: str) -> int:
    """Of `2:ppn=8`, the count of nodes. A node's name stands for one."""
    first = text.partition(":")[0]
    return int(first) if is_number(first) else 1


def _comparison(attribute: str, sign: str, value: str, measure: Callable[[str], object]) -> _Test:
    wanted = measure(value)
    return lambda job: attribute in job and _OPERATORS[sign](measure(job[attribute]), wanted)
