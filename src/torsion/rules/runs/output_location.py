"""Where a run's output is, and what is said about output that is missing or undelivered."""

from torsion.model.job import Job, JobBody, JobSpec
from torsion.model.job_array import JobArray
from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, OutputState, Run, RunPhase
from torsion.model.settings import Node
from torsion.pbs import collected_output, output_paths, spool
from torsion.pbs.environment import split_variables
from torsion.pbs.escaping import counted, one_line
from torsion.rules.state import Cluster


def can_spool(node: Node) -> bool:
    """Whether a node can spool output. A node of release 0.1.0 always writes in place."""
    return bool(node.hardware and node.hardware.spool_dir)


def was_all_in_place(image: Image) -> bool:
    """Whether the run that took this image wrote all its output under its final names."""
    paths = [path for path, _ in image.outputs.values()]
    return bool(paths) and all(path and not path.endswith(spool.PARTIAL_SUFFIX) for path in paths)


def destinations(
    cluster: Cluster, job: Job, run: Run, body: JobBody
) -> dict[str, tuple[str, bytes]]:
    """Returns the host and path of each of a run's output files and staged files, by key."""
    spec = body.spec
    job_id = cluster.job_id(job, run.element)
    naming = output_paths.naming_variables(
        spec.user, spec.name, job_id, run.element, job.request_group.queue, run.allocations[0].node
    )
    return output_paths.remote_paths(spec, run.element, naming, split_variables(body.variables))


def where_to_read(
    cluster: Cluster, job: Job, run: Run, body: JobBody, stream: str, *, spooled: bool
) -> tuple[str, bytes]:
    """Returns the host and path of a run's stream, in the spool or at its destination.

    For collected output, the path is an address, which is empty if the stream was empty.
    """
    files = destinations(cluster, job, run, body)
    if stream not in files:
        # The two streams are joined, so the other one's file has both.
        stream = output_paths.ERROR if stream == output_paths.OUTPUT else output_paths.OUTPUT
    if spooled:
        stem = spool_stem(cluster, run, body.spec.user)
        return run.allocations[0].node, stem + output_paths.SPOOL_SUFFIXES[stream]
    host, path = files[stream]
    suffix = run.output.suffixes.get(stream, b"")
    if body.spec.collects_output and suffix:
        label = collected_output.label_of(cluster.job_id(job, run.element), run.attempt)
        return host, collected_output.format_address(path, suffix, label)
    if body.spec.collects_output and run.output.state is OutputState.DELIVERED:
        return host, b""
    return host, path + suffix


def spool_stem(cluster: Cluster, run: Run, user: str) -> bytes:
    """Returns the path of a run's spooled output on its first node, without the stream's suffix.

    If the server does not know where the node's spool is, the path is relative to that spool.
    """
    origin = run.origin
    # Restored processes, and output that was left in place, keep the name from the image's run.
    if origin and (origin.in_place or origin.mechanism is not Mechanism.SIGNAL):
        return origin.paths.spool_stem
    names_attempt = run.start_count > 1 or len(run.allocations) > 1
    server = cluster.server
    stem = output_paths.run_stem(server.name, run.number, run.element, run.attempt, names_attempt)
    node = cluster.nodes.get(run.allocations[0].node)
    node_spool_dir = node.record.hardware.spool_dir if node and node.record.hardware else ""
    if node_spool_dir or run.output.spool_dir:
        directory = spool.user_spool_directory(
            run.output.spool_dir, node_spool_dir, user, shared=server.shared
        )
        stem = f"{directory}/{stem}"
    return stem.encode()


def spool_places(cluster: Cluster, run: Run | None, spec: JobSpec) -> tuple[str | None, str | None]:
    """Returns NODE:PATH for a run's output and for its error, while each may be in the spool."""
    if run is None or spec.interactive:
        return None, None
    state = run.output.state
    is_left = state.is_in_spool
    if not is_left and (run.phase is RunPhase.ENDED or state is not OutputState.UNKNOWN):
        return None, None
    in_place = [] if is_left else spool.streams_in_place(spec, everything=run.output.in_place)
    stem = spool_stem(cluster, run, spec.user)

    def place(stream: str, final_path: bytes) -> str | None:
        if spec.join != "n":
            stream = spec.join[0]
        elif spec.output_path == spec.error_path:
            stream = output_paths.OUTPUT
        if stream in in_place or final_path == b"/dev/null":
            return None
        return f"{run.allocations[0].node}:{one_line(stem + output_paths.SPOOL_SUFFIXES[stream])}"

    return place(output_paths.OUTPUT, spec.output_path), place(output_paths.ERROR, spec.error_path)


def name_suffix(run: Run) -> bytes:
    """Returns what is added to the names of an ended run's output files, if its job runs again."""
    if run.outcome:
        return b""
    if run.result and run.result.ending is Ending.CHECKPOINTED:
        return spool.PARTIAL_SUFFIX
    return spool.run_suffix(run.start_count)


def set_output_state(job: Job, run: Run, state: OutputState, note: str, loss: str) -> None:
    """Sets what became of a run's output, and keeps its array's count of troubles true."""
    has_outcome = run.outcome is not None
    if has_outcome:
        count_trouble(job, run, -1)
    output = run.output
    output.state = state
    output.note = note
    output.loss = loss
    if has_outcome:
        count_trouble(job, run, 1)


def count_trouble(job: Job, run: Run, step: int) -> None:
    """Adds `step` to an array's count of output troubles, if this run has one.

    Only the runs that gave their elements an outcome are counted.
    """
    array = job.array
    if array is None or run.element is None or not run.output.trouble:
        return
    array.output_troubles += step
    example_element = array.troubled[0] if array.troubled else None
    if step > 0 and (example_element is None or run.element < example_element):
        array.troubled = (run.element, run.output.trouble)
    elif step < 0 and example_element == run.element:
        array.troubled = None


def describe_troubles(array: JobArray) -> str:
    """Says how many elements have missing or undelivered output. It is empty if none has."""
    if not array.output_troubles:
        return ""
    text = f"the output of {counted(array.output_troubles, 'element')} is undelivered or incomplete"
    if array.troubled is None:
        return f"{text}; `qstat -f -t` shows which"
    element, trouble = array.troubled
    return f"{text}, as for index {element}: {trouble}"
