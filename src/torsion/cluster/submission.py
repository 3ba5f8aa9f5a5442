"""Accepting a job. Everything is checked before anything is changed."""

from hashlib import sha256

from msgspec.structs import replace

from torsion.cluster import dependencies, jobs, reasons
from torsion.cluster.events import Caller, Recalled
from torsion.cluster.state import Cluster
from torsion.model.array import Array
from torsion.model.job import SERVER_HOST, Job, Spec, Staging
from torsion.model.records import Happening
from torsion.model.request import Request, Shape
from torsion.model.settings import Queue
from torsion.pbs import errors, limits, resources, units
from torsion.pbs.arrays import parse_array
from torsion.pbs.ids import parse_destination
from torsion.pbs.text import one_line
from torsion.pbs.variables import RUN_VARIABLES, join_variables
from torsion.wire.requests import Submit, Submitted

_NO_FEASIBLE_NODES = (
    "MSG=cannot locate feasible nodes (nodes file is empty, all systems are busy,"
    " or no nodes have the requested feature)"
)
_SUSPICIOUSLY_LITTLE_MEMORY = 1024 * 1024


def submit(cluster: Cluster, caller: Caller, request: Submit, recalled: Recalled) -> Submitted:
    server = cluster.server
    if caller.barred:
        raise errors.refusal(errors.BAD_USER, caller.barred)
    _check_texts(request)
    queue = _destination(cluster, request.destination)
    asked = {name: resources.normalize(name, value) for name, value in request.resources.items()}
    listed = resources.with_defaults(asked, queue.resources_default, server.resources_default)
    needs = resources.to_request(listed, exclusive=request.exclusive)
    warnings = _check_needs(cluster, needs)
    array = None if request.array is None else _array(cluster, request.array)
    depends = request.depend
    verdicts = [] if depends is None else dependencies.resolve(cluster, depends, recalled)
    variables = _variables(cluster, caller, request, queue)
    routes = _routes(cluster, caller, request, warnings)

    number = server.next_job_number
    server.next_job_number += 1
    cluster.changes.server = server
    cluster.changes.specs[number] = replace(
        _spec(cluster, caller, request, number, listed, variables), **routes
    )
    shape = cluster.intern(Shape(caller.user, caller.group, request.account, queue.name, needs))
    job = cluster.jobs[number] = Job(
        number,
        shape,
        created_at=cluster.now.wall,
        modified_at=cluster.now.wall,
        rerunnable=False if request.interactive else request.rerunnable,
        awaits=tuple(dict.fromkeys(dependency for dependency, met in verdicts if not met)),
        array=array,
    )
    if request.held and array:
        array.holds["u"] = array.every
    elif request.held:
        job.holds = "u"
    cluster.record(Happening.QUEUED, job, f"queue={queue.name}")
    if broken := next((dependency for dependency, met in verdicts if met is False), None):
        warnings.append(dependencies.abort(cluster, job, broken))
    else:
        dependencies.start_awaiting(cluster, job)
        jobs.refresh(cluster, job)
    return Submitted(cluster.job_id(job), warnings)


def _destination(cluster: Cluster, destination: str) -> Queue:
    name = parse_destination(destination, cluster.server.name) or cluster.server.default_queue
    detail = "MSG=requested queue not found"
    if not name:
        raise errors.refusal(errors.NO_DEFAULT_QUEUE, "name one with -q", detail=detail)
    queue = cluster.queues.get(name)
    if queue is None:
        cause = f"there is no queue {name!r}; the queues are {', '.join(cluster.queues) or 'none'}"
        raise errors.refusal(errors.UNKNOWN_QUEUE, cause, detail=detail)
    if not queue.enabled:
        raise errors.refusal(errors.QUEUE_DISABLED, detail=f"MSG=queue is disabled: queue {name}")
    return queue


