"""Where a run's output is, and what is said about output that is missing or undelivered."""

from torsion.model.job import Job, JobSpec
from torsion.model.job_array import JobArray
from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, OutputState, Run, RunPhase
from torsion.model.settings import Node
from torsion.pbs import output_paths, spool
from torsion.pbs.escaping import counted, one_line
from torsion.rules.state import Cluster


def can_spool(node: Node) -> bool:
    """A node that names no spool is of a release that writes in place."""
    return bool(node.hardware and node.hardware.spool_dir)


def was_all_in_place(image: Image) -> bool:
    """A restart goes on writing where the image's run did, whatever the settings are now."""
    paths = [path for path, _ in image.outputs.values()]
    return bool(paths) and all(path and not path.endswith(spool.PARTIAL_SUFFIX) for path in paths)


def keeps_spool_stem(run: Run) -> bool:
    """Whether it restarts from an image that fixes the name of its output in the spool."""
    origin = run.origin
    return bool(origin and (origin.in_place or origin.mechanism is not Mechanism.SIGNAL))


def spool_stem(cluster: Cluster, run: Run, user: str) -> bytes:
    """On its first node. It is relative to that node's own spool if that is not known."""
    if run.origin and keeps_spool_stem(run):
        return run.origin.paths.spool_stem
    apart = run.start_count > 1 or len(run.allotments) > 1
    stem = output_paths.run_stem(cluster.server.name, run.number, run.element, run.attempt, apart)
    node = cluster.nodes.get(run.allotments[0].node)
    own_dir = node.record.hardware.spool_dir if node and node.record.hardware else ""
    if own_dir or run.spool_dir:
        folder = spool.spool_folder(run.spool_dir, own_dir, user, shared=cluster.server.shared)
        stem = f"{folder}/{stem}"
    return stem.encode()


def spool_places(cluster: Cluster, run: Run | None, spec: JobSpec) -> tuple[str | None, str | None]:
    """Of its output and its error, as NODE:PATH, while they may be in the spool."""
    if run is None or spec.interactive:
        return None, None
    is_left = run.output.is_in_spool
    if not is_left and (run.phase is RunPhase.ENDED or run.output is not OutputState.UNKNOWN):
        return None, None
    in_place = [] if is_left else spool.streams_in_place(spec, everything=run.in_place)
    stem = spool_stem(cluster, run, spec.user)

    def place(key: str, path: bytes) -> str | None:
        if spec.join != "n":
            key = spec.join[0]
        elif spec.output_path == spec.error_path:
            key = output_paths.OUTPUT
        if key in in_place or path == b"/dev/null":
            return None
        return f"{run.allotments[0].node}:{one_line(stem + output_paths.SPOOL_SUFFIXES[key])}"

    return place(output_paths.OUTPUT, spec.output_path), place(output_paths.ERROR, spec.error_path)


def suffix_due(run: Run) -> bytes:
    """What is added to the names of the output of a run that is over."""
    if run.outcome:
        return b""
    if run.result and run.result.ending is Ending.CHECKPOINTED:
        return spool.PARTIAL_SUFFIX
    return spool.run_suffix(run.start_count)


def set_state(job: Job, run: Run, state: OutputState, note: str, loss: str) -> None:
    """Keeps an array's count true, which is of the runs that gave its elements' outcomes."""
    if run.outcome:
        tally(job, run, -1)
    run.output, run.output_note, run.output_loss = state, note, loss
    if run.outcome:
        tally(job, run, 1)


def tally(job: Job, run: Run, step: int) -> None:
    array = job.array
    if array is None or run.element is None or not run.output_trouble:
        return
    array.output_troubles += step
    if step > 0 and (array.troubled is None or run.element < array.troubled[0]):
        array.troubled = (run.element, run.output_trouble)
    elif step < 0 and array.troubled and array.troubled[0] == run.element:
        array.troubled = None


def describe_troubles(array: JobArray) -> str:
    if not array.output_troubles:
        return ""
    text = f"the output of {counted(array.output_troubles, 'element')} is undelivered or incomplete"
    if array.troubled is None:
        return f"{text}; `qstat -f -t` shows which"
    return f"{text}, as for index {array.troubled[0]}: {array.troubled[1]}"
