"""Listings as TORQUE's XML and as PBS Pro's JSON. In both, whatever users wrote is escaped."""

import json
import time
from collections.abc import Iterable
from functools import lru_cache

from torsion import __version__
from torsion.commands.pbs.formats.qstat_default import TIME_ATTRIBUTES
from torsion.pbs.escaping import is_number
from torsion.pbs.exit_status import DELETED

XML_START = '<?xml version="1.0"?>\n<Data>'
XML_END = "</Data>\n"
JSON_END = "\n    }\n}\n"

_VARIABLES = "Variable_List"
_MAX_SHORT_TEXT_LENGTH = 1000
# PSI/J recognises a deleted job by this exit status. It would take TORQUE's own status for a
# failure, and it would take a job that was deleted before it ran, which has none, for a success.
_PSIJ_CANCELLED_STATUS = 265
# XML has no way at all to hold most control characters, so those are spelled out.
_XML_ESCAPES = {code: f"\\x{code:02x}" for code in range(32)}
_XML_ESCAPES |= {code: f"\\u{code:x}" for code in (0xFFFE, 0xFFFF)}
_XML_ESCAPES |= {code: f"&#{code};" for code in (9, 10, 13)}
_XML_ESCAPES |= {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
# In JSON, these attributes are numbers and not strings.
_NUMERIC_ATTRIBUTES = frozenset(
    (
        "Exit_status",
        "Priority",
        "array_index",
        "gpus",
        "job_radix",
        "max_running",
        "ncpus",
        "ngpus",
        "nodect",
        "procs",
        "session_id",
        "start_count",
        "total_jobs",
    )
)

_Pairs = Iterable[tuple[str, str]]


def row_pairs(row: str) -> tuple[str, _Pairs]:
    """Splits a row into the job's id, and its attributes as pairs of name and value."""
    job_id, *fields = row.split("\0")
    return job_id, zip(fields[::2], fields[1::2], strict=True)


def job_xml(row: str) -> str:
    job_id, pairs = row_pairs(row)
    attributes = _nested(pairs)
    variables = attributes.get(_VARIABLES)
    if isinstance(variables, dict):
        items = (f"{name}={value}".replace(",", "\\,") for name, value in variables.items())
        attributes[_VARIABLES] = ",".join(items)
    return xml_element("Job", {"Job_Id": job_id, **attributes})


def xml_element(tag: str, content: object) -> str:
    """Returns an element that holds text or, for a dictionary, one child for each item.

    The result is ASCII, so that it means the same in any locale.
    """
    if isinstance(content, dict):
        children = "".join([xml_element(name, value) for name, value in content.items()])
        return f"<{tag}>{children}</{tag}>"
    text = str(content)
    escape = _escape_short_text if len(text) <= _MAX_SHORT_TEXT_LENGTH else _escape_long_text
    return f"<{tag}>{escape(text)}</{tag}>"


def json_start(server: str, kind: str) -> str:
    """Returns a document up to its first member. The members and `JSON_END` complete it."""
    header = {"timestamp": int(time.time()), "pbs_version": __version__, "pbs_server": server}
    open_header = json.dumps(header, indent=4).removesuffix("\n}")
    return f'{open_header},\n    "{kind}": {{'


def json_member(name: str, pairs: _Pairs) -> str:
    """Returns one job, queue, node or server, indented for its place in the document."""
    attributes = _nested((key, _json_value(key, value)) for key, value in pairs)
    if attributes.get("job_state") == "F" and attributes.get("Exit_status") in (DELETED, None):
        attributes["Exit_status"] = _PSIJ_CANCELLED_STATUS
    text = json.dumps(attributes, indent=4).replace("\n", "\n        ")
    return f"\n        {json.dumps(name)}: {text}"


def _escape_xml(text: str) -> str:
    return text.translate(_XML_ESCAPES).encode("ascii", "xmlcharrefreplace").decode()


# Most values recur from job to job. Few long ones are cached, because a list of variables or of
# dependencies may take a megabyte.
_escape_short_text = lru_cache(maxsize=1024)(_escape_xml)
_escape_long_text = lru_cache(maxsize=4)(_escape_xml)


def _json_value(name: str, value: str) -> object:
    if name in TIME_ATTRIBUTES:
        return time.ctime(int(value))
    is_numeric = not name.startswith(_VARIABLES) and name.rpartition(".")[2] in _NUMERIC_ATTRIBUTES
    # A site's own resource may have one of those names and yet hold any word.
    return int(value) if is_numeric and is_number(value.removeprefix("-")) else value


def _nested(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Groups attributes with dotted names: `Resource_List.mem` becomes `mem` in `Resource_List`."""
    attributes: dict[str, object] = {}
    groups: dict[str, dict[str, object]] = {}
    for name, value in pairs:
        group, dot, member = name.partition(".")
        if dot:
            members = groups.setdefault(group, {})
            members[member] = value
            attributes[group] = members
        else:
            attributes[name] = value
    return attributes
