"""Chooses the layout for jobs from qstat's flags, and imports only what that layout needs."""

from __future__ import annotations

from torsion.commands.pbs.formats.qstat_default import TABLE_HEADING, FullFormatter, table_line
from torsion.pbs.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from torsion.protocol.request_dicts import JobLayout

_ALTERNATE_FLAGS = "airunsGMR"
# -C keeps only these attributes.
_CONDENSED_ATTRIBUTES = ("Job_Name", "Job_Owner", "resources_used", "job_state", "queue")


class QstatLayout:
    """How to print a listing: a header, the rows with a separator between them, and a footer."""

    def __init__(
        self,
        row_kind: JobLayout,
        format_row: Callable[[str], str],
        header: Callable[[str], str] = lambda server: "",
        separator: str = "",
        footer: str = "",
    ) -> None:
        self.row_kind = row_kind  # Which rows to ask the server for.
        self.format_row = format_row
        self.header = header  # It takes the server's name.
        self.separator = separator
        self.footer = footer


def choose_layout(flags: dict[str, str], *, pro: bool) -> QstatLayout:
    """`pro` is for PBS Pro's dialect, in which -x lists finished jobs and does not mean XML."""
    if "F" in flags:
        layout = _json_layout()
    elif "x" in flags and not pro:
        layout = _xml_layout()
    elif "f" in flags:
        layout = QstatLayout("full", FullFormatter(wrap=not flags.keys() & {"1", "w"}).format_row)
    else:
        return _table_layout(flags)
    if table_flags := flags.keys() & set("GMR"):
        raise UsageError(f"-{min(table_flags)} is for the table, not for -f, -x or -F")
    if "C" in flags:
        format_row = layout.format_row
        layout.format_row = lambda row: format_row(_condensed(row))
    return layout


def _table_layout(flags: dict[str, str]) -> QstatLayout:
    if "C" in flags:
        raise UsageError("-C goes with -f or -x")
    if flags.keys() & set(_ALTERNATE_FLAGS):
        from torsion.commands.pbs.formats.qstat_alternate import alternate_heading, alternate_text

        return QstatLayout(
            "alternate",
            lambda row: alternate_text(row, flags),
            header=lambda server: alternate_heading(server, flags),
        )
    if flags.keys() & {"l", "w"}:
        return QstatLayout(
            "brief", lambda row: table_line(row, shorten=False), header=lambda _: TABLE_HEADING
        )
    return QstatLayout("brief", table_line, header=lambda _: TABLE_HEADING)


def _xml_layout() -> QstatLayout:
    from torsion.commands.pbs.formats import qstat_xml_json

    return QstatLayout(
        "document",
        qstat_xml_json.job_xml,
        header=lambda _: qstat_xml_json.XML_START,
        footer=qstat_xml_json.XML_END,
    )


def _json_layout() -> QstatLayout:
    from torsion.commands.pbs.formats import qstat_xml_json

    return QstatLayout(
        "document",
        lambda row: qstat_xml_json.json_member(*qstat_xml_json.row_pairs(row)),
        header=lambda server: qstat_xml_json.json_start(server, "Jobs"),
        separator=",",
        footer=qstat_xml_json.JSON_END,
    )


def _condensed(row: str) -> str:
    """Returns the row with only the attributes that -C keeps."""
    job_id, *fields = row.split("\0")
    kept = [job_id]
    for name, value in zip(fields[::2], fields[1::2], strict=True):
        if name.partition(".")[0] in _CONDENSED_ATTRIBUTES:
            kept += (name, value)
    return "\0".join(kept)