def _check_texts(request: Submit) -> None:
    if not request.name:
        raise errors.UsageError("illegal -N value", "the name is empty")
    for flag, text in (("-N", request.name), ("-A", request.account)):
        if " " in text or not text.isprintable():
            raise errors.UsageError(
                f"illegal {flag} value", f"{text!r} has white space or controls"
            )
        if len(text) > limits.NAME_CHARACTERS:
            cause = f"it is longer than {limits.NAME_CHARACTERS} characters"
            raise errors.UsageError(f"illegal {flag} value", cause)
    paths = {"-o": request.output_path, "-e": request.error_path, "-S": request.shell}
    for flag, path in (paths | {"-d": request.start_dir, "-w": request.work_dir}).items():
        if (path or flag == "-w") and not path.startswith(b"/"):
            raise errors.UsageError(f"illegal {flag} value", f"'{one_line(path)}' is not absolute")
        if b"\0" in path or len(path) > limits.PATH_BYTES:
            raise errors.UsageError(f"illegal {flag} value", "the path is too long or holds a NUL")
    for local, _, remote in (*request.stage_in, *request.stage_out):
        if b"\0" in local + remote or max(len(local), len(remote)) > limits.PATH_BYTES:
            raise errors.UsageError("illegal -W value", "a staged path is too long or holds a NUL")
    if len(request.stage_in) + len(request.stage_out) > limits.STAGED_PATHS:
        cause = f"at most {limits.STAGED_PATHS} paths can be staged; name a directory"
        raise errors.UsageError("illegal -W value", cause)
    if request.interactive and request.array is not None:
        raise errors.UsageError("-I and -t do not go together")
    if any(b"\0" in word or len(word) > limits.VARIABLE_BYTES for word in request.arguments):
        raise errors.UsageError("illegal -F value", "an argument is too long or holds a NUL")
    if len(request.script) > limits.SCRIPT_BYTES:
        cause = f"the script is larger than {units.format_size(limits.SCRIPT_BYTES)}"
        raise errors.refusal(errors.BAD_REQUEST, cause)


def _check_needs(cluster: Cluster, needs: Request) -> list[str]:
    """Refuses what no node could ever satisfy, and returns warnings."""
    warnings = []
    if not cluster.nodes:
        warnings.append("no node is defined yet, so the job will wait for one")
    elif cause := reasons.why_impossible(cluster, needs):
        raise errors.refusal(errors.OVER_LIMITS, cause, detail=_NO_FEASIBLE_NODES)
    if 0 < needs.memory_bytes < _SUSPICIOUSLY_LITTLE_MEMORY:
        warnings.append(f"mem is only {needs.memory_bytes} bytes; is a unit such as mb missing?")
    return warnings


def _array(cluster: Cluster, text: str) -> Array:
    server = cluster.server
    indices, limit = parse_array(text)
    if limit and server.max_slot_limit and limit > server.max_slot_limit:
        detail = f"MSG=Requested slot limit invalid, limit is {server.max_slot_limit}"
        raise errors.refusal(errors.BAD_ARRAY, detail=detail)
    try:
        array = Array.of(indices, limit or server.max_slot_limit, limits.ARRAY_RANGES)
    except ValueError as error:
        raise errors.refusal(errors.BAD_ARRAY, str(error)) from None
    if len(array.every) > server.max_job_array_size:
        detail = f"MSG=Requested array size too large, limit is {server.max_job_array_size}"
        raise errors.refusal(errors.BAD_ARRAY, detail=detail)
    return array


