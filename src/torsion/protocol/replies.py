"""The replies that the server sends to clients. Each request gets exactly one reply.

Most clients read a reply as a dictionary, so the names of the fields are part of the protocol. In
a reply that holds one page of a longer answer, `resume` is the value with which to ask for the
next page, or None on the last page.
"""

from msgspec import UNSET, Struct, UnsetType

from torsion.model.run import Usage
from torsion.pbs.errors import PbsError
from torsion.protocol.requests import RequestMessage, WaitForRunChange


class Problem(RequestMessage, tag="problem"):
    """The server refuses a request, or refuses it for one of the jobs that it names."""

    code: int  # TORQUE's error number, from `torsion.pbs.errors`.
    text: str  # The standard text for that number.
    cause: str = ""  # What went wrong in this case.
    subject: str = ""  # In `Done.problems`, the job that the refusal concerns.
    given: str = ""  # That job's id as the user typed it.
    # The job option that is at fault. Otherwise it is left out, because 0.1.0's `torsion join`
    # refuses a reply that has a field which it does not know.
    field: str | UnsetType = UNSET

    @classmethod
    def from_error(cls, error: PbsError) -> "Problem":
        return cls(error.code, error.text, error.cause, field=error.field or UNSET)


class Retry(RequestMessage, tag="retry"):
    """The server, or the daemon that relays to it, tells the client to ask again later."""

    cause: str
    reached: bool = False  # The server itself is healthy, and is waiting for something else.
    queued: bool = False  # The other host of a stream is connected too, and has the request.
    working: bool = False  # The request is large, and the server is still working on it.


class Submitted(RequestMessage, tag="submitted"):
    """The server has accepted a job and stored it."""

    job_id: str
    warnings: list[str]


class Unfiltered(RequestMessage, tag="unfiltered"):
    """The server tells the client to pass the script through a submit filter and submit again."""

    program: str  # The path of the submit filter.


class SubmitResults(RequestMessage, tag="verdicts"):
    """The server answers `SubmitMany` with one result for each job, in the request's order."""

    jobs: list[Submitted | Problem]
    fingerprint: bytes = b""  # A copy of the request's fingerprint.


class UnfilteredChange(Struct):
    """A change to a job that the client must pass through the submit filter and request again."""

    job: str  # The job's id as the request gave it.
    program: str  # The path of the submit filter.
    # The job's qsub options without and with the change. Each option is a letter and a value.
    before: list[tuple[str, bytes]]
    after: list[tuple[str, bytes]]
    digest: bytes  # The client sends this back in `approved` if the filter accepts the change.


class Done(RequestMessage, tag="done"):
    """The server has carried out a change, except for the jobs that `problems` names."""

    problems: list[Problem] = []
    warnings: list[str] = []
    results: list[str] = []  # What was changed or made, for the command to print.
    # For each thing that the nodes have yet to do, the request that waits for it.
    pending: list[WaitForRunChange] = []
    proposals: list[UnfilteredChange] = []  # Each of these jobs is among the `problems` too.


class JobPage(RequestMessage, tag="jobpage"):
    """The server answers `ListJobs` with one page of rows.

    A row is one string of fields joined by NUL, because a command can split a string far faster
    than it can decode MessagePack. The request's layout decides what a row holds:

    - `brief`: the id, name, user, CPU time, state and queue.
    - `alternate`: the same, and then the session, nodes, slots, `mem`, memory in bytes, walltime,
      elapsed time, hosts, comment and place in the queue.
    - `full`: the id, and then each attribute's name and value.
    - `document`: the same as `full`, but each environment variable is separate and unescaped.
    - `facts`: an `api_types.Job`.
    - `schedule` and `diagnosis`: a `maui_types.JobStatus`.
    - `script`: the job's script, in Base64.
    """

    rows: list[str]
    resume: tuple[int, int] | None
    server: str = ""  # The server's name.


class OutputFile(Struct, array_like=True, frozen=True):
    """Where one stream of an element can be read."""

    host: str
    path: bytes  # It is empty if the stream is known to be empty.
    spooled: bool


class ElementResult(Struct, array_like=True, frozen=True, gc=False):
    """The last run of one element."""

    index: int
    is_complete: bool
    exit_status: int | None  # None while the run goes on.
    comment: str
    node: str
    usage: Usage
    output: OutputFile | None = None
    was_deleted: bool = False


class ResultPage(RequestMessage, tag="resultpage"):
    """The server answers `ListResults` with one page of results, in order of index."""

    results: list[ElementResult]
    resume: int | None
    first_waiting: int | None  # The lowest of the indices that were asked for and have yet to run.


class RowPage(RequestMessage, tag="rowpage"):
    """The server answers `ListRows` with some consecutive rows."""

    columns: tuple[str, ...]
    first_row: int
    values: bytes  # Each is followed by a NUL.
    # Each span is a first index, and the index after the last. Skipped rows count as succeeded.
    succeeded: list[tuple[int, int]]
    failed: list[tuple[int, int]]
    is_unfinished: bool  # Whether any element of the sweep is waiting or running.
    resume: int | None


class ObjectAttributes(Struct):
    """The attributes of the server, a queue or a node."""

    name: str
    attributes: list[tuple[str, str]]  # Each attribute's name and value.
    settings: list[tuple[str, str, str]]  # The qmgr assignments that would recreate the object.


class AttributesPage(RequestMessage, tag="descriptions"):
    """The server answers `GetAttributes` with one page of objects."""

    objects: list[ObjectAttributes]
    warnings: list[str] = []
    resume: str | None = None


class WaitResult(RequestMessage, tag="waited"):
    """The server answers `WaitForJob`, `WaitForRunChange` or `Backup`."""

    complete: bool  # If this is false, the client asks again.
    # These two describe a job that is complete.
    exit_status: int | None = None
    comment: str = ""


class Connected(RequestMessage, tag="connected"):
    """The server has connected the two ends of a stream, and relays every later frame.

    An empty frame means that the other end has hung up.
    """

    # These fields are for a transfer server.
    paths: dict[str, bytes] = {}  # The only files that the transfer server may touch, by key.
    umask: int = 0o077  # The umask for the files that it writes.
    start_count: int = 1  # How many times the job has started.


class Tokens(RequestMessage, tag="tokens"):
    """The server answers `ListTokens`."""

    # A new join token carries these two, so that a host can find the server and trust it.
    addresses: list[str]
    fingerprint: bytes  # The SHA-256 of the CA's certificate.
    rows: list[tuple[str, ...]]  # Each token's name, role, host names, uses left, expiry and maker.


class Lines(RequestMessage, tag="lines"):
    """The server answers a query with one page of lines, each of plain text or of JSON."""

    lines: list[str]
    resume: int | None = None
    resume_index: int = 0  # The second part of the place from which to resume, if it has one.


class Capacity(RequestMessage, tag="slotseconds"):
    """The server answers `GetCapacity`, for the part of the period in which jobs are remembered."""

    since: float
    until: float
    slot_s: float | None  # None if the capacity was not recorded for all of that time.


class Joined(RequestMessage, tag="enrolled"):
    """The server answers `Join` or `GetAuthority`, and fills only the field that applies."""

    certificate: bytes = b""  # The host's new certificate.
    authority: bytes = b""  # The CA's certificate.
    store: str = ""  # The store's URL, for a standby server.


Reply = (
    Problem
    | Retry
    | Submitted
    | Done
    | JobPage
    | AttributesPage
    | WaitResult
    | Connected
    | Tokens
    | Lines
    | Joined
    | Unfiltered
    | SubmitResults
    | ResultPage
    | RowPage
    | Capacity
)
