"""The options with which qsub would make a stored job again. A submit filter is shown these."""

from collections.abc import Callable

from msgspec import structs

from torsion.model.job import Job, JobSpec, Staging
from torsion.model.resource_request import RequestGroup
from torsion.pbs import qsub_option_table
from torsion.pbs.qsub_option_table import Option

_DEFAULTS = {
    field.name: field.default
    for record in (Job, RequestGroup, JobSpec)
    for field in structs.fields(record)
}


def as_qsub_options(job: Job, spec: JobSpec) -> list[tuple[str, bytes]]:
    """Returns each option's letter and value. Options that have their default are left out."""
    found = []
    for option in _SHOWN:
        for value in _values_of(option, job, spec):
            if option.letter:
                found.append((option.letter, value))
            else:
                found.append(("W", b"%s=%s" % (option.w_name.encode(), value)))
    return found


def _values_of(option: Option, job: Job, spec: JobSpec) -> list[bytes]:
    if option.field in _SPECIAL_VALUES:
        return [value for value in _SPECIAL_VALUES[option.field](spec) if value]
    records = (record for record in (spec, job.request_group, job) if hasattr(record, option.field))
    value = getattr(next(records, None), option.field, None)
    if value in (None, "", b"", _DEFAULTS.get(option.field)):
        return []
    if option.letter and not option.placeholder:
        return [b""]
    match value:
        case bool():
            return [b"y" if value else b"n"]
        case bytes():
            return [value]
        case tuple():
            return [",".join(value).encode()]
        case _:
            return [str(value).encode()]


def _asked_resources(spec: JobSpec) -> list[bytes]:
    asked = (item for item in spec.resources.items() if item[0] not in spec.defaulted)
    return [f"{name}={text}".encode() for name, text in asked]


def _staged_files(spec: JobSpec, files: tuple[Staging, ...]) -> list[bytes]:
    return [
        b"%s@%s:%s" % (file.local, (file.host or spec.submit_host).encode(), file.remote)
        for file in files
    ]


# The options that a job's records do not keep in one field of the same name.
_SPECIAL_VALUES: dict[str, Callable[[JobSpec], list[bytes]]] = {
    "resources": _asked_resources,
    "array": lambda spec: [spec.array_request.encode()],
    "group": lambda spec: [spec.group_list.encode()],
    "umask": lambda spec: [b"0%o" % spec.umask] if spec.umask_given else [],
    "stage_in": lambda spec: _staged_files(spec, spec.stage_in),
    "stage_out": lambda spec: _staged_files(spec, spec.stage_out),
}
_SHOWN = [
    option
    for option in qsub_option_table.OPTIONS
    if option is qsub_option_table.BY_FIELD[option.field]
    and qsub_option_table.QSUB in option.commands
    and option.shown_to_filter
    and not option.local
]
