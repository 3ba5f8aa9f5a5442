"""Which of the layouts for jobs qstat's flags ask for. Each imports only what it needs."""

from __future__ import annotations

from torsion.commands.pbs.formats.qstat_default import TABLE_HEADING, FullTexts, table_line
from torsion.pbs.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ALTERNATE_FLAGS = "airunsGMR"
_CONDENSED = ("Job_Name", "Job_Owner", "resources_used", "job_state", "queue")


class QstatLayout:
    def __init__(
        self,
        rows: str,
        text: Callable[[str], str],
        start: Callable[[str], str] = lambda server: "",
        separator: str = "",
        end: str = "",
    ) -> None:
        self.rows = rows  # The kind to ask the server for.
        self.text = text
        self.start = start
        self.separator = separator
        self.end = end


def choose_layout(flags: dict[str, str], *, pro: bool) -> QstatLayout:
    if "F" in flags or ("x" in flags and not pro):
        layout = _document(json="F" in flags)
    elif "f" in flags:
        layout = QstatLayout("full", FullTexts(wrap=not flags.keys() & {"1", "w"}).text)
    elif "C" in flags:
        raise UsageError("-C goes with -f or -x")
    elif flags.keys() & set(_ALTERNATE_FLAGS):
        from torsion.commands.pbs.formats.qstat_alternate import alternate_text, heading

        return QstatLayout(
            "alternate", lambda row: alternate_text(row, flags), lambda it: heading(it, flags)
        )
    elif flags.keys() & {"l", "w"}:
        return QstatLayout(
            "brief", lambda row: table_line(row, whole=True), lambda _: TABLE_HEADING
        )
    else:
        return QstatLayout("brief", table_line, lambda _: TABLE_HEADING)
    if unshown := flags.keys() & set("GMR"):
        raise UsageError(f"-{min(unshown)} is for the table, not for -f, -x or -F")
    if "C" in flags:
        whole_text = layout.text
        layout.text = lambda row: whole_text(_condensed(row))
    return layout


def _document(*, json: bool) -> QstatLayout:
    from torsion.commands.pbs.formats import qstat_xml_json

    if not json:
        return QstatLayout(
            "document",
            qstat_xml_json.job_xml,
            lambda _: qstat_xml_json.XML_START,
            "",
            qstat_xml_json.XML_END,
        )
    return QstatLayout(
        "document",
        lambda row: qstat_xml_json.json_member(*qstat_xml_json.row_pairs(row)),
        lambda server: qstat_xml_json.json_start(server, "Jobs"),
        ",",
        qstat_xml_json.JSON_END,
    )


def _condensed(row: str) -> str:
    job_id, *fields = row.split("\0")
    pairs = zip(fields[::2], fields[1::2], strict=True)
    kept = (f"\0{name}\0{value}" for name, value in pairs if name.partition(".")[0] in _CONDENSED)
    return job_id + "".join(kept)
