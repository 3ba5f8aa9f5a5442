"""Checking the arguments of the Python API, and converting them to what requests carry."""

import time
from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar, cast, get_args

from torsion.client.array_results import Letter
from torsion.pbs import errors
from torsion.pbs.escaping import is_number, one_line
from torsion.protocol import api_types
from torsion.protocol.api_types import Outcome, State

Choice = TypeVar("Choice", bound=str)
Stream = Literal["output", "error"]
_LETTER_BY_STATE: dict[str, str] = {state: letter for letter, state in api_types.STATES.items()}


def letter_of(stream: Stream) -> Letter:
    if stream not in ("output", "error"):
        raise errors.UsageError(f"{stream!r} is not 'output' or 'error'")
    return "o" if stream == "output" else "e"


def as_list(names: Iterable[str]) -> list[str]:
    """A string is one name, and not a sequence of letters."""
    return [names] if isinstance(names, str) else list(names)


def checked(given: Iterable[Choice], choices: Sequence[str]) -> list[Choice]:
    """Returns the values without repeats, and refuses any that is not one of the choices."""
    values = list(dict.fromkeys(as_list(given)))
    for value in values:
        if value not in choices:
            raise errors.UsageError(f"{value!r} is not one of {', '.join(choices)}")
    return cast(list[Choice], values)


def checked_outcomes(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return checked(outcomes, get_args(Outcome))


def parse_cursor(cursor: str) -> tuple[int, int]:
    """Returns the job number and the index in the cursor of a page of jobs."""
    number, _, index = str(cursor).partition("-")
    if not (is_number(number) and is_number(index)):
        raise errors.UsageError(f"{str(cursor)[:80]!r} is not the cursor of a page")
    return int(number), int(index)


def deadline(timeout_s: float | None) -> float:
    return time.monotonic() + (float("inf") if timeout_s is None else timeout_s)


def as_queue(name: str) -> str:
    """Returns the name if it can be a queue's, since a listing would take a number for a job."""
    if name[:1].isdigit():
        raise errors.refusal(errors.UNKNOWN_QUEUE, detail=f"destination {one_line(name[:200])}")
    return name


def state_letters(states: Iterable[State]) -> str:
    try:
        return "".join([_LETTER_BY_STATE[state] for state in as_list(states)])
    except KeyError as error:
        raise errors.UsageError(f"{error} is not one of {', '.join(_LETTER_BY_STATE)}") from None