def _variables(cluster: Cluster, caller: Caller, request: Submit, queue: Queue) -> bytes:
    """In TORQUE's order, which some clients depend on."""
    origin = {b"PBS_O_INITDIR": request.start_dir} if request.start_dir else {}
    origin[b"PBS_O_WORKDIR"] = request.work_dir
    origin[b"PBS_O_HOST"] = caller.host.encode()
    origin[b"PBS_O_SERVER"] = cluster.server.name.encode()
    variables = {b"PBS_O_QUEUE": queue.name.encode(), **request.variables, **origin}
    for name, value in request.exported.items():
        if name not in RUN_VARIABLES:
            variables.setdefault(name, value)
    for name, value in variables.items():
        if not name or b"=" in name or b"\0" in name or b"\0" in value:
            raise errors.UsageError("illegal -v value", f"'{one_line(name)}' cannot be a variable")
        if len(name) + len(value) >= limits.VARIABLE_BYTES:
            cause = f"the variable {one_line(name[:80])} is larger than 128kb"
            raise errors.refusal(errors.BAD_REQUEST, cause)
    block = join_variables(variables)
    if len(block) > limits.ENVIRONMENT_BYTES:
        cause = f"the variables are larger than {units.format_size(limits.ENVIRONMENT_BYTES)}"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    return block


def _routes(
    cluster: Cluster, caller: Caller, request: Submit, warnings: list[str]
) -> dict[str, object]:
    """The fields of Spec that say which hosts the job's files come from and go to."""

    def for_stream(flag: str, name: str) -> str:
        if (host := _host_named(cluster, caller, name)) is not None:
            return host
        warnings.append(f"{flag}: {name} is not in this cluster, so the file goes to {caller.host}")
        return caller.via

    def staged(files: list[tuple[bytes, str, bytes]]) -> tuple[Staging, ...]:
        found = []
        for local, name, remote in files:
            if (host := _host_named(cluster, caller, name)) is None:
                cause = f"files are staged only between the cluster's hosts, and {name} is not one"
                raise errors.UsageError("illegal -W value", cause)
            found.append(Staging(local, host, remote))
        return tuple(found)

    output, error = for_stream("-o", request.output_host), for_stream("-e", request.error_host)
    return {
        "output_host": error if request.join == "eo" else output,
        "error_host": output if request.join == "oe" else error,
        "stage_in": staged(request.stage_in),
        "stage_out": staged(request.stage_out),
    }


def _host_named(cluster: Cluster, caller: Caller, name: str) -> str | None:
    short = name.partition(".")[0]
    if short in ("", "localhost", caller.host.partition(".")[0]):
        return caller.via
    if short == cluster.server.name.partition(".")[0]:
        return SERVER_HOST
    if name in cluster.hosts:
        return name
    return next((host for host in cluster.hosts if host.partition(".")[0] == short), None)


def _spec(
    cluster: Cluster,
    caller: Caller,
    request: Submit,
    number: int,
    listed: dict[str, str],
    variables: bytes,
) -> Spec:
    def stream_path(given: bytes, letter: str) -> bytes:
        path = given or request.work_dir.rstrip(b"/") + b"/"
        if not path.endswith(b"/"):
            return path
        # Cut so that the longest name, with an element's suffix, is still a legal file name.
        stem = request.name.replace("/", "_").encode()[:224].decode(errors="ignore")
        return path + f"{stem}.{letter}{number}".encode()

    def stored(content: bytes) -> bytes:
        digest = sha256(content).digest()
        cluster.changes.contents[digest] = content
        return digest

    output, error = request.output_path, request.error_path
    if request.join == "oe" and output:
        error = output
    elif request.join == "eo" and error:
        output = error
    return Spec(
        name=request.name,
        user=caller.user,
        uid=caller.uid,
        submit_host=caller.host,
        work_dir=request.work_dir,
        output_path=stream_path(output, "o"),
        error_path=stream_path(error, "e"),
        resources=listed,
        script_digest=stored(request.script),
        variables_digest=stored(variables),
        umask=request.umask if request.umask_given or not cluster.server.shared else 0o077,
        interactive=request.interactive,
        start_dir=request.start_dir,
        join=request.join,
        shell=request.shell,
        arguments=request.arguments,
        array_request=one_line(request.array or ""),
        submit_args=one_line(request.submit_args),
    )
