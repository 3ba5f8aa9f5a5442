"""What Maui's commands share: their rows, their times and their way of failing."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import NoReturn, TypeVar

from msgspec import json

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.maui_types import JobStatus, NodeStatus, Totals

Row = TypeVar("Row")
NONE = "[NONE]"
_DAY_S = 24 * 3600
_INFINITE_S = 100 * _DAY_S


def run(command: Command, main: Callable[[list[str]], int]) -> NoReturn:
    def in_mauis_words(words: list[str]) -> int:
        try:
            return main(words)
        except errors.UsageError:
            raise
        except errors.PbsError as error:
            return fail(command, error)

    command.run(in_mauis_words)


def fail(command: Command, cause: object) -> int:
    sys.stdout.flush()
    gap = "  " if command.name in ("checkjob", "showq") else "    "
    print(
        f"ERROR:    '{command.name}' failed\nERROR:{gap}{one_line(str(cause))}\n", file=sys.stderr
    )
    return 1


def parse_flags(command: Command, words: list[str]) -> dict[str, str]:
    options, operands = command.parse(words)
    if operands:
        raise command.usage_error(f"unexpected word '{operands[0]}'")
    return dict(options)


def check_one_of(command: Command, flags: dict[str, str], letters: str) -> str:
    """The one that was given, if any."""
    given = [letter for letter in letters if letter in flags]
    if len(given) > 1:
        raise command.usage_error(f"-{given[0]} and -{given[1]} do not go together")
    return "".join(given)


def survey_lines(session: Session, topic: str, **fields: object) -> Iterator[str]:
    """The session can be asked nothing else until the last line has been taken."""
    for page in session.pages({"type": "survey", "topic": topic, **fields}):
        yield from page["lines"]


def survey_rows(session: Session, topic: str, kind: type[Row], **fields: object) -> Iterator[Row]:
    return map(json.Decoder(kind).decode, survey_lines(session, topic, **fields))


def survey(session: Session, topic: str, kind: type[Row], **fields: object) -> list[Row]:
    return list(survey_rows(session, topic, kind, **fields))


def nodes_without_queues(session: Session) -> Iterator[NodeStatus]:
    return survey_rows(session, "nodes", NodeStatus, with_queues=False)


def totals(session: Session) -> Totals:
    return survey(session, "totals", Totals)[0]


def in_partition(nodes: Iterable[NodeStatus], partition: str) -> set[str]:
    """Returns the names of its nodes. ALL has every node."""
    names = {node.name for node in nodes if partition in ("ALL", node.partition)}
    if not names and partition not in ("ALL", "DEFAULT"):
        raise errors.PbsError(1, f"cannot locate partition '{partition}'")
    return names


def jobs(session: Session, layout: str = "schedule", **fields: object) -> Iterator[JobStatus]:
    """Those that are not complete, unless the fields say otherwise."""
    request = {"type": "listjobs", "layout": layout, "elements": True, "states": "QHWRSE", **fields}
    decode = json.Decoder(JobStatus).decode
    rows = (decode(row) for page in session.pages(request) for row in page["rows"])
    return _with_folded_joined(rows) if fields.get("fold") else rows


def _with_folded_joined(rows: Iterable[JobStatus]) -> Iterator[JobStatus]:
    """The server folds an array in parts. Each group is described by its first element."""
    for _, of_one_job in groupby(rows, key=lambda job: job.name.partition("[")[0]):
        groups: dict[tuple[str, ...], JobStatus] = {}
        for job in of_one_job:
            group = (job.state, job.blocked, *job.holds)
            if job.count == 1:
                yield job
            elif group in groups:
                groups[group].count += job.count
            else:
                groups[group] = job
        yield from groups.values()


def label(job: JobStatus) -> str:
    """Its name, and how many elements it stands for if they are folded."""
    return job.name if job.count == 1 else f"{job.name}({job.count})"


def diagnosed(session: Session, job: str) -> Iterator[JobStatus]:
    """One job, or each element of a range."""
    unknown = errors.PbsError(1, f"cannot locate job '{job}'")
    if not job[:1].isdigit():
        raise unknown
    try:
        yield from jobs(session, "diagnosis", target=job, elements=False, states="")
    except errors.PbsError as error:
        raise (
            unknown if error.code in (errors.UNKNOWN_JOB[0], errors.BAD_JOB_ID[0]) else error
        ) from None


def for_each_job(command: Command, names: list[str], show: Callable[[JobStatus], int]) -> int:
    session, code = Session(), 0
    for name in names:
        try:
            code |= max(map(show, diagnosed(session, name)), default=0)
        except Unreachable:
            raise
        except errors.PbsError as error:
            code = fail(command, error)
    return code


def change_jobs(command: Command, request: Mapping[str, object], success: str) -> int:
    reply = Session().ask(dict(request))
    for warning in reply["warnings"]:
        command.say(f"warning: {warning}")
    for problem in reply["problems"]:
        fail(command, describe(problem))
    if not reply["problems"]:
        print(f"\n{success}")
    return int(bool(reply["problems"]))


def describe(problem: dict[str, object]) -> str:
    if problem["code"] in (errors.UNKNOWN_JOB[0], errors.BAD_JOB_ID[0]):
        return f"cannot locate job '{problem['given']}'"
    return f"job '{problem['given']}': {problem['cause'] or problem['text']}"


def duration(seconds: float | None) -> str:
    if seconds is None or seconds >= _INFINITE_S:
        return "INFINITY"
    if seconds <= -_INFINITE_S:
        return "-INFINITY"
    sign, whole = "-" * (round(seconds) < 0), abs(round(seconds))
    days, hours, rest = (
        whole // _DAY_S,
        whole // 3600 % 24,
        f"{whole // 60 % 60:02}:{whole % 60:02}",
    )
    return f"{sign}{days}:{hours:02}:{rest}" if days else f"{sign}{hours or '00'}:{rest}"


def walltime(job: JobStatus) -> str:
    return duration(job.walltime_s or None)


def remaining_s(job: JobStatus) -> float | None:
    return job.walltime_s - job.used_s if job.walltime_s else None


def date(moment: float) -> str:
    return time.ctime(moment)[:19]


def size(amount: int) -> str:
    megabytes = amount >> 20
    return f"{megabytes >> 10}G" if megabytes > 10_000 else f"{megabytes}M"


def bracketed(names: list[str]) -> str:
    return "".join(f"[{name}]" for name in names) or NONE


def plural(count: int, noun: str) -> str:
    """Padded, as Maui's counts are."""
    return noun + (" " if count == 1 else "s")
