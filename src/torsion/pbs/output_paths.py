"""The names of a job's files, on which its node and the host that receives them must agree."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from posixpath import normpath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torsion.model.job import JobSpec

# The keys of `remote_paths`. Those of staged files go on with a number.
OUTPUT, ERROR, STAGE_IN, STAGE_OUT = "o", "e", "in", "out"
SPOOL_SUFFIXES = {OUTPUT: b".OU", ERROR: b".ER"}

# With this, the longest name of a job is still a legal file name after its suffixes are added.
_MAX_STEM_BYTES = 224
_INDEX = b"^array_index^"  # As in PBS Pro.
_VARIABLE = re.compile(rb"\$(?:(\w+)|\{(\w+)\})")


def naming_variables(
    user: str, name: str, job_id: str, element: int | None, queue: str, node: str
) -> dict[bytes, bytes]:
    """What a path may use besides the submitted variables."""
    variables = {
        b"PBS_JOBID": job_id.encode(),
        b"PBS_JOBNAME": (name if element is None else f"{name}-{element}").encode(),
        b"PBS_QUEUE": queue.encode(),
        b"HOSTNAME": node.encode(),
        b"LOGNAME": user.encode(),
        b"USER": user.encode(),
    }
    if element is not None:
        variables[b"PBS_ARRAYID"] = variables[b"PBS_ARRAY_INDEX"] = index = b"%d" % element
        variables[b"PBS_ARRAY_ID"] = variables[b"PBS_JOBID"].replace(index + b"]", b"]", 1)
    return variables


def default_name(job_name: str, stream: str, number: int) -> bytes:
    """Returns the name of a stream's file, such as `fit.o12`, if the user gives none."""
    stem = job_name.replace("/", "_").encode()[:_MAX_STEM_BYTES]
    return stem.decode(errors="ignore").encode() + default_suffix(stream, number)


def default_suffix(stream: str, number: int) -> bytes:
    return f".{stream}{number}".encode()


def run_stem(server: str, number: int, element: int | None, attempt: int, apart: bool) -> str:
    """Of a run's files on a node. It is kept `apart` where an old run may still be dying there."""
    label = f"{number}" if element is None else f"{number}-{element}"
    return f"{label}.{server}.{attempt}" if apart else f"{label}.{server}"


def remote_paths(
    spec: "JobSpec", element: int | None, *variables: Mapping[bytes, bytes]
) -> dict[str, tuple[str, bytes]]:
    """The host and path of each of a run's files. Joined streams have only one."""
    found = {}
    for key, host, path, absent_if in (
        (OUTPUT, spec.output_host, spec.output_path, "eo"),
        (ERROR, spec.error_host, spec.error_path, "oe"),
    ):
        if spec.join != absent_if and not spec.interactive:
            literal_name = key in spec.named_after_job
            found[key] = (host, _stream_path(path, spec.work_dir, element, literal_name, variables))
    if len(found) == 2 and len({(host, normpath(path)) for host, path in found.values()}) == 1:
        del found[ERROR]
    for kind, files in ((STAGE_IN, spec.stage_in), (STAGE_OUT, spec.stage_out)):
        for number, file in enumerate(files):
            found[f"{kind}{number}"] = (
                file.host,
                with_index(expand_path(file.remote, spec.work_dir, *variables), element),
            )
    return found


def _stream_path(
    path: bytes,
    work_dir: bytes,
    element: int | None,
    literal_name: bool,
    variables: Iterable[Mapping[bytes, bytes]],
) -> bytes:
    if not literal_name:
        return element_path(expand_path(path, work_dir, *variables), element)
    folder, slash, name = path.rpartition(b"/")
    folder = expand_path(folder + slash, work_dir, *variables)
    indexed = with_index(folder, element)
    if element is None or indexed != folder:
        return indexed + name
    return b"%s%s-%d" % (folder, name, element)


def parse_usecp(text: str) -> tuple[str, str, str]:
    """Reads `HOST:FOLDER LOCAL_FOLDER`."""
    match = re.fullmatch(r"([^\s:/]+):(/\S*)\s+(/\S*)", text)
    if not match:
        raise ValueError(f"{text!r} is not HOST:FOLDER LOCAL_FOLDER, such as *:/home /home")
    return match[1], match[2].rstrip("/"), match[3].rstrip("/")


def mapped_by_usecp(rules: Iterable[str], host: str, path: bytes) -> bytes | None:
    """Where that host's file is on this node, if the admin has said that it is shared."""
    for pattern, remote, local in map(parse_usecp, rules):
        if fnmatchcase(host, pattern) and path.startswith(remote.encode() + b"/"):
            return local.encode() + path[len(remote.encode()) :]
    return None


def element_path(path: bytes, element: int | None) -> bytes:
    if element is None or path == b"/dev/null":
        return path
    indexed = with_index(path, element)
    return b"%s-%d" % (path, element) if indexed == path else indexed


def with_index(path: bytes, element: int | None) -> bytes:
    return path if element is None else path.replace(_INDEX, b"%d" % element)


def expand_path(path: bytes, work_dir: bytes, *variables: Mapping[bytes, bytes]) -> bytes:
    """Fills in `$NAME` and `${NAME}` from the first mapping that has it. Others stay as written.

    The part that is the working directory was not written by the user, so it is left alone.
    """
    if b"$" not in path:
        return path

    def value(match: re.Match[bytes]) -> bytes:
        name = match[1] or match[2]
        names = (name, b"PBS_O_HOME") if name == b"HOME" else (name,)
        return next((known[it] for it in names for known in variables if it in known), match[0])

    fixed = work_dir if path.startswith(work_dir + b"/") else b""
    return fixed + _VARIABLE.sub(value, path[len(fixed) :])
