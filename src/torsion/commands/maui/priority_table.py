"""The table of `diagnose -p`."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import json

from torsion.client.session import Session
from torsion.commands.common.sorted_lines import SortedLines
from torsion.commands.maui import common
from torsion.protocol.maui_types import JobStatus
from torsion.scheduler.config.parameters import COMPONENTS

_CREDENTIALS = ("User", "Group", "Accnt", "QOS", "Class")
# In the order of COMPONENTS.
_TITLES = {
    "CRED": ("Cred", _CREDENTIALS),
    "FS": ("FS", _CREDENTIALS),
    "SERVICE": ("Serv", ("QTime", "XFctr", "Bypas", "Urgcy")),
    "TARGET": ("Targ", ("QTime", "XFctr")),
    "RES": ("Res", ("Node", "Proc", "Mem", "Swap", "PS", "PE", "WTime")),
}


def lines(session: Session) -> Iterator[str]:
    # The columns depend on all the jobs, so each waits as JSON until those are known.
    encoded_jobs, used = SortedLines(), set[str]()
    for job in common.jobs(session, "diagnosis", states="Q", fold=True):
        if job.diagnosis and not job.blocked:
            encoded_jobs.add(json.encode(job).decode(), *job.order)
            used.update(part.factor for part in job.diagnosis.parts)
    weights = common.totals(session).weights
    used = used or {it for it in COMPONENTS["SERVICE"] if weights[it]}
    shown = {
        name: own
        for name, factors in COMPONENTS.items()
        if (own := [it for it in factors if it in used])
    }
    titles = {
        factor: title
        for name, factors in COMPONENTS.items()
        for factor, title in zip(factors, _TITLES[name][1], strict=True)
    }

    def row(start: str, groups: Iterable[tuple[str, Iterable[str]]]) -> str:
        cells = (
            f"{whole[:5]:>5}({':'.join(f'{it[:5]:>5}' for it in parts)})" for whole, parts in groups
        )
        return f"{start}  {' '.join(cells)}"

    yield "diagnosing job priority information (partition: ALL)\n"
    yield row(
        f"{'Job':20} {'PRIORITY':>10}*",
        ((_TITLES[it][0], map(titles.__getitem__, own)) for it, own in shown.items()),
    )
    yield row(
        f"{'Weights':>20} {'--------':>10} ",
        (
            (_weight(weights[name]), (_weight(weights[it]) for it in own))
            for name, own in shown.items()
        ),
    )
    yield ""
    totals = Counter[str]()
    for job in map(json.Decoder(JobStatus).decode, encoded_jobs):
        assert job.diagnosis is not None
        components, parts = job.diagnosis.components, job.diagnosis.parts
        values = {it.factor: it.value if it.component == "CRED" else it.weighted for it in parts}
        whole = sum(map(abs, components.values())) or 1
        for part in parts:
            share = round(abs(part.weighted * weights[part.component]) * 1000)
            totals[part.factor] += share * job.count
        yield row(
            f"{common.label(job):20} {job.priority:10.0f}{'*' if job.system_priority else ' '}",
            (
                (
                    f"{100 * abs(components.get(name, 0)) / whole:.1f}",
                    (f"{values.get(it, 0):.1f}" for it in own),
                )
                for name, own in shown.items()
            ),
        )
    percent = {it: 100 * totals[it] / (totals.total() or 1) for it in used}
    yield ""
    yield row(
        f"{'Percent Contribution':20} {'--------':>10} ",
        (
            (f"{sum(percent[it] for it in own):.1f}", (f"{percent[it]:.1f}" for it in own))
            for own in shown.values()
        ),
    )
    yield "\n* indicates system prio set on job"


def _weight(weight: float) -> str:
    """One that is too long for its column is not cut, which would show another number."""
    text = f"{weight:.15g}"
    return text if len(text) <= 5 else f"{weight:.0e}".replace("e+0", "e").replace("e+", "e")
