"""The table of `diagnose -p`, which splits each idle job's priority into its parts.

A priority is the weighted sum of components, such as SERVICE. Each component is the weighted sum of
factors, such as the time that the job has waited. The table has a group of columns for each
component, in the form `component(factor:factor)`.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import json

from torsion.client.session import Session
from torsion.commands.common.sorted_lines import SortedLines
from torsion.commands.maui import queries
from torsion.commands.maui.formatting import job_label
from torsion.protocol.maui_types import JobDiagnosis, JobStatus
from torsion.scheduler.config.parameters import COMPONENTS

_COMPONENT_TITLES = {"CRED": "Cred", "FS": "FS", "SERVICE": "Serv", "TARGET": "Targ", "RES": "Res"}
_CREDENTIAL_TITLES = ("User", "Group", "Accnt", "QOS", "Class")
# For each component, the titles of its factors, in the order that COMPONENTS gives them.
_FACTOR_TITLES = {
    "CRED": _CREDENTIAL_TITLES,
    "FS": _CREDENTIAL_TITLES,
    "SERVICE": ("QTime", "XFctr", "Bypas", "Urgcy"),
    "TARGET": ("QTime", "XFctr"),
    "RES": ("Node", "Proc", "Mem", "Swap", "PS", "PE", "WTime"),
}
_CELL_WIDTH = 5

# The factors that get a column, by component.
_Columns = dict[str, list[str]]


def lines(session: Session) -> Iterator[str]:
    # The columns depend on all the jobs, so the jobs are set aside as JSON until all have come.
    encoded_jobs = SortedLines()
    used_factors: set[str] = set()
    for job in queries.jobs(session, layout="diagnosis", states="Q", fold=True):
        if job.diagnosis and not job.blocked:
            encoded_jobs.add(json.encode(job).decode(), *job.order)
            used_factors.update(part.factor for part in job.diagnosis.parts)
    weights = queries.totals(session).weights
    if not used_factors:
        used_factors = {factor for factor in COMPONENTS["SERVICE"] if weights[factor]}
    columns = _columns_for(used_factors)

    yield "diagnosing job priority information (partition: ALL)\n"
    yield _title_row(columns)
    yield _weight_row(columns, weights)
    yield ""
    contributions = Counter[str]()  # By factor, in thousandths, over all the jobs.
    for job in map(json.Decoder(JobStatus).decode, encoded_jobs):
        assert job.diagnosis is not None
        for part in job.diagnosis.parts:
            contribution = round(abs(part.weighted * weights[part.component]) * 1000)
            contributions[part.factor] += contribution * job.count
        yield _job_row(columns, job, job.diagnosis)
    yield ""
    yield _contribution_row(columns, contributions)
    yield "\n* indicates system prio set on job"


def _columns_for(used_factors: set[str]) -> _Columns:
    columns = {}
    for component, factors in COMPONENTS.items():
        if shown := [factor for factor in factors if factor in used_factors]:
            columns[component] = shown
    return columns


def _title_row(columns: _Columns) -> str:
    titles: dict[str, str] = {}
    for component, factors in COMPONENTS.items():
        titles.update(zip(factors, _FACTOR_TITLES[component], strict=True))
    start = f"{'Job':20} {'PRIORITY':>10}*"
    return _row(start, columns, _COMPONENT_TITLES.__getitem__, titles.__getitem__)


def _weight_row(columns: _Columns, weights: dict[str, float]) -> str:
    def weight_cell(name: str) -> str:
        return _format_weight(weights[name])

    return _row(f"{'Weights':>20} {'--------':>10} ", columns, weight_cell, weight_cell)


def _job_row(columns: _Columns, job: JobStatus, diagnosis: JobDiagnosis) -> str:
    """Shows each component as a percentage of the job's priority, and each factor as a value."""
    components = diagnosis.components
    total = sum(map(abs, components.values())) or 1
    values = {
        part.factor: part.value if part.component == "CRED" else part.weighted
        for part in diagnosis.parts
    }
    return _row(
        f"{job_label(job):20} {job.priority:10.0f}{'*' if job.system_priority else ' '}",
        columns,
        lambda component: f"{100 * abs(components.get(component, 0)) / total:.1f}",
        lambda factor: f"{values.get(factor, 0):.1f}",
    )


def _contribution_row(columns: _Columns, contributions: Counter[str]) -> str:
    total = contributions.total() or 1

    def percent(factor: str) -> float:
        return 100 * contributions[factor] / total

    return _row(
        f"{'Percent Contribution':20} {'--------':>10} ",
        columns,
        lambda component: f"{sum(map(percent, columns[component])):.1f}",
        lambda factor: f"{percent(factor):.1f}",
    )


def _row(
    start: str,
    columns: _Columns,
    component_cell: Callable[[str], str],
    factor_cell: Callable[[str], str],
) -> str:
    """Lays out one row. The two functions give the text for a component and for a factor."""
    groups = []
    for component, factors in columns.items():
        factor_cells = ":".join(_fitted(factor_cell(factor)) for factor in factors)
        groups.append(f"{_fitted(component_cell(component))}({factor_cells})")
    return f"{start}  {' '.join(groups)}"


def _fitted(text: str) -> str:
    return text[:_CELL_WIDTH].rjust(_CELL_WIDTH)


def _format_weight(weight: float) -> str:
    """Gives a long weight an exponent, because cutting it to fit would show another number."""
    text = f"{weight:.15g}"
    if len(text) <= _CELL_WIDTH:
        return text
    return f"{weight:.0e}".replace("e+0", "e").replace("e+", "e")
