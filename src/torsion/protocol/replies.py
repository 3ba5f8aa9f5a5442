"""What the server answers. Each request gets exactly one reply."""

from msgspec import Struct

from torsion.protocol.requests import RequestMessage, WaitForRunChange


class Problem(RequestMessage, tag="problem"):
    """A refusal. Among the `problems` of a reply, `subject` is the job that it concerns."""

    code: int
    text: str
    cause: str = ""
    subject: str = ""
    given: str = ""  # The same, as the user spelled it.


class Retry(RequestMessage, tag="retry"):
    cause: str
    reached: bool = False  # The server itself is well, and waits for something else.
    queued: bool = False  # So is the other host, which has been told.
    working: bool = False  # The request is large, and the server is getting on with it.


class Submitted(RequestMessage, tag="submitted"):
    job_id: str
    warnings: list[str]


class Unfiltered(RequestMessage, tag="unfiltered"):
    """The script must go through this program, and be submitted again."""

    program: str


class SubmitResults(RequestMessage, tag="verdicts"):
    jobs: list[Submitted | Problem]
    fingerprint: bytes = b""  # That of the request.


class UnfilteredChange(Struct):
    """A change that waits for the submit filter. Options are qsub's, each a letter and a value."""

    job: str  # As the request spelled it.
    program: str
    before: list[tuple[str, bytes]]
    after: list[tuple[str, bytes]]
    digest: bytes


class Done(RequestMessage, tag="done"):
    problems: list[Problem] = []
    warnings: list[str] = []
    results: list[str] = []  # What was changed or made, for the command to print.
    pending: list[WaitForRunChange] = []  # What the nodes have yet to do.
    proposals: list[UnfilteredChange] = []  # Each of these jobs is among the `problems` too.


class JobPage(RequestMessage, tag="jobpage"):
    """A row is its fields joined by NUL, which a thin client splits far faster than it decodes.

    A brief row is id, name, user, CPU time, state and queue. An alternate one goes on with session,
    nodes, slots, `mem`, memory in bytes, walltime, time elapsed, hosts, comment and place in line.
    A full row is the id, then each attribute's name and value. A document's is the same, with each
    variable apart and unescaped. `facts` is torsion.protocol.api_types's `Job`, and the other two
    layouts are torsion.protocol.maui_types's `JobStatus`. `script` is the job's script, in Base64.
    """

    rows: list[str]
    resume: tuple[int, int] | None
    server: str = ""


class ObjectAttributes(Struct):
    name: str
    attributes: list[tuple[str, str]]
    settings: list[tuple[str, str, str]]  # The assignments that would recreate it.


class AttributesPage(RequestMessage, tag="descriptions"):
    objects: list[ObjectAttributes]
    warnings: list[str] = []
    resume: str | None = None


class WaitResult(RequestMessage, tag="waited"):
    complete: bool
    exit_status: int | None = None
    comment: str = ""


class Connected(RequestMessage, tag="connected"):
    """From here on, every frame passes to the other end. An empty one says that it hung up."""

    # For a courier: the only paths that it may touch, and how to write them.
    paths: dict[str, bytes] = {}
    umask: int = 0o077
    start_count: int = 1


class Tokens(RequestMessage, tag="tokens"):
    """What a token must tell a host about the cluster, and a row for each token."""

    addresses: list[str]
    fingerprint: bytes
    rows: list[tuple[str, ...]]


class Lines(RequestMessage, tag="lines"):
    lines: list[str]
    resume: int | None = None


class Joined(RequestMessage, tag="enrolled"):
    certificate: bytes = b""
    authority: bytes = b""
    store: str = ""  # Its URL, for a standby.


Reply = (
    Problem | Retry | Submitted | Done | JobPage | AttributesPage | WaitResult | Connected | Tokens
) | (Lines | Joined | Unfiltered | SubmitResults)
