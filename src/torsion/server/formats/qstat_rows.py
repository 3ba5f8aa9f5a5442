"""The rows of a job listing, in each layout that `ListJobs` can ask for."""

from base64 import b64encode
from functools import lru_cache
from typing import assert_never

from msgspec import json
from msgspec.structs import replace

from torsion.model.job import JobSpec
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
from torsion.server.queries.job_info import job_info
from torsion.server.queries.job_view import JobView, with_live_usage
from torsion.server.queries.sweep_rows import row_of
from torsion.store.interface import StoreDamaged

_FOLDABLE_LAYOUTS = ("schedule", "diagnosis", "facts")
_LAYOUTS_WITHOUT_SPEC = ("brief", "schedule", "diagnosis")
_MAX_REPEATED_INDEX_CHARACTERS = 200


class RowFormatter:
    """Formats the rows of one page, and caches what those rows share."""

    def __init__(self, engine: Engine, caller: Caller, request: ListJobs) -> None:
        self._engine = engine
        self._cluster = engine.cluster
        self._caller = caller
        self._request = request
        self._specs: dict[int, JobSpec] = {}
        self._reasons: job_view.ReasonCache = {}
        self._maui_rows: MauiRows | None = None
        if request.fold and request.layout not in _FOLDABLE_LAYOUTS:
            raise errors.refusal(errors.BAD_REQUEST, f"{request.layout} rows cannot be folded")

    def prefetch(self, numbers: list[int]) -> None:
        """Reads, in one SQL query, the specs that the rows of these jobs will need."""
        if self._request.layout not in _LAYOUTS_WITHOUT_SPEC:
            self._specs = self._engine.store.specs(numbers)

    def row(self, view: JobView, count: int) -> str:
        """Returns one row. With a `count` above 1, it stands for that many similar elements."""
        match self._request.layout:
            case "brief":
                row = self._brief_row(view)
            case "alternate":
                row = self._alternate_row(view)
            case "full" | "document":
                row = self._full_row(view)
            case "schedule" | "diagnosis":
                row = self._maui_row(view, count)
            case "facts":
                row = self._api_row(view, count)
            case "script":
                row = self._script_row(view)
            case unknown:
                assert_never(unknown)
        return f"{view.job.place_in_queue}\0{row}" if self._request.with_place else row

    def _brief_row(self, view: JobView) -> str:
        """Returns the columns of plain `qstat`, joined by NUL."""
        cluster = self._cluster
        group = view.job.request_group
        usage = with_live_usage(cluster, view.run).usage if view.run else None
        cpu_time = format_duration(usage.cpu_s) if usage else "0"
        # An enum's `_value_` is much faster to read than its `value`.
        state = state_letter(view, pro=True) if self._request.pro else view.state._value_
        job_id = cluster.job_id(view.job, view.element)
        return f"{job_id}\0{view.name}\0{group.user}\0{cpu_time}\0{state}\0{group.queue}"

    def _alternate_row(self, view: JobView) -> str:
        """Returns the columns of `qstat -a` and its variants, joined by NUL."""
        cluster = self._cluster
        request = view.job.request_group.request
        run = with_live_usage(cluster, view.run) if view.run else None
        resources = self._spec(view).resources
        walltime_s = run.walltime_s if run else request.walltime_s
        fields = (
            self._brief_row(view),
            run.session if run else "",
            resources.get("nodect", len(run.allocations) if run else ""),
            request.slots,
            resources.get("mem", ""),
            request.memory_bytes,
            format_duration(walltime_s) if walltime_s else "",
            format_duration(elapsed_s(cluster, run)) if run and not run.outcome else "",
            exec_host(run.allocations) if run else "",
            self._comment(view),
            view.job.place_in_queue,
        )
        return "\0".join(map(str, fields))

    def _full_row(self, view: JobView) -> str:
        """Returns all the attributes. Only those who may change a job see its private values."""
        spec = self._spec(view)
        shows_private = permissions.may_change(self._caller, view.job)
        comment = self._comment(view)
        try:
            environment = self._engine.content(spec.variables_digest)
        except StoreDamaged as error:
            environment = b""
            damage = spec.damage or f"the record of its variables is damaged ({error})"
            if damage not in comment:
                comment = "; ".join(filter(None, (comment, one_line(damage))))
        variables = self._variables_attribute(view, environment, shows_private)
        if not shows_private:
            # Both of these can hold the values of variables.
            spec = replace(spec, submit_args="", arguments=())
        elif view.element is not None:
            submit_args = _with_short_indices(spec.submit_args, spec.array_request)
            spec = replace(spec, submit_args=submit_args)
        return full_row(self._cluster, view, spec, variables, comment, pro=self._request.pro)

    def _variables_attribute(
        self, view: JobView, environment: bytes, shows_private: bool
    ) -> tuple[str, str]:
        """Returns the variables as one list, or in a document, as one attribute for each."""
        if self._request.layout != "document":
            array_id = "" if view.element is None else f"PBS_ARRAYID={view.element},"
            return "Variable_List", array_id + _variable_list(environment, shows_private)
        variables = _separate_variables(environment, shows_private)
        if view.element is None:
            return variables
        return "Variable_List.PBS_ARRAYID", "\0".join((str(view.element), *variables))

    def _maui_row(self, view: JobView, count: int) -> str:
        if self._maui_rows is None:
            with_diagnosis = self._request.layout == "diagnosis"
            self._maui_rows = MauiRows(self._cluster, with_diagnosis=with_diagnosis)
        return self._maui_rows.row(view, count)

    def _api_row(self, view: JobView, count: int) -> str:
        spec = self._spec(view)
        info = job_info(self._cluster, view, spec, self._comment(view))
        if count > 1:
            # Folded elements have had no run, so they are either all waiting or all deleted.
            deleted = count if view.outcome else 0
            elements = Elements(
                count, count - deleted, running=0, succeeded=0, failed=0, deleted=deleted
            )
            array_id = self._cluster.job_id(view.job)
            info = replace(info, id=array_id, name=spec.name, elements=elements)
        elif spec.sweep:
            info = replace(info, row=row_of(self._engine, self._caller, view, spec.sweep))
        return json.encode(info).decode()

    def _script_row(self, view: JobView) -> str:
        if not permissions.owns(self._caller, view.job):
            raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may read its script")
        try:
            script = self._engine.content(self._spec(view).script_digest)
        except StoreDamaged as error:
            raise errors.refusal(errors.SYSTEM, f"its script is damaged: {error}") from None
        return b64encode(script).decode()

    def _spec(self, view: JobView) -> JobSpec:
        number = view.job.number
        if number not in self._specs:
            self._specs[number] = self._engine.store.spec(number)
        return self._specs[number]

    def _comment(self, view: JobView) -> str:
        return one_line(job_view.comment(self._cluster, view, self._reasons))


@lru_cache(maxsize=4)
def _with_short_indices(submit_args: str, array_request: str) -> str:
    """Cuts a long list of indices short. If every element repeated it, the output would be huge."""
    indices = array_request.partition("%")[0]
    if len(indices) <= _MAX_REPEATED_INDEX_CHARACTERS:
        return submit_args
    return submit_args.replace(indices, f"{indices[:_MAX_REPEATED_INDEX_CHARACTERS]}...")


_variable_list = lru_cache(maxsize=4)(format_variables)


@lru_cache(maxsize=4)
def _separate_variables(environment: bytes, shows_private: bool) -> tuple[str, str]:
    """Returns the first variable's attribute name, and all the rest joined by NUL as its value."""
    attributes = [
        b"Variable_List.%s\0%s" % (name, value)
        for name, value in split_variables(environment).items()
        if shows_private or name.startswith(b"PBS_O_")
    ]
    text = b"\0".join(attributes).decode("utf-8", "backslashreplace")
    first_name, _, rest = text.partition("\0")
    return first_name, rest
