"""Listings as TORQUE's XML and PBS Pro's JSON. Users' text stays text in both."""

import json
import time
from collections.abc import Iterable
from functools import lru_cache

from torsion import __version__
from torsion.commands.pbs.formats.qstat_default import TIMES
from torsion.pbs.escaping import is_number
from torsion.pbs.exit_status import DELETED

XML_START, XML_END = '<?xml version="1.0"?>\n<Data>', "</Data>\n"
JSON_END = "\n    }\n}\n"

_VARIABLES = "Variable_List"
_LONGEST_SHORT_TEXT = 1000
# What PSI/J knows a deleted job by. It takes TORQUE's status for a failure, and none, as a job has
# that was deleted before it ran, for success.
_CANCELLED = 265
# XML has no way at all to hold most control characters, so those are spelled out.
_XML_ESCAPES = {code: f"\\x{code:02x}" for code in range(32)}
_XML_ESCAPES |= {code: f"\\u{code:x}" for code in (0xFFFE, 0xFFFF)}
_XML_ESCAPES |= {code: f"&#{code};" for code in (9, 10, 13)}
_XML_ESCAPES |= {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
_NUMBERS = frozenset(
    (
        *("Exit_status", "Priority", "session_id", "start_count", "array_index", "job_radix"),
        *("ncpus", "nodect", "ngpus", "gpus", "procs", "total_jobs", "max_running"),
    )
)

_Pairs = Iterable[tuple[str, str]]


def row_pairs(row: str) -> tuple[str, _Pairs]:
    job_id, *fields = row.split("\0")
    return job_id, zip(fields[::2], fields[1::2], strict=True)


def job_xml(row: str) -> str:
    job_id, pairs = row_pairs(row)
    attributes = _nested(pairs)
    if isinstance(variables := attributes.get(_VARIABLES), dict):
        items = (f"{name}={value}".replace(",", "\\,") for name, value in variables.items())
        attributes[_VARIABLES] = ",".join(items)
    return xml_element("Job", {"Job_Id": job_id, **attributes})


def xml_element(tag: str, content: object) -> str:
    """In ASCII, so that it means the same in any locale."""
    if isinstance(content, dict):
        return f"<{tag}>{''.join([xml_element(*pair) for pair in content.items()])}</{tag}>"
    text = str(content)
    escape = _short_escaped if len(text) <= _LONGEST_SHORT_TEXT else _long_escaped
    return f"<{tag}>{escape(text)}</{tag}>"


def json_start(server: str, kind: str) -> str:
    header = {"timestamp": int(time.time()), "pbs_version": __version__, "pbs_server": server}
    return json.dumps(header, indent=4)[:-2] + f',\n    "{kind}": {{'


def json_member(name: str, pairs: _Pairs) -> str:
    attributes = _nested((key, _json_value(key, value)) for key, value in pairs)
    if attributes.get("job_state") == "F" and attributes.get("Exit_status") in (DELETED, None):
        attributes["Exit_status"] = _CANCELLED
    text = json.dumps(attributes, indent=4).replace("\n", "\n        ")
    return f"\n        {json.dumps(name)}: {text}"


def _escaped(text: str) -> str:
    return text.translate(_XML_ESCAPES).encode("ascii", "xmlcharrefreplace").decode()


# Most values recur from job to job. A list of variables or dependencies may take a megabyte.
_short_escaped, _long_escaped = lru_cache(maxsize=1024)(_escaped), lru_cache(maxsize=4)(_escaped)


def _json_value(name: str, value: str) -> object:
    if name in TIMES:
        return time.ctime(int(value))
    numeric = not name.startswith(_VARIABLES) and name.rpartition(".")[2] in _NUMBERS
    # A site's own resource may have one of those names and hold any word.
    return int(value) if numeric and is_number(value.removeprefix("-")) else value


def _nested(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """`Resource_List.mem` becomes `mem` within `Resource_List`."""
    attributes: dict[str, object] = {}
    groups: dict[str, dict[str, object]] = {}
    for name, value in pairs:
        group, dot, member = name.partition(".")
        if dot:
            attributes[group] = members = groups.setdefault(group, {})
            members[member] = value
        else:
            attributes[name] = value
    return attributes
