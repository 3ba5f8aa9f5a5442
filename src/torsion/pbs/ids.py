"""Job ids: `12.server`, `12[].server` and `12[3].server`, and their short forms."""

import re
from typing import NamedTuple

from torsion.pbs import errors

_ID = re.compile(r"([0-9]{1,15})(\[([0-9]{0,15})\])?(?:\.([^@\s]*))?(?:@(\S+))?")
_ID_WITH_RANGE = re.compile(r"([0-9]+)\[([0-9]+[-,][-0-9,:]*)\](.*)")


class JobRef(NamedTuple):
    """A parsed job id. It is `bracketed` if it has `[]` or an index, and so must name an array."""

    number: int
    element: int | None = None
    bracketed: bool = False


def format_id(number: int, server: str, element: int | None = None, array: bool = False) -> str:
    if element is not None:
        return f"{number}[{element}].{server}"
    return f"{number}[].{server}" if array else f"{number}.{server}"


def names_server(text: str, server: str) -> bool:
    """Whether the text is the server's name, with a domain, or cut short as listings cut it."""
    text, server = text.partition(":")[0].lower(), server.lower()
    return server.startswith(text) or text.startswith(server + ".") or text == "localhost"


def parse_id(text: str, server: str) -> JobRef:
    match = _ID.fullmatch(text)
    if not match:
        raise errors.refusal(errors.BAD_JOB_ID)
    number, brackets, element, *servers = match.groups()
    if not all(names_server(name, server) for name in servers if name):
        raise errors.refusal(errors.UNKNOWN_JOB, f"this server is {server}")
    return JobRef(int(number), int(element) if element else None, bool(brackets))


def is_id(text: str) -> bool:
    """Whether the text has the form of a job's id, which may name a range of elements."""
    return _ID.fullmatch(split_range(text)[0]) is not None


def number_in(job_id: str) -> int:
    """Returns the number in an id that `format_id` has made."""
    return int(job_id.partition(".")[0].partition("[")[0])


def index_in(job_id: str) -> int | None:
    """Returns the index in an id that `format_id` has made, if it is that of an element."""
    index = job_id.partition(".")[0].partition("[")[2].removesuffix("]")
    return int(index) if index else None


def split_range(text: str) -> tuple[str, str | None]:
    """Splits `12[3-5]` into the array's id and the indices. Any other id has no indices."""
    match = _ID_WITH_RANGE.fullmatch(text)
    return (f"{match[1]}[]{match[3]}", match[2]) if match else (text, None)


def with_server(text: str, server: str) -> str:
    """Returns the id as TORQUE's error messages spell it."""
    return f"{text}.{server}" if "." not in text and _ID.fullmatch(text) else text


def parse_destination(text: str, server: str) -> str:
    """Returns the queue in `queue`, `queue@server` or `@server`. The default queue is empty."""
    queue, _, host = text.partition("@")
    if not names_server(host, server):
        raise errors.refusal(errors.UNKNOWN_QUEUE, f"this server is {server}, not {host}")
    return queue
