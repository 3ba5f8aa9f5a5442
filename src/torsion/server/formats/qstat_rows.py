"""The rows of one page of a listing, in each of its layouts."""

from base64 import b64encode
from functools import lru_cache

from msgspec import json
from msgspec.structs import replace

from torsion.model.job import JobSpec
from torsion.model.resource_request import RequestGroup
from torsion.pbs import errors
from torsion.pbs.environment import format_variables, split_variables
from torsion.pbs.escaping import one_line
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Elements
from torsion.protocol.requests import ListJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.formats.maui_rows import MauiRows
from torsion.server.formats.qstat_attributes import elapsed_s, exec_host, full_row, state_letter
from torsion.server.queries import job_view
from torsion.server.queries.job_info import facts_of
from torsion.server.queries.job_view import JobView, latest
from torsion.store.interface import StoreDamaged

_LONGEST_REPEATED_INDICES = 200


class QstatRows:
    def __init__(self, engine: Engine, caller: Caller, request: ListJobs) -> None:
        self._engine = engine
        self._cluster = engine.cluster
        self._caller = caller
        self._request = request
        self._specs: dict[int, JobSpec] = {}
        self._reasons: dict[RequestGroup, str] = {}
        self._status_rows: MauiRows | None = None
        if request.fold and request.layout not in ("schedule", "diagnosis", "facts"):
            raise errors.refusal(errors.BAD_REQUEST, f"{request.layout} rows cannot be folded")

    def expect(self, numbers: list[int]) -> None:
        """Reads in one query what the rows of these jobs will need."""
        if self._request.layout not in ("brief", "schedule", "diagnosis"):
            self._specs = self._engine.store.specs(numbers)

    def row(self, view: JobView, count: int) -> str:
        """With a `count` above 1, the view is the first of so many alike elements."""
        match self._request.layout:
            case "brief":
                row = self._brief(view)
            case "alternate":
                row = self._alternate(view)
            case "full" | "document":
                row = self._full(view)
            case "schedule" | "diagnosis":
                row = self._status(view, count)
            case "facts":
                row = self._facts(view, count)
            case "script":
                row = self._script(view)
        return f"{view.job.place_in_line}\0{row}" if self._request.with_place else row

    def _spec(self, view: JobView) -> JobSpec:
        number = view.job.number
        if number not in self._specs:
            self._specs[number] = self._engine.store.spec(number)
        return self._specs[number]

    def _status(self, view: JobView, count: int) -> str:
        if self._status_rows is None:
            diagnosing = self._request.layout == "diagnosis"
            self._status_rows = MauiRows(self._cluster, diagnosing=diagnosing)
        return self._status_rows.row(view, count)

    def _script(self, view: JobView) -> str:
        if not permissions.owns(self._caller, view.job):
            raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may read its script")
        try:
            script = self._engine.content(self._spec(view).script_digest)
        except StoreDamaged as error:
            raise errors.refusal(errors.SYSTEM, f"its script is damaged: {error}") from None
        return b64encode(script).decode()

    def _facts(self, view: JobView, count: int) -> str:
        spec = self._spec(view)
        job = facts_of(self._cluster, view, spec, self._comment(view))
        if count > 1:
            deleted = count if view.outcome else 0
            elements = Elements(count, count - deleted, running=0, succeeded=0, failed=deleted)
            job = replace(job, id=self._cluster.job_id(view.job), name=spec.name, elements=elements)
        return json.encode(job).decode()

    def _brief(self, view: JobView) -> str:
        cluster, shape = self._cluster, view.job.shape
        usage = view.run and latest(cluster, view.run).usage
        used = format_duration(usage.cpu_s) if usage else "0"
        state = state_letter(view, pro=True) if self._request.pro else view.state._value_
        job_id = cluster.job_id(view.job, view.element)
        return f"{job_id}\0{view.name}\0{shape.user}\0{used}\0{state}\0{shape.queue}"

    def _alternate(self, view: JobView) -> str:
        cluster, request = self._cluster, view.job.shape.request
        run, listed = view.run and latest(cluster, view.run), self._spec(view).resources
        walltime_s = run.walltime_s if run else request.walltime_s
        fields = (
            self._brief(view),
            run.session if run else "",
            listed.get("nodect", len(run.allotments) if run else ""),
            request.slots,
            listed.get("mem", ""),
            request.memory_bytes,
            format_duration(walltime_s) if walltime_s else "",
            format_duration(elapsed_s(cluster, run)) if run and not run.outcome else "",
            exec_host(run.allotments) if run else "",
            self._comment(view),
            view.job.place_in_line,
        )
        return "\0".join(map(str, fields))

    def _full(self, view: JobView) -> str:
        spec, private = self._spec(view), permissions.may_change(self._caller, view.job)
        comment, block, damage = self._comment(view), b"", ""
        try:
            block = self._engine.content(spec.variables_digest)
        except StoreDamaged as error:
            damage = spec.damage or f"the record of its variables is damaged ({error})"
        if damage and damage not in comment:
            comment = "; ".join(filter(None, (comment, one_line(damage))))
        if self._request.layout == "document":
            variables = _variables_apart(block, private)
            if view.element is not None:
                variables = (
                    "Variable_List.PBS_ARRAYID",
                    "\0".join((str(view.element), *variables)),
                )
        else:
            own = "" if view.element is None else f"PBS_ARRAYID={view.element},"
            variables = ("Variable_List", own + _variable_list(block, private))
        if not private:
            # Both can hold the values of variables.
            spec = replace(spec, submit_args="", arguments=())
        elif view.element is not None:
            shortened = _with_indices_cut(spec.submit_args, spec.array_request)
            spec = replace(spec, submit_args=shortened)
        return full_row(self._cluster, view, spec, variables, comment, self._request.pro)

    def _comment(self, view: JobView) -> str:
        return one_line(job_view.comment(self._cluster, view, self._reasons))


@lru_cache(maxsize=4)
def _with_indices_cut(submit_args: str, array_request: str) -> str:
    """If each element repeated a long list of indices, the listing would grow with its square."""
    indices = array_request.partition("%")[0]
    if len(indices) <= _LONGEST_REPEATED_INDICES:
        return submit_args
    return submit_args.replace(indices, f"{indices[:_LONGEST_REPEATED_INDICES]}...")


_variable_list = lru_cache(maxsize=4)(format_variables)


@lru_cache(maxsize=4)
def _variables_apart(block: bytes, private: bool) -> tuple[str, str]:
    text = b"\0".join(
        b"Variable_List.%s\0%s" % (name, value)
        for name, value in split_variables(block).items()
        if private or name.startswith(b"PBS_O_")
    ).decode("utf-8", "backslashreplace")
    first, _, rest = text.partition("\0")
    return first, rest
