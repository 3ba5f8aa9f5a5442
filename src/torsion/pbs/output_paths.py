"""The names of a job's files, on which its node and the host that receives them must agree."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from posixpath import normpath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torsion.model.job import JobSpec

# The keys of `remote_paths`. The key of a staged file also has a number at its end.
OUTPUT = "o"
ERROR = "e"
STAGE_IN = "in"
STAGE_OUT = "out"
SPOOL_SUFFIXES = {OUTPUT: b".OU", ERROR: b".ER"}

# With this, the longest name of a job is still a legal file name after its suffixes are added.
_MAX_STEM_BYTES = 224
_INDEX = b"^array_index^"  # As in PBS Pro.
_VARIABLE = re.compile(rb"\$(?:(\w+)|\{(\w+)\})")


def naming_variables(
    user: str, name: str, job_id: str, element: int | None, queue: str, node: str
) -> dict[bytes, bytes]:
    """Returns the variables that a path may use besides the submitted ones."""
    variables = {
        b"PBS_JOBID": job_id.encode(),
        b"PBS_JOBNAME": (name if element is None else f"{name}-{element}").encode(),
        b"PBS_QUEUE": queue.encode(),
        b"HOSTNAME": node.encode(),
        b"LOGNAME": user.encode(),
        b"USER": user.encode(),
    }
    if element is not None:
        index = b"%d" % element
        variables[b"PBS_ARRAYID"] = variables[b"PBS_ARRAY_INDEX"] = index
        variables[b"PBS_ARRAY_ID"] = variables[b"PBS_JOBID"].replace(index + b"]", b"]", 1)
    return variables


def default_name(job_name: str, stream: str, number: int) -> bytes:
    """Returns the name of a stream's file, such as `fit.o12`, if the user gives none."""
    stem = job_name.replace("/", "_").encode()[:_MAX_STEM_BYTES]
    return stem.decode(errors="ignore").encode() + default_suffix(stream, number)


def default_suffix(stream: str, number: int) -> bytes:
    return f".{stream}{number}".encode()


def run_stem(server: str, number: int, element: int | None, attempt: int, apart: bool) -> str:
    """Returns the start of the names of a run's files on a node.

    `apart` adds the attempt, for a node on which an earlier run may still be dying.
    """
    label = f"{number}" if element is None else f"{number}-{element}"
    return f"{label}.{server}.{attempt}" if apart else f"{label}.{server}"


def remote_paths(
    spec: "JobSpec", element: int | None, *variables: Mapping[bytes, bytes]
) -> dict[str, tuple[str, bytes]]:
    """Returns the host and path of each of a run's files. Joined streams have only one file."""
    found = {}
    # Collected output has one directory for all the elements.
    own_index = None if spec.collects_output else element
    for key, host, path, join_that_removes_it in (
        (OUTPUT, spec.output_host, spec.output_path, "eo"),
        (ERROR, spec.error_host, spec.error_path, "oe"),
    ):
        if spec.join != join_that_removes_it and not spec.interactive:
            literal_name = key in spec.named_after_job
            found[key] = (
                host,
                _stream_path(path, spec.work_dir, own_index, literal_name, variables),
            )
    distinct_files = {(host, normpath(path)) for host, path in found.values()}
    if len(found) == 2 and len(distinct_files) == 1:
        del found[ERROR]
    for kind, files in ((STAGE_IN, spec.stage_in), (STAGE_OUT, spec.stage_out)):
        for number, file in enumerate(files):
            path = expand_path(file.remote, spec.work_dir, *variables)
            found[f"{kind}{number}"] = (file.host, with_index(path, element))
    return found


def _stream_path(
    path: bytes,
    work_dir: bytes,
    element: int | None,
    literal_name: bool,
    variables: Iterable[Mapping[bytes, bytes]],
) -> bytes:
    """With `literal_name`, the file is named after the job, and only its directory is expanded."""
    if not literal_name:
        return element_path(expand_path(path, work_dir, *variables), element)
    directory, slash, name = path.rpartition(b"/")
    directory = expand_path(directory + slash, work_dir, *variables)
    indexed = with_index(directory, element)
    if element is None or indexed != directory:
        return indexed + name
    return b"%s%s-%d" % (directory, name, element)


def parse_usecp(text: str) -> tuple[str, str, str]:
    """Reads `HOST:DIRECTORY LOCAL_DIRECTORY`."""
    match = re.fullmatch(r"([^\s:/]+):(/\S*)\s+(/\S*)", text)
    if not match:
        raise ValueError(f"{text!r} is not HOST:DIRECTORY LOCAL_DIRECTORY, such as *:/home /home")
    return match[1], match[2].rstrip("/"), match[3].rstrip("/")


def mapped_by_usecp(rules: Iterable[str], host: str, path: bytes) -> bytes | None:
    """Returns where that host's file is on this node, if the admin has said that it is shared."""
    for pattern, remote, local in map(parse_usecp, rules):
        if fnmatchcase(host, pattern) and path.startswith(remote.encode() + b"/"):
            return local.encode() + path[len(remote.encode()) :]
    return None


def element_path(path: bytes, element: int | None) -> bytes:
    """Returns an element's own file: with its index filled in, or else added at the end."""
    if element is None or path == b"/dev/null":
        return path
    indexed = with_index(path, element)
    return b"%s-%d" % (path, element) if indexed == path else indexed


def with_index(path: bytes, element: int | None) -> bytes:
    """Fills in `^array_index^`."""
    return path if element is None else path.replace(_INDEX, b"%d" % element)


def expand_path(path: bytes, work_dir: bytes, *variables: Mapping[bytes, bytes]) -> bytes:
    """Fills in `$NAME` and `${NAME}` from the first mapping that has it. Others stay as written.

    The part that is the working directory was not written by the user, so it is left alone.
    """
    if b"$" not in path:
        return path

    def value_of(match: re.Match[bytes]) -> bytes:
        name = match[1] or match[2]
        names = (name, b"PBS_O_HOME") if name == b"HOME" else (name,)
        for candidate in names:
            for mapping in variables:
                if candidate in mapping:
                    return mapping[candidate]
        return match[0]

    fixed = work_dir if path.startswith(work_dir + b"/") else b""
    return fixed + _VARIABLE.sub(value_of, path[len(fixed) :])
